"""Puts questions about a model to a driver."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from nnsched._graph import Operation
from nnsched._model import types
from nnsched._model.cut import Cutter
from nnsched._model.levels import highest_need
from nnsched._model.model import OnnxModel
from nnsched._model.walk import nested, reads
from nnsched._model.weights import is_constant
from nnsched.driver import Level, StepModel


class Query:
    """`nnsched.driver.Model`, over the nodes at `positions`.

    What is inside a node is listed too, so that a driver that goes by the types of operations is not misled.
    """

    def __init__(self, cutter: Cutter, positions: Sequence[int]) -> None:
        self._cutter = cutter
        self._positions = positions
        self._nodes = [cutter.model.graph.nodes[position] for position in positions]
        self._listed = [_listed(cutter.model, position) for position in positions]
        self.operations: Sequence[Operation] = [operation for listed in self._listed for operation in listed]

    def by_node(self, answers: Iterable[bool]) -> list[bool]:
        """A node is supported if all that is inside it is."""
        remaining = iter(answers)
        return [sum(itertools.islice(remaining, len(listed))) == len(listed) for listed in self._listed]

    def whole(self) -> StepModel | None:
        read = dict.fromkeys(name for node in self._nodes for name in node.inputs)
        written = dict.fromkeys(name for node in self._nodes for name in node.outputs)
        results = set(self._cutter.model.graph.outputs.values())
        inputs = [name for name in read if name not in written]
        outputs = [
            name
            for node in self._nodes
            for name in node.outputs
            if name in results or read.keys().isdisjoint(node.outputs)
        ]
        return self._cut(self._positions, inputs, outputs)

    def probe(self, accepts: Callable[[StepModel], bool]) -> list[bool]:
        answers: dict[Hashable, bool] = {}
        supported = []
        for position, node, listed in zip(self._positions, self._nodes, self._listed, strict=True):
            key = _likeness(self._cutter, position)
            if key not in answers:
                step = self._cut([position], node.inputs, node.outputs)
                answers[key] = step is not None and bool(accepts(step))
            supported += [answers[key]] * len(listed)
        return supported

    def _cut(self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> StepModel | None:
        return self._cutter.cut(positions, inputs, outputs) if self._cutter.can_cut_at([*inputs, *outputs]) else None


def _listed(model: OnnxModel, position: int) -> list[Operation]:
    operation = model.graph.nodes[position].operation
    return [
        msgspec.structs.replace(operation, name=proto.name or operation.name, type=proto.op_type, domain=proto.domain)
        for proto in nested(model.protos[position])
        if not is_constant(proto)
    ]


def learn_types(cutter: Cutter, ask: Callable[[StepModel, Level], Sequence[np.dtype[Any]]]) -> None:
    """Fill in the types that onnx cannot infer, those after an engine's own operations, by asking the engines."""
    model = cutter.model
    answers: dict[Hashable, Sequence[int]] = {}
    for position, node in enumerate(model.graph.nodes):
        if cutter.can_cut_at(node.outputs) or not cutter.can_cut_at(node.inputs):
            continue
        # onnx may know this one, now that it has the types of its inputs.
        inputs = [ValueInfoProto(name=name, type=model.types[name]) for name in node.inputs]
        protos = model.protos[position]
        weights = {name: model.weights[name] for proto in protos for name in reads(proto) if name in model.weights}
        for name, value in types.infer(protos, inputs, weights, {}, model.opsets).items():
            model.types.setdefault(name, value)
        if cutter.can_cut_at(node.outputs):
            continue
        key = _likeness(cutter, position)
        if key not in answers:
            dtypes = ask(cutter.cut_untyped(position), highest_need(model, position).level)
            answers[key] = [helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes]
        for name, element_type in zip(node.outputs, answers[key], strict=False):
            model.types.setdefault(name, helper.make_tensor_type_proto(element_type, None))


def _likeness(cutter: Cutter, position: int) -> Hashable:
    """Equal for operations that an engine will judge alike."""
    model = cutter.model

    def describe(name: str) -> Hashable:
        value = model.types.get(name)
        if value is None:
            return bool(name)
        weight = model.weights.get(name)
        # Small integer constants are axes, shapes and the like, on which support may hang.
        content = weight.raw_data if weight is not None and weight.data_type == TensorProto.INT64 else None
        return types.type_name(value), types.rank(value), weight is not None, content

    return tuple(cutter.opsets_of(position).items()), *(
        (
            proto.domain,
            proto.op_type,
            tuple(attribute.SerializeToString() for attribute in proto.attribute),
            tuple(map(describe, (*proto.input, *reads(proto)))),
            tuple(map(describe, proto.output)),
        )
        for proto in model.protos[position]
    )
