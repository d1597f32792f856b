"""The time that a budget has promised to work which is not running, and the load that deadlines have put on it."""

import itertools
import math

from nnsched._options import Priority
from nnsched._scheduling.tuning import LATELY, REMEMBERED

# Work is in whole microseconds of one core, so that a sum which has been taken back is exactly 0.
MICROSECONDS = 1e6
# A tree by deadline. Its leaves are about a millisecond wide, and each node has up to 64 children.
_TICKS_A_SECOND, _BITS, _DEPTH = 1024, 6, 5
_LAST_MOMENT = 1e15  # later deadlines all count as this one


class Promises:
    """Those of one priority. Work is given in core-microseconds, and read in core-seconds."""

    def __init__(self) -> None:
        self.timed = 0
        self.ready = 0  # with a deadline or none: what could run now, and so goes before any lower priority
        self._sums: list[dict[int, int]] = [{} for _ in range(_DEPTH)]  # from the leaves up

    def add(self, deadline: float, work: int, *, is_ready: bool = True) -> None:
        """Negative work takes a promise back."""
        self.ready += work * is_ready
        if deadline == math.inf:
            return
        self.timed += work
        node = int(min(deadline, _LAST_MOMENT) * _TICKS_A_SECOND)
        for sums in self._sums:
            sums[node] = total = sums.get(node, 0) + work
            if not total:
                del sums[node]
            node >>= _BITS

    def due_by(self, deadline: float) -> float:
        if not self.timed or deadline >= _LAST_MOMENT:
            return self.timed / MICROSECONDS
        node = int(deadline * _TICKS_A_SECOND)
        work = self._sums[0].get(node, 0)
        for sums in self._sums[:-1]:
            work += sum(map(sums.get, range(node >> _BITS << _BITS, node), itertools.repeat(0)))
            node >>= _BITS
        return (work + sum([its for root, its in self._sums[-1].items() if root < node])) / MICROSECONDS

    def least_slack(self, start: float, cores: int, *, before: float, enough: float) -> float:
        """For how long all the cores could go elsewhere from `start`, with what is due `before` still in time.

        It looks into a node only if that might give less than `enough`.
        """
        least, done = enough, 0
        pending = [(_DEPTH - 1, root) for root in sorted(self._sums[-1], reverse=True)]
        while pending:
            depth, node = pending.pop()
            earliest, work = (node << depth * _BITS) / _TICKS_A_SECOND, self._sums[depth][node]
            if earliest >= before:
                break
            slack = earliest - start - (done + work) / MICROSECONDS / cores
            if slack < least and depth:
                children = range((node + 1 << _BITS) - 1, (node << _BITS) - 1, -1)
                pending += zip(itertools.repeat(depth - 1), filter(self._sums[depth - 1].__contains__, children))
            else:
                least, done = min(least, slack), done + work
        return least


class Load:
    """The part of a budget that requests with deadlines have asked for, whether or not they were admitted.

    It is kept by priority and by the power of two of their timeouts. A long timeout is averaged over a long time, as a
    burst that fits into it is no overload.
    """

    def __init__(self) -> None:
        self.latest = [0.0 for _ in Priority]  # as last read: at each priority and above
        self.refused_at = -math.inf  # when a request was last late, or turned away, behind others
        # What this budget does for the work without deadlines that waits for it and for others; and when that was so.
        self.worth, self.worth_at = 0.0, -math.inf
        self._parts: dict[tuple[int, int], tuple[float, float, float]] = {}  # each with its moment, and its window

    def add(self, priority: int, timeout: float, seconds: float, now: float) -> None:
        """`seconds` is of the whole budget."""
        power = math.frexp(timeout)[1]
        part, since, window = self._parts.get((priority, power)) or (0.0, now, max(LATELY, 2 * timeout))
        self._parts[priority, power] = part * math.exp((since - now) / window) + seconds / window, now, window

    def read(self, priority: int, timeout: float, now: float) -> tuple[float, float]:
        """All the load at this priority and above; and that of this priority with clearly shorter timeouts."""
        power, total, tighter = math.frexp(timeout)[1], 0.0, 0.0
        for (its_priority, its_power), (part, since, window) in self._parts.items():
            if its_priority >= priority:
                part *= math.exp((since - now) / window)
                total += part
                if its_priority == priority and its_power < power - 1:
                    tighter += part
        self.latest[priority] = total
        return total, tighter

    def ahead_of(self, priority: int, timeout: float, now: float) -> float:
        """The load that would pause such a request: of higher priorities, and with clearly shorter timeouts."""
        power, ahead = math.frexp(timeout)[1], 0.0
        for (its_priority, its_power), (part, since, window) in self._parts.items():
            if its_priority > priority or (its_priority == priority and its_power < power - 1):
                ahead += part * math.exp((since - now) / window)
        return ahead

    def is_overloaded(self, priority: int, timeout: float, now: float) -> bool:
        """It takes a refusal to show that, since any average can be passed by a burst that still fits."""
        return self.latest[priority] > 1 and now - self.refused_at < max(LATELY, timeout)

    def shortest_timeout(self, priority: int, now: float) -> float:
        """Of those that have come at this priority or above, and may well come again. It may understate, by half."""
        parts = self._parts.items()
        powers = [power for (its, power), (_, since, _) in parts if its >= priority and now - since < REMEMBERED]
        return math.ldexp(0.5, min(powers)) if powers else math.inf
