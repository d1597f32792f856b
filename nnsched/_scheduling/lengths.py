"""Which lengths to pad to one, so that neither the padding nor the number of jobs wastes much.

Work is counted in *cells*: a job's rows, times its padded lengths.
"""

import collections
import math
import statistics
from collections.abc import Sequence

from nnsched._scheduling.tuning import ROOM, ROUND_TRIP, SAMPLES, SMALL_PART

Lengths = tuple[int, ...]  # one for each padded axis


class JobOverhead:
    """What one more job costs, in `cells`. It is None until jobs of different sizes have been timed.

    An engine reads all the weights for each job, however small that is. For MiniLM this takes as long as two dozen
    tokens, and for a tiny model the trip to the worker takes as long as thousands.
    """

    def __init__(self) -> None:
        self.cells: float | None = None
        self._jobs: collections.deque[tuple[int, float]] = collections.deque(maxlen=8 * SAMPLES)
        self._count = 0

    def add(self, cells: int, seconds: float) -> None:
        self._jobs.append((cells, seconds))
        self._count += 1
        if self._count % SAMPLES:
            return
        # A line through the medians of the smallest third and of the largest, which slow runs do not move.
        jobs, third = sorted(self._jobs), len(self._jobs) // 3
        small, small_time = map(statistics.median, zip(*jobs[:third], strict=True))
        large, large_time = map(statistics.median, zip(*jobs[-third:], strict=True))
        if large >= ROOM * small:
            # Cells are never taken to be free, or one huge request would have a whole batch padded to its length.
            slope = max((large_time - small_time) / (large - small), SMALL_PART * max(large_time, ROUND_TRIP) / large)
            self.cells = max(small_time - slope * small, ROUND_TRIP) / slope


def cheapest_group(waiting: Sequence[tuple[Lengths, int]], place: int, *, max_rows: int, overhead: float) -> range:
    """`waiting` has lengths in order of size, each with its rows.

    This cuts the list into the groups that cost least in all, and gives the group that has `place`.
    """
    # Dynamic programming. For each prefix of the list: what its best cut costs, and where its last group starts.
    costs, starts = [0.0], [0]
    for end, (longest, _) in enumerate(waiting):
        best, best_start, rows = math.inf, end, 0
        for start in range(end, -1, -1):
            lengths, more = waiting[start]
            if len(lengths) > 1:
                longest = tuple(map(max, longest, lengths))
            rows += more
            area = math.prod(longest)
            if more * (area - math.prod(lengths)) > overhead:  # these would do better in a job of their own
                break
            cost = costs[start] + rows * area + math.ceil(rows / max_rows) * overhead
            if cost <= best:
                best, best_start = cost, start
        costs.append(best)
        starts.append(best_start)
    end = len(waiting)
    while starts[end] > place:
        end = starts[end]
    return range(starts[end], end)
