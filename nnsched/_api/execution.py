"""The caller's handle on one request, and what its process knows of that."""

import dataclasses
import threading
import types
from collections.abc import Callable, Container, Generator, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import anyio
import msgspec
import numpy as np

from nnsched._api.fence import Fence, fence_for
from nnsched._api.latch import Latch
from nnsched._api.requests.queue_limit import QueueLimit
from nnsched._api.result import Result
from nnsched._connection import Content, ModelInfo, Request, Success, Target
from nnsched._errors import Error, ExecutionCancelledError, InvalidRequestError, duplicate, internal_error, labelled
from nnsched._loop import Waiter
from nnsched._memory.values import Inline, locate

if TYPE_CHECKING:
    from nnsched._api.client import Client
    from nnsched._api.state import StateStream

_making_fences = threading.Lock()
_NONE: Mapping[str, Any] = types.MappingProxyType({})
NO_FENCES = ()


class ExecutionRecord(msgspec.Struct, eq=False):
    """A request in its caller's process, from the call on. It listens to the connection for its start and its end.

    The success of some executions has *effects*: it fills an array of the caller's, or moves a state. Those must come
    about only if the caller gets the result, and only this process can know that, since a task can be cancelled until
    the moment at which it resumes. So the runtime merely offers such a success, and here it is accepted or not.
    """

    number: int
    client: "Client"
    model: ModelInfo
    request: Request
    # The caller's arguments that are not plain data, until it is sent.
    into: Mapping[str, Any] | None = None
    wait_for: Iterable[Fence] = NO_FENCES
    key: Hashable = None
    state: "StateStream | None" = None

    place: QueueLimit | None = None  # the queue in which it has a place, until it starts
    outcome: Result | Error | None = None
    targets: Mapping[str, "Destination"] = _NONE  # `into`, checked
    outputs: Mapping[str, Content] = _NONE
    carried: Container[str] = ()  # the outputs that its state keeps
    has_effects: bool = False
    has_handle: bool = False  # so other requests may yet take its outputs
    is_chained: bool = False  # another request has taken one of its outputs
    _offered: Success | None = None  # until a task that waits for it resumes
    _is_cancelled: bool = False
    _fence: Fence | None = None
    _latch: Latch | None = None
    _on_end: list[Callable[[], None]] = []
    _waiters: list[Waiter] = []

    @property
    def latch(self) -> Latch:
        # Made at need, perhaps on another thread while the execution ends. One side or the other settles it.
        with _making_fences:
            if self._latch is None:
                self._latch = Latch(signaller="its execution", execution=self.number)
        if self.outcome is not None:
            self._settle(self._latch)
        return self._latch

    @property
    def fence(self) -> Fence:
        latch = self.latch
        with _making_fences:
            if self._fence is None:
                self._fence = fence_for(latch)
        return self._fence

    def when_ended(self, callback: Callable[[], None]) -> None:
        if self.outcome is None:
            self._on_end.append(callback)
        else:
            callback()

    def cancel(self) -> None:
        self.client.loop.check()
        self._is_cancelled = True
        if self._offered:
            self._decide(self._offered)
        elif self.outcome is None:
            self.client.connection.stop(self.number, self._cancellation())

    def _cancellation(self) -> Error:
        return ExecutionCancelledError(f"a request to {self.model.name} was cancelled")

    async def wait(self, *, check_loop: bool = True) -> Result:
        if self.outcome is None:
            if check_loop:
                self.client.loop.check()
            waiter = self.client.loop.waiter()
            self._waiters.append(waiter)
            try:
                await waiter
            except GeneratorExit:  # the garbage collector, on any thread
                raise
            except BaseException:
                self.cancel()
                raise
            if self._offered:
                self._decide(self._offered)
        elif isinstance(self.outcome, Error) or not self.has_effects:
            # Without this, a loop over requests that fail at once would never let the runtime work. A success with
            # effects skips it: those have come about, so a cancellation must not keep the result from the caller.
            await anyio.lowlevel.checkpoint()
        return self.outcome if type(self.outcome) is Result else self.result()

    def result(self) -> Result:
        if isinstance(self.outcome, Error):
            raise self._take_error(self.outcome)
        assert self.outcome is not None
        return self.outcome

    def _take_error(self, error: Error) -> Error:
        """Give up the error to be raised, and keep a copy.

        Its traceback will lead to this record. If the record led back to it, that cycle would keep the caller's frames,
        and their arrays, until the garbage collector ran.
        """
        self.outcome = duplicate(error)
        return error

    def leave_queue(self) -> None:
        place = self.place
        if place:
            self.place = None
            place.give_back(self.request.deadline)

    started = leave_queue  # the connection calls this, and a start means nothing more here

    def ended(self, outcome: Success | Error) -> None:
        if self.client.executions.pop(self.number, None) is None:
            return
        if self.place:
            self.leave_queue()
        self.request.inputs = {}
        if self.has_effects and self._waiters and isinstance(outcome, Success) and not self._is_cancelled:
            self._offered = outcome
            self._wake()
        else:
            self._decide(outcome)

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _decide(self, outcome: Success | Error) -> None:
        request = self.request
        is_offered = self.has_effects and isinstance(outcome, Success)
        if is_offered:
            self._offered = None
            if self._is_cancelled:
                outcome = self._cancellation()
        try:
            self.outcome = self._deliver(outcome) if isinstance(outcome, Success) else labelled(outcome, request.label)
        except Exception as error:  # such as a target that was made read-only meanwhile
            self.outcome = labelled(internal_error(f"a request to {self.model.name}", error), request.label)
        stream = request.stream
        if stream:
            request.stream = None  # it keeps the state's values alive
            if is_offered:
                self.client.connection.settle(stream, self.number, is_accepted=isinstance(self.outcome, Result))
        while self._on_end:
            self._on_end.pop(0)()
        self._wake()
        if self._latch is not None:
            self._settle(self._latch)

    def _deliver(self, success: Success) -> Result:
        outputs = {}
        for name in self.model.outputs:
            value: Any = success.outputs.get(name)
            if value is None:  # a state has kept it
                continue
            if name in self.targets:
                outputs[name] = self.targets[name].deliver(value)
            elif type(value) is Inline or self.has_handle or self.is_chained:
                # The caller may edit its result, and that must not change what other requests read.
                outputs[name] = value.read_apart()
            else:
                outputs[name] = value.read()
        self.outputs = success.outputs
        if self.targets and not self.is_chained:  # pools may hold far more than `memory_limit`
            in_pools = {name for name in self.targets if is_in_a_pool(outputs[name])}
            self.outputs = {name: value for name, value in self.outputs.items() if name not in in_pools}
        return Result(outputs, success.timing)

    def _settle(self, latch: Latch) -> None:
        if not latch.poll():
            latch.settle(duplicate(self.outcome) if isinstance(self.outcome, Error) else None)


class Destination(Protocol):
    """An array or a device buffer that `into` names."""

    @property
    def target(self) -> Target: ...

    def expect(self, record: ExecutionRecord, name: str) -> None:
        """That execution is about to be submitted, and is to write it."""

    def deliver(self, value: Content) -> Any:
        """What the result is to hold for it."""


class Execution:
    """A request on its way. `CompiledModel.submit` makes it.

    Await it for the `Result`, or for the error that it ended with. Cancelling the task that awaits it cancels it. If
    nobody awaits it, it runs all the same, and ends quietly.

    `execution[name]` stands for one of its outputs. Pass that as an input to another request, which then waits for this
    one. Such a chain runs without your code, except after a request with an `into` array or a state, which only your
    event loop can complete.
    """

    def __init__(self, record: ExecutionRecord) -> None:
        self._record = record

    def __del__(self) -> None:
        self._record.has_handle = False  # so `await model.submit(...)` copies no more than `run` does

    @property
    def fence(self) -> Fence:
        """A fence that is signalled when the execution succeeds, and fails if the execution does."""
        return self._record.fence

    def __getitem__(self, name: str) -> "PendingOutput":
        """An output to pass to another `submit`, which then waits for this execution."""
        return PendingOutput(self._record, name)

    def cancel(self) -> None:
        """End it with `ExecutionCancelledError`, unless it has ended."""
        self._record.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._record.wait().__await__()


@dataclasses.dataclass(frozen=True)
class PendingOutput:
    """An output that may not exist yet. `execution[name]` makes it. Pass it as an input to another request."""

    _record: ExecutionRecord
    _name: str

    def __post_init__(self) -> None:
        if self._name not in self._record.model.outputs:
            raise no_such_output(self._record.model, self._name)
        if self._name in self._record.carried:
            raise kept_by_state(self._record.model, self._name)
        self._record.is_chained = True


def source_of(pending: PendingOutput) -> tuple[ExecutionRecord, str]:
    """The execution, and the name of its output."""
    return pending._record, pending._name


def is_in_a_pool(target: object) -> bool:
    return isinstance(target, np.ndarray) and locate(target) is not None


def no_such_output(model: ModelInfo, name: object) -> InvalidRequestError:
    return InvalidRequestError(f"{model.name} has no output {name!r}; it has {', '.join(map(repr, model.outputs))}")


def kept_by_state(model: ModelInfo, name: str) -> InvalidRequestError:
    return InvalidRequestError(f"output {name!r} of {model.name} is carried by the state, and so is not in the result")


def waiting_check(execution: Execution) -> Callable[[], bool]:
    """Whether it has yet to start, as far as has been heard. A server tells of a start only with its next message.

    The check does not hold the handle, since the outputs of an execution that is held have to be copied.
    """
    record = execution._record
    return lambda: record.place is not None
