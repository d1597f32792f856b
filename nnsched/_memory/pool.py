"""Memory that other processes can map."""

import bisect
import itertools
import math
import mmap
import operator
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnsched._errors import InvalidRequestError, ResourceExhaustedError, refusal
from nnsched._os.descriptors import create_sealable, forbid_shrinking, is_writable

ShapeLike = SupportsIndex | Iterable[SupportsIndex]


class Segment(mmap.mmap):
    """A mapped file that keeps its descriptor, so that it can be sent on. It lives as long as any array in it."""

    id: int
    address: int
    writable: bool
    can_shrink: bool
    identity: tuple[int, int]  # equal for two mappings of one file
    _fd: int

    @classmethod
    def adopt(cls, fd: int) -> Self:
        """Map all of `fd`, and take over closing it."""
        try:
            # Touching a page that someone has cut off kills the process with SIGBUS.
            can_shrink = not forbid_shrinking(fd)
            status, writable = os.fstat(fd), is_writable(fd)
            self = cls(fd, status.st_size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        except BaseException:
            os.close(fd)
            raise
        weakref.finalize(self, os.close, fd).atexit = False
        self.id, self._fd, self.writable, self.can_shrink = next(_ids), fd, writable, can_shrink
        self.identity = status.st_dev, status.st_ino
        self.address = np.frombuffer(self, np.uint8).ctypes.data
        _register(self)
        return self

    @classmethod
    def create(cls, size: int) -> Self:
        """New zeroed memory, which costs nothing until it is touched."""
        try:
            with open(create_sealable("nnsched"), "r+b") as file:
                file.truncate(size)
                return cls.adopt(os.dup(file.fileno()))
        except (OSError, OverflowError) as error:
            raise ResourceExhaustedError(f"cannot create {size} bytes of shared memory: {error}") from None

    def fileno(self) -> int:
        return self._fd


_ids = itertools.count()
_registering = threading.RLock()
# Sorted by address, and replaced whole, so that reading needs no lock.
_segments: list[tuple[int, weakref.ref[Segment]]] = []
_address = operator.itemgetter(0)


def _register(segment: Segment) -> None:
    global _segments
    with _registering:
        alive = [entry for entry in _segments if entry[1]() is not None]
        _segments = sorted([*alive, (segment.address, weakref.ref(segment))], key=_address)


def segment_at(address: int) -> Segment | None:
    """The segment that holds this address. Going by address also finds arrays that passed through other libraries."""
    segments = _segments
    index = bisect.bisect_right(segments, address, key=_address)
    segment = segments[index - 1][1]() if index else None
    return segment if segment is not None and address < segment.address + len(segment) else None


def checked_layout(shape: ShapeLike, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """A caller's shape and dtype for an array in shared memory."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        element = np.dtype(dtype)
    except TypeError as error:
        raise InvalidRequestError(f"cannot make an array of shape {shape!r} and dtype {dtype!r}: {error}") from None
    if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) * element.itemsize > sys.maxsize:
        raise InvalidRequestError(f"shape {sizes} has a negative size, or is too large to address")
    if element.hasobject:
        raise InvalidRequestError(f"dtype {element} points into one process, so it cannot live in shared memory")
    return sizes, element


class MemoryPool:
    """Shared memory that you lay out yourself, or share with another process.

    Workers read its arrays in place, and each maps the pool once. It does not count towards `memory_limit`. It is
    released with the last reference to it, or to an array in it.

    Args:
        size: Its bytes. They are zero at first, and take no memory until they are touched. It cannot be shrunk.
    """

    def __init__(self, size: int) -> None:
        if not isinstance(size, SupportsIndex) or size <= 0:
            raise InvalidRequestError(f"a pool's size must be a positive number of bytes, not {size!r}")
        self._segment = Segment.create(operator.index(size))

    @classmethod
    def from_fd(cls, fd: int) -> Self:
        """Map the whole of an open file, writable if the descriptor is. The caller keeps `fd`, and may close it.

        A memfd that allows it is sealed against shrinking. Any other file must not be truncated while it is mapped:
        touching the lost pages kills the process with SIGBUS.
        """
        pool = cls.__new__(cls)
        try:
            pool._segment = Segment.adopt(os.dup(fd))
        except (OSError, ValueError, TypeError) as error:
            raise refusal(f"cannot map descriptor {fd!r} as a pool", error, InvalidRequestError) from None
        return pool

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, writable: bool = False) -> Self:
        """Map the whole of a file, read-only unless it is to be `writable`. As for `from_fd`, do not truncate it."""
        pool = cls.__new__(cls)
        try:
            pool._segment = Segment.adopt(os.open(path, os.O_RDWR if writable else os.O_RDONLY))
        except (OSError, ValueError) as error:
            raise refusal(f"cannot map {os.fspath(path)!r} as a pool", error, InvalidRequestError) from None
        return pool

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self._segment)

    def array(self, shape: ShapeLike, dtype: DTypeLike, offset: int = 0) -> NDArray[Any]:
        """A view of the pool, starting `offset` bytes in. Engines do best with a multiple of 64."""
        sizes, element = checked_layout(shape, dtype)
        needed = math.prod(sizes) * element.itemsize
        if not isinstance(offset, SupportsIndex) or offset < 0 or offset + needed > self.size:
            raise InvalidRequestError(f"{needed} bytes at offset {offset} do not fit a pool of {self.size} bytes")
        return np.ndarray(sizes, element, self._segment, offset)

    def fileno(self) -> int:
        """Return the descriptor, to send to another process for `from_fd`. Do not close it."""
        return self._segment.fileno()
