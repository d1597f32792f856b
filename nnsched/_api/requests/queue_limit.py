"""The bound on one model's queue at one priority."""

import bisect
import math

import anyio

from nnsched._heap import Heap


class QueueLimit:
    """Counts the requests that have not started. It is in the caller's process, since one that waits has sent nothing.

    The scheduler decides the order, but only among the requests that it has been sent. Two exceptions to the bound keep
    a full queue from deciding for it, for callers that can wait:

    - One with a deadline is let in, up to twice the size, unless a whole queue's worth is due before it.
    - One with no deadline is let in if no other such request has a place, or it could never get its `min_share`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._taken = 0
        self._deadlines: list[float] = []  # of those that have a place and a deadline, in order
        self._timed: Heap[anyio.Event] = Heap()  # the callers that wait, by their deadlines
        self._untimed: Heap[anyio.Event] = Heap()

    @property
    def is_full(self) -> bool:
        return self._taken >= self.size

    def take(self, deadline: float = math.inf, *, force: bool = False) -> bool:
        """`force` is for a request that is about to free a place."""
        if self._taken >= self.size and not force:
            return False
        self._taken += 1
        if deadline < math.inf:
            bisect.insort(self._deadlines, deadline)
        return True

    async def wait_and_take(self, deadline: float = math.inf) -> None:
        if self._take_in_turn(deadline):
            return
        turn, waiting = anyio.Event(), self._timed if deadline < math.inf else self._untimed
        waiting.put(turn, deadline)
        try:
            await turn.wait()
        except BaseException:
            waiting.discard(turn)
            if turn.is_set():
                self.give_back(deadline)
            raise

    def give_back(self, deadline: float = math.inf) -> None:
        self._taken -= 1
        if deadline < math.inf:
            del self._deadlines[bisect.bisect_left(self._deadlines, deadline)]
        for waiting in self._timed, self._untimed:
            while waiting.items and self._take_in_turn(waiting.lowest(math.inf)):
                turn = waiting.first()
                waiting.discard(turn)
                turn.set()

    def _take_in_turn(self, deadline: float) -> bool:
        if deadline == math.inf:
            return self.take(force=self._taken == len(self._deadlines))
        has_few_ahead = bisect.bisect_right(self._deadlines, deadline) < self.size
        return self.take(deadline, force=has_few_ahead and self._taken < 2 * self.size)
