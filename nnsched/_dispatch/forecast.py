"""Guesses a step's outputs from earlier runs, so that the engine can write large ones where they will stay."""

import math
import operator

import msgspec

from nnsched._graph import Shape, ValueInfo
from nnsched._memory.values import INLINE_BYTES

InputShapes = tuple[Shape, ...]

_REMEMBERED_SHAPES = 256


class Need(msgspec.Struct, frozen=True, gc=False):
    """Memory for an output that is too large for the worker's answer. `shape` is sure enough to offer to the engine."""

    output: int
    size: int
    shape: Shape | None
    is_certain: bool


class Guess(msgspec.Struct, frozen=True):
    """It has `confirmed` the shapes of the outputs once the same inputs have given them twice."""

    needs: list[Need]
    latest: list[Shape] | None = None
    confirmed: list[Shape] | None = None


class Forecast:
    """For one step. `guesses` is by the shapes of its inputs, and `default` is for shapes that it has not seen."""

    def __init__(self, outputs: tuple[ValueInfo, ...]) -> None:
        self.outputs, self.names = outputs, [info.name for info in outputs]
        self._fixed = [info.fixed_shape if info.is_numeric else None for info in outputs]
        # What is certain to be needed comes first, so that no guess takes its memory.
        self._order = sorted(range(len(outputs)), key=lambda index: self._fixed[index] is None)
        # The outputs whose shapes may depend on the data, and so are never offered to the engine.
        self._erratic = [not info.is_numeric for info in outputs]
        self._item_sizes = [info.dtype.itemsize if info.is_numeric else 1 for info in outputs]
        self._sizes = self._sizes_of([(0,) if shape is None else shape for shape in self._fixed])
        self.guesses: dict[InputShapes, Guess] = {}
        self.default = Guess(self._needs(self._sizes, self._fixed))

    def learn(self, inputs: InputShapes, shapes: list[Shape]) -> None:
        """A wrong offer costs a second run. So a shape must repeat first, and must never have depended on the data."""
        before, self._sizes = self._sizes, self._sizes_of(shapes)
        earlier = self.guesses.get(inputs)
        if earlier is None:
            if len(self.guesses) >= _REMEMBERED_SHAPES:
                del self.guesses[next(iter(self.guesses))]
            # What has just grown, as a decode loop's cache does with each token, is likely to do so again.
            sizes = []
            for old, new in zip(before, self._sizes, strict=True):
                growth = new - old
                sizes.append(new + growth if 0 < growth <= old else new)
            needs = self._needs(sizes, self._fixed)
            self.guesses[inputs] = Guess(needs, latest=shapes)
            self.default = Guess(needs)
            return
        if shapes != earlier.latest:
            has_changed = map(operator.ne, shapes, earlier.latest or ())
            self._erratic = list(map(operator.or_, self._erratic, has_changed))
            self.guesses.clear()
            self.default = Guess(self._needs(self._sizes, self._fixed))
        sure = [None if is_erratic else shape for is_erratic, shape in zip(self._erratic, shapes, strict=True)]
        self.guesses[inputs] = Guess(self._needs(self._sizes, sure), latest=shapes, confirmed=shapes)

    def _sizes_of(self, shapes: list[Shape]) -> list[int]:
        return list(map(operator.mul, map(math.prod, shapes), self._item_sizes))

    def _needs(self, sizes: list[int], sure: list[Shape | None]) -> list[Need]:
        needs = []
        for index in self._order:
            size = sizes[index]
            if size > INLINE_BYTES:
                # A declared shape may be wrong, and the engine must never be offered more than the slot has.
                shape = sure[index]
                fits = shape is not None and math.prod(shape) * self._item_sizes[index] <= size
                needs.append(Need(index, size, shape if fits else None, self._fixed[index] is not None))
        return needs
