"""What the scheduler remembers of executions and jobs."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from nnsched._options import Priority
from nnsched._scheduling.estimates import Size
from nnsched._scheduling.events import StartJob, Submitted
from nnsched._scheduling.plan import Budget, ScheduledPlan

# The negated priority, then the deadline: the lowest goes first.
Urgency = tuple[int, float]
# How long an aborted job may run on. A new worker takes about as long to start and prepare.
GRACE = 1.0
# A job's way to its worker counts as its own time, up to this. Any more is a hold-up that says nothing of the step.
_LONGEST_TRIP = 0.001


def is_urgent(priority: int, deadline: float) -> bool:
    """Compiles keep out of the way of what is HIGH, or MEDIUM with a deadline."""
    return priority == Priority.HIGH or (priority == Priority.MEDIUM and deadline < math.inf)


class Flow(NamedTuple):
    """Work that starves as one: a model's requests of one kind, on the cores or on one other `device`."""

    model: str | None
    device: Budget | None
    is_pausable: bool
    priority: int
    has_deadline: bool
    program: int = 0

    @classmethod
    def of(cls, plan: ScheduledPlan, work: "ReadyStep | ScheduledJob") -> "Flow":
        needs = work.needs
        if plan.on_trial:
            return cls(None, needs.own_device, needs.pausable, Priority.LOW, has_deadline=False)
        return cls(plan.model, needs.own_device, needs.pausable, work.priority, work.deadline < math.inf, work.program)


# Errands and trials. A compile is many of them in turn, and none is to wait its own second.
COMPILES = Flow(None, None, is_pausable=True, priority=Priority.LOW, has_deadline=False)


class ScheduledExecution:
    __slots__ = (
        *("alone", "arrival", "behind", "consumers", "deadline", "fences", "has_started", "is_let_through", "jobs"),
        *("live", "loops", "producers", "queued", "released", "request", "shapes", "size", "submitted", "tails"),
        *("follows", "unfinished", "urgency", "waits"),
    )

    def __init__(self, request: Submitted, now: float, arrival: int, *, alone: bool) -> None:
        self.request, self.submitted, self.arrival = request, now, arrival
        self.alone = alone  # nothing else has been under way since it arrived
        self.live, self.has_started = True, False
        self.shapes = request.shapes
        self.deadline = request.deadline
        self.urgency: Urgency = -request.priority, request.deadline  # its own, or that of its most urgent consumer
        self.fences = request.fences
        self.producers: set[ScheduledExecution] = set()
        self.consumers: dict[ScheduledExecution, None] = {}
        self.follows: int | None = None  # the one of its producers that is just ahead of it in a stream
        self.released: float | None = None
        self.size: Size | None = None  # known by its release
        self.tails: list[tuple[float, float]] | None = None  # see `admission.tails`
        self.is_let_through = False  # it runs whatever the estimates say
        self.waits = request.plan.waits.copy()  # for each step
        self.unfinished = request.plan.length
        self.loops: dict[int, float] | None = None  # with a `loop_timeout`: by when each running loop must end
        self.queued: dict[int, ReadyStep] = {}  # by step
        self.jobs: list[ScheduledJob] = []
        self.behind: dict[str, float] = {}  # the seconds for which each model has held it up, see `Blame`

    @property
    def name(self) -> str:
        """Its model's."""
        return self.request.name or self.request.plan.model

    def blame(self, times: Iterable[tuple[str, float]]) -> None:
        for model, seconds in times:
            self.behind[model] = self.behind.get(model, 0.0) + seconds

    def wait_for(self, producer: "ScheduledExecution") -> None:
        producer.consumers[self] = None
        self.producers.add(producer)

    def follow(self, ahead: "ScheduledExecution") -> None:
        self.follows = ahead.request.execution
        self.wait_for(ahead)

    def lose_producer(self, producer: "ScheduledExecution", now: float) -> bool:
        """That has ended. Whether this one has closed up behind another in their stream."""
        # It is to blame for all of the wait that no earlier one accounts for.
        self.blame([(producer.name, now - self.submitted - sum(self.behind.values()))])
        self.producers.remove(producer)
        if self.follows == producer.request.execution:
            for ahead in producer.producers:
                if ahead.live and ahead.request.execution == producer.follows:
                    self.follow(ahead)
                    return True
        return False

    def take_size(self) -> None:
        """Its inputs exist now. It may have waited long, so what was worked out from the estimates is stale."""
        self.size, self.tails = self.request.plan.estimates.size(self.shapes or ()), None

    def afresh(self, request: Submitted) -> "ScheduledExecution":
        """One that takes this one's place, with nothing run. Jobs that are still stopping refer to the old one."""
        new = ScheduledExecution(request, self.submitted, self.arrival, alone=False)
        new.deadline, new.urgency, new.fences, new.released = self.deadline, self.urgency, self.fences, self.released
        new.producers, new.consumers, new.shapes = self.producers, self.consumers, self.shapes
        new.has_started, new.behind, new.follows, self.live = self.has_started, self.behind, self.follows, False
        for consumer in self.consumers:
            consumer.producers.remove(self)
            consumer.producers.add(new)
        for producer in self.producers:
            del producer.consumers[self]
            producer.consumers[new] = None
        return new

    def allowance(self) -> float:
        """The most time that it could have had to run."""
        return min(self.request.deadline - self.submitted + self.request.held_up, self.request.after_fence)


class ReadyStep:
    """A step of an execution that has all its values."""

    __slots__ = (
        *("deadline", "execution", "group", "needs", "priority", "program", "rank", "size", "solo", "step", "work"),
    )

    def __init__(self, execution: ScheduledExecution, step: int, *, solo: bool = False) -> None:
        """`solo` keeps it out of batches."""
        plan, size = execution.request.plan, execution.size
        assert size is not None
        self.execution, self.step, self.size, self.solo = execution, step, size, solo
        self.needs = needs = plan.steps[step]
        self.program = execution.request.program
        self.priority, self.deadline = -execution.urgency[0], execution.urgency[1]
        self.rank = self.deadline, execution.arrival, step
        self.group: Hashable = None  # equal for those that can share a job
        seconds = size.profile.steps[step].typical
        if size.rows < needs.max_rows and size.row_shapes is not None and not solo:
            self.group = plan, step, self.priority, size.row_shapes
            seconds = size.rows * (size.bucket.per_row[step].typical or seconds / needs.max_rows)
        self.work = seconds * needs.threads  # core-seconds

    @property
    def urgency(self) -> Urgency:
        return -self.priority, self.deadline

    @property
    def flow(self) -> Flow:
        return Flow.of(self.execution.request.plan, self)

    @property
    def is_tied_to_home(self) -> bool:
        return self.needs.home is not None and self.execution.request.has_buffers


class ScheduledJob:
    """One step, on one worker, for one or more executions. It outlives them if the worker is slow to stop."""

    __slots__ = (
        *("changed", "crowded", "estimate", "is_displaced", "is_paused", "is_urgent", "killed", "limit"),
        *("deadline", "is_held", "may_lead", "name", "next", "plan", "program"),
        *("members", "needs", "number", "priority", "rows", "spent", "started", "step", "worker"),
    )

    def __init__(self, number: int, worker: int, members: list[ReadyStep], now: float) -> None:
        self.number, self.worker, self.members = number, worker, members
        head = members[0]
        self.needs, self.step, self.priority, self.deadline = head.needs, head.step, head.priority, head.deadline
        self.plan, self.name, self.program = head.execution.request.plan, head.execution.name, head.program
        self.rows, profile = head.size.rows, head.size.profile
        if len(members) > 1:
            self.rows = sum(member.size.rows for member in members)
            profile = head.size.bucket.profile(self.rows)
        self.estimate = profile.steps[head.step]
        self.crowded = False  # it left others in the queue
        self.is_urgent = self.needs.pausable and is_urgent(self.priority, self.deadline)
        self.is_paused = False
        self.started = self.changed = now  # the second is when it was last paused or resumed
        self.spent = 0.0  # running, before that
        self.limit = math.inf  # once aborted, the running time at which its worker is killed
        self.killed = False
        self.is_displaced = False  # it has been aborted to free its worker, and runs again if that stops it
        self.next: ScheduledJob | None = None  # which its worker holds
        self.may_lead, self.is_held = True, False

    @property
    def urgency(self) -> Urgency:
        return -self.priority, self.deadline

    @property
    def flow(self) -> Flow:
        return Flow.of(self.plan, self)

    def elapsed(self, now: float) -> float:
        """For how long it has run."""
        return self.spent if self.is_paused else self.spent + now - self.changed

    def set_paused(self, paused: bool, now: float) -> None:
        self.spent, self.changed, self.is_paused = self.elapsed(now), now, paused

    def hold(self, now: float) -> None:
        self.is_held = True
        self.set_paused(True, now)

    def begin(self, when: float) -> None:
        """It was held, and its worker has gone on to it."""
        self.is_held, self.started = False, when
        self.set_paused(False, when)

    def start_command(self, since: float | None) -> StartJob:
        numbers, deadline = [], math.inf
        for member in self.members:
            numbers.append(member.execution.request.execution)
            deadline = min(deadline, member.execution.deadline)
        rows = [member.size.rows for member in self.members] if len(numbers) > 1 else None
        return StartJob(self.number, self.worker, numbers, self.step, deadline, rows, self.is_held, since)

    def is_wanted(self) -> bool:
        return any(member.execution.live for member in self.members)

    def learn(self, now: float, start: float, end: float, *, finished: bool) -> None:
        """Add its time to the estimates. `start` and `end` are the worker's, and either may be unknown."""
        unread = max(0.0, (self.changed if self.is_paused else now) - end)
        held_up = max(0.0, start - self.started - _LONGEST_TRIP) if self.changed == self.started else 0.0
        seconds = max(0.0, self.elapsed(now) - unread - held_up)
        if not self.members:  # it was recalled
            return
        if finished:
            self.estimate.add(seconds)
            self.plan.estimates.latest[self.step] = seconds
            self.plan.estimates.total += seconds
            if self.needs.max_rows > 1 and (self.crowded or len(self.members) > 1):
                self.members[0].size.bucket.per_row[self.step].add(seconds / self.rows)
        elif self.limit < math.inf:
            self.estimate.add_unfinished(min(seconds, self.limit - GRACE))

    def update_urgency(self) -> None:
        """It runs for all who wait for it. With nobody left, it stops with the urgency that it had."""
        own = [member.execution.urgency for member in self.members if member.execution.live] or [self.urgency]
        negated, self.deadline = min(own)
        self.priority = -negated
        self.is_urgent = self.needs.pausable and is_urgent(self.priority, self.deadline)
