"""The time that a budget has promised to work which is not running, and the load that deadlines have put on it."""

import itertools
import math

from nnsched._options import Priority
from nnsched._scheduling.tuning import LATELY, REMEMBERED

# Work is in whole microseconds of one core, so that a sum which has been taken back is exactly 0.
MICROSECONDS = 1e6
# Promises are summed in a tree by deadline, so that no question has to go over them all. Its leaves are about a
# millisecond wide, and each node has up to 64 children. A node's number is its children's, less their last bits.
_TICKS_A_SECOND, _BITS, _DEPTH = 1024, 6, 5
_LAST_MOMENT = 1e15  # later deadlines all count as this one


class Promises:
    """The promises of one priority on one budget. Work is given in core-microseconds, and read in core-seconds."""

    def __init__(self) -> None:
        self.timed = 0  # all the work that has a deadline
        self.ready = 0  # with a deadline or none: what could run now, and so goes before any lower priority
        self._sums: list[dict[int, int]] = [{} for _ in range(_DEPTH)]  # from the leaves up

    def add(self, deadline: float, work: int, *, is_ready: bool = True) -> None:
        """Negative work takes a promise back."""
        if is_ready:
            self.ready += work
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
        """The work whose deadlines are no later: its own leaf, and at each depth the siblings to the left."""
        if not self.timed or deadline >= _LAST_MOMENT:
            return self.timed / MICROSECONDS
        node = int(deadline * _TICKS_A_SECOND)
        work = self._sums[0].get(node, 0)
        for sums in self._sums[:-1]:
            first_sibling = node >> _BITS << _BITS
            work += sum(map(sums.get, range(first_sibling, node), itertools.repeat(0)))
            node >>= _BITS
        return (work + sum([its for root, its in self._sums[-1].items() if root < node])) / MICROSECONDS

    def least_slack(self, start: float, cores: int, *, before: float, enough: float) -> float:
        """For how long all the cores could go elsewhere from `start`, with what is due `before` still in time.

        It walks the tree in order of deadline. A node is judged as if all its work were due at its earliest moment,
        and its children are looked at only if that gives less than `enough`, or than the least so far.
        """
        least, done = enough, 0
        pending = [(_DEPTH - 1, root) for root in sorted(self._sums[-1], reverse=True)]
        while pending:
            depth, node = pending.pop()
            earliest = (node << (depth * _BITS)) / _TICKS_A_SECOND
            work = self._sums[depth][node]
            if earliest >= before:
                break
            slack = earliest - start - (done + work) / MICROSECONDS / cores
            if slack < least and depth:
                children = range(node << _BITS, (node + 1) << _BITS)
                for child in filter(self._sums[depth - 1].__contains__, reversed(children)):
                    pending.append((depth - 1, child))
            else:
                least = min(least, slack)
                done += work
        return least


class Load:
    """The part of a budget that requests with deadlines have asked for, whether or not they were admitted.

    It is kept by priority and by the power of two of their timeouts. A long timeout is averaged over a long time, as a
    burst that fits into it is no overload.
    """

    def __init__(self) -> None:
        self.latest = [0.0 for _ in Priority]  # at each priority and above, as of the latest offer there
        self.refused_at = -math.inf  # when a request was last late, or turned away, behind others
        # When work with no deadline waits for several devices: this one's part of their speed for it, and when.
        self.worth, self.worth_at = 0.0, -math.inf
        # By priority and power of two: a moving average, the moment of its last change, and the seconds that it spans.
        self._parts: dict[tuple[int, int], tuple[float, float, float]] = {}

    def add(self, priority: int, timeout: float, seconds: float, now: float) -> None:
        """Count a request that would take the whole budget so many `seconds`."""
        power = math.frexp(timeout)[1]
        part, since, window = self._parts.get((priority, power)) or (0.0, now, max(LATELY, 2 * timeout))
        part = part * math.exp((since - now) / window) + seconds / window
        self._parts[priority, power] = part, now, window

    def read(self, priority: int, timeout: float, now: float) -> tuple[float, float, float]:
        """All the load at this priority and above, and the two parts of it that would pause such a request.

        Those are the load of higher priorities, and that of this priority with clearly shorter timeouts.
        """
        power, total, higher, tighter = math.frexp(timeout)[1], 0.0, 0.0, 0.0
        for (its_priority, its_power), (part, since, window) in self._parts.items():
            if its_priority >= priority:
                part *= math.exp((since - now) / window)
                total += part
                if its_priority > priority:
                    higher += part
                elif its_power < power - 1:
                    tighter += part
        return total, higher, tighter

    def is_overloaded(self, priority: int, timeout: float, now: float) -> bool:
        """It takes a refusal to show that, since any average can be passed by a burst that still fits."""
        return self.latest[priority] > 1 and now - self.refused_at < max(LATELY, timeout)

    def shortest_timeout(self, priority: int, now: float) -> float:
        """The shortest timeout that has lately come at this priority or above. It may understate that, by half."""
        parts = self._parts.items()
        powers = [power for (its, power), (_, since, _) in parts if its >= priority and now - since < REMEMBERED]
        return math.ldexp(0.5, min(powers)) if powers else math.inf
