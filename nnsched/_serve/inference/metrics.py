"""`/metrics`, for Prometheus. No label has a value that a client can choose, so none can make it grow."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import prometheus_client
from prometheus_client.core import Metric

from nnsched import Runtime
from nnsched._connection.remote.connection import RemoteConnection
from nnsched._loop import in_thread
from nnsched._serve.inference import turns
from nnsched._serve.inference.inferences import Inferences
from nnsched._serve.inference.repository import Repository
from nnsched._serve.inference.statistics import FAILURE_REASONS, Counts

_Version = tuple[str, str]  # a model's name, and its version

# Triton's counters have no `_total`, which Prometheus's library would add to any that it knew for a counter.
_TRITONS: dict[str, tuple[str, str, Callable[[Counts], int]]] = {
    "request_success": ("unknown", "Requests that have succeeded", lambda each: each.succeeded),
    "count": ("unknown", "Their rows", lambda each: each.rows),
    "exec_count": ("unknown", "Their batches", lambda each: each.batches.total()),
    "request_duration_us": ("unknown", "Their time in all", lambda each: round(each.total * 1e6)),
    "queue_duration_us": ("unknown", "Their time in queues", lambda each: round(each.queued * 1e6)),
    "compute_infer_duration_us": ("unknown", "Their time on devices", lambda each: round(each.computing * 1e6)),
    "pending_request_count": ("gauge", "Requests under way", lambda each: each.pending),
}
_OF_LOADING = {  # with the key of each in `Loading.versions`
    "loaded": ("gauge", "Whether it has its workers", "loaded"),
    "resident_bytes": ("gauge", "The memory of its workers", "resident"),
    "loads": ("counter", "Its loads, with that of its check", "loads"),
    "unloads": ("counter", "Its unloads", "unloads"),
    "load_seconds": ("counter", "The time of all its loads", "load_time"),
    "last_load_seconds": ("gauge", "The time of its latest load", "last_load_time"),
}


class Loading(NamedTuple):
    """From `Runtime.stats()`: each version's `loading` with its `resident` bytes, and the `memory` of all."""

    versions: dict[_Version, dict[str, Any]]
    memory: dict[str, Any]


class Metrics:
    """A scrape shares the event loop with every request, so it neither blocks the loop nor keeps it for long."""

    def __init__(self, repository: Repository, inferences: Inferences) -> None:
        self._repository, self._inferences = repository, inferences
        self._asking: asyncio.Task[Loading] | None = None

    async def text(self) -> bytes:
        loading, counts = await self.loading(), self._inferences.counts
        listed = {version: counts[version] for version in (*loading.versions, *counts)}
        parts = []
        for metrics in _of_requests(listed, sequences=len(self._inferences.sequences)), _of_loading(loading):
            for metric in metrics:
                parts.append(prometheus_client.generate_latest(_Only(metric)))
                await turns.for_long_work()
        return b"".join(parts)

    async def loading(self) -> Loading:
        """Scrapes that overlap share one question to the server, so that a flood of them takes only one thread."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return await asyncio.shield(self._asking)

    async def _ask(self) -> Loading:
        # Holding these keeps their models open, and so in the statistics, even if a client unloads one meanwhile.
        all_served = self._repository.all_served()
        stats = await _stats_of(self._repository.runtime)
        versions = {}
        for served in all_served:
            name = served.model.name
            resident = stats["memory"]["models"][name]
            versions[served.name, served.version] = stats["loading"][name] | {"resident": resident}
        return Loading(versions, stats["memory"])


async def _stats_of(runtime: Runtime) -> dict[str, Any]:
    """`runtime.stats()` would block until the server answers, and a server makes a frequent asker wait up to 1 s."""
    connection = runtime._client.connection  # noqa: SLF001, as the runtime's own methods are only for its loop's thread
    return await in_thread(connection.stats) if isinstance(connection, RemoteConnection) else runtime.stats()


class _Only(NamedTuple):
    """A collector of one metric."""

    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


def _labels(version: _Version, **more: str) -> dict[str, str]:
    return {"model": version[0], "version": version[1], **more}


def _gauge(name: str, meaning: str, value: float) -> Metric:
    metric = Metric(name, meaning, "gauge")
    metric.add_sample(name, {}, value)
    return metric


def _of_requests(counts: Mapping[_Version, Counts], *, sequences: int) -> Iterator[Metric]:
    for name, (kind, meaning, figure) in _TRITONS.items():
        metric = Metric(f"nv_inference_{name}", meaning, kind)
        for version, each in counts.items():
            metric.add_sample(metric.name, _labels(version), figure(each))
        yield metric

    failures = Metric("nv_inference_request_failure", "Requests that have failed", "unknown")
    for version, each in counts.items():
        for reason in FAILURE_REASONS:
            failures.add_sample(failures.name, _labels(version, reason=reason), each.failures[reason])
    yield failures

    misses = Metric("nnsched_deadline_missed", "Misses, by their phase and the model most to blame", "counter")
    for version, each in counts.items():
        for (phase, culprit), count in each.misses.items():
            misses.add_sample(f"{misses.name}_total", _labels(version, phase=phase, behind=culprit), count)
    yield misses

    yield _gauge("nnsched_sequences", "Sequences that are open", sequences)


def _of_loading(loading: Loading) -> Iterator[Metric]:
    for name, (kind, meaning, key) in _OF_LOADING.items():
        metric = Metric(f"nnsched_model_{name}", meaning, kind)
        sample = f"{metric.name}_total" if kind == "counter" else metric.name
        for version, each in loading.versions.items():
            metric.add_sample(sample, _labels(version), float(each[key]))
        yield metric

    kept = Metric("nnsched_model_kept", "Why idleness does not unload it", "gauge")
    for version, each in loading.versions.items():
        if each["kept"]:
            kept.add_sample(kept.name, _labels(version, reason=each["kept"]), 1)
    yield kept

    yield _gauge("nnsched_workers_bytes", "The memory of all the server's workers", loading.memory["workers"])
    yield _gauge("nnsched_workers_limit_bytes", "What --model-memory allows them", loading.memory["model_memory"])
