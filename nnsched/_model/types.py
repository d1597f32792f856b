"""The type and shape of every value, as far as they can be known before a run."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from nnsched._graph import Kind, ValueInfo
from nnsched._model.walk import bodies, nested

_KINDS: dict[str, Kind] = {"sequence_type": "sequence", "map_type": "map", "optional_type": "optional"}
# onnx follows shape arithmetic (Shape, Gather, Concat, Reshape) only from this opset on.
_PROPAGATING_OPSET = 14


def element_type(value: TypeProto) -> int:
    """The ONNX type of the elements, however deep they lie; 0 if unknown."""
    match value.WhichOneof("value"):
        case "tensor_type":
            return value.tensor_type.elem_type
        case "map_type":
            return element_type(value.map_type.value_type)
        case "sequence_type" | "optional_type" as field:
            return element_type(getattr(value, field).elem_type)
    return TensorProto.UNDEFINED


def rank(value: TypeProto) -> int | None:
    return len(value.tensor_type.shape.dim) if value.tensor_type.HasField("shape") else None


def type_name(value: TypeProto) -> str:
    """The spelling that operator schemas use, such as `seq(tensor(float))`."""
    match value.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(value.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(value.optional_type.elem_type)})"
    return f"tensor({TensorProto.DataType.Name(element_type(value)).lower()})"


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
    a step's edge. So a `declared` shape counts only where ONNX does not define the operation.
    """
    model = _assemble(nodes, inputs, weights, opsets)
    graph = model.graph
    for node in graph.node:
        for name in node.output:
            if name in declared:
                hint = graph.value_info.add(name=name, type=declared[name])
                if onnx.defs.has(node.op_type, node.domain) and rank(hint.type) is not None:
                    hint.type.tensor_type.ClearField("shape")

    types = dict(_inferred(model))
    if opsets.get("", _PROPAGATING_OPSET) < _PROPAGATING_OPSET and any(rank(value) is None for value in types.values()):
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            converted = onnx.version_converter.convert_version(model, _PROPAGATING_OPSET)
            for name, value in _inferred(converted):
                if name in types and rank(types[name]) is None:
                    types[name] = value
    # Names of dimensions are only an exporter's opinion, yet ONNX Runtime plans its memory by them.
    for value in types.values():
        for dim in value.tensor_type.shape.dim:
            if dim.dim_param or dim.dim_value < 0:
                dim.Clear()
    types.update({name: helper.make_tensor_type_proto(t.data_type, t.dims) for name, t in weights.items()})
    types.update({value.name: value.type for value in graph.input})
    return types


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
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = list(graph.value_info)
    # Inner values tell the stamper which types the operations in a body use. Outer names win a clash.
    inner = [body for node in nested(graph.node) for body in bodies(node)]
    values[:0] = [value for body in inner for value in (*body.input, *body.value_info, *body.output)]
    yield from (
        (tensor.name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        for body in inner
        for tensor in body.initializer
    )
    yield from ((value.name, value.type) for value in values if element_type(value.type))
