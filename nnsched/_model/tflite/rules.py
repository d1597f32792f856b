"""Parses a TFLite model, and holds it to the rules. Its Python reader checks nothing."""

import math
import struct

import numpy as np
from ai_edge_litert import schema_py_generated as generated

from nnsched._errors import InvalidModelError, UnsupportedError
from nnsched._model import limits
from nnsched._model.tflite import schema
from nnsched._model.tflite.schema import Part, listed

_VERSION = 3


def parse(source: bytes) -> Part:
    """Weights stay views of `source`."""
    try:
        root = generated.Model.GetRootAs(source)
        subgraphs = map(root.Subgraphs, range(root.SubgraphsLength()))
        if sum(subgraph.OperatorsLength() for subgraph in subgraphs) > limits.OPERATIONS:
            raise limits.too_many()
        model = generated.ModelT.InitFromObj(root)
        for field in "subgraphs", "buffers", "operatorCodes", "signatureDefs", "metadata":
            setattr(model, field, listed(getattr(model, field)))
        # Large models keep these after the flatbuffer.
        for buffer in (buffer for buffer in model.buffers if buffer.offset > 1):
            buffer.data = np.frombuffer(source, np.uint8, buffer.size, buffer.offset)
        for subgraph in model.subgraphs:
            for field in "tensors", "operators", "inputs", "outputs":
                setattr(subgraph, field, listed(getattr(subgraph, field)))
            for operator in (each for each in subgraph.operators if each.largeCustomOptionsOffset > 1):
                place = operator.largeCustomOptionsSize, operator.largeCustomOptionsOffset
                operator.customOptions = np.frombuffer(source, np.uint8, *place)
    except InvalidModelError:
        raise
    except (struct.error, IndexError, OverflowError, TypeError, ValueError):
        raise InvalidModelError("it is a TFLite model, but truncated or damaged") from None
    if model.version != _VERSION:
        raise InvalidModelError(f"it has version {model.version} of TFLite's schema; expected {_VERSION}")
    if not model.subgraphs:
        raise InvalidModelError("it has no graph")
    for number, subgraph in enumerate(model.subgraphs):
        _check_subgraph(model, subgraph, f" of subgraph {number}" if number else "")
    depths: dict[int, int] = {}
    for number in range(len(model.subgraphs)):
        _check_nesting(model, number, (), depths)
    for signature in model.signatureDefs:
        subject = f"signature {schema.text(signature.signatureKey)!r}"
        _check_indices(subject, "subgraph", [signature.subgraphIndex], model.subgraphs)
        named = [each.tensorIndex for each in (*listed(signature.inputs), *listed(signature.outputs))]
        _check_indices(subject, "tensor", named, model.subgraphs[signature.subgraphIndex].tensors)
    _check_indices("its metadata", "buffer", [entry.buffer for entry in model.metadata], model.buffers)
    return model


def _check_indices(subject: str, what: str, indices: list[int], among: list[Part]) -> None:
    for index in indices:
        if not 0 <= index < len(among):
            raise InvalidModelError(f"{subject} names {what} {index}, but there are only {len(among)}")


def _check_subgraph(model: Part, subgraph: Part, where: str) -> None:
    _check_indices(f"an input or an output{where}", "tensor", subgraph.inputs + subgraph.outputs, subgraph.tensors)
    for index, tensor in enumerate(subgraph.tensors):
        _check_tensor(model, subgraph, tensor, f"tensor {schema.text(tensor.name) or index!r}{where}")
    for index, operator in enumerate(subgraph.operators):
        subject = f"operation {index}{where}"
        _check_indices(subject, "operator code", [operator.opcodeIndex], model.operatorCodes)
        _check_indices(subject, "tensor", schema.tensors_of(operator) + listed(operator.outputs), subgraph.tensors)
        _check_indices(subject, "subgraph", schema.bodies(operator), model.subgraphs)
        kind = schema.kind_of(model, operator)
        if kind in (("IF", ""), ("WHILE", "")):
            _check_bodies(model, subgraph, operator, kind[0], subject)


def _check_tensor(model: Part, subgraph: Part, tensor: Part, subject: str) -> None:
    if tensor.type not in schema.TYPE_NAMES:
        raise InvalidModelError(f"{subject} has the unknown type {tensor.type}")
    if tensor.externalBuffer:
        raise UnsupportedError(f"{subject} is kept in another file; save the model with its weights inside")
    _check_indices(subject, "buffer", [tensor.buffer] if tensor.buffer else [], model.buffers)
    shape, bits, data = listed(tensor.shape), schema.bits_of(tensor), schema.data_of(model, tensor)
    limits.check_tensor(subject, shape, max(1, (bits or 0) // 8), limits.SPARSE_BYTES if tensor.sparsity else None)
    if len(listed(tensor.shapeSignature)) != len(shape):
        tensor.shapeSignature = None  # LiteRT goes by the shape
    if data is not None and bits and not tensor.sparsity:
        size = -(-math.prod(shape) * bits // 8)
        if len(data) < size:
            raise InvalidModelError(f"{subject} has {len(data)} bytes of data; its shape {tuple(shape)} needs {size}")
    blocks = tensor.quantization and tensor.quantization.details
    if isinstance(blocks, generated.BlockwiseQuantizationT):
        _check_indices(subject, "tensor", [blocks.scales, max(blocks.zeroPoints, 0)], subgraph.tensors)
    scales = schema.scales_of(tensor)
    if not scales:
        return
    zeros, axis = listed(tensor.quantization.zeroPoint), tensor.quantization.quantizedDimension
    if len(zeros) not in (1, len(scales)):
        raise InvalidModelError(f"{subject} has {len(scales)} scales, but {len(zeros)} zero points")
    if len(scales) > 1 and not (0 <= axis < len(shape) and shape[axis] == len(scales)):
        raise InvalidModelError(f"{subject} has {len(scales)} scales for axis {axis} of its shape {tuple(shape)}")


def oddity(model: Part, tensor: Part) -> str | None:
    """Against the specification of quantisation. Only some of LiteRT's kernels mind."""
    scales = schema.scales_of(tensor)
    if not scales:
        return None
    subject, is_weight = f"tensor {schema.text(tensor.name)!r}", schema.data_of(model, tensor) is not None
    for scale in scales:  # converters give a channel of weights that are all zero the scale 0
        if not (0 < scale < math.inf or (scale == 0 and is_weight)):
            return f"{subject} has the scale {scale}; it must be positive and finite"
    name, span = schema.TYPE_NAMES[tensor.type], 1 << (schema.bits_of(tensor) or 0)
    lowest = 0 if name.startswith("U") else -span // 2
    for zero in listed(tensor.quantization.zeroPoint):
        if not lowest <= zero < lowest + span:
            return f"{subject} has the zero point {zero}, out of the range of {name.lower()}"
    return None


def _check_bodies(model: Part, subgraph: Part, operator: Part, kind: str, subject: str) -> None:
    def types(owner: Part, indices: list[int]) -> list[str]:
        _check_indices(f"a body of {subject}", "tensor", indices, owner.tensors)
        return [schema.TYPE_NAMES.get(owner.tensors[index].type, "?").lower() for index in indices]

    bodies = [model.subgraphs[index] for index in schema.bodies(operator)]
    if len(bodies) != 2:
        raise InvalidModelError(f"{kind}, {subject}, does not name its two subgraphs")
    taken, given = types(subgraph, listed(operator.inputs)), types(subgraph, listed(operator.outputs))
    expected = (
        [("branch", taken[1:], given)] * 2 if kind == "IF" else [("condition", taken, ["bool"]), ("body", taken, given)]
    )
    for body, (role, inputs, outputs) in zip(bodies, expected, strict=True):
        found = (types(body, body.inputs), types(body, body.outputs))
        if found != (inputs, outputs):
            raise InvalidModelError(
                f"the {role} of {kind}, {subject}, takes {found[0]} and gives {found[1]}; "
                f"expected {inputs} and {outputs}"
            )


def _check_nesting(model: Part, number: int, callers: tuple[int, ...], depths: dict[int, int]) -> int:
    if number in callers:
        raise InvalidModelError(f"subgraph {number} runs itself, in a cycle")
    if number not in depths and len(callers) <= limits.NESTING:
        inner = (index for operator in model.subgraphs[number].operators for index in schema.bodies(operator))
        depths[number] = max((1 + _check_nesting(model, each, (*callers, number), depths) for each in inner), default=0)
    if depths.get(number, math.inf) > limits.NESTING:
        raise limits.too_deep()
    return depths[number]
