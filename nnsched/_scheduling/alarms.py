"""When each execution runs out of time: at its deadline, or when one of its loops has run for too long."""

import math
from collections.abc import Iterator

from nnsched._heap import Heap
from nnsched._scheduling.state import ScheduledExecution, Tenant
from nnsched._scheduling.tuning import ENDS_IN_A_TURN


class Alarms:
    """Each tenant has its own heap of alarms, so that thousands which go off at once hold up no other tenant."""

    def __init__(self) -> None:
        self.next = math.inf  # none goes off sooner
        self._tenants: Heap[Tenant] = Heap()  # each by a moment that is no later than its first alarm
        self._in_use = 0  # how many of them had alarms, when that was last counted

    def set(self, execution: ScheduledExecution) -> None:
        tenant, due = execution.route.tenant, execution.deadline
        if execution.loops:
            due = min(due, *execution.loops.values())
        if due == math.inf:
            self.discard(execution)
            return
        tenant.alarms.put(execution, due)
        if tenant not in self._tenants.items or due < self._tenants.items[tenant][0]:
            self._tenants.put(tenant, due)
            self.next = min(self.next, due)
            if len(self._tenants.items) > 2 * self._in_use:
                # Or a closed model's tenant would stay here until its last timeout.
                for idle in [each for each in self._tenants.items if not each.alarms.items]:
                    self._tenants.discard(idle)
                self._in_use = len(self._tenants.items)

    def discard(self, execution: ScheduledExecution) -> None:
        """Its tenant keeps its place: an early alarm costs one wake-up, and moving it would cost every request."""
        execution.route.tenant.alarms.discard(execution)

    def loop_started(self, execution: ScheduledExecution, step: int, now: float) -> None:
        due = now + execution.request.loop_timeout
        if due < execution.deadline:
            execution.loops = {step: due} | (execution.loops or {})
            self.set(execution)

    def gone_off(self, now: float) -> Iterator[ScheduledExecution]:
        """A few of each tenant's executions that are out of time. Discard each before taking the next."""
        tenants = []
        while self._tenants.lowest(math.inf) <= now:
            tenants.append(self._tenants.first())
            self._tenants.discard(tenants[-1])
        for tenant in tenants:
            for _ in range(ENDS_IN_A_TURN):
                if tenant.alarms.lowest(math.inf) > now:
                    break
                yield tenant.alarms.first()
            if tenant.alarms.items:
                self._tenants.put(tenant, tenant.alarms.lowest(math.inf))
        self.next = self._tenants.lowest(math.inf)
