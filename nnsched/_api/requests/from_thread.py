"""Takes a request from any thread to the runtime's, and lets that thread wait. Only a full queue takes a task."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from nnsched._api.execution import ExecutionRecord
from nnsched._api.portal import Portal
from nnsched._api.requests.submitting import Submitter
from nnsched._errors import ClosedError, Error, ExecutionCancelledError, WrongLoopError
from nnsched._loop import LateScope

_SECONDS_BETWEEN_LOOKS = 0.005


class ThreadRequest:
    """If its thread is interrupted, the request is cancelled, and has no effect from then on."""

    _wait_for_place: LateScope | None = None

    def __init__(
        self, portal: Portal, submitter: Submitter, record: ExecutionRecord, inputs: Mapping[str, Any]
    ) -> None:
        self._portal, self._submitter, self.record = portal, submitter, record
        # Each is taken out of its list, as the traceback of an error leads here.
        self._inputs, self._failures = [inputs], list[BaseException]()
        self._done = threading.Lock()
        self._done.acquire()

    def submit(self) -> None:
        """Returns when it has been sent."""
        self._call(self._submit, None)

    def run(self, is_unwanted: Callable[[], bool] | None = None) -> None:
        """Returns when it has ended. `is_unwanted` cancels it by a flag that can only be polled."""
        self._call(self._run, is_unwanted)

    def _call(self, work: Callable[[], None], is_unwanted: Callable[[], bool] | None) -> None:
        try:
            self._check(is_unwanted)
            self._portal.call_soon(work)
            while not self._done.acquire(timeout=_SECONDS_BETWEEN_LOOKS if is_unwanted else -1):
                self._check(is_unwanted)
        except BaseException:
            with contextlib.suppress(ClosedError, WrongLoopError):
                self._portal.call(self._give_up)
            raise
        if self._failures:
            raise self._failures.pop()

    def _check(self, is_unwanted: Callable[[], bool] | None) -> None:
        if is_unwanted and is_unwanted():
            raise ExecutionCancelledError(f"a request to {self.record.model.name} was cancelled")

    # On the runtime's thread.

    def _submit(self) -> None:
        try:
            self._submitter.submit(self.record, self._inputs.pop())
        except Exception as error:
            self._failures.append(error)
        self._done.release()

    def _run(self) -> None:
        try:
            if self._submitter.take_place(self.record):
                self._send()
            else:
                self._wait_for_place = LateScope()
                self._portal.tasks.start(self._send_later)
        except Exception as error:
            self._fail(error)

    async def _send_later(self) -> None:
        assert self._wait_for_place is not None
        try:
            with self._wait_for_place.open():
                await self._submitter.wait_for_place(self.record)
            if self._wait_for_place.cancel_called:
                self.record.leave_queue()  # its place may have come just then
            else:
                self._send()
        except Exception as error:
            self._fail(error)
        except BaseException:
            self._fail(ClosedError("the runtime is closed"))
            raise

    def _send(self) -> None:
        self._submitter.send(self.record, self._inputs.pop())
        self.record.when_ended(self._wake)

    def _wake(self) -> None:
        if isinstance(self.record.outcome, Error):
            # The calls that have brought the error still hold it, and would keep the frames that it is raised through.
            asyncio.get_running_loop().call_soon(self._done.release)
        else:
            self._done.release()

    def _fail(self, error: BaseException) -> None:
        self._inputs.clear()
        self._failures.append(error)
        self._done.release()

    def _give_up(self) -> None:
        if self._wait_for_place:
            self._wait_for_place.cancel()
        self.record.cancel()
