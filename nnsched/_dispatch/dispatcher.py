"""Turns what callers and workers do into the scheduler's events, and performs its commands."""

import contextlib
import functools
import itertools
import math
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from typing import assert_never

from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.execution import Caller, ExecutionState, Rescuer
from nnsched._dispatch.job import Job
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.pump import Pump
from nnsched._dispatch.stream import Stream
from nnsched._errors import DeviceLostError, Error, describe, internal_error
from nnsched._loop import Loop, Tasks
from nnsched._observing.log import report_fault
from nnsched._observing.observer import Observer
from nnsched._os import machine
from nnsched._protocol import to_worker
from nnsched._protocol.client import Content, ExecutionListener, Request
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler
from nnsched._supervision.ownership import Owner
from nnsched._supervision.process import Process
from nnsched._supervision.step_set import StepSet
from nnsched._supervision.worker import Worker
from nnsched._timing import Timing


class Dispatcher:
    """It owns the executions and the jobs. A fault while it acts for some of them ends only those."""

    def __init__(
        self,
        *,
        loop: Loop,
        observer: Observer,
        tasks: Tasks,
        min_share: float,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._observer, self._tasks = observer, tasks
        scheduler = Scheduler(min_share=min_share, cores=machine.usable_cores())
        self._pump = Pump(loop, observer.log, scheduler, perform=self._perform, contain=self._contain, fail=fail)
        self._tell = self._pump.tell
        self._executions: dict[int, ExecutionState] = {}
        self._jobs: dict[int, Job] = {}
        self._workers: dict[int, Worker] = {}
        self._processes: weakref.WeakValueDictionary[int, Process] = weakref.WeakValueDictionary()
        self._step_sets: weakref.WeakValueDictionary[int, StepSet] = weakref.WeakValueDictionary()
        self._errands = itertools.count()
        tasks.start(functools.partial(self._pump.keep_time, self._read_waiting_answers))

    def is_quiet(self) -> bool:
        """Whether no urgent job has run lately."""
        return self._pump.is_quiet()

    # From callers.

    def submit(
        self,
        request: Request,
        listener: ExecutionListener,
        prepared: PreparedPlan,
        model: Rescuer | None,
        caller: Caller,
    ) -> None:
        has_deadline = min(request.deadline, request.after_fence) < math.inf
        memory = caller.allocator.for_requests(request.priority, has_deadline=has_deadline)
        execution = ExecutionState(request, listener, prepared, model=model, caller=caller, memory=memory)
        self._executions[request.execution] = execution
        producers = [self._executions[number] for number in request.producers]
        follows = execution.join_stream() if request.stream else None
        fences = request.fences + int(follows is not None)
        # A count in a pool array may not have been written yet.
        is_sized = not (producers or fences) or (execution.has_inputs and not prepared.counts)
        reads_device = any(isinstance(value, Resident) for value in request.inputs.values())
        if producers and not is_sized:
            for producer in producers:
                producer.add_consumer(execution)
                reads_device |= producer.has_device_targets and bool(execution.pending_from(producer.number))
        if reads_device:
            execution.expect_download(not execution.has_inputs or bool(execution.misplaced(prepared)))
        self._observer.count(execution.caller.number, "submitted")
        self._tell(
            events.Submitted(
                execution=request.execution,
                plan=prepared.scheduled,
                tenant=caller.tenant,
                name=caller.name,
                priority=request.priority,
                deadline=request.deadline,
                after_fence=request.after_fence,
                producers=request.producers,
                follows=follows,
                fences=fences + int(execution.awaits_download),
                replaces=request.replaces,
                shapes=execution.shapes() if is_sized else None,
                loop_timeout=request.loop_timeout,
                rescuable=model is not None,
                has_buffers=reads_device or execution.has_device_targets,
                held_up=request.held_up,
                devices=execution.stream.devices if execution.stream else None,
                is_deadline_fixed=request.is_deadline_fixed,
            )
        )
        if execution.awaits_download:
            self._supply(execution, {})

    def fence_signalled(self, number: int, inputs: Mapping[str, Content]) -> None:
        if execution := self._executions.get(number):
            self._supply(execution, inputs)
            self._signal_after_download(execution)

    def settle(self, stream: Stream, execution: int, *, is_accepted: bool) -> None:
        if (following := stream.settle(execution, is_accepted=is_accepted)) is not None:
            self.fence_signalled(following, stream.values)

    def stop(self, execution: int, error: Error) -> None:
        self._tell(events.Stopped(execution, error))

    def close(self, reason: str, caller: Caller | None = None) -> None:
        """End the executions of one caller, or all."""
        numbers = (number for number, each in self._executions.items() if caller in (None, each.caller))
        self.close_executions(numbers, reason)

    def close_executions(self, numbers: Iterable[int], reason: str) -> None:
        """They are in order of arrival, and none of those that remain waits for any of them."""
        self._tell(events.Closed(tuple(numbers), reason))

    def _supply(self, execution: ExecutionState, inputs: Mapping[str, Content]) -> None:
        if execution.has_ended:
            return
        try:
            execution.supply(inputs)
            if not execution.has_inputs:
                return
            self._tell(events.Sized(execution.number, execution.shapes()))
        except Exception as error:
            self._end_for(execution, error)
        if execution.awaits_download:
            execution.expect_download(False)
            self._signal_after_download(execution)

    def _signal_after_download(self, execution: ExecutionState) -> None:
        async def download() -> None:
            await self._download(execution, execution.prepared)
            self._tell(events.FenceSignalled(execution.number))

        if execution.misplaced(execution.prepared):
            self._tasks.start(functools.partial(self.guarded, execution, download))
        else:
            self._tell(events.FenceSignalled(execution.number))

    async def _download(self, execution: ExecutionState, prepared: PreparedPlan) -> None:
        for resident in execution.misplaced(prepared):
            await resident.download(execution.caller.allocator, self)

    # From a model whose device has failed.

    async def guarded(self, execution: ExecutionState, work: Callable[[], Awaitable[None]]) -> None:
        """If the work raises, the execution ends with that."""
        try:
            await work()
        except Exception as error:
            self._end_for(execution, error)

    async def reroute(self, execution: ExecutionState, prepared: PreparedPlan) -> None:
        """Have a stranded execution start again."""
        prepared.acquire()  # so that it stays prepared meanwhile
        try:
            await self._download(execution, prepared)
            if not execution.has_ended:
                self._observer.count(execution.caller.number, "retried")
                self._move(execution, prepared)
        finally:
            prepared.release()

    def evacuate(self, old: PreparedPlan, new: PreparedPlan) -> None:
        """Move those that have not started, and are not tied to a device's memory."""
        for execution in list(self._executions.values()):
            is_waiting = execution.prepared is old and not (execution.has_started or execution.has_ended)
            if is_waiting and not (execution.awaits_download or execution.residents() or new.is_retired):
                self._move(execution, new)

    def replica_changed(self, prepared: PreparedPlan, device: str, replica: PreparedPlan | None) -> None:
        """With none, the one on that device goes. It is not to be called while a command is being performed."""
        if replica:
            prepared.replicas[device] = replica
            steps = {step: needs.devices[0] for step, needs in enumerate(replica.scheduled.steps) if needs.devices}
            self._tell(events.ReplicaChanged(prepared.scheduled, device, steps))
        else:
            self._tell(events.ReplicaChanged(prepared.scheduled, device, {}))
            prepared.replicas.pop(device).retire()

    def _move(self, execution: ExecutionState, prepared: PreparedPlan) -> None:
        execution.restart(prepared)
        self._tell(events.Rerouted(execution.number, prepared.scheduled))

    # From children.

    @contextlib.contextmanager
    def errand(self, process: Process, *, can_wait: bool = True) -> Iterator[None]:
        self._processes[process.id] = process
        self._tell(events.ErrandStarted(number := next(self._errands), process.id, can_wait))
        try:
            yield
        finally:
            self._tell(events.ErrandEnded(number))

    def worker_ready(self, worker: Worker) -> None:
        self._workers[worker.process.id], self._processes[worker.process.id] = worker, worker.process

    def workers_changed(self, step_set: StepSet, change: events.WorkersChanged) -> None:
        self._step_sets[step_set.number] = step_set
        self._tell(change)

    def worker_lost(self, worker: Worker, programs: Collection[Owner], *, expected: bool) -> None:
        process = worker.process
        if not expected:
            self._observer.worker_lost(programs, worker.device, process.exit_reason, had_job=process.has_job)
        for number in [number for number, job in self._jobs.items() if job.worker is worker]:
            self._forget_job(number, time.monotonic())
        self._tell(events.WorkerLost(process.id, DeviceLostError(process.exit_reason), process.left_job_unread))
        del self._workers[process.id]

    def device_offline(self, device: str, error: Error, programs: Collection[Owner]) -> None:
        self._observer.note(programs, "warning", "device_offline", device=device, reason=str(error))

    def device_online(self, device: str, programs: Collection[Owner]) -> None:
        self._observer.note(programs, "info", "device_online", device=device)

    def job_replied(self, reply: to_worker.JobReply) -> None:
        # Apart, so that the job's spare memory is free before the next job looks for some.
        if ended := self._take_reply(reply):
            self._tell(ended)

    def _take_reply(self, reply: to_worker.JobReply) -> events.JobEnded | None:
        job, error = self._jobs[reply.job], None
        if isinstance(reply, to_worker.RunFailed):
            self._forget_job(reply.job, reply.end)
            return events.JobEnded(
                reply.job, reply.failure.error(f"step {job.step} of {job.caller.name} "), end=reply.end
            )
        job.worker.note_success()
        if job.build:
            job.build.note_success()
        if not reply.unplaced:
            self._record(job, reply)
        else:
            try:
                if job.waiting():
                    job.send_slots(reply.unplaced)
                    return None
            except Exception as failure:
                error = internal_error(f"a request to {job.caller.name}", failure)
            job.worker.drop_outputs()
        self._forget_job(reply.job, reply.end)
        return events.JobEnded(reply.job, error, reply.start, reply.end)

    def _record(self, job: Job, reply: to_worker.Ran) -> None:
        for member, execution in job.waiting():
            try:
                execution.record(job.step, job.variant.device, job.outputs(member, reply), reply)
            except Exception as error:
                self._end_for(execution, error)
            if execution.consumers:
                self._pass_on(execution)

    def _pass_on(self, producer: ExecutionState) -> None:
        for consumer in producer.consumers:
            if producer.is_complete:
                self._supply(consumer, producer.outputs_for(consumer))

    def _forget_job(self, number: int, end: float) -> None:
        process = self._jobs.pop(number).worker.process
        # A worker that holds another job has gone on to it.
        self._observer.job_ended(process.id, end if process.has_job else time.monotonic())

    def _read_waiting_answers(self) -> None:
        for job in list(self._jobs.values()):
            job.worker.process.read_job_messages()

    # From the scheduler.

    def _perform(self, command: events.Command, now: float) -> None:
        match command:
            case events.StartJob():
                self._start(command, now)
            case events.EndExecution():
                self._end(command, now)
            case events.Pause() | events.Resume():
                self._set_paused(command, now)
            case events.AbortJob():
                self._abort(command)
            case events.RecallJob():
                if job := self._jobs.get(command.job):
                    job.recall(command.job)
            case events.NeedWorker():
                if step_set := self._step_sets.get(command.step_set):
                    step_set.add_workers(command.count, command.priority, can_wait=command.can_wait)
            case events.NeedReplica():
                if (execution := self._executions.get(command.execution)) and execution.model:
                    execution.model.spread(execution, command)
            case events.VariantFailed():
                self._variant_failed(command)
            case events.KillWorker():
                self._kill(command)
            case events.Steer():
                self._steer(command)
            case events.Stranded():
                self._strand(command)
            case _:
                assert_never(command)

    def _contain(self, command: events.Command, error: Exception) -> None:
        if not isinstance(error, Error):
            report_fault(f"nnsched failed on {type(command).__name__}", error)
        match command:
            case events.StartJob() if command.job not in self._jobs and command.since is None:
                self._tell(events.JobEnded(command.job, internal_error("a job", error)))
            case events.EndExecution():
                if execution := self._executions.pop(command.execution, None):
                    timing = Timing(time.monotonic() - execution.info.submitted, command.fenced, ())
                    self._finish(execution, command.error or internal_error("a request", error), timing)
            case events.Steer() | events.Stranded():
                self.stop(command.execution, internal_error("a request", error))
            case events.NeedWorker() | events.NeedReplica() | events.VariantFailed():
                pass  # the step waits for a worker that its plan has, or will have again
            case _:  # nobody knows what state the process is in, and its loss is dealt with like any other
                number = command.process if isinstance(command, events.Pause | events.Resume) else command.worker
                if process := self._processes.get(number):
                    process.kill(f"was killed, as nnsched failed: {describe(error)}")

    def _end_for(self, execution: ExecutionState, error: Exception) -> None:
        self.stop(execution.number, internal_error(f"a request to {execution.caller.name}", error))

    def _start(self, command: events.StartJob, now: float) -> None:
        if command.since is None:
            executions = [self._executions[number] for number in command.executions]
            job = self._jobs[command.job] = Job(command, executions, self._workers[command.worker])
            job.send()
            if command.is_held:
                return
        elif command.job not in self._jobs:  # it could not be sent, which the scheduler is about to hear
            return
        job = self._jobs[command.job]
        self._observer.job_started(
            command,
            model=job.caller.number,
            lane=job.worker.lane,
            is_paused=job.worker.process.is_paused,
            now=command.since or now,
        )
        job.reserve_ahead()
        for _, execution in job.waiting():
            execution.start()

    def _end(self, command: events.EndExecution, now: float) -> None:
        execution = self._executions[command.execution]
        timing = execution.timing(command, now)
        self._observer.request_ended(execution.caller.number, execution.info, command.error, timing)
        if execution.model and not command.error:
            execution.model.note_success(execution)
        del self._executions[command.execution]
        self._finish(execution, command.error, timing)

    def _finish(self, execution: ExecutionState, error: Error | None, timing: Timing) -> None:
        if (stream := execution.stream) and (following := execution.leave_stream(succeeded=not error)) is not None:
            self.fence_signalled(following, stream.values)
        execution.end(error, timing)

    def _set_paused(self, command: events.Pause | events.Resume, now: float) -> None:
        if process := self._processes.get(command.process):
            process.set_paused(isinstance(command, events.Pause))
            self._observer.process_paused(process.id, process.is_paused, now)

    def _abort(self, command: events.AbortJob) -> None:
        if (job := self._jobs.get(command.job)) is None:
            return
        if job.build:
            job.worker.has_worked_since_last_look()
            return
        job.worker.abort(command.job, is_displaced=command.is_displaced)
        if command.is_displaced:
            self._observer.job_displaced(command.worker)

    def _kill(self, command: events.KillWorker) -> None:
        worker, overdue = self._workers[command.worker], self._jobs.get(command.job)
        if overdue and overdue.build and overdue.build.is_spared(command.job):
            self._tell(events.Spared(command.job))
        elif worker.kill_for_overrunning():
            for job in self._jobs.values():
                if job.worker is worker and job.model:
                    hung = DeviceLostError(f"the worker of {worker.device!r} hung")
                    job.model.avoid(job.prepared, job.step, worker.device, hung)

    def _variant_failed(self, command: events.VariantFailed) -> None:
        if execution := self._executions.get(command.execution):
            self._observer.count(execution.caller.number, "retried")
            device = command.variant.device
            execution.failed_on += (device,)
            if execution.model and device != execution.prepared.plan.steps[command.step].device:
                execution.model.avoid(execution.prepared, command.step, device, command.error)

    def _steer(self, command: events.Steer) -> None:
        if execution := self._executions.get(command.execution):
            execution.start()
            body = execution.steer(command.step)
            self._pass_on(execution)
            self._tell(events.Steered(command.execution, command.step, body))

    def _strand(self, command: events.Stranded) -> None:
        if execution := self._executions.get(command.execution):
            assert execution.model is not None
            execution.start()
            execution.strand(command)
            execution.model.rescue(execution, command)
