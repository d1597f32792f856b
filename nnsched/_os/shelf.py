"""Keeps the content of many files with one descriptor, for a model that is not loaded.

Their names will not do, as the files may be deleted or replaced meanwhile. And a server may have hundreds of models,
so each keeps at most two descriptors. The shelf is a file with no name, which takes its disk until the model closes.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from nnsched._errors import ResourceExhaustedError
from nnsched._os.descriptors import Descriptor, Memfd, reading

MOST_DESCRIPTORS = 2


class _Copy(NamedTuple):
    offset: int
    size: int
    written_ns: int


class Shelf:
    """A `Descriptor` is closed in place, and later stands for a copy in memory. So its holders need not know.

    Nothing may be put away while there are `users`.
    """

    def __init__(self, new_file: Callable[[], Descriptor]) -> None:
        self.users = 0
        self._new_file, self._lock = new_file, threading.Lock()
        self._file: Descriptor | None = None
        self._copies: weakref.WeakKeyDictionary[Descriptor, _Copy] = weakref.WeakKeyDictionary()

    def surplus(self, wanted_soon: Collection[Descriptor], others: Collection[Descriptor]) -> list[Descriptor]:
        """Those to put away. The largest of those that a load needs stays, since that is the dearest to take out."""
        held = [file for file in dict.fromkeys((*wanted_soon, *others)) if file.fileno() >= 0]
        if len(held) + (self._file is not None) <= MOST_DESCRIPTORS:
            return []
        staying = max((file for file in held if file in wanted_soon), key=lambda file: file.size, default=None)
        return [file for file in held if file is not staying]

    def copy(self, files: Iterable[Descriptor]) -> None:
        """After this, they may be closed. It blocks, and raises `OSError`."""
        with self._lock:
            self._file = shelf = self._file or self._new_file()
            same: dict[tuple[int, int], _Copy] = {}
            for file in files:
                status = os.fstat(file.fileno())
                if file not in self._copies and (status.st_dev, status.st_ino) not in same:
                    offset = os.lseek(shelf.fileno(), self._first_gap(status.st_size), os.SEEK_SET)
                    size = _append(shelf, file, offset=0, size=status.st_size)
                    # Its time is taken last, so that a write until then makes the copy count as damaged.
                    same[status.st_dev, status.st_ino] = _Copy(offset, size, os.fstat(file.fileno()).st_mtime_ns)
                if file not in self._copies:
                    self._copies[file] = same[status.st_dev, status.st_ino]

    def _first_gap(self, size: int) -> int:
        """Each program that shares a model brings its own files, whose place is free again once it has left."""
        offset = 0
        for copy in sorted(self._copies.values()):
            if copy.offset - offset >= size:
                break
            offset = max(offset, copy.offset + copy.size)
        return offset

    def take_out(self, files: Iterable[Descriptor]) -> None:
        """Those of them that are closed. It blocks."""
        with self._lock:
            for file in files:
                if file.fileno() < 0 and self._file:
                    copy, restored = self._copies[file], Memfd("step")
                    try:
                        _append(restored, self._file, offset=copy.offset, size=copy.size)
                    except OSError as error:
                        raise ResourceExhaustedError(f"cannot copy a model's file into memory: {error}") from None
                    os.utime(restored.fileno(), ns=(copy.written_ns, copy.written_ns))
                    file.take(restored.detach())


def are_put_away(files: Iterable[Descriptor]) -> bool:
    return any(file.fileno() < 0 for file in files)


def _append(target: Descriptor, source: Descriptor, *, offset: int, size: int) -> int:
    """Gives how many bytes there were."""
    done = 0
    with reading(source.fileno()) as opened:
        while done < size and (count := os.sendfile(target.fileno(), opened.fileno(), offset + done, size - done)):
            done += count
    return done
