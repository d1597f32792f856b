"""One graph of an ONNX model, the main one or a body, behind the graph view."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from nnsched._graph import Graph, Header, Node, Operation, ValueInfo
from nnsched._model.onnx import types
from nnsched._model.onnx.stamp import schema_at
from nnsched._model.onnx.walk import bodies, nested, reads
from nnsched._model.order import needed_in_order

_RESHAPES = {"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
Wired = tuple[Node, list[NodeProto]]


@dataclasses.dataclass
class OnnxModel:
    graph: Graph
    protos: list[list[NodeProto]]  # for each node of the graph; several where it calls a function
    weights: dict[str, TensorProto]
    opsets: dict[str, int]
    input_protos: list[ValueInfoProto]
    declared: dict[str, TypeProto]
    metadata: dict[str, str]
    types: dict[str, TypeProto]  # of every value whose element type is known
    notes: dict[int, str] = dataclasses.field(default_factory=dict)
    defaults: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    overridable: tuple[str, ...] = ()
    header: Header = dataclasses.field(default_factory=Header)

    def inputs(self) -> tuple[ValueInfo, ...]:
        return tuple(types.value_info(value.name, value.type) for value in self.input_protos)

    def outputs(self) -> tuple[ValueInfo, ...]:
        """As declared, since that has the names of the dimensions, unless inference knows more."""
        described = []
        for name, value in self.graph.outputs.items():
            declared = self.declared.get(value)
            best = declared if declared is not None and types.rank(declared) is not None else self.types[value]
            described.append(types.value_info(name, best))
        return tuple(described)


def wire(operation: Operation, node: NodeProto, protos: list[NodeProto], weights: Mapping[str, TensorProto]) -> Wired:
    """`protos` do what `node` does."""
    written = {name for proto in protos for name in proto.output[:]}
    read = {name: None for proto in protos for name in reads(proto) if name not in weights}
    # An operation that reads its own output is a cycle, and must stay visible as one.
    own = read if protos and protos[0] is node else node.input
    inputs = tuple(name for name in read if name not in written or name in own)
    outputs = tuple(name for name in node.output[:] if name in written and name)
    role = _role(protos)
    drawing = filter(_may_be_random, nested(protos)) if role == "random" else ()
    is_seeded = any(attribute.name == "seed" for inner in drawing for attribute in inner.attribute)
    return Node(operation, inputs, outputs, role, is_seeded=is_seeded), protos


def connect(
    wired: list[Wired], inputs: list[str], weights: Mapping[str, TensorProto], results: Iterable[str], tag: str = ""
) -> tuple[Graph, list[list[NodeProto]]]:
    """The nodes that the results need, in order. `tag` keeps the names that are made up here unique."""
    given = {*inputs, *weights}
    outputs = {name: name for name in results}
    first = max((node.operation.index for node, _ in wired), default=-1) + 1
    for index, name in enumerate([name for name in outputs if name in given], start=first):
        # A result must be memory of its own, even if the graph only hands back an input or a weight.
        outputs[name] = f"{name}#output{tag}"
        operation = Operation(index, name, "Identity", "")
        copy = Node(operation, () if name in weights else (name,), (outputs[name],), "reshape", implicit=True)
        wired = [*wired, (copy, [helper.make_node("Identity", [name], [outputs[name]])])]
    order = needed_in_order([node for node, _ in wired], given, outputs.values())
    graph = Graph(tuple(wired[position][0] for position in order), tuple(inputs), outputs)
    return graph, [wired[position][1] for position in order]


def _role(protos: list[NodeProto]) -> Literal["compute", "reshape", "random", "quantise", "dequantise"]:
    op_type = protos[0].op_type if len(protos) == 1 else None
    if op_type == "QuantizeLinear":
        return "quantise"
    if op_type == "DequantizeLinear":
        return "dequantise"
    if op_type in _RESHAPES and not protos[0].domain:
        return "reshape"
    return "random" if any(_may_be_random(inner) for inner in nested(protos)) else "compute"


def _may_be_random(node: NodeProto) -> bool:
    schema = schema_at(node.op_type, node.domain, onnx.defs.onnx_opset_version())
    if schema is None:
        return True
    # onnx calls control flow non-deterministic because of what its bodies might hold, and those are seen anyway.
    determinism = schema.node_determinism  # type: ignore[attr-defined]
    return determinism == schema.NodeDeterminism.NonDeterministic and not bodies(node)
