"""The type and shape of every value, as far as they can be known before a run."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from nnsched._errors import InvalidModelError
from nnsched._graph import Kind, ValueInfo
from nnsched._model.limits import memory_cap
from nnsched._model.onnx.carried import settle_loops
from nnsched._model.onnx.walk import bodies, nested, reads

_KINDS: dict[str, Kind] = {"sequence_type": "sequence", "map_type": "map", "optional_type": "optional"}
# onnx follows shape arithmetic (Shape, Gather, Concat, Reshape) only from this opset on.
_PROPAGATING_OPSET = 14
_ELEMENT_TYPES = frozenset(helper.get_all_tensor_dtypes())
_ROUNDING = {"AveragePool", "LpPool", "MaxPool", "Resize", "Upsample"}


def element_type(value: TypeProto) -> int:
    """The ONNX type of the elements, however deep they lie; 0 if unknown."""
    of_tensor = value.tensor_type.elem_type
    if of_tensor in _ELEMENT_TYPES:
        return of_tensor
    match value.WhichOneof("value"):
        case "map_type":
            return element_type(value.map_type.value_type)
        case "sequence_type" | "optional_type" as field:
            return element_type(getattr(value, field).elem_type)
    return TensorProto.UNDEFINED


def rank(value: TypeProto) -> int | None:
    tensor = value.tensor_type
    return len(tensor.shape.dim) if tensor.HasField("shape") else None


def type_name(value: TypeProto) -> str:
    """The spelling that operator schemas use, such as `seq(tensor(float))`."""
    match value.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(value.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(value.optional_type.elem_type)})"
        case "map_type":
            key = TensorProto.DataType.Name(value.map_type.key_type).lower()
            return f"map({key},{type_name(value.map_type.value_type)})"
    return _tensor_name(element_type(value))


@functools.cache
def _tensor_name(element: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element).lower()})"


def value_info(name: str, value: TypeProto) -> ValueInfo:
    shape = None
    if rank(value) is not None:
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in value.tensor_type.shape.dim
        )
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element_type(value)))
    return ValueInfo(name, dtype, shape, _KINDS.get(value.WhichOneof("value") or "", "tensor"))


def infer(
    nodes: Iterable[NodeProto],
    inputs: Iterable[ValueInfoProto],
    weights: Mapping[str, TensorProto],
    declared: Mapping[str, TypeProto],
    opsets: Mapping[str, int],
) -> dict[str, TypeProto]:
    """Infer from the inputs forward. A value whose element type stays unknown is left out.

    Exporters and editing tools leave stale shapes behind, which an engine shrugs off inside a model but enforces at
    a step's edge. So a `declared` shape counts only where ONNX does not define the operation, and then its sizes count
    only if the inputs' sizes are all fixed.
    """
    model = _assemble(nodes, inputs, weights, opsets)
    graph = model.graph
    fixed = all(value_info(value.name, value.type).fixed_shape is not None for value in graph.input)
    if declared:
        for node in graph.node:
            for name in node.output[:]:
                if name in declared:
                    hint = graph.value_info.add(name=name, type=declared[name])
                    if onnx.defs.has(node.op_type, node.domain) and rank(hint.type) is not None:
                        hint.type.tensor_type.ClearField("shape")
                    elif not fixed:
                        forget_sizes(hint.type)

    types = settle_loops(graph, lambda: _best_inferred(model, opsets[""]))
    # Names of dimensions are only an exporter's opinion, yet ONNX Runtime plans its memory by them.
    for name in types.keys() - {value.name for value in graph.input}:
        for dim in types[name].tensor_type.shape.dim[:]:
            if dim.dim_param or dim.dim_value < 0:
                dim.Clear()
    doubtful: set[str] = set()
    may_round = any(node.op_type in _ROUNDING for node in nested(graph.node))
    if may_round:
        for node in graph.node:
            parts = list(nested([node]))
            rounded = any(_engines_round_otherwise(part, types, weights) for part in parts)
            if rounded or (doubtful and not doubtful.isdisjoint(reads(node))):
                doubtful.update(name for part in parts for name in part.output if name)
                doubtful.update(value.name for part in parts for body in bodies(part) for value in body.input)
    for name in doubtful & types.keys():
        forget_sizes(types[name])
    return types


def _best_inferred(model: ModelProto, opset: int) -> dict[str, TypeProto]:
    types = dict(_inferred(model))
    if opset < _PROPAGATING_OPSET and any(rank(value) is None for value in types.values()):
        with contextlib.suppress(
            RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError, InvalidModelError
        ):
            for name, value in _inferred(onnx.version_converter.convert_version(model, _PROPAGATING_OPSET)):
                if name in types and _precision(value) > _precision(types[name]):
                    types[name] = value
    return types | {value.name: value.type for value in model.graph.input} | _of_weights(model.graph.initializer)


def _of_weights(tensors: Iterable[TensorProto]) -> dict[str, TypeProto]:
    return {tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims[:]) for tensor in tensors}


def _precision(value: TypeProto) -> int:
    return -1 if rank(value) is None else sum(dim.HasField("dim_value") for dim in value.tensor_type.shape.dim[:])


def forget_sizes(value: TypeProto) -> None:
    for dim in value.tensor_type.shape.dim:
        dim.Clear()


def _engines_round_otherwise(
    node: NodeProto, types: Mapping[str, TypeProto], weights: Mapping[str, TensorProto]
) -> bool:
    """Whether an engine may give the result another size than onnx has inferred."""
    if node.op_type not in _ROUNDING or node.input[0] not in types or node.output[0] not in types:
        return False
    before, after = (types[name].tensor_type.shape.dim for name in (node.input[0], node.output[0]))
    sizes = [(one.dim_value, other.dim_value) for one, other in zip(before, after, strict=False)]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if attributes.get("ceil_mode"):  # they drop a last window that starts in the padding
        strides, pads = attributes.get("strides", [1] * len(sizes)), attributes.get("pads", [0] * len(sizes))
        windows = zip(sizes[2:], strides, pads, strict=False)
        return any((count - 1) * stride >= size + pad for (size, count), stride, pad in windows if count)
    scales = weights.get(node.input[min(2, len(node.input) - 1)]) if "Pool" not in node.op_type else None
    if scales is None or scales.data_type != TensorProto.FLOAT or not sizes:
        return False
    # They multiply in float32, and onnx in float64.
    factors = zip(attributes.get("axes", range(len(sizes))), onnx.numpy_helper.to_array(scales), strict=False)
    return any(int(np.float32(sizes[axis][0]) * factor) != sizes[axis][1] for axis, factor in factors)


def named_shapes(
    nodes: Iterable[NodeProto],
    inputs: Iterable[ValueInfoProto],
    weights: Mapping[str, TensorProto],
    opsets: Mapping[str, int],
) -> dict[str, tuple[int | str | None, ...]]:
    """The shapes that can be inferred, with one name for sizes that are known to be equal."""
    model = _assemble(nodes, inputs, weights, opsets)
    if opsets[""] < _PROPAGATING_OPSET:
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            model = onnx.version_converter.convert_version(model, _PROPAGATING_OPSET)
    values = [*_inferred(model), *((value.name, value.type) for value in model.graph.input)]
    return {name: shape for name, value in values if (shape := value_info(name, value).shape) is not None}


def _assemble(
    nodes: Iterable[NodeProto],
    inputs: Iterable[ValueInfoProto],
    weights: Mapping[str, TensorProto],
    opsets: Mapping[str, int],
) -> ModelProto:
    model = ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
    model.graph.node.extend(nodes)
    model.graph.input.extend(inputs)
    model.graph.initializer.extend(weights.values())
    return model


def _inferred(model: ModelProto) -> Iterator[tuple[str, TypeProto]]:
    try:
        # It follows the contents of shapes, with no bound: 40 Concats can ask for terabytes.
        with memory_cap((1 << 30) + 50 * model.ByteSize()):
            graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InvalidModelError(f"its types cannot be inferred: {' '.join(str(error).split())}") from None
    values = list(graph.value_info)
    inner = [body for node in nested(graph.node) for body in bodies(node)]
    values[:0] = [value for body in inner for value in (*body.value_info, *body.output, *body.input)]
    yield from ((value.name, value.type) for value in values if element_type(value.type))
    yield from _of_weights(tensor for body in inner for tensor in body.initializer).items()
