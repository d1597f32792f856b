import asyncio

import pytest

import nnsched
from nnsched._api.execution import ExecutionRecord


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
