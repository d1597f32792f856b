"""An event loop on a thread of its own, which any thread may call into."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from nnsched._errors import ClosedError, Error, ResourceExhaustedError, WrongLoopError
from nnsched._loop import Tasks

_Started = tuple[BlockingPortal, asyncio.AbstractEventLoop, Tasks]
_THREAD = "nnsched"
_NOT_STARTED = (
    "the runtime has not been started; use `with nnsched.BlockingRuntime() as runtime:`, or `runtime.start()`"
)


class _Outcome:
    """It is handed over once. An error that a future kept would keep the frames that it is raised through."""

    def __init__(self, value: Any, error: Error | None = None) -> None:
        self._value, self._error = value, error

    def take(self) -> Any:
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            self._value = self._error = None


class Portal:
    tasks: Tasks  # for code that is on the loop

    def __init__(self) -> None:
        self._portal: BlockingPortal | None = None
        self._has_opened = False
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._pid = os.getpid()

    def open(self, start: Callable[[], Awaitable[object]], stop: Callable[[], Awaitable[None]]) -> None:
        """`start` is called on the loop now, and `stop` when this is closed.

        Nothing closes it as the program exits, since the program's own `atexit` handlers may still make requests. The
        kernel ends the children then.
        """
        if self._portal is None:
            self._pid = os.getpid()
        self.check_process()
        with self._lock, contextlib.ExitStack() as cleanup:
            portal, loop, tasks = _start_thread(cleanup)
            portal.call(start)
            # Only now: a second `start` is refused, and must leave the loop of the first in place.
            self._loop, self.tasks = loop, tasks
            cleanup.callback(portal.call, stop)
            self._portal, self._cleanup, self._has_opened = portal, cleanup.pop_all(), True

    def close(self) -> None:
        # A forked child is leaving the `with` block, and the parent goes on. Or Python has frozen the loop's thread.
        if os.getpid() != self._pid or sys.is_finalizing():
            return
        with self._lock:
            self._portal = None
            self._cleanup.close()

    def check_started(self) -> None:
        if not self._has_opened:
            raise ClosedError(_NOT_STARTED)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise WrongLoopError("this runtime belongs to another process; a forked child must start its own")

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In a task, so it may be a coroutine function. On Ctrl-C that is cancelled."""
        started = self._start([functools.partial(function, *arguments, **options)])
        try:
            return started.result().take()
        finally:
            # A call whose result had just come is not cancelled, but goes on at the loop's next turn. When this
            # returns, it is to have had all the effects that it will ever have.
            if started.cancel():
                with contextlib.suppress(ClosedError):
                    self._start([anyio.lowlevel.checkpoint]).result()

    def call_soon(self, function: Callable[[], None]) -> None:
        """In a fraction of the time that a task takes to start."""
        self._check_callable()
        with self._lock:
            self._open_portal()
            self._loop.call_soon_threadsafe(function)

    def _start(self, calls: list[Callable[[], Any]]) -> concurrent.futures.Future[_Outcome]:
        self._check_callable()
        with self._lock:
            return self._open_portal().start_task_soon(_outcome_of, calls)

    def _check_callable(self) -> None:
        self.check_process()
        self.check_started()
        if asyncio._get_running_loop() is self._loop:
            raise WrongLoopError("a BlockingRuntime cannot be called on its own thread, as by a placement or a logger")
        if sys.is_finalizing():
            raise ClosedError("the runtime is closed, as Python is shutting down")

    def _open_portal(self) -> BlockingPortal:
        """Under the lock, so that no call is sent to a loop that is ending."""
        if self._portal is None:
            raise ClosedError("the runtime is closed")
        return self._portal


def is_on_a_runtimes_thread() -> bool:
    return threading.current_thread().name == _THREAD


async def _outcome_of(calls: list[Callable[[], Any]]) -> _Outcome:
    """The one call is taken out of its list, so that nothing holds its arguments while it waits."""
    try:
        value = calls.pop()()
        return _Outcome(await value if inspect.iscoroutine(value) else value)
    except Error as error:
        return _Outcome(None, error)


def _start_thread(cleanup: contextlib.ExitStack) -> _Started:
    """anyio's own waits for its thread when it is collected, which hangs a forked child as it exits."""
    started: concurrent.futures.Future[_Started] = concurrent.futures.Future()

    async def serve() -> None:
        async with BlockingPortal() as portal, anyio.create_task_group() as group:
            started.set_result((portal, asyncio.get_running_loop(), Tasks(group)))
            await portal.sleep_until_stopped()
            group.cancel_scope.cancel()

    def run() -> None:
        try:
            anyio.run(serve)
        except OSError as error:
            started.set_exception(ResourceExhaustedError(f"cannot start an event loop: {error}"))

    thread = threading.Thread(target=run, name=_THREAD, daemon=True)
    thread.start()
    portal = started.result()[0]
    cleanup.callback(thread.join)
    cleanup.callback(portal.call, portal.stop, True)
    return started.result()
