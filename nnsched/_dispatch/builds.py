"""Lets a job end that may be building its engine, as TensorRT does in the first run of a size, for up to minutes.

To abort it, or to kill its worker, would only start the build again with the next request, and so for ever. So a
job of a size that is new to its worker is left to end. Its request still ends on time. The worker is killed only after
15 minutes, or after 30 s without using the processor.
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
        """None if the worker has run this step on both a smaller and a larger size, as engines are built for a range.

        `step` has the numbers of a worker group and of a step.
        """
        size = sum(map(math.prod, shapes))
        least, most = worker.sizes_run.get(step, (1, 0))  # an empty range
        return None if least <= size <= most else cls(worker, step, size)

    def note_success(self) -> None:
        least, most = self._worker.sizes_run.get(self._step, (self._size, self._size))
        self._worker.sizes_run[self._step] = min(least, self._size), max(most, self._size)

    def is_spared(self, job: int) -> bool:
        """Whether to let the job run on. It is asked once a second, each time that the worker is due to be killed."""
        self._idle_looks = 0 if self._worker.has_worked_since_last_look() else self._idle_looks + 1
        if self._idle_looks == 1:  # it is waiting for something, which an abort may end
            self._worker.abort(job, is_displaced=False)
        return self._idle_looks < _MOST_IDLE_LOOKS and time.monotonic() < self._given_up_at
