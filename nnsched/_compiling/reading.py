"""What one attempt at a compile knows of its model: from the cache if it can, and otherwise from a helper."""

import functools
import importlib.metadata
from collections.abc import Awaitable, Callable, Collection

import msgspec

from nnsched import _wire
from nnsched._cache import Cache
from nnsched._compiling.source import Source
from nnsched._errors import InvalidModelError
from nnsched._graph import Format, WholeFormat
from nnsched._loop import in_thread
from nnsched._os import machine
from nnsched._os.descriptors import Memfd
from nnsched._os.held import HeldFile
from nnsched._planning import tokens
from nnsched._planning.plan import Choice
from nnsched._planning.setup import Setup, is_home
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.helper import Helper


class Reading:
    """The model's summary and digest. It takes a helper only if the cache lacks them, so a warm compile starts none."""

    summary: to_helper.Summary
    _file: Memfd  # the model file, which the helper fills

    def __init__(
        self,
        source: Source,
        digest: bytes | None,
        take_helper: Callable[[], Awaitable[Helper]],
        devices: Collection[DeviceWorkers],
    ) -> None:
        """`digest` is what the model has to be, if it has been compiled before."""
        self._source, self._digest, self._take_helper, self._devices = source, digest, take_helper, devices
        self._helper: Helper | None = None
        self._is_loaded = False

    @property
    def digest(self) -> bytes:
        assert self._digest is not None
        return self._digest

    async def begin(self) -> None:
        """Of a whole model, it finds only the format."""
        format = self._source.options.format
        if format:
            self.summary = to_helper.Summary(format, [], [])
            return
        if await in_thread(self._source.is_new, abandon_on_cancel=True):
            await self._take_turn()  # so that the helper starts while the file is hashed
        known = await in_thread(self._source.recall, abandon_on_cancel=True)
        if known and not isinstance(known[0].format, WholeFormat):
            self._settle(*known)
        elif known and known[0].revision == self._revision() and self._has_device_for(known[0].format):
            self.summary = known[0]
        else:  # with no device for the format that it once had, another driver may know it
            await self.helper()

    async def helper(self) -> Helper:
        """One that has the model loaded."""
        helper = await self._take_turn()
        if not self._is_loaded:
            self._file = Memfd("model")
            readers = [each.config for each in self._devices if WholeFormat in map(type, each.description.formats)]
            request, files = self._source.request(self._file, readers)
            loaded = await helper.ask(request, to_helper.Loaded, *files)
            if isinstance(loaded.summary.format, WholeFormat):
                self.summary = msgspec.structs.replace(loaded.summary, revision=self._revision())
                await in_thread(self._source.note_whole, self.summary, abandon_on_cancel=True)
            else:
                self._settle(loaded.summary, await in_thread(self._source.confirm, loaded, abandon_on_cancel=True))
            self._is_loaded = True
        return helper

    def _has_device_for(self, format: Format | WholeFormat) -> bool:
        return any(is_home(each.config, each.description, format) for each in self._devices)

    def _revision(self) -> bytes:
        """A driver that is not installed may recognise other files after each change to it."""
        configs = (each.config for each in self._devices)
        return tokens.digest(sorted({(config.code, config.revision) for config in configs if config.code}))

    async def _take_turn(self) -> Helper:
        self._helper = self._helper or await self._take_helper()
        return self._helper

    def model_file(self) -> HeldFile:
        """With the graphs of all the plans that the helper has made so far."""
        return HeldFile(self._file)

    def context(self, setup: Setup) -> bytes:
        """What goes into every name in the cache. The first call blocks."""
        return tokens.digest(self.digest, setup.token, _environment())

    def plan_key(self, setup: Setup) -> bytes:
        """It may block."""
        unpinned = msgspec.structs.replace(setup, pins={})
        # The order of the devices breaks ties, and a mapping's order is not hashed.
        return tokens.digest("plan", self.context(setup), unpinned, sorted(setup.pins.items()), list(setup.devices))

    def _settle(self, summary: to_helper.Summary, digest: bytes) -> None:
        if self._digest not in (None, digest):
            raise InvalidModelError(f"{self._source.where} has changed since it was compiled")
        self.summary, self._digest = summary, digest


def recall_choice(cache: Cache, key: bytes) -> tuple[Choice, HeldFile] | None:
    """With its model file. It blocks."""
    entry = cache.get(key)
    return (_wire.decoder(Choice).decode(entry.data), entry.files[0]) if entry else None


@functools.cache
def _environment() -> list[str]:
    return [*machine.processor(), *map(importlib.metadata.version, ("nnsched", "onnx"))]
