"""Reads the inputs and the outputs of an .ort file. The numbers of the fields are those of ONNX Runtime's ort.fbs."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import flatbuffers
from flatbuffers import number_types
from onnx import TensorProto, TypeProto, helper

from nnsched._errors import InvalidModelError

_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_SIZE, _NAME = 1, 2  # the kinds of dimension


class Interface(NamedTuple):
    """`defaults` has a tensor for some of the inputs."""

    inputs: dict[str, TypeProto]
    outputs: dict[str, TypeProto]
    defaults: dict[str, TensorProto]
    metadata: dict[str, str]


class _Table:
    """A field that is absent reads as zero, or as empty."""

    def __init__(self, source: bytes | memoryview, place: int) -> None:
        """At `place` is the offset to it."""
        self._source, self._table = source, flatbuffers.Table(source, place + _word(source, place))

    def has(self, field: int) -> bool:
        return bool(self._table.Offset(4 + 2 * field))

    def number(self, field: int, kind: Any) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, kind))

    def table(self, field: int) -> "_Table":
        if not self.has(field):
            raise ValueError(field)
        return _Table(self._source, self._table.Pos + self._table.Offset(4 + 2 * field))

    def array(self, field: int, kind: Any = number_types.Uint8Flags) -> Any:
        return self._table.GetVectorAsNumpy(kind, self._table.Offset(4 + 2 * field)) if self.has(field) else b""

    def text(self, field: int) -> str:
        return bytes(self.array(field)).decode()

    def tables(self, field: int) -> Iterator["_Table"]:
        return (_Table(self._source, place) for place in self._places(field))

    def texts(self, field: int) -> list[str]:
        return [self._table.String(place).decode() for place in self._places(field)]

    def _places(self, field: int) -> range:
        offset = self._table.Offset(4 + 2 * field)
        if not offset:
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)


def _word(source: bytes | memoryview, place: int) -> int:
    word: int = struct.unpack_from("<I", source, place)[0]
    return word


def read(source: bytes | memoryview) -> Interface:
    try:
        model = _Table(source, 0).table(1)
        graph = model.table(7)
        values = {each.text(0): each for each in graph.tables(1)}
        inputs, outputs = ({name: _type(values[name].table(2)) for name in graph.texts(field)} for field in (5, 6))
        defaults = {name: _tensor(each) for each in graph.tables(0) if (name := each.text(0)) in inputs}
        return Interface(inputs, outputs, defaults, {each.text(0): each.text(1) for each in model.tables(9)})
    except (struct.error, IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise InvalidModelError("it is in ONNX Runtime's own format, but truncated or damaged") from None


def _type(info: _Table) -> TypeProto:
    kind, inner = info.number(1, number_types.Uint8Flags), info.table(2)
    if kind == _SEQUENCE:
        return helper.make_sequence_type_proto(_type(inner.table(0)))
    element = inner.number(0, number_types.Int32Flags)
    if kind == _MAP:
        return helper.make_map_type_proto(element, _type(inner.table(1)))
    if kind != _TENSOR or element not in helper.get_all_tensor_dtypes():
        raise ValueError(kind)
    shape = [_dimension(each.table(0)) for each in inner.table(1).tables(0)] if inner.has(1) else None
    return helper.make_tensor_type_proto(element, shape)


def _dimension(value: _Table) -> int | str | None:
    kind = value.number(0, number_types.Int8Flags)
    return value.number(1, number_types.Int64Flags) if kind == _SIZE else value.text(2) if kind == _NAME else None


def _tensor(saved: _Table) -> TensorProto:
    return TensorProto(
        dims=list(map(int, saved.array(2, number_types.Int64Flags))),
        data_type=saved.number(3, number_types.Int32Flags),
        raw_data=bytes(saved.array(4)) or None,
        string_data=[text.encode() for text in saved.texts(5)],
    )
