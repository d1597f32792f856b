"""Finds what ONNX Runtime's other providers get wrong without an error.

They answer an index that is out of range with zeros. So does WebGPU for a tensor past its limit for one binding, which
is 128 MB on software Vulkan. So a step is given further outputs, which show its indices and its largest sizes, and the
host checks them after each run. A request that fails the check goes to the home engine or, if the caller has insisted
on this device, gets `ExecutionError`.

Nothing can be shown from inside control flow. So a provider declines an If, a Loop or a Scan that indexes, and WebGPU
declines them all. Temporary tensors inside one of the engine's kernels are not seen either.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto

_ELEMENT_BYTES = 4  # of the widest type that WebGPU computes in


class _Indexing(NamedTuple):
    """The positions of two inputs, and the attribute that has the first axis which is indexed."""

    data: int
    indices: int
    attribute: str = "axis"
    has_tuples: bool = False  # the last axis of the indices goes over several axes of the data
    is_by_element: bool = False  # along the other axes, an index's own position is used


_INDEXINGS = {
    "Gather": [_Indexing(0, 1)],
    **{kind: [_Indexing(0, 1, is_by_element=True)] for kind in ("GatherElements", "Scatter", "ScatterElements")},
    **{kind: [_Indexing(0, 1, "batch_dims", has_tuples=True)] for kind in ("GatherND", "ScatterND")},
    "GatherBlockQuantized": [_Indexing(0, 1, "gather_axis")],
    "EmbedLayerNormalization": [_Indexing(2, 0), _Indexing(4, 1), _Indexing(3, 8)],
}
# Their first result has as many elements as their first input.
_KEEP_SIZE = {
    *("Abs", "BatchNormalization", "Cast", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Flatten", "Floor", "Gelu"),
    *("HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "LayerNormalization", "LeakyRelu", "Log"),
    *("LogSoftmax", "Neg", "Not", "PRelu", "Reciprocal", "Relu", "Reshape", "Sigmoid", "Sin", "Softmax", "Softplus"),
    *("Sqrt", "Squeeze", "Tanh", "Transpose", "Unsqueeze"),
}
# Their result has at least as many as each input.
_BROADCAST = {
    "Add",
    "And",
    "Concat",
    "Div",
    "Equal",
    "Greater",
    "Less",
    "Max",
    "Min",
    "Mul",
    "Or",
    "Pow",
    "Sub",
    "Where",
}
_ON_SIZES = {*_KEEP_SIZE, "Concat", "Gather", "Slice"}
# A shape, or what may be no tensor.
_GIVE_NO_DATA = {
    *("Optional", "OptionalGetElement", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("Shape", "SplitToSequence"),
}
# These read a weight that is parted over several bindings rightly.
_READ_IN_PARTS = {"Gather", "GatherBlockQuantized", "MatMulNBits"}


class Guards:
    """`graph` is the step's, with the further `outputs` after its own."""

    def __init__(self, graph: bytes, most_bytes: float) -> None:
        proto = onnx.ModelProto.FromString(graph)
        self.outputs: list[str] = []
        self._graph, self._most_bytes = proto.graph, most_bytes
        self._checks: list[Callable[[Sequence[Any]], None]] = []
        indexings, sized = list(_risky_indexings(proto.graph)), []
        if most_bytes < math.inf:
            sized = list(_largest_values(proto.graph))
        for node, indexing in indexings:
            self._guard_indices(node, indexing)
        for name in sized:
            self._guard_size(name)
        self.graph = proto.SerializeToString()

    def check(self, shown: Sequence[Any]) -> None:
        """`shown` has a value for each of `outputs`. Raises `ValueError`."""
        for check in self._checks:
            check(shown)

    def _show(self, operation: str, value: str) -> int:
        """Gives its place among `outputs`."""
        name = f"nnsched#guard{len(self.outputs)}"
        self._graph.node.add(op_type=operation, input=[value], output=[name], name=name)
        self._graph.output.add(name=name)
        self.outputs.append(name)
        return len(self.outputs) - 1

    def _guard_indices(self, node: NodeProto, indexing: _Indexing) -> None:
        shape, given = (
            self._show("Shape", node.input[indexing.data]),
            self._show("Identity", node.input[indexing.indices]),
        )
        axis = next((each.i for each in node.attribute if each.name == indexing.attribute), 0)
        subject = f"{node.op_type} {node.name!r}"

        def check(shown: Sequence[Any]) -> None:
            indices = shown[given]
            if indexing.is_by_element and np.delete(np.greater(indices.shape, shown[shape]), axis).any():
                raise ValueError(f"indices of {subject} of shape {indices.shape} are out of range for {shown[shape]}")
            sizes = shown[shape][axis : axis + indices.shape[-1]] if indexing.has_tuples else shown[shape][axis]
            is_bad = (indices < -sizes) | (indices >= sizes)
            if is_bad.any():
                bad = np.asarray(indices)[is_bad][0]
                raise ValueError(f"the index {bad} of {subject} is out of range for the shape {shown[shape].tolist()}")

        self._checks.append(check)

    def _guard_size(self, name: str) -> None:
        shape, most = self._show("Shape", name), self._most_bytes

        def check(shown: Sequence[Any]) -> None:
            sizes = shown[shape].tolist()
            if math.prod(sizes) * _ELEMENT_BYTES > most:
                raise ValueError(f"{name!r} has the shape {sizes}, past this GPU's limit of {most} bytes a tensor")

        self._checks.append(check)


def can_guard(graph: bytes, most_bytes: float) -> bool:
    """Nothing can be shown from inside control flow. The runtime can run that itself, with each body as steps."""
    bodies = list(_bodies(onnx.ModelProto.FromString(graph).graph))
    return not bodies or (most_bytes == math.inf and not any(any(_risky_indexings(body)) for body in bodies))


def is_guarded_indexing(operation: str) -> bool:
    return operation in _INDEXINGS


def _bodies(graph: GraphProto) -> Iterator[GraphProto]:
    for body in (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield body
        yield from _bodies(body)


def _risky_indexings(graph: GraphProto) -> Iterator[tuple[NodeProto, _Indexing]]:
    """A size that is picked out of a shape is no risk: that is done on the host, which checks it."""
    shapes = {node.output[0] for node in graph.node if node.op_type == "Shape"}
    for node in graph.node:
        for indexing in _INDEXINGS.get(node.op_type, ()):
            has_both = (
                max(indexing.data, indexing.indices) < len(node.input)
                and node.input[indexing.data]
                and node.input[indexing.indices]
            )
            if has_both and node.input[indexing.data] not in shapes:
                yield node, indexing


def _largest_values(graph: GraphProto) -> Iterator[str]:
    """So that no other is larger than all of these. They are few, as the engine fuses nothing across one.

    Values of one size form a group, of which the last is shown, unless the group feeds one that is at least as large.
    """
    weights = {each.name: each for each in graph.initializer}
    scalars = {name for name, each in weights.items() if not each.dims}
    group_of = {each.name: each.name for each in graph.input if each.type.HasField("tensor_type")}
    covered: set[str] = set()
    for node in graph.node:
        inputs = [name for name in node.input if name and name not in scalars]
        if node.op_type not in _READ_IN_PARTS:
            group_of |= {name: name for name in inputs if name in weights and weights[name].external_data}
        # What is only rearranged from sizes and small constants stays small.
        if node.op_type in _GIVE_NO_DATA or (group_of.keys().isdisjoint(inputs) and node.op_type in _ON_SIZES):
            continue
        group_of |= {name: name for name in node.output if name}
        is_plain = not node.domain and inputs and inputs[0] in group_of
        if is_plain and (node.op_type in _KEEP_SIZE or (node.op_type in _BROADCAST - {"Concat"} and len(inputs) == 1)):
            group_of[node.output[0]] = group_of[inputs[0]]
        elif not node.domain and node.op_type in _BROADCAST:
            covered.update(group_of[name] for name in inputs if name in group_of)
    last = {group: name for name, group in group_of.items()}
    return (name for group, name in last.items() if group not in covered)
