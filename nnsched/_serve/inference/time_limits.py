"""Triton's `timeout`, which limits only the wait before a request starts, and deadlines outside the runtime."""

import asyncio
import math
import time
from types import TracebackType

from nnsched import DeadlineMissedError, Execution
from nnsched._api.execution import waiting_check
from nnsched._serve.inference.exchange import RefusedError, Status, Terms
from nnsched._serve.inference.queued import IsWaiting, Queued


class WaitLimit:
    """Around a request's waits. From `watching` on, the runtime keeps the deadline."""

    def __init__(self, name: str, queued: Queued, terms: Terms) -> None:
        self._name, self._queued, self._terms = name, queued, terms
        self._is_waiting: IsWaiting | None = None
        self._timer: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._timeout: asyncio.Timeout | None = None

    async def __aenter__(self) -> "WaitLimit":
        moment = min(self._terms.start_by, self._terms.deadline)
        if moment < math.inf:
            self._timeout = await asyncio.timeout(None).__aenter__()
            self._set(moment)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_waiting:
            self._queued.discard(self._terms.priority, self._is_waiting)
        if not self._timeout:
            return
        self._set(math.inf)
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            subject = f"a request to {self._name}"
            if self._is_waiting is None and self._terms.deadline <= self._terms.start_by:
                message = f"{subject} missed its deadline while it waited behind its client's others"
                raise DeadlineMissedError(message, phase="queued") from None
            raise RefusedError(Status.UNAVAILABLE, f"{subject} has not started within its timeout") from None

    def watching(self, execution: Execution) -> Execution:
        self._is_waiting = waiting_check(execution)
        self._queued.add(self._terms.priority, self._is_waiting)
        self._set(self._terms.start_by)
        return execution

    def _set(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if moment < math.inf:
            # The loop rounds to milliseconds, and would otherwise be early.
            self._timer = asyncio.get_running_loop().call_later(
                moment - time.monotonic() + 0.001, self._begin_to_expire
            )

    def _begin_to_expire(self) -> None:
        self._timer = asyncio.get_running_loop().create_task(self._expire())

    async def _expire(self) -> None:
        if self._is_waiting and self._is_waiting():
            await self._queued.hear_of_starts()
        assert self._timeout
        if not self._timeout.expired() and (self._is_waiting is None or self._is_waiting()):
            self._timeout.reschedule(0)
