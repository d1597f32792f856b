"""Open files, and files in memory, which not even SIGKILL can leave behind."""

import _thread
import contextlib
import errno
import fcntl
import os
import stat
import weakref
import zlib
from io import BufferedReader
from typing import Any, Protocol

from nnsched._errors import ResourceExhaustedError
from nnsched._os import libc

_QUICKLY_FREED = 1 << 23  # bytes
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_WRITE, _F_SEAL_FUTURE_WRITE = 0x2, 0x8, 0x10


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def _close(fd: int) -> None:
    """The last close of a file with no name frees its pages, which takes 0.2 s a gigabyte."""
    status = os.fstat(fd)
    if not status.st_nlink and status.st_size > _QUICKLY_FREED:
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(os.close, (fd,))  # `threading` takes locks, which a finaliser must not
            return
    os.close(fd)


class Descriptor:
    """Closed with its last reference, which may be a message that has yet to be sent."""

    def __init__(self, fd: int) -> None:
        self.take(fd)

    def take(self, fd: int) -> None:
        """Own this descriptor: as its first, or after `close`."""
        self._fd = fd
        self._closing = weakref.finalize(self, _close, fd)
        self._closing.atexit = False

    def close(self) -> None:
        self._closing()
        self._fd = -1

    def fileno(self) -> int:
        return self._fd

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def detach(self) -> int:
        """Whoever calls this is to close it."""
        self._closing.detach()
        return self._fd


class Memfd(Descriptor):
    def __init__(self, name: str) -> None:
        try:
            super().__init__(libc.call("memfd_create", f"nnsched-{name}".encode(), _MFD_CLOEXEC))
        except OSError as error:
            raise ResourceExhaustedError(f"cannot create a file in memory: {error}") from None


def pin(path: str | bytes | os.PathLike[str]) -> Descriptor:
    """Keeps hold of a file, even if it is renamed or deleted, without opening it. Opening a pipe could block."""
    return Descriptor(os.open(path, os.O_PATH))


def reopen(fd: int, mode: int) -> int:
    """A descriptor of the same file, with a position and a mode of its own."""
    return os.open(f"/proc/self/fd/{fd}", mode)


def reading(fd: int) -> BufferedReader:
    """From the start. The descriptor need not be open for reading."""
    return open(reopen(fd, os.O_RDONLY), "rb")


def crc32(fd: int) -> int:
    """Three times as fast as SHA-256, and enough to find damage."""
    value = 0
    with reading(fd) as file:
        while chunk := file.read(1 << 20):
            value = zlib.crc32(chunk, value)
    return value


def create_sealable(name: str) -> int:
    return libc.call("memfd_create", name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def forbid_shrinking(fd: int) -> bool:
    """If it is a file in memory that allows it. Gives whether it cannot shrink now."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
    with contextlib.suppress(OSError):
        return bool(fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK)
    return False


def make_times_telling(fd: int) -> bool:
    """Has the next write to this file change its times, and gives whether that could be done. It may block.

    A write through a mapping changes them only if its page is clean, so the pages are written back. A file that is
    only in memory never has clean ones, and is known by its seals.
    """
    with contextlib.suppress(OSError), reading(fd) as file:
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, _F_GET_SEALS)
            return False
        try:
            os.fdatasync(file)
        except OSError as error:
            return error.errno in (errno.EINVAL, errno.EROFS)  # an image that nothing can write, such as squashfs
        return True
    return False


def is_open_for_reading(fd: int) -> bool:
    """Whether it is a regular file, and is open for reading."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    return stat.S_ISREG(os.fstat(fd).st_mode) and not flags & os.O_PATH and flags & os.O_ACCMODE in (0, os.O_RDWR)


def reopenable(file: Descriptor) -> Descriptor:
    """The file, or a copy of one that another user has opened, and that this one may not."""
    if os.access(f"/proc/self/fd/{file.fileno()}", os.R_OK, effective_ids=True):
        return file
    copy, done = Memfd("source"), 0
    while count := os.sendfile(copy.fileno(), file.fileno(), done, 1 << 30):
        done += count
    return copy


def is_writable(fd: int) -> bool:
    writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    with contextlib.suppress(OSError):  # most kinds of file have no seals
        writable &= not fcntl.fcntl(fd, _F_GET_SEALS) & (_F_SEAL_WRITE | _F_SEAL_FUTURE_WRITE)
    return writable


def write_whole(fd: int, data: Any) -> None:
    """From the start. One system call moves at most 2 GiB, and a buffered file makes as many as it takes."""
    with open(fd, "r+b", closefd=False) as file:
        file.seek(0)
        file.write(data)


def read_whole(fd: int, into: Any) -> None:
    """From the start, until `into` is full."""
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        count = file.readinto(into)
        if count != len(into):
            raise OSError(f"a file has {count} bytes; expected {len(into)}")
