"""In the helper: a model as it was given. It is known by its content, and parsed only if the cache cannot answer."""

import functools
import hashlib
import platform
import re
from pathlib import Path

import msgspec

from nnsched import _model
from nnsched._cache import Cache
from nnsched._graph import Operation
from nnsched._planning import tokens

# What parsing and checking may take: so much, and so many times the file.
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 4


class _Outline(msgspec.Struct, frozen=True):
    external: list[str]
    operations: list[Operation]


class Source:
    def __init__(
        self, given: int, external: _model.ExternalData, signature: str | None, fd: int, cache: Cache | None
    ) -> None:
        """`given` is the model, and `fd` the model file to fill."""
        self._external, self._signature, self._fd = external, signature, fd
        self._data = _model.read_model(given)  # once, so that what is parsed is what was hashed
        self.format = _model.format_of(self._data)
        key = tokens.digest("outline", signature, hashlib.sha256(self._data).digest())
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
    def parsed(self) -> tuple[_model.View, _model.ModelFile]:
        data, self._data = self._data, b""
        with _model.memory_cap(_MEMORY + _MEMORY_PER_BYTE * len(data)):
            return _model.load(data, file := _model.ModelFile(self._fd), self._external, self._signature), file


@functools.cache
def hardware() -> bytes:
    """Engines compile for the processor's instruction sets, and tune for its model."""
    telling = r"(?m)^(?:model name|flags|Features|isa|cache size|CPU (?:implementer|part|variant))\s*:.*$"
    return tokens.digest(platform.machine(), sorted(set(re.findall(telling, Path("/proc/cpuinfo").read_text()))))
