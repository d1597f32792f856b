"""The cores that this process may use, and how the devices share them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from nnsched._scheduling.route import Budget


def usable_cores() -> int:
    return max(1, min([len(os.sched_getaffinity(0)), *quotas()]))


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """In whole cores, for this process's control group and those above it.

    Rounded down, because a group that overspends is frozen, urgent work and all, until its next period.
    """
    for version, folder in _control_groups(root):
        names = ["cpu.max"] if version == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                yield int(quota) // int(period)


def _control_groups(root: Path) -> Iterator[tuple[str, Path]]:
    try:
        memberships, mounts = (
            os.fsdecode((root / "proc/self" / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    groups = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines()):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for fields in map(str.split, mounts.splitlines()):
        version, shown, mounted_at = fields[fields.index("-") + 1], fields[3], fields[4]
        # A container's mount shows only its own part of the tree.
        if version in groups and groups[version].is_relative_to(shown):
            inside = groups[version].relative_to(shown)
            yield from ((version, root / mounted_at.lstrip("/") / part) for part in (inside, *inside.parents))


def budgets(cores: Mapping[str, frozenset[int] | None], limit: int) -> dict[str, tuple[Budget, ...]]:
    """`Stage.budgets` for each device, from its cores, or None for hardware of its own. `limit` bounds them all."""
    sets = {own for own in cores.values() if own}
    # Sets that overlap in part share what they have between them.
    sets |= {one | other for one in sets for other in sets if one & other}
    sets.add(frozenset().union(*sets))
    shared = {each: Budget(min(len(each), limit)) for each in sorted(sets, key=len)}
    return {
        name: tuple(budget for each, budget in shared.items() if own <= each) if own else (Budget(1),)
        for name, own in cores.items()
    }
