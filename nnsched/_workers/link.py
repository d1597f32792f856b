"""One worker as the event loop sees it."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

from nnsched._memory.pool import Segment
from nnsched._workers import messages
from nnsched._workers.process import Process


class WorkerLink:
    """Sends a worker its jobs, and each segment once, and pauses it."""

    def __init__(
        self, device: str, lane: int, process: Process, can_abort: bool, call_soon: Callable[[Callable[[], None]], None]
    ) -> None:
        self.device, self.lane = device, lane
        self.process, self.can_abort = process, can_abort
        self._call_soon = call_soon
        self._mapped: dict[int, weakref.finalize[..., Segment]] = {}
        self._paused = False
        self._needed = 0
        self.has_worked = False
        self.aborted_at = 0.0  # its processor time then

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._apply_pause()

    @contextlib.contextmanager
    def kept_awake(self) -> Iterator[None]:
        """For a compile or a copy, which would otherwise wait for as long as the worker's job is starved."""
        self._needed += 1
        self._apply_pause()
        try:
            yield
        finally:
            self._needed -= 1
            self._apply_pause()

    def _apply_pause(self) -> None:
        self.process.pause(self._paused and not self._needed)

    def send(self, request: messages.Run | messages.Store, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if segment.id not in self._mapped:
                self._map(segment)
        self.process.jobs.send(request)

    def _map(self, segment: Segment) -> None:
        number = segment.id
        self.process.jobs.send(messages.Map(number, segment.writable), [segment])
        self._mapped[number] = weakref.finalize(segment, self._call_soon, lambda: self._unmap(number))
        self._mapped[number].atexit = False

    def _unmap(self, number: int) -> None:
        if self._mapped.pop(number, None):
            self.process.jobs.send(messages.Unmap(number))

    def drop_with(self, owner: object, buffer: int) -> None:
        """Have the worker free a buffer when `owner` goes."""
        process = self.process
        drop = weakref.finalize(owner, self._call_soon, lambda: process.control.send(messages.Drop(buffer)))
        drop.atexit = False

    def forget_segments(self) -> None:
        while self._mapped:
            self._mapped.popitem()[1].detach()
