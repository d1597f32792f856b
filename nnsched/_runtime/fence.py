"""One-shot signals that requests can wait for."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Self

import anyio

from nnsched._errors import Error, InvalidRequestError, ResourceExhaustedError, dependency_error, refusal
from nnsched._runtime import descriptors
from nnsched._runtime.loop import Loop

Callback = Callable[[], None]


class Fence:
    """Pending until it is signalled or fails; the first outcome stands. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._done = False
        self._error: BaseException | None = None
        self._callbacks: dict[Callback, None] = {}
        self._fd: int | None = None
        self._signaller: str | None = None  # who signals it, if not the caller
        self._parts: tuple[Fence, ...] = ()  # of a merged fence, while it is pending
        self._execution: int | None = None  # whose end it marks

    def signal(self) -> None:
        """Release all that wait for this fence."""
        self._check_ours()
        self._settle(None)

    def fail(self, error: BaseException) -> None:
        """End all that wait for this fence with a `DependencyError`, whose cause is `error`."""
        self._check_ours()
        if not isinstance(error, BaseException):
            raise InvalidRequestError(f"a fence fails with an exception, not with {error!r}")
        self._settle(error)

    async def wait(self) -> None:
        """Return once it is signalled. Raises `DependencyError` if it has failed."""
        loop, settled = Loop(), anyio.Event()

        def wake() -> None:
            loop.call(settled.set)

        self._subscribe(wake)
        try:
            await settled.wait()
        finally:
            self._unsubscribe(wake)
        if self._error is not None:
            raise dependency_error("the caller", self._error)

    @classmethod
    def merge(cls, *fences: "Fence") -> Self:
        """A fence that is signalled when all of these are, and fails as soon as one does."""
        merged = cls()
        merged._signaller = "its parts"
        parts = merged._parts = tuple(leaves(fences, "Fence.merge"))
        pending = set(parts)
        callbacks: dict[Fence, Callback] = {}

        def watch(part: Fence) -> None:
            def part_settled() -> None:
                pending.discard(part)
                if part._error is not None or not pending:
                    merged._settle(part._error)

            callbacks[part] = part_settled
            part._subscribe(part_settled)

        def let_go() -> None:
            merged._parts = ()
            while callbacks:
                Fence._unsubscribe(*callbacks.popitem())

        for part in parts:
            watch(part)
        if not parts:
            merged._settle(None)
        merged._subscribe(let_go)
        return merged

    def fileno(self) -> int:
        """A descriptor that becomes readable when the fence is signalled or fails.

        Poll it, or send it to another process for `from_fd`, but do not read it. The fence keeps it.
        """
        with self._lock:
            if self._fd is not None:
                return self._fd
            try:
                descriptors.watcher.start()
                fd = descriptors.create()
            except OSError as error:
                raise ResourceExhaustedError(f"cannot make a descriptor for a fence: {error}") from None
            self._adopt(fd)
            if self._done:
                descriptors.settle(fd, failed=self._error is not None)
            elif self._callbacks:
                self._watch()
            return fd

    @classmethod
    def from_fd(cls, fd: int) -> Self:
        """The fence behind another's `fileno()`, which either side may signal. The caller keeps `fd`.

        Any other descriptor that can be polled, such as a pipe or a sync file, is signalled when it is readable.
        """
        fence = cls()
        try:
            descriptors.watcher.start()
            fence._adopt(own := os.dup(fd))
        except (OSError, TypeError) as error:
            raise refusal(f"cannot make a fence from descriptor {fd!r}", error, InvalidRequestError) from None
        if not descriptors.is_eventfd(own):
            fence._signaller = "whoever writes to its descriptor"
        return fence

    def __repr__(self) -> str:
        return f"<Fence {'pending' if not self._poll() else 'signalled' if self._error is None else 'failed'}>"

    def _check_ours(self) -> None:
        if self._signaller:
            raise InvalidRequestError(f"this fence is signalled by {self._signaller}")

    def _adopt(self, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd).atexit = False

    def _watch(self) -> None:
        if self._fd is not None:
            descriptors.watcher.watch(self._fd, self._poll)

    def _poll(self) -> bool:
        """Whether it has settled, here or in another process."""
        if not self._done and self._fd is not None and (state := descriptors.state(self._fd)) != "pending":
            self._record(Error("the fence failed on the other side of its descriptor") if state == "failed" else None)
        return self._done

    def _settle(self, error: BaseException | None) -> None:
        if not self._poll():
            self._record(error, publish=True)

    def _record(self, error: BaseException | None, *, publish: bool = False) -> None:
        with self._lock:
            if self._done:
                return
            self._error, self._done = error, True
            callbacks, self._callbacks = self._callbacks, {}
            if self._fd is not None:
                descriptors.watcher.forget(self._fd)
                if publish:
                    descriptors.settle(self._fd, failed=error is not None)
        for callback in callbacks:
            callback()

    def _subscribe(self, callback: Callback) -> None:
        """Call back once, on whichever thread settles the fence, or now if it has settled."""
        self._poll()
        with self._lock:
            if not self._done:
                self._callbacks[callback] = None
                self._watch()
                return
        callback()

    def _unsubscribe(self, callback: Callback) -> None:
        with self._lock:
            self._callbacks.pop(callback, None)
            if not self._callbacks and self._fd is not None:
                descriptors.watcher.forget(self._fd)


def leaves(fences: Iterable[object], subject: str) -> list[Fence]:
    """The fences that are not signalled yet, with merged ones taken apart so that priority can be lent through them."""
    found: dict[Fence, None] = {}
    for fence in fences:
        if not isinstance(fence, Fence):
            advice = "; pass its .fence" if hasattr(fence, "fence") else ""
            raise InvalidRequestError(f"{subject} takes fences, not {type(fence).__name__}{advice}")
        found.update((part, None) for part in fence._parts or [fence] if not part._poll() or part._error is not None)
    return list(found)
