"""Turns what callers do into the scheduler's events, and performs its commands about executions."""

import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping

from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.execution import Caller, Execution, Rescuer
from nnsched._dispatch.job import Job
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.pump import Pump
from nnsched._dispatch.running import RunningJobs
from nnsched._dispatch.stream import Stream
from nnsched._errors import DeadlineMissedError, Error, duplicate, internal_error
from nnsched._loop import Loop, Tasks
from nnsched._observing.observer import Observer
from nnsched._os import machine
from nnsched._protocol.client import Content, ExecutionListener, Request
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler
from nnsched._scheduling.state import ScheduledExecution
from nnsched._timing import Timing


class Dispatcher:
    """It owns the executions. A fault while it acts for some of them ends only those."""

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
        scheduler = Scheduler(min_share=min_share, cores=machine.usable_cores(), job_type=Job)
        self._pump = pump = Pump(loop, observer.log, scheduler, fail=fail)
        self._tell = pump.tell
        self.jobs = RunningJobs(pump, observer, self._pass_on)
        self._executions: dict[int, Execution] = {}
        pump.on(events.EndExecution, self._end, self._end_anyhow)
        pump.on(events.Steer, self._steer, self._stop_for_fault)
        pump.on(events.Stranded, self._strand, self._stop_for_fault)
        # If one of these fails, the step waits for a worker that its plan has, or will have again.
        pump.on(events.NeedReplica, self._spread)
        pump.on(events.VariantFailed, self._variant_failed)
        tasks.start(functools.partial(pump.keep_time, self.jobs.read_waiting_answers))

    def is_quiet(self) -> bool:
        """Whether no urgent job has run lately."""
        return self._pump.is_quiet()

    def is_crowded(self) -> bool:
        """Whether an urgent job is running, with no core to spare."""
        return self._pump.is_crowded()

    # From callers.

    def submit(
        self,
        request: Request,
        listener: ExecutionListener,
        prepared: PreparedPlan,
        model: Rescuer | None,
        caller: Caller,
    ) -> None:
        has_deadline = request.deadline < math.inf or request.after_fence < math.inf
        execution = self._executions[request.execution] = Execution(
            request=request,
            route=caller.tenant.route(prepared.scheduled),
            name=caller.name,
            shapes=None,
            fences=request.fences,
            rescuable=model is not None,
            caller=caller,
            listener=listener,
            model=model,
            prepared=prepared,
            memory=caller.allocator.for_requests(request.priority, has_deadline=has_deadline),
            values=request.inputs,
        )
        prepared.users += 1
        if model is not None:
            usage = model.usage  # written from here, since a method would cost every request a call
            usage.requests += 1
            usage.priority = request.priority
            usage.unused.discard(caller.number)
            execution.unloaded_before = usage.seconds_unloaded
            if has_deadline:
                usage.tightest = min(usage.tightest, request.deadline - request.submitted, request.after_fence)
            if usage.unloaded_at is not None:
                execution.unloaded_before = usage.unloaded_until(request.submitted)
                model.want_loaded(insists=False)
        request.inputs = {}  # the execution has them now, and lets go of each when it can

        # What it waits for: other executions, its turn in a stream, and inputs that have to leave a device's memory.
        event = events.Submitted(execution)
        if request.replaces is not None:
            event.replaces = self._executions.get(request.replaces)
        if request.producers:
            event.producers = producers = [self._executions[number] for number in request.producers]
            if has_deadline:
                _note_deadline(execution, producers)
        if isinstance(request.stream, Stream):
            ahead = execution.join_stream(request.stream)
            if ahead is not None:
                # The one ahead keeps its turn after its end, until its caller accepts the result. Hence the fence.
                event.follows = self._executions.get(ahead)
                execution.fences += 1
        reads_device = Resident in map(type, execution.values.values())
        # Shapes are known once the inputs are there. But a lone integer counts by its value, and one in a pool array
        # may not be written until the fences are signalled.
        is_free = not request.producers and not execution.fences
        if is_free or (execution.has_inputs and not prepared.counts):
            execution.shapes = execution.input_shapes()
        elif request.producers:
            for producer in producers:
                producer.add_taker(execution)
                reads_device |= producer.has_device_targets and bool(execution.pending_from(producer.request.execution))
        if reads_device:
            execution.awaits_download = not execution.has_inputs or bool(execution.misplaced(prepared))
            if execution.awaits_download:
                execution.fences += 1
        execution.has_buffers = reads_device or (request.targets is not None and execution.has_device_targets)
        self._observer.count(caller.number, "submitted")
        self._tell(event)
        if execution.awaits_download:
            self._supply(execution, {})

    def fence_signalled(self, number: int, inputs: Mapping[str, Content]) -> None:
        execution = self._executions.get(number)
        if execution:
            self._supply(execution, inputs)
            self._signal_after_download(execution)

    def settle(self, stream: Stream, execution: int, *, is_accepted: bool) -> None:
        """The caller has accepted or refused an execution's result, so the next in its stream may start."""
        following = stream.settle(execution, is_accepted=is_accepted)
        if following is not None:
            self.fence_signalled(following, stream.values)

    def stop(self, number: int, error: Error) -> None:
        execution = self._executions.get(number)
        if execution:
            self._tell(events.Stopped(execution, error))

    def stop_all(self, model: Rescuer, error: Error) -> None:
        for execution in [each for each in self._executions.values() if each.model is model]:
            self._tell(events.Stopped(execution, duplicate(error)))

    def close(self, reason: str, caller: Caller | None = None) -> None:
        """End the executions of one caller, or all."""
        self._tell(events.Closed([each for each in self._executions.values() if caller in (None, each.caller)], reason))

    def close_executions(self, numbers: Iterable[int], reason: str) -> None:
        """End these executions. They must be in order of arrival, and no other may wait for any of them."""
        self._tell(events.Closed(list(filter(None, map(self._executions.get, numbers))), reason))

    def _pass_on(self, producer: Execution) -> None:
        for taker in producer.takers:
            if producer.is_complete:
                self._supply(taker, producer.outputs_for(taker))

    def _supply(self, execution: Execution, inputs: Mapping[str, Content]) -> None:
        if not execution.live:
            return
        try:
            execution.supply(inputs)
            if not execution.has_inputs:
                return
            execution.shapes = execution.input_shapes()
        except Exception as error:
            self._end_for(execution, error)
        if execution.awaits_download:
            execution.awaits_download = False
            self._signal_after_download(execution)

    def _signal_after_download(self, execution: Execution) -> None:
        async def download() -> None:
            await self._download(execution, execution.prepared)
            self._tell(events.FenceSignalled(execution))

        if execution.misplaced(execution.prepared):
            self._tasks.start(functools.partial(self.guarded, execution, download))
        else:
            self._tell(events.FenceSignalled(execution))

    async def _download(self, execution: Execution, prepared: PreparedPlan) -> None:
        for resident in execution.misplaced(prepared):
            await resident.download(execution.caller.allocator, self.jobs)

    # From a model whose device has failed.

    async def guarded(self, execution: Execution, work: Callable[[], Awaitable[None]]) -> None:
        """If the work raises, the execution ends with that."""
        try:
            await work()
        except Exception as error:
            self._end_for(execution, error)

    async def reroute(self, execution: Execution, prepared: PreparedPlan) -> None:
        """Have a stranded execution start again."""
        prepared.acquire()  # so that it stays prepared meanwhile
        try:
            await self._download(execution, prepared)
            if execution.live:
                self._observer.count(execution.caller.number, "retried")
                self._move(execution, prepared)
        finally:
            prepared.release()

    def evacuate(self, old: PreparedPlan, new: PreparedPlan) -> None:
        """Move to another plan the executions that have not started, and are not tied to a device's memory."""
        for execution in list(self._executions.values()):
            is_waiting = execution.prepared is old and execution.live and not execution.has_started
            if is_waiting and not (execution.awaits_download or execution.residents() or new.is_retired):
                self._move(execution, new)

    def replica_changed(self, prepared: PreparedPlan, device: str, replica: PreparedPlan | None) -> None:
        """Add a replica on that device, or with None, retire the one that is there.

        Do not call it while a command is being performed: the scheduler has to hear at once, before the replica goes.
        """
        if replica:
            prepared.replicas[device] = replica
            steps = {step: needs.devices[0] for step, needs in enumerate(replica.scheduled.steps) if needs.devices}
            self._tell(events.ReplicaChanged(prepared.scheduled, device, steps))
        else:
            self._tell(events.ReplicaChanged(prepared.scheduled, device, {}))
            prepared.replicas.pop(device).retire()

    def _move(self, execution: Execution, prepared: PreparedPlan) -> None:
        execution.restart(prepared)
        self._tell(events.Rerouted(execution, prepared.scheduled))

    # From the scheduler.

    def _end(self, command: events.EndExecution[Execution], now: float) -> None:
        execution = command.execution
        timing = execution.timing(command, now)
        self._observer.request_ended(execution.caller.number, execution.request, command.error, timing)
        model = execution.model
        if model:
            model.usage.last = now
            if not command.error:
                model.note_success(execution)
            elif isinstance(command.error, DeadlineMissedError):  # the next is likely to be as much in a hurry
                model.want_loaded(insists=True)
        self._finish(execution, command.error, timing)

    def _end_anyhow(self, command: events.EndExecution[Execution], error: Exception) -> None:
        """`_end` has raised. The caller must still hear of the end, or it would wait for ever."""
        request = command.execution.request
        if request.execution in self._executions:
            timing = Timing(time.monotonic() - request.submitted, command.fenced, ())
            self._finish(command.execution, command.error or internal_error("a request", error), timing)

    def _finish(self, execution: Execution, error: Error | None, timing: Timing) -> None:
        del self._executions[execution.request.execution]
        stream = execution.stream
        if stream:
            following = execution.leave_stream(succeeded=not error)
            if following is not None:
                self.fence_signalled(following, stream.values)
        execution.end(error, timing)

    def _end_for(self, execution: Execution, error: Exception) -> None:
        self._tell(events.Stopped(execution, internal_error(f"a request to {execution.name}", error)))

    def _stop_for_fault(self, command: events.Steer[Execution] | events.Stranded[Execution], error: Exception) -> None:
        self._end_for(command.execution, error)

    def _spread(self, command: events.NeedReplica[Execution], now: float) -> None:
        if command.execution.listener and command.execution.model:
            command.execution.model.spread(command.execution, command)

    def _variant_failed(self, command: events.VariantFailed[Execution], now: float) -> None:
        execution, device = command.execution, command.variant.device
        self._observer.count(execution.caller.number, "retried")
        execution.failed_on += (device,)
        if execution.model and device != execution.prepared.plan.steps[command.step].device:
            execution.model.avoid(execution.prepared, command.step, device, command.error)

    def _steer(self, command: events.Steer[Execution], now: float) -> None:
        execution = command.execution
        if execution.live:
            execution.start()
            body = execution.steer(command.step)
            self._pass_on(execution)
            self._tell(events.Steered(execution, command.step, body))

    def _strand(self, command: events.Stranded[Execution], now: float) -> None:
        execution = command.execution
        if execution.live:
            assert execution.model is not None
            execution.start()
            execution.strand(command)
            execution.model.rescue(execution, command)


def _note_deadline(waiting: Execution, producers: Iterable[ScheduledExecution]) -> None:
    """Tell the models that a request waits for how little time it leaves them, so that they stay loaded for it."""
    deadline, seen = waiting.request.deadline, set()
    left = deadline - waiting.request.submitted - waiting.prepared.seconds_a_run
    pending = [(producer, left) for producer in producers]
    while pending:
        producer, left = pending.pop()
        # A producer that already runs on an earlier deadline was told then, and so were those that it waits for.
        if isinstance(producer, Execution) and producer not in seen and deadline < producer.urgency[1]:
            seen.add(producer)
            if producer.model:
                producer.model.usage.tightest = min(producer.model.usage.tightest, left)
            pending += [(each, left - producer.prepared.seconds_a_run) for each in producer.producers]
