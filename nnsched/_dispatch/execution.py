"""One execution as the runtime holds it: the values that it has so far, and those that it still waits for."""

import dataclasses
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from nnsched._arrays import conform
from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.steering import Steering
from nnsched._dispatch.stream import Stream
from nnsched._dispatch.usage import Usage
from nnsched._errors import DeadlineMissedError, Error, OutputTooSmallError
from nnsched._graph import Shape
from nnsched._memory.allocator import Allocates, Allocator
from nnsched._protocol import to_worker
from nnsched._protocol.client import (
    Content,
    DeviceValue,
    ExecutionListener,
    Request,
    Success,
    Target,
)
from nnsched._scheduling import events
from nnsched._scheduling.estimates import Shapes
from nnsched._scheduling.state import ScheduledExecution, Tenant
from nnsched._timing import StepTiming, Timing

_MOST_TIMINGS = 4096  # a loop may run its steps without end
_NONE: Mapping[Any, Any] = types.MappingProxyType({})  # shared, so that most executions make no dict for these
_shape_of, _second = operator.attrgetter("shape"), operator.itemgetter(1)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Caller:
    """One program's use of a model, which it knows by this `number` and `name`. A trial has no number."""

    number: int | None
    name: str
    tenant: Tenant
    allocator: Allocator


class Rescuer(Protocol):
    """The model that an execution belongs to."""

    usage: Usage

    def want_loaded(self, *, insists: bool) -> None: ...
    def note_success(self, execution: "Execution") -> None: ...
    def rescue(self, execution: "Execution", stranded: events.Stranded["Execution"]) -> None: ...
    def avoid(self, prepared: PreparedPlan, step: int, device: str, error: Error) -> None: ...
    def spread(self, execution: "Execution", command: events.NeedReplica["Execution"]) -> None: ...


class Execution(ScheduledExecution, kw_only=True):
    """`model` is None for a trial. `values` has its inputs, and what its steps have given that is still needed."""

    request: Request
    caller: Caller
    listener: ExecutionListener | None
    model: Rescuer | None
    prepared: PreparedPlan
    memory: Allocates
    values: dict[str, Content]

    failed_on: tuple[str, ...] = ()  # the device of each attempt that has failed
    takers: Sequence["Execution"] = ()  # they take its outputs, or may be sized by them
    stream: Stream | None = None
    unloaded_before: float = 0.0  # for how long its model had not been loaded, in all, when it came
    awaits_download: bool = False  # the scheduler counts that as one more fence
    _has_left_queue: bool = False
    _results: dict[str, Content] = msgspec.field(default_factory=dict)
    _timings: list[tuple[int, StepTiming]] = msgspec.field(default_factory=list)
    _readers: dict[str, int] | None = None  # of each value, that have yet to finish
    _on_end: tuple[Callable[[Error | None], None], ...] = ()
    _steering: Mapping[int, Steering] = _NONE
    _carrying_jobs: Mapping[str, int] = _NONE  # for `Stream.jobs`

    # Its inputs.

    @property
    def has_inputs(self) -> bool:
        return self.values.keys() >= self.prepared.inputs.keys()

    @property
    def has_device_targets(self) -> bool:
        return any(target.home for target in (self.request.targets or {}).values())

    def inputs(self) -> dict[str, Any]:
        return {name: self.values[name] for name in self.prepared.inputs}

    def residents(self) -> dict[str, Resident]:
        """The inputs that are in a device's memory."""
        residents = {}
        for name in self.prepared.inputs:
            value = self.values.get(name)
            if isinstance(value, Resident):
                residents[name] = value
        return residents

    def misplaced(self, prepared: PreparedPlan) -> list[Resident]:
        """The inputs in a device's memory that this plan reads in another worker, and so have to be downloaded."""
        return [each for name, each in self.residents().items() if prepared.home_of_input(name) != each.home]

    def add_taker(self, taker: "Execution") -> None:
        if not isinstance(self.takers, list):
            self.takers = []
        self.takers.append(taker)

    def join_stream(self, stream: Stream) -> int | None:
        """The execution just ahead of it, if it has to wait for its turn."""
        self.stream, self.devices = stream, stream.devices
        ahead = stream.join(self.request.execution)
        if ahead is None:
            self.values.update(stream.values)
        return ahead

    def supply(self, inputs: Mapping[str, Content]) -> None:
        for name, value in inputs.items():
            info = self.prepared.inputs[name]
            if info.is_numeric:
                conform.check_shape(value.shape, info, f"input {name!r} of {self.caller.name}")
        self.values.update(inputs)

    def outputs_for(self, taker: "Execution") -> dict[str, Content]:
        return {name: self._results[output] for name, output in taker.pending_from(self.request.execution).items()}

    def pending_from(self, producer: int) -> dict[str, str]:
        """The inputs that come from that execution, each with the name of its output there."""
        return {name: output for name, (number, output) in (self.request.pending or {}).items() if number == producer}

    def input_shapes(self) -> Shapes:
        """What its time is estimated by: the shapes of its inputs, and then the value of each lone integer."""
        values = self.values
        shapes = list(map(_shape_of, map(values.__getitem__, self.prepared.inputs)))
        for name in self.prepared.counts:
            value = values[name]
            count = None if isinstance(value, DeviceValue) else value.read()
            shapes.append((int(count.item()),) if count is not None and count.size == 1 else ())
        return tuple(shapes)

    # Its steps.

    @property
    def is_complete(self) -> bool:
        return len(self._results) == len(self.prepared.step_of_output)

    def start(self) -> None:
        """Tell the caller, once, that it has left its model's queue."""
        if not self._has_left_queue and self.listener:
            self._has_left_queue = True
            self.listener.started()

    def kept(self, step: int) -> dict[str, Shape]:
        """The values that this step is to leave in its device's memory, with the capacity for each."""
        kept, targets = {}, self.request.targets or {}
        for name, value in self.prepared.results[step]:
            target = targets.get(name)
            if target and target.home and target.home == self.prepared.home_of_output(name):
                kept[value] = target.shape or ()
        return kept

    def carry(self, step: int, job: int) -> tuple[to_worker.Carry, ...]:
        """The values of its stream that go round within this step, and can stay in its device's memory."""
        prepared, stream = self.prepared, self.stream
        assert stream is not None
        inputs = {info.name: at for at, info in enumerate(prepared.plan.steps[step].inputs) if info.is_numeric}
        outputs = {info.name: at for at, info in enumerate(prepared.plan.steps[step].outputs)}
        kept, carry = self.kept(step), {}
        for name, output in stream.carry.items():
            value = prepared.plan.output_values[output]
            if name in inputs and value in outputs and value not in kept:
                carry[name] = to_worker.Carry(inputs[name], outputs.pop(value), stream.jobs.get(name))
        self._carrying_jobs = {**self._carrying_jobs, **dict.fromkeys(carry, job)}
        return tuple(carry.values())

    def steer(self, step: int) -> int | None:
        """The body that this step is to run next, if any."""
        steering = self._steering.get(step)
        if steering is None:
            steering = Steering(self.prepared.plan.steps[step], self.values, self.memory)
            self._steering = {**self._steering, step: steering}
        body = steering.advance()
        if body is None:
            self._steering = {other: each for other, each in self._steering.items() if other != step}
            self._take(step, steering.outputs())
        return body

    def record(self, step: int, device: str, outputs: Mapping[str, Content], reply: to_worker.Ran) -> None:
        needs = self.prepared.scheduled.steps[step]
        if not needs.nested or len(self._timings) < _MOST_TIMINGS:
            self._timings.append((step, StepTiming(device, reply.start, reply.end, reply.hardware)))
        self._take(step, outputs)

    def _take(self, step: int, outputs: Mapping[str, Content]) -> None:
        """Take a step's outputs, and let go of the inputs that no other step needs."""
        prepared = self.prepared
        self.values.update(outputs)
        for name, value in prepared.results[step]:
            self._results[name] = outputs[value]
        if len(prepared.results) > 1 and not prepared.scheduled.steps[step].nested:
            self._readers = self._readers or dict(prepared.readers)
            for info in prepared.plan.steps[step].inputs:
                self._readers[info.name] -= 1
                if not self._readers[info.name]:
                    del self.values[info.name]
        if self.request.targets and self.is_complete:
            self._check_targets(self.request.targets)
        if self.stream and self.is_complete:
            self._check_carried(self.stream.carry)

    def _check_carried(self, carry: Mapping[str, str]) -> None:
        """Check them as they are made, so that it is this request that fails, rather than all that follow."""
        for name, output in carry.items():
            info = self.prepared.inputs[name]
            if info.is_numeric:
                subject = f"output {output!r} of {self.caller.name}, which is carried to input {name!r},"
                conform.check_shape(self._results[output].shape, info, subject)

    def _check_targets(self, targets: Mapping[str, Target]) -> None:
        shapes = {name: self._results[name].shape for name in targets}
        for name, target in targets.items():
            if not target.fits(shapes[name]):
                raise OutputTooSmallError(
                    f"output {name!r} of {self.caller.name} has shape {shapes[name]}, "
                    f"which does not fit its target of shape {target.shape}",
                    shapes=shapes,
                )

    # Its failures, and its end.

    def strand(self, stranded: events.Stranded["Execution"]) -> None:
        if stranded.cause in (events.Cause.FAULT, events.Cause.WORKER_LOST):
            self.failed_on += (self.prepared.plan.steps[stranded.step].device,)

    def restart(self, prepared: PreparedPlan) -> None:
        """Start again with nothing but its inputs, on the same plan or another."""
        prepared.acquire()
        old, self.prepared = self.prepared, prepared
        self.values = {name: value for name, value in self.values.items() if name in prepared.inputs}
        self._results = {}
        self._timings = []
        self._readers = None
        self._steering = self._carrying_jobs = _NONE
        old.release()

    def when_ended(self, callback: Callable[[Error | None], None]) -> None:
        self._on_end += (callback,)

    def timing(self, end: events.EndExecution["Execution"], now: float) -> Timing:
        timings = self._timings
        if end.cut_short:
            timings = timings + [(step, StepTiming(device, start, now)) for step, device, start in end.cut_short]
        if len(timings) > 1:
            timings.sort(key=operator.itemgetter(0))
        timing = Timing(now - self.request.submitted, end.fenced, tuple(map(_second, timings)))
        usage = self.model and self.model.usage
        if not usage or (usage.unloaded_at is None and usage.seconds_unloaded == self.unloaded_before):
            return timing
        # The model may have been unloaded while the request did not need it: behind a fence, or as its job ended.
        loading = min(usage.unloaded_until(now) - self.unloaded_before, timing.queued)
        return msgspec.structs.replace(timing, loading=loading)

    def leave_stream(self, *, succeeded: bool) -> int | None:
        """Gives the execution that may start now. After a success none may, until the caller has settled it."""
        stream, self.stream = self.stream, None
        assert stream is not None
        if not succeeded:
            return stream.leave(self.request.execution)
        stream.offer(self.request.execution, self._results, self._carrying_jobs)
        return None

    def end(self, error: Error | None, timing: Timing) -> None:
        """Give the caller the outcome."""
        # A job that is slow to stop still refers to this execution, so it lets go of all its memory.
        results, self._results = self._results, {}
        self.values = {}
        self.takers = ()
        self._steering = _NONE
        listener, self.listener = self.listener, None
        assert listener is not None
        if isinstance(error, DeadlineMissedError):
            error.timing = timing
        try:
            listener.ended(error or Success(results, timing))
        finally:
            self.prepared.release(succeeded=error is None)
        callbacks, self._on_end = self._on_end, ()
        for callback in callbacks:
            callback(error)
