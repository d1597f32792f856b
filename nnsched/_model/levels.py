"""The lowest level of driver that may be shown each operation."""

import math

from onnx import NodeProto, TensorProto

from nnsched._model import types
from nnsched._model.load import OnnxModel
from nnsched._model.walk import bodies, nested, reads
from nnsched._options import Level

_BASIC_TYPES = {TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8}
# The positions of the scales among each quantised operation's inputs.
_SCALES = {
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "ConvInteger": (2, 3),
    "MatMulInteger": (2, 3),
}


def required_levels(model: OnnxModel) -> list[Level]:
    """One level for each node of the graph. Levels combine by maximum, through bodies and functions."""
    return [max((_level(node, model) for node in nested(protos)), default=Level.L1) for protos in model.protos]


def _level(node: NodeProto, model: OnnxModel) -> Level:
    names = [name for name in (*reads(node), *node.output) if name]
    values = {name: types.value_info(name, model.types[name]) for name in names if name in model.types}
    element_types = {types.element_type(model.types[name]) for name in values}
    fixed = all(name in values and values[name].fixed_shape is not None for name in names)
    scales = [values.get(name) for index, name in enumerate(node.input) if index in _SCALES.get(node.op_type, ())]
    per_channel = any(scale and math.prod(scale.fixed_shape or ()) > 1 for scale in scales)

    if not all(value.is_numeric for value in values.values()):
        return Level.L5
    if any(bodies(node)):
        return Level.L4 if fixed else Level.L5
    if node.op_type in _SCALES and TensorProto.INT8 in element_types and not per_channel:
        return Level.L4
    if node.domain or per_channel or not fixed or not element_types <= _BASIC_TYPES:
        return Level.L3
    return Level.L1
