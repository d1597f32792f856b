"""The anonymous file that holds a compiled model: its weights once, then each step's graph."""

import mmap
import os
from collections.abc import Iterable

_ALIGNMENT = 64


class ModelFile:
    """Appends to a descriptor that someone else owns."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # Offset 0 stays unused, so that the file can be mapped even if the model has no weights.
        self._size = _ALIGNMENT
        os.ftruncate(fd, self._size)

    def append(self, chunks: Iterable[bytes | memoryview]) -> tuple[int, int]:
        """Write at the next aligned offset. Returns that offset and the length."""
        start = -(-self._size // _ALIGNMENT) * _ALIGNMENT
        with open(self._fd, "r+b", closefd=False) as file:
            file.seek(start)
            file.writelines(chunks)
            self._size = file.tell()
        return start, self._size - start

    def view(self) -> memoryview:
        """All that has been written so far."""
        return memoryview(mmap.mmap(self._fd, 0, prot=mmap.PROT_READ))
