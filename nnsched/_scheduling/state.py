"""What the scheduler remembers of models and executions."""

import collections
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

import msgspec

from nnsched._heap import Heap
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.estimates import Estimates, Size
from nnsched._scheduling.plan import ScheduledPlan, Widths

if TYPE_CHECKING:
    from nnsched._scheduling.accounts import Account, Level
    from nnsched._scheduling.events import Submitted
    from nnsched._scheduling.flows import Claim, Flow, ReadyStep
    from nnsched._scheduling.job import ScheduledJob

# The negated priority, then the deadline: the lowest goes first.
Urgency = tuple[int, float]
_WAITS_KEPT = 16


class Tenant:
    """One program's use of one model, or else all the trials of compiles.

    It shares no estimate and no time with another.
    """

    def __init__(self, program: int = 0, *, is_compiling: bool = False) -> None:
        self.program, self.is_compiling = program, is_compiling
        self.accounts: dict[Level, Account] = {}
        self.alarms: Heap[ScheduledExecution] = Heap()
        self.routes: dict[ScheduledPlan, Route] = {}

    def add_route(self, plan: ScheduledPlan) -> "Route":
        self.routes = {other: route for other, route in self.routes.items() if not other.is_retired}
        return self.routes.setdefault(plan, Route(self, plan))


class Route:
    """One tenant's use of one plan."""

    def __init__(self, tenant: Tenant, plan: ScheduledPlan) -> None:
        self.tenant, self.plan, self.estimates = tenant, plan, Estimates(plan)
        self.flows: dict[Hashable, Flow] = {}
        # For `back_pressure`: the executions that have started, in order, and the claims that wait for one to end.
        self.under_way: list[tuple[Urgency, int]] = []
        self.held_back: dict[Claim, None] = {}
        # For how long its requests have waited lately, as of that moment.
        self.pressure, self.pressure_at = 0.0, -math.inf


class Promise(msgspec.Struct, frozen=True, gc=False):
    """The core-microseconds that one step has been promised on a device, at this urgency."""

    widths: Widths
    urgency: Urgency
    work: int
    is_ready: bool = True  # or else it waits for other steps

    def book(self, sign: int) -> None:
        for budget in self.widths[0].budgets:
            budget.promised[-self.urgency[0]].add(self.urgency[1], sign * self.work, is_ready=self.is_ready)


class ScheduledExecution:
    # What few executions need stays at these values, and so costs the others nothing.
    ahead: "ScheduledExecution | None" = None  # the one of its producers that is just ahead of it in a stream
    successor: "ScheduledExecution | None" = None  # which has taken its place
    has_failed = False  # on a device, or with a worker
    is_let_through = False  # it runs whatever the estimates say
    loops: dict[int, float] | None = None  # with a `loop_timeout`: by when each running loop must end
    tails: list[tuple[float, float]] | None = None  # see `admission.after`
    place: tuple[Urgency, int] | None = None  # among those of its route that are under way
    # For `blame`: when it has waited for which cores, and for how long it has waited for each model's executions.
    waits_for_cores: collections.deque[tuple[float, float, tuple[Budget, ...]]] | None = None
    waits_for_producers: dict[str, float] | None = None
    consumers: Heap["ScheduledExecution"] | None = None  # by their urgency

    def __init__(self, request: "Submitted", now: float, arrival: int, *, alone: bool) -> None:
        self.request, self.submitted, self.arrival, self.name = request, now, arrival, request.name
        self.route = request.tenant.routes.get(request.plan) or request.tenant.add_route(request.plan)
        self.alone = alone  # nothing else has been under way since it arrived
        self.live, self.has_started = True, False
        self.shapes, self.deadline, self.fences = request.shapes, request.deadline, request.fences
        self.urgency: Urgency = -request.priority, request.deadline  # its own, or that of its most urgent consumer
        self.producers: set[ScheduledExecution] = set()
        self.released: float | None = None
        self.size: Size | None = None  # known by its release
        self.waits = request.plan.waits.copy()  # for each step
        self.unfinished = request.plan.length
        self.promises: dict[int, Promise] = {}  # by step
        self.queued: dict[int, ReadyStep] = {}
        self.jobs: list[ScheduledJob] = []

    def note_wait(self, start: float, end: float, budgets: tuple[Budget, ...]) -> None:
        if self.deadline < math.inf:
            self.waits_for_cores = self.waits_for_cores or collections.deque(maxlen=_WAITS_KEPT)
            self.waits_for_cores.append((start, end, budgets))

    def wait_for(self, producer: "ScheduledExecution") -> None:
        producer.consumers = producer.consumers or Heap()
        producer.consumers.put(self, (self.urgency, self.arrival))
        self.producers.add(producer)

    def follow(self, ahead: "ScheduledExecution") -> None:
        self.ahead = ahead
        self.wait_for(ahead)

    def lose_producer(self, producer: "ScheduledExecution", now: float) -> bool:
        """That has ended. Whether this one has closed up behind another in their stream."""
        # It is to blame for all of the wait that no earlier one accounts for.
        waits = self.waits_for_producers = self.waits_for_producers or {}
        waits[producer.name] = waits.get(producer.name, 0.0) + now - self.submitted - sum(waits.values())
        self.producers.remove(producer)
        ahead = self.ahead
        if ahead is None or ahead.request.execution != producer.request.execution:
            return False
        while ahead and not ahead.live:
            ahead = ahead.successor or ahead.ahead
        self.ahead = None
        if ahead:
            self.follow(ahead)
        return ahead is not None

    @property
    def is_awaited(self) -> bool:
        return bool(self.consumers and self.consumers.items)

    def take_size(self) -> None:
        """Its inputs exist now. It may have waited long, so what was worked out from the estimates is stale."""
        self.size, self.tails = self.route.estimates[self.shapes or ()], None

    def afresh(self, request: "Submitted") -> "ScheduledExecution":
        """One that takes this one's place, with nothing run. Jobs that are still stopping refer to the old one."""
        new = ScheduledExecution(request, self.submitted, self.arrival, alone=False)
        new.deadline, new.urgency, new.fences, new.released = self.deadline, self.urgency, self.fences, self.released
        new.consumers, new.shapes, new.ahead, new.has_started = (
            self.consumers,
            self.shapes,
            self.ahead,
            self.has_started,
        )
        new.waits_for_cores, new.waits_for_producers, self.live = self.waits_for_cores, self.waits_for_producers, False
        new.has_failed, self.successor = self.has_failed, new
        for consumer in self.consumers.items if self.consumers else ():
            consumer.producers.remove(self)
            consumer.producers.add(new)
        for producer in self.producers:
            assert producer.consumers is not None
            producer.consumers.discard(self)
            new.wait_for(producer)
        return new

    def allowance(self) -> float:
        """The most time that it could have had to run."""
        return min(self.request.deadline - self.submitted + self.request.held_up, self.request.after_fence)
