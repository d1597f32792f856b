"""In the helper: a model as it was given. It is known by its content, and parsed only if the cache cannot answer."""

import functools
import hashlib
import platform
import re
from pathlib import Path

import msgspec

from nnsched import _model
from nnsched._cache import Cache
from nnsched._errors import InvalidModelError
from nnsched._graph import Operation
from nnsched._planning import tokens


class _Outline(msgspec.Struct, frozen=True):
    external: list[str]
    operations: list[Operation]


class Source:
    def __init__(self, given: Path | bytes, fd: int, cache: Cache | None) -> None:
        """`fd` is the model file to fill."""
        self.fd = fd
        try:
            # Read once, so that what is parsed is what was hashed.
            self._data = given.read_bytes() if isinstance(given, Path) else given
        except OSError as error:
            raise InvalidModelError(f"cannot read it: {error.strerror}") from None
        self._external = _model.ExternalData(given.parent if isinstance(given, Path) else None)
        key = tokens.digest("outline", hashlib.sha256(self._data).digest())
        if known := cache and cache.get(key):
            outline = msgspec.msgpack.decode(known, type=_Outline)
        else:
            nodes = self.parsed[0].graph.nodes
            operations = sorted((node.operation for node in nodes if not node.implicit), key=lambda each: each.index)
            outline = _Outline(sorted(self._external.seen), operations)
            if cache:
                cache.put(key, msgspec.msgpack.encode(outline))
        self.operations = outline.operations
        self.digest = tokens.digest(key, [self._external.digest(location) for location in outline.external])

    @functools.cached_property
    def parsed(self) -> tuple[_model.OnnxModel, _model.ModelFile]:
        data, self._data = self._data, b""
        return _model.load(data, file := _model.ModelFile(self.fd), self._external), file


@functools.cache
def hardware() -> bytes:
    """Engines compile for the processor's instruction sets, and tune for its model."""
    telling = r"(?m)^(?:model name|flags|Features|isa|cache size|CPU (?:implementer|part|variant))\s*:.*$"
    return tokens.digest(platform.machine(), sorted(set(re.findall(telling, Path("/proc/cpuinfo").read_text()))))
