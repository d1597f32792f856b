"""Memory for a step's outputs, reserved before the step runs so that the engine can write them where they will stay."""

import contextlib
import math
from collections.abc import Collection

from nnsched._errors import Error
from nnsched._graph import Shape, ValueInfo
from nnsched._memory.allocator import Allocates, Block
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Value
from nnsched._protocol.to_worker import Slot
from nnsched._wire import dtype_name

InputShapes = tuple[Shape, ...]
Described = list[tuple[str, Shape]]  # the dtype and the shape of each output

_REMEMBERED_SHAPES = 256
# A result pins its whole block, so a larger block is not spent on a result under a quarter of its size.
_SMALL_BLOCK = 1 << 16


class Forecast:
    """Guesses a step's outputs from earlier runs."""

    def __init__(self, outputs: tuple[ValueInfo, ...]) -> None:
        self.outputs = outputs
        self._fixed = [info.fixed_shape if info.is_numeric else None for info in outputs]
        self.fixed_first = sorted(range(len(outputs)), key=lambda index: self._fixed[index] is None)
        self._erratic = [not info.is_numeric for info in outputs]
        self._latest: list[Shape | None] = self._fixed
        self._seen: dict[InputShapes, tuple[list[Shape | None], list[Shape | None]]] = {}
        self._spare: Reservation | None = None

    def guess(self, inputs: InputShapes) -> tuple[list[Shape | None], list[Shape | None]]:
        """For each output, a shape to reserve memory for, and a shape that is sure enough to offer to the engine."""
        return self._seen.get(inputs) or (self._latest, self._fixed)

    def learn(self, inputs: InputShapes, shapes: list[Shape | None]) -> None:
        """A wrong offer costs a second run. So a shape must repeat first, and must never have depended on the data."""
        self._latest = shapes
        earlier = self._seen.get(inputs)
        if earlier is None:
            if len(self._seen) >= _REMEMBERED_SHAPES:
                del self._seen[next(iter(self._seen))]
            self._seen[inputs] = shapes, self._fixed
            return
        if shapes != earlier[0]:
            self._erratic = [
                was or now != then for was, now, then in zip(self._erratic, shapes, earlier[0], strict=True)
            ]
            self._seen.clear()
            self._spare = None
        elif shapes == earlier[1]:
            return
        self._seen[inputs] = shapes, [None if bad else shape for bad, shape in zip(self._erratic, shapes, strict=True)]

    def reserve(self, inputs: InputShapes, kept: Collection[int], allocator: Allocates) -> "Reservation":
        """The outputs in `kept` need no memory."""
        spare, self._spare = self._spare, None
        # Another allocator's may be another program's memory.
        if spare is not None and spare.allocator is allocator and spare.inputs == inputs and not kept:
            return spare
        return Reservation(self, inputs, kept, allocator)

    def drop_spare(self) -> None:
        self._spare = None

    def reserve_ahead(self, like: "Reservation") -> None:
        """While a worker is busy anyway, get ready for the next request. For a small model that is much of its time."""
        if like.is_small and like.inputs in self._seen and like.allocator.can_spare(0):
            with contextlib.suppress(Error):
                self._spare = Reservation(self, like.inputs, (), like.allocator)
                self._spare.anticipate()


class Reservation:
    """For one execution."""

    def __init__(self, forecast: Forecast, inputs: InputShapes, kept: Collection[int], allocator: Allocates) -> None:
        self.inputs, self._forecast, self.allocator = inputs, forecast, allocator
        self.segments: list[Segment] = []
        self._blocks: dict[int, Block] = {}
        self._anticipated: tuple[Described, dict[str, Value]] | None = None
        likely, self._sure = forecast.guess(inputs)
        self.is_small = not kept and None not in self._sure  # and of certain size
        self.slots: list[Slot | None] = [None] * len(likely)  # then the worker asks for memory once it knows the size
        for index in forecast.fixed_first:
            info, shape = forecast.outputs[index], likely[index]
            if shape is None or index in kept:
                continue
            size = math.prod(shape) * (info.dtype.itemsize if info.is_numeric else 1)
            if (info.is_numeric and info.fixed_shape is not None) or allocator.can_spare(size):
                self.slots[index] = self.add_slot(index, size, shape if shape == self._sure[index] else None)
            else:
                self.is_small = False

    def drop_slot(self, index: int) -> None:
        """Its output did not fit it."""
        self._blocks.pop(index, None)
        self._anticipated = None

    def add_slot(self, index: int, size: int, shape: Shape | None = None) -> Slot:
        block = self._blocks[index] = self.allocator.allocate(size)
        self.segments.append(block.segment)
        small = block.size <= _SMALL_BLOCK
        self.is_small &= small
        return Slot(block.segment.id, block.offset, 0 if small else block.size // 4, block.size, shape)

    def anticipate(self) -> None:
        if self.is_small and all(slot and slot.shape is not None for slot in self.slots):
            infos = self._forecast.outputs
            described = [(dtype_name(info.dtype), shape or ()) for info, shape in zip(infos, self._sure, strict=True)]
            self._anticipated = described, {name: each.viewed() for name, each in self._values(described).items()}

    def values(self, described: Described) -> dict[str, Value]:
        """What the worker has written."""
        if self._anticipated and self._anticipated[0] == described:
            return self._anticipated[1]
        self._forecast.learn(self.inputs, [shape for _, shape in described])
        return self._values(described)

    def _values(self, described: Described) -> dict[str, Value]:
        values = {}
        for index, block in self._blocks.items():
            handle = Handle(block.segment.id, block.offset, *described[index])
            values[self._forecast.outputs[index].name] = Value(handle, block.segment, block)
        return values
