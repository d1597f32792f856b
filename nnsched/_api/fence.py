"""One-shot signals that requests can wait for."""

import os
from collections.abc import Iterable
from typing import Self

from nnsched._api.latch import Latch
from nnsched._errors import InvalidRequestError, ResourceExhaustedError, dependency_error, refusal
from nnsched._os import eventfd


class Fence:
    """A signal that is given once. Pass it in a request's `wait_for`.

    It is pending until it is signalled or fails. The first outcome stands, and later calls are ignored. Any thread may
    use it. You cannot signal or fail an execution's fence, or a merged one: that is an `InvalidRequestError`.
    """

    def __init__(self) -> None:
        self._latch = Latch()

    def signal(self) -> None:
        """Release all that wait for this fence."""
        self._check_ours()
        self._latch.settle(None)

    def fail(self, error: BaseException) -> None:
        """End all that wait for this fence with a `DependencyError`, whose cause is `error`."""
        self._check_ours()
        if not isinstance(error, BaseException):
            raise InvalidRequestError(f"a fence fails with an exception, not with {error!r}")
        self._latch.settle(error)

    async def wait(self) -> None:
        """Return once it is signalled. Raises `DependencyError` if it has failed."""
        await self._latch.wait()
        if self._latch.error is not None:
            raise dependency_error("the caller", self._latch.error)

    @classmethod
    def merge(cls, *fences: "Fence") -> Self:
        """A fence that is signalled when all of these are, and fails as soon as one does."""
        merged = cls()
        merged._latch = Latch(signaller="its parts")
        merged._latch.join(_latches(fences, "Fence.merge"))
        return merged

    def fileno(self) -> int:
        """Return an eventfd that becomes readable when the fence is signalled or fails.

        Poll it, or send it to another process for `from_fd`, but do not read or close it.
        """
        try:
            return self._latch.fileno()
        except OSError as error:
            raise ResourceExhaustedError(f"cannot make a descriptor for a fence: {error}") from None

    @classmethod
    def from_fd(cls, fd: int) -> Self:
        """Make a fence from a descriptor. The caller keeps `fd`, and may close it.

        From another fence's `fileno()` it gives that same fence, which either side may signal or fail. The exception
        itself does not cross, and neither side notices if the other dies.

        From any other descriptor that can be polled, such as a pipe or a sync file, it gives a fence that is signalled
        when that is readable, and fails if that hangs up first.
        """
        try:
            eventfd.watcher.start()
            own = os.dup(fd)
        except (OSError, TypeError) as error:
            raise refusal(f"cannot make a fence from descriptor {fd!r}", error, InvalidRequestError) from None
        fence = cls()
        fence._latch = Latch(signaller=None if eventfd.is_eventfd(own) else "whoever writes to its descriptor", fd=own)
        return fence

    def __repr__(self) -> str:
        if not self._latch.poll():
            return "<Fence pending>"
        return "<Fence signalled>" if self._latch.error is None else "<Fence failed>"

    def _check_ours(self) -> None:
        if self._latch.signaller:
            raise InvalidRequestError(f"this fence is signalled by {self._latch.signaller}")


def fence_for(latch: Latch) -> Fence:
    fence = Fence.__new__(Fence)
    fence._latch = latch
    return fence


def _latches(fences: Iterable[object], subject: str) -> list[Latch]:
    latches = []
    for fence in fences:
        if not isinstance(fence, Fence):
            advice = "; pass its .fence" if hasattr(fence, "fence") else ""
            raise InvalidRequestError(f"{subject} takes fences, not {type(fence).__name__}{advice}")
        latches.append(fence._latch)
    return latches


def unsignalled(fences: Iterable[object], subject: str) -> list[Latch]:
    """The latches among these fences that a request has to wait for, or that have failed.

    Merged fences are taken apart, so that the scheduler sees the executions in them, and can hurry those.
    """
    leaves = dict.fromkeys(leaf for latch in _latches(fences, subject) for leaf in latch.leaves())
    return [leaf for leaf in leaves if not leaf.poll() or leaf.error is not None]
