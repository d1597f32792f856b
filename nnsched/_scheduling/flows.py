"""Steps that wait for their turn.

A flow queues those that are alike, and has a claim on each device that could run them.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from nnsched._heap import Heap
from nnsched._scheduling.accounts import Account
from nnsched._scheduling.budget import Budget, Line
from nnsched._scheduling.plan import Widths
from nnsched._scheduling.state import Route, ScheduledExecution, Tenant

if TYPE_CHECKING:
    from nnsched._scheduling.job import ScheduledJob

AccountOf = Callable[[Tenant, Budget, int, bool], Account]


class Tie(enum.IntEnum):
    """What a step is confined to."""

    NONE = 0
    FIRST_VARIANT = enum.auto()  # since a device or a worker has failed its execution
    HOME_WORKER = enum.auto()  # which has its device buffers


UNTIED = Tie.NONE


class Kind(NamedTuple):
    """What the steps of one flow have in common.

    Those with deadlines are `bound` to the device that has promised them.
    """

    step: int
    priority: int
    is_timed: bool
    tie: Tie
    bound: str | None


class ReadyStep:
    """A step of an execution that has all its values."""

    __slots__ = ("execution", "flow", "group", "since", "size", "solo", "step", "times")

    def __init__(self, execution: ScheduledExecution, flow: "Flow", now: float, *, solo: bool) -> None:
        """`solo` keeps it out of batches."""
        size = execution.size
        assert size is not None
        self.execution, self.flow, self.step, self.since, self.solo = execution, flow, flow.step, now, solo
        self.size, self.times = size, size.profile[flow.step]
        can_join = size.rows < flow.needs.max_rows and not solo
        self.group = size.row_shapes if can_join else None  # equal for those that can share a job


class Claim:
    """A flow's standing on one device. One that is `away` only takes over what waits too long for another device."""

    __slots__ = ("account", "away", "budgets", "flow", "hurried", "line", "widths")

    def __init__(self, flow: "Flow", widths: Widths, account: Account, *, away: bool) -> None:
        self.flow, self.widths, self.budgets, self.account, self.away = flow, widths, widths[0].budgets, account, away
        self.line: Line | None = None  # None while it waits for something other than cores
        self.hurried: ScheduledJob | None = None  # which runs on its behalf


class _Group(Heap[ReadyStep]):
    rows = 0


class Flow:
    """The ready steps of one route and one kind, in order.

    Those with no deadline have one flow for all devices, so that they start in order of arrival.
    """

    def __init__(self, route: Route, kind: Kind) -> None:
        self.step, self.priority, self.is_timed, self.tie, self.bound = kind
        self.route, self.needs = route, route.plan.steps[kind.step]
        self.queue: Heap[ReadyStep] = Heap()
        self.claims: list[Claim] = []
        self.devices: list[Widths] = []  # that those are for
        self.jobs = 0  # that its steps would make
        self.busy_since = self.last_arrival = self.last_start = -math.inf
        self._groups: dict[Hashable, _Group] = {}

    def renew_claims(self, account_of: AccountOf, now: float) -> None:
        """For the devices that its step has now. The old ones must have left their lines."""
        old, self.devices, first = self.claims, self.needs.devices, self.needs.first
        assert first is not None
        self.claims = []
        for widths in self.devices if self.tie is Tie.NONE else [(first,)]:
            account = account_of(self.route.tenant, widths[0].budgets[-1], self.priority, self.is_timed)
            self.claims.append(Claim(self, widths, account, away=self.bound not in (None, widths[0].device)))
        if self.jobs:
            self._count(self.claims, self.jobs, now, is_waiting=True)
            self._count(old, -self.jobs, now, is_waiting=False)

    def add(self, ready: ReadyStep, now: float) -> None:
        if not self.jobs:
            self.busy_since = self.last_start = now
        self.last_arrival, rank = now, (ready.execution.urgency[1], ready.execution.arrival)
        self.queue.put(ready, rank)
        more = 1
        if ready.group is not None:
            group = self._groups.get(ready.group) or self._groups.setdefault(ready.group, _Group())
            group.put(ready, rank)
            more = self._change_rows(group, ready.size.rows)
        self.jobs += more
        self._count(self.claims, more, now, is_waiting=True)

    def remove(self, ready: ReadyStep, now: float) -> None:
        self.queue.discard(ready)
        more = -1
        if ready.group is not None:
            group = self._groups[ready.group]
            group.discard(ready)
            more = self._change_rows(group, -ready.size.rows)
            if not group.items:
                del self._groups[ready.group]
        self.jobs += more
        self._count(self.claims, more, now, is_waiting=self.jobs > 0)

    def like(self, ready: ReadyStep) -> Iterator[ReadyStep]:
        """Those that could share a job with it, itself included, most urgent first."""
        untimed = self.route.flows.get(Kind(self.step, self.priority, False, self.tie, None))
        for flow in dict.fromkeys([self, untimed or self]):
            yield from flow._groups.get(ready.group, ())  # noqa: SLF001

    def rows_like(self, ready: ReadyStep) -> int:
        """Of the largest job that it could be part of."""
        group = self._groups.get(ready.group)
        return min(group.rows if group else ready.size.rows, self.needs.max_rows)

    def _change_rows(self, group: _Group, rows: int) -> int:
        """Gives the change in the batches that it makes."""
        before, group.rows = group.rows, group.rows + rows
        return math.ceil(group.rows / self.needs.max_rows) - math.ceil(before / self.needs.max_rows)

    @staticmethod
    def _count(claims: list[Claim], jobs: int, now: float, *, is_waiting: bool) -> None:
        for claim in claims:
            if claim.away:
                continue
            claim.account.change(now, jobs)
            if is_waiting:
                claim.account.claims[claim] = None
            else:
                del claim.account.claims[claim]
