"""Reads an ONNX model into the graph view."""

import dataclasses
import heapq
from collections import defaultdict
from typing import Literal

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from nnsched._errors import InvalidModelError
from nnsched._graph import Graph, Node, Operation, ValueInfo
from nnsched._model import types
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.functions import Inliner
from nnsched._model.stamp import schema_at
from nnsched._model.walk import bodies, nested, reads
from nnsched._model.weights import collect_weights, embed_nested_weights, is_constant

_RESHAPES = {"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}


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


def load(source: bytes, file: ModelFile, external: ExternalData | None = None) -> OnnxModel:
    """Parse a model, and move its weights into `file`."""
    proto = _parse(source)
    external = external or ExternalData(None)
    for node in nested([*proto.graph.node, *(node for function in proto.functions for node in function.node)]):
        if node.domain == "ai.onnx":
            node.domain = ""
    opsets = _opsets(proto)
    weights = collect_weights(proto.graph, external, file)
    # Copies throughout: any part of a parsed message keeps all of it alive, weights included.
    inputs = [ValueInfoProto(name=v.name, type=v.type) for v in proto.graph.input if v.name not in weights]
    declared = {
        value.name: TypeProto.FromString(value.type.SerializeToString())
        for value in (*proto.graph.value_info, *proto.graph.output)
        if types.element_type(value.type)
    }
    for value in inputs:
        if not types.element_type(value.type):
            raise InvalidModelError(f"input {value.name!r} has no type")
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.Clear()

    inliner = Inliner(proto.functions)
    wired: list[tuple[Node, list[NodeProto]]] = []
    for index, node in enumerate(proto.graph.node):
        if not is_constant(node):
            protos = inliner.expand(NodeProto.FromString(node.SerializeToString()))
            embed_nested_weights(protos, external)
            wired.append((_wire(Operation(index, node.name, node.op_type, node.domain), node, protos, weights), protos))

    given = {value.name for value in inputs} | weights.keys()
    outputs = {value.name: value.name for value in proto.graph.output}
    for index, name in enumerate([name for name in outputs if name in given], start=len(proto.graph.node)):
        # A result must be memory of its own, even if the model only hands back an input or a weight.
        outputs[name] = f"{name}#output"
        operation = Operation(index, name, "Identity", "")
        copy = Node(operation, () if name in weights else (name,), (outputs[name],), "reshape", implicit=True)
        wired.append((copy, [helper.make_node("Identity", [name], [outputs[name]])]))

    order = _order([node for node, _ in wired], given, list(outputs.values()))
    graph = Graph(tuple(wired[position][0] for position in order), tuple(value.name for value in inputs), outputs)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    ordered = [wired[position][1] for position in order]
    plain = [node for protos in ordered for node in protos]
    for node in nested(plain):
        if node.domain not in opsets:
            raise InvalidModelError(f"{node.op_type} is of the domain {node.domain!r}, which the model does not import")
    known = types.infer(plain, inputs, weights, declared, opsets)
    return OnnxModel(graph, ordered, weights, opsets, inputs, declared, metadata, known)


def _parse(source: bytes) -> ModelProto:
    try:
        proto: ModelProto = ModelProto.FromString(source)
    except DecodeError:
        raise InvalidModelError("it is not an ONNX model, or it is truncated") from None
    if not proto.HasField("graph"):
        raise InvalidModelError("it is empty, or not an ONNX model")
    if not proto.graph.output:
        raise InvalidModelError("it has no outputs")
    return proto


def _opsets(proto: ModelProto) -> dict[str, int]:
    def versions(owner: ModelProto | onnx.FunctionProto) -> dict[str, int]:
        return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}

    opsets = versions(proto)
    for function in proto.functions:
        own = versions(function)
        opsets = own | opsets
        for node in nested(function.node):
            domain = node.domain
            if domain in own and not is_constant(node):
                inside, outside = (schema_at(node.op_type, domain, each[domain]) for each in (own, opsets))
                if inside and outside and inside.since_version != outside.since_version:
                    raise InvalidModelError(
                        f"{node.op_type} differs between opset {own[domain]}, which function {function.name!r} "
                        f"imports, and the model's opset {opsets[domain]}"
                    )
    # A model of other domains alone may still need an Identity to copy an output.
    return {"": 13} | opsets


def _wire(operation: Operation, node: NodeProto, protos: list[NodeProto], weights: dict[str, TensorProto]) -> Node:
    written = {name for proto in protos for name in proto.output}
    inputs = {name: None for proto in protos for name in reads(proto) if name not in weights}
    # An operation that reads its own output is a cycle, and must stay visible as one.
    inputs = {name: None for name in inputs if name not in written or name in node.input}
    return Node(operation, tuple(inputs), tuple(name for name in node.output if name), _role(node, protos))


def _role(
    node: NodeProto, protos: list[NodeProto]
) -> Literal["compute", "reshape", "random", "quantise", "dequantise"]:
    if node.op_type == "QuantizeLinear":
        return "quantise"
    if node.op_type == "DequantizeLinear":
        return "dequantise"
    if node.op_type in _RESHAPES and not node.domain:
        return "reshape"
    return "random" if any(_may_be_random(inner) for inner in nested(protos)) else "compute"


def _may_be_random(node: NodeProto) -> bool:
    schema = schema_at(node.op_type, node.domain, onnx.defs.onnx_opset_version())
    if schema is None:
        return True
    # onnx calls control flow non-deterministic because of what its bodies might hold, and those are seen anyway.
    determinism = schema.node_determinism  # type: ignore[attr-defined]
    return determinism == schema.NodeDeterminism.NonDeterministic and not any(bodies(node))


def _order(nodes: list[Node], given: set[str], outputs: list[str]) -> list[int]:
    """The positions of the nodes that the outputs need: producers first, and otherwise as in the file."""
    producer: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in node.outputs:
            if name in given or producer.setdefault(name, position) != position:
                raise InvalidModelError(f"value {name!r} is written twice, the second time by {node.operation}")

    needs: dict[int, set[int]] = {}
    wanted = [(name, "the model's outputs") for name in outputs]
    while wanted:
        name, reader = wanted.pop()
        if name not in producer:
            raise InvalidModelError(f"nothing produces the value {name!r}, needed by {reader}")
        if (position := producer[name]) not in needs:
            computed = [value for value in nodes[position].inputs if value not in given]
            needs[position] = {producer[value] for value in computed if value in producer}
            wanted += [(value, str(nodes[position].operation)) for value in computed]

    consumers = defaultdict(list)
    for position, producers in needs.items():
        for earlier in producers:
            consumers[earlier].append(position)
    ready = sorted(position for position, producers in needs.items() if not producers)
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for position in consumers[done]:
            needs[position].remove(done)
            if not needs[position]:
                heapq.heappush(ready, position)
    if len(order) < len(needs):
        raise InvalidModelError(f"{nodes[min(needs.keys() - order)].operation} is in, or waits for, a cycle")
    return order
