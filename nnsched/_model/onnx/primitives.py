"""What each operation of an ONNX model does with numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from nnsched._model.arithmetic import LARGEST_PLAIN_FACTOR, Primitive
from nnsched._model.onnx import types, weights
from nnsched._model.onnx.model import OnnxModel
from nnsched._model.onnx.walk import bodies, reads

_READ_ONLY_A_SHAPE = {"EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}
_REARRANGE = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_DRAW = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_ORDER = {"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK", "Unique"}
_JUMP = {"Binarizer", "Ceil", "Floor", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"}
_ARITHMETIC = {"Add", "Div", "Mod", "Mul", "Pow", "Sub"}
_INDEX = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
_WORDS_FOR_QUANTISED = "Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "QEmbed", "Integer", "NBits", "Bnb4"


def primitives(model: OnnxModel) -> list[Primitive]:
    return [
        primitive
        for position, protos in enumerate(model.protos)
        for proto in protos
        for primitive in _of_node(model, position, proto, model.weights)
    ]


def _of_node(
    model: OnnxModel, position: int, node: NodeProto, constants: Mapping[str, TensorProto]
) -> Iterator[Primitive]:
    inner = bodies(node)
    if not inner:
        yield _describe(model, position, node, constants)
        return
    read = reads(node)
    # Whatever a body is given may come from any input.
    yield Primitive(position=position, inputs=read, outputs=[value.name for body in inner for value in body.input])
    for body in inner:
        known = {**constants, **weights.constants(body.initializer, body.node)}
        for each in body.node:
            if not weights.is_constant(each):
                yield from _of_node(model, position, each, known)
    results = [value.name for body in inner for value in body.output]
    integers = [name for name in (*read, *node.output) if name and _is_integer(_dtype(model, name))]
    yield Primitive(position=position, inputs=[*read, *results], outputs=list(node.output), integers=integers)


def _describe(model: OnnxModel, position: int, node: NodeProto, constants: Mapping[str, TensorProto]) -> Primitive:
    kind, inputs, outputs = node.op_type, list(filter(None, node.input)), list(filter(None, node.output))
    taken, given = ([_dtype(model, name) for name in names] for names in (inputs, outputs))
    is_quantised = any(word in kind for word in _WORDS_FOR_QUANTISED)

    unit = 0.0
    scales = _small_constant(constants, node.input[1]) if kind == "DequantizeLinear" else None
    if scales is not None:
        unit = float(np.abs(scales.astype(np.float32)).max(initial=0))
    elif is_quantised and given and _is_integer(given[0]) and given[0].itemsize < 4:
        unit = 1.0

    quantises = is_quantised and kind != "DequantizeLinear"
    takes_floats = any(map(_is_float, taken))
    gives_no_floats = not all(map(_is_float, given)) and kind not in ("Dropout", *_READ_ONLY_A_SHAPE)
    narrows = kind in ("Cast", "CastLike") and given[0].itemsize < min(4, taken[0].itemsize)
    # Pixels are often transposed and made floats, which no engine gets wrong.
    only_moves_bytes = kind in ("Cast", *_REARRANGE) and _is_integer(taken[0]) and taken[0].itemsize < 4
    only_moves_bytes = only_moves_bytes and (given[0] == taken[0] or _is_float(given[0]))
    factors = (_small_constant(constants, name) for name in inputs) if kind in _ARITHMETIC else ()
    return Primitive(
        position=position,
        inputs=[] if kind in _READ_ONLY_A_SHAPE else inputs,
        outputs=outputs,
        integers=[] if only_moves_bytes else [n for n in (*inputs, *outputs) if _is_integer(_dtype(model, n))],
        rearranges=kind in _REARRANGE,
        is_random=(kind in _DRAW and not node.domain) or _is_training_dropout(node, constants),
        orders=kind in _ORDER or (kind == "MaxPool" and len(outputs) > 1),
        jumps=takes_floats and (kind in _JUMP or gives_no_floats or narrows or quantises),
        is_quantised=is_quantised,
        dequantises=kind == "DequantizeLinear",
        may_overrun=kind in _INDEX and _is_float(taken[0]) and not _stays_in_range(model, node, constants),
        has_large_factor=any(map(_is_large_integer, factors)),
        unit=unit,
    )


def _stays_in_range(model: OnnxModel, node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    """Whatever the sizes of the inputs. Positions that count up to a text's length can pass the end of their table."""
    data, indices = node.input[:2]
    shape = types.value_info(data, model.types[data]).shape
    if indices not in constants:
        return False
    known = _small_constant(constants, indices)
    if known is not None and np.isin(known, (0, -1)).all():
        return True
    axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
    indexed = shape if shape is None or node.op_type.endswith("ND") else shape[axis:][:1]
    return indexed is not None and all(isinstance(size, int) for size in indexed)


def _is_training_dropout(node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
        return False
    is_training = _small_constant(constants, node.input[2])
    return is_training is None or bool(is_training.any())


def _small_constant(constants: Mapping[str, TensorProto], name: str) -> NDArray[Any] | None:
    """Large ones are not in the graph."""
    tensor = constants.get(name)
    return None if tensor is None or tensor.external_data else numpy_helper.to_array(tensor)


def _is_large_integer(array: NDArray[Any] | None) -> bool:
    return array is not None and array.dtype.kind in "iu" and bool((abs(array / 1) > LARGEST_PLAIN_FACTOR).any())


def _dtype(model: OnnxModel, name: str) -> np.dtype[Any]:
    """An unknown type counts as the one that is hardest to get right."""
    known = types.element_type(model.types[name]) if name in model.types else TensorProto.INT64
    return np.dtype(helper.tensor_dtype_to_np_dtype(known))


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name
