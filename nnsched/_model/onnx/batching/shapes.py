"""What is known of the shape of each value, from onnx's inference and from following the graph."""

import collections
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from nnsched._model.onnx import types
from nnsched._model.onnx.batching import sizes
from nnsched._model.onnx.batching.axes import Pattern, UnclearError
from nnsched._model.onnx.batching.sizes import ROWS, Size, Small
from nnsched._model.onnx.model import OnnxModel

Dims = Sequence[int | str | None]


class Shapes:
    """`axes` has the axis of the rows, in each value that has them. `small` has the elements of small tensors."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self.axes: dict[str, int] = {}
        self._inferred = types.named_shapes(
            [proto for protos in model.protos for proto in protos], model.input_protos, model.weights, model.opsets
        )
        self.small: dict[str, Small] = {
            name: numpy_helper.to_array(tensor).astype(object)
            for name, tensor in model.weights.items()
            if math.prod(tensor.dims) <= sizes.LARGEST and tensor.data_location != TensorProto.EXTERNAL
        }
        self.lengths: dict[str, Size] = {}  # of the axes in `axes`
        self._equals: dict[tuple[str, int], Size] = {}  # by value and axis: sizes that inference tends to lose
        self._beginnings: dict[Size, Size] = {}  # the length of each `table[:n]`, with that n

    def dims(self, name: str) -> Dims | None:
        if not name or name in self.small:
            return self.small[name].shape if name else ()
        if name not in self._inferred and name in self._model.types:
            return types.value_info(name, self._model.types[name]).shape
        return self._inferred.get(name)

    def sizes(self, name: str) -> list[Size]:
        dims = self.dims(name)
        if dims is None:
            raise UnclearError
        shape: list[Size] = []
        for axis, dim in enumerate(dims):
            own = f"{axis} of {name}" if dim in (None, "", "?") else str(dim)
            shape.append(dim if isinstance(dim, int) else self._equals.get((name, axis)) or sizes.named(own))
        if name in self.axes:
            shape[self.axes[name]] = self.lengths[name]
        return shape

    def measure(self, kind: str, node: NodeProto, attributes: dict[str, Any]) -> None:
        name = node.input[0]
        if kind == "Size":
            size = sizes.multiply(self.lengths.get(name, 1), sizes.unknown())
            self.small[node.output[0]] = np.array(size, object)
        elif name in self.axes or self.dims(name) is not None:
            shape = self.sizes(name)[attributes.get("start") : attributes.get("end")]
            self.small[node.output[0]] = np.array(shape, object)

    def note_other_sizes(self, node: NodeProto) -> None:
        for name in filter(None, node.output):
            fixed = [dim for dim in self.dims(name) or () if isinstance(dim, int)]
            if tuple(fixed) == self.dims(name) and math.prod(fixed) <= sizes.LARGEST:
                self.small[name] = np.array([sizes.unknown() for _ in range(math.prod(fixed))], object).reshape(fixed)

    def carry_sizes(self, node: NodeProto, pattern: Pattern) -> None:
        found = collections.defaultdict(set)
        for name, labels in zip(node.input, pattern.inputs, strict=False):
            known = self.sizes(name) if self.dims(name) is not None else [sizes.unknown()] * len(labels)
            for label, size in zip(labels, known, strict=False):
                if size != 1 or not pattern.broadcasts:
                    found[label].add(size)
        if pattern.broadcasts:
            for each in found.values():
                # However short the table is, it cannot make the result anything but n long.
                each -= {size for size in each if self._beginnings.get(size) in each - {size}}
        for name, labels in zip(node.output, pattern.outputs, strict=False):
            agreed = [found[label] if label is not None and len(found[label]) == 1 else {0} for label in labels]
            self.note_equals(name, [size for (size,) in agreed])

    def note_slice(self, node: NodeProto) -> None:
        """Models take their positions from the beginning of a table, by the length of their input."""
        match [list(self.small[name].flat) if name in self.small else None for name in node.input[1:]]:
            case [[0], [end], [int(axis)]] | [[0], [end], [int(axis)], [1]] if sizes.is_length(end):
                length = self.sizes(node.input[0])[axis]
                if isinstance(length, int) and length:
                    own = sizes.named(f"{axis} of {node.output[0]}")
                    self._equals[node.output[0], axis % len(self.sizes(node.input[0]))] = own
                    self._beginnings[own] = end

    def note_equals(self, name: str, shape: Iterable[Size]) -> None:
        self._equals.update(((name, axis), size) for axis, size in enumerate(shape) if _is_length(size))

    def reshape(self, node: NodeProto, place: int, *, copies_zeros: bool) -> Size:
        """Note the sizes of its result, and give that of the axis at `place`, which has the rows."""
        target = list(self.small[node.input[1]].flat)
        whole = others = None
        with contextlib.suppress(UnclearError, ValueError, IndexError):
            old = self.sizes(node.input[0])
            target = [old[axis] if size == 0 and copies_zeros else size for axis, size in enumerate(target)]
            if -1 in target:
                whole, others = sizes.product(old), sizes.product(size for size in target if size != -1)
                target[target.index(-1)] = sizes.divide(whole, others)
        is_fixed = isinstance(whole, sizes.Product) and whole.names == ROWS.names and isinstance(others, int)
        if is_fixed and target[place] == -1:  # a row leaves a remainder, which goes with the next row
            raise UnclearError
        self.note_equals(node.output[0], target)
        length: Size = target[place] if sizes.has_rows(target[place]) else sizes.multiply(ROWS, sizes.unknown())
        return length


def _is_length(size: Size) -> bool:
    return size > 0 if isinstance(size, int) else sizes.is_length(size)
