import asyncio
import os

import pytest

import nnsched
from nnsched._api.execution import ExecutionRecord
from tests.serving import OwnServer


class Gate:
    """A `hold` for simulated devices that can be shut again: a pipe, which is open while it has a byte in it."""

    def __init__(self):
        self._read, self._write = os.pipe()
        self.fence = nnsched.Fence.from_fd(self._read)
        self._is_open = False

    def open(self):
        OwnServer.let_all_catch_up()  # or this could overtake requests that are still on their way
        if not self._is_open:
            os.write(self._write, b"x")
        self._is_open = True

    def shut(self):
        if self._is_open:
            os.read(self._read, 1)
        self._is_open = False


async def cancelled_as_it_succeeds(runtime, running):
    """Cancels the task that awaits `running` after the runtime has ended it well, but before that task resumes."""
    task, ended = asyncio.ensure_future(running), ExecutionRecord.ended

    def cancel_after(record, outcome):
        ExecutionRecord.ended = ended
        ended(record, outcome)
        assert not isinstance(outcome, nnsched.Error)
        task.cancel()

    ExecutionRecord.ended = cancel_after
    with pytest.raises(asyncio.CancelledError):
        await task
