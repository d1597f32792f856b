"""What the kernel tells of other processes. One that has gone and one that a sandbox hides look the same."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Entry(NamedTuple):
    """`started` tells it from any other that has had its pid. A zombie `has_ended`.

    `own` is its seconds of CPU time, and `reaped` that of the children that it has waited for, with theirs.
    """

    pid: int
    parent: int
    started: int
    has_ended: bool
    own: float
    reaped: float
    has_terminal: bool = False


def pids() -> set[int]:
    with contextlib.suppress(OSError):
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    return set()


def entry(pid: int) -> Entry | None:
    # Its name comes first, and may hold any character. The rest are numbered from 3 in proc_pid_stat(5).
    fields = dict(enumerate(_read(pid, "stat").rpartition(b") ")[2].split(), start=3))
    with contextlib.suppress(KeyError, ValueError):
        return Entry(
            pid=pid,
            parent=int(fields[4]),
            started=int(fields[22]),
            has_ended=fields[3] in b"ZX" and int(fields[20]) <= 1,  # the first thread may end before the others
            own=(int(fields[14]) + int(fields[15])) / _TICKS_A_SECOND,
            reaped=(int(fields[16]) + int(fields[17])) / _TICKS_A_SECOND,
            has_terminal=int(fields[7]) != 0,
        )
    return None


def ancestors(pid: int, look_up: Callable[[int], Entry | None]) -> Iterator[int]:
    """The nearest first."""
    while (found := look_up(pid)) and found.parent:
        pid = found.parent
        yield pid


def session(pid: int) -> int | None:
    """The pid of its leader."""
    with contextlib.suppress(OSError):
        return os.getsid(pid)
    return None


def owner(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid
    return None


def environment(pid: int) -> dict[bytes, bytes]:
    """As it was when the process started its program. Only its own user and root can see it."""
    pairs = (each.partition(b"=") for each in _read(pid, "environ").split(b"\0"))
    return {name: value for name, equals, value in pairs if equals}


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""
