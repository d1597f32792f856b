"""The scales and zero points of quantised operations."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, TypeProto

from nnsched._errors import InvalidModelError
from nnsched._model.onnx import types
from nnsched._model.onnx.faults import CertainFaultError

# For each quantised tensor: its position and those of its scale and zero point, among the inputs and then the first
# output, which is -1; and the axis that several scales run along.
_PRODUCT = (0, 1, 2, -2), (3, 4, 5, -1), (-1, 6, 7, -2)
_LAYOUTS: dict[str, tuple[tuple[int, int | None, int, int | None], ...]] = {
    "QuantizeLinear": ((-1, 1, 2, 1),),
    "DequantizeLinear": ((0, 1, 2, 1),),
    "QLinearConv": ((0, 1, 2, None), (3, 4, 5, 0), (-1, 6, 7, None)),
    "QLinearMatMul": _PRODUCT,
    "ConvInteger": ((0, None, 2, None), (1, None, 3, 0)),
    "MatMulInteger": ((0, None, 2, -2), (1, None, 3, -1)),
}


class Quantised(NamedTuple):
    """Names, which are empty where there is none. With no `axis` there must be one scale."""

    tensor: str
    scale: str
    zero_point: str
    axis: int | None

    def is_per_channel(self, known: Mapping[str, TypeProto]) -> bool:
        return any(math.prod(_fixed(name, known) or ()) != 1 for name in (self.scale, self.zero_point))


def quantised_tensors(node: NodeProto) -> Iterator[Quantised]:
    if node.output:
        for tensor, scale, zero_point, axis in _LAYOUTS.get(node.op_type, ()):
            names: dict[int | None, str] = {-1: node.output[0], **dict(enumerate(node.input))}
            found = (names.get(position, "") for position in (tensor, scale, zero_point))
            yield Quantised._make((*found, _attribute(node, "axis", axis)))


def check(node: NodeProto, known: Mapping[str, TypeProto], constant: Callable[[str], NDArray[Any] | None]) -> None:
    for each in quantised_tensors(node):
        block = _attribute(node, "block_size", 0)
        shapes = {name: shape for name in (each.scale, each.zero_point) if (shape := _fixed(name, known)) is not None}
        if len({math.prod(shape) for shape in shapes.values()}) > 1 and node.op_type != "QLinearConv":
            raise CertainFaultError(f"its scale and zero point must have one shape, not {shapes}")
        for name, shape in shapes.items():
            if math.prod(shape) != 1 and (len(shape) == 1 or block):
                _check_channels(each, name, shape, block or 0, known)
        is_wide = each.tensor in known and types.element_type(known[each.tensor]) == TensorProto.INT32
        zeros = constant(each.zero_point) if is_wide else None
        if zeros is not None and zeros.any():
            raise InvalidModelError(f"its zero point {each.zero_point!r} is out of range: for int32 it must be 0")
        scales = constant(each.scale)
        if scales is not None:
            scales = scales.astype(np.float32)
            # Symmetric quantisers give a block the sign of its largest weight.
            bad = scales[~np.isfinite(scales) | ((scales <= 0) & (not block))]
            if bad.size:
                raise InvalidModelError(f"its scale {each.scale!r} holds {bad[0]}; a scale must be positive and finite")


def _check_channels(
    each: Quantised, name: str, shape: tuple[int, ...], block: int, known: Mapping[str, TypeProto]
) -> None:
    if each.axis is None:
        raise CertainFaultError(f"{name!r} has shape {shape}, but {each.tensor!r} cannot be quantised per channel")
    sizes = types.value_info("", known[each.tensor]).shape if each.tensor in known else None
    if sizes is None:
        return
    if not -len(sizes) <= each.axis < len(sizes):
        raise CertainFaultError(f"its axis {each.axis} is out of range for {each.tensor!r} of shape {sizes}")
    size = sizes[each.axis]
    if isinstance(size, int):
        given = shape[each.axis] if len(shape) == len(sizes) else shape[0]
        needed = -(-size // max(block, 1))
        if given != needed:
            raise CertainFaultError(
                f"{name!r} has {given} values for axis {each.axis} of {each.tensor!r}; "
                f"per-channel quantisation of the shape {sizes} needs {needed}"
            )


def _attribute(node: NodeProto, name: str, default: int | None) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _fixed(name: str, known: Mapping[str, TypeProto]) -> tuple[int, ...] | None:
    return types.value_info(name, known[name]).fixed_shape if name in known else None
