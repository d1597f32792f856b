"""Keeps what observers ask for to a small part of a thread's time."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from nnsched._serve.allowance import Allowance

Answer = TypeVar("Answer")

_PART_OF_THE_TIME, _MOST_SECONDS_SAVED = 0.05, 0.25


class Rationed(Generic[Answer]):
    """An answer is fresh, unless making them has lately taken more than its part. It is then the last one again."""

    def __init__(self) -> None:
        self._seconds = Allowance(_MOST_SECONDS_SAVED, per_second=_PART_OF_THE_TIME)

    def get(self, make: Callable[[], Answer]) -> Answer:
        is_in_debt = self._seconds.spend(0) > 0
        if not is_in_debt:
            start = time.thread_time()
            self._last = make()
            self._seconds.spend(time.thread_time() - start)
        return self._last
