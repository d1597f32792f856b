"""The folder of models: which of them are served, in which versions.

Each is *checked* once, by compiling it. Whether it has workers after that is up to the runtime. Checks go one at a
time. Each first waits up to a second for a moment with no request, and is paused for urgent jobs. A request to a model,
or a call for its metadata, its config or its readiness, starts its check at once.

A model is unloaded after its check, unless it is about to be needed in a hurry: a request is waiting, a client has
asked for the load, or its config has a `default_timeout_microseconds`. It then stays until its first request.
"""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from nnsched import Error, Runtime
from nnsched._api.model import submitter_of
from nnsched._errors import describe
from nnsched._loop import in_thread
from nnsched._observing.log import Log, report_fault
from nnsched._options import BatchIfAllowed, Keep
from nnsched._serve.inference import config, layout
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.recogniser import Recogniser
from nnsched._serve.inference.served import Served

_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_TO_GIVE_WAY = 1.0  # for each check, so that a server that is never idle still gets ready


@dataclasses.dataclass
class Entry:
    """While it has `versions`, it is ready, whatever becomes of a later load."""

    versions: dict[str, Served] = dataclasses.field(default_factory=dict)
    state: Literal["LOADING", "UNAVAILABLE"] = "LOADING"
    reason: str = "not loaded"
    has_failed: bool = False  # its latest load, unless it has been unloaded since
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    check: asyncio.Task[None] | None = None  # its first, once that has begun
    is_awaited: bool = False  # by a request to run it

    @property
    def is_loading(self) -> bool:
        return self.state == "LOADING" and not self.versions


class Repository:
    def __init__(self, folder: Path, runtime: Runtime, log: Log) -> None:
        self._folder, self.runtime, self._log = folder, runtime, log
        self._recognise = Recogniser(runtime.devices)
        contents = self._scan()
        for reason in contents.skipped:
            log.write("info", "file_skipped", reason=reason)
        self.entries, self._unchecked = {name: Entry() for name in contents.models}, dict(contents.models)
        self._checks: set[asyncio.Task[None]] = set()
        self.phase: Literal["starting", "serving", "stopping"] = "starting"
        self._loads: collections.defaultdict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
        self._said: set[tuple[str, str]] = set()

    @property
    def is_ready(self) -> bool:
        """As in Triton, not until every model has been tried, nor while one is missing because it has failed."""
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
        entry = self.entries.get(name)
        if entry is None:
            raise RefusedError(Status.NOT_FOUND, f"there is no model {name!r}")
        if not entry.versions:
            if entry.is_loading:
                raise RefusedError(Status.UNAVAILABLE, f"{name} is still loading")
            raise RefusedError(Status.NOT_FOUND, f"{name} is not loaded: {entry.reason}")
        if version and version not in entry.versions:
            raise RefusedError(Status.NOT_FOUND, f"{name} has no version {version!r}; it has {list(entry.versions)}")
        return entry.versions[version or next(reversed(entry.versions))]

    def hurry(self, name: str, *, to_run: bool = False) -> bool:
        """Begins the check of a model that is still `LOADING`, ahead of its turn. Gives whether it is such a one."""
        entry = self.entries.get(name)
        if entry is None or not entry.is_loading or self.phase == "stopping":
            return False
        entry.is_awaited |= to_run
        if entry.check is None and name in self._unchecked:
            entry.check = asyncio.create_task(self._check(name, entry))
            self._checks.add(entry.check)
            entry.check.add_done_callback(self._checks.discard)
        return True

    async def checked(self, name: str, version: str = "", *, to_run: bool = False) -> Served:
        """As `served`, but it waits for one that is `LOADING`. The check goes on if this is cancelled."""
        while self.hurry(name, to_run=to_run):
            entry = self.entries[name]
            if entry.check and not entry.check.done():
                await asyncio.wait([entry.check])
            async with entry.lock:  # which a client's `load` may hold
                pass
        return self.served(name, version)

    async def check_all(self, is_busy: Callable[[], bool]) -> None:
        """One at a time, after any that were hurried, and when it is not busy with requests."""
        for name in list(self.entries):
            latest = time.monotonic() + _SECONDS_TO_GIVE_WAY
            while name in self._unchecked and (self._checks or (is_busy() and time.monotonic() < latest)):
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            with contextlib.suppress(RefusedError):
                await self.checked(name)
        self.phase = "serving"
        self._log.write("info", "ready", models=sum(bool(each.versions) for each in self.entries.values()))

    def stop(self) -> None:
        self.phase = "stopping"
        for check in self._checks:
            check.cancel()

    async def load(self, name: str) -> None:
        """The versions that it replaces close once their requests and sequences have ended."""
        paths = (await in_thread(self.names)).get(name)
        if paths is None:
            raise RefusedError(Status.NOT_FOUND, f"the folder of models has none named {name!r}")
        entry = self.entries.setdefault(name, Entry())
        async with entry.lock:
            await self._open(name, entry, paths, is_asked_for=True)

    async def unload(self, name: str) -> None:
        entry = self.entries.get(name)
        if entry is None:
            raise RefusedError(Status.NOT_FOUND, f"there is no model {name!r}")
        async with entry.lock:
            self._unchecked.pop(name, None)
            entry.versions, entry.state, entry.reason, entry.has_failed = {}, "UNAVAILABLE", "unloaded", False

    def all_served(self) -> list[Served]:
        return [served for entry in self.entries.values() for served in entry.versions.values()]

    async def _check(self, name: str, entry: Entry) -> None:
        async with entry.lock:
            paths = self._unchecked.get(name)
            if paths:
                with contextlib.suppress(RefusedError):  # the entry has the reason
                    await self._open(name, entry, paths, is_asked_for=False)

    async def _open(self, name: str, entry: Entry, paths: list[Path], *, is_asked_for: bool) -> None:
        entry.state = "LOADING"
        try:
            configured = await in_thread(config.read, paths, self._recognise)
            is_wanted = is_asked_for or entry.is_awaited or configured.has_timeouts
            versions = [
                await self._compile(name, number, configured, is_wanted=is_wanted and number == max(configured.files))
                for number in configured.files
            ]
            entry.versions, entry.has_failed = {each.version: each for each in versions}, False
            self._unchecked.pop(name, None)
        except Exception as error:
            if not isinstance(error, Error):
                report_fault(f"nnsched failed on loading {name}", error)
            entry.reason, entry.has_failed = describe(error), True
            self._unchecked.pop(name, None)
            self._log.write("warning", "model_failed", model=name, reason=entry.reason)
            raise RefusedError(Status.INVALID_ARGUMENT, f"cannot load {name}: {entry.reason}") from None
        finally:  # a client may have given up its `load`
            entry.state = "LOADING" if name in self._unchecked else "UNAVAILABLE"
        self._log.write("info", "model_checked", model=name, versions=", ".join(entry.versions))

    async def _compile(self, name: str, version: int, configured: config.Configured, *, is_wanted: bool) -> Served:
        """One that `is_wanted` stays loaded for its first request."""
        path, _, is_whole = configured.files[version]
        ignored = list(configured.ignored)
        # An earlier load of this version may still be serving its requests, and names have to differ.
        own = f"{name}/{version}"
        earlier = next(self._loads[own])
        options: dict[str, Any] = {"name": f"{own} #{earlier}" if earlier else own}
        options |= configured.options | {"max_queued": sys.maxsize}  # the front bounds the queue
        if not (options.get("keep_loaded") or is_wanted):
            options["keep_loaded"] = Keep.ON_DEMAND
        if is_whole and configured.config.max_batch_size and isinstance(options.get("max_batch"), BatchIfAllowed):
            options["max_batch"] = int(options["max_batch"])  # nothing can check that its rows are independent
        model = await self.runtime.compile(path, **options)
        listed = [each.name for each in configured.config.input]
        defaulted = [each for each in listed if each in submitter_of(model).info.overridable]
        if defaulted:
            await model.aclose()  # only the file could tell which of them have defaults
            options["overridable"] = [*options.get("overridable", ()), *defaulted]
            model = await self.runtime.compile(path, **options)
        served = Served(name, version, model, configured)
        if configured.config.max_batch_size and options.get("max_batch", 1) > served.most_in_a_batch:
            ignored.append("batching, which the model does not allow; the parameter max_batch would say why")
        news = [each for each in ignored if (name, each) not in self._said]
        if news:
            self._said.update((name, each) for each in news)
            self._log.write("warning", "config_ignored", model=name, ignored="; ".join(news))
        return served
