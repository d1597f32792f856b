"""Picks the requests on which a device is checked, where the compile had no inputs that could show it to be right."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from nnsched._arrays.odd_numbers import has_odd_numbers
from nnsched._dispatch.execution import Execution
from nnsched._dispatch.plan import PreparedPlan
from nnsched._planning.report import PlanReport

# A check costs as much as a compile. So it is done on the first request, then the 4th, the 16th and so on.
_BACKOFF = 4


class Reconsidered(NamedTuple):
    """`awaits_evidence` if this request has shown nothing either."""

    prepared: PreparedPlan
    report: PlanReport
    awaits_evidence: bool


# Plans the model again, with these inputs as its sample.
Reconsider = Callable[[Mapping[str, Any]], Awaitable[Reconsidered]]


class Probation:
    """Meanwhile the home engine serves the model."""

    def __init__(self, reconsider: Reconsider) -> None:
        self._reconsider = reconsider
        self._successes, self._next = 0, 1
        self._is_checking = False

    def pick(self, execution: Execution) -> Mapping[str, Any] | None:
        """The inputs of a successful execution, if a check is due. They are copied, as the caller may reuse its own."""
        self._successes += 1
        if self._is_checking or self._successes < self._next or execution.residents():
            return None
        inputs = {name: value.read() for name, value in execution.inputs().items()}
        self._next = self._successes * _BACKOFF
        if has_odd_numbers(inputs):  # which a guest would refuse
            return None
        self._is_checking = True
        return {name: copy.copy(value) for name, value in inputs.items()}

    async def check(self, inputs: Mapping[str, Any]) -> Reconsidered:
        try:
            return await self._reconsider(inputs)
        finally:
            self._is_checking = False
