"""Sessions of ONNX Runtime's own that have a model's inputs or outputs, but no weights and no work.

With them it is the engine that converts a program's arguments, fills its bound memory and describes the model, so none
of that is imitated. Their graphs are written here field by field, by the numbers in onnx.proto, since importing onnx
would slow the program's start, and could clash with its own protobuf.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from nnsched._ort.errors import UnsupportedError

# By ONNX's numbers, from 1.
_ELEMENTS = (
    *("float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "double"),
    *("uint32", "uint64"),
)
_CONTAINERS = {"seq": 4, "optional": 9}


class Edge(NamedTuple):
    """An input or an output, with the fields of a `NodeArg`."""

    name: str
    type: str
    shape: Sequence[int | str | None] = ()

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """If it is a tensor of numbers."""
        element = self.type.removeprefix("tensor(").removesuffix(")")
        is_numeric = element in _ELEMENTS and element != "string"
        return np.dtype("float32" if element == "float" else element) if is_numeric else None


def echo(edges: Iterable[Edge]) -> Any:
    """Each of its inputs is also an output."""
    values = list(map(_value, edges)) or [_value(Edge("unused", "tensor(float)"))]  # it must have an output
    return _session(b"".join(_field(11, value) + _field(12, value) for value in values))


def relay(edges: Iterable[Edge]) -> Any:
    """It copies each input `source_of(name)` to the output `name`, whatever its shape."""
    graph = b""
    for name, kind, _ in edges:
        node = _field(1, source_of(name)) + _field(2, name) + _field(4, "Identity")
        graph += (
            _field(1, node) + _field(11, _value(Edge(source_of(name), kind))) + _field(12, _value(Edge(name, kind)))
        )
    return _session(graph)


def source_of(name: str) -> str:
    return f"nnsched's result for {name}"


def _session(graph: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = _field(1, 8) + _field(7, graph + _field(2, "mirror")) + _field(8, _field(2, 17))
    session = onnxruntime.capi._pybind_state.InferenceSession(options, model, False, False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session


def _value(edge: Edge) -> bytes:
    return _field(1, edge.name) + _field(2, _type(edge.type, edge.shape))


def _type(spelling: str, shape: Sequence[int | str | None] = ()) -> bytes:
    kind, inner = re.fullmatch(r"(\w*)\(?(.*?)\)?", spelling).groups()  # type: ignore[union-attr]
    if kind in _CONTAINERS:
        return _field(_CONTAINERS[kind], _field(1, _type(inner, shape if kind == "optional" else ())))
    if kind == "map":
        key, _, value = inner.partition(",")
        return _field(5, _field(1, _ELEMENTS.index(key) + 1) + _field(2, _type(value)))
    if kind != "tensor" or inner not in _ELEMENTS:
        raise UnsupportedError(f"a worker cannot take or give a {spelling}")
    axes = (b"" if size is None else _field(1 if isinstance(size, int) else 2, size) for size in shape)
    # No axes may mean a scalar, or any shape. The model itself knows which.
    sizes = _field(2, b"".join(_field(1, axis) for axis in axes)) if shape else b""
    return _field(1, _field(1, _ELEMENTS.index(inner) + 1) + sizes)


def _field(number: int, content: int | str | bytes) -> bytes:
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content % (1 << 64))
    data = content.encode() if isinstance(content, str) else content
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
