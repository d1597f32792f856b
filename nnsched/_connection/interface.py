"""What the public objects may ask of a runtime."""

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from nnsched._errors import Error
from nnsched._graph import ValueInfo
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Inline, Value
from nnsched._protocol.client import (
    AskPlacement,
    ClientListener,
    CompileOptions,
    Content,
    DeviceInfo,
    DeviceValue,
    ExecutionListener,
    Home,
    ModelData,
    ModelInfo,
    Request,
    Role,
    StreamHandle,
)
from nnsched._terms import Terms


class Connection(Protocol):
    """Models and executions go by their numbers. Only `allocator` and `devices` may be used away from the loop."""

    @property
    def allocator(self) -> Allocator:
        """For the memory of inputs, which workers can read where it lies."""

    async def open(self, listener: ClientListener) -> None:
        """Returns when every device is ready. However that ends, `aclose` is to be called."""

    async def aclose(self) -> None:
        """End every execution with `ClosedError`, and wait until all has stopped."""

    def devices(self) -> dict[str, DeviceInfo]: ...

    async def compile(
        self, model: ModelData, options: CompileOptions, placement: AskPlacement | None, deadline: float
    ) -> ModelInfo:
        """`deadline` is for sharing out the time. It is the caller who cancels this when that has passed."""

    def close_model(self, model: int, reason: str) -> None: ...

    def expect_timeout(self, model: int, seconds: float) -> None:
        """Its requests have a limit that their caller keeps. That counts like a timeout for whether it stays loaded."""

    def is_loaded(self, model: int) -> bool:
        """From any thread."""

    def is_open(self, model: int) -> bool:
        """If not, its requests wait until it is. They can then neither have producers nor be any."""

    def submit(self, model: int, request: Request, listener: ExecutionListener) -> None:
        """The listener hears of its end exactly once, perhaps before this returns."""

    def open_stream(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> StreamHandle:
        """`carry` maps each input to the output that feeds it next time."""

    def settle(self, stream: StreamHandle, execution: int, *, is_accepted: bool) -> None:
        """For each success with a stream: whether its caller has got the result. The stream waits for this."""

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        """One of `Request.fences`, with any inputs that have only now come to exist."""

    def stop(self, execution: int, error: Error) -> None:
        """End it with this error, unless it has ended."""

    def catch_up(self) -> None:
        """Have the listener hear now of all that has happened."""

    async def caught_up(self) -> None:
        """The same, without blocking the loop."""

    def count_unsent(self, model: int, request: Terms, error: Error) -> None:
        """For the statistics: a request has ended for want of a place in its queue."""

    async def place_buffer(self, roles: Collection[Role], capacity: ValueInfo) -> Home | None:
        """The worker that all these roles land on, if there is one and it has memory of its own."""

    async def upload(self, home: Home, capacity: ValueInfo, value: Value | Inline) -> DeviceValue | None:
        """None if the device cannot take it."""

    async def download(self, value: DeviceValue) -> Value: ...

    def is_lost(self, value: DeviceValue) -> bool:
        """Whether the worker that held it has gone."""

    def stats(self) -> dict[str, Any]: ...

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]: ...
