"""A job with its memory: the inputs that its worker reads, and the slots that it writes to."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from nnsched._dispatch.builds import Build
from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.execution import Execution
from nnsched._dispatch.forecast import Guess, InputShapes, Need
from nnsched._graph import Shape, ValueInfo
from nnsched._memory.allocator import Allocates, Block
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Held, Inline, Value
from nnsched._protocol import to_worker
from nnsched._protocol.client import Content
from nnsched._scheduling.job import ScheduledJob
from nnsched._supervision.worker import Worker

# A result pins its whole block, so a larger block is not spent on a result under a quarter of its size.
_SMALL_BLOCK = 1 << 16
_execution_of, _rows_of, _shape_of = map(operator.attrgetter, ("execution", "size.rows", "shape"))


class Job(ScheduledJob):
    """From `send` to `release` it holds all the memory that its worker was told of.

    So an execution may end while its worker is still writing, and no block is reused before the worker has stopped.
    In a batch, the inputs and the outputs of each execution follow those of the one before.
    """

    _kept: Mapping[int, Resident] = {}  # by output: those that stay in the device's memory
    build: Build | None = None

    def send(self, host: Worker) -> None:
        executions: list[Execution] = list(map(_execution_of, self.members))
        first, step, variant = executions[0], self.step, self.variant
        self.host, self.executions, self.prepared = host, executions, first.prepared
        forecast = self._forecast = first.prepared.forecasts[step]
        self._segments: list[Segment] = []
        self._inputs: list[Content] = []
        self._blocks: dict[int, Block] = {}  # by the place of their slots
        self._guesses: list[tuple[InputShapes, Guess]] = []

        keep = self._keep(first.kept(step)) if first.has_buffers else None
        slots: list[to_worker.Slot | None] = [None] * (len(forecast.names) * len(executions))
        handles: list[Handle | Inline | Held] = []
        deadline = math.inf
        for execution in executions:
            inputs = list(map(execution.values.__getitem__, first.prepared.reads[step]))
            for value in inputs:
                handles.append(value if type(value) is Inline else self._hold(value))
            shapes = tuple(map(_shape_of, inputs))
            guess = forecast.guesses.get(shapes, forecast.default)
            if guess.needs:
                self._reserve(guess.needs, slots, execution.memory)
            self._guesses.append((shapes, guess))
            deadline = min(deadline, execution.deadline)

        is_on_replica = variant.device != first.prepared.plan.steps[step].device
        prepared = first.prepared.replicas[variant.device] if is_on_replica else first.prepared
        if prepared.plan.steps[step].may_build:
            sizes = [shape for shapes, _ in self._guesses for shape in shapes]
            self.build = Build.of(host, (variant.holders.step_set, step), sizes)
        rows = list(map(_rows_of, self.members)) if len(executions) > 1 else None
        carry = first.carry(step, self.number) if first.stream and not rows and variant.home is not None else ()
        run = to_worker.Run(
            job=self.number,
            model=variant.holders.step_set,
            step=step,
            deadline=deadline,
            inputs=handles,
            slots=slots,
            rows=rows,
            keep=keep,
            carry=carry,
        )
        host.run(run, self._segments)

    def release(self) -> None:
        """Its worker has answered, or is dead."""
        self._segments, self._inputs, self._blocks, self._kept = [], [], {}, {}

    def _keep(self, capacities: Mapping[str, Shape]) -> dict[int, tuple[int, Shape]] | None:
        self._kept = {
            index: Resident(self.host, ValueInfo("", info.dtype, capacities[info.name]))
            for index, info in enumerate(self._forecast.outputs)
            if info.name in capacities
        }
        keep = {index: (each.handle.buffer, each.capacity.fixed_shape or ()) for index, each in self._kept.items()}
        return keep or None

    def _hold(self, value: Content) -> Handle | Held:
        """Keep an input alive until `release`, and give the name by which the worker finds it."""
        if not isinstance(value, Value):
            assert isinstance(value, Resident)
            if value.worker is self.host and len(self.executions) == 1:
                self._inputs.append(value)
                return value.handle
            value = value.shared()
        self._inputs.append(value)
        self._segments.append(value.segment)
        return value.handle

    def _reserve(self, needs: list[Need], slots: list[to_worker.Slot | None], memory: Allocates) -> None:
        """Allocate the next execution's slots. For an output that gets none, the worker asks once it knows the size."""
        first, spare = len(self._guesses) * len(self._forecast.names), memory.spare()
        for need in needs:
            if need.output not in self._kept and (need.is_certain or need.size <= spare):
                slots[first + need.output] = self._add_slot(first + need.output, need.size, need.shape, memory)
                spare -= need.size

    def _add_slot(self, place: int, size: int, shape: Shape | None, memory: Allocates) -> to_worker.Slot:
        block = self._blocks[place] = memory.allocate(size)
        self._segments.append(block.segment)
        least = 0 if block.size <= _SMALL_BLOCK else block.size // 4
        return to_worker.Slot(block.segment.id, block.offset, least, block.size, shape)

    def send_slots(self, sizes: dict[int, int]) -> None:
        """Answer a worker that asks for slots of these sizes, for outputs that fitted none."""
        for place in sizes:
            self._blocks.pop(place, None)
        count = len(self._forecast.names)
        slots = {
            place: self._add_slot(place, size, None, self.executions[place // count].memory)
            for place, size in sizes.items()
        }
        self.host.run(to_worker.Store(slots), self._segments)

    def outputs(self, member: int, reply: to_worker.Ran) -> dict[str, Content]:
        """The outputs of one of its executions, by name. It also teaches the forecast their shapes."""
        forecast, (inputs, guess) = self._forecast, self._guesses[member]
        first = member * len(forecast.names)
        given = reply.outputs[first : first + len(forecast.names)]
        shapes = list(map(_shape_of, given))
        if shapes != guess.confirmed:
            forecast.learn(inputs, shapes)
        outputs: dict[str, Any] = {}
        for place, output in enumerate(given, first):
            name = forecast.names[place - first]
            if isinstance(output, Inline):
                outputs[name] = output
            elif place in self._kept:
                self._kept[place].shape = output.shape
                outputs[name] = self._kept[place]
            else:
                block = self._blocks[place]
                handle = Handle(block.segment.id, block.offset, output.dtype, output.shape)
                outputs[name] = Value(handle, block.segment, block)
        return outputs
