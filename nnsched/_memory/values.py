"""Values in shared memory, and the handles that name them to another process.

Numeric tensors lie there as they are. Strings, sequences, maps and optionals are *packed* into bytes first.

An engine writes an output in place if its shape is fixed, or once the same input shapes have given the same output
shape twice. Otherwise the worker copies it in. ONNX Runtime also has outputs of under 64 kB copied, which is faster,
and OpenVINO all whose shape is not fixed, because it does not check the size of a buffer.
"""

import math
import operator
import os
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from nnsched._graph import Shape
from nnsched._memory.allocator import Allocates, Block
from nnsched._memory.pool import Segment, segment_at
from nnsched._os.pages import CopyOnWrite
from nnsched._wire import dtype_name, dtype_named

PACKED = "packed"
INLINE_BYTES = 4096
QUICKLY_COPIED = 1 << 20  # bytes. Up to here, copying costs less than mapping.


class Handle(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=0):
    """`dtype` is a numpy name, or `PACKED` with the count of bytes as the shape."""

    segment: int
    offset: int
    dtype: str
    shape: Shape
    strides: tuple[int, ...] | None = None

    def read(self, memory: Any) -> Any:
        """The value, given its segment. A tensor is a view."""
        if self.dtype == PACKED:
            return unpack(memory[self.offset : self.offset + self.shape[0]])
        return np.ndarray(self.shape, dtype_named(self.dtype), memory, self.offset, self.strides)


class Lender(Protocol):
    def give_back(self, ticket: int, /) -> None: ...


class Ticket:
    """Another process keeps something under this number, for as long as this lives."""

    def __init__(self, lender: Lender, number: int) -> None:
        self.lender, self.number = lender, number

    def __del__(self) -> None:
        self.lender.give_back(self.number)


class Borrowed(Ticket):
    """Some of another process's memory."""

    def __init__(self, lender: Lender, number: int, segment: Segment) -> None:
        self.lender, self.number, self._segment = lender, number, segment

    @property
    def __array_interface__(self) -> dict[str, Any]:
        segment = self._segment
        return {"version": 3, "shape": (len(segment),), "typestr": "|u1", "data": (segment.address, False)}

    def read(self, handle: Handle) -> Any:
        """An array that keeps this alive. If the lender could cut the file short, and so kill a reader, a copy."""
        segment = self._segment
        if not segment.can_shrink:
            return handle.read(segment if handle.dtype == PACKED else np.asarray(self))
        if handle.dtype == PACKED:
            start, end = handle.offset, handle.offset + handle.shape[0]
        else:
            start, end = (bound - segment.address for bound in byte_bounds(handle.read(segment)))
        copy = os.pread(segment.fileno(), end - start, start)
        return msgspec.structs.replace(handle, offset=handle.offset - start).read(copy)


class Value(msgspec.Struct, frozen=True):
    """A handle in the caller's process. `owner` keeps its memory from being reused."""

    handle: Handle
    segment: Segment
    owner: Block | Borrowed | NDArray[Any]

    shape = property(operator.attrgetter("handle.shape"))

    def read(self) -> Any:
        if isinstance(self.owner, Borrowed):
            return self.owner.read(self.handle)
        if self.handle.dtype == PACKED:
            return self.handle.read(self.segment)
        if isinstance(self.owner, Block):
            return self.owner.array(self.handle.shape, dtype_named(self.handle.dtype))
        if self.handle.strides:  # then it is all of the caller's view
            return self.owner
        return np.ndarray(self.handle.shape, dtype_named(self.handle.dtype), self.owner)

    def read_apart(self) -> Any:
        """An output as a value of its own, which may be written without changing this one."""
        value = self.read()
        if self.handle.dtype == PACKED:  # each reading unpacks it anew
            return value
        if value.nbytes <= QUICKLY_COPIED:
            return value.copy()
        pages = CopyOnWrite(self.segment.fileno(), self.handle.offset, value.nbytes, self)
        return np.ndarray(value.shape, value.dtype, np.asarray(pages))


class Inline(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=1):
    """A small value that travels inside the message, which costs less than a block."""

    data: bytes
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Inline":
        if array.dtype.kind == "O":
            data = pack(array).tobytes()
            return cls(data, PACKED, (len(data),))
        return cls(array.tobytes(), dtype_name(array.dtype), array.shape)

    def read(self) -> Any:
        return unpack(self.data) if self.dtype == PACKED else np.ndarray(self.shape, dtype_named(self.dtype), self.data)

    def read_apart(self) -> Any:
        """As a value of its own, which may be written."""
        if self.dtype == PACKED:
            return unpack(self.data)
        return np.ndarray(self.shape, dtype_named(self.dtype), self.data).copy()


class Held(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=2):
    """A buffer that the worker has in its device's memory."""

    buffer: int


def locate(array: NDArray[Any]) -> Value | None:
    """The array where it lies, if that is in shared memory."""
    if array.base is None:
        return None
    address = array.__array_interface__["data"][0]
    segment = segment_at(address) if array.size else None
    if segment is None:
        return None
    strides = None if array.flags.c_contiguous else array.strides
    handle = Handle(segment.id, address - segment.address, dtype_name(array.dtype), array.shape, strides)
    return Value(handle, segment, array)


def copy_in(array: NDArray[Any], dtype: np.dtype[Any], allocator: Allocates) -> Value | Inline:
    """Copy, reorder and convert in one pass."""
    if array.size * dtype.itemsize <= INLINE_BYTES:
        return Inline(np.asarray(array, dtype).tobytes(), dtype_name(dtype), array.shape)
    block = allocator.allocate(array.size * dtype.itemsize)
    np.copyto(np.ndarray(array.shape, dtype, block.segment, block.offset), array, casting="unsafe")
    return Value(Handle(block.segment.id, block.offset, dtype_name(dtype), array.shape), block.segment, block)


def out_of_line(value: Inline, allocator: Allocates) -> Value | Inline:
    """In shared memory, if it is too large to go with every request."""
    if len(value.data) <= INLINE_BYTES:
        return value
    if value.dtype == PACKED:
        return pack_in(value.read(), allocator)
    return copy_in(value.read(), dtype_named(value.dtype), allocator)


def empty(shape: Shape, dtype: np.dtype[Any], allocator: Allocates) -> Value:
    block = allocator.allocate(math.prod(shape) * dtype.itemsize)
    return Value(Handle(block.segment.id, block.offset, dtype_name(dtype), shape), block.segment, block)


def pack_in(value: object, allocator: Allocates) -> Value:
    data = pack(value)
    block = allocator.allocate(data.size)
    block.array(data.shape, data.dtype)[:] = data
    return Value(Handle(block.segment.id, block.offset, PACKED, data.shape), block.segment, block)


def pack(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(msgspec.msgpack.encode(value, enc_hook=_pack_array), np.uint8)


def _pack_array(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a {type(value).__name__} is not a tensor, a sequence or a map")
    text = value.dtype.kind in "OUT"
    fields = ("object", value.ravel().tolist()) if text else (dtype_name(value.dtype), value.tobytes())
    return msgspec.msgpack.Ext(0, msgspec.msgpack.encode((value.shape, *fields)))


def unpack(data: bytes) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_unpack_array)


def _unpack_array(_: int, data: memoryview) -> NDArray[Any]:
    shape, dtype, content = msgspec.msgpack.decode(data)
    flat = np.array(content, object) if dtype == "object" else np.frombuffer(content, dtype_named(dtype)).copy()
    return flat.reshape(shape)
