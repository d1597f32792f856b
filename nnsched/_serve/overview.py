"""What `nnsched status` is told about a server and its programs."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nnsched._connection.core import Core
from nnsched._os import machine
from nnsched._serve.notices import Notices
from nnsched._serve.program import Program


class Overview:
    def __init__(self, path: Path, core: Core) -> None:
        self._path, self._core = path, core
        self.notices = Notices()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For as long as the server listens."""
        try:
            yield
        finally:
            self.notices.by_pid.clear()

    def status(self, programs: Iterable[Program]) -> dict[str, Any]:
        return {
            "socket": os.fsencode(self._path).decode(errors="replace"),
            "pid": os.getpid(),
            "cores": machine.usable_cores(),
            "resident": self._core.resident_bytes(),
            "programs": [_status_of(each) for each in programs],
        }


def _status_of(program: Program) -> dict[str, Any]:
    stats, users = program.connection.stats(), program.connection.users()
    models = [
        {"name": name, "users": users[name], "share": stats["time"][name]["share"], "resident": resident}
        | {key: stats["models"][name][key] for key in ("active", "completed", "missed", "failed", "latency")}
        for name, resident in stats["memory"]["models"].items()
    ]
    return {
        "name": program.name,
        "pid": program.peer.pid,
        "user": program.peer.user,
        "share": sum(model["share"] for model in models),
        "memory": stats["memory"]["in_use"],
        **{key: stats["requests"][key] for key in ("active", "completed", "missed", "failed")},
        "models": models,
    }
