"""What has become of each version's requests, in the terms of Triton's statistics."""

import collections
import time
from typing import Any

from nnsched import DeadlineMissedError
from nnsched._serve.inference.exchange import Status
from nnsched._timing import Timing

_MOST_CULPRITS = 32  # for each version, since other programs choose their names
_REASONS = {
    Status.UNAVAILABLE: "REJECTED",
    Status.DEADLINE_EXCEEDED: "REJECTED",
    Status.INTERNAL: "BACKEND",
    None: "CANCELED",
}
FAILURE_REASONS = (*dict.fromkeys(_REASONS.values()), "OTHER")


class Counts:
    """The figures of one version of a model. Times are seconds."""

    def __init__(self) -> None:
        self.pending = self.succeeded = self.rows = 0
        self.total = self.queued = self.computing = self.failing = self.last = 0.0
        self.failures: collections.Counter[str] = collections.Counter()  # by Triton's reasons
        self.misses: collections.Counter[tuple[str, str]] = collections.Counter()  # by phase and culprit
        self.batches: collections.Counter[int] = collections.Counter()  # by rows
        self.batch_seconds: collections.defaultdict[int, float] = collections.defaultdict(float)
        self._batch = 0.0, 0  # the latest one's start, and its rows so far

    def succeed(self, timing: Timing, rows: int, seconds: float) -> None:
        self.succeeded += 1
        self.rows += rows
        self.last = time.time()
        computing = timing.on_device
        self.total += seconds
        self.queued += timing.total - computing
        self.computing += computing
        self._count_in_batch(timing.steps[0].start if timing.steps else time.monotonic(), rows, computing)

    def _count_in_batch(self, start: float, rows: int, seconds: float) -> None:
        """A result does not say which batch it was in. But the requests of a batch share its start, and end one after
        another, so each that has the latest start moves that batch to a larger size.
        """
        latest_start, rows_so_far = self._batch
        if start == latest_start:
            self.batches[rows_so_far] -= 1
            self.batch_seconds[rows_so_far] -= seconds
            rows += rows_so_far
        self._batch = start, rows
        self.batches[rows] += 1
        self.batch_seconds[rows] += seconds

    def fail(self, error: BaseException, status: Status | None, seconds: float) -> None:
        """With no `status`, its client has left."""
        self.failures[_REASONS.get(status, "OTHER")] += 1
        self.failing += seconds
        if isinstance(error, DeadlineMissedError):
            cause = error.phase, next(iter(error.behind), "")
            if cause not in self.misses and len(self.misses) >= _MOST_CULPRITS:
                cause = error.phase, ""
            self.misses[cause] += 1

    def as_tritons(self) -> dict[str, Any]:
        def spent(count: int, seconds: float = 0.0) -> dict[str, int]:
            return {"count": count, "ns": max(0, round(seconds * 1e9))}

        def computed(count: int, seconds: float) -> dict[str, Any]:
            return {
                "compute_input": spent(count),
                "compute_infer": spent(count, seconds),
                "compute_output": spent(count),
            }

        return {
            "last_inference": round(self.last * 1000),
            "inference_count": self.rows,
            "execution_count": self.batches.total(),
            "inference_stats": {
                "success": spent(self.succeeded, self.total),
                "fail": spent(self.failures.total(), self.failing),
                "queue": spent(self.succeeded, self.queued),
                **computed(self.succeeded, self.computing),
                "cache_hit": spent(0),
                "cache_miss": spent(0),
            },
            "batch_stats": [
                {"batch_size": rows, **computed(count, self.batch_seconds[rows])}
                for rows, count in sorted((+self.batches).items())
            ],
        }
