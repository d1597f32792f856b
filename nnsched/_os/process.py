"""What a process can do to its children, and to itself. None of it needs privileges.

What only tunes or measures may be refused, by a sandbox or by a C library such as musl, and is then done without.
"""

import contextlib
import ctypes
import errno
import os
import platform
import resource
import signal
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nnsched._errors import UnsupportedError
from nnsched._os import libc

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # system calls this new have one number on all processors
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Python and most C libraries have no wrapper for it.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}
# From Linux 6.12, a thread that wakes takes the core at once from one with a longer slice. The default is at most 3 ms,
# but with little more than that, one wake in ten still waited for the next tick. Much more, and two workers that land
# on one core would hold each other up for as long.
_SLICE_NS = 8_000_000


def open_pidfd(pid: int) -> int:
    """It becomes readable when the process has ended, and never comes to mean another."""
    return libc.call("syscall", _PIDFD_OPEN, pid, 0)


def send_signal(pidfd: int, number: int) -> None:
    """Nothing happens if the process has ended."""
    with contextlib.suppress(ProcessLookupError):
        libc.call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, None, 0)


def check_kernel() -> None:
    """For the two things that nnsched cannot do without."""
    if not os.path.isdir("/proc/self/fd"):
        raise UnsupportedError("there is no /proc/self/fd, by which nnsched hands files to engines; mount /proc")
    try:
        with open(open_pidfd(os.getpid()), "rb", buffering=0) as own:
            send_signal(own.fileno(), 0)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        raise UnsupportedError(
            f"this kernel or sandbox has no pidfd ({error.strerror}), by which nnsched watches and pauses its workers; "
            "it needs Linux 5.3 or later, and a seccomp profile that allows pidfd_open and pidfd_send_signal"
        ) from None


def set_stopped(pidfd: int, stopped: bool) -> None:
    send_signal(pidfd, signal.SIGSTOP if stopped else signal.SIGCONT)


def kill(pidfd: int) -> None:
    send_signal(pidfd, signal.SIGKILL)


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    return False


def resident_bytes(pid: int) -> int:
    """0 if it has gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * resource.getpagesize()
    return 0


class MemoryUse(NamedTuple):
    """In bytes. `proportional` divides each shared page among the processes that map it."""

    proportional: int
    resident: int


def memory_use(pid: int) -> MemoryUse:
    """Zeros if it has gone. Both come from one walk of its pages: `resident_bytes` lags while memory is unmapped."""
    with contextlib.suppress(OSError, IndexError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
        return MemoryUse(*(int(text.partition(field)[2].split()[0]) << 10 for field in (b"\nPss:", b"\nRss:")))
    return MemoryUse(0, 0)


def keep_freed_memory(most: int = 1 << 25) -> None:
    """Up to `most` bytes of blocks under 32 MB, for reuse. A new page costs more than filling it does."""
    for setting, size in (_M_TRIM_THRESHOLD, most), (_M_MMAP_THRESHOLD, 1 << 25):
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(setting, size)


def give_back_freed_memory() -> None:
    """glibc keeps what was freed for later. Other C libraries return it by themselves, and lack this call."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _threads() -> list[int]:
    """Those of this process, or none if they cannot be listed."""
    with contextlib.suppress(OSError):
        return list(map(int, os.listdir("/proc/self/task")))
    return []


def has_one_thread() -> bool:
    return len(_threads()) == 1


def cpu_seconds(pid: int) -> float | None:
    """None if it has gone, or if that cannot be told."""
    with contextlib.suppress(OSError):
        return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives
    return None


def outlive_sigterm() -> None:
    """With a handler, because the programs that an engine starts would inherit a signal that is blocked or ignored."""
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def die_with_parent() -> None:
    """To be exact, with the thread that started this process."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Those among its descendants. A container may have no init that would reap them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def be_first_to_die_for_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def allow_all_descriptors() -> None:
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextlib.contextmanager
def growth_limited(more: int) -> Iterator[None]:
    """Allocations fail once the process has so many bytes more than it has now."""
    with contextlib.ExitStack() as limited:
        with contextlib.suppress(OSError, ValueError, IndexError):
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            cap = more + int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (cap if soft < 0 else min(cap, soft), hard))
            limited.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
        yield


def keep_to(cores: Iterable[int]) -> None:
    """For every thread so far. Those that start later inherit it. The user has asked for this, so it may raise."""
    for thread in _threads() or [0]:
        with contextlib.suppress(ProcessLookupError):  # that thread has ended
            os.sched_setaffinity(thread, cores)


def give_way() -> None:
    """Has the kernel favour the caller's event loop. For every thread so far; those that start later inherit it.

    The worker also does not take a core when it wakes. Otherwise a job that is resumed would hold up the
    delivery of the very result that it was paused for.
    """
    number = _SCHED_SETATTR.get(platform.machine())
    if number is None:
        return
    with contextlib.suppress(OSError):  # musl's always fails
        if os.sched_getscheduler(0) != os.SCHED_OTHER:
            return
    with contextlib.suppress(OSError):
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, nice, 0, _SLICE_NS, 0, 0)
        for thread in _threads() or [0]:
            ctypes.CDLL(None).syscall(number, thread, attributes, 0)
