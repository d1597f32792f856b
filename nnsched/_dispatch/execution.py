"""One execution as the runtime holds it: the values that it has so far, and those that it still waits for."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from nnsched._arrays import conform
from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.steering import Steering
from nnsched._dispatch.stream import Stream
from nnsched._errors import DeadlineMissedError, Error, OutputTooSmallError
from nnsched._graph import Shape
from nnsched._memory.allocator import Allocates, Allocator
from nnsched._memory.values import Value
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
from nnsched._scheduling.state import Tenant
from nnsched._timing import StepTiming, Timing

_MOST_TIMINGS = 4096  # a loop may run its steps without end


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Caller:
    """One program's use of a model, which it knows by this `number` and `name`. A trial has no number."""

    number: int | None
    name: str
    tenant: Tenant
    allocator: Allocator


class Rescuer(Protocol):
    """The model that an execution belongs to."""

    def note_success(self, execution: "ExecutionState") -> None: ...
    def rescue(self, execution: "ExecutionState", stranded: events.Stranded) -> None: ...
    def avoid(self, prepared: PreparedPlan, step: int, device: str, error: Error) -> None: ...
    def spread(self, execution: "ExecutionState", command: events.NeedReplica) -> None: ...


class ExecutionState:
    """`model` is None for a trial."""

    # What few executions need stays at these values, and so costs the others nothing.
    attempt = 0  # what a job of an earlier one gives is not wanted
    failed_on: tuple[str, ...] = ()  # the device of each attempt that has failed
    consumers: Sequence["ExecutionState"] = ()  # they take its outputs, or may be sized by them
    stream: Stream | None = None
    awaits_download = False  # the scheduler counts that as one more fence
    _on_end: tuple[Callable[[Error | None], None], ...] = ()
    _steering: Mapping[int, Steering] = {}
    _carrying_jobs: Mapping[str, int] = {}  # for `Stream.jobs`

    def __init__(
        self,
        request: Request,
        listener: ExecutionListener,
        prepared: PreparedPlan,
        *,
        model: Rescuer | None,
        caller: Caller,
        memory: Allocates,
    ) -> None:
        self.memory, self._listener = memory, listener
        self.number, self.info, self.model = request.execution, request, model
        self.has_started = self.has_ended = False
        self.caller, self._values = caller, request.inputs
        self._pending, self._targets = request.pending, request.targets
        if isinstance(request.stream, Stream):
            self.stream = request.stream
        self._take_plan(prepared)

    def _take_plan(self, prepared: PreparedPlan) -> None:
        prepared.acquire()
        self.prepared = prepared
        self._results: dict[str, Value | DeviceValue] = {}
        self._timings: list[tuple[int, StepTiming]] = []
        self._readers = dict(prepared.readers) if len(prepared.results) > 1 else None

    # Its inputs.

    @property
    def has_inputs(self) -> bool:
        return self._values.keys() >= self.prepared.inputs.keys()

    @property
    def has_device_targets(self) -> bool:
        return any(target.home for target in self._targets.values()) if self._targets else False

    def inputs(self) -> dict[str, Any]:
        return {name: self._values[name] for name in self.prepared.inputs}

    def residents(self) -> dict[str, Resident]:
        """The inputs that are in a device's memory."""
        return {name: each for name in self.prepared.inputs if isinstance(each := self._values.get(name), Resident)}

    def misplaced(self, prepared: PreparedPlan) -> list[Resident]:
        """Those that this plan reads elsewhere."""
        return [each for name, each in self.residents().items() if prepared.home_of_input(name) != each.home]

    def add_consumer(self, consumer: "ExecutionState") -> None:
        if not isinstance(self.consumers, list):
            self.consumers = []
        self.consumers.append(consumer)

    def join_stream(self) -> int | None:
        """The execution just ahead of it, if it has to wait for its turn."""
        assert self.stream is not None
        if (ahead := self.stream.join(self.number)) is None:
            self._values.update(self.stream.values)
        return ahead

    def expect_download(self, expected: bool) -> None:
        self.awaits_download = expected

    def supply(self, inputs: Mapping[str, Content]) -> None:
        for name, value in inputs.items():
            if (info := self.prepared.inputs[name]).is_numeric:
                conform.check_shape(value.shape, info, f"input {name!r} of {self.caller.name}")
        self._values.update(inputs)

    def outputs_for(self, consumer: "ExecutionState") -> dict[str, Content]:
        return {name: self._results[output] for name, output in consumer.pending_from(self.number).items()}

    def pending_from(self, producer: int) -> dict[str, str]:
        """The inputs that are that execution's outputs."""
        return {name: output for name, (number, output) in (self._pending or {}).items() if number == producer}

    def shapes(self) -> Shapes:
        """What its time is estimated by."""
        values = self._values
        shapes = [values[name].shape for name in self.prepared.inputs]
        for name in self.prepared.counts:
            is_known = not isinstance(value := values[name], DeviceValue) and (count := value.read()).size == 1
            shapes.append((int(count.item()),) if is_known else ())
        return tuple(shapes)

    # Its steps.

    @property
    def is_complete(self) -> bool:
        return len(self._results) == len(self.prepared.step_of_output)

    def start(self) -> None:
        """It leaves its model's queue, if it has not."""
        if not self.has_started:
            self.has_started = True
            self._listener.started()

    def inputs_of(self, step: int) -> list[Content]:
        return [self._values[info.name] for info in self.prepared.plan.steps[step].inputs]

    def kept(self, step: int) -> dict[str, Shape]:
        """The values that this step is to leave in its device's memory, with the capacity for each."""
        kept, targets = {}, self._targets or {}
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
        if (steering := self._steering.get(step)) is None:
            steering = Steering(self.prepared.plan.steps[step], self._values, self.memory)
            self._steering = {**self._steering, step: steering}
        if (body := steering.advance()) is None:
            self._steering = {other: each for other, each in self._steering.items() if other != step}
            self._take(step, steering.outputs())
        return body

    def record(self, step: int, device: str, outputs: Mapping[str, Value | Resident], reply: to_worker.Ran) -> None:
        needs = self.prepared.scheduled.steps[step]
        if not needs.nested or len(self._timings) < _MOST_TIMINGS:
            self._timings.append((step, StepTiming(device, reply.start, reply.end, reply.hardware)))
        self._take(step, outputs)

    def _take(self, step: int, outputs: Mapping[str, Value | Resident]) -> None:
        """Take a step's outputs, and let go of the inputs that no other step needs."""
        prepared = self.prepared
        self._values.update(outputs)
        for name, value in prepared.results[step]:
            self._results[name] = outputs[value]
        if self._readers and not prepared.scheduled.steps[step].nested:
            for info in prepared.plan.steps[step].inputs:
                self._readers[info.name] -= 1
                if not self._readers[info.name]:
                    del self._values[info.name]
        if self._targets and self.is_complete:
            self._check_targets(self._targets)
        if self.stream and self.is_complete:
            self._check_carried(self.stream.carry)

    def _check_carried(self, carry: Mapping[str, str]) -> None:
        """Now, so that it is this request that fails, rather than all that follow."""
        for name, output in carry.items():
            if (info := self.prepared.inputs[name]).is_numeric:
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

    def strand(self, stranded: events.Stranded) -> None:
        self.attempt += 1
        if stranded.cause in (events.Cause.FAULT, events.Cause.WORKER_LOST):
            self.failed_on += (self.prepared.plan.steps[stranded.step].device,)

    def restart(self, prepared: PreparedPlan) -> None:
        """On the same plan or another, with nothing but its inputs."""
        old, self._steering, self._carrying_jobs = self.prepared, {}, {}
        self.attempt += 1
        self._values = {name: value for name, value in self._values.items() if name in prepared.inputs}
        self._take_plan(prepared)
        old.release()

    def when_ended(self, callback: Callable[[Error | None], None]) -> None:
        self._on_end += (callback,)

    def timing(self, end: events.EndExecution, now: float) -> Timing:
        timings = self._timings
        if end.cut_short:
            timings = timings + [(step, StepTiming(device, start, now)) for step, device, start in end.cut_short]
        if len(timings) > 1:
            timings.sort(key=operator.itemgetter(0))
        return Timing(now - self.info.submitted, end.fenced, tuple([timing for _, timing in timings]))

    def leave_stream(self, *, succeeded: bool) -> int | None:
        """The execution whose turn that makes it."""
        stream, self.stream = self.stream, None
        assert stream is not None
        if not succeeded:
            return stream.leave(self.number)
        stream.offer(self.number, self._results, self._carrying_jobs)
        return None

    def end(self, error: Error | None, timing: Timing) -> None:
        self.has_ended = True
        results, self._results, self._values, self.consumers, self._steering = self._results, {}, {}, (), {}
        self._targets = None
        if isinstance(error, DeadlineMissedError):
            error.timing = timing
        try:
            self._listener.ended(error or Success(results, timing))
        finally:
            self.prepared.release(succeeded=error is None)
        callbacks, self._on_end = self._on_end, ()
        for callback in callbacks:
            callback(error)
