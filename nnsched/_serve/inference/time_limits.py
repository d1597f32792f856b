"""Triton's `timeout`, which limits only the wait before a request starts, and deadlines outside the runtime."""

import asyncio
import math
import time
from types import TracebackType

from nnsched import CompiledModel, DeadlineMissedError, Execution
from nnsched._api.execution import number_of
from nnsched._api.model import submitter_of
from nnsched._serve.inference.exchange import RefusedError, Status, Terms


class WaitLimit:
    """Around a request's waits. From `watching` on, the runtime keeps the deadline."""

    def __init__(self, model: CompiledModel, terms: Terms) -> None:
        self._model, self._terms = model, terms
        self._execution: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> "WaitLimit":
        await self._timeout.__aenter__()
        self._set(min(self._terms.start_by, self._terms.deadline))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._set(math.inf)
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            subject = f"a request to {self._model.name}"
            if self._execution is None and self._terms.deadline <= self._terms.start_by:
                message = f"{subject} missed its deadline while it waited behind its client's others"
                raise DeadlineMissedError(message, phase="queued") from None
            raise RefusedError(Status.UNAVAILABLE, f"{subject} has not started within its timeout") from None

    def watching(self, execution: Execution) -> Execution:
        """It keeps only the number, since the outputs of an execution that is held have to be copied."""
        self._execution = number_of(execution)
        self._set(self._terms.start_by)
        return execution

    def _set(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        if moment < math.inf:
            # The loop rounds to milliseconds, and would otherwise be early.
            self._timer = asyncio.get_running_loop().call_later(moment - time.monotonic() + 0.001, self._expire)

    def _expire(self) -> None:
        if not self._timeout.expired() and (
            self._execution is None or submitter_of(self._model).is_queued(self._execution)
        ):
            self._timeout.reschedule(0)
