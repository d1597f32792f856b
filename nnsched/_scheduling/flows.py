"""Steps that wait for their turn.

A flow queues those that are alike, and has a claim on each device that could run them.
"""

import bisect
import enum
import math
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from nnsched._heap import Heap
from nnsched._scheduling.accounts import Account
from nnsched._scheduling.budget import Budget, Line
from nnsched._scheduling.estimates import Times
from nnsched._scheduling.lengths import Lengths
from nnsched._scheduling.plan import Widths
from nnsched._scheduling.state import Route, ScheduledExecution, Tenant

if TYPE_CHECKING:
    from nnsched._scheduling.job import ScheduledJob

AccountOf = Callable[[Tenant, Budget, int, bool], Account]


class Tie(enum.IntEnum):
    """What a step is confined to, if it may not run on just any variant."""

    NONE = 0
    FIRST_VARIANT = enum.auto()  # since a device or a worker has failed its execution
    HOME_WORKER = enum.auto()  # which has its device buffers


UNTIED = Tie.NONE  # a plain name is quicker to look up than a member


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

    __slots__ = ("execution", "flow", "group", "is_wanted", "since", "size", "solo", "step", "times")

    def __init__(self, execution: ScheduledExecution, flow: "Flow", now: float, *, solo: bool) -> None:
        """`solo` keeps it out of batches."""
        size = execution.size
        assert size is not None
        self.execution, self.flow, self.step, self.since, self.solo = execution, flow, flow.step, now, solo
        self.size, self.times = size, size.profile[flow.step]
        self.is_wanted = True  # until its execution ends or starts again, which its job may outlast
        can_join = size.rows < flow.needs.max_rows and not solo
        self.group = size.row_shapes if can_join else None  # equal for those that can share a job


class Claim:
    """A flow's standing on one device. One that `is_standby` only takes over what waits too long for another."""

    __slots__ = ("account", "boosted_job", "budgets", "flow", "is_standby", "line", "widths")

    def __init__(self, flow: "Flow", widths: Widths, account: Account, *, is_standby: bool) -> None:
        self.flow, self.widths, self.budgets, self.account, self.is_standby = (
            flow,
            widths,
            widths[0].budgets,
            account,
            is_standby,
        )
        self.line: Line | None = None  # None while it waits for something other than cores
        self.boosted_job: ScheduledJob | None = None  # the job whose worker it waits for, and which has its rank


class Grade(Heap[ReadyStep]):
    """Waiting steps that could share a job, and whose lengths are about the same."""

    rows = 0


class Group(dict[Lengths, Grade]):
    """Waiting steps that could share a job, by their grades. `order` sorts the grades by their area."""

    def __init__(self) -> None:
        self.order: list[tuple[int, Lengths]] = []

    def add(self, ready: ReadyStep, rank: object) -> None:
        lengths = ready.size.grade
        grade = self.get(lengths)
        if grade is None:
            grade = self[lengths] = Grade()
            bisect.insort(self.order, (math.prod(lengths), lengths))
        grade.put(ready, rank)
        grade.rows += ready.size.rows

    def remove(self, ready: ReadyStep) -> None:
        lengths = ready.size.grade
        grade = self[lengths]
        grade.discard(ready)
        grade.rows -= ready.size.rows
        if not grade.items:
            del self[lengths]
            del self.order[bisect.bisect_left(self.order, (math.prod(lengths), lengths))]


class Flow:
    """The ready steps of one route and one kind, in order.

    Those with no deadline have one flow for all devices, so that they start in order of arrival.
    """

    def __init__(self, route: Route, kind: Kind) -> None:
        self.step, self.priority, self.is_timed, self.tie, self.bound = kind
        self.route, self.needs = route, route.plan.steps[kind.step]
        self.queue: Heap[ReadyStep] = Heap()
        self.claims: list[Claim] = []
        self.devices: list[Widths] = []  # the list in `needs` that the claims were made for
        self.jobs = 0  # how many its steps would make, once batched
        self.busy_since = self.last_arrival = self.last_start = -math.inf
        self._groups: dict[Hashable, Group] = {}
        self._rows: dict[Hashable, int] = {}  # by band of length: the rows that wait, and are likely to share jobs

    def renew_claims(self, account_of: AccountOf, now: float) -> None:
        """Make a claim on each device that its step has now. The old claims must have left their lines."""
        first = self.needs.first
        assert first is not None
        old, self.claims = self.claims, []
        self.devices = self.needs.devices
        for widths in self.devices if self.tie is Tie.NONE else [(first,)]:
            account = account_of(self.route.tenant, widths[0].budgets[-1], self.priority, self.is_timed)
            self.claims.append(Claim(self, widths, account, is_standby=self.bound not in (None, widths[0].device)))
        if self.jobs:  # the new ones first, so that an account which has both is never taken to be idle
            self._count(self.claims, self.jobs, now, is_waiting=True)
            self._count(old, -self.jobs, now, is_waiting=False)

    def add(self, ready: ReadyStep, now: float) -> bool:
        """Queue a step, and say whether the claims have to be lined up again. Not if it only joins a waiting batch."""
        if not self.jobs:
            self.busy_since = self.last_start = now
        self.last_arrival = now
        rank = ready.execution.urgency[1], ready.execution.arrival
        self.queue.put(ready, rank)
        more = 1
        if ready.group is not None:
            group = self._groups.get(ready.group) or self._groups.setdefault(ready.group, Group())
            group.add(ready, rank)
            more = self._change_rows(ready.size.band, ready.size.rows)
        if more:
            self.jobs += more
            self._count(self.claims, more, now, is_waiting=True)
        return bool(more) or self.queue.entries[0][2] is ready

    def remove(self, ready: ReadyStep, now: float) -> None:
        self.queue.discard(ready)
        more = -1
        if ready.group is not None:
            group = self._groups[ready.group]
            group.remove(ready)
            more = self._change_rows(ready.size.band, -ready.size.rows)
            if not group:
                del self._groups[ready.group]
        if more:
            self.jobs += more
            self._count(self.claims, more, now, is_waiting=self.jobs > 0)

    def groups_like(self, ready: ReadyStep) -> list[Group]:
        """The groups that a step could share a job with: this flow's, and then that of the steps with no deadline."""
        return [flow._groups[ready.group] for flow in self._joinable() if ready.group in flow._groups]  # noqa: SLF001

    def rows_like(self, ready: ReadyStep) -> int:
        """The rows of the largest job that this step is likely to be part of."""
        waiting = sum([flow._rows.get(ready.size.band, 0) for flow in self._joinable()])  # noqa: SLF001
        return min(waiting or ready.size.rows, self.needs.max_rows)

    def times_in_a_batch(self, ready: ReadyStep) -> Times:
        size = ready.size
        return self.route.estimates.profile(size.bucket, size.cells // size.rows * self.rows_like(ready))[ready.step]

    def _joinable(self) -> Iterable["Flow"]:
        untimed = self.route.flows.get(Kind(self.step, self.priority, False, self.tie, None), self)
        return (self,) if untimed is self else (self, untimed)

    def _change_rows(self, band: Hashable, rows: int) -> int:
        """Add rows to a band, or take them away. Gives the change in the number of batches that the band makes."""
        before = self._rows.pop(band, 0)
        if before + rows:
            self._rows[band] = before + rows
        return math.ceil((before + rows) / self.needs.max_rows) - math.ceil(before / self.needs.max_rows)

    @staticmethod
    def _count(claims: list[Claim], jobs: int, now: float, *, is_waiting: bool) -> None:
        for claim in claims:
            if claim.is_standby:
                continue
            claim.account.change(now, jobs)
            if is_waiting:
                claim.account.claims[claim] = None
            else:
                del claim.account.claims[claim]
