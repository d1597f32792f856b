"""Stops the processes that are starting or compiling for as long as an urgent job runs."""

import contextlib
import math
import time
from collections.abc import Iterator

import anyio

from nnsched._workers.process import Process

# Urgent work that never lets up must not starve a compile. After a second of it, the compile gets a turn.
_WINDOW, _MOST_HUSHED, _TURN = 1.0, 0.9, 0.25


class Courtesy:
    def __init__(self) -> None:
        self._urgent: dict[int, Process] = {}  # by job
        self._guests: list[Process] = []
        self._arrived = anyio.Event()
        self._guests_turn = False
        self._since, self._last, self._busy = 0.0, -math.inf, 0.0

    def is_quiet(self) -> bool:
        """Whether no urgent job has run lately."""
        return not self._urgent and time.monotonic() - self._last > _WINDOW

    def job_started(self, job: int, process: Process, now: float) -> None:
        if not self._urgent:
            self._since = now
        self._urgent[job] = process
        self._apply()

    def job_ended(self, job: int, now: float) -> None:
        if self._urgent.pop(job, None):
            if not self._urgent:
                self._busy, self._last = self._busy + now - self._since, now
            self._apply()

    @contextlib.contextmanager
    def guest(self, process: Process) -> Iterator[None]:
        self._guests.append(process)
        self._arrived.set()
        self._apply()
        try:
            yield
        finally:
            self._guests.remove(process)
            if process not in self._guests:
                process.hush(False)

    async def give_turns(self) -> None:
        while True:
            if not self._guests:
                self._arrived = anyio.Event()
                await self._arrived.wait()
            before = self._busy_seconds()
            await anyio.sleep(_WINDOW)
            if self._busy_seconds() - before > _MOST_HUSHED * _WINDOW:
                self._guests_turn = True
                self._apply()
                await anyio.sleep(_TURN)
                self._guests_turn = False
                self._apply()

    def _busy_seconds(self) -> float:
        return self._busy + (time.monotonic() - self._since if self._urgent else 0.0)

    def _apply(self) -> None:
        for guest in self._guests:
            guest.hush(bool(self._urgent) and not self._guests_turn and guest not in self._urgent.values())
