"""The files beside a model that hold its weights."""

import os
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path

from nnsched._errors import FilesWantedError, InvalidModelError
from nnsched._os.descriptors import make_times_telling

_CHUNK_BYTES = 1 << 24


class ExternalData:
    def __init__(self, folder: Path | None, held: Mapping[str, int] | None = None, *, can_ask: bool = False) -> None:
        """`held` has files that are open already. With no `folder`, others are wanted from whoever `can_ask`."""
        self.seen: dict[str, tuple[int, ...]] = {}  # by location: how the file looked when it was first opened
        self.lifted: dict[tuple[int, int], memoryview] = {}  # stretches of the model's own file that were not parsed
        self._folder, self._held, self._can_ask = folder, held or {}, can_ask

    def expect(self, locations: Iterable[str]) -> None:
        """Raises `FilesWantedError` for all of these files that are lacking, so that they are asked for together."""
        if not self._can_ask:
            return
        lacking = {each for each in locations if _is_inside(each)} - self._held.keys()
        if lacking:
            raise FilesWantedError(sorted(lacking))

    def read(self, weight: str, location: str, offset: int, length: int) -> Iterator[bytes]:
        subject = f"weight {weight!r} is in the external file {location!r}"
        with self._open(location, subject) as source:
            lacking = offset + length - self.seen[location][1]
            if lacking > 0:
                is_pointer = source.read(64).startswith(b"version https://git-lfs")
                pointer = "; it is a Git LFS pointer" if is_pointer else ""
                raise InvalidModelError(f"{subject}, which ends {lacking} bytes too soon{pointer}")
            source.seek(offset)
            yield from (source.read(min(length - done, _CHUNK_BYTES)) for done in range(0, length, _CHUNK_BYTES))
            self._check_unchanged(location, source)

    def _open(self, location: str, subject: str) -> BufferedReader:
        if self._folder is None and not self._can_ask:
            raise InvalidModelError(f"{subject}; pass the model's path, so that the file can be found")
        if not _is_inside(location):
            raise InvalidModelError(f"{subject}, which is outside the model's folder")
        self.expect([location])
        if self._folder is None or location in self._held:
            path = Path(f"/proc/self/fd/{self._held[location]}")
        else:
            path = self._folder / os.path.normpath(location)
        if not os.path.isfile(path):
            raise InvalidModelError(f"{subject}, which is missing from {self._folder}")
        if not os.access(path, os.R_OK):
            raise InvalidModelError(f"{subject}, which may not be read")
        source = open(path, "rb")  # noqa: SIM115
        if location not in self.seen:
            make_times_telling(source.fileno())
            self.seen[location] = _looks(os.fstat(source.fileno()))
        return source

    def _check_unchanged(self, location: str, source: BufferedReader) -> None:
        """Without this check, one set of weights could be cached under the name of another."""
        if _looks(os.fstat(source.fileno())) != self.seen[location]:
            raise InvalidModelError(f"the external file {location!r} changed while it was being read")


def _is_inside(location: str) -> bool:
    """Judged by spelling alone: in a Hugging Face cache every file is a symbolic link out of the folder."""
    return not os.path.isabs(location) and os.path.normpath(location).split(os.sep)[0] != os.pardir


def _looks(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
