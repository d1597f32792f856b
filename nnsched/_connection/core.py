"""Assembles a runtime, and keeps it going. One program has it to itself, or a server has many connect to it."""

import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anyio

from nnsched._cache import Cache
from nnsched._compiling.builder import Builder
from nnsched._compiling.compiler import Compiler
from nnsched._compiling.device_resources import DeviceResources
from nnsched._compiling.trial import Trials
from nnsched._compiling.writer import CacheWriter
from nnsched._connection.models import OpenModels
from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.residency import Residency
from nnsched._errors import ClosedError, Error, InvalidRequestError, describe, duplicate
from nnsched._loop import Loop, Tasks, in_thread
from nnsched._memory.allocator import Allocator
from nnsched._observing.log import Log, report_fault
from nnsched._observing.observer import Observer
from nnsched._os import machine
from nnsched._protocol.client import Settings
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.discovery import find_devices
from nnsched._supervision.helper import Helpers
from nnsched._supervision.memory import MemoryGauge
from nnsched._supervision.spawner import Spawner

_SECONDS_BETWEEN_TRIMS = 2
CLOSED = "the runtime is closed"


class Core:
    dispatcher: Dispatcher
    observer: Observer
    models: OpenModels
    residency: Residency

    def __init__(self, settings: Settings, logger: Any) -> None:
        self.settings, self._logger = settings, logger
        self.allocator, self.gauge = Allocator(settings.memory_limit), MemoryGauge()
        self.devices: dict[str, DeviceWorkers] = {}
        # Each program's memory, with what is to be told when this shuts.
        self.programs: dict[Allocator, Callable[[Error], None]] = {}
        self.closed_by: Error | None = None
        self._calls: set[anyio.CancelScope] = set()
        self._is_open = False
        self._writer: CacheWriter | None = None

    async def open(self) -> None:
        self._loop = Loop()
        self._scope, self._settled, self.stopped = anyio.CancelScope(), anyio.Event(), anyio.Event()
        # In a task of its own, because a fixture or a notebook enters and leaves in different tasks.
        self._loop.start_detached(self._serve)
        await self._settled.wait()
        if self.closed_by:
            raise duplicate(self.closed_by)

    async def aclose(self) -> None:
        """Requests end at once. The cache then gets what it still lacks, unless the caller is being interrupted."""
        if self.stopped.is_set():
            return
        self._loop.check()
        writer = self._writer if self._is_open else None
        try:
            if writer and writer.unwritten and not _is_interrupted():
                self._end_requests(ClosedError(CLOSED))
                writer.catch_up(then=self._scope.cancel)
                await self.stopped.wait()
        finally:
            if writer:
                writer.give_up()
            if writer or not self.closed_by:
                self._shut(ClosedError(CLOSED))
            with anyio.CancelScope(shield=True):
                await self.stopped.wait()

    def choose(self, names: list[str] | None) -> list[DeviceWorkers]:
        if names is None:
            return list(self.devices.values())
        if not names or not all(isinstance(name, str) and name in self.devices for name in names):
            raise InvalidRequestError(f"devices is {names}; expected some of {list(self.devices)}")
        return [self.devices[name] for name in dict.fromkeys(names)]

    def resident_bytes(self) -> int:
        return self.gauge.total(self._children())

    @contextlib.contextmanager
    def until_closed(self) -> Iterator[None]:
        """For a call that waits in the caller's task for the runtime's own."""
        with anyio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                yield
            finally:
                self._calls.remove(scope)
        if self.closed_by:
            raise duplicate(self.closed_by)

    async def _serve(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as group:
                    tasks = Tasks(group)
                    self._spawner = Spawner(group, tasks)
                    try:
                        await self._start(tasks)
                        self._is_open = not self.closed_by
                        self._settled.set()
                        await self._keep_house()
                    except Error as error:
                        self._shut(error)
                    except Exception as error:
                        self._fail(error)
                    finally:
                        self._shut(ClosedError(CLOSED))
        except Exception as error:
            self._fail(error)
        finally:
            try:
                self._spawner.close()
                with anyio.CancelScope(shield=True):
                    await in_thread(self.allocator.close)
            finally:
                self._settled.set()
                self.stopped.set()

    async def _start(self, tasks: Tasks) -> None:
        settings, loop, spawner = self.settings, self._loop, self._spawner
        self.observer = observer = Observer(Log(self._logger))
        self.dispatcher = dispatcher = Dispatcher(
            loop=loop,
            observer=observer,
            tasks=tasks,
            min_share=settings.min_share,
            fail=self._fail,
        )
        cache = Cache(Path(os.fsdecode(settings.cache_folder)), settings.cache_limit) if settings.cache_folder else None
        if cache:
            self._writer = CacheWriter(cache, spawner=spawner, errands=dispatcher.jobs, tasks=tasks)
        self._helpers = Helpers(spawner=spawner, errands=dispatcher.jobs, tasks=tasks)
        for config, files, description in await find_devices(spawner, dispatcher.jobs, settings.devices):
            self.devices[config.name] = DeviceWorkers(
                config, files, description, listener=dispatcher.jobs, loop=loop, spawner=spawner, tasks=tasks
            )
        self.residency = residency = Residency(
            self.gauge,
            self.devices.values(),
            limit=settings.model_memory,
            unload_after=settings.unload_after,
            cores=machine.usable_cores(),
            is_writing=lambda: bool(self._writer and self._writer.unwritten),
            is_crowded=dispatcher.is_crowded,
        )
        tasks.start(residency.serve)
        resources = DeviceResources(self.devices.values(), residency)
        trials = Trials(dispatcher, self.allocator, loop)
        builder = Builder(
            writer=self._writer,
            helpers=self._helpers,
            resources=resources,
            trials=trials,
            observer=observer,
            tasks=tasks,
        )
        compiler = Compiler(
            builder,
            cache=cache,
            resources=resources,
            observer=observer,
            are_devices_listed=settings.devices is not None,
        )
        self.models = OpenModels(
            compiler=compiler, dispatcher=dispatcher, observer=observer, tasks=tasks, residency=residency
        )

    async def _keep_house(self) -> None:
        for tick in itertools.count(1):
            await anyio.sleep(1)
            self._tidy()
            if self.gauge.is_stale(self._children()):
                await in_thread(self.gauge.measure, self._children())
            self.residency.tidy()
            for allocator in {self.allocator, *self.programs} if tick % _SECONDS_BETWEEN_TRIMS == 0 else ():
                if allocator.usage()["spare"]:
                    await in_thread(allocator.trim)

    def _children(self) -> list[int]:
        return [process.pid for process in self._spawner.processes]

    def _tidy(self) -> None:
        """All that is due once a second."""
        self.observer.tidy(time.monotonic())
        self._spawner.tidy()
        self._helpers.tidy()
        self.models.tidy()
        for device in self.devices.values():
            device.tidy()
        if self._writer:
            self._writer.tidy()

    def _fail(self, error: BaseException) -> None:
        """For a fault in nnsched that could not be kept to some requests."""
        report_fault("the runtime has failed", error)
        failure = ClosedError(f"the runtime has failed: {describe(error)}")
        failure.__cause__ = error
        self._is_open = False  # so the dispatcher is not relied on to end its executions
        self._shut(failure)

    def _shut(self, error: Error) -> None:
        self._scope.cancel()
        self._end_requests(error)

    def _end_requests(self, error: Error) -> None:
        if self.closed_by:
            return
        self.closed_by = error
        try:
            if self._is_open:
                self.dispatcher.close(str(error))
                self.models.close()
        finally:
            self._is_open = False
            for device in self.devices.values():
                device.close(error)
            for scope in list(self._calls):
                scope.cancel()
            for tell in list(self.programs.values()):
                tell(error)


def _is_interrupted() -> bool:
    """By Ctrl-C, or by a cancellation."""
    is_unwinding = isinstance(sys.exception(), KeyboardInterrupt | anyio.get_cancelled_exc_class())
    return is_unwinding or anyio.current_effective_deadline() == -math.inf
