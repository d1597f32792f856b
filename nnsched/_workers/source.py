"""In the helper: a model as it was given. It is known by its content, and parsed only if the cache cannot answer."""

import contextlib
import functools
import hashlib
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import msgspec

from nnsched import _model
from nnsched._cache import Cache
from nnsched._errors import InvalidModelError
from nnsched._graph import Operation
from nnsched._planning import tokens

# What parsing and checking may take: so much, and so many times the file. Shape inference has no bound of its own.
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 4


class _Outline(msgspec.Struct, frozen=True):
    external: list[str]
    operations: list[Operation]


class Source:
    def __init__(self, given: int, external: _model.ExternalData, fd: int, cache: Cache | None) -> None:
        """`given` is the model, and `fd` the model file to fill."""
        self._external, self._fd = external, fd
        self._data = _model.read_model(given)  # once, so that what is parsed is what was hashed
        key = tokens.digest("outline", hashlib.sha256(self._data).digest())
        if known := cache and cache.get(key):
            outline = msgspec.msgpack.decode(known, type=_Outline)
        else:
            nodes = self.parsed[0].graph.nodes
            operations = sorted((node.operation for node in nodes if not node.implicit), key=lambda each: each.index)
            outline = _Outline(sorted(self._external.seen), operations)
            if cache:
                cache.put(key, msgspec.msgpack.encode(outline))
        self.operations, self.external = outline.operations, outline.external
        self.digest = tokens.digest(key, [self._external.digest(location) for location in outline.external])

    @functools.cached_property
    def parsed(self) -> tuple[_model.OnnxModel, _model.ModelFile]:
        data, self._data = self._data, b""
        with _memory_cap(_MEMORY + _MEMORY_PER_BYTE * len(data)):
            return _model.load(data, file := _model.ModelFile(self._fd), self._external), file


@contextlib.contextmanager
def _memory_cap(more: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = more + int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (cap if before[0] < 0 else min(cap, before[0]), before[1]))
    try:
        yield
    except MemoryError:
        raise InvalidModelError(f"checking it ran out of memory, or past the limit of {more >> 30} GiB") from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@functools.cache
def hardware() -> bytes:
    """Engines compile for the processor's instruction sets, and tune for its model."""
    telling = r"(?m)^(?:model name|flags|Features|isa|cache size|CPU (?:implementer|part|variant))\s*:.*$"
    return tokens.digest(platform.machine(), sorted(set(re.findall(telling, Path("/proc/cpuinfo").read_text()))))
