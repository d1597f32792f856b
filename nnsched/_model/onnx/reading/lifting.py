"""Takes the large weights out of a model's bytes before they are parsed.

The parser would copy each, and copy it again to hand it out. That is most of the time that reading a large model takes.
"""

from collections.abc import Iterator
from typing import NamedTuple

# Field numbers, in ModelProto, GraphProto and TensorProto.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LARGE = 1 << 14


class _Field(NamedTuple):
    start: int  # of its tag
    content: int
    end: int


def lift_weights(source: bytes | memoryview) -> tuple[bytes | memoryview, dict[int, tuple[int, int]]]:
    """The model with those initializers' raw data empty, and where it lay in `source`, by their positions.

    Anything unusual is left as it is, for the parser to judge.
    """
    try:
        (graph,) = _fields(source, 0, len(source), _GRAPH)
        spans, emptied = {}, []
        for position, tensor in enumerate(_fields(source, graph.content, graph.end, _INITIALIZER)):
            is_large = tensor.end - tensor.content > _LARGE
            data = list(_fields(source, tensor.content, tensor.end, _RAW_DATA)) if is_large else []
            if len(data) == 1:
                spans[position] = data[0].content, data[0].end
                emptied.append((tensor, _spliced(source, tensor, _RAW_DATA, [(data[0], b"")])))
    except (IndexError, KeyError, ValueError):
        return source, {}
    if not spans:
        return source, {}
    slim = _spliced(source, graph, _INITIALIZER, emptied)
    return _spliced(source, _Field(0, 0, len(source)), _GRAPH, [(graph, slim)]), spans


def _fields(source: bytes | memoryview, at: int, end: int, number: int) -> Iterator[_Field]:
    """Those of a message that have this number, and a length."""
    while at < end:
        start, (tag, at) = at, _varint(source, at)
        if tag & 7 == _DELIMITED:
            length, content = _varint(source, at)
            at = content + length
            if tag >> 3 == number and at <= end:
                yield _Field(start, content, at)
        else:
            at = _varint(source, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES[tag & 7]
    if at != end:
        raise ValueError("a field runs past the end of its message")


def _varint(source: bytes | memoryview, at: int) -> tuple[int, int]:
    """Also gives where it ends."""
    first = source[at]
    if first < 0x80:
        return first, at + 1
    value = 0
    for count, byte in enumerate(source[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number does not end")


def _spliced(source: bytes | memoryview, message: _Field, number: int, changes: list[tuple[_Field, bytes]]) -> bytes:
    """The content of a message, with other contents in some of its fields of this number."""
    parts: list[bytes | bytearray | memoryview] = []
    at = message.content
    for field, content in changes:
        head, length = bytearray([number << 3 | _DELIMITED]), len(content)
        while length >= 0x80:
            head.append(length & 0x7F | 0x80)
            length >>= 7
        head.append(length)
        parts += source[at : field.start], head, content
        at = field.end
    return b"".join([*parts, source[at : message.end]])
