"""The jobs that workers have, and the errands of children: the scheduler's commands to them, and its news of them."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Collection, Container, Iterator

from nnsched._dispatch.execution import Execution
from nnsched._dispatch.job import Job
from nnsched._dispatch.overruns import Overrun
from nnsched._dispatch.pump import Pump
from nnsched._errors import DeviceLostError, Error, describe, internal_error
from nnsched._observing.observer import Observer
from nnsched._protocol import to_worker
from nnsched._scheduling import events
from nnsched._supervision.ownership import Owner
from nnsched._supervision.process import Process
from nnsched._supervision.worker import Worker
from nnsched._supervision.worker_group import WorkerGroup

_Signal = events.Pause | events.Resume
_OfAJob = events.StartJob[Job] | events.AbortJob[Job] | events.RecallJob[Job] | events.KillWorker[Job]


class RunningJobs:
    """`pass_on` gets an execution that has finished a step, and has takers."""

    def __init__(self, pump: Pump, observer: Observer, pass_on: Callable[[Execution], None]) -> None:
        self._tell, self._observer, self._pass_on = pump.tell, observer, pass_on
        self._jobs: dict[int, Job] = {}
        self._overruns: dict[Job, Overrun] = {}
        self._workers: dict[int, Worker] = {}
        self._processes: weakref.WeakValueDictionary[int, Process] = weakref.WeakValueDictionary()
        self._groups: weakref.WeakValueDictionary[int, WorkerGroup] = weakref.WeakValueDictionary()
        self._errand_numbers = itertools.count()
        self._errands: dict[int, Process] = {}
        pump.on(events.StartJob, self._start, self._fail_to_start)
        pump.on(events.Pause, self._set_paused, self._kill_for_fault)
        pump.on(events.Resume, self._set_paused, self._kill_for_fault)
        pump.on(events.AbortJob, self._abort, self._kill_for_fault)
        pump.on(events.RecallJob, self._recall, self._kill_for_fault)
        pump.on(events.KillWorker, self._kill, self._kill_for_fault)
        pump.on(events.NeedWorker, self._add_workers)  # if that fails, the step waits for one that its plan has

    # From children.

    @contextlib.contextmanager
    def errand(self, process: Process, *, can_wait: bool = True) -> Iterator[None]:
        number = next(self._errand_numbers)
        self._processes[process.id] = self._errands[number] = process
        self._tell(events.ErrandStarted(number, process.id, can_wait))
        try:
            yield
        finally:
            del self._errands[number]
            self._tell(events.ErrandEnded(number))

    def hurry(self, process: Process) -> None:
        """This process's errands are no longer to be paused for urgent jobs."""
        for number in [number for number, its in self._errands.items() if its is process]:
            self._tell(events.ErrandStarted(number, process.id, can_wait=False))

    def worker_ready(self, worker: Worker) -> None:
        self._workers[worker.process.id], self._processes[worker.process.id] = worker, worker.process

    def workers_changed(self, group: WorkerGroup, change: events.WorkersChanged) -> None:
        self._groups[group.number] = group
        self._tell(change)

    def worker_lost(self, worker: Worker, programs: Collection[Owner], *, expected: bool) -> None:
        process = worker.process
        if not expected:
            self._observer.worker_lost(programs, worker.device, process.exit_reason, had_job=process.has_job)
        for job in [job for job in self._jobs.values() if job.host is worker]:
            self._forget(job, time.monotonic())
        self._tell(events.WorkerLost(process.id, DeviceLostError(process.exit_reason), process.left_job_unread))
        del self._workers[process.id]

    def device_offline(self, device: str, error: Error, programs: Collection[Owner]) -> None:
        self._observer.note(programs, "warning", "device_offline", device=device, reason=str(error))

    def device_online(self, device: str, programs: Collection[Owner]) -> None:
        self._observer.note(programs, "info", "device_online", device=device)

    def job_replied(self, reply: to_worker.JobReply) -> None:
        job, error = self._jobs[reply.job], None
        if isinstance(reply, to_worker.RunFailed):
            self._forget(job, reply.end)
            error = reply.failure.error(f"step {job.step} of {job.name} ")
            self._tell(events.JobEnded(job, error, end=reply.end))
            return
        job.host.has_worked = True
        if job.build:
            job.build.note_success()
        if not reply.unplaced:
            self._record(job, reply)
        else:  # the worker keeps some outputs until it gets slots for them, and then answers again
            try:
                if job.is_wanted():
                    job.send_slots(reply.unplaced)
                    return
            except Exception as failure:
                error = internal_error(f"a request to {job.name}", failure)
            job.host.drop_outputs()
        self._forget(job, reply.end)  # first, so that its spare memory is free before the next job looks for some
        self._tell(events.JobEnded(job, error, reply.start, reply.end))

    def has_jobs(self, groups: Container[int]) -> bool:
        return any(job.variant.holders.step_set in groups for job in self._jobs.values())

    def read_waiting_answers(self) -> None:
        for job in list(self._jobs.values()):
            job.host.process.read_job_messages()

    def _record(self, job: Job, reply: to_worker.Ran) -> None:
        for place, member in enumerate(job.members):
            if not member.is_wanted:
                continue
            execution = job.executions[place]
            try:
                execution.record(job.step, job.variant.device, job.outputs(place, reply), reply)
            except Exception as error:
                self._tell(events.Stopped(execution, internal_error(f"a request to {execution.name}", error)))
            if execution.takers:
                self._pass_on(execution)

    def _forget(self, job: Job, end: float) -> None:
        del self._jobs[job.number]
        if self._overruns:
            self._overruns.pop(job, None)
        job.release()
        # A worker that holds another job has gone on to it.
        self._observer.job_ended(job.worker, end if job.host.process.jobs_unanswered else time.monotonic())

    # From the scheduler.

    def _start(self, command: events.StartJob[Job], now: float) -> None:
        job = command.job
        if command.since is None:  # or else it was sent as a held job, and has begun now
            job.send(self._workers[job.worker])
            self._jobs[job.number] = job
            if command.is_held:
                return
        elif job.number not in self._jobs:  # it could not be sent, which the scheduler is about to hear
            return
        model, host = job.executions[0].caller.number, job.host
        self._observer.job_started(
            job, model, lane=host.lane, is_paused=host.process.is_paused, now=command.since or now
        )
        for place, member in enumerate(job.members):
            if member.is_wanted:
                job.executions[place].start()

    def _fail_to_start(self, command: events.StartJob[Job], error: Exception) -> None:
        if command.job.number in self._jobs or command.since is not None:
            self._kill_for_fault(command, error)
        else:
            command.job.release()
            self._tell(events.JobEnded(command.job, internal_error("a job", error)))

    def _kill_for_fault(self, command: _Signal | _OfAJob, error: Exception) -> None:
        """Nobody knows what state the process is in, and its loss is dealt with like any other."""
        number = command.process if isinstance(command, _Signal) else command.job.worker
        process = self._processes.get(number)
        if process:
            process.kill(f"was killed, as nnsched failed: {describe(error)}")

    def _set_paused(self, command: _Signal, now: float) -> None:
        process = self._processes.get(command.process)
        if process:
            process.set_paused(isinstance(command, events.Pause))
            self._observer.process_paused(process.id, process.is_paused, now)

    def _abort(self, command: events.AbortJob[Job], now: float) -> None:
        job = self._jobs.get(command.job.number)
        if job is None:
            return
        if job.build:
            job.host.has_worked_since_last_look()  # only to start the count, which `Build.is_spared` reads
            return
        group = self._groups.get(job.variant.holders.step_set)
        is_whole_model = group and group.steps.preparer.interface
        if group and is_whole_model and not command.is_displaced:
            self._overruns[job] = Overrun(job, group.steps.preparer)
            return
        job.host.abort(job.number, is_displaced=command.is_displaced)
        if command.is_displaced:
            self._observer.job_displaced(job.worker)

    def _recall(self, command: events.RecallJob[Job], now: float) -> None:
        job = self._jobs.get(command.job.number)
        if job:
            job.host.abort(job.number, is_displaced=True)

    def _kill(self, command: events.KillWorker[Job], now: float) -> None:
        overdue = command.job
        worker = self._workers[overdue.worker]
        build = overdue.build if overdue.number in self._jobs else None
        overrun = self._overruns.get(overdue)
        if (build and build.is_spared(overdue.number)) or (overrun and overrun.is_spared(overdue, now)):
            self._tell(events.Spared(overdue))
            return
        has_hung = worker.kill_for_overrunning()
        if has_hung:
            for job in self._jobs.values():
                model = job.executions[0].model
                if job.host is worker and model:
                    hung = DeviceLostError(f"the worker of {worker.device!r} hung")
                    model.avoid(job.prepared, job.step, worker.device, hung)

    def _add_workers(self, command: events.NeedWorker, now: float) -> None:
        group = self._groups.get(command.step_set)
        if group:
            group.add_workers(command.count, command.priority, can_wait=command.can_wait)
