"""The simple alternatives. Both know every job's usual time beforehand, and have all their workers from the start."""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Sequence

from simulation.costs import NOISE, RESULT, TRIP
from simulation.machine import Machine, Request, Run
from simulation.workloads import BULK, Kind, Traffic


class EarliestDeadlineFirst:
    """One queue, and one thread a job. A free accelerator comes first; a core is taken from the latest deadline.

    A request that could no longer end in time is skipped.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine, self._free_accelerators = machine, machine.accelerators
        self._waiting: list[tuple[float, int, Request]] = []
        self._on_cores: dict[Request, Run] = {}
        self._paused: dict[Request, Run] = {}

    def submit(self, request: Request) -> None:
        heapq.heappush(self._waiting, (request.deadline, request.number, request))
        self._deal()

    def _deal(self) -> None:
        machine, passed = self._machine, []
        while self._waiting:
            request = (entry := heapq.heappop(self._waiting))[2]
            kind, paused = request.traffic.kind, self._paused.get(request)
            needed = paused.left if paused else kind.on_accelerator if self._free_accelerators else kind.seconds
            if request.deadline <= machine.now + needed * (1 + 2 * NOISE):
                self._paused.pop(request, None)
                machine.finish(request, succeeded=False)
            elif self._free_accelerators and not paused:
                self._free_accelerators -= 1
                machine.resume(self._job(request, cores=0))
            elif len(self._on_cores) < machine.cores or self._make_way(request):
                self._on_cores[request] = self._paused.pop(request, None) or self._job(request, cores=1)
                machine.resume(self._on_cores[request])
            else:
                passed.append(entry)
                if not self._free_accelerators:
                    break
        for entry in passed:
            heapq.heappush(self._waiting, entry)

    def _make_way(self, request: Request) -> bool:
        last = max(self._on_cores, key=lambda each: (each.deadline, each.number))
        if last.deadline <= request.deadline or self._on_cores[last].since is None:
            return False
        self._paused[last] = self._on_cores.pop(last)
        self._machine.pause(self._paused[last])
        heapq.heappush(self._waiting, (last.deadline, last.number, last))
        return True

    def _job(self, request: Request, *, cores: int) -> Run:
        on_end = functools.partial(self._machine.on_loop, RESULT, self._end, request)
        return self._machine.job(request.traffic.kind, cores, on_end)

    def _end(self, request: Request) -> None:
        self._free_accelerators += self._on_cores.pop(request, None) is None
        self._machine.finish(request, succeeded=True)
        self._deal()


def best_partition(traffic: Sequence[Traffic], cores: int, accelerators: int, seconds: float) -> tuple[float, float]:
    """Each kind has cores and accelerators of its own, chosen with hindsight, and pays nothing for the event loop.

    Gives the part of the requests that is in time, and the bulk jobs a second: the most that 99.9% leaves, if any does.
    """
    pick, arrivals = random.Random(0), dict[Kind, list[float]]()
    for each in traffic:
        arrivals.setdefault(each.kind, []).extend(each.arrivals(seconds, pick))
    most = {(0, 0): 0}  # the requests in time, by the cores and accelerators that are taken
    for kind, moments in arrivals.items():
        before, most = most, {}
        for (taken, count), (more, served) in itertools.product(
            before.items(), _options(kind, sorted(moments), cores, accelerators).items()
        ):
            both = taken[0] + more[0], taken[1] + more[1]
            if both[0] <= cores and both[1] <= accelerators:
                most[both] = max(most.get(both, 0), count + served)
    total = sum(map(len, arrivals.values()))
    results = [
        (count / total, (cores - taken[0]) / BULK.core_cost + (accelerators - taken[1]) / BULK.accelerator_cost)
        for taken, count in most.items()
    ]
    return max(results, key=lambda result: (min(result[0], 0.999), result[1]))


def _options(kind: Kind, moments: list[float], cores: int, accelerators: int) -> dict[tuple[int, int], int]:
    """The requests in time, by the cores and accelerators that it gets, at its best width."""
    options = {}
    for own in range(accelerators + 1):
        for count in range(cores + 1):
            fast = [kind.on_accelerator] * own
            servers = (fast + [kind.on_cores(width)] * (count // width) for width in (1, 2))
            options[count, own] = max(_served(kind, moments, each) for each in servers)
            if options[count, own] == len(moments):
                break
    return options


def _served(kind: Kind, moments: list[float], servers: list[float]) -> int:
    """In order of arrival, each where it ends first. One that would be late there is skipped."""
    pick, served = random.Random(0), 0
    free = {seconds: [0.0] * servers.count(seconds) for seconds in servers}
    for arrival in moments if servers else ():
        end, seconds = min((max(arrival, its[0]) + seconds, seconds) for seconds, its in free.items())
        if end + 2 * NOISE * seconds <= arrival + kind.timeout:
            end += TRIP + seconds * (math.exp(pick.gauss(0, NOISE)) - 1)
            heapq.heapreplace(free[seconds], end)
            served += end <= arrival + kind.timeout
    return served
