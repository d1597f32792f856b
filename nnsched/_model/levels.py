"""The lowest level of driver that may be shown each operation, and why."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from nnsched._graph import ValueInfo, format_shape
from nnsched._model import types
from nnsched._model.model import OnnxModel
from nnsched._model.quantisation import quantised_tensors
from nnsched._model.walk import bodies, is_standard, nested, reads
from nnsched._options import Level

_BASIC_TYPES = {"float32", "int32", "int64", "uint8"}


class Need(NamedTuple):
    """`feature` is one of a few phrases. `detail` names the value."""

    level: Level
    feature: str
    detail: str = ""


NOTHING = Need(Level.L1, "fixed shapes and basic types")


def needs(model: OnnxModel, position: int) -> list[Need]:
    """Those of one node of the graph, through its bodies and functions."""
    return [need for node in nested(model.protos[position]) for need in _of_node(node, model)]


def highest_need(model: OnnxModel, position: int) -> Need:
    return max(needs(model, position), key=lambda need: need.level, default=NOTHING)


def needs_of_value(info: ValueInfo) -> Iterator[Need]:
    if not info.is_numeric:
        yield Need(Level.L5, "strings" if info.kind == "tensor" else f"{info.kind}s", repr(info.name))
        return
    if info.fixed_shape is None:
        yield Need(Level.L3, "shapes that are not fixed", f"{info.name!r} has {format_shape(info.shape)}")
    if info.dtype.name not in _BASIC_TYPES:
        yield Need(Level.L3, f"the type {info.dtype}", repr(info.name))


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
