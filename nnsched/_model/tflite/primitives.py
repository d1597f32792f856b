"""What each operator of a TFLite model does with numbers."""

from collections.abc import Hashable, Iterator

import numpy as np

from nnsched._model.arithmetic import LARGEST_PLAIN_FACTOR, Primitive
from nnsched._model.tflite import schema
from nnsched._model.tflite.load import TfliteModel
from nnsched._model.tflite.schema import Part, listed
from nnsched._model.tflite.wiring import RANDOM

_READ_ONLY_A_SHAPE = {"RANK", "SHAPE", "ZEROS_LIKE"}
_REARRANGE = {"EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
_ORDER = {"ARG_MAX", "ARG_MIN", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TOPK_V2", "UNIQUE"}
_ORDER |= {"STABLEHLO_SORT", "TFLite_Detection_PostProcess"}
_JUMP = {"CEIL", "FAKE_QUANT", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN"}
_ARITHMETIC = {"ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL", "POW", "SUB"}


def primitives(model: TfliteModel) -> list[Primitive]:
    """Values go by their names in the main subgraph, and by subgraph and index in the others."""
    return [
        primitive
        for position, operators in enumerate(model.operators)
        for operator in operators
        for primitive in _of_operator(model, position, model.main, operator)
    ]


def _of_operator(model: TfliteModel, position: int, subgraph: Part, operator: Part) -> Iterator[Primitive]:
    if not schema.bodies(operator):
        yield _describe(model, position, subgraph, operator)
        return
    read, made = (_values(model, subgraph, indices) for indices in (operator.inputs, operator.outputs))
    inside = list(schema.nested(model.root, subgraph, [operator]))[1:]
    bodies = list({id(body): body for body, _ in inside}.values())
    # Whatever a body is given may come from any input, and whatever is made inside may become any output.
    given = [value for body in bodies for value in _values(model, body, body.inputs)]
    yield Primitive(position=position, inputs=read, outputs=given)
    inner = [_describe(model, position, *each) for each in inside]
    yield from inner
    yield Primitive(
        position=position, inputs=[*read, *(value for each in inner for value in each.outputs)], outputs=made
    )


def _describe(model: TfliteModel, position: int, subgraph: Part, operator: Part) -> Primitive:
    kind, _ = schema.kind_of(model.root, operator)
    read, made = ([index for index in listed(each) if index != -1] for each in (operator.inputs, operator.outputs))
    taken, given = ([subgraph.tensors[index] for index in indices] for indices in (read, made))
    is_quantised = any(map(schema.scales_of, (*taken, *given)))

    unit = 0.0
    if kind == "DEQUANTIZE" and taken:
        unit = max(schema.scales_of(taken[0]), default=0.0)
    elif given and schema.scales_of(given[0]):
        unit = 1.0

    # Pixels are often transposed and made floats, which no engine gets wrong.
    only_moves_bytes = kind in ("CAST", *_REARRANGE) and bool(taken) and _type_name(taken[0]) in ("INT8", "UINT8")
    only_moves_bytes = only_moves_bytes and all(each.type == taken[0].type or _is_float(each) for each in given)
    integers = [index for index in (*read, *made) if "INT" in _type_name(subgraph.tensors[index])]
    gives_no_floats = not all(map(_is_float, given)) and kind not in _READ_ONLY_A_SHAPE
    return Primitive(
        position=position,
        inputs=[] if kind in _READ_ONLY_A_SHAPE else _values(model, subgraph, read),
        outputs=_values(model, subgraph, made),
        integers=[] if only_moves_bytes else _values(model, subgraph, integers),
        rearranges=kind in _REARRANGE,
        is_random=kind in RANDOM,
        orders=kind in _ORDER,
        # An operator with quantised weights and float inputs quantises those too.
        jumps=any(map(_is_float, taken)) and (kind in _JUMP or gives_no_floats or is_quantised),
        is_quantised=is_quantised,
        dequantises=kind == "DEQUANTIZE" and is_quantised,
        has_large_factor=kind in _ARITHMETIC and any(_is_large_integer(model, each) for each in taken),
        unit=unit,
    )


def _values(model: TfliteModel, subgraph: Part, indices: Part) -> list[Hashable]:
    present = (index for index in listed(indices) if index != -1)
    return [model.names[index] if subgraph is model.main else (id(subgraph), index) for index in present]


def _is_large_integer(model: TfliteModel, tensor: Part) -> bool:
    if _type_name(tensor) not in ("INT32", "INT64"):
        return False
    data = schema.data_of(model.root, tensor)
    if data is None:
        return False
    return bool((abs(np.frombuffer(bytes(data), schema.dtype_of(tensor)) / 1) > LARGEST_PLAIN_FACTOR).any())


def _type_name(tensor: Part) -> str:
    return schema.TYPE_NAMES[tensor.type]


def _is_float(tensor: Part) -> bool:
    return "FLOAT" in _type_name(tensor)
