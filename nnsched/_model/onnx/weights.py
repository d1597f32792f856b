"""Checks a model's weights and moves them into its `ModelFile`, which leaves a graph that is cheap to copy."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from nnsched._errors import InvalidModelError
from nnsched._model import limits
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.onnx.walk import bodies, is_standard, nested
from nnsched.driver import StepModel

# Shape inference and the engines read the values of small tensors: shapes, axes, scales. Those stay in the graph.
_INLINE_BYTES = 1024
_INLINE_BYTES_OF_SIZES = 1 << 20  # for a list of int64, such as the sizes of a Split into many parts
_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def is_constant(node: NodeProto) -> bool:
    return is_standard(node, "Constant")


def constants(initializers: Iterable[TensorProto], nodes: Iterable[NodeProto]) -> dict[str, TensorProto]:
    """Initializers and Constant nodes alike, by name. A tensor's own name may be another."""
    named: dict[str, TensorProto] = {}
    from_nodes = ((next(iter(node.output), ""), _constant_value(node)) for node in filter(is_constant, nodes))
    for name, tensor in *((tensor.name, tensor) for tensor in initializers), *from_nodes:
        # Merging two models repeats the names that they share. Which of the two ONNX Runtime takes hangs on the size.
        if name not in named or _is_replaced(named[name]):
            named[name] = tensor
    return named


def _is_replaced(tensor: TensorProto) -> bool:
    is_known = tensor.data_type in helper.get_all_tensor_dtypes()
    return is_known and math.prod(tensor.dims) * _bits(tensor.data_type) < 128 * 8


def densify(graph: GraphProto) -> None:
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]


def embed_nested_weights(nodes: list[NodeProto], external: ExternalData) -> None:
    """Check the tensors in attributes and bodies, and read their external data into the nodes themselves."""
    for node in nested(nodes):
        if not node.attribute:
            continue
        subject = next(iter(node.output), node.op_type)
        tensors = [(subject, attribute.t) for attribute in node.attribute if attribute.type == AttributeProto.TENSOR]
        tensors += [(tensor.name, tensor) for body in bodies(node) for tensor in body.initializer]
        for name, tensor in tensors:
            embed(name, tensor, external)


def embed(name: str, tensor: TensorProto, external: ExternalData) -> None:
    """Check a tensor, and read any external data into it."""
    chunks = _content(name, tensor, external)[1]
    if tensor.data_location == TensorProto.EXTERNAL:
        tensor.raw_data = b"".join(chunks)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def locations(tensors: Iterable[TensorProto]) -> Iterator[str]:
    """Of the external files that hold them."""
    external = (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)
    return (entry.value for tensor in external for entry in tensor.external_data if entry.key == "location")


def store(name: str, tensor: TensorProto, external: ExternalData, file: ModelFile) -> TensorProto:
    stored = TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims[:])
    size, chunks = _content(name, tensor, external)
    is_list_of_sizes = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1
    if tensor.data_type == TensorProto.STRING:
        stored.string_data.extend(tensor.string_data)
    elif size <= (_INLINE_BYTES_OF_SIZES if is_list_of_sizes else _INLINE_BYTES):
        stored.raw_data = b"".join(chunks)
    else:
        offset, length = file.append(chunks)
        stored.data_location = TensorProto.EXTERNAL
        for key, value in ("location", StepModel.WEIGHTS), ("offset", offset), ("length", length):
            stored.external_data.add(key=key, value=str(value))
    return stored


def as_array(tensor: TensorProto, file: memoryview) -> NDArray[Any]:
    """The values of a weight that was stored in `file`, or left in the graph."""
    if tensor.data_location == TensorProto.EXTERNAL:
        offset, length = (int(entry.value) for entry in tensor.external_data[1:])
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(file[offset:][:length]))
    return numpy_helper.to_array(tensor)


def _content(name: str, tensor: TensorProto, external: ExternalData) -> tuple[int, Iterator[bytes | memoryview]]:
    """How many bytes a weight has, and those bytes."""
    subject, shape = f"weight {name!r}", tuple(tensor.dims[:])
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise InvalidModelError(f"{subject} has the unknown element type {tensor.data_type}")
    bits = _bits(tensor.data_type)
    limits.check_tensor(subject, shape, -(-bits // 8))
    count = math.prod(shape)
    size = -(-count * bits // 8)
    if tensor.data_type == TensorProto.STRING:
        if len(tensor.string_data) != count:
            raise InvalidModelError(f"{subject} has {len(tensor.string_data)} values; its shape {shape} needs {count}")
        return 0, iter(())
    if tensor.data_location == TensorProto.EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = entries.get("offset") or "0", entries.get("length") or str(size)
        if not offset.isdecimal() or not length.isdecimal() or int(length) not in (0, size):
            where = f"offset {offset!r} and length {length!r}"
            raise InvalidModelError(f"{subject} has external data with {where}; its shape {shape} needs {size} bytes")
        return size, external.read(name, entries.get("location", ""), int(offset), size)
    data: bytes | memoryview
    span = (tensor.segment.begin, tensor.segment.end) if tensor.HasField("segment") else None
    if span is not None and span in external.lifted:
        data = external.lifted[span]
    else:
        data = tensor.raw_data if tensor.HasField("raw_data") else _from_numbers(subject, tensor, count)
    if len(data) != size:
        raise InvalidModelError(f"{subject} has {len(data)} bytes; its shape {shape} needs {size}")
    return size, iter([data])


def _from_numbers(subject: str, tensor: TensorProto, count: int) -> bytes:
    numbers = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    try:
        if len(numbers) * 8 >= count:  # several narrow values may share a number
            return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except ValueError:
        pass
    raise InvalidModelError(f"{subject} has {len(numbers)} values; its shape {tuple(tensor.dims)} needs {count}")


@functools.cache
def _bits(data_type: int) -> int:
    # Types under a byte wide are packed, so let onnx measure eight elements.
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    return len(numpy_helper.from_array(np.zeros(8, dtype)).raw_data) if dtype.itemsize == 1 else 8 * dtype.itemsize


def _constant_value(node: NodeProto) -> TensorProto:
    kind = node.attribute[0].name.removesuffix("s") if node.attribute and len(node.output) == 1 else None
    if kind == "value":
        tensor: TensorProto = node.attribute[0].t
        return tensor
    if kind == "sparse_value":
        return _dense(node.attribute[0].sparse_tensor)
    if kind not in _CONSTANT_TYPES:
        raise InvalidModelError(f"the Constant for {list(node.output)} needs a value and one output")
    return numpy_helper.from_array(np.array(helper.get_attribute_value(node.attribute[0]), _CONSTANT_TYPES[kind]))


def _dense(sparse: SparseTensorProto) -> TensorProto:
    subject = f"sparse weight {sparse.values.name!r}"
    for part in sparse.values, sparse.indices:
        if part.data_location == TensorProto.EXTERNAL:
            raise InvalidModelError(f"{subject} is external data, which only a dense weight may be")
        _content(sparse.values.name, part, ExternalData(None))
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    limits.check_tensor(subject, sparse.dims, values.itemsize, limits.SPARSE_BYTES)
    dense = np.zeros(sparse.dims, values.dtype)
    try:
        dense.reshape(-1)[np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim > 1 else indices] = values
    except (IndexError, TypeError, ValueError):
        raise InvalidModelError(f"{subject} has indices that do not fit its values or its shape") from None
    return numpy_helper.from_array(dense, sparse.values.name)
