"""The machine, and how much of it this process may use.

A sandbox may hide any of these files, or refuse any of these calls, so each has an answer for that case.
"""

import contextlib
import functools
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

# By the version of control groups: the files that may hold a limit, with where it stands in each. Past `memory.high` a
# group is slowed to a crawl. Only `memory.stat` tells a container of a limit above its own group.
_MEMORY_LIMITS = {
    "cgroup2": {"memory.max": r"^\d+", "memory.high": r"^\d+"},
    "cgroup": {"memory.limit_in_bytes": r"^\d+", "memory.stat": r"^hierarchical_memory_limit (\d+)"},
}


def allowed_cores() -> set[int]:
    with contextlib.suppress(OSError):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return max(1, min([physical_cores(allowed_cores()), *quotas()]))


def setting(path: Path) -> str:
    """What a file of /proc or /sys says, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def physical_cores(logical: Iterable[int], root: Path = Path("/")) -> int:
    """Two threads of one core share its arithmetic units, so an engine gains nothing from the second."""
    cores = set()
    for number in logical:
        try:
            cores.add((root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(f"cpu{number}")
    return len(cores)


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """In whole cores, for this process's control group and those above it.

    Rounded down, because a group that overspends is frozen, urgent work and all, until its next period.
    """
    for version, folder in control_groups(root, "cpu"):
        names = ["cpu.max"] if version == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                yield int(quota) // int(period)


def control_groups(root: Path, controller: str) -> Iterator[tuple[str, Path]]:
    """The folders of this process's group and of those above it, each with the type of its file system."""
    try:
        memberships, mounts = (
            os.fsdecode((root / "proc/self" / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    # Not by `splitlines` and `split`, which would also cut at characters that a group's name may hold.
    groups = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", memberships):
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for *paths, version in re.findall(r"(?m)^(?:[^ \n]+ ){3}([^ ]+) ([^ ]+) .* - (cgroup2?) ", mounts):
        shown, mounted_at = map(_unescaped, paths)
        # A container's mount shows only its own part of the tree.
        if version in groups and groups[version].is_relative_to(shown):
            inside = groups[version].relative_to(shown)
            yield from ((version, root / mounted_at.lstrip("/") / part) for part in (inside, *inside.parents))


def _unescaped(path: str) -> str:
    """mountinfo writes spaces, tabs, line ends and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or the lowest limit of this process's control group and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for version, folder in control_groups(root, "memory"):
        for name, pattern in _MEMORY_LIMITS[version].items():
            with contextlib.suppress(OSError):
                limits += map(int, re.findall(pattern, (folder / name).read_text(), re.MULTILINE))
    return min((limit for limit in limits if limit > 0), default=sys.maxsize)


def processor() -> list[str]:
    """What engines compile and tune for: its instruction sets and its model, and nothing that changes as it runs."""
    telling = r"(?m)^(?:model name|flags|Features|isa|cache size|CPU (?:implementer|part|variant))\s*:.*$"
    with contextlib.suppress(OSError):
        return [platform.machine(), *sorted(set(re.findall(telling, Path("/proc/cpuinfo").read_text())))]
    import numpy as np  # only now, as `nnsched exec` uses this module, and has to start quickly

    return [platform.machine(), platform.node(), str(np.show_config("dicts")["SIMD Extensions"])]


@functools.cache
def boot() -> str:
    """It changes each time that the machine starts, or else with each process."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.urandom(16).hex()
