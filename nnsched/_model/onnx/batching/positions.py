"""Follows the numbers of the rows, which exporters make in order to spell `x[arange(batch), index]`.

A row's number changes with the requests that come before it in a batch. So whatever is made from one is *positional*,
and may not reach an output. But where each row uses its number only to pick from itself, the result is not positional.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import TensorProto

from nnsched._graph import Operation
from nnsched._model.onnx.batching import sizes
from nnsched._model.onnx.batching.axes import Call
from nnsched._model.onnx.batching.sizes import Size, Small

# They change no element. Each also leaves it at its position along the batch, unless that axis gets another length.
_MOVES = {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class Numbering(NamedTuple):
    """Each element is `stride` times its position along the batch, plus something from 0 to below `stride`."""

    stride: Size
    is_whole: bool = True  # nothing has been added


class Positions:
    """`origins` has the positional values, each with the operation that numbered the rows.

    The last axis of those in `coordinates` starts with the row's number, and nothing else in them is positional.
    """

    def __init__(self, small: Mapping[str, Small], lengths: Mapping[str, Size]) -> None:
        """`lengths` has that of the batch's axis in each value."""
        self.origins: dict[str, Operation] = {}
        self.numberings: dict[str, Numbering] = {}
        self.coordinates: set[str] = set()
        self._small, self._lengths = small, lengths
        self._limits: dict[str, Size] = {}  # of the values whose elements are all from 0 to below this

    def number(self, name: str, operation: Operation) -> None:
        self.origins[name], self.numberings[name] = operation, Numbering(1)

    def limit(self, name: str, limit: Size) -> None:
        self._limits[name] = limit

    def follow(self, kind: str, inputs: Sequence[str], outputs: Sequence[str], call: Call, *, is_column: bool) -> None:
        """For an operation that is known to keep the rows apart. Its first input `is_column` if its last size is 1."""
        moved = self._moved(kind, inputs, call)
        if moved in self._limits:
            self._limits[outputs[0]] = self._limits[moved]
        positional = [name for name in inputs if name in self.origins]
        if not positional:
            return
        self.origins.update(dict.fromkeys(filter(None, outputs), self.origins[positional[0]]))
        source, *more = positional
        if more or source not in self.numberings or self._lengths[source] != self._lengths.get(outputs[0]):
            return
        numbering, others = self.numberings[source], [name for name in inputs if name != source]
        if moved == source:
            self.numberings[outputs[0]] = numbering
        elif kind == "Mul" and numbering == Numbering(1):
            stride = self._stride(others[0])
            if stride:
                self.numberings[outputs[0]] = Numbering(stride)
        elif kind == "Add" and numbering.is_whole and self._is_below(others[0], numbering.stride):
            self.numberings[outputs[0]] = Numbering(numbering.stride, is_whole=False)
        elif kind == "Concat" and numbering.stride == 1 and source == inputs[0] and is_column and _is_along_last(call):
            self.coordinates.add(outputs[0])

    def picks_own_rows(self, indices: str, data: str) -> bool:
        """Whether these indices, along the batch's axis of `data`, stay within their own row."""
        stride = 1 if indices in self.coordinates else self.numberings[indices].stride
        return data not in self.origins and self._lengths[data] == sizes.multiply(self._lengths[indices], stride)

    def _moved(self, kind: str, inputs: Sequence[str], call: Call) -> str | None:
        """The input whose elements it gives unchanged."""
        if kind in _MOVES or (kind == "Cast" and call.attributes["to"] in (TensorProto.INT32, TensorProto.INT64)):
            return inputs[0]
        return inputs[0] if kind == "Add" and self._is_below(inputs[1], 1) else None

    def _stride(self, name: str) -> Size | None:
        value = self._small.get(name)
        if value is None or value.size != 1:
            return None
        stride = value.item()
        return stride if isinstance(stride, sizes.Product) or (isinstance(stride, int) and stride > 0) else None

    def _is_below(self, name: str, limit: Size) -> bool:
        """Whether all its elements are from 0 to below that."""
        if self._limits.get(name) == limit:
            return True
        # A size that is not known is at least 1, or there would be nothing to pick from.
        least = limit if isinstance(limit, int) else limit.factor
        elements = self._small[name].flat if name in self._small else [None]
        return all(isinstance(each, int) and 0 <= each < least for each in elements)


def _is_along_last(call: Call) -> bool:
    return call.axis(0) == call.rank() - 1
