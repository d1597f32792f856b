"""Puts questions about a model to a driver."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from onnx import TensorProto, ValueInfoProto, helper

from nnsched._graph import Operation
from nnsched._model import types
from nnsched._model.cut import Cutter
from nnsched._model.walk import reads
from nnsched.driver import Driver, StepModel


class Query:
    """`nnsched.driver.Model`, over the nodes at `positions`."""

    def __init__(self, cutter: Cutter, positions: Sequence[int]) -> None:
        self._cutter = cutter
        self._positions = positions
        self._nodes = [cutter.model.graph.nodes[position] for position in positions]
        self.operations: Sequence[Operation] = [node.operation for node in self._nodes]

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
        for position, node in zip(self._positions, self._nodes, strict=True):
            key = _likeness(self._cutter, position)
            if key not in answers:
                step = self._cut([position], node.inputs, node.outputs)
                answers[key] = step is not None and accepts(step)
            supported.append(answers[key])
        return supported

    def _cut(self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> StepModel | None:
        return self._cutter.cut(positions, inputs, outputs) if self._cutter.can_cut_at([*inputs, *outputs]) else None


def learn_types(cutter: Cutter, drivers: Callable[[], Iterable[Driver]]) -> None:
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
            step = cutter.cut_untyped(position)
            dtypes = next(filter(None, (driver.infer_types(step) for driver in drivers())), ())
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
