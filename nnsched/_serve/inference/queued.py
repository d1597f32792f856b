"""Which of a model's requests have yet to start. The server tells of a start only with its next message."""

import asyncio
import collections
import math
import time
from collections.abc import Callable

from nnsched import Priority
from nnsched._api.model import submitter_of
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.served import Served

IsWaiting = Callable[[], bool]


class Queued:
    """It keeps `max_queue_size` itself, since `submit` would block the loop to ask the server about a full queue."""

    def __init__(self, served: Served) -> None:
        self._name, self._most, self._submitter = served.name, served.most_queued, submitter_of(served.model)
        self._waiting: collections.defaultdict[Priority, set[IsWaiting]] = collections.defaultdict(set)
        self._asking, self._heard_until = asyncio.Lock(), -math.inf

    def add(self, priority: Priority, is_waiting: IsWaiting) -> None:
        self._waiting[priority].add(is_waiting)

    def discard(self, priority: Priority, is_waiting: IsWaiting) -> None:
        self._waiting[priority].discard(is_waiting)

    async def check_room(self, priority: Priority) -> None:
        if self._is_full(priority):
            await self.hear_of_starts()
            if self._is_full(priority):
                raise self.full()

    def full(self) -> RefusedError:
        return RefusedError(Status.UNAVAILABLE, f"{self._name} has {self._most} requests waiting")

    async def hear_of_starts(self) -> None:
        """Of all so far. One trip to the server does for all who asked before it began."""
        asked = time.monotonic()
        async with self._asking:
            if self._heard_until < asked:
                began = time.monotonic()
                await self._submitter.caught_up()
                self._heard_until = began

    def _is_full(self, priority: Priority) -> bool:
        waiting = self._waiting[priority]
        return len(waiting) >= self._most and sum(is_waiting() for is_waiting in waiting) >= self._most
