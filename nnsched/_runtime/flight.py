"""The memory of one execution: the values that it has so far, and the room that its jobs write to."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nnsched._errors import OutputTooSmallError
from nnsched._graph import Shape
from nnsched._memory.allocator import Allocator, Block
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Value
from nnsched._runtime import inputs
from nnsched._runtime.execution import Execution, PendingOutput
from nnsched._runtime.program import Program
from nnsched._runtime.result import Result, StepTiming, Timing
from nnsched._runtime.targets import Target
from nnsched._scheduling.events import Region, StartJob
from nnsched._workers import messages

# A result pins its whole block, so a large block is not spent on a result under a quarter of its size.
_SMALL_BLOCK = 1 << 16


class Flight:
    def __init__(
        self,
        program: Program,
        execution: Execution,
        submitted: float,
        values: dict[str, Value],
        pending: dict[str, PendingOutput],
        targets: dict[str, Target],
    ) -> None:
        self.program, self.execution = program, execution
        self.values = values
        self.direct = {program.output_values[name]: each.direct for name, each in targets.items() if each.direct}
        self.on_start: Callable[[], None] | None = None  # called once, at its first job or at its end
        self.subscriptions: list[Callable[[], None]] = []  # each undoes one
        self._submitted, self._pending, self._targets = submitted, pending, targets
        self._readers = program.readers.copy()
        self._timings: dict[int, StepTiming] = {}

    def writes(self) -> dict[int, list[Region]]:
        regions = defaultdict(list)
        for name, target in self._targets.items():
            if target.region:
                regions[self.program.producer[self.program.output_values[name]]].append(target.region)
        return regions

    def leave_queue(self) -> None:
        if on_start := self.on_start:
            self.on_start = None
            on_start()

    def inputs_of(self, step: int) -> list[Value]:
        while self._pending:
            name, pending = self._pending.popitem()
            self.values[name] = inputs.resolve(self.program, name, pending)
        return [self.values[info.name] for info in self.program.steps[step].inputs]

    def record(self, step: int, outputs: dict[str, Value], reply: messages.Ran) -> None:
        """Take a step's outputs, and let go of the inputs that no other step needs."""
        self.values.update(outputs)
        for info in self.program.steps[step].inputs:
            self._readers[info.name] -= 1
            if not self._readers[info.name]:
                del self.values[info.name]
        self._timings[step] = StepTiming(self.program.route.devices[step], reply.start, reply.end)
        if self._targets and len(self._timings) == len(self.program.steps):
            self._check_targets()

    def _check_targets(self) -> None:
        shapes = {name: self.values[self.program.output_values[name]].handle.shape for name in self._targets}
        for name, target in self._targets.items():
            if target.part_for(shapes[name]) is None:
                raise OutputTooSmallError(
                    f"output {name!r} of {self.program.name} has shape {shapes[name]}, "
                    f"which does not fit its target of shape {target.array.shape}",
                    shapes=shapes,
                )

    def finish(self, now: float, fenced: float) -> None:
        values = {name: self.values[value] for name, value in self.program.output_values.items()}
        outputs = {name: self._deliver(name, value) for name, value in values.items()}
        steps = tuple(self._timings[step] for step in range(len(self._timings)))
        self.execution._end(Result(outputs, Timing(now - self._submitted, fenced, steps)), values)

    def _deliver(self, name: str, value: Value) -> Any:
        if (target := self._targets.get(name)) is None:
            return value.read()
        part = target.part_for(value.handle.shape)
        if part is not None and isinstance(value.owner, Block):
            part[...] = value.read()
        return part


class Job:
    """Holds all the memory that a worker was told of, until the worker has answered or is dead.

    That is the whole of quarantine: an execution may end first, but no block is reused while a job refers to it.
    """

    def __init__(self, command: StartJob, flight: Flight, allocator: Allocator) -> None:
        self.command, self._allocator = command, allocator
        self._infos = flight.program.steps[command.step].outputs
        self._forecast = flight.program.forecasts[command.step]
        self._inputs = flight.inputs_of(command.step)
        self._shapes = tuple(value.handle.shape for value in self._inputs)
        self._rooms: dict[int, Value | Block] = {}

        slots: list[messages.Slot | None] = []
        for index, (info, likely, sure) in enumerate(
            zip(self._infos, *self._forecast.guess(self._shapes), strict=True)
        ):
            if target := flight.direct.get(info.name):
                slots.append(self._use_target(index, target, sure))
            elif likely is not None:
                slots.append(
                    self._reserve(index, math.prod(likely) * (info.dtype.itemsize if info.is_numeric else 1), sure)
                )
            else:
                slots.append(None)
        handles = [value.handle for value in self._inputs]
        self.request = messages.Run(command.job, flight.program.number, command.step, command.deadline, handles, slots)

    def segments(self) -> list[Segment]:
        return [each.segment for each in self._inputs] + [each.segment for each in self._rooms.values()]

    def make_room(self, sizes: dict[int, int]) -> messages.Store:
        for index in sizes:
            self._rooms.pop(index, None)
        return messages.Store({index: self._reserve(index, size, None) for index, size in sizes.items()})

    def outputs(self, reply: messages.Ran) -> dict[str, Value]:
        self._forecast.learn(self._shapes, [shape for _, shape in reply.outputs])
        values = {}
        for index, (dtype, shape) in enumerate(reply.outputs):
            room = self._rooms[index]
            offset, owner = (room.offset, room) if isinstance(room, Block) else (room.handle.offset, room.owner)
            values[self._infos[index].name] = Value(Handle(room.segment.id, offset, dtype, shape), room.segment, owner)
        return values

    def _reserve(self, index: int, size: int, shape: Shape | None) -> messages.Slot:
        block = self._rooms[index] = self._allocator.allocate(size)
        least = block.size // 4 if block.size > _SMALL_BLOCK else 0
        return self._slot(index, block.segment, block.offset, least, block.size, shape)

    def _use_target(self, index: int, target: Value, shape: Shape | None) -> messages.Slot:
        self._rooms[index] = target
        size = math.prod(target.handle.shape) * self._infos[index].dtype.itemsize
        return self._slot(index, target.segment, target.handle.offset, 0, size, shape)

    def _slot(
        self, index: int, segment: Segment, offset: int, least: int, most: int, shape: Shape | None
    ) -> messages.Slot:
        fits = shape is not None and math.prod(shape) * self._infos[index].dtype.itemsize <= most
        return messages.Slot(segment.id, offset, least, most, shape if fits else None)
