"""The pages of shared memory: giving them back to the kernel, and copying them only when they are written."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_mmap, _munmap, _madvise = _libc.mmap, _libc.munmap, _libc.madvise
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_mmap.restype = ctypes.c_long
_munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Each call holds locks that a page fault in the same file would wait for.
_BYTES_A_CALL = 1 << 23
_MADV_POPULATE_WRITE = 23
_PRESENT_OR_SWAPPED, _OF_A_FILE = 3 << 62, 1 << 61  # see proc_pid_pagemap(5)


def release_pages(address: int, size: int) -> None:
    """The whole pages among these bytes, which read as zeros afterwards.

    It takes about 0.1 s a gigabyte. `mmap.madvise` would hold the interpreter's lock, and so every thread, that long.
    """
    start = (address + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    for part in range(start, end, _BYTES_A_CALL):
        _madvise(part, min(_BYTES_A_CALL, end - part), mmap.MADV_REMOVE)


class CopyOnWrite:
    """Bytes of a file, for numpy. What is written to them reaches nobody else. Unlike `mmap`, it takes no descriptor.

    A page that has not been written still shows the file, so `owner` is kept, to keep that from changing.
    """

    def __init__(self, fd: int, offset: int, size: int, owner: object) -> None:
        before = offset % mmap.PAGESIZE
        address = _mmap(None, before + size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, fd, offset - before)
        if address == -1:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
        weakref.finalize(self, _munmap, address, before + size).atexit = False
        self._owner, self._address, self._size = owner, address, before + size
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address + before, False),
        }

    def copy_all(self) -> None:
        """From now on no page shows the file."""
        if _madvise(self._address, self._size, _MADV_POPULATE_WRITE):  # before Linux 5.14
            content = memoryview((ctypes.c_char * self._size).from_address(self._address)).cast("B")
            content[:: mmap.PAGESIZE] = bytes(content[:: mmap.PAGESIZE])

    def may_be_written(self) -> bool:
        """Whether any page may have ceased to show the file. Asking costs far less than mapping them anew."""
        first, count = self._address // mmap.PAGESIZE, -(-self._size // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as file:
                entries = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
        except OSError:
            return True
        is_own = (entries & _PRESENT_OR_SWAPPED).astype(bool) & ~(entries & _OF_A_FILE).astype(bool)
        return len(entries) < count or bool(is_own.any())
