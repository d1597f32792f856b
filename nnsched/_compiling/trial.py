"""Runs a plan that is being measured. It goes through the dispatcher like any other, but belongs to no model.

A trial runs at LOW priority, or at MEDIUM if no urgent job has run for a second. On a device that cannot be paused,
urgent work may have to wait for one trial job.
"""

import math
import time
from typing import Any

import anyio

from nnsched._compiling.samples import Inputs
from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.execution import Caller
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import Error, ExecutionCancelledError, duplicate
from nnsched._graph import ValueInfo
from nnsched._loop import Loop
from nnsched._memory import values
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Inline, Value
from nnsched._options import Priority
from nnsched._protocol.client import Content, Request, Success, execution_numbers
from nnsched._scheduling.state import Tenant


class TrialRun:
    """One execution of it."""

    def __init__(self, loop: Loop) -> None:
        self._ended = loop.waiter()
        self._outcome: Success | Error | None = None

    def started(self) -> None:
        pass

    def ended(self, outcome: Success | Error) -> None:
        self._outcome = outcome
        if not self._ended.done():
            self._ended.set_result(None)

    async def outcome(self) -> Success:
        await self._ended
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Error):
            raise duplicate(outcome)
        assert outcome is not None
        return outcome


class Trials:
    def __init__(self, dispatcher: Dispatcher, allocator: Allocator, loop: Loop) -> None:
        self._dispatcher, self._allocator, self._loop = dispatcher, allocator, loop
        self._tenant = Tenant(is_compiling=True)

    def is_quiet(self) -> bool:
        return self._dispatcher.is_quiet()

    async def run(self, prepared: PreparedPlan, inputs: Inputs, loop_timeout: float = math.inf) -> Inputs:
        # Traffic with no deadline may wait for a trial, which a steady stream of it would otherwise starve.
        priority = Priority.MEDIUM if self.is_quiet() else Priority.LOW
        contents = {name: self._content(inputs[name], info) for name, info in prepared.inputs.items()}
        number, run = next(execution_numbers), TrialRun(self._loop)
        caller = Caller(None, prepared.name, self._tenant, self._allocator)
        request = Request(
            time.monotonic(), priority, math.inf, loop_timeout=loop_timeout, execution=number, inputs=contents
        )
        self._dispatcher.submit(request, run, prepared, None, caller)
        try:
            success = await run.outcome()
        except anyio.get_cancelled_exc_class():
            self._dispatcher.stop(number, ExecutionCancelledError("its trial is over"))
            raise
        return {name: each.read() for name, each in success.outputs.items() if isinstance(each, Value | Inline)}

    def _content(self, given: Any, info: ValueInfo) -> Content:
        if not info.is_numeric:
            return values.pack_in(given, self._allocator)
        return values.locate(given) or values.copy_in(given, info.dtype, self._allocator)
