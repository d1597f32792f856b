"""One step, on one worker, for one or more executions."""

import enum
import math
from typing import TYPE_CHECKING

from nnsched._scheduling.accounts import Account
from nnsched._scheduling.budget import Rank
from nnsched._scheduling.plan import Variant
from nnsched._scheduling.state import Promise, Urgency
from nnsched._scheduling.tuning import ROOM, ROUND_TRIP

if TYPE_CHECKING:
    from nnsched._scheduling.flows import Claim, ReadyStep


class State(enum.IntEnum):
    """Whether a job has cores."""

    READY = enum.auto()  # it is being started, or moved to another account
    HELD = enum.auto()  # in a busy worker, to run next
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    ENDED = enum.auto()


# A plain name is looked up in a fraction of the time that a member takes.
READY, HELD, RUNNING, PAUSED, ENDED = State
TRANSITIONS = {
    READY: (HELD, RUNNING, PAUSED),
    HELD: (RUNNING, PAUSED, ENDED),
    RUNNING: (READY, PAUSED, ENDED),
    PAUSED: (READY, RUNNING, ENDED),
}


class Fate(enum.Enum):
    """Whether a job is to finish. Whatever its fate, it is run and paused like any other until its worker lets go."""

    WANTED = enum.auto()
    DISPLACED = enum.auto()  # it has been aborted to free its worker, and runs again if that stops it
    ABORTED = enum.auto()  # nobody wants its result
    KILLED = enum.auto()  # it would not stop, so its worker is being killed


WANTED, KILLED = Fate.WANTED, Fate.KILLED  # these two are tested for every job


class ScheduledJob:
    """A job outlives its executions if its worker is slow to stop. One that has been recalled has no `members`."""

    rank: Rank
    due = math.inf  # the deadline in its rank
    state, fate = READY, Fate.WANTED
    spent = 0.0  # the seconds for which it had run when its state last changed
    aborted_after = kill_after = math.inf  # in seconds of running
    next: "ScheduledJob | None" = None  # the job that its worker holds ready behind it
    may_lead = True  # false once a job could not be held behind it
    promise: Promise | None = None  # for the rest of its work, while it is not running
    borrowed_ranks: "dict[Claim, Rank] | None" = None  # from the claims that wait for its worker

    def __init__(
        self, number: int, members: list["ReadyStep"], claim: "Claim", variant: Variant, worker: int, now: float
    ) -> None:
        head = members[0]
        self.number, self.members, self.variant, self.worker = number, members, variant, worker
        self.flow, self.widths, self.account = claim.flow, claim.widths, claim.account
        self.step, self.name, self.arrival = head.step, head.execution.name, head.execution.arrival
        self.budgets, self.urgency = variant.budgets, head.execution.urgency
        self.is_urgent = variant.pausable and claim.account.level.is_urgent
        self.size, self.times = head.size, head.times
        if len(members) > 1:
            self.size = self.flow.route.estimates.joined([member.size for member in members])
            self.times = self.size.profile[head.step]
        self.estimate = self.times[variant]
        self.had_a_queue = len(members) > 1 or len(self.flow.queue.items) > 1
        self.started = now
        self.changed = now  # when its state last changed

    def take_urgency(self, urgency: Urgency, account: Account) -> None:
        del self.account.jobs[self]
        account.jobs[self] = None
        self.urgency, self.account = urgency, account
        self.is_urgent = self.variant.pausable and account.level.is_urgent

    def elapsed(self, now: float) -> float:
        """For how long it has run."""
        return self.spent + now - self.changed if self.state is RUNNING else self.spent

    def is_wanted(self) -> bool:
        return any([member.is_wanted for member in self.members])

    def learn(self, now: float, start: float, end: float, *, is_finished: bool) -> None:
        """Add its time to the estimates. `start` and `end` are the worker's, and either may be unknown."""
        was_recalled = not self.members
        has_failed = not is_finished and self.aborted_after == math.inf
        if was_recalled or has_failed:
            return
        seconds = self.spent
        if self.state is RUNNING:
            seconds += (end if end < now else now) - self.changed
        elif end < self.changed:  # it had ended before it was paused
            seconds -= self.changed - end
        # Its way to its worker counts as its own time, but not a hold-up there, which says nothing of the step.
        if self.changed == self.started and start > self.started + ROUND_TRIP:
            seconds -= start - self.started - ROUND_TRIP
        seconds = max(0.0, seconds)
        if is_finished and self.members[0].execution.is_let_through and seconds * ROOM < self.estimate.safe:
            self.times.forget(list(self.times))  # requests were being refused on estimates that no longer hold
        if not is_finished:  # the time that it took to stop is not the step's
            seconds = min(seconds, self.aborted_after)
        self.times.add(self.variant, seconds, is_finished=is_finished)
        if is_finished:
            plan = self.flow.route.plan
            plan.latest[self.step] = seconds
            plan.total += seconds
            if self.flow.needs.max_rows > 1 and self.had_a_queue:
                per_cell = self.size.bucket.per_cell[self.step, self.variant.device]
                per_cell.add(seconds * self.variant.threads / self.size.cells)
            if self.size.lengths:
                self.flow.route.estimates.overheads[self.variant].add(self.size.cells, seconds)
