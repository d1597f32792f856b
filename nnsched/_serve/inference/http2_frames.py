"""HTTP/2's frames (RFC 9113), to and from bytes."""

import enum
import functools
import struct

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEAD = struct.Struct(">IBI")  # the length with the kind, the flags, the stream
SETTING = struct.Struct(">HI")
DATA, HEADERS, RESET, SETTINGS, PUSH_PROMISE, PING, GO_AWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 5, 6, 7, 8, 9
END_STREAM, ACK, END_HEADERS, _PADDED, _HAS_PRIORITY = 1, 1, 4, 8, 32
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 3, 4, 5, 6
FIRST_WINDOW, WIDEST_WINDOW, FIRST_FRAME_SIZE = (1 << 16) - 1, (1 << 31) - 1, 1 << 14
_LENGTHS = {RESET: 4, PING: 8, WINDOW_UPDATE: 4}
Fields = tuple[tuple[str, str], ...]


class Code(enum.IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    COMPRESSION_ERROR = 9


class ProtocolError(Exception):
    """The client's fault. It ends the connection."""

    def __init__(self, message: str, code: Code = Code.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def head(kind: int, flags: int, stream: int, length: int) -> bytes:
    return HEAD.pack(length << 8 | kind, flags, stream)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return head(kind, flags, stream, len(payload)) + payload


def settings(values: dict[int, int]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join(SETTING.pack(*each) for each in values.items()))


def first_in(data: memoryview) -> tuple[int, int, int, memoryview] | None:
    """Its kind, flags, stream and payload, once all of it has come."""
    if len(data) < HEAD.size:
        return None
    both, flags, stream = HEAD.unpack_from(data)
    length, kind = divmod(both, 256)
    if (
        length > FIRST_FRAME_SIZE
        or length != _LENGTHS.get(kind, length)
        or (kind == SETTINGS and length % SETTING.size)
    ):
        raise ProtocolError(f"a frame of type {kind} has {length} bytes", Code.FRAME_SIZE_ERROR)
    if len(data) < HEAD.size + length:
        return None
    return kind, flags, stream & WIDEST_WINDOW, data[HEAD.size : HEAD.size + length]


def content_of(kind: int, flags: int, payload: memoryview) -> memoryview:
    """Of DATA or HEADERS, without their padding and priority."""
    start, end = 5 if kind == HEADERS and flags & _HAS_PRIORITY else 0, len(payload)
    if flags & _PADDED:
        start, end = start + 1, end - int.from_bytes(payload[:1])
    if start > end:
        raise ProtocolError("a frame is shorter than its padding")
    return payload[start:end]


@functools.lru_cache(16)
def header_block(fields: Fields) -> bytes:
    """It uses no table, so it suits any connection at any time."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*each) for each in fields], huffman=False)
