"""Inputs like a sample, but with other values, and with other sizes along each free axis.

The values are drawn afresh even if the sample is blank, and zeros are tried too. The sizes are one, half, one more and
double. No variation has an empty axis, or a float much beyond the sample's range, so faults there are not found.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._arrays.examples import random_array
from nnsched._compiling.samples import Inputs
from nnsched._graph import Shape, ValueInfo

_Vary = Callable[[NDArray[Any], "np.random.Generator"], NDArray[Any]]

# A variation has at most so many elements, or twice as many as its sample.
_MOST_ELEMENTS = 1 << 22
# So few integers may be a shape, whose product has to stay small. So only one of them is made large.
_FEW, _LARGE = 8, 127
_WIDE_RANGE = 99


@dataclasses.dataclass(frozen=True)
class Aspect:
    """What some variation has to change: the size along an `axis`, the values of one `input`, or else all values."""

    axis: str | None = None
    input: str | None = None

    def __str__(self) -> str:
        if self.axis is not None:
            return f"another size along {self.axis}"
        return "other values" if self.input is None else f"other values of {self.input!r}"


_ALL_VALUES = Aspect()


@dataclasses.dataclass(frozen=True)
class Variation:
    inputs: Inputs
    covers: frozenset[Aspect]
    description: str


class Variations:
    """The same for the same samples. They are made one at a time, as they may be large.

    A model may reject some: an image may have to be a multiple of 32, or two sizes may have to be equal. So each of the
    `aspects` is covered by several.
    """

    def __init__(self, samples: Sequence[Inputs], inputs: Sequence[ValueInfo]) -> None:
        self._sample = samples[0]
        self._tensors = [info.name for info in inputs if isinstance(self._sample[info.name], np.ndarray)]
        self._numbers = np.random.default_rng(0)
        # The places of each free axis, as inputs and positions. Those of one name are one axis.
        self._axes: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        self.aspects = {_ALL_VALUES} if inputs else set()
        self._discrete = [name for name in self._tensors if not _is_continuous(self._sample[name])]
        for name in self._discrete:
            if all(np.size(each[name]) > _FEW and _is_blank(each[name]) for each in samples):
                self.aspects.add(Aspect(input=name))
        for info in inputs:
            rank = self._sample[info.name].ndim if info.name in self._tensors else 0
            for position in range(rank):
                size = None if info.shape is None else info.shape[position]
                if isinstance(size, int):
                    continue
                axis = f"axis {size!r}" if size and size != "?" else f"axis {position} of {info.name!r}"
                self._axes[axis].append((info.name, position))
                # Where even the rank is unknown, nothing says that the axis is meant to change.
                sizes = {np.shape(each[info.name])[position : position + 1] for each in samples}
                if info.shape is not None and len(sizes) == 1:
                    self.aspects.add(Aspect(axis=axis))

    def __iter__(self) -> Iterator[Variation]:
        sample, numbers = self._sample, self._numbers
        for vary in _redrawn, _spread:
            varied = {name: _throughout(value, vary, numbers) for name, value in sample.items()}
            yield Variation(varied, frozenset([_ALL_VALUES]), str(_ALL_VALUES))
        # Those leave indices and sizes valid, and so a blank image of bytes blank. The model may reject what follows.
        for name in self._discrete:
            for array in _other_discrete_values(sample[name], numbers):
                aspect = Aspect(input=name)
                yield Variation({**varied, name: array}, frozenset([aspect]), str(aspect))
        # Silence and black frames are common, and are where a model divides by zero.
        floats = [name for name in self._tensors if name not in self._discrete]
        if floats:
            yield Variation({**sample, **{name: np.zeros_like(sample[name]) for name in floats}}, frozenset(), "zeros")

        equal: defaultdict[int, list[str]] = defaultdict(list)
        for axis, ((name, position), *_) in self._axes.items():
            equal[sample[name].shape[position]].append(axis)
        for size, axes in equal.items():
            groups = [[axis] for axis in axes]
            if len(axes) > 1:
                groups.append(axes)
            for group in groups:
                yield from filter(None, (self._resized(group, other) for other in _other_sizes(size)))

    def _resized(self, axes: list[str], size: int) -> Variation | None:
        sample = self._sample
        shapes = {name: list(sample[name].shape) for name in self._tensors}
        for axis in axes:
            for name, position in self._axes[axis]:
                shapes[name][position] = size
        if sum(map(math.prod, shapes.values())) > max(_MOST_ELEMENTS, 2 * sum(sample[name].size for name in shapes)):
            return None
        changed = {name: tuple(shape) for name, shape in shapes.items() if tuple(shape) != sample[name].shape}
        arrays = {name: _redrawn(sample[name], self._numbers, shape) for name, shape in changed.items()}
        covers = frozenset(Aspect(axis=axis) for axis in axes)
        return Variation({**sample, **arrays}, covers, f"the size {size} along {' and '.join(axes)}")


def _other_sizes(size: int) -> list[int]:
    """Kernels take other paths for one row, for a few, and for a remainder that fills no vector."""
    others = {1, 2, 5} if size < 2 else {1, size // 2, size + 1, 2 * size}
    return sorted(others - {size})


def _throughout(value: Any, vary: _Vary, numbers: "np.random.Generator") -> Any:
    """For a tensor, or for all those in a sequence, a map or an optional."""
    if isinstance(value, list):
        return [_throughout(each, vary, numbers) for each in value]
    if isinstance(value, dict):
        return {key: _throughout(each, vary, numbers) for key, each in value.items()}
    if isinstance(value, float):  # in a map
        return vary(np.array(value), numbers).item()
    return vary(value, numbers) if isinstance(value, np.ndarray) else value


def _redrawn(array: NDArray[Any], numbers: "np.random.Generator", shape: Shape | None = None) -> NDArray[Any]:
    """Floats from its range. Anything else from among its own elements, which are sure to be valid."""
    shape = array.shape if shape is None else shape
    if _is_continuous(array):
        low, high = _range_of(array)
        return _uniform(array.dtype, (low, high if high > low else low + 1), shape, numbers)
    if not array.size:
        return random_array(ValueInfo("", array.dtype, shape), shape, numbers)
    return np.asarray(array.ravel()[numbers.integers(0, array.size, shape)], array.dtype)


def _spread(array: NDArray[Any], numbers: "np.random.Generator") -> NDArray[Any]:
    """A sample is often all ones, or has no negative number."""
    if _is_continuous(array):
        reach = max(map(abs, _range_of(array))) or 1.0
        return _uniform(array.dtype, (-reach, reach), array.shape, numbers)
    if array.dtype.kind == "b":
        return np.asarray(numbers.random(array.shape) < 0.5 if array.size > 1 else ~array)
    return array


def _other_discrete_values(array: NDArray[Any], numbers: "np.random.Generator") -> Iterator[NDArray[Any]]:
    """From a wide range and, for a blank one, from 0 and 1 too, as those suit nearly any index or mask."""
    if array.dtype.kind == "O":
        yield random_array(ValueInfo("", array.dtype, array.shape), array.shape, numbers)
        return
    ranges = [(0, 1)] if _is_blank(array) else []
    if array.dtype.kind in "iu" and array.size <= _FEW:
        for large in 1, _LARGE:
            yield np.where(np.arange(array.size).reshape(array.shape), 1, large).astype(array.dtype)
    elif array.dtype.kind in "iu" and array.dtype.itemsize <= 2:  # pixels, sound or quantised values
        ranges.append((np.iinfo(array.dtype).min, np.iinfo(array.dtype).max))
    elif array.dtype.kind != "b":
        ranges.append((0, max(_WIDE_RANGE, min(int(array.max(initial=0)), np.iinfo(np.int64).max))))
    for low, high in ranges:
        yield np.asarray(numbers.integers(low, high, array.shape, endpoint=True)).astype(array.dtype)


def _uniform(
    dtype: np.dtype[Any], span: tuple[float, float], shape: Shape, numbers: "np.random.Generator"
) -> NDArray[Any]:
    def draw() -> Any:
        share = numbers.random(shape)
        return span[0] * (1 - share) + span[1] * share  # the width of the span may overflow

    return np.asarray(draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype)


def _range_of(array: NDArray[Any]) -> tuple[float, float]:
    finite = array[np.isfinite(array)].real
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)


def _is_blank(array: NDArray[Any]) -> bool:
    return not array.size or bool(np.all(array == array.flat[0]))


def _is_continuous(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"
