"""The lowest level of driver that may be shown each operation, and why."""

from collections.abc import Iterator

from onnx import NodeProto, TensorProto

from nnsched._model.onnx import types
from nnsched._model.onnx.model import OnnxModel
from nnsched._model.onnx.quantisation import quantised_tensors
from nnsched._model.onnx.walk import bodies, is_standard, nested, reads
from nnsched._model.view import Need, needs_of_value
from nnsched._options import Level


def needs(model: OnnxModel, position: int) -> list[Need]:
    """Those of one node of the graph, through its bodies and functions."""
    return [need for node in nested(model.protos[position]) for need in _of_node(node, model)]


def _of_node(node: NodeProto, model: OnnxModel) -> Iterator[Need]:
    known = model.types
    if node.domain:
        yield Need(Level.L3, f"the domain {node.domain}")
    edges = [value.name for body in bodies(node) for value in (*body.input, *body.output)]
    for each in quantised_tensors(node):
        if each.is_per_channel(known):
            yield Need(Level.L3, "per-channel quantisation", repr(each.tensor))
        elif each.tensor in known and types.element_type(known[each.tensor]) == TensorProto.INT8:
            yield Need(Level.L4, "int8 quantised per tensor", repr(each.tensor))
    loose = []
    for name in dict.fromkeys(filter(None, (*reads(node), *edges, *node.output))):
        info = types.value_info(name, known[name]) if name in known else None
        yield from needs_of_value(info) if info else [Need(Level.L3, "values of unknown type", repr(name))]
        # A Loop's own results may have a row for each turn, though nothing in it changes size.
        if (not info or info.fixed_shape is None) and not (is_standard(node, "Loop") and name in node.output):
            loose.append(name)
    if edges and loose:
        yield Need(Level.L5, "control flow over shapes that are not fixed", repr(loose[0]))
    elif edges:
        yield Need(Level.L4, "control flow")
