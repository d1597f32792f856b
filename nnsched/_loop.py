"""What anyio leaves to its back ends: calls from other threads, a task with no parent, and the cheapest wait."""

import asyncio
import collections
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

from nnsched._errors import WrongLoopError

Value = TypeVar("Value")

WRONG_LOOP = "this Runtime belongs to another thread, event loop or process; BlockingRuntime serves any thread"
_forks = 0  # a forked child keeps its thread's number and its loop, and comparing this is cheaper than `getpid`


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class Waiter(Protocol):
    """For one task to await. It is `done` too if that task has been cancelled."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def __await__(self) -> Generator[Any, None, object]: ...


class _TrioWaiter:
    def __init__(self) -> None:
        self._event = anyio.Event()

    def done(self) -> bool:
        return self._event.is_set()

    def set_result(self, result: None, /) -> None:
        self._event.set()

    def __await__(self) -> Generator[Any, None, object]:
        return self._event.wait().__await__()


class Loop:
    """The event loop that is running where this is built."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._forks = _forks
        self._asyncio = asyncio._get_running_loop()
        trio = sys.modules.get("trio")
        self._trio: Any = trio if trio and trio.lowlevel.in_trio_task() else None
        self.is_trio = self._trio is not None
        self.waiter: Callable[[], Waiter] = _TrioWaiter if self._trio else asyncio.Future
        if self._trio:
            self._schedule = self._trio.lowlevel.current_trio_token().run_sync_soon
            self.time: Callable[[], float] = self._trio.current_time
        else:
            self._schedule = asyncio.get_running_loop().call_soon_threadsafe
            self.time = asyncio.get_running_loop().time

    def is_current(self) -> bool:
        # A notebook's synchronous cell may run on the loop's thread while the loop is paused.
        same_loop = asyncio._get_running_loop() in (self._asyncio, None)
        return same_loop and threading.get_ident() == self._thread and _forks == self._forks

    def check(self) -> None:
        if not self.is_current():
            raise WrongLoopError(WRONG_LOOP)

    def call_soon(self, function: Callable[[], None]) -> None:
        """From any thread or finaliser. Does nothing once the loop has ended."""
        with contextlib.suppress(RuntimeError):
            self._schedule(function)

    def call(self, function: Callable[[], None]) -> None:
        """At once if this is the loop, and otherwise soon."""
        if self.is_current():
            function()
        else:
            self.call_soon(function)

    def start_detached(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """The task is cancelled if the loop ends first."""
        if self._trio:
            self._trio.lowlevel.spawn_system_task(function, name="nnsched")
        else:
            self._task = asyncio.get_running_loop().create_task(function(), name="nnsched")


class Alarm:
    """Calls `ring` on the loop, while `run` is running. On asyncio a timer costs a third of what waking a task does."""

    def __init__(self, loop: Loop, ring: Callable[[], None]) -> None:
        self._loop, self._ring = loop, ring
        self._asyncio = None if loop.is_trio else asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._scope: anyio.CancelScope | None = None  # while it runs
        self._moment = math.inf

    def set(self, moment: float) -> None:
        """In place of any earlier setting. The moment is on `time.monotonic()`."""
        self._moment = moment
        if self._timer:
            self._timer.cancel()
        if self._scope is None:
            return
        seconds = moment - time.monotonic()
        if self._asyncio is None:
            self._scope.deadline = self._loop.time() + seconds
        elif seconds < math.inf:
            self._timer = self._asyncio.call_later(seconds, self._ring)

    async def run(self) -> None:
        try:
            while True:
                with anyio.CancelScope() as self._scope:
                    self.set(self._moment)
                    await anyio.sleep_forever()
                self._moment = math.inf
                self._ring()
        finally:
            self._scope = None
            self.set(math.inf)


async def in_thread(function: Callable[..., Value], *arguments: Any, abandon_on_cancel: bool = False) -> Value:
    """With a limiter of its own, since the application's blocking calls may fill anyio's default one."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=abandon_on_cancel, limiter=limiter)


class LateScope:
    """A cancel scope that a plain callback can make, and cancel, before the task that enters it has started."""

    def __init__(self) -> None:
        self.cancel_called = False
        self._scope: anyio.CancelScope | None = None

    def open(self) -> anyio.CancelScope:
        self._scope = anyio.CancelScope()
        if self.cancel_called:
            self._scope.cancel()
        return self._scope

    def cancel(self) -> None:
        self.cancel_called = True
        if self._scope:
            self._scope.cancel()


class Tasks:
    """Starts tasks for code that may be running in a plain callback, from which anyio cannot."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._waiting: collections.deque[Callable[[], Coroutine[Any, Any, None]]] = collections.deque()
        self._arrived = anyio.Event()
        tasks.start_soon(self._serve, tasks)

    def start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._waiting.append(work)
        self._arrived.set()

    async def _serve(self, tasks: TaskGroup) -> None:
        while True:
            await self._arrived.wait()
            self._arrived = anyio.Event()
            while self._waiting:
                tasks.start_soon(self._waiting.popleft())
