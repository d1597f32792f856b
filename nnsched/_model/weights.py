"""Moves a model's weights into its `ModelFile`, and leaves a graph that is cheap to copy."""

from collections.abc import Iterator

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from nnsched._errors import InvalidModelError
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.walk import bodies, nested
from nnsched.driver import StepModel

# Shape inference and the engines read the values of small tensors: shapes, axes, scales. Those stay in the graph.
_INLINE_BYTES = 1024
_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def is_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and not node.domain


def collect_weights(graph: GraphProto, external: ExternalData, file: ModelFile) -> dict[str, TensorProto]:
    """Initializers and Constant nodes alike, by name."""
    named = [(tensor.name, tensor) for tensor in graph.initializer]
    named += [(sparse.values.name, _dense(sparse)) for sparse in graph.sparse_initializer]
    named += [(node.output[0], _constant_value(node)) for node in graph.node if is_constant(node)]
    return {name: _store(name, tensor, external, file) for name, tensor in named}


def embed_nested_weights(nodes: list[NodeProto], external: ExternalData) -> None:
    """Read external data that attributes and bodies refer to into the nodes themselves."""
    for node in nested(nodes):
        tensors = [attribute.t for attribute in node.attribute if attribute.type == AttributeProto.TENSOR]
        tensors += [tensor for body in bodies(node) for tensor in body.initializer]
        for tensor in tensors:
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = b"".join(_read_external(tensor, external))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")


def _store(name: str, tensor: TensorProto, external: ExternalData, file: ModelFile) -> TensorProto:
    stored = TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims)
    if tensor.data_type == TensorProto.STRING:
        stored.string_data.extend(tensor.string_data)
        return stored
    if tensor.data_location == TensorProto.EXTERNAL:
        chunks = _read_external(tensor, external)
    elif tensor.HasField("raw_data"):
        chunks = iter([tensor.raw_data])
    else:
        chunks = iter([numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data])
    expected = _byte_size(tensor)
    if expected <= _INLINE_BYTES:
        stored.raw_data = b"".join(chunks)
        length = len(stored.raw_data)
    else:
        offset, length = file.append(chunks)
        stored.data_location = TensorProto.EXTERNAL
        for key, value in ("location", StepModel.WEIGHTS), ("offset", offset), ("length", length):
            stored.external_data.add(key=key, value=str(value))
    if length != expected:
        raise InvalidModelError(f"weight {name!r} has {length} bytes; its shape {tuple(tensor.dims)} needs {expected}")
    return stored


def _byte_size(tensor: TensorProto) -> int:
    # Types under a byte wide are packed, so let onnx measure eight elements.
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = len(numpy_helper.from_array(np.zeros(8, dtype)).raw_data) if dtype.itemsize == 1 else 8 * dtype.itemsize
    return -(-int(np.prod(tensor.dims, dtype=object)) * bits // 8)


def _read_external(tensor: TensorProto, external: ExternalData) -> Iterator[bytes]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return external.read(tensor.name, entries.get("location", ""), int(entries.get("offset", 0)), _byte_size(tensor))


def _constant_value(node: NodeProto) -> TensorProto:
    (attribute,) = node.attribute
    if attribute.name == "value":
        tensor: TensorProto = attribute.t
        return tensor
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor)
    dtype = _CONSTANT_TYPES[attribute.name.removesuffix("s")]
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))


def _dense(sparse: SparseTensorProto) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense)
