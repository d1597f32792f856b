"""Cuts some of a model's nodes out as a model of their own."""

import functools
from collections.abc import Hashable, Sequence

from onnx import ModelProto, TensorProto, helper

from nnsched._errors import UnsupportedError
from nnsched._model import view
from nnsched._model.onnx import stamp, types
from nnsched._model.onnx.model import OnnxModel
from nnsched._model.onnx.walk import nested, reads
from nnsched.driver import StepModel


class Cutter(view.Cutter):
    def __init__(self, model: OnnxModel, weights: memoryview, ceiling: int | None = None) -> None:
        self.model = model
        self._weights = weights
        self._opsets_of = functools.cache(
            lambda position: stamp.lowest_opsets(model.protos[position], model.opsets, model.types, ceiling)
        )

    def opsets_of(self, position: int) -> dict[str, int]:
        return self._opsets_of(position)

    def can_cut_at(self, names: Sequence[str]) -> bool:
        return all(name in self.model.types for name in names)

    def cut(self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> StepModel:
        for name in (*inputs, *outputs):
            if name not in self.model.types:
                producer = next(node.operation for node in self.model.graph.nodes if name in node.outputs)
                raise UnsupportedError(
                    f"the value {name!r} from {producer} has to leave its step, but its type is unknown; "
                    "declare it in the model's value_info"
                )
        return self._build(positions, inputs, outputs, typed_outputs=True)

    def cut_untyped(self, position: int) -> StepModel:
        """One node, with the types of its outputs left for an engine to work out."""
        node = self.model.graph.nodes[position]
        return self._build([position], node.inputs, node.outputs, typed_outputs=False)

    def whole_untyped(self) -> StepModel:
        graph = self.model.graph
        return self._build(range(len(graph.nodes)), graph.inputs, list(graph.outputs.values()), typed_outputs=False)

    def likeness(self, position: int) -> Hashable:
        model = self.model

        def describe(name: str) -> Hashable:
            value = model.types.get(name)
            if value is None:
                return bool(name)
            weight = model.weights.get(name)
            # Small integer constants are axes, shapes and the like, on which support may hang.
            content = weight.raw_data if weight is not None and weight.data_type == TensorProto.INT64 else None
            return types.type_name(value), types.rank(value), weight is not None, content

        return tuple(self.opsets_of(position).items()), *(
            (
                proto.domain,
                proto.op_type,
                tuple(attribute.SerializeToString() for attribute in proto.attribute),
                tuple(map(describe, (*proto.input, *reads(proto)))),
                tuple(map(describe, proto.output)),
            )
            for proto in model.protos[position]
        )

    def _build(
        self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str], *, typed_outputs: bool
    ) -> StepModel:
        model, known = self.model, self.model.types
        nodes = [proto for position in positions for proto in model.protos[position]]
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        opsets: dict[str, int] = {}
        for position in positions:
            for domain, version in self.opsets_of(position).items():
                opsets[domain] = max(version, opsets.get(domain, 1))
        values = {name for node in nested(nodes) for name in (*node.input[:], *node.output[:])} & known.keys()

        proto = ModelProto(ir_version=stamp.lowest_ir_version(opsets, (types.element_type(known[n]) for n in values)))
        proto.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
        graph = proto.graph
        graph.name = "step"
        graph.node.extend(nodes)
        # Exporters leave names empty or repeat them, and ONNX Runtime refuses a repeat.
        taken: set[str] = set()
        for number, node in enumerate(graph.node):
            if not node.name or node.name in taken:
                node.name = f"{node.name or node.op_type}#{number}"
            taken.add(node.name)
        graph.initializer.extend(model.weights[name] for name in read if name in model.weights)
        for name in inputs:
            graph.input.add(name=name, type=known[name])
        for name in outputs:
            graph.output.add(name=name, type=known[name] if typed_outputs else None)
        return StepModel(
            graph=proto.SerializeToString(),
            weights=self._weights,
            inputs=tuple(types.value_info(name, known[name]) for name in inputs),
            outputs=tuple(types.value_info(name, known[name]) for name in outputs if typed_outputs),
        )
