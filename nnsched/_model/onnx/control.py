"""Opens an If or a Loop, so that its bodies can be split like any model and the runtime can steer them."""

from typing import Any

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from nnsched._errors import UnsupportedError
from nnsched._graph import Body, Control, Operation
from nnsched._model.onnx import signatures, types, weights
from nnsched._model.onnx.model import OnnxModel, connect, wire
from nnsched._model.onnx.walk import is_standard, named_bodies, reads


def can_open(model: OnnxModel, position: int) -> bool:
    protos = model.protos[position]
    return len(protos) == 1 and is_standard(protos[0], "If", "Loop")


def open_control(
    model: OnnxModel, position: int, file: memoryview
) -> tuple[Control, list[OnnxModel], dict[str, NDArray[Any]]]:
    """The parts of an `Opened`."""
    (node,) = model.protos[position]
    # The branch for true first.
    graphs = sorted(named_bodies(node), key=lambda each: each[0], reverse=True)
    models = [_as_model(body, node, model, f"#{node.output[0]}#{name}") for name, body in graphs]
    described = []
    for (name, body), inner in zip(graphs, models, strict=True):
        inputs = tuple(types.value_info(each.name, inner.types[each.name]) for each in signatures.taken(body))
        described.append(Body(name, inputs, tuple(inner.graph.outputs[value.name] for value in body.output)))
    control = Control(model.graph.nodes[position].operation, tuple(node.input), tuple(node.output), tuple(described))
    constants = {name: weights.as_array(model.weights[name], file) for name in node.input if name in model.weights}
    return control, models, constants


def _as_model(body: GraphProto, owner: NodeProto, outer: OnnxModel, tag: str) -> OnnxModel:
    own = weights.constants(body.initializer, body.node)
    stored = outer.weights | {name: _named(tensor, name) for name, tensor in own.items()}
    wired = [
        wire(Operation(index, node.name, node.op_type, node.domain), node, [node], stored)
        for index, node in enumerate(body.node)
        if not weights.is_constant(node)
    ]
    names = [value.name for value in signatures.taken(body)]
    names += [name for name in dict.fromkeys(reads(owner)) if name not in stored]
    graph, protos = connect(wired, names, stored, (value.name for value in body.output), tag)
    used = {name for node in graph.nodes for name in node.inputs}.union(names[: len(signatures.taken(body))])
    untyped = used.intersection(names) - outer.types.keys()
    if untyped:
        raise UnsupportedError(f"the type of {min(untyped)!r} is unknown; declare it in the model's value_info")
    inputs = [ValueInfoProto(name=name, type=outer.types[name]) for name in names if name in used]
    declared = {value.name: value.type for value in (*body.value_info, *body.output) if types.element_type(value.type)}
    known = types.infer([node for each in protos for node in each], inputs, stored, declared, outer.opsets)
    return OnnxModel(graph, protos, stored, outer.opsets, inputs, declared, {}, known)


def _named(tensor: TensorProto, name: str) -> TensorProto:
    return numpy_helper.from_array(numpy_helper.to_array(tensor), name)
