"""Keeps what observers ask for to a small part of a thread's time."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

Answer = TypeVar("Answer")

_PART_OF_THE_TIME, _MOST_SECONDS_SAVED = 0.05, 0.25


class Rationed(Generic[Answer]):
    """An answer is fresh, unless making them has lately taken more than its part. It is then the last one again."""

    def __init__(self) -> None:
        self._seconds, self._counted = _MOST_SECONDS_SAVED, time.monotonic()

    def get(self, make: Callable[[], Answer]) -> Answer:
        now = time.monotonic()
        self._seconds = min(_MOST_SECONDS_SAVED, self._seconds + (now - self._counted) * _PART_OF_THE_TIME)
        self._counted = now
        if self._seconds > 0:
            start = time.thread_time()
            self._last = make()
            self._seconds -= time.thread_time() - start
        return self._last
