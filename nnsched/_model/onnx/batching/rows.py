"""Shows that requests can be joined along their first axis with no change to any result, or says why not.

It follows the batch through the graph. Each value either has the rows, one after another, along one axis; or is a
small tensor of sizes, some of which count the rows; or is the same however many rows there are.
"""

import contextlib
import enum
import math
from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, helper

from nnsched._errors import InvalidRequestError
from nnsched._graph import Operation, format_shape
from nnsched._model.onnx.batching import sizes
from nnsched._model.onnx.batching.axes import RULES, Call, Pattern, UnclearError
from nnsched._model.onnx.batching.positions import Positions
from nnsched._model.onnx.batching.shapes import Dims, Shapes
from nnsched._model.onnx.batching.sizes import BATCH, ROWS, Size
from nnsched._model.onnx.model import OnnxModel
from nnsched._model.onnx.walk import reads

# The inputs whose values, and not only their shapes, decide the size of the result.
_SIZING_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "NonMaxSuppression", "NonZero", "Range", "Unique"], slice(None)),
    **dict.fromkeys(["Compress", "Expand", "OneHot", "Pad", "Reshape", "Tile", "TopK"], slice(1, 2)),
    **dict.fromkeys(["Resize", "Slice", "Upsample"], slice(1, None)),
}


class _Fault(enum.Enum):
    """The ways in which a model may be unfit for batching. Its error gives one example of each."""

    INPUT = enum.auto()
    OUTPUT = enum.auto()
    POSITION = enum.auto()
    SIZE = enum.auto()
    SCALE = enum.auto()
    ROWS = enum.auto()


class _MixedError(Exception):
    """An operation would mix the requests of a batch. `why` goes on from its name."""

    def __init__(self, fault: _Fault, why: str) -> None:
        self.fault, self.why = fault, why


def values_by_rows(model: OnnxModel, *, reduced_precision: bool) -> set[str]:
    """The values whose first axis is the batch. Raises unless all inputs and outputs are among them."""
    tracer = _Tracer(model, reduced_precision)
    for node, protos in zip(model.graph.nodes, model.protos, strict=True):
        for proto in protos:
            tracer.follow(proto, node.operation)
    for name, value in model.graph.outputs.items():
        if tracer.axes.get(value) != 0 and value not in tracer.lost:
            tracer.reasons.setdefault(_Fault.OUTPUT, f"the first axis of output {name!r} is not the batch")
        elif value in tracer.positions.origins:
            origin = tracer.positions.origins[value]
            tracer.reasons.setdefault(
                _Fault.POSITION, f"{origin} numbers the rows, and output {name!r} depends on that"
            )
    if tracer.reasons:
        raise InvalidRequestError(f"batching could change its results, so max_batch must be 1: {tracer.summary()}")
    return {name for name, axis in tracer.axes.items() if axis == 0 and name not in tracer.positions.origins}


class _Tracer:
    def __init__(self, model: OnnxModel, reduced_precision: bool) -> None:
        self.lost: set[str] = set()  # downstream of a fault
        self.reasons: dict[_Fault, str] = {}  # the first of each kind
        self._model, self._reduced_precision = model, reduced_precision
        self._shapes = Shapes(model)
        self.axes, self._lengths, self._small = self._shapes.axes, self._shapes.lengths, self._shapes.small
        self.positions = Positions(self._small, self._lengths)
        self._from_data = set(model.graph.inputs)
        self._input_dims = {dim for info in model.inputs() for dim in info.shape or () if isinstance(dim, str)}
        for info in model.inputs():
            if info.is_numeric and info.shape and not isinstance(info.shape[0], int):
                self.axes[info.name], self._lengths[info.name] = 0, ROWS
            else:
                what = f"has shape {format_shape(info.shape)}" if info.is_numeric else "is no tensor of numbers"
                self.reasons.setdefault(_Fault.INPUT, f"input {info.name!r} {what}, so its first axis is not a batch")
                self.lost.add(info.name)

    def summary(self) -> str:
        return "; ".join(self.reasons.values())

    def follow(self, node: NodeProto, operation: Operation) -> None:
        kind, read = f"{node.domain}.{node.op_type}".lstrip("."), reads(node)
        if kind not in ("Shape", "Size") and not self._from_data.isdisjoint(read):
            self._from_data.update(filter(None, node.output))
        try:
            if not self._from_data.isdisjoint(node.input[_SIZING_INPUTS.get(kind, slice(0))]):
                raise _MixedError(_Fault.SIZE, "gives a result whose size depends on the data")
            if "DynamicQuantize" in kind and not self._reduced_precision and node.input[0] in self._from_data:
                raise _MixedError(_Fault.SCALE, "scales by the whole batch, which only reduced_precision=True allows")
            if not self.lost.isdisjoint(read):
                self.lost.update(filter(None, node.output))
            else:
                self._follow(kind, node, read, operation)
        except _MixedError as error:
            self.reasons.setdefault(error.fault, f"{operation} {error.why}")
            self.lost.update(filter(None, node.output))
        except UnclearError:
            self.reasons.setdefault(_Fault.ROWS, f"{operation} is not known to keep the rows apart")
            self.lost.update(filter(None, node.output))

    def _follow(self, kind: str, node: NodeProto, read: list[str], operation: Operation) -> None:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if kind in ("Shape", "Size"):
            self._shapes.measure(kind, node, attributes)
            return
        known = [self._small[name] for name in node.input if name in self._small]
        result = sizes.evaluate(kind, known, attributes) if len(known) == len(read) else None
        if result is not None:
            self._small[node.output[0]] = result
            return

        ranks = [None if dims is None else len(dims) for dims in map(self._shapes.dims, node.input)]
        values = [sizes.roughly(self._small[name]) if name in self._small else None for name in node.input]
        call = Call(attributes, ranks, values, list(map(bool, node.input)), len(node.output), self._model.opsets[""])
        is_counted = any(sizes.counts_rows(self._small.get(name)) for name in read)
        special = getattr(self, f"_through_{kind}", None)
        if kind == "Range" and self._counts_from_zero(node):
            self._number(node, operation)
        elif kind in ("Gather", "GatherND") and self._picks_own_rows(kind, node, call):
            return
        elif not is_counted and self.axes.keys().isdisjoint(read):
            self._shapes.note_other_sizes(node)
            with contextlib.suppress(UnclearError, ArithmeticError):
                if kind in RULES:
                    self._shapes.carry_sizes(node, RULES[kind](call))
                if kind == "Slice":
                    self._shapes.note_slice(node)
        elif special:
            self.axes[node.output[0]], self._lengths[node.output[0]] = special(node, call)
        elif is_counted:
            raise _MixedError(_Fault.ROWS, "uses the number of rows")
        elif kind in RULES:
            # The scale and zero point of a dynamic quantisation have no rows.
            pattern = RULES[kind](call)
            self._carry(node, pattern, node.output[: 1 if kind == "DynamicQuantizeLinear" else None])
            self._shapes.carry_sizes(node, pattern)
        else:
            raise UnclearError

        if kind in ("ArgMax", "ArgMin") and ranks[0]:
            self.positions.limit(node.output[0], self._shapes.sizes(node.input[0])[call.axis(0)])
        is_column = any(tuple(self._shapes.dims(name) or ())[-1:] == (1,) for name in node.input[:1])
        self.positions.follow(kind, node.input, node.output, call, is_column=is_column)

    def _counts_from_zero(self, node: NodeProto) -> bool:
        start, end, step = (list(self._small[name].flat) if name in self._small else [] for name in node.input)
        return start == [0] and step == [1] and len(end) == 1

    def _number(self, node: NodeProto, operation: Operation) -> None:
        name, count = node.output[0], self._small[node.input[1]].item()
        if sizes.has_rows(count):
            self.axes[name], self._lengths[name] = 0, count
            self.positions.number(name, operation)
            self._from_data.add(name)  # so that it sets no size
        else:
            self.positions.limit(name, count)
            self._shapes.note_equals(name, [count])
            self._shapes.note_other_sizes(node)

    def _picks_own_rows(self, kind: str, node: NodeProto, call: Call) -> bool:
        """If so, it notes where the result has them."""
        data, indices = node.input
        if data not in self.axes or call.attributes.get("batch_dims"):
            return False
        if kind == "Gather":
            is_by_number = indices in self.positions.numberings and self.axes[data] == call.axis(0)
        else:
            is_by_number = indices in self.positions.coordinates and self.axes[data] == 0
        if not (is_by_number and self.positions.picks_own_rows(indices, data)):
            return False
        self.axes[node.output[0]] = self.axes[data] + self.axes[indices]
        self._lengths[node.output[0]] = self._lengths[indices]
        return True

    def _carry(self, node: NodeProto, pattern: Pattern, outputs: Sequence[str]) -> None:
        def padded(labels: Sequence[Any], index: int) -> Any:
            return labels[index] if index < len(labels) else None

        labelled = [(name, padded(pattern.inputs, index) or ()) for index, name in enumerate(node.input) if name]
        label, *others = {padded(labels, self.axes[name]) for name, labels in labelled if name in self.axes}
        results = [(name, list(padded(pattern.outputs, index) or ())) for index, name in enumerate(outputs) if name]
        if others or label is None or any(labels.count(label) != 1 for _, labels in results):
            raise _MixedError(_Fault.ROWS, "lets the rows affect each other")
        for name, labels in labelled:
            for axis in (axis for axis, each in enumerate(labels) if each == label and axis != self.axes.get(name)):
                if name in self.axes or not pattern.broadcasts or not self._may_be_one(name, axis):
                    raise _MixedError(_Fault.ROWS, "treats the rows differently by their position")
        # If the inputs differ in that length, any other operation fails on a batch.
        length, *lengths = (self._lengths[name] for name, _ in labelled if name in self.axes)
        if node.op_type == "GatherElements" and lengths != [length]:
            raise UnclearError
        for name, labels in results:
            self.axes[name], self._lengths[name] = labels.index(label), length

    def _may_be_one(self, name: str, axis: int) -> bool:
        # Where inference has lost a size, any other than 1 would not fit a varying number of rows.
        dim = (self._shapes.dims(name) or [None] * (axis + 1))[axis]
        return dim == 1 if isinstance(dim, int) else dim not in self._input_dims

    # Each of these gives the axis of the result that has the rows, and its length.

    def _through_Reshape(self, node: NodeProto, call: Call) -> tuple[int, Size]:
        axis, target = self._rows_of(node), call.numbers("shape", 1) or []
        if target[axis : axis + 1] == [0] and not call.attributes.get("allowzero"):
            target[axis] = BATCH
        place = _only(target, BATCH if BATCH in target else -1)
        inferred = self._shapes.dims(node.output[0]) or [None] * len(target)
        after = [
            size if isinstance(size, int) and size > 0 else dim for size, dim in zip(target, inferred, strict=True)
        ]
        before = _product((self._shapes.dims(node.input[0]) or [None] * axis)[:axis])
        # The rows stay whole if as many elements come before them as did.
        if before is None or before != _product(after[:place]):
            raise UnclearError
        return place, self._shapes.reshape(node, place, copies_zeros=not call.attributes.get("allowzero"))

    def _through_Flatten(self, node: NodeProto, call: Call) -> tuple[int, Size]:
        if self._rows_of(node) or call.attributes.get("axis", 1) in (0, -(call.ranks[0] or 0)):
            raise UnclearError
        if call.ranks[0] is None:
            return 0, sizes.multiply(ROWS, sizes.unknown())
        return 0, sizes.product(self._shapes.sizes(node.input[0])[: call.attributes.get("axis", 1)])

    def _through_ConstantOfShape(self, node: NodeProto, call: Call) -> tuple[int, Size]:
        place = _only(call.numbers("shape", 0) or [], BATCH)
        return place, self._count_in(node.input[0])

    def _through_Expand(self, node: NodeProto, call: Call) -> tuple[int, Size]:
        shape = call.numbers("shape", 1) or []
        shape[:0] = [1] * (call.rank() - len(shape))
        added = len(shape) - call.rank()
        if node.input[0] in self.axes:
            place = self.axes[node.input[0]] + added
            if shape[place] not in (1, BATCH) or BATCH in shape[:place] + shape[place + 1 :]:
                raise UnclearError
            return place, self._lengths[node.input[0]]
        place = _only(shape, BATCH)
        if place >= added and not self._may_be_one(node.input[0], place - added):
            raise UnclearError
        return place, self._count_in(node.input[1])

    def _through_Tile(self, node: NodeProto, call: Call) -> tuple[int, Size]:
        repeats = call.numbers("repeats", 1) or []
        if node.input[0] not in self.axes:
            # Each row gets whole copies.
            place = _only(repeats, BATCH)
            return place, sizes.multiply(self._count_in(node.input[1]), self._shapes.sizes(node.input[0])[place])
        axis = self._rows_of(node)
        if repeats[axis] == 1 and BATCH not in repeats:
            return axis, self._lengths[node.input[0]]
        raise UnclearError

    def _through_Resize(self, node: NodeProto, call: Call) -> tuple[int, Size]:
        axis, attributes = self._rows_of(node), call.attributes
        scales = call.numbers("scales", 2 if call.opset >= 11 and node.op_type == "Resize" else 1)
        plain = b"tf_" not in attributes.get("coordinate_transformation_mode", b"")
        plain &= attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        given = scales or call.numbers("sizes", 3) or []
        by_axis = dict(zip(call.axes(len(node.input)) or range(len(given)), given, strict=True))
        unchanged = 1 if scales else BATCH
        if not plain or by_axis.pop(axis, unchanged) != unchanged or BATCH in by_axis.values():
            raise UnclearError
        return axis, self._lengths[node.input[0]]

    _through_Upsample = _through_Resize

    def _count_in(self, shape: str) -> Size:
        count: Size = next(filter(sizes.has_rows, self._small[shape].flat))
        return count

    def _rows_of(self, node: NodeProto) -> int:
        if node.input[0] not in self.axes:
            raise _MixedError(_Fault.ROWS, "uses the number of rows")
        return self.axes[node.input[0]]


def _only(elements: list[Any], wanted: object) -> int:
    if elements.count(wanted) != 1:
        raise UnclearError
    return elements.index(wanted)


def _product(dims: Dims) -> tuple[int, list[str]] | None:
    if None in dims:
        return None
    return math.prod(dim for dim in dims if isinstance(dim, int)), sorted(dim for dim in dims if isinstance(dim, str))
