"""The latest missed deadlines of a server's programs."""

import collections
import itertools
import math
import time
from collections.abc import Hashable
from typing import Any

from nnsched._errors import DeadlineMissedError
from nnsched._terms import Terms
from nnsched._timing import Timing

_MOST, _MOST_FOR_A_PROGRAM, _MOST_AHEAD = 256, 64, 3
_LONGEST_NAME = 256  # a program reports the misses in its own queues, with whatever names it likes


def describe_miss(model: str, request: Terms, error: DeadlineMissedError, timing: Timing) -> dict[str, Any]:
    """Any program may read this, so it has neither the request's label nor the error's message, which quotes that."""
    timeout = request.deadline - request.submitted
    return {
        "time": time.time(),
        "model": model,
        "priority": request.priority.name.lower(),
        "timeout": max(0.0, timeout) if math.isfinite(timeout) else None,
        "phase": error.phase,
        "queued": timing.queued,
        "loading": timing.loading,
        "behind": {
            name[:_LONGEST_NAME]: seconds for name, seconds in itertools.islice(error.behind.items(), _MOST_AHEAD)
        },
    }


class RecentMisses:
    """When it is full, the program that has the most loses its oldest, so that a flood pushes out only its own."""

    def __init__(self) -> None:
        self._misses: dict[int, dict[str, Any]] = {}  # by number
        self._numbers_of: dict[Hashable, collections.deque[int]] = {}  # by program
        self._numbers = itertools.count()

    def add(self, program: Hashable, miss: dict[str, Any]) -> None:
        number = next(self._numbers)
        self._misses[number] = miss
        own = self._numbers_of.setdefault(program, collections.deque())
        own.append(number)
        if len(own) > _MOST_FOR_A_PROGRAM:
            del self._misses[own.popleft()]
        elif len(self._misses) > _MOST:
            fullest, numbers = max(self._numbers_of.items(), key=lambda each: (len(each[1]), -each[1][0]))
            del self._misses[numbers.popleft()]
            if not numbers:
                del self._numbers_of[fullest]

    def oldest_first(self) -> list[dict[str, Any]]:
        return list(self._misses.values())
