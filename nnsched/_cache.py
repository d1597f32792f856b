"""The cache folder: entries by key, each checked before use. Whatever goes wrong here is only a miss."""

import contextlib
import hashlib
import os
import stat
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

DEFAULT_LIMIT = 4 << 30
_MAGIC = b"nnsched\1"  # ends in the version of the layout
_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 20
_SUFFIXES = ".entry", ".partial"


def default_folder() -> Path:
    return platformdirs.user_cache_path("nnsched")


class Cache:
    """An entry has some bytes, then the contents of some files, then a SHA-256 of its key and all that."""

    def __init__(self, folder: Path, limit: int = DEFAULT_LIMIT) -> None:
        # A folder of its own, because the one that the user names may hold other things, or be open to others.
        self._folder, self._limit = folder / "entries", limit

    def get(self, key: bytes, files: Sequence[int] = ()) -> bytes | None:
        """Copies the entry's files into these empty ones. Nothing maps the cache, so it may change at any time."""
        with contextlib.suppress(OSError, ValueError):
            if self._is_private():
                data = self._read(key, files)
                with contextlib.suppress(OSError):
                    os.utime(self._path(key))
                return data
        for fd in files:
            os.ftruncate(fd, 0)
        return None

    def put(self, key: bytes, data: bytes, files: Sequence[int] = ()) -> None:
        size = len(data) + sum(os.fstat(fd).st_size for fd in files)
        with contextlib.suppress(OSError):
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            # One entry may not push out all the others.
            if size <= self._limit // 2 and self._is_private():
                self._write(key, data, files)
                self._evict()

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """Least recently used first. What a killed writer left counts as one, and so goes in its turn."""
        found = []
        for path in (path for suffix in _SUFFIXES for path in self._folder.glob(f"*{suffix}")):
            with contextlib.suppress(FileNotFoundError):
                found.append((path, path.lstat()))
        return sorted(found, key=lambda entry: entry[1].st_mtime_ns)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}{_SUFFIXES[0]}"

    def _is_private(self) -> bool:
        """Engines trust what they load. A checksum finds damage, but anyone who can write an entry can redo it."""
        status = self._folder.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def _read(self, key: bytes, files: Sequence[int]) -> bytes:
        digest = hashlib.sha256(key)
        with open(self._path(key), "rb") as entry:

            def take(count: int) -> bytes:
                if len(chunk := entry.read(count)) != count:
                    raise ValueError("truncated")
                digest.update(chunk)
                return chunk

            def part() -> Iterator[bytes]:
                (length,) = _LENGTH.unpack(take(_LENGTH.size))
                return (take(min(_CHUNK, length - offset)) for offset in range(0, length, _CHUNK))

            if take(len(_MAGIC)) != _MAGIC:
                raise ValueError("of another version")
            data = b"".join(part())
            for fd in files:
                with open(fd, "r+b", closefd=False) as file:
                    file.seek(0)
                    file.writelines(part())
            if entry.read(digest.digest_size + 1) != digest.digest():
                raise ValueError("altered")
        return data

    def _write(self, key: bytes, data: bytes, files: Sequence[int]) -> None:
        def chunks() -> Iterator[bytes]:
            yield _MAGIC + _LENGTH.pack(len(data)) + data
            for fd in files:
                yield _LENGTH.pack(length := os.fstat(fd).st_size)
                yield from (os.pread(fd, _CHUNK, offset) for offset in range(0, length, _CHUNK))

        digest = hashlib.sha256(key)
        fd, partial = tempfile.mkstemp(_SUFFIXES[1], dir=self._folder)
        try:
            with open(fd, "wb") as entry:
                for chunk in chunks():
                    digest.update(chunk)
                    entry.write(chunk)
                entry.write(digest.digest())
            os.replace(partial, self._path(key))
        finally:
            Path(partial).unlink(missing_ok=True)

    def _evict(self) -> None:
        entries = self.entries()
        total = sum(status.st_size for _, status in entries)
        for path, status in entries:
            if total > self._limit:
                path.unlink(missing_ok=True)
                total -= status.st_size
