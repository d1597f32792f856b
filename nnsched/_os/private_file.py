"""A file of this user's alone, in a folder where others may be able to make files and links."""

import errno
import os
import stat
from pathlib import Path


def read(path: Path) -> bytes:
    with open(path, "rb", opener=_open_own) as file:
        return file.read()


def write(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=_open_own) as file:  # "wb" would empty it before it has been checked
        file.truncate(0)
        file.write(data)


def _open_own(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    found = os.fstat(descriptor)
    if found.st_uid != os.geteuid() or not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
        os.close(descriptor)
        raise OSError(errno.EPERM, "it is not a plain file of this user's", path)
    return descriptor
