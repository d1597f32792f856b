"""The models, the traffic, and the most of it that a machine could serve."""

import dataclasses
import math
import random
from collections.abc import Iterator, Sequence

from simulation.costs import RESULT, TRIP


@dataclasses.dataclass(frozen=True)
class Kind:
    """A job takes `seconds` on one core, and the part `serial` of that gains nothing from more."""

    name: str
    seconds: float
    serial: float
    on_accelerator: float
    timeout: float = math.inf
    period: float | None = None  # of one stream; with none, requests come at random

    @property
    def core_cost(self) -> float:
        return self.seconds + TRIP + RESULT

    @property
    def accelerator_cost(self) -> float:
        return self.on_accelerator + TRIP + RESULT

    def on_cores(self, threads: int) -> float:
        waking = 0.00002 * (threads - 1)
        return self.seconds * (self.serial + (1 - self.serial) / threads) + waking


CAMERA = Kind("camera", 0.014, 0.12, 0.002, timeout=1 / 30, period=1 / 30)
AUDIO = Kind("audio", 0.001, 0.8, 0.0006, timeout=0.032, period=0.032)
QUERY = Kind("query", 0.035, 0.12, 0.003, timeout=0.4)
BULK = Kind("bulk", 0.2, 0.04, 0.012)
# Each kind's part of the work, on one core.
MIX = {CAMERA: 0.5, AUDIO: 0.01, QUERY: 0.49}


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Requests to one model: `rate` a second, or else from `callers` who each wait for one result after another."""

    model: str
    kind: Kind
    rate: float = 0.0
    callers: int = 0
    priority: int = 1

    def arrivals(self, seconds: float, pick: random.Random) -> Iterator[float]:
        if not self.rate:
            return
        if self.kind.period is None:
            now = pick.expovariate(self.rate)
            while now < seconds:
                yield now
                now += pick.expovariate(self.rate)
            return
        streams = math.ceil(self.rate * self.kind.period - 1e-9)
        for _ in range(streams):
            # No two cameras keep quite the same time.
            period = streams / self.rate * pick.uniform(0.999, 1.001)
            first = pick.uniform(0, period)
            yield from (first + count * period for count in range(math.ceil((seconds - first) / period)))


def mixed(work: float, *, cores: int, accelerators: int, bulk: bool) -> list[Traffic]:
    """`work` is in cores. A larger machine has more models: 16 with deadlines, at 64 cores."""
    models = {CAMERA: max(1, cores // 8), AUDIO: max(1, cores // 16), QUERY: max(1, cores // 16)}
    traffic = [
        Traffic(f"{kind.name} {number}", kind, rate=work * part / kind.core_cost / models[kind])
        for kind, part in MIX.items()
        for number in range(models[kind])
    ]
    return traffic + [Traffic("bulk", BULK, callers=2 * (cores + accelerators))] * bulk


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What the best set-up completes with no deadlines: one thread a job, and on accelerators what gains most there.

    It pays for each job's way to its device and back, as every set-up here does, and for nothing else.
    """

    cores: int
    accelerators: int

    def work(self) -> float:
        """Of the mix, in cores."""
        return self._most(lambda work: {kind: work * part for kind, part in MIX.items()})

    def rest(self, work: float) -> float:
        """Bulk jobs a second, beside so much of the mix."""
        return (
            self._most(lambda bulk: {BULK: bulk} | {kind: work * part for kind, part in MIX.items()}) / BULK.core_cost
        )

    def part_used_by(self, rates: dict[Kind, float]) -> float:
        """Each completion counts for the least of the machine that it could take, priced as when the mix fills it."""
        price, left = 0.0, float(self.accelerators)
        for kind in _best_first(list(MIX)):
            if left > 0:
                price = kind.core_cost / kind.accelerator_cost
                left -= self.work() * MIX[kind] / price
        used = sum(
            rate * min(kind.core_cost, price * kind.accelerator_cost or math.inf) for kind, rate in rates.items()
        )
        return used / (self.cores + price * self.accelerators)

    def _most(self, demand) -> float:
        low, high = 0.0, 1e5
        while high - low > 1e-6:
            middle = (low + high) / 2
            low, high = (middle, high) if self._fits(demand(middle)) else (low, middle)
        return low

    def _fits(self, demand: dict[Kind, float]) -> bool:
        left, on_cores = float(self.accelerators), 0.0
        for kind in _best_first(list(demand)):
            moved = min(demand[kind], left * kind.core_cost / kind.accelerator_cost)
            left -= moved * kind.accelerator_cost / kind.core_cost
            on_cores += demand[kind] - moved
        return on_cores <= self.cores


def _best_first(kinds: Sequence[Kind]) -> list[Kind]:
    return sorted(kinds, key=lambda kind: kind.accelerator_cost / kind.core_cost)
