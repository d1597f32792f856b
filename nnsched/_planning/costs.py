"""What a plan costs, from the measured times of its steps. Those include getting to and from the worker."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

# A difference under 3% and 0.1 ms is noise. Following it would give the same model a different plan on every compile.
_MARGIN, _MARGIN_SECONDS = 0.03, 0.0001
# How many times as fast a plan must be to displace the default. It is no higher, because a lead that is passed over
# adds to what the trip to a worker costs already.
WORTHWHILE = 1.04
# The chance that a plan which is no faster wins enough turns anyway.
_LUCK = 1 / 32
FEWEST_TURNS = 5  # winning all of five has just that chance


class TimedStep(NamedTuple):
    seconds: float
    after: Sequence[int]
    shares: Mapping[Hashable, float]  # the part that it takes of each set of cores, or piece of hardware


def period(steps: Sequence[TimedStep]) -> float:
    """Seconds between results when there is always work: the load on the busiest cores."""
    load: defaultdict[Hashable, float] = defaultdict(float)
    for step in steps:
        for cores, share in step.shares.items():
            load[cores] += step.seconds * share
    return max(load.values())


def latency(steps: Sequence[TimedStep]) -> float:
    """Seconds for one request: the longest path, unless branches have to take turns."""
    ends: list[float] = []
    for step in steps:
        ends.append(step.seconds + max((ends[earlier] for earlier in step.after), default=0.0))
    return max(*ends, period(steps))


def is_faster(turns: Sequence[float], others: Sequence[float]) -> bool:
    """By enough to take a risk for, at the median of turns that were taken side by side."""
    if not turns:
        return False
    saved = statistics.median(other - turn for turn, other in zip(turns, others, strict=True))
    speed = statistics.median(other / turn for turn, other in zip(turns, others, strict=True))
    return speed >= WORTHWHILE and saved > _MARGIN_SECONDS


def is_beyond_noise(turns: Sequence[float], others: Sequence[float]) -> bool:
    """Whether it won more of the turns than luck explains. This sign test assumes nothing about the noise."""
    count, wins = len(turns), sum(turn < other for turn, other in zip(turns, others, strict=True))
    return bool(sum(math.comb(count, more) for more in range(wins, count + 1)) / 2**count <= _LUCK)


def beats(cost: float, other: float) -> bool:
    return cost * (1 + _MARGIN) + _MARGIN_SECONDS < other


def choose(costs: Sequence[float]) -> int:
    """The first that the cheapest does not clearly beat."""
    return next(index for index, cost in enumerate(costs) if not beats(min(costs), cost))
