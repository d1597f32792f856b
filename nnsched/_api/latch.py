"""The state behind a fence: pending, signalled or failed, here or through a descriptor."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection

import anyio

from nnsched._errors import Error
from nnsched._loop import Loop
from nnsched._os import eventfd
from nnsched._os.descriptors import Descriptor

Callback = Callable[[], None]


class Latch:
    """The first outcome stands. Any thread may use it.

    `signaller` says who signals it, if not the caller, and `execution` numbers the one whose end it marks.
    """

    def __init__(self, *, signaller: str | None = None, execution: int | None = None, fd: int | None = None) -> None:
        self.signaller, self.execution = signaller, execution
        self.error: BaseException | None = None
        self.parts: dict[Latch, Callback] = {}  # of a merged one: those that are pending, each with what it will call
        self._lock = threading.RLock()
        self._is_settled = False
        self._callbacks: dict[Callback, None] = {}
        self._descriptor = None if fd is None else Descriptor(fd)

    def join(self, parts: Collection["Latch"]) -> None:
        """It is to be signalled when all of these are, and to fail as soon as one does."""
        self.parts = {part: _PartSettled(self, part) for part in parts}
        if not parts:
            self.settle(None)
        for part, callback in list(self.parts.items()):
            part.subscribe(callback)
            if self._is_settled:
                part.unsubscribe(callback)

    def leaves(self) -> list["Latch"]:
        """Itself or, if it is merged, the pending parts of it that are not."""
        found, seen, remaining = [], {self}, [self]
        while remaining:
            latch = remaining.pop()
            with latch._lock:
                parts = list(latch.parts)
            if not parts:
                found.append(latch)
            remaining += [part for part in reversed(parts) if part not in seen]
            seen.update(parts)
        return found

    def fileno(self) -> int:
        with self._lock:
            if self._descriptor is None:
                eventfd.watcher.start()
                self._descriptor = Descriptor(eventfd.create())
                if self._is_settled:
                    eventfd.settle(self._descriptor.fileno(), failed=self.error is not None)
                elif self._callbacks:
                    self._watch()
            return self._descriptor.fileno()

    def poll(self) -> bool:
        """Whether it has settled, here or in another process."""
        if not self._is_settled and self._descriptor:
            state = eventfd.state(self.fileno())
            if state == "failed":
                self._record(Error("the fence failed on the other side of its descriptor"))
            elif state != "pending":
                self._record(None)
        return self._is_settled

    def settle(self, error: BaseException | None) -> None:
        if not self.poll():
            self._record(error, publish=True)

    def subscribe(self, callback: Callback) -> None:
        """Call back once, on whichever thread settles it, or now if it has settled."""
        self.poll()
        with self._lock:
            if not self._is_settled:
                self._callbacks[callback] = None
                self._watch()
                return
        callback()

    def unsubscribe(self, callback: Callback) -> None:
        with self._lock:
            self._callbacks.pop(callback, None)
            if not self._callbacks and self._descriptor:
                eventfd.watcher.forget(self._descriptor.fileno())

    async def wait(self) -> None:
        """Until it has settled, either way."""
        loop, settled = Loop(), anyio.Event()
        wake = functools.partial(loop.call, settled.set)
        self.subscribe(wake)
        try:
            await settled.wait()
        finally:
            self.unsubscribe(wake)

    def _watch(self) -> None:
        if self._descriptor:
            eventfd.watcher.watch(self._descriptor.fileno(), self.poll)

    def _record(self, error: BaseException | None, *, publish: bool = False) -> None:
        # Merged latches are settled from this loop. They may be nested too deeply for a call from each to the next.
        callbacks = collections.deque(self._mark(error, publish=publish))
        while callbacks:
            callback = callbacks.popleft()
            if isinstance(callback, _PartSettled):
                callbacks += callback.whole._lose_part(callback.part)
            else:
                callback()

    def _lose_part(self, part: "Latch") -> list[Callback]:
        """That has settled. Gives the callbacks that are due."""
        with self._lock:
            if part.error is None:  # one that has failed stays, so that no other thread finds all the parts gone
                self.parts.pop(part, None)
            is_decided = part.error is not None or not self.parts
        return self._mark(part.error, publish=True) if is_decided else []

    def _mark(self, error: BaseException | None, *, publish: bool) -> list[Callback]:
        """As settled, unless it is already. Gives the callbacks that are due."""
        with self._lock:
            if self._is_settled:
                return []
            self.error, self._is_settled = error, True
            callbacks, self._callbacks = self._callbacks, {}
            parts, self.parts = self.parts, {}
            if self._descriptor:
                eventfd.watcher.forget(self._descriptor.fileno())
                if publish:
                    eventfd.settle(self._descriptor.fileno(), failed=error is not None)
        for part, callback in parts.items():
            part.unsubscribe(callback)
        return list(callbacks)


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class _PartSettled:
    """The callback by which a merged latch hears of one of its parts."""

    whole: Latch
    part: Latch

    def __call__(self) -> None:
        for callback in self.whole._lose_part(self.part):
            callback()
