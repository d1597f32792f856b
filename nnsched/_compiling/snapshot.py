"""Copies of a whole model's files, for its workers to load.

Engines map such files, and workers come and go. So the caller's own would not do: to save a new model over them would
change the one that is running. The copies are in the cache, where all programs share them and they take no memory.
"""

import hashlib
from typing import NamedTuple

import anyio

from nnsched._cache import Cache
from nnsched._compiling.source import Source
from nnsched._errors import InvalidModelError, ResourceExhaustedError, refusal
from nnsched._graph import WholeFormat
from nnsched._os.descriptors import Descriptor, Memfd, reading
from nnsched._os.held import HeldFile
from nnsched._planning import tokens


class Snapshot(NamedTuple):
    format: WholeFormat
    files: list[HeldFile]
    digest: bytes

    @property
    def is_damaged(self) -> bool:
        return any(file.is_damaged for file in self.files)


def take_snapshot(source: Source, format: WholeFormat, cache: Cache | None) -> Snapshot:
    """It blocks."""
    files = source.whole_files(format)
    try:
        digests = source.digests(files)
    except OSError as error:
        raise refusal(f"{source.where}: cannot read it", error, InvalidModelError) from None
    # A Python object may hold anything of its program's, so it is never written to disk.
    cache = None if source.options.format else cache
    copies = [_copy_of(file, digest, source, cache) for file, digest in zip(files, digests, strict=True)]
    return Snapshot(format, copies, source.whole_identity(format, digests))


def _copy_of(file: Descriptor | bytes, digest: bytes, source: Source, cache: Cache | None) -> HeldFile:
    if isinstance(file, bytes | Memfd):  # it is a copy already
        return HeldFile(file)
    key = tokens.digest("whole", digest)
    entry = cache.get(key) if cache else None
    if entry:
        return entry.files[0]
    try:
        copy = cache.draft(key) if cache else Memfd("model")
        _fill(copy, file, digest, source.where)
    except OSError as error:
        if cache is None:
            raise ResourceExhaustedError(f"cannot copy {source.where}: {error}") from None
        return _copy_of(file, digest, source, None)  # its disk may be full
    if cache is None:
        return HeldFile(copy)
    held = cache.finish(copy)
    cache.put(key, b"", [held])
    return held


def _fill(copy: Descriptor, file: Descriptor, digest: bytes, where: str) -> None:
    found = hashlib.sha256()
    with reading(file.fileno()) as original, open(copy.fileno(), "wb", closefd=False) as target:
        while chunk := original.read(1 << 20):
            anyio.from_thread.check_cancelled()
            found.update(chunk)
            target.write(chunk)
    if found.digest() != digest:  # or one model could be cached under the name of another
        raise InvalidModelError(f"{where} changed while it was being read")
