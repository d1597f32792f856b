"""The signals of a process that runs functions. An abort reaches the main thread by one, as Ctrl-C would."""

import contextlib
import fcntl
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_ABORT = signal.SIGRTMAX - 2  # libraries take SIGINT, SIGALRM and SIGUSR1 for themselves
_SIGNAL_INTERVAL = 0.002
# Each is one call. A signal may be handled late, so it counts only while these are the same.
_running: object | None = None
_aborted: object | None = None


class Interrupted(KeyboardInterrupt):
    """Like its base, it passes `except Exception`, and ends an event loop."""


@functools.cache
def install() -> None:
    signal.signal(_ABORT, _raise_once)
    # A worker is not in its terminal's foreground group, so under `stty tostop` printing would stop it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    _let_forks_be_terminated()
    _take_children_along()


def interruptibly(code: Callable[[], Any]) -> Any:
    """`Interrupted` can come only from inside this call."""
    global _running
    try:
        _running = object()
        return code()
    finally:
        _running = None


def interrupt() -> None:
    """From another thread. A signal that comes just before a sleep does not end it, so each call sends one."""
    global _aborted
    call = _running
    if call is not None:
        _aborted = call
        signal.pthread_kill(threading.main_thread().ident or 0, _ABORT)


@contextlib.contextmanager
def interrupted_at(deadline: float) -> Iterator[None]:
    """For code that no abort reaches. `deadline` is on `time.monotonic()`."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(min(max(deadline - time.monotonic(), _SIGNAL_INTERVAL), threading.TIMEOUT_MAX)):
            interrupt()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def _raise_once(number: int, frame: FrameType | None) -> None:
    """So that the function's `finally` blocks can run to their ends."""
    global _running
    if _running is not None and _running is _aborted:
        _running = None
        raise Interrupted("nobody waits for this call any more")


def _let_forks_be_terminated() -> None:
    """A worker outlives SIGTERM, by which `multiprocessing` ends its children. It may send one just after the fork."""

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def restore() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _take_children_along() -> None:
    """Has the kernel kill what the functions have started when this process ends, however it does.

    Either end of the pipe signals this process's group when the other closes.
    """
    os.setpgid(0, 0)
    ends = list(os.pipe())
    for fd in ends:
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)

    def let_go() -> None:
        while ends:
            os.close(ends.pop())

    os.register_at_fork(after_in_child=let_go)
