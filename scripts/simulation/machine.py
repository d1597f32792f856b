"""A machine that exists only as a clock: its cores, its accelerators, and the one event loop that feeds them."""

import collections
import dataclasses
import heapq
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Protocol

from simulation.costs import NOISE, PAUSE, SUBMIT, TRIP
from simulation.workloads import Kind, Traffic


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    number: int
    traffic: Traffic
    arrival: float
    deadline: float


@dataclasses.dataclass(eq=False, slots=True)
class Run:
    """A job. It takes no `cores` on an accelerator."""

    cores: int
    left: float
    on_end: Callable[[], None]
    since: float | None = None  # None while it is paused
    serial: int = 0  # of the timer that counts


class Policy(Protocol):
    def submit(self, request: Request) -> None: ...


@dataclasses.dataclass
class Outcome:
    """By model, for the requests that came after the warm-up."""

    seconds: float
    submitted: collections.Counter[Traffic] = dataclasses.field(default_factory=collections.Counter)
    latencies: dict[Traffic, list[float]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    def in_time(self) -> float:
        timed = [traffic for traffic in self.submitted if not traffic.callers]
        return sum(len(self.latencies[each]) for each in timed) / sum(self.submitted[each] for each in timed)

    def rates(self) -> dict[Kind, float]:
        rates: dict[Kind, float] = collections.defaultdict(float)
        for traffic, latencies in self.latencies.items():
            rates[traffic.kind] += len(latencies) / self.seconds
        return rates


class Machine:
    def __init__(self, cores: int, accelerators: int, seed: int = 0) -> None:
        self.cores, self.accelerators, self.now = cores, accelerators, 0.0
        self._pick, self._serials = random.Random(seed), itertools.count(1)
        self._timers: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._on_cores: list[Run] = []
        self._cores_taken, self._loop_free = 0, 0.0

    def play(self, policy: Policy, traffic: Sequence[Traffic], *, warm_up: float, seconds: float) -> Outcome:
        """The traffic goes on until the last request that counts is due."""
        self._policy, self._outcome, self._from, self._to = policy, Outcome(seconds), warm_up, warm_up + seconds
        end = self._to + max((each.kind.timeout for each in traffic if not each.callers), default=0.0)
        for each in traffic:
            for arrival in [*each.arrivals(end, self._pick), *[0.0] * each.callers]:
                self.at(arrival, self._arrive, each)
        while self._timers and self._timers[0][0] <= end:
            self.now, _, call, arguments = heapq.heappop(self._timers)
            call(*arguments)
        return self._outcome

    def at(self, when: float, call: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._timers, (max(when, self.now), next(self._serials), call, arguments))

    def on_loop(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        self._loop_free = max(self.now, self._loop_free) + seconds
        self.take_a_core(seconds)
        self.at(self._loop_free, call, *arguments)

    def take_a_core(self, seconds: float) -> None:
        """If none is free, some job loses that time. One with many threads can shift some of it to the others."""
        if self._cores_taken >= self.cores:
            run = self._pick.choice(self._on_cores)
            run.left += seconds * min(1, 2 / run.cores)

    def finish(self, request: Request, *, succeeded: bool) -> None:
        traffic = request.traffic
        counted = self.now if traffic.callers else request.arrival
        if succeeded and self.now <= request.deadline and self._from <= counted < self._to:
            self._outcome.latencies[traffic].append(self.now - request.arrival)
        if traffic.callers:
            self._arrive(traffic)

    def job(self, kind: Kind, cores: int, on_end: Callable[[], None]) -> Run:
        """It has yet to be resumed."""
        seconds = kind.on_cores(cores) if cores else kind.on_accelerator
        return Run(cores, TRIP + seconds * self._pick.lognormvariate(-(NOISE**2) / 2, NOISE), on_end)

    def resume(self, run: Run) -> None:
        run.since, run.serial = self.now, next(self._serials)
        self.at(self.now + run.left, self._look_at, run, run.serial)
        if run.cores:
            self._on_cores.append(run)
            self._cores_taken += run.cores

    def pause(self, run: Run) -> None:
        self._stop(run)
        run.left = max(0.0, run.left) + PAUSE

    def abort(self, run: Run) -> None:
        """It stops at the end of an operation."""
        is_running = run.since is not None
        if is_running:
            self._stop(run)
        run.left = min(run.left, 0.0005)
        if is_running:
            self.resume(run)

    def _stop(self, run: Run) -> None:
        run.left, run.since, run.serial = run.left - (self.now - run.since), None, 0
        if run.cores:
            self._on_cores.remove(run)
            self._cores_taken -= run.cores

    def _look_at(self, run: Run, serial: int) -> None:
        if run.serial == serial:
            self._stop(run)
            if run.left > 1e-9:  # it has lost time meanwhile
                self.resume(run)
            else:
                run.on_end()

    def _arrive(self, traffic: Traffic) -> None:
        self._outcome.submitted[traffic] += self._from <= self.now < self._to
        request = Request(next(self._serials), traffic, self.now, self.now + traffic.kind.timeout)
        self.on_loop(SUBMIT, self._policy.submit, request)
