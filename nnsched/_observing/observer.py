"""Counters, latencies and log events: what the runtime can say of its own work."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Literal, get_args

import msgspec

from nnsched import _errors
from nnsched._arrays.percentiles import percentiles
from nnsched._observing.log import Log
from nnsched._observing.misses import describe_miss
from nnsched._observing.time_use import TimeUse
from nnsched._os import machine
from nnsched._scheduling.job import ScheduledJob
from nnsched._scheduling.plan import Variant
from nnsched._terms import Terms
from nnsched._timing import Timing

_Level = Literal["info", "warning"]

_LATENCIES_KEPT = 4096
_DEVICE_COUNTS = "jobs", "batches", "batched_requests", "preemptions", "workers_lost", "fallbacks"
_OUTCOMES = {
    _errors.SupersededError: "superseded",
    _errors.ExecutionCancelledError: "cancelled",
    _errors.ClosedError: "cancelled",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Span:
    """A stretch of time on one row of a timeline. Spans of one row do not overlap."""

    group: str
    row: str
    name: str
    start: float
    end: float
    fields: dict[str, str | float]


class _Requests:
    """Of one model, or of all."""

    def __init__(self, program: "ObservedProgram", name: str = "", now: float = 0.0) -> None:
        self.program, self.name, self.time = program, name, TimeUse(now)
        self.rows: collections.deque[tuple[float, int]] = collections.deque()  # to draw on, by when each became free
        self.counts: dict[str, int] = collections.defaultdict(int)
        self.jobs: dict[str, int] = collections.defaultdict(int)  # by device
        self.latencies: collections.deque[float] = collections.deque(maxlen=_LATENCIES_KEPT)

    def snapshot(self) -> dict[str, Any]:
        counts = self.counts
        ends = {name: counts[name] for name in ("completed", "failed", "cancelled", "superseded", "queue_full")}
        missed = {phase: counts[phase] for phase in get_args(_errors.Phase) if phase != "compile"}
        return {
            "submitted": counts["submitted"],
            "active": counts["submitted"] - sum(ends.values()) - sum(missed.values()),
            **ends,
            "missed": sum(missed.values()),
            "missed_by_phase": missed,
            "retried": counts["retried"],
            "jobs": dict(self.jobs),
            "latency": percentiles(self.latencies),
        }


class ObservedProgram:
    """One program. It learns of every job, but only of its own requests. With no `log`, it has the runtime's."""

    def __init__(self, log: Log | None = None) -> None:
        self.log, self.all = log, _Requests(self)


class _Work(msgspec.Struct):
    """A job. It was last started, paused or resumed at `since`, and its time is `counted` up to a later moment."""

    variant: Variant
    step: int
    members: int
    requests: _Requests
    lane: int
    since: float
    counted: float
    is_paused: bool
    is_displaced: bool = False


class Observer:
    """Models go by their numbers. One that was never added is on trial, and is left out.

    A server sets `on_miss`, which gets the logger of the request's program, and what any program may know of the miss.
    It also puts each program's log in `program_logs`, under whatever stands for that program in `note` and `write`.
    """

    def __init__(self, log: Log) -> None:
        self.log, self._cores = log, machine.usable_cores()
        self.program_logs: dict[Hashable, Log] = {}
        self.on_miss: Callable[[Any, dict[str, Any]], None] | None = None
        self._watchers: list[tuple[Callable[[Span], None], ObservedProgram]] = []
        self._models: dict[int | None, _Requests] = {}
        self._devices: collections.defaultdict[str, collections.defaultdict[str, float]] = collections.defaultdict(
            lambda: collections.defaultdict(int)
        )
        self._work: dict[int, _Work] = {}  # by worker

    @contextlib.contextmanager
    def watching(self, watcher: Callable[[Span], None], program: ObservedProgram) -> Iterator[None]:
        """It gets each span as that ends, and must not raise."""
        self._watchers.append((watcher, program))
        try:
            yield
        finally:
            self._watchers.remove((watcher, program))

    def add_model(self, model: int, name: str, program: ObservedProgram, now: float) -> None:
        self._models[model] = _Requests(program, name, now)

    def remove_model(self, model: int) -> None:
        del self._models[model]

    def count(self, model: int | None, what: str) -> None:
        requests = self._models.get(model)
        if requests:
            requests.counts[what] += 1
            requests.program.all.counts[what] += 1

    def request_ended(self, model: int | None, request: Terms, error: _errors.Error | None, timing: Timing) -> None:
        requests = self._models.get(model)
        if requests is None:
            return
        if error is None:
            outcome = "completed"
            requests.program.all.latencies.append(timing.total)
            requests.latencies.append(timing.total)
        elif isinstance(error, _errors.DeadlineMissedError):
            outcome = error.phase
            fields = _who(requests.name, request) | {"phase": outcome, "transient": error.transient}
            if timing.loading:
                fields["loading"] = round(timing.loading, 6)
            if error.behind:
                fields["behind"] = {name: round(seconds, 6) for name, seconds in error.behind.items()}
            (requests.program.log or self.log).note("info", "deadline_missed", **fields)
            if self.on_miss and requests.program.log:
                self.on_miss(requests.program.log.logger, describe_miss(requests.name, request, error, timing))
        elif type(error) in _OUTCOMES:
            outcome = _OUTCOMES[type(error)]
        else:
            outcome = "failed"
            fields = _who(requests.name, request) | {"error": type(error).__name__, "reason": str(error)}
            (requests.program.log or self.log).note("warning", "request_failed", **fields)
        requests.counts[outcome] += 1
        requests.program.all.counts[outcome] += 1
        requests.time.queued += timing.queued
        if self._watchers:
            self._show_request(requests, request, outcome, error=error, timing=timing)

    def _show_request(
        self, requests: _Requests, request: Terms, outcome: str, *, error: _errors.Error | None, timing: Timing
    ) -> None:
        rows, start, end = requests.rows, request.submitted, request.submitted + timing.total
        has_a_free_row = rows and rows[0][0] <= start  # spans of one row must not overlap
        row = rows.popleft()[1] if has_a_free_row else len(rows)
        rows.append((end, row))
        name = f"missed ({outcome})" if isinstance(error, _errors.DeadlineMissedError) else outcome
        fields: dict[str, str | float] = {"priority": request.priority.name.lower(), "outcome": name}
        if request.label is not None:
            fields["label"] = request.label
        if math.isfinite(request.deadline):
            fields["deadline_ms"] = round((request.deadline - start) * 1000, 3)
        if timing.loading:
            fields["loading_ms"] = round(timing.loading * 1000, 3)
        if error:
            fields["error"] = str(error)
        self._show(Span(requests.name, f"requests {row}", name, start, end, fields), requests.program)

    def job_started(self, job: ScheduledJob, model: int | None, *, lane: int, is_paused: bool, now: float) -> None:
        requests = self._models.get(model)
        if requests is None:
            return
        members = len(job.members)
        self._work[job.worker] = _Work(
            job.variant, job.step, members, requests=requests, lane=lane, since=now, counted=now, is_paused=is_paused
        )
        device = job.variant.device
        counts = self._devices[device]
        requests.jobs[device] += 1
        requests.program.all.jobs[device] += 1
        counts["jobs"] += 1
        if members > 1:
            counts["batches"] += 1
            counts["batched_requests"] += members

    def process_paused(self, process: int, is_paused: bool, now: float) -> None:
        work = self._work.get(process)
        if work:
            self._count_time(work, now)
            self._show_work(work, now)
            work.since, work.is_paused = now, is_paused
            if is_paused:
                if not work.is_displaced:  # or this pause has been counted already
                    self._devices[work.variant.device]["preemptions"] += 1
                work.is_displaced = False

    def job_displaced(self, worker: int) -> None:
        work = self._work.get(worker)
        if work:
            work.is_displaced = True
            self._devices[work.variant.device]["preemptions"] += 1

    def job_ended(self, worker: int, now: float) -> None:
        work = self._work.pop(worker, None)
        if work:
            now = max(now, work.since)
            self._count_time(work, now)
            if self._watchers:
                self._show_work(work, now)

    def note(self, programs: Iterable[Hashable], level: _Level, event: str, /, **fields: object) -> None:
        """For the runtime's log, and for those programs alone: a reason may quote a worker's output, or a request."""
        self.log.note(level, event, **fields)
        for program in programs:
            log = self.program_logs.get(program)
            if log:
                log.note(level, event, **fields)

    def write(self, programs: Iterable[Hashable], level: _Level, event: str, /, **fields: object) -> None:
        self.note(programs, level, event, **fields)
        self.log.flush()

    def worker_lost(self, programs: Iterable[Hashable], device: str, reason: str, *, had_job: bool) -> None:
        self._devices[device]["workers_lost"] += 1
        self.note(programs, "warning", "worker_lost", device=device, reason=reason, had_job=had_job)

    def fell_back(
        self, programs: Iterable[Hashable], model: str, *, device: str, to: Iterable[str], reason: str
    ) -> None:
        self._devices[device]["fallbacks"] += 1
        self.note(programs, "warning", "fallback", model=model, device=device, to=", ".join(sorted(to)), reason=reason)

    def model_loaded(self, numbers: Iterable[int], name: str, *, start: float, end: float) -> None:
        """`numbers` are those that it goes by."""
        own = [self._models[number] for number in numbers if number in self._models]
        for requests in own:
            self._show(Span(requests.name, "loads", "loading", start, end, {}), requests.program)
        self._tell_users(own, name, "model_loaded", seconds=round(end - start, 6))

    def model_unloaded(self, numbers: Iterable[int], name: str, *, reason: str) -> None:
        own = [self._models[number] for number in numbers if number in self._models]
        self._tell_users(own, name, "model_unloaded", reason=reason)

    def _tell_users(self, users: list[_Requests], name: str, event: str, **fields: object) -> None:
        for requests in users:
            if requests.program.log:
                requests.program.log.note("info", event, model=requests.name, **fields)
        self.log.write("info", event, model=name, **fields)

    def tidy(self, now: float) -> None:
        """To be called once a second."""
        for work in self._work.values():
            self._count_time(work, now)
        for requests in self._models.values():
            requests.time.mark(now)

    def stats(self, program: ObservedProgram, devices: Iterable[str], now: float) -> dict[str, Any]:
        for work in self._work.values():
            self._count_time(work, now)
        own = [requests for requests in self._models.values() if requests.program is program]
        return {
            "requests": program.all.snapshot(),
            "models": {requests.name: requests.snapshot() for requests in own},
            "time": {requests.name: requests.time.snapshot(now) for requests in own},
            "devices": {name: self._device(name) for name in devices},
        }

    def _device(self, name: str) -> dict[str, Any]:
        counts = self._devices[name]
        return {key: counts[key] for key in _DEVICE_COUNTS} | {"busy": float(counts["busy"])}

    def _count_time(self, work: _Work, now: float) -> None:
        seconds, work.counted = now - work.counted, now
        variant, time = work.variant, work.requests.time
        if work.is_paused:
            time.queued += seconds * work.members
            return
        time.running += seconds
        self._devices[variant.device]["busy"] += seconds * variant.threads / variant.budgets[0].size
        if variant.budgets[0].is_cpu:
            time.of_the_cores += seconds * variant.threads / self._cores

    def _show_work(self, work: _Work, now: float) -> None:
        model, variant = work.requests.name, work.variant
        fields: dict[str, str | float] = {"model": model, "step": work.step, "requests": work.members}
        fields["threads"] = variant.threads
        self._show(
            Span(variant.device, f"worker {work.lane}", "paused" if work.is_paused else model, work.since, now, fields)
        )

    def _show(self, span: Span, only: ObservedProgram | None = None) -> None:
        for watcher, program in self._watchers:
            if only in (None, program):
                watcher(span)


def _who(model: str, request: Terms) -> dict[str, object]:
    return {"model": model} if request.label is None else {"model": model, "label": request.label}
