"""Lets a job end that may be building its engine, as TensorRT does in the first run of a size, for up to minutes.

To abort it, or to kill its worker, would only start the build again with the next request, and so for ever.
"""

import math
import time

from nnsched._graph import Shape
from nnsched._supervision.worker import Worker

_LONGEST_BUILD = 900  # seconds
_MOST_IDLE_LOOKS = 30  # a second apart. The drivers' contract allows a device as long without using the processor.


class Build:
    """A job of a size that its worker has yet to run that step on."""

    def __init__(self, worker: Worker, step: tuple[int, int], size: int) -> None:
        self._worker, self._step, self._size = worker, step, size
        self._given_up_at, self._idle_looks = time.monotonic() + _LONGEST_BUILD, 0

    @classmethod
    def of(cls, worker: Worker, step: tuple[int, int], shapes: list[Shape]) -> "Build | None":
        """`step` has the numbers of a step set and of a step. An engine is built for a range of sizes."""
        size = sum(map(math.prod, shapes))
        least, most = worker.sizes_run.get(step, (1, 0))
        return None if least <= size <= most else cls(worker, step, size)

    def note_success(self) -> None:
        least, most = self._worker.sizes_run.get(self._step, (self._size, self._size))
        self._worker.sizes_run[self._step] = min(least, self._size), max(most, self._size)

    def is_spared(self, job: int) -> bool:
        """For when nobody wants its result, and its worker is due to be killed."""
        self._idle_looks = 0 if self._worker.has_worked_since_last_look() else self._idle_looks + 1
        if self._idle_looks == 1:  # it is waiting for something, which an abort may end
            self._worker.abort(job, is_displaced=False)
        return self._idle_looks < _MOST_IDLE_LOOKS and time.monotonic() < self._given_up_at
