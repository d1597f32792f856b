"""The processes that have said something about themselves in notices, for as long as they live."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import anyio
import msgspec

from nnsched import _notice
from nnsched._observing.process_trees import ProcessTrees
from nnsched._os import machine, private_file, process_table
from nnsched._os.sockets import Peer

_MOST_FOR_A_USER = 256
_SECONDS_BETWEEN_SURVEYS, _SECONDS_BETWEEN_SAVES = 1, 0.1
_SECONDS_TO_WAIT = 2  # for the thread, since a read in /proc hangs while the process that it is about does


class PlainSession(msgspec.Struct, frozen=True):
    """A session of ONNX Runtime that runs in its own program, and why."""

    model: str
    reason: str


class Notice(msgspec.Struct, frozen=True):
    """Only a command under `nnsched exec` has a `priority`."""

    name: str = ""
    priority: Literal["LOW", "MEDIUM", "HIGH"] | None = None
    mechanism: str | None = None
    shortfall: str | None = None
    plain_sessions: list[PlainSession] = []


class Noticed(msgspec.Struct, frozen=True):
    """A process. `sent` has the time of the notice that each field is from."""

    pid: int
    started: int
    user: int
    notice: Notice = Notice()
    sent: dict[str, int] = {}

    def is_alive(self) -> bool:
        found = process_table.entry(self.pid)
        return found is not None and found.started == self.started and not found.has_ended

    def updated(self, fields: dict[str, Any]) -> "Noticed":
        sent = msgspec.convert(fields.get("sent", 0), int)
        news = {key: fields[key] for key in Notice.__struct_fields__ if key in fields and sent >= self.sent.get(key, 0)}
        notice = msgspec.convert(msgspec.to_builtins(self.notice) | news, Notice)
        return msgspec.structs.replace(self, notice=notice, sent=self.sent | dict.fromkeys(news, sent))


class Notices:
    """While any lives, a file beside the server's `socket` keeps them for the next server: they do not speak again.

    A thread writes that file, forgets the dead and measures the living, so that the event loop does none of it.
    """

    def __init__(self, socket: Path) -> None:
        self._socket, self._file = socket, socket.with_name(f"{socket.name}.notices")
        self._by_pid: dict[int, Noticed] = {}  # replaced, never changed, so that it can be read without the lock
        self._saved: dict[int, Noticed] | None = None
        self._lock, self._trees = threading.Lock(), ProcessTrees()
        self._changed, self._restored, self._stopping = (threading.Event() for _ in range(3))

    def __iter__(self) -> Iterator[Noticed]:
        """Some may have just ended."""
        return iter(self._by_pid.values())

    def busy_cores(self, process: Noticed) -> float:
        return self._trees.busy_cores.get((process.pid, process.started), 0.0)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        thread = threading.Thread(target=self._keep, name="nnsched notices", daemon=True)
        thread.start()
        try:
            self._restored.wait(_SECONDS_TO_WAIT)
            yield
        finally:
            self._stopping.set()
            self._changed.set()
            thread.join(_SECONDS_TO_WAIT)

    async def receive(self, end: socket.socket, peer: Peer) -> None:
        """After the greeting. One that is too long or makes no sense is dropped."""
        data = b""
        while len(data) <= _notice.LARGEST:
            await anyio.wait_readable(end)
            more = end.recv(_notice.LARGEST)
            if not more:
                self._note(peer.pid, peer.user, _fields(data))
                return
            data += more

    def _note(self, pid: int, user: int, fields: dict[str, Any]) -> None:
        # A process in a namespace that is hidden from here has the pid 0, and so no entry.
        found = process_table.entry(pid) if fields else None
        if not found:
            return
        with self._lock, contextlib.suppress(msgspec.ValidationError):
            process = self._by_pid.get(pid)
            if process is None or process.started != found.started:
                if sum(each.user == user for each in self) >= _MOST_FOR_A_USER:
                    return
                process = Noticed(pid, found.started, user)
            self._by_pid = self._by_pid | {pid: process.updated(fields)}
        self._changed.set()

    def _keep(self) -> None:
        self._restore()
        self._adopt()
        self._save()
        self._restored.set()
        due = 0.0
        while not self._stopping.is_set():
            self._changed.wait(max(0, due - time.monotonic()) if self._by_pid else None)
            self._changed.clear()
            self._forget_the_dead()
            self._save()
            now = time.monotonic()
            if not self._by_pid:
                self._trees.clear()
            elif now >= due:
                self._trees.survey([(each.pid, each.started) for each in self], now)
                due = now + _SECONDS_BETWEEN_SURVEYS
            self._stopping.wait(_SECONDS_BETWEEN_SAVES)
        self._forget_the_dead()
        self._save()

    def _forget_the_dead(self) -> None:
        dead = {(each.pid, each.started) for each in self if not each.is_alive()}
        if dead:
            with self._lock:
                self._by_pid = {each.pid: each for each in self if (each.pid, each.started) not in dead}

    def _save(self) -> None:
        processes = self._by_pid
        if processes is not self._saved:
            self._saved = processes
            with contextlib.suppress(OSError):
                if processes:
                    private_file.write(self._file, msgspec.json.encode((machine.boot(), processes)))
                else:
                    self._file.unlink()

    def _restore(self) -> None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            boot, processes = msgspec.json.decode(private_file.read(self._file), type=tuple[str, dict[int, Noticed]])
            if boot == machine.boot():
                self._by_pid = {pid: each for pid, each in processes.items() if each.is_alive()}

    def _adopt(self) -> None:
        """The commands of this user's that found no server. `exec` has left their notices in their environments."""
        user = os.geteuid()
        for pid in process_table.pids():
            if process_table.owner(pid) == user:
                terms = _fields(process_table.environment(pid).get(b"NNSCHED_EXEC", b""))
                with contextlib.suppress(OSError, ValueError):
                    # Its descendants have inherited the variable.
                    if terms.get("pid") == pid and os.path.samefile(str(terms.get("socket")), self._socket):
                        self._note(pid, user, terms)


def _fields(data: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(data, type=dict[str, Any])
    return {}
