"""The files beside a model that hold its weights."""

import hashlib
import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from nnsched._errors import InvalidModelError

_CHUNK_BYTES = 1 << 24


class ExternalData:
    """`folder` is None for a model that came without a path."""

    def __init__(self, folder: Path | None) -> None:
        self.seen: dict[str, tuple[int, ...]] = {}  # by location: how the file looked when it was first opened
        self._folder = folder

    def read(self, weight: str, location: str, offset: int, length: int) -> Iterator[bytes]:
        subject = f"weight {weight!r} is in the external file {location!r}"
        with self._open(location, subject) as source:
            source.seek(offset)
            while length:
                if not (chunk := source.read(min(length, _CHUNK_BYTES))):
                    raise InvalidModelError(f"{subject}, which ends {length} bytes too soon")
                length -= len(chunk)
                yield chunk
            self._check_unchanged(location, source)

    def digest(self, location: str) -> bytes:
        with self._open(location, f"some weights are in the external file {location!r}") as source:
            digest = hashlib.file_digest(source, "sha256").digest()
            self._check_unchanged(location, source)
        return digest

    def _open(self, location: str, subject: str) -> BufferedReader:
        if self._folder is None:
            raise InvalidModelError(f"{subject}; pass the model's path, so that the file can be found")
        # Judged by spelling alone: in a Hugging Face cache every file is a symbolic link out of the folder.
        if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise InvalidModelError(f"{subject}, which is outside the model's folder")
        if not (path := self._folder / location).is_file():
            raise InvalidModelError(f"{subject}, which is missing from {self._folder}")
        self.seen.setdefault(location, _looks(path.stat()))
        return open(path, "rb")

    def _check_unchanged(self, location: str, source: BufferedReader) -> None:
        """Or one set of weights could be cached under the name of another."""
        if _looks(os.fstat(source.fileno())) != self.seen[location]:
            raise InvalidModelError(f"the external file {location!r} changed while it was being read")


def _looks(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
