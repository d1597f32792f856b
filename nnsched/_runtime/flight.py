"""The memory of one execution: the values that it has so far, and those that it still waits for."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nnsched._errors import OutputTooSmallError
from nnsched._graph import Shape
from nnsched._memory.allocator import Block
from nnsched._memory.values import Inline, Value
from nnsched._runtime import inputs
from nnsched._runtime.execution import Execution, PendingOutput
from nnsched._runtime.program import Program
from nnsched._runtime.result import Result, StepTiming, Timing
from nnsched._runtime.targets import Target
from nnsched._scheduling.events import Region
from nnsched._workers import messages


class Flight:
    def __init__(
        self,
        program: Program,
        execution: Execution,
        submitted: float,
        values: dict[str, Value | Inline],
        pending: dict[str, PendingOutput],
        targets: dict[str, Target],
    ) -> None:
        self.program, self.execution = program, execution
        self.values = values
        self.on_leaving_queue: Callable[[], None] | None = None  # called once, at its first job or at its end
        self.subscriptions: list[Callable[[], None]] = []  # each undoes one
        self.submitted, self._pending, self._targets = submitted, pending, targets
        self._readers = program.readers.copy() if len(program.steps) > 1 else {}
        self._timings: dict[int, StepTiming] = {}

    def writes(self) -> dict[int, list[Region]]:
        regions = defaultdict(list)
        for name, target in self._targets.items():
            if target.region:
                regions[self.program.producer[self.program.output_values[name]]].append(target.region)
        return regions

    def leave_queue(self) -> None:
        if on_leaving_queue := self.on_leaving_queue:
            self.on_leaving_queue = None
            on_leaving_queue()

    def shapes(self) -> tuple[Shape, ...]:
        """What its time is estimated by, once its producers have succeeded.

        A lone integer counts like a size, because it often is one: the turns of a loop, or the length of a text.
        """
        values = self.values
        if self._pending:
            values = values | {name: each.execution._values[each.info.name] for name, each in self._pending.items()}
        shapes = [values[name].shape for name in self.program.inputs]
        for name in self.program.counts:
            shapes.append((int(count.item()),) if (count := values[name].read()).size == 1 else ())
        return tuple(shapes)

    def inputs_of(self, step: int) -> list[Value | Inline]:
        if self._pending:
            self.values |= {name: inputs.resolve(self.program, name, each) for name, each in self._pending.items()}
            self._pending = {}
        return [self.values[info.name] for info in self.program.steps[step].inputs]

    def record(self, step: int, outputs: dict[str, Value], reply: messages.Ran) -> None:
        """Take a step's outputs, and let go of the inputs that no other step needs."""
        self.values.update(outputs)
        self.program.busy += reply.end - reply.start
        results = self.execution._values
        for name, value in self.program.results[step]:
            results[name] = outputs[value]
        for info in self.program.steps[step].inputs if self._readers else ():
            self._readers[info.name] -= 1
            if not self._readers[info.name]:
                del self.values[info.name]
        self._timings[step] = StepTiming(self.program.route.stages[step].device, reply.start, reply.end)
        if self._targets and len(self._timings) == len(self.program.steps):
            self._check_targets()

    def _check_targets(self) -> None:
        shapes = {name: self.values[self.program.output_values[name]].shape for name in self._targets}
        for name, target in self._targets.items():
            if target.part_for(shapes[name]) is None:
                raise OutputTooSmallError(
                    f"output {name!r} of {self.program.name} has shape {shapes[name]}, "
                    f"which does not fit its target of shape {target.array.shape}",
                    shapes=shapes,
                )

    def finish(self, now: float, fenced: float) -> None:
        values, outputs = self.execution._values, {}
        for name in self.program.outputs:
            outputs[name] = self._deliver(name, values[name]) if name in self._targets else values[name].read()
        steps = tuple(map(self._timings.__getitem__, range(len(self._timings))))
        self.execution._end(Result(outputs, Timing(now - self.submitted, fenced, steps)))

    def _deliver(self, name: str, value: Value) -> Any:
        part = self._targets[name].part_for(value.handle.shape)
        if part is not None and isinstance(value.owner, Block):
            part[...] = value.read()
        return part
