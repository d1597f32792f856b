"""Has the kernel weigh this process, and all that it starts, against the rest of the machine.

The kernel divides the cores among control groups first. In the top group it divides them among sessions, which it calls
autogroups. Only inside one of those does a nice value count.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import Literal, NamedTuple

from nnsched._options import Priority
from nnsched._os import machine, process_table, scopes

# Either way, low is about a hundredth of the usual weight, and high ten times it.
_NICE = {Priority.LOW: 19, Priority.HIGH: -10}
_CPU_WEIGHT = {Priority.LOW: 1, Priority.HIGH: 1000}
_NICE_UNDER_SCHED_IDLE = 20  # as that weighs less than any nice value
_SECONDS_TO_RETRY = 2
_ROOT = Path("/")

Mechanism = Literal["scope", "cgroup", "autogroup", "nice", "none"]


class Rank(NamedTuple):
    """`shortfall` says in what way it is less than was asked for."""

    mechanism: Mechanism
    shortfall: str | None = None


def _policy() -> int:
    with contextlib.suppress(OSError):  # musl's always fails
        return os.sched_getscheduler(0) & ~os.SCHED_RESET_ON_FORK
    return os.SCHED_OTHER


def niceness() -> int:
    if _policy() == os.SCHED_IDLE:
        return _NICE_UNDER_SCHED_IDLE
    with contextlib.suppress(OSError):
        return os.getpriority(os.PRIO_PROCESS, 0)
    return 0


def weigh(priority: Priority, *, server: int | None = None, may_renice: bool = True, root: Path = _ROOT) -> Rank:
    """By the best means that there is. `server` is the pid of the process whose workers it competes with."""
    if priority > Priority.LOW and niceness() > 0:
        return Rank("nice", "it was started with nice, which stays in force")
    if priority is Priority.MEDIUM:
        return Rank("none")
    if _policy() in (os.SCHED_FIFO, os.SCHED_RR):
        return Rank("none", "it has a real-time policy, which no weight lowers" if priority is Priority.LOW else None)
    group = _cpu_group(root)
    if group and _is_weighed_already(group, priority):
        return Rank("cgroup")
    top = scopes.enter(_CPU_WEIGHT[priority], root)
    if top is not None:
        servers_group = scopes.group_of(server, root) if server else None
        if servers_group and not servers_group.startswith(f"{top}/"):
            return Rank("scope", f"its weight counts only inside {top.rpartition('/')[2]}, and the server is outside")
        return Rank("scope")
    has_autogroups = not group and machine.setting(root / "proc/sys/kernel/sched_autogroup_enabled") == "1"
    is_own_session = has_autogroups and _has_the_session_to_itself()
    if is_own_session and _set_autogroup(_NICE[priority], root):
        return Rank("autogroup")
    if may_renice and not _renice(_NICE[priority]):
        needed = "root or CAP_SYS_NICE" if priority is Priority.HIGH else "setpriority, which is refused here"
        return Rank("none", f"its own work is not weighed, as that takes {needed}")
    if group:
        advice = f"give that a weight, such as CPUWeight={_CPU_WEIGHT[priority]} in its unit"
        return Rank("nice", f"it has only nice, which counts only inside its control group; {advice}")
    if has_autogroups:
        advice = "its autogroup could not be set" if is_own_session else "start it with `setsid -w nnsched exec`"
        return Rank("nice", f"it has only nice, which counts only inside its session; {advice}")
    return Rank("nice")


def _cpu_group(root: Path) -> Path | None:
    """The nearest group that the CPU controller weighs, or None for the top one, which a container never sees."""
    for version, folder in machine.control_groups(root, "cpu"):
        # In version 1 the top group has shares too, and is told by a file that no other has.
        is_top = version == "cgroup" and os.path.exists(folder / "release_agent")
        if os.path.exists(folder / ("cpu.weight" if version == "cgroup2" else "cpu.shares")) and not is_top:
            return folder
    return None


def _is_weighed_already(group: Path, priority: Priority) -> bool:
    weight, wanted = machine.setting(group / "cpu.weight"), _CPU_WEIGHT[priority]
    return weight.isdecimal() and (int(weight) <= wanted if priority is Priority.LOW else int(weight) >= wanted)


def _has_the_session_to_itself() -> bool:
    """A shell that ends with `exec` hands its session on, with its terminal and whatever it has started."""
    own = process_table.entry(os.getpid())
    if own is None or own.has_terminal or process_table.session(own.pid) != own.pid:
        return False
    return all(process_table.session(pid) != own.pid for pid in process_table.pids() - {own.pid})


def _set_autogroup(nice: int, root: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_RETRY
    while True:
        try:
            (root / "proc/self/autogroup").write_text(str(nice))
        except OSError as error:
            # Without privilege, the kernel takes one such write in 100 ms from the whole machine.
            if not isinstance(error, BlockingIOError) or time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        else:
            return True


def _renice(nice: int) -> bool:
    """One that the user has set further in the same direction stays."""
    with contextlib.suppress(OSError):
        if not os.getpriority(os.PRIO_PROCESS, 0) <= nice < 0:
            os.setpriority(os.PRIO_PROCESS, 0, nice)
        return True
    return False
