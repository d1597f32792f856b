"""The bound on one model's queue at one priority."""

import collections

import anyio


class QueueLimit:
    """Counts the requests that have not started. Callers that wait for a place get one in order of arrival."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = size
        self._waiting: collections.OrderedDict[anyio.Event, None] = collections.OrderedDict()

    @property
    def is_full(self) -> bool:
        return self._free <= 0

    def take(self, *, force: bool = False) -> bool:
        """`force` is for a request that is about to free a place."""
        if self._free <= 0 and not force:
            return False
        self._free -= 1
        return True

    async def wait_and_take(self) -> None:
        if self.take():
            return
        turn = anyio.Event()
        self._waiting[turn] = None
        try:
            await turn.wait()
        except BaseException:
            if turn.is_set():
                self.give_back()
            else:
                del self._waiting[turn]
            raise

    def give_back(self) -> None:
        if self._waiting and self._free >= 0:
            self._waiting.popitem(last=False)[0].set()
        else:
            self._free += 1
