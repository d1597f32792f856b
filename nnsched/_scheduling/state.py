"""What the scheduler remembers of models and executions."""

import collections
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

import msgspec

from nnsched._heap import Heap
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.estimates import Estimates, Shapes, Size
from nnsched._scheduling.plan import ScheduledPlan, Widths
from nnsched._terms import Terms

if TYPE_CHECKING:
    from nnsched._scheduling.accounts import Account, Level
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
        self._routes: dict[ScheduledPlan, Route] = {}

    def route(self, plan: ScheduledPlan) -> "Route":
        if plan not in self._routes:
            self._routes = {other: route for other, route in self._routes.items() if not other.is_retired}
            self._routes[plan] = Route(self, plan)
        return self._routes[plan]


class Route:
    """One tenant's use of one plan."""

    def __init__(self, tenant: Tenant, plan: ScheduledPlan) -> None:
        self.tenant, self.plan, self.estimates = tenant, plan, Estimates(plan)
        self.flows: dict[Hashable, Flow] = {}
        plan.routes.add(self)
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
        """Enter it in its budgets with 1, or take it back with -1."""
        for budget in self.widths[0].budgets:
            budget.promised[-self.urgency[0]].add(self.urgency[1], sign * self.work, is_ready=self.is_ready)


class ScheduledExecution(msgspec.Struct, eq=False):
    """One request, as the scheduler sees it.

    Whoever submits it gives the first group of fields, and may give `shapes` as late as the event that releases it.
    """

    request: Terms
    route: Route
    name: str  # what its program calls the model
    shapes: Shapes | None = ()  # of its inputs
    fences: int = 0  # the things that it waits for, other than executions
    rescuable: bool = False  # if a device fails it, it is `Stranded` rather than ended
    has_buffers: bool = False  # so each step runs in its `home` worker
    devices: dict[int, str] | None = None  # by step, where its stream last ran; the scheduler keeps it so

    submitted: float = 0.0  # when the scheduler heard of it
    arrival: int = 0
    deadline: float = math.inf
    urgency: Urgency = (0, math.inf)  # its own, or that of its most urgent consumer
    live: bool = True
    alone: bool = False  # nothing else has been under way since it arrived
    released: float | None = None  # when it had nothing more to wait for but its turn
    has_started: bool = False
    has_failed: bool = False  # on a device, or with a worker
    producers: dict["ScheduledExecution", bool] = {}  # each with whether it has to succeed
    ahead: "ScheduledExecution | None" = None  # the one of those that is just ahead of it in a stream
    consumers: Heap["ScheduledExecution"] | None = None  # by their urgency
    # For `blame`: when it has waited for which cores, and for how long it has waited for each model's executions.
    waits_for_cores: collections.deque[tuple[float, float, tuple[Budget, ...]]] | None = None
    waits_for_producers: dict[str, float] | None = None

    # Of this attempt.
    size: Size | None = None  # known by its release
    waits: list[int] = []  # for each step, how many others it still waits for
    unfinished: int = 0  # steps
    promises: dict[int, Promise] = {}  # by step
    queued: dict[int, "ReadyStep"] = {}
    jobs: list["ScheduledJob"] = []
    is_let_through: bool = False  # it runs whatever the estimates say
    loops: dict[int, float] | None = None  # with a `loop_timeout`: by when each running loop must end
    tails: list[tuple[float, float]] | None = None  # see `admission.after`
    place: tuple[Urgency, int] | None = None  # among those of its route that are under way

    def note_wait(self, start: float, end: float, budgets: tuple[Budget, ...]) -> None:
        if self.deadline < math.inf:
            self.waits_for_cores = self.waits_for_cores or collections.deque(maxlen=_WAITS_KEPT)
            self.waits_for_cores.append((start, end, budgets))

    def wait_for(self, producer: "ScheduledExecution", *, must_succeed: bool = False) -> None:
        producer.consumers = producer.consumers or Heap()
        producer.consumers.put(self, (self.urgency, self.arrival))
        self.producers[producer] = must_succeed or self.producers.get(producer, False)

    def follow(self, ahead: "ScheduledExecution") -> None:
        self.ahead = ahead
        self.wait_for(ahead)

    def lose_producer(self, producer: "ScheduledExecution", now: float) -> bool:
        """Stop waiting for a producer that has ended. Says whether it now follows an earlier one in their stream."""
        # The producer is to blame for all of the wait that no earlier one accounts for.
        waits = self.waits_for_producers = self.waits_for_producers or {}
        waits[producer.name] = waits.get(producer.name, 0.0) + now - self.submitted - sum(waits.values())
        del self.producers[producer]
        ahead = self.ahead
        if ahead is not producer:
            return False
        while ahead and not ahead.live:
            ahead = ahead.ahead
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

    def start_again(self, plan: ScheduledPlan) -> None:
        """Forget this attempt. It must have been withdrawn from every queue and job."""
        self.route, self.waits, self.unfinished = self.route.tenant.route(plan), plan.waits.copy(), plan.length
        self.size = self.loops = self.tails = None
        self.alone = self.is_let_through = False

    def allowance(self) -> float:
        """The most time that it could have had to run."""
        return min(self.request.deadline - self.submitted + self.request.held_up, self.request.after_fence)
