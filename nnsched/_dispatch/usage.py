"""How one model has been used, and what its loads have taken."""

import collections
import math
import statistics
from typing import Any

from nnsched._options import Priority
from nnsched._scheduling.tuning import ROOM

_LOADS_REMEMBERED = 5
_SECONDS_REQUESTS_COUNT = 300  # towards its rate, on average


class Usage:
    """The dispatcher writes the first fields itself, since a call for each request would cost more than they do."""

    def __init__(self, *, now: float) -> None:
        self.requests, self.last, self.priority = 0, now, Priority.LOW
        self.unused: set[int | None] = set()  # the callers that have opened it, and have yet to send a request
        self.tightest = math.inf  # the shortest time that a request has been given
        self.unloaded_at: float | None = None  # while it is not ready for requests
        self.seconds_unloaded = 0.0  # before that

        self.loaded_at, self.first_load = now, 0.0
        self.loads, self.unloads, self._seconds_loading = 1, 0, 0.0
        self._reloads: collections.deque[float] = collections.deque(maxlen=_LOADS_REMEMBERED)
        self._rate, self._counted = 0.0, 0

    @property
    def rate(self) -> float:
        return self._rate + self.requests - self._counted

    @property
    def reload(self) -> float:
        """The seconds that its next load is likely to take."""
        return statistics.median_high(self._reloads) if self._reloads else self.first_load

    @property
    def least_reload(self) -> float:
        """Or 0. The first load does not count, as it may have had a graph to compile."""
        return min(self._reloads, default=0.0)

    def is_tight(self, run: float) -> bool:
        """Whether some request has had too little time for a load, and a `run` of so many seconds."""
        return self.tightest < ROOM * (self.reload + run)

    def unloaded_until(self, now: float) -> float:
        """For how long it has not been ready, in all."""
        return self.seconds_unloaded + (0.0 if self.unloaded_at is None else max(0.0, now - self.unloaded_at))

    def note_unloading(self, now: float) -> None:
        self.unloaded_at, self.unloads = now, self.unloads + 1

    def note_loaded(self, began: float, now: float, *, has_failed: bool) -> None:
        """If it `has_failed`, its requests are now the fallback's to deal with, and its time says nothing."""
        self.seconds_unloaded, self.unloaded_at = self.unloaded_until(now), None
        self.loaded_at, self.loads, self._seconds_loading = now, self.loads + 1, self._seconds_loading + now - began
        if not has_failed:
            self._reloads.append(now - began)

    def tidy(self) -> None:
        """To be called once a second."""
        self._rate, self._counted = self.rate * (1 - 1 / _SECONDS_REQUESTS_COUNT), self.requests

    def report(self, now: float, *, is_loaded: bool, kept: str | None = None) -> dict[str, Any]:
        return {
            "loaded": is_loaded,
            "kept": kept,
            "for": now - (self.loaded_at if self.unloaded_at is None else self.unloaded_at),
            "loads": self.loads,
            "unloads": self.unloads,
            "load_time": self.first_load + self._seconds_loading,
            "last_load_time": self._reloads[-1] if self._reloads else self.first_load,
        }
