"""Files that an open model needs for as long as a worker may have to be replaced."""

import os
from collections.abc import Iterable

from nnsched._os.descriptors import Descriptor

# Up to so many bytes are held as such. Descriptors are scarcer than memory, with hundreds of models open.
SMALL = 1 << 18

Stamp = tuple[int, int]  # a file's size, and when it was last written


def stamp(fd: int) -> Stamp:
    """The kernel changes it before it changes the content, so a look afterwards tells of any write until then."""
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns


class HeldFile:
    """One that `is_exposed` has a name, so that other programs could write to it."""

    def __init__(self, content: Descriptor | bytes, *, is_exposed: bool = False) -> None:
        if isinstance(content, Descriptor):
            size = content.size
            if size <= SMALL:
                content = os.pread(content.fileno(), size, 0)
        self.content = content
        self.stamp = stamp(content.fileno()) if is_exposed and isinstance(content, Descriptor) else None

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    @property
    def is_damaged(self) -> bool:
        """Whether another program has written to it."""
        if not isinstance(self.content, Descriptor):
            return False
        fd = self.content.fileno()
        is_open = fd >= 0  # or else it is on its shelf
        return is_open and self.stamp not in (None, stamp(fd))


def descriptors(held: Iterable[HeldFile]) -> list[Descriptor]:
    return [file.content for file in held if isinstance(file.content, Descriptor)]
