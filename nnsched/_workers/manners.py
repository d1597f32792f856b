"""Tells the kernel that a CPU worker should give way to the caller's event loop. It needs no privileges."""

import ctypes
import os
import platform
import struct

# Python and most C libraries have no wrapper for it.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}
# From Linux 6.12, a thread that wakes takes the core at once from one with a longer slice. The default is at most 3 ms.
_SLICE_NS = 3_100_000


def give_way() -> None:
    """For every thread so far. Those that the engine starts inherit it.

    The worker also does not take a core when it wakes. Otherwise a job that is resumed would
    hold up the delivery of the very result that it was paused for.
    """
    number = _SCHED_SETATTR.get(platform.machine())
    if number is None or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, os.getpriority(os.PRIO_PROCESS, 0), 0, _SLICE_NS, 0, 0)
    for thread in os.listdir("/proc/self/task"):
        # A sandbox may refuse, which costs only latency.
        ctypes.CDLL(None).syscall(number, int(thread), attributes, 0)
