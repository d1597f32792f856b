"""Fences as descriptors.

A fence is an eventfd that nobody reads. Signalling writes 1. Failing writes the largest count, which leaves it
readable but not writable. So `poll` tells the three states apart in any process, and since a write that would
overflow is refused, the first outcome stands.
"""

import contextlib
import os
import select
import threading
from collections.abc import Callable
from typing import Literal

_FULL = 2**64 - 2


def create() -> int:
    return os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)


def is_eventfd(fd: int) -> bool:
    return os.readlink(f"/proc/self/fd/{fd}") == "anon_inode:[eventfd]"


def state(fd: int) -> Literal["pending", "signalled", "failed"]:
    """Any other descriptor is signalled when readable, and has failed if it hangs up first."""
    poll = select.poll()
    poll.register(fd, select.POLLIN | select.POLLOUT)
    flags = sum(flags for _, flags in poll.poll(0))
    if flags & select.POLLIN:
        return "failed" if not flags & select.POLLOUT and is_eventfd(fd) else "signalled"
    return "failed" if flags & (select.POLLHUP | select.POLLERR) else "pending"


def settle(fd: int, *, failed: bool) -> None:
    with contextlib.suppress(BlockingIOError):
        os.eventfd_write(fd, _FULL if failed else 1)


class _Watcher:
    """One thread for the whole process, since a fence belongs to no event loop. It starts on first use."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._epoll: "select.epoll | None" = None  # noqa: UP037  (gevent removes that name)
        self._callbacks: dict[int, Callable[[], object]] = {}

    def start(self) -> None:
        """It takes a descriptor, so this comes where running out of them can be reported."""
        with self._lock:
            if self._epoll is None:
                self._epoll = select.epoll()
                threading.Thread(target=self._serve, args=(self._epoll,), name="nnsched-fences", daemon=True).start()

    def watch(self, fd: int, callback: Callable[[], object]) -> None:
        """Call back, on the watcher's thread, for as long as `fd` is readable and watched."""
        with self._lock:
            self.start()  # in a forked child, it has not been
            assert self._epoll is not None
            if fd not in self._callbacks:
                self._callbacks[fd] = callback
                self._epoll.register(fd, select.EPOLLIN)

    def forget(self, fd: int) -> None:
        with self._lock:
            if self._epoll is not None and fd in self._callbacks:
                self._epoll.unregister(fd)
                del self._callbacks[fd]

    def _serve(self, epoll: select.epoll) -> None:
        while True:
            for fd, _ in epoll.poll():
                self._callbacks.get(fd, lambda: None)()


watcher = _Watcher()
os.register_at_fork(after_in_child=watcher.reset)
