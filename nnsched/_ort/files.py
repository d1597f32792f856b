"""The model that a session opened, whatever becomes of its files."""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnsched._ort.errors import UnsupportedError
from nnsched._os.pages import CopyOnWrite


class _Version(NamedTuple):
    """Which file a path leads to, and when that last `changed`. That is its ctime, which no program can set back."""

    device: int
    inode: int
    size: int
    changed: int


_copies: weakref.WeakValueDictionary[_Version | None, memoryview] = weakref.WeakValueDictionary()


class OpenedModel:
    """Make it just before the engine reads the model, so that any later change to the files is noticed."""

    def __init__(self, path: str | bytes | None, content: bytes | None) -> None:
        self._bytes, self._path = content, Path(os.fsdecode(path or ""))
        with contextlib.suppress(OSError):  # the working folder is gone, which is for the engine to say
            self._path = self._path.absolute()  # links stay, since external data is looked for beside the link
        self._opened = time.time_ns()
        self._versions = {self._path.name: _version_of(self._path)}
        self._copies: dict[str, memoryview] = {}

    def keep(self, external: Iterable[str]) -> None:
        """Copy its files, before the engine's own copy is given up. They are the model's only if they are unchanged."""
        if self._bytes is not None or self._copies:
            return
        for name in external:
            version = self._versions[name] = _version_of(self._path.parent / name)
            if version is None or version.changed > self._opened:
                raise UnsupportedError(f"its file {name!r} has changed since it was opened")
        self._check_unchanged()
        copies = {name: _shared_copy(self._path.parent / name, version) for name, version in self._versions.items()}
        self._check_unchanged()
        self._copies = copies

    @contextlib.contextmanager
    def source(self) -> Iterator[str | bytes]:
        """Its bytes or a path, to be read inside. It raises on leaving if what was read may be another model."""
        if self._bytes is not None:
            yield self._bytes
        elif self._is_unchanged() or not self._copies:
            self._check_unchanged()
            yield str(self._path)
            self._check_unchanged()
        else:
            with tempfile.TemporaryDirectory(prefix="nnsched-", dir=_scratch_folder()) as folder:
                for name, content in self._copies.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(content)
                yield os.path.join(folder, self._path.name)

    def _is_unchanged(self) -> bool:
        return all(_version_of(self._path.parent / name) == version for name, version in self._versions.items())

    def _check_unchanged(self) -> None:
        if not self._is_unchanged():
            raise FileChangedError("its file has changed since it was opened")


class FileChangedError(UnsupportedError):
    pass


def _version_of(path: Path) -> _Version | None:
    """None if it cannot be read, as after a change of user."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not os.access(path, os.R_OK, effective_ids=True):
        return None
    return _Version(device=status.st_dev, inode=status.st_ino, size=status.st_size, changed=status.st_ctime_ns)


def _shared_copy(path: Path, version: _Version | None) -> memoryview:
    """A program may make many sessions of one file."""
    copy = _copies.get(version)
    if copy is None:
        copy = _copies[version] = _copy(path)
    return copy


def _copy(path: Path) -> memoryview:
    """In a file with no name, whose pages the kernel can drop. A mapping holds it, as a daemon closes all files."""
    if not path.is_file():
        raise UnsupportedError("it was not read from a regular file")
    with open(path, "rb") as original, tempfile.TemporaryFile(dir=_scratch_folder()) as copy:
        shutil.copyfileobj(original, copy)
        copy.flush()
        return np.asarray(CopyOnWrite(copy.fileno(), 0, copy.tell(), None)).data if copy.tell() else memoryview(b"")


def _scratch_folder() -> str | None:
    """/tmp is often in memory, and /var/tmp on a disk."""
    return "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK, effective_ids=True) else None
