"""The cache folder: entries by key, each checked before use. Whatever goes wrong here is only a miss.

An entry holds some bytes and some files. A large file is a *part*, which lies beside the entries so that workers can
map it. All workers, in all programs, then share one copy, and only the pages that they use take memory.

Nothing is pickled. Entries can be read only by their user, and a folder that others can write to is not used. A part's
checksum takes long, so it is checked again only if the file was touched or the machine has restarted. If another
program writes to a part that is mapped, the worker notices before it answers, and the model is compiled again.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs

from nnsched._os import machine
from nnsched._os.descriptors import Descriptor, Memfd, crc32, reading
from nnsched._os.held import HeldFile

DEFAULT_LIMIT = 4 << 30
_MAGIC = b"nnsched\2"  # ends in the version of the layout
_DIGEST_BYTES = 32
_CHECKS_TO_FILL = 1024  # how often the folder is checked against its limit, while that many bytes are written
_BYTES_OF_A_FILE = 4096  # what even the smallest takes on a disk
_SECONDS_UNTIL_ABANDONED = 3600  # for a part with no entry


def default_folder() -> Path:
    return platformdirs.user_cache_path("nnsched")


class Entry(NamedTuple):
    data: bytes
    files: list[HeldFile]


class _Part(msgspec.Struct, array_like=True):
    """`stamp` is what `_stamp` gave for the file when its `checksum` was last found right."""

    name: str
    checksum: int
    stamp: str


class _Draft(Descriptor):
    """A part that no entry names yet. It is deleted with its last reference, unless it is kept."""

    def __init__(self, folder: Path, key: bytes) -> None:
        fd, path = tempfile.mkstemp(".part", f"{key.hex()}.", folder)
        super().__init__(fd)
        self.path = Path(path)
        self.deletion = weakref.finalize(self, _delete, self.path)


class Cache:
    """Any thread may use it, and every call may block."""

    def __init__(self, folder: Path, limit: int = DEFAULT_LIMIT) -> None:
        # Folders of its own, because the one that the user names may hold other things, or be open to others.
        self._entries, self._parts, self._limit = folder / "entries", folder / "parts", limit
        self._unchecked_bytes = limit

    def get(self, key: bytes) -> Entry | None:
        with contextlib.suppress(OSError, ValueError):
            data, listed = self._read(key)
            before = [each.stamp for each in listed if isinstance(each, _Part)]
            files = [self._open(each) if isinstance(each, _Part) else HeldFile(each) for each in listed]
            with contextlib.suppress(OSError):
                if before != [each.stamp for each in listed if isinstance(each, _Part)]:
                    self._write(key, data, listed)
                os.utime(self._path(key))
            return Entry(data, files)
        return None

    def draft(self, key: bytes) -> Descriptor:
        """An empty file to be filled, and then passed to `finish`. It is in memory if the folder cannot be used."""
        with contextlib.suppress(OSError):
            self._make_folders()
            return _Draft(self._parts, key)
        return Memfd("step")

    def scratch(self) -> Descriptor:
        """As `draft`, but with no name."""
        file = self.draft(b"")
        if isinstance(file, _Draft):
            file.deletion()
        return file

    def finish(self, draft: Descriptor) -> HeldFile:
        if not isinstance(draft, _Draft):
            return HeldFile(draft)
        # The clock of files is coarse, so a write in the same moment might otherwise go unnoticed.
        with contextlib.suppress(OSError):
            os.utime(draft.fileno(), (0, 0))
        held = HeldFile(draft, is_exposed=True)
        if isinstance(held.content, bytes):  # so it goes in the entry itself
            draft.deletion()
        return held

    def put(self, key: bytes, data: bytes, files: Sequence[HeldFile] = ()) -> None:
        # One entry may not push out all the others.
        size = len(data) + sum(file.size for file in files)
        if size > self._limit // 2:
            return
        with contextlib.suppress(OSError):
            self._make_folders()
            contents = [self._on_disk(key, file.content) for file in files]
            listed = [each if isinstance(each, bytes) else _listed(each) for each in contents]
            if any(file.is_damaged for file in files):
                return
            drafts = [each for each in contents if isinstance(each, _Draft)]
            # Only these: any other parts with this key belong to a compile that is under way.
            replaced = self._parts_of(key)
            self._write(key, data, listed)
            for draft in drafts:
                draft.deletion.detach()
            for old in replaced.difference(draft.path for draft in drafts):
                _delete(old)
            # It looks at every entry, which is too slow to do for each of many small ones.
            self._unchecked_bytes += size + _BYTES_OF_A_FILE
            if self._unchecked_bytes > self._limit // _CHECKS_TO_FILL:
                self._unchecked_bytes = 0
                self._evict()

    def sizes(self) -> dict[Path, int]:
        """Of each entry with its parts, least recently used first. What a killed writer left counts as one."""
        found = dict(sorted(_listing(self._entries), key=lambda each: each[1].st_mtime_ns))
        sizes = {path: status.st_size for path, status in found.items()}
        for path, status in _listing(self._parts):
            owner = self._owner(path)
            if owner in sizes:
                sizes[owner] += status.st_size
        return sizes

    def clear(self) -> None:
        """Models that are open keep their files."""
        for path, _ in (*_listing(self._entries), *_listing(self._parts)):
            path.unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._entries / f"{key.hex()}.entry"

    def _owner(self, part: Path) -> Path:
        return self._entries / f"{part.name.partition('.')[0]}.entry"

    def _make_folders(self) -> None:
        self._entries.parent.mkdir(0o700, parents=True, exist_ok=True)
        for folder in self._entries, self._parts:
            folder.mkdir(0o700, exist_ok=True)
            _check_private(folder)

    def _read(self, key: bytes) -> tuple[bytes, list[bytes | _Part]]:
        _check_private(self._entries)
        whole = self._path(key).read_bytes()
        body, digest = whole[:-_DIGEST_BYTES], whole[-_DIGEST_BYTES:]
        if not body.startswith(_MAGIC) or hashlib.sha256(key + body).digest() != digest:
            raise ValueError("altered, or of another version")
        return msgspec.msgpack.decode(body[len(_MAGIC) :], type=tuple[bytes, list[bytes | _Part]])

    def _parts_of(self, key: bytes) -> set[Path]:
        with contextlib.suppress(OSError, ValueError):
            return {self._parts / each.name for each in self._read(key)[1] if isinstance(each, _Part)}
        return set()

    def _open(self, part: _Part) -> HeldFile:
        _check_private(self._parts)
        file = Descriptor(os.open(self._parts / part.name, os.O_RDONLY))
        held = HeldFile(file, is_exposed=True)
        stamp = _stamp(file)
        if stamp != part.stamp and crc32(file.fileno()) != part.checksum:
            raise ValueError("altered")
        part.stamp = stamp
        return held

    def _on_disk(self, key: bytes, content: Descriptor | bytes) -> _Draft | bytes:
        if isinstance(content, _Draft | bytes):
            return content
        draft = _Draft(self._parts, key)
        with reading(content.fileno()) as source, open(draft.fileno(), "wb", closefd=False) as target:
            shutil.copyfileobj(source, target, 1 << 20)
        self.finish(draft)
        return draft

    def _write(self, key: bytes, data: bytes, listed: list[bytes | _Part]) -> None:
        body = _MAGIC + msgspec.msgpack.encode((data, listed))
        fd, partial = tempfile.mkstemp(".partial", dir=self._entries)
        try:
            with open(fd, "wb") as entry:
                entry.write(body + hashlib.sha256(key + body).digest())
            os.replace(partial, self._path(key))
        finally:
            Path(partial).unlink(missing_ok=True)

    def _evict(self) -> None:
        sizes, evicted = self.sizes(), set()
        total = sum(sizes.values())
        for path, size in sizes.items():
            if total > self._limit:
                path.unlink(missing_ok=True)
                evicted.add(path)
                total -= size
        for path, status in _listing(self._parts):
            is_abandoned = self._owner(path) not in sizes and time.time() - status.st_ctime > _SECONDS_UNTIL_ABANDONED
            if is_abandoned or self._owner(path) in evicted:
                path.unlink(missing_ok=True)


def _listed(draft: _Draft) -> _Part:
    return _Part(draft.path.name, stamp=_stamp(draft), checksum=crc32(draft.fileno()))


def _stamp(file: Descriptor) -> str:
    """While this stays the same, so does the content. After a power cut, a file may lack what was written to it."""
    status = os.fstat(file.fileno())
    return f"{machine.boot()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _check_private(folder: Path) -> None:
    """Engines trust what they load. A checksum finds damage, but anyone who can write an entry can redo it."""
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")


def _listing(folder: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in folder.glob("*"):
        if path.suffix in (".entry", ".partial", ".part"):
            with contextlib.suppress(FileNotFoundError):
                found.append((path, path.lstat()))
    return found


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
