"""The state machine.

An execution is *fenced* until all that it waits for has been signalled. Then each step whose values are ready is
*queued* at its device, and *runs* as a job when it is the most urgent there and a worker is idle.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from typing import assert_never

from nnsched._errors import (
    ClosedError,
    DeadlineMissedError,
    DeviceLostError,
    Error,
    Phase,
    SupersededError,
    dependency_error,
)
from nnsched._scheduling import events
from nnsched._scheduling.heap import Heap

# The negated priority, then the deadline: the lowest goes first.
_Urgency = tuple[int, float]
# How long an aborted job may run on. A new worker takes about as long to start and prepare.
GRACE = 2.0


@dataclasses.dataclass(slots=True, eq=False)
class _Execution:
    request: events.Submitted
    submitted: float
    arrival: int
    deadline: float
    urgency: _Urgency  # its own, or that of its most urgent consumer
    fences: int
    waits: list[int]  # for each step
    unfinished: int
    alone: bool  # nothing else has been under way since it arrived
    released: float | None = None
    producers: set[int] = dataclasses.field(default_factory=set)
    consumers: set[int] = dataclasses.field(default_factory=set)
    queued: set[int] = dataclasses.field(default_factory=set)
    jobs: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(slots=True)
class _Job:
    worker: int
    execution: _Execution
    step: int
    killed: bool = False
    # Steps of other executions that write the same memory, and so wait for this job.
    blocked: list[tuple[_Execution, int]] = dataclasses.field(default_factory=list)


class Scheduler:
    def __init__(self) -> None:
        self._executions: dict[int, _Execution] = {}
        self._jobs: dict[int, _Job] = {}
        self._queues: defaultdict[str, Heap[tuple[int, int]]] = defaultdict(Heap)
        self._deadlines: Heap[int] = Heap()
        self._aborted: Heap[int] = Heap()  # jobs, by the end of their grace
        self._idle: dict[str, list[int]] = {}
        self._offline: dict[str, str] = {}
        self._numbers = itertools.count()
        self._commands: list[events.Command] = []
        self._now = 0.0

    @property
    def next_deadline(self) -> float:
        """When to send `TimePassed`, if nothing else happens first."""
        return min(_earliest(self._deadlines), _earliest(self._aborted))

    def handle(self, event: events.Event, now: float) -> list[events.Command]:
        """Commands are to be performed in order."""
        self._now = now
        self._commands = []
        # Before the event, so that a result that arrives late is a miss.
        self._expire()
        self._apply(event)
        self._expire()
        self._kill_overdue()
        self._dispatch()
        return self._commands

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Submitted():
                self._submit(event)
            case events.JobEnded():
                job = self._jobs[event.job]
                if not job.killed:
                    self._idle[job.execution.request.route.devices[job.step]].append(job.worker)
                self._end_job(event.job, event.error)
            case events.FenceSignalled():
                if execution := self._executions.get(event.execution):
                    execution.fences -= 1
                    self._release_if_free(execution)
            case events.Stopped():
                if execution := self._executions.get(event.execution):
                    self._end(execution, event.error)
            case events.Closed():
                # Consumers first, so that none is told of a failed dependency instead.
                for number in reversed(event.executions):
                    if execution := self._executions.get(number):
                        self._end(execution, ClosedError(event.reason))
            case events.WorkerReady():
                self._idle.setdefault(event.device, []).append(event.worker)
            case events.WorkerLost():
                for workers in self._idle.values():
                    workers[:] = [worker for worker in workers if worker != event.worker]
                for number in [number for number, job in self._jobs.items() if job.worker == event.worker]:
                    self._end_job(number, event.error)
            case events.DeviceOffline():
                self._offline[event.device] = event.reason
                self._idle.setdefault(event.device, [])
            case events.TimePassed():
                pass
            case _:
                assert_never(event)

    def _submit(self, request: events.Submitted) -> None:
        alone = not self._executions and not self._jobs
        if len(self._executions) == 1:
            next(iter(self._executions.values())).alone = False
        execution = self._executions[request.execution] = _Execution(
            request,
            self._now,
            next(self._numbers),
            request.deadline,
            (-request.priority, request.deadline),
            request.fences,
            list(request.route.waits),
            len(request.route.waits),
            alone,
        )
        if request.deadline <= self._now:
            self._end(execution, self._missed(execution, "refused", transient=False))
            return
        if request.deadline < math.inf:
            self._deadlines.put(request.execution, request.deadline)
        for number in request.producers:
            producer = self._executions.get(number)
            if producer is None:
                # It was live when the event was sent, so it has expired in this very call.
                ends = (command for command in self._commands if isinstance(command, events.EndExecution))
                cause = next(end.error for end in ends if end.execution == number)
                self._end(execution, dependency_error(request.route.model, cause))
                return
            producer.consumers.add(request.execution)
            execution.producers.add(number)
        if request.replaces is not None and (old := self._executions.get(request.replaces)):
            execution.arrival = old.arrival
            self._end(old, SupersededError(f"a newer request to {request.route.model} took this one's place"))
        if self._is_live(execution):
            self._lend(execution)
            self._release_if_free(execution)

    def _is_live(self, execution: _Execution) -> bool:
        return execution.request.execution in self._executions

    def _release_if_free(self, execution: _Execution) -> None:
        if execution.fences or execution.producers:
            return
        execution.released = self._now
        request = execution.request
        if (deadline := self._now + request.after_fence) < execution.deadline:
            execution.deadline = deadline
            execution.urgency = min(execution.urgency, (-request.priority, deadline))
            self._deadlines.put(request.execution, deadline)
        for step, waits in enumerate(execution.waits):
            if not waits:
                self._enqueue(execution, step)

    def _enqueue(self, execution: _Execution, step: int) -> None:
        execution.queued.add(step)
        queue = self._queues[execution.request.route.devices[step]]
        queue.put((execution.request.execution, step), (*execution.urgency, execution.arrival))

    def _set_urgency(self, execution: _Execution, urgency: _Urgency) -> None:
        execution.urgency = urgency
        for step in execution.queued:
            self._enqueue(execution, step)

    def _lend(self, lender: _Execution) -> None:
        pending = list(lender.producers)
        while pending:
            producer = self._executions[pending.pop()]
            if lender.urgency < producer.urgency:
                self._set_urgency(producer, lender.urgency)
                pending += producer.producers

    def _take_back(self, lender: _Execution) -> None:
        """The lender has ended. Those that ran on its urgency fall back to the next best claim."""
        lent = lender.urgency
        pending = list(lender.producers)
        while pending:
            producer = self._executions.get(pending.pop())
            if producer is None or producer.urgency != lent:
                continue
            best = -producer.request.priority, producer.deadline
            for number in producer.consumers:
                if best == lent:
                    break
                best = min(best, self._executions[number].urgency)
            if best != lent:
                self._set_urgency(producer, best)
                pending += producer.producers

    def _dispatch(self) -> None:
        for device, reason in self._offline.items():
            while queue := self._queues[device]:
                self._end(self._executions[queue.first()[1][0]], DeviceLostError(reason))
        for device, idle in self._idle.items():
            while idle and (queue := self._queues[device]):
                number, step = queue.first()[1]
                queue.discard((number, step))
                execution = self._executions[number]
                execution.queued.remove(step)
                if execution.request.writes and (writer := self._other_writer(execution, step)):
                    writer.blocked.append((execution, step))
                    continue
                job, worker = next(self._numbers), idle.pop()
                self._jobs[job] = _Job(worker, execution, step)
                execution.jobs.add(job)
                self._commands.append(events.StartJob(job, worker, number, step, execution.deadline))

    def _other_writer(self, execution: _Execution, step: int) -> _Job | None:
        wanted = execution.request.writes.get(step, ())
        for job in self._jobs.values():
            taken = () if job.execution is execution else job.execution.request.writes.get(job.step, ())
            if any(region.overlaps(other) for region in wanted for other in taken):
                return job
        return None

    def _end_job(self, number: int, error: Error | None) -> None:
        job = self._jobs.pop(number)
        self._aborted.discard(number)
        for waiting, step in job.blocked:
            if self._is_live(waiting):
                self._enqueue(waiting, step)
        execution = job.execution
        execution.jobs.remove(number)
        if not self._is_live(execution):
            return
        execution.unfinished -= 1
        if error or not execution.unfinished:
            self._end(execution, error)
            return
        for step in execution.request.route.successors[job.step]:
            execution.waits[step] -= 1
            if not execution.waits[step]:
                self._enqueue(execution, step)

    def _kill_overdue(self) -> None:
        while _earliest(self._aborted) <= self._now:
            self._aborted.discard(number := self._aborted.first()[1])
            self._jobs[number].killed = True
            self._commands.append(events.KillWorker(self._jobs[number].worker))

    def _expire(self) -> None:
        while _earliest(self._deadlines) <= self._now:
            execution = self._executions[self._deadlines.first()[1]]
            phase: Phase = "fenced" if execution.released is None else "running" if execution.jobs else "queued"
            # A wait for fences used up time unless the deadline was counted from them.
            late_start = execution.released != execution.submitted and execution.deadline == execution.request.deadline
            hopeless = phase == "running" and execution.alone and not late_start
            self._end(execution, self._missed(execution, phase, transient=not hopeless))

    def _missed(self, execution: _Execution, phase: Phase, *, transient: bool) -> DeadlineMissedError:
        route = execution.request.route
        if phase == "refused":
            what = "was refused: its deadline had passed already"
        else:
            steps = [self._jobs[job].step for job in execution.jobs] or execution.queued
            devices = ", ".join(sorted({route.devices[step] for step in steps}))
            allowed = (execution.deadline - execution.submitted) * 1000
            what = f"missed its deadline of {allowed:.1f} ms while {phase}{f' on {devices}' if devices else ''}"
        return DeadlineMissedError(f"a request to {route.model} {what}", phase=phase, transient=transient)

    def _end(self, first: _Execution, error: Error | None) -> None:
        """End an execution, and release or fail all that wait for it."""
        ending = [(first, error)]
        while ending:
            execution, error = ending.pop()
            if not self._is_live(execution):
                continue
            self._remove(execution)
            fenced = (self._now if execution.released is None else execution.released) - execution.submitted
            self._commands.append(events.EndExecution(execution.request.execution, error, fenced))
            for number in execution.consumers:
                consumer = self._executions[number]
                consumer.producers.remove(execution.request.execution)
                if error:
                    ending.append((consumer, dependency_error(consumer.request.route.model, error)))
                else:
                    self._release_if_free(consumer)

    def _remove(self, execution: _Execution) -> None:
        number = execution.request.execution
        del self._executions[number]
        self._deadlines.discard(number)
        for step in execution.queued:
            self._queues[execution.request.route.devices[step]].discard((number, step))
        for job in execution.jobs:
            self._commands.append(events.AbortJob(job, self._jobs[job].worker))
            self._aborted.put(job, self._now + GRACE)
        if execution.producers:
            for producer in execution.producers:
                self._executions[producer].consumers.remove(number)
            self._take_back(execution)


def _earliest(moments: Heap[int]) -> float:
    moment: float = moments.first()[0] if moments else math.inf
    return moment
