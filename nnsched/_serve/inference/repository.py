"""The folder of models: which of them are loaded, in which versions."""

import asyncio
import collections
import dataclasses
import itertools
import sys
from pathlib import Path
from typing import Any, Literal

from nnsched import Error, Runtime
from nnsched._api.model import submitter_of
from nnsched._errors import describe
from nnsched._loop import in_thread
from nnsched._observing.log import Log, report_fault
from nnsched._options import BatchIfAllowed
from nnsched._serve.inference import config, layout
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.recogniser import Recogniser
from nnsched._serve.inference.served import Served


@dataclasses.dataclass
class Entry:
    """While it has `versions`, it is ready, whatever becomes of a later load."""

    versions: dict[str, Served] = dataclasses.field(default_factory=dict)
    state: Literal["LOADING", "UNAVAILABLE"] = "LOADING"
    reason: str = "not loaded"
    has_failed: bool = False  # its latest load, unless it has been unloaded since
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class Repository:
    def __init__(self, folder: Path, runtime: Runtime, log: Log) -> None:
        self._folder, self._runtime, self._log = folder, runtime, log
        self._recognise = Recogniser(runtime.devices)
        contents = self._scan()
        for reason in contents.skipped:
            log.write("info", "file_skipped", reason=reason)
        self.entries = {name: Entry() for name in contents.models}
        self.phase: Literal["starting", "serving", "stopping"] = "starting"
        self._loads: collections.defaultdict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
        self._said: set[tuple[str, str]] = set()

    @property
    def is_ready(self) -> bool:
        """As in Triton, not while a model is missing because it has failed."""
        return self.phase == "serving" and not any(
            each.has_failed and not each.versions for each in self.entries.values()
        )

    def names(self) -> dict[str, list[Path]]:
        """It blocks."""
        return self._scan().models

    def _scan(self) -> layout.Contents:
        try:
            return layout.scan(self._folder, self._recognise)
        except OSError as error:
            raise RefusedError(Status.INTERNAL, f"cannot read the folder of models: {error.strerror}") from None

    def served(self, name: str, version: str = "") -> Served:
        """With no version, the latest."""
        if (entry := self.entries.get(name)) is None:
            raise RefusedError(Status.NOT_FOUND, f"there is no model {name!r}")
        if not entry.versions:
            if entry.state == "LOADING":
                raise RefusedError(Status.UNAVAILABLE, f"{name} is still loading")
            raise RefusedError(Status.NOT_FOUND, f"{name} is not loaded: {entry.reason}")
        if version and version not in entry.versions:
            raise RefusedError(Status.NOT_FOUND, f"{name} has no version {version!r}; it has {list(entry.versions)}")
        return entry.versions[version or next(reversed(entry.versions))]

    async def load_all(self) -> None:
        await asyncio.gather(*map(self.load, list(self.entries)), return_exceptions=True)
        self.phase = "serving"
        self._log.write("info", "ready", models=sum(bool(each.versions) for each in self.entries.values()))

    async def load(self, name: str) -> None:
        """The versions that it replaces close once their requests and sequences have ended."""
        if (paths := (await in_thread(self.names)).get(name)) is None:
            raise RefusedError(Status.NOT_FOUND, f"the folder of models has none named {name!r}")
        async with (entry := self.entries.setdefault(name, Entry())).lock:
            entry.state = "LOADING"
            try:
                configured = await in_thread(config.read, paths, self._recognise)
                versions = [await self._compile(name, number, configured) for number in configured.files]
                entry.versions, entry.has_failed = {each.version: each for each in versions}, False
            except Exception as error:
                if not isinstance(error, Error):
                    report_fault(f"nnsched failed on loading {name}", error)
                entry.reason, entry.has_failed = describe(error), True
                self._log.write("warning", "model_failed", model=name, reason=entry.reason)
                raise RefusedError(Status.INVALID_ARGUMENT, f"cannot load {name}: {entry.reason}") from None
            finally:
                entry.state = "UNAVAILABLE"
        self._log.write("info", "model_loaded", model=name, versions=", ".join(entry.versions))

    async def unload(self, name: str) -> None:
        if (entry := self.entries.get(name)) is None:
            raise RefusedError(Status.NOT_FOUND, f"there is no model {name!r}")
        async with entry.lock:
            entry.versions, entry.reason, entry.has_failed = {}, "unloaded", False

    async def _compile(self, name: str, version: int, configured: config.Configured) -> Served:
        own, (path, _, is_whole), ignored = f"{name}/{version}", configured.files[version], list(configured.ignored)
        options: dict[str, Any] = {"name": f"{own} #{count}" if (count := next(self._loads[own])) else own}
        options |= configured.options | {"max_queued": sys.maxsize}  # the front bounds the queue
        if is_whole and configured.config.max_batch_size and isinstance(options.get("max_batch"), BatchIfAllowed):
            options["max_batch"] = int(options["max_batch"])  # nothing can check that its rows are independent
        model = await self._runtime.compile(path, **options)
        listed = [each.name for each in configured.config.input]
        if defaulted := [each for each in listed if each in submitter_of(model).info.overridable]:
            await model.aclose()  # only the file could tell which of them have defaults
            options["overridable"] = [*options.get("overridable", ()), *defaulted]
            model = await self._runtime.compile(path, **options)
        served = Served(name, version, model, configured)
        if configured.config.max_batch_size and options.get("max_batch", 1) > served.most_in_a_batch:
            ignored.append("batching, which the model does not allow; the parameter max_batch would say why")
        if news := [each for each in ignored if (name, each) not in self._said]:
            self._said.update((name, each) for each in news)
            self._log.write("warning", "config_ignored", model=name, ignored="; ".join(news))
        return served
