"""Keeps an execution of a split model from starting while its values would only pile up in front of a later step."""

import bisect

from nnsched._scheduling.plan import ScheduledPlan
from nnsched._scheduling.state import ScheduledExecution


def holds_back(execution: ScheduledExecution) -> bool:
    """Whether an execution that has not started is to wait, as enough others are under way.

    Only those that go before it count, so that it never waits for one that waits for it.
    """
    ahead = bisect.bisect_left(execution.route.under_way, (execution.urgency, execution.arrival))
    return execution.place is None and ahead > 1 and ahead >= _capacity(execution.route.plan)


def enter(execution: ScheduledExecution) -> None:
    if execution.place is None:
        execution.place = execution.urgency, execution.arrival
        bisect.insort(execution.route.under_way, execution.place)


def leave(execution: ScheduledExecution) -> None:
    assert execution.place is not None
    del execution.route.under_way[bisect.bisect_left(execution.route.under_way, execution.place)]
    execution.place = None


def _capacity(plan: ScheduledPlan) -> int:
    """How many executions keep all the plan's workers busy, with one job's worth ready for the slowest step."""
    total = most = 0
    for needs in plan.steps:
        jobs = 0
        for widths in needs.devices:
            size = widths[0].budgets[0].size
            at_once = [min(len(variant.holders.workers), size // variant.threads) for variant in widths]
            jobs += max(1, *at_once)
        total += jobs * needs.max_rows
        most = max(most, jobs * needs.max_rows)
    return total + most
