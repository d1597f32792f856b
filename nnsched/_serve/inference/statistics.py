"""What has become of each version's requests, as Triton's statistics and as Prometheus's metrics."""

import collections
import time
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import Metric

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


class Counts:
    """Times are seconds."""

    def __init__(self) -> None:
        self.pending = self.succeeded = self.rows = 0
        self.total = self.queued = self.computing = self.failing = self.last = 0.0
        self.failures: collections.Counter[str] = collections.Counter()  # by Triton's reasons
        self.misses: collections.Counter[tuple[str, str]] = collections.Counter()  # by phase and culprit
        self.batches: collections.Counter[int] = collections.Counter()  # by rows
        self.batch_seconds: collections.defaultdict[int, float] = collections.defaultdict(float)
        self._batch = 0.0, 0  # the latest one's start, and its rows so far

    def succeed(self, timing: Timing, rows: int, seconds: float) -> None:
        self.succeeded, self.rows, self.last = self.succeeded + 1, self.rows + rows, time.time()
        computing = timing.on_device
        self.total += seconds
        self.queued += timing.total - computing
        self.computing += computing
        # The requests of one batch have one start, and end one after another.
        start = timing.steps[0].start if timing.steps else time.monotonic()
        if start == self._batch[0]:
            self.batches[before := self._batch[1]] -= 1
            self.batch_seconds[before] -= computing
            rows += before
        self._batch = start, rows
        self.batches[rows] += 1
        self.batch_seconds[rows] += computing

    def fail(self, error: BaseException, status: Status | None, seconds: float) -> None:
        """With no `status`, its client has left."""
        self.failures[_REASONS.get(status, "OTHER")] += 1
        self.failing += seconds
        if isinstance(error, DeadlineMissedError):
            cause = error.phase, next(iter(error.behind), "")
            self.misses[cause if cause in self.misses or len(self.misses) < _MOST_CULPRITS else (error.phase, "")] += 1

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


def metrics(counts: Mapping[tuple[str, str], Counts], *, sequences: int) -> Iterator[Metric]:
    """Triton's counters have no `_total`, which Prometheus's library would add to any that it knew for one."""
    figures: dict[str, tuple[str, Any]] = {
        "request_success": ("Requests that have succeeded", lambda each: each.succeeded),
        "count": ("Their rows", lambda each: each.rows),
        "exec_count": ("Their batches", lambda each: each.batches.total()),
        "request_duration_us": ("Their time in all", lambda each: round(each.total * 1e6)),
        "queue_duration_us": ("Their time in queues", lambda each: round(each.queued * 1e6)),
        "compute_infer_duration_us": ("Their time on devices", lambda each: round(each.computing * 1e6)),
        "pending_request_count": ("Requests under way", lambda each: each.pending),
    }
    labelled = [({"model": model, "version": version}, each) for (model, version), each in counts.items()]
    for name, (meaning, figure) in figures.items():
        metric = Metric(f"nv_inference_{name}", meaning, "gauge" if name.startswith("pending") else "unknown")
        for labels, each in labelled:
            metric.add_sample(metric.name, labels, figure(each))
        yield metric
    failures = Metric("nv_inference_request_failure", "Requests that have failed", "unknown")
    misses = Metric("nnsched_deadline_missed", "Misses, by their phase and the model most to blame", "counter")
    for labels, each in labelled:
        for reason in dict.fromkeys([*_REASONS.values(), "OTHER"]):
            failures.add_sample(failures.name, labels | {"reason": reason}, each.failures[reason])
        for (phase, culprit), count in each.misses.items():
            misses.add_sample(f"{misses.name}_total", labels | {"phase": phase, "behind": culprit}, count)
    still_open = Metric("nnsched_sequences", "Sequences that are open", "gauge")
    still_open.add_sample(still_open.name, {}, sequences)
    yield from (failures, misses, still_open)


def loading_metrics(
    loading: Mapping[tuple[str, str], Mapping[str, Any]], memory: Mapping[str, Any]
) -> Iterator[Metric]:
    labelled = [({"model": model, "version": version}, each) for (model, version), each in loading.items()]
    for name, kind, key, meaning in (
        ("loaded", "gauge", "loaded", "Whether it has its workers"),
        ("resident_bytes", "gauge", "resident", "The memory of its workers"),
        ("loads", "counter", "loads", "Its loads, with that of its check"),
        ("unloads", "counter", "unloads", "Its unloads"),
        ("load_seconds", "counter", "load_time", "The time of all its loads"),
        ("last_load_seconds", "gauge", "last_load_time", "The time of its latest load"),
    ):
        metric = Metric(f"nnsched_model_{name}", meaning, kind)
        for labels, each in labelled:
            metric.add_sample(f"{metric.name}_total" if kind == "counter" else metric.name, labels, float(each[key]))
        yield metric
    kept = Metric("nnsched_model_kept", "Why idleness does not unload it", "gauge")
    for labels, each in labelled:
        if each["kept"]:
            kept.add_sample(kept.name, labels | {"reason": each["kept"]}, 1)
    yield kept
    for name, key, meaning in (
        ("workers_bytes", "workers", "The memory of all the server's workers"),
        ("workers_limit_bytes", "model_memory", "What --model-memory allows them"),
    ):
        metric = Metric(f"nnsched_{name}", meaning, "gauge")
        metric.add_sample(metric.name, {}, memory[key])
        yield metric
