"""The caller's handle on one request."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Generator
from typing import Any

import anyio
import msgspec

from nnsched._errors import Error, ExecutionCancelledError, InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._memory.values import Value
from nnsched._runtime.fence import Fence
from nnsched._runtime.loop import Loop
from nnsched._runtime.program import Program
from nnsched._runtime.resident import Resident
from nnsched._runtime.result import Result

_numbers = itertools.count()
_making_fences = threading.Lock()


class Execution:
    """A request on its way. Await it for the `Result`; cancelling the task that does so cancels it."""

    _has_buffers = False

    def __init__(
        self, program: Program, loop: Loop, stop: Callable[[int, Error], None], into: dict[str, Value]
    ) -> None:
        """`into` has the caller's memory that workers will write, by the name of the value."""
        self._number = next(_numbers)
        self._program, self._loop, self._stop, self._into = program, loop, stop, into
        self._outcome: Result | Error | None = None
        self._values: dict[str, Value | Resident] = {}
        self._waiters: list[Callable[[], None]] = []
        self._fence: Fence | None = None

    @property
    def fence(self) -> Fence:
        """Signalled when the execution succeeds. It fails if the execution does."""
        # Made at need, perhaps on another thread while the execution ends. One side or the other settles it.
        with _making_fences:
            if self._fence is None:
                fence = Fence()
                fence._signaller, fence._execution = "its execution", self._number
                self._fence = fence
        if self._outcome is not None:
            self._fence._settle(self._outcome if isinstance(self._outcome, Error) else None)
        return self._fence

    def __getitem__(self, name: str) -> "PendingOutput":
        """An output to pass to another `submit`, which then waits for this execution."""
        if name not in self._program.outputs:
            raise no_such_output(self._program, name)
        # As inferred, because exporters declare sizes that hold only for the example that they traced.
        value = self._program.output_values[name]
        inferred = next(
            info for info in self._program.steps[self._program.producer[value]].outputs if info.name == value
        )
        return PendingOutput(self, msgspec.structs.replace(inferred, name=name))

    def cancel(self) -> None:
        """End it with `ExecutionCancelledError`, unless it has ended."""
        self._loop.check()
        if self._outcome is None:
            self._stop(self._number, ExecutionCancelledError(f"a request to {self._program.name} was cancelled"))

    def __await__(self) -> Generator[Any, None, Result]:
        return self._wait().__await__()

    async def _wait(self, *, check_loop: bool = True) -> Result:
        if self._outcome is None:
            if check_loop:
                self._loop.check()
            ended, wake = self._loop.waiter()
            self._waiters.append(wake)
            try:
                await ended
            except GeneratorExit:  # the garbage collector, on any thread
                raise
            except BaseException:
                self.cancel()
                raise
        else:
            # Or a loop over requests that fail at once would never let the runtime work.
            await anyio.lowlevel.checkpoint()
        return self._result()

    def _result(self) -> Result:
        if isinstance(self._outcome, Error):
            raise self._outcome.with_traceback(None)
        assert self._outcome is not None
        return self._outcome

    def _end(self, outcome: Result | Error) -> None:
        self._outcome = outcome
        while self._waiters:
            self._waiters.pop(0)()
        if self._fence is not None:
            self._fence._settle(outcome if isinstance(outcome, Error) else None)


@dataclasses.dataclass(frozen=True)
class PendingOutput:
    """An output that may not exist yet, to be passed as an input."""

    _execution: Execution
    _info: ValueInfo

    def _value(self) -> Value | Resident:
        """Only once its execution has succeeded."""
        return self._execution._values[self._info.name]

    def _target(self) -> Value | None:
        """The caller's memory that it will be read from, if any."""
        return self._execution._into.get(self._execution._program.output_values[self._info.name])


def no_such_output(program: Program, name: object) -> InvalidRequestError:
    return InvalidRequestError(f"{program.name} has no output {name!r}; it has {', '.join(map(repr, program.outputs))}")
