"""Fills the cache for models that are serving already, so that a cold compile need not wait for it.

Writing takes a second load of the model. That is done once the runtime has been idle for a second or two, or after ten
seconds in any case. The model then moves to new workers, which map the cache's files and so share its weights. No
request waits for the move, but a second compile of the same model waits for the writing.

Closing the runtime finishes the writing, and so does a normal exit of Python. Ctrl-C and cancellation do not.

Only models on the CPU come here, and only those between 256 kB and a sixteenth of the machine's memory. The others are
written during their compile: see `Preparation.can_save_later`.
"""

import atexit
import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import anyio
import msgspec

from nnsched._cache import Cache
from nnsched._compiling.step_files import StepFiles
from nnsched._errors import Error
from nnsched._loop import Tasks, in_thread
from nnsched._os.descriptors import Descriptor
from nnsched._os.held import descriptors
from nnsched._protocol import to_worker
from nnsched._supervision.discovery import Configured
from nnsched._supervision.process import Errands, Process
from nnsched._supervision.spawner import Spawner

_SECONDS_AT_MOST = 10  # a runtime may never be idle, and until then its models take twice their memory
_CHECKS_UNTIL_IDLE = 2  # the first may come just after a job


@dataclasses.dataclass(eq=False, kw_only=True)
class Unwritten:
    """`choice` is the bytes of its plan, which belong under `key`."""

    key: bytes
    choice: bytes
    files: StepFiles
    devices: Sequence[Configured]
    when_written: Callable[[], None]
    has_started: bool = False
    has_ended: anyio.Event = dataclasses.field(default_factory=anyio.Event)


class CacheWriter:
    def __init__(self, cache: Cache, *, spawner: Spawner, errands: Errands, tasks: Tasks) -> None:
        self.cache, self._spawner, self._errands, self._tasks = cache, spawner, errands, tasks
        self._seconds_waited = 0
        self._is_catching_up = False

    @property
    def unwritten(self) -> list[Unwritten]:
        return _unwritten.get(self, [])

    def add(self, unwritten: Unwritten) -> None:
        _write_at_exit()
        unwritten.files.options = msgspec.structs.replace(unwritten.files.options, deadline=math.inf)
        _unwritten.setdefault(self, []).append(unwritten)

    async def hurry(self, key: bytes) -> None:
        """For a compile that is about to look for that plan."""
        for each in [each for each in self.unwritten if each.key == key]:
            await self._wait_for(each)

    def tidy(self) -> None:
        """To be called once a second."""
        self._seconds_waited = self._seconds_waited + 1 if self.unwritten else 0
        is_idle = all(each.seconds_idle >= _CHECKS_UNTIL_IDLE and not each.is_busy for each in self._spawner.processes)
        if self.unwritten and not self._is_catching_up and (is_idle or self._seconds_waited >= _SECONDS_AT_MOST):
            self.catch_up()

    def catch_up(self, then: Callable[[], None] = lambda: None) -> None:
        """One model at a time, since each takes the memory of a load."""

        async def write_all() -> None:
            while self.unwritten:
                await self._wait_for(self.unwritten[0])
            self._is_catching_up = False
            then()

        self._is_catching_up = True
        self._tasks.start(write_all)

    def give_up(self) -> None:
        _unwritten.pop(self, None)

    async def _wait_for(self, unwritten: Unwritten) -> None:
        if not unwritten.has_started:
            unwritten.has_started = True
            self._tasks.start(functools.partial(self._write_and_tell, unwritten))
        await unwritten.has_ended.wait()

    async def _write_and_tell(self, unwritten: Unwritten) -> None:
        is_written = await self.write(unwritten)
        rest = [each for each in _unwritten.pop(self, []) if each is not unwritten]
        if rest:
            _unwritten[self] = rest
        unwritten.has_ended.set()
        if is_written:
            unwritten.when_written()

    async def write(self, unwritten: Unwritten) -> bool:
        """A failure is only a miss for the next compile, and the model goes on as it is."""
        try:
            for device in unwritten.devices:
                await self._save(unwritten.files, device)
        except Error:
            return False
        await in_thread(unwritten.files.keep, self.cache, (unwritten.key, unwritten.choice))
        return True

    async def _save(self, files: StepFiles, device: Configured) -> None:
        """In a worker of its own, which takes the leftovers with it. That also tries whether the files load."""

        async def send(request: to_worker.Prepare, given: Sequence[Descriptor]) -> None:
            await process.call(request, given).result(to_worker.Prepared)

        config, name = device[0], device[0].name
        process = await self._spawner.spawn_worker(config, f"the worker of {name!r}", lambda _: None, self._errands)
        try:
            with self._errands.errand(process):
                await process.call(*device).result(to_worker.Described)
                await files.save(self.cache, name, send, model=0)
                request, held = files.to_load(name, model=0)
                if request.files:
                    await send(request, descriptors(held))
        finally:
            process.kill()


# It outlives a runtime that was never closed, whose event loop may have ended.
_unwritten: dict[CacheWriter, list[Unwritten]] = {}
os.register_at_fork(after_in_child=_unwritten.clear)


class _NoJobs:
    @contextlib.contextmanager
    def errand(self, process: Process, *, can_wait: bool = True) -> Iterator[None]:
        yield


@functools.cache
def _write_at_exit() -> None:
    """Registered late, so that it runs before the handlers of `weakref` and of the libraries that it uses."""

    @atexit.register
    def write() -> None:
        if _unwritten and not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            with contextlib.suppress(RuntimeError):  # before 3.12.3, Python 3.12 starts no thread by now
                anyio.run(_write_with_new_children)


async def _write_with_new_children() -> None:
    async def keep_watch() -> None:
        while True:
            await anyio.sleep(1)
            spawner.tidy()

    async with anyio.create_task_group() as group:
        tasks = Tasks(group)
        spawner = Spawner(group, tasks)
        group.start_soon(keep_watch)
        while _unwritten:
            old, left = _unwritten.popitem()
            writer = CacheWriter(old.cache, spawner=spawner, errands=_NoJobs(), tasks=tasks)
            for each in left:
                await writer.write(each)
        group.cancel_scope.cancel()
    spawner.close()
