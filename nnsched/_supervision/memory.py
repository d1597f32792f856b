"""How much memory the runtime's processes take, with each shared page divided among those that map it."""

import os
from collections.abc import Iterable

from nnsched._os import process as linux

_NOTABLE_CHANGE = 1 << 21  # bytes


class MemoryGauge:
    """The exact figure takes the kernel milliseconds for each process, so `measure` takes it off the event loop.

    `of` adds to that what the process has gained or lost since, which is quick to read.
    """

    def __init__(self) -> None:
        # By process. It is replaced rather than changed, since another thread may be going over it.
        self._measured: dict[int, linux.MemoryUse] = {}

    def of(self, pid: int) -> int:
        if pid not in self._measured:
            self._measured = self._measured | {pid: linux.memory_use(pid)}
        share, resident = self._measured[pid]
        return max(0, share + linux.resident_bytes(pid) - resident)

    def total(self, children: Iterable[int]) -> int:
        return sum(map(self.of, (os.getpid(), *children)))

    def is_stale(self, children: Iterable[int]) -> bool:
        pids = {os.getpid(), *children}
        changes = (abs(linux.resident_bytes(pid) - resident) for pid, (_, resident) in self._measured.items())
        return pids != self._measured.keys() or any(change > _NOTABLE_CHANGE for change in changes)

    def measure_anew(self, pids: Iterable[int]) -> None:
        """Measure these processes, and keep the figures of the others. It blocks."""
        found = {pid: linux.memory_use(pid) for pid in pids}
        self._measured = self._measured | found

    def measure(self, children: Iterable[int]) -> None:
        """Measure this process and these children, and forget any others. It blocks."""
        self._measured = {pid: linux.memory_use(pid) for pid in (os.getpid(), *children)}
