"""What `nnsched status` is told about a server and its programs."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from nnsched._connection.core import Core
from nnsched._observing.misses import RecentMisses
from nnsched._os import machine, process_table
from nnsched._serve.notices import Notice, Noticed, Notices
from nnsched._serve.program import Program
from nnsched._serve.rationed import Rationed

_COUNTS = "active", "completed", "missed", "failed"


class Overview:
    def __init__(self, path: Path, core: Core) -> None:
        self._path, self._core, self._cores = path, core, machine.usable_cores()
        self.notices = Notices(path)
        self._misses, self._answers = RecentMisses(), Rationed[dict[str, Any]]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For as long as the server listens."""
        self._core.observer.on_miss = self._note_miss
        with self.notices.keeping():
            yield

    def status(self, programs: Iterable[Program]) -> dict[str, Any]:
        return self._answers.get(lambda: self._status(programs))

    def _note_miss(self, program: Program, miss: dict[str, Any]) -> None:
        pid, user, _ = program.peer
        # By process, so that connecting again gains it no room. Those of other namespaces all have the pid 0.
        self._misses.add((user, pid or program.name), {"program": program.name, "pid": pid} | miss)

    def _status(self, programs: Iterable[Program]) -> dict[str, Any]:
        return {
            "socket": os.fsencode(self._path).decode(errors="replace"),
            "pid": os.getpid(),
            "cores": self._cores,
            "resident": self._core.resident_bytes(),
            "workers": self._core.residency.in_use(),
            "model_memory": self._core.settings.model_memory,
            "programs": self._listed([_hosted_work(each) for each in programs]),
            "late": self._misses.oldest_first(),
        }

    def _listed(self, connections: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A process that has sent a notice has one entry, with all its connections. Any other has one for each."""
        noticed = {each.pid: each for each in self.notices if each.is_alive()}
        commands = {pid: each.notice for pid, each in noticed.items() if each.notice.priority}
        entries = [_entry([each], None) for each in connections if each["pid"] not in noticed]
        for pid, process in noticed.items():
            entries.append(_entry([each for each in connections if each["pid"] == pid], process))
        by_pid = {entry["pid"]: entry for entry in entries}
        look_up = functools.cache(process_table.entry)  # as most have their ancestors in common
        for entry, hosted in [(entry, entry["share"]) for entry in entries]:
            ancestors = process_table.ancestors(entry["pid"], look_up) if commands else ()
            above = [pid for pid in ancestors if pid in commands]
            for pid in above:
                by_pid[pid]["share"] += hosted
            entry["within"] = above[0] if above else None
            entry |= _rank(commands.get(entry["pid"]) or commands.get(entry["within"]) or Notice())
        for pid, process in noticed.items():
            # Two threads of one core count as one in `cores`, but each has a CPU time of its own.
            by_pid[pid]["share"] = min(1.0, by_pid[pid]["share"] + self.notices.busy_cores(process) / self._cores)
        return entries


def _hosted_work(program: Program) -> dict[str, Any]:
    stats, users = program.connection.own_stats(), program.connection.users()
    models = [
        {"name": name, "users": users[name], "share": stats["time"][name]["share"], "resident": resident}
        | {key: stats["models"][name][key] for key in (*_COUNTS, "latency")}
        | {"loading": stats["loading"][name]}
        for name, resident in stats["memory"]["models"].items()
    ]
    return {
        "name": program.name,
        "pid": program.peer.pid,
        "user": program.peer.user,
        "share": sum(model["share"] for model in models),
        "memory": stats["memory"]["in_use"],
        **{key: stats["requests"][key] for key in _COUNTS},
        "models": models,
    }


def _entry(connections: list[dict[str, Any]], process: Noticed | None) -> dict[str, Any]:
    notice = process.notice if process else Notice()
    who = {"name": notice.name, "pid": process.pid, "user": process.user} if process else {}
    return {
        **who,
        **{key: each[key] for each in connections[:1] for key in ("name", "pid", "user")},
        **{key: sum(each[key] for each in connections) for key in ("share", "memory", *_COUNTS)},
        "models": [model for each in connections for model in each["models"]],
        "plain_sessions": msgspec.to_builtins(notice.plain_sessions),
    }


def _rank(notice: Notice) -> dict[str, Any]:
    priority = notice.priority and notice.priority.lower()
    return {"priority": priority, "mechanism": notice.mechanism, "shortfall": notice.shortfall}
