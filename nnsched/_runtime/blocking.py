"""The same calls for synchronous code and capture threads. An event loop on a thread of its own does the work."""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from anyio.from_thread import BlockingPortal, start_blocking_portal
from numpy.typing import DTypeLike, NDArray

from nnsched._errors import ClosedError
from nnsched._memory.pool import ShapeLike
from nnsched._runtime.device import Device, DeviceInfo
from nnsched._runtime.execution import Execution, PendingOutput
from nnsched._runtime.fence import Fence
from nnsched._runtime.helper_link import Source
from nnsched._runtime.model import CompiledModel
from nnsched._runtime.plan import Plan
from nnsched._runtime.result import Result
from nnsched._runtime.runtime import Runtime


class BlockingRuntime:
    """A `Runtime` that any thread may call. Use it as a context manager, or call `start` and `close`."""

    def __init__(self, devices: Iterable[str | Device] | None = None, **options: Any) -> None:
        self._runtime = Runtime(devices, **options)
        self._portal: BlockingPortal | None = None
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> Self:
        """As `Runtime.start`."""
        with self._lock, contextlib.ExitStack() as cleanup:
            portal = cleanup.enter_context(start_blocking_portal())
            portal.call(self._runtime.start)
            cleanup.callback(portal.call, self._runtime.aclose)
            self._portal, self._cleanup = portal, cleanup.pop_all()
        return self

    def close(self) -> None:
        """As `Runtime.aclose`."""
        with self._lock:
            self._portal = None
            self._cleanup.close()

    @property
    def devices(self) -> Mapping[str, DeviceInfo]:
        """As `Runtime.devices`."""
        return self._runtime.devices

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """As `Runtime.empty`."""
        return self._runtime.empty(shape, dtype)

    def compile(self, model: Source, **options: Any) -> "BlockingModel":
        """As `Runtime.compile`. `placement` is called on the runtime's thread."""
        return BlockingModel(self, self._call(self._runtime.compile, model, **options))

    def stats(self) -> dict[str, Any]:
        """As `Runtime.stats`."""
        try:
            stats: dict[str, Any] = self._call(self._runtime.stats)
        except ClosedError:
            return self._runtime.stats()
        return stats

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """As `Runtime.trace`."""
        recording = contextlib.ExitStack()
        self._call(lambda: recording.enter_context(self._runtime.trace(path)))
        with recording:  # if the loop has ended
            try:
                yield
            finally:
                with contextlib.suppress(ClosedError):
                    self._call(recording.close)

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Under the lock, so that no call is sent to a loop that is ending.
        with self._lock:
            if self._portal is None:
                raise ClosedError("the runtime is closed, or has not been started")
            future: concurrent.futures.Future[Any] = self._portal.start_task_soon(
                functools.partial(function, *arguments, **options)
            )
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C


class BlockingModel:
    """A `CompiledModel` that any thread may call."""

    def __init__(self, runtime: BlockingRuntime, model: CompiledModel) -> None:
        self._runtime, self._model = runtime, model
        self.inputs, self.outputs, self.metadata = model.inputs, model.outputs, model.metadata

    @property
    def plan(self) -> Plan:
        """As `CompiledModel.plan`."""
        return self._model.plan

    def submit(self, inputs: Mapping[str, Any], **options: Any) -> "BlockingExecution":
        """As `CompiledModel.submit`."""
        return BlockingExecution(self._runtime, self._runtime._call(_boxed, self._model.submit, inputs, **options)[0])

    def run(self, inputs: Mapping[str, Any], **options: Any) -> Result:
        """As `CompiledModel.run`."""
        result: Result = self._runtime._call(self._model.run, inputs, **options)
        return result

    def close(self) -> None:
        """As `CompiledModel.aclose`."""
        with contextlib.suppress(ClosedError):
            self._runtime._call(self._model.aclose)


def _boxed(function: Callable[..., Execution], *arguments: Any, **options: Any) -> tuple[Execution]:
    """The portal would await an `Execution` that was returned bare."""
    return (function(*arguments, **options),)


class BlockingExecution:
    """An `Execution` that any thread may wait for."""

    def __init__(self, runtime: BlockingRuntime, execution: Execution) -> None:
        self._runtime, self._execution = runtime, execution

    @property
    def fence(self) -> Fence:
        """As `Execution.fence`."""
        return self._execution.fence

    def __getitem__(self, name: str) -> PendingOutput:
        """An output to pass to another `submit`."""
        return self._execution[name]

    def result(self) -> Result:
        """Wait for the result, or raise the error that the execution ended with."""
        ended = threading.Event()
        self.fence._subscribe(ended.set)
        ended.wait()
        return self._execution._result()

    def cancel(self) -> None:
        """As `Execution.cancel`."""
        with contextlib.suppress(ClosedError):
            self._runtime._call(self._execution.cancel)
