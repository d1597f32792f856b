"""Cuts some of a model's nodes out as a model of their own."""

import functools
from collections.abc import Sequence

from onnx import ModelProto, helper

from nnsched._errors import UnsupportedError
from nnsched._model import stamp, types
from nnsched._model.model import OnnxModel
from nnsched._model.walk import nested, reads
from nnsched.driver import StepModel


class Cutter:
    def __init__(self, model: OnnxModel, weights: memoryview, ceiling: int | None = None) -> None:
        """`ceiling` is the newest standard opset that the steps' device knows."""
        self.model = model
        self._weights = weights
        self.opsets_of = functools.cache(
            lambda position: stamp.lowest_opsets(model.protos[position], model.opsets, model.types, ceiling)
        )

    def can_cut_at(self, names: Sequence[str]) -> bool:
        return all(name in self.model.types for name in names)

    def cut(self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> StepModel:
        """The nodes at `positions`, with the weights that they read and no others."""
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
        values = {name for node in nested(nodes) for name in (*node.input, *node.output)} & known.keys()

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
