"""Has systemd move this process to a scope of its own, which is a control group, with a weight.

A weight ranks a group only among its siblings. So the scope goes at the top of what its manager rules: the machine for
root, and otherwise the user's own desktop and services.
"""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

from nnsched._os import machine

# A process in a scope, such as a terminal's. One in a service stays there, or systemd could not stop it with its unit.
_IN_A_SCOPE = r"(?P<manager>(?:/[^/]+\.slice)+/user@(?P<user>\d+)\.service)?(?:/[^/]+\.slice)*/(?!init\.)[^/]+\.scope"
# Each with what it says when it sets no limit. A process that left such a group would escape the limit.
_LIMITS = {"cpu.max": "max", "cpuset.cpus": "", "io.max": "", "memory.high": "max", "memory.max": "max"}
_MANAGER = "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"
_SECONDS_TO_ANSWER = 2


def group_of(process: int | str, root: Path) -> str | None:
    found = re.search(r"(?m)^0::(.*)$", machine.setting(root / f"proc/{process}/cgroup"))
    return found[1] if found else None


def enter(weight: int, root: Path) -> str | None:
    """The group in which the weight now counts, which is "" for the whole machine. None if it got no such scope."""
    top = _top_within_reach(root)
    if top is None:
        return None
    name = f"nnsched-{os.getpid()}-{os.urandom(4).hex()}.scope"
    properties = [
        ("Description", "s", "A command under nnsched exec"),
        ("PIDs", "au", "1", str(os.getpid())),
        ("Slice", "s", "-.slice"),
        ("CPUWeight", "t", str(weight)),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    # Or systemd would end the command when a child of it is killed for memory. Older ones do not, and refuse this.
    outlive = "OOMPolicy", "s", "continue"
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    if not any(_start(name, each, deadline, is_users=bool(top)) for each in ([*properties, outlive], properties)):
        return None
    # The answer only means that the move is queued, and children that started before it would stay behind.
    while group_of("self", root) != f"{top}/{name}":
        if time.monotonic() > deadline:
            return None
        time.sleep(0.002)
    return top if machine.setting(_folder(f"{top}/{name}", root) / "cpu.weight") == str(weight) else None


def _top_within_reach(root: Path) -> str | None:
    group = group_of("self", root) or ""
    found = re.fullmatch(_IN_A_SCOPE, group)
    if not found or not os.path.isdir(root / "run/systemd/system"):
        return None
    if os.geteuid() == 0:
        # To be the first to use the controller would end every autogroup on the machine.
        top, controllers = "", "cgroup.subtree_control"
    elif found["user"] == str(os.geteuid()):
        top, controllers = found["manager"], "cgroup.controllers"
    else:  # such as in a login over SSH, which it would not outlive in the user's manager, nor be weighed against
        return None
    if "cpu" not in machine.setting(_folder(top, root) / controllers).split():
        return None
    own = _folder(group, root)
    left = [each for each in (own, *own.parents) if _folder(top, root) in each.parents]
    return None if any(map(_has_limits, left)) else top


def _has_limits(folder: Path) -> bool:
    return any(machine.setting(folder / name).split(" ")[0] not in ("", free) for name, free in _LIMITS.items())


def _folder(group: str, root: Path) -> Path:
    return root / f"sys/fs/cgroup{group}"


def _start(name: str, properties: list[tuple[str, ...]], deadline: float, *, is_users: bool) -> bool:
    """`systemd-run` would stand between this process and the command, and leave no way on if it failed."""
    options = "--user" if is_users else "--system", "--allow-interactive-authorization=no"
    method = "StartTransientUnit", "ssa(sv)a(sa(sv))"
    arguments = name, "fail", str(len(properties)), *(word for each in properties for word in each), "0"
    command, silent = ["busctl", *options, "--", "call", *_MANAGER, *method, *arguments], subprocess.DEVNULL
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        seconds = deadline - time.monotonic()
        return not subprocess.call(command, stdin=silent, stdout=silent, stderr=silent, timeout=seconds)
    return False
