"""The folder of models: which of them are loaded, in which versions."""

import asyncio
import collections
import dataclasses
import itertools
from pathlib import Path
from typing import Any, Literal

from nnsched import Error, InvalidRequestError, Runtime
from nnsched._errors import describe
from nnsched._loop import in_thread
from nnsched._observing.log import Log, report_fault
from nnsched._serve.inference import config
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.served import Served


@dataclasses.dataclass
class Entry:
    """While it has `versions`, it is ready, whatever becomes of a later load."""

    versions: dict[str, Served] = dataclasses.field(default_factory=dict)
    state: Literal["LOADING", "UNAVAILABLE"] = "LOADING"
    reason: str = ""
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class Repository:
    def __init__(self, folder: Path, runtime: Runtime, log: Log) -> None:
        self._folder, self._runtime, self._log = folder, runtime, log
        self.entries = {name: Entry() for name in self.names()}
        self.is_ready = False
        self._loads: collections.defaultdict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
        self._said: set[tuple[str, str]] = set()

    def names(self) -> dict[str, list[Path]]:
        try:
            return config.scan(self._folder)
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
        self.is_ready = True
        self._log.write("info", "ready", models=sum(bool(each.versions) for each in self.entries.values()))

    async def load(self, name: str) -> None:
        """The versions that it replaces close once their requests and sequences have ended."""
        if (paths := (await in_thread(self.names)).get(name)) is None:
            raise RefusedError(Status.NOT_FOUND, f"the folder of models has none named {name!r}")
        async with (entry := self.entries.setdefault(name, Entry())).lock:
            entry.state, entry.reason = "LOADING", ""
            try:
                configured = await in_thread(config.read, paths)
                versions = [await self._compile(name, number, configured) for number in configured.files]
                entry.versions = {each.version: each for each in versions}
            except Exception as error:
                if not isinstance(error, Error):
                    report_fault(f"nnsched failed on loading {name}", error)
                entry.reason = describe(error)
                self._log.write("warning", "model_failed", model=name, reason=entry.reason)
                raise RefusedError(Status.INVALID_ARGUMENT, f"cannot load {name}: {entry.reason}") from None
            finally:
                entry.state = "UNAVAILABLE"
        self._log.write("info", "model_loaded", model=name, versions=", ".join(entry.versions))

    async def unload(self, name: str) -> None:
        if (entry := self.entries.get(name)) is None:
            raise RefusedError(Status.NOT_FOUND, f"there is no model {name!r}")
        async with entry.lock:
            entry.versions, entry.reason = {}, "unloaded"

    async def _compile(self, name: str, version: int, configured: config.Configured) -> Served:
        own, path, ignored = f"{name}/{version}", configured.files[version], list(configured.ignored)
        options: dict[str, Any] = {"name": f"{own} #{count}" if (count := next(self._loads[own])) else own}
        options |= configured.options
        try:
            model = await self._runtime.compile(path, **options)
        except InvalidRequestError as error:
            if "max_batch" in configured.config.parameters or options.pop("max_batch", None) is None:
                raise
            model = await self._runtime.compile(path, **options)
            ignored.append(f"batching, since {error}")
        platform = "tensorflow_lite" if path.suffix.lower() == ".tflite" else "onnxruntime_onnx"
        served = Served(name, version, model, configured, platform=platform)
        ignored += [f"the output {each!r}, which the protocol cannot carry" for each in served.left_out]
        if news := [each for each in ignored if (name, each) not in self._said]:
            self._said.update((name, each) for each in news)
            self._log.write("warning", "config_ignored", model=name, ignored="; ".join(news))
        return served
