"""Requests that wait in their own program, until a server has their model open again."""

import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

import anyio

from nnsched._errors import DeadlineMissedError, Error, SupersededError, duplicate
from nnsched._loop import LateScope
from nnsched._protocol.client import Content, ExecutionListener, Request
from nnsched._timing import Timing


@dataclasses.dataclass
class _Waiting:
    model: int
    name: str
    request: Request
    listener: ExecutionListener
    alarm: LateScope = dataclasses.field(default_factory=LateScope)


class WaitingRequests:
    """They have no producers: what they wait for is among their fences."""

    def __init__(self, start: Callable[[Callable[[], Coroutine[Any, Any, None]]], None]) -> None:
        self._start = start
        self._waiting: dict[int, _Waiting] = {}  # by execution, in order of arrival

    def __contains__(self, execution: int) -> bool:
        return execution in self._waiting

    def models(self) -> set[int]:
        return {each.model for each in self._waiting.values()}

    def add(self, model: int, name: str, request: Request, listener: ExecutionListener) -> None:
        self._waiting[request.execution] = _Waiting(model, name, copy.copy(request), listener)  # its terms change
        self._set_alarm(request.execution)
        if request.replaces is not None:
            self.end(request.replaces, SupersededError(f"a newer request to {name} took this one's place"))

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        request = self._waiting[execution].request
        request.inputs.update(inputs)
        request.fences -= 1
        self._set_alarm(execution)

    def end(self, execution: int, error: Error) -> None:
        waiting = self._remove(execution)
        if waiting:
            waiting.listener.ended(error)

    def end_all(self, error: Error, model: int | None = None) -> None:
        """The latest first, so that none ends for the failure of one that it waits for."""
        for execution in reversed(self._executions_of(model)):
            self.end(execution, duplicate(error))

    def take(self, model: int) -> Iterator[tuple[Request, ExecutionListener]]:
        """One at a time, since what becomes of one may end another."""
        for execution in self._executions_of(model):
            waiting = self._remove(execution)
            if waiting:
                yield waiting.request, waiting.listener

    def _executions_of(self, model: int | None) -> list[int]:
        return [execution for execution, each in self._waiting.items() if model in (None, each.model)]

    def _remove(self, execution: int) -> _Waiting | None:
        waiting = self._waiting.pop(execution, None)
        if waiting:
            waiting.alarm.cancel()
        return waiting

    def _set_alarm(self, execution: int) -> None:
        waiting = self._waiting[execution]
        request = waiting.request
        if not request.fences:
            request.deadline = min(request.deadline, time.monotonic() + request.after_fence)
        if request.deadline < math.inf:
            waiting.alarm.cancel()
            waiting.alarm = LateScope()
            self._start(functools.partial(self._expire, waiting, waiting.alarm))

    async def _expire(self, waiting: _Waiting, alarm: LateScope) -> None:
        request = waiting.request
        with alarm.open():
            await anyio.sleep(max(0.0, request.deadline - time.monotonic()))
            message = f"a request to {waiting.name} missed its deadline while the model was opened on a new server"
            timing = Timing(time.monotonic() - request.submitted, 0.0, ())
            missed = DeadlineMissedError(message, phase="fenced" if request.fences else "queued", timing=timing)
            self.end(request.execution, missed)
