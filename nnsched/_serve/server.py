"""The server: it listens, lets in those who may come, and ends in good order."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup

from nnsched._connection import Settings
from nnsched._connection.core import Core
from nnsched._errors import InvalidRequestError, duplicate, refusal
from nnsched._notice import GREETING, MARK, NOTICE
from nnsched._observing.log import Log
from nnsched._os import process, sockets
from nnsched._protocol import to_server
from nnsched._protocol.channel import NO_SIGNAL, frame
from nnsched._protocol.link import Packet, read_greeting
from nnsched._serve.allowance import Allowance
from nnsched._serve.connection_counts import ConnectionCounts
from nnsched._serve.front import Front
from nnsched._serve.limits import Limits
from nnsched._serve.overview import Overview
from nnsched._serve.program import Program

_LINES_AT_ONCE, _LINES_A_SECOND = 1000, 10  # of the log, for each kind of event
_SECONDS_TO_GREET, _SECONDS_TO_FINISH = 5, 30
_STOPPING = "the server is shutting down"


class Server:
    """`group` may connect, beside the user who runs it. The `front` opens the models of that user's own folder."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        limits: Limits,
        *,
        group: int | None = None,
        front: Front | None = None,
        logger: Any = None,
    ) -> None:
        self._path, self._limits, self._group, self._front = path, limits, group, front
        self._log = Log(logger)
        self.info, self.warning = (functools.partial(self._write, level) for level in ("info", "warning"))
        self._core = Core(settings, logger=self)
        self._overview = Overview(path, self._core)
        self._programs: dict[Program, None] = {}
        self._numbers, self._connections = itertools.count(1), ConnectionCounts()
        self._lines: dict[str, Allowance] = collections.defaultdict(
            lambda: Allowance(_LINES_AT_ONCE, per_second=_LINES_A_SECOND)
        )
        self._accepting, self._finishing = anyio.CancelScope(), anyio.CancelScope()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Until `stop`. It raises if it cannot start, or if its runtime fails."""
        core = self._core
        with contextlib.ExitStack() as listening:
            try:
                listener = listening.enter_context(sockets.listening(self._path, self._group))
            except OSError as error:
                raise refusal(f"cannot listen at {self._path}", error, InvalidRequestError) from None
            try:
                await core.open()
                core.programs[core.allocator] = lambda _: self._accepting.cancel()
                self._log.write("info", "listening", socket=str(self._path), devices=", ".join(core.devices))
                on_ready()
                async with anyio.create_task_group() as tasks:
                    with self._accepting, self._overview.watching():
                        await self._accept(listener, tasks)
                    listening.close()
                    await self._finish()
                if core.closed_by:
                    raise duplicate(core.closed_by)
            finally:
                await core.aclose()

    def stop(self) -> None:
        """The first call lets the requests that are under way end. A second does not wait for them."""
        (self._finishing if self._accepting.cancel_called else self._accepting).cancel()

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        while True:
            await anyio.wait_readable(listener)
            try:
                tasks.start_soon(self._serve, listener.accept()[0])
            except OSError:  # such as a lack of descriptors
                await anyio.sleep(0.1)

    async def _finish(self) -> None:
        for program in self._programs:
            program.executions.refusal = _STOPPING
        with self._finishing, anyio.move_on_after(_SECONDS_TO_FINISH):
            while any(len(program.executions) for program in self._programs) and not self._core.closed_by:
                for program in self._programs:
                    if not len(program.executions):  # it need not wait for the others to join the next server
                        program.dismiss(_STOPPING)
                await anyio.sleep(0.01)
        for program in self._programs:
            program.dismiss(_STOPPING)

    async def _serve(self, end: socket.socket) -> None:
        with end:
            end.setblocking(False)
            peer = sockets.peer_of(end)
            reason = self._objection(peer)
            if reason:
                self._refuse(end, peer, reason)
                return
            with self._connections.counting(peer):
                if not await self._greet(end, peer):
                    return
                await self._serve_program(end, peer)
        if not self._programs:  # so the pause holds up nobody
            gc.collect()
            process.give_back_freed_memory()

    async def _serve_program(self, end: socket.socket, peer: sockets.Peer) -> None:
        limits = self._limits
        if self._front and self._front.is_peer(peer):
            # Its models are those of the server's owner, however many they are.
            limits = dataclasses.replace(limits, may_run_code=True, models=sys.maxsize, files=sys.maxsize)
        program = Program(end, peer, self._core, number=next(self._numbers), limits=limits, status=self._status)
        self._programs[program] = None
        if self._accepting.cancel_called:
            program.dismiss(_STOPPING)
        try:
            await program.serve()
        finally:
            del self._programs[program]
        if program.fault:
            self._write("warning", "program_dropped", program=program.name, pid=peer.pid, reason=program.fault)

    async def _greet(self, end: socket.socket, peer: sockets.Peer) -> bool:
        """Whether it is a program, and of this version."""
        with anyio.move_on_after(_SECONDS_TO_GREET), contextlib.suppress(OSError):
            version = await read_greeting(end)
            if version == NOTICE:
                await self._overview.notices.receive(end, peer)
                return False
            end.send(GREETING.pack(MARK, to_server.VERSION), NO_SIGNAL)
            return version == to_server.VERSION
        return False

    def _refuse(self, end: socket.socket, peer: sockets.Peer, reason: str) -> None:
        """Without waiting for its greeting, which would let it keep a descriptor of the server's."""
        self._write("warning", "program_refused", pid=peer.pid, reason=reason)
        farewell = to_server.Farewell(reason, may_return=self._may_connect(peer))
        with contextlib.suppress(OSError):
            end.send(GREETING.pack(MARK, to_server.VERSION) + frame(Packet([farewell])), NO_SIGNAL)

    def _may_connect(self, peer: sockets.Peer) -> bool:
        return peer.user in (0, os.geteuid()) or self._group in peer.groups

    def _objection(self, peer: sockets.Peer) -> str | None:
        if not self._may_connect(peer):
            return f"user {peer.user} is not its owner, nor in a group that it was started for"
        return self._connections.objection(peer)

    def _write(self, level: Literal["info", "warning"], event: str, /, **fields: object) -> None:
        """For events that a program can bring about as often as it likes."""
        if self._lines[event].spend_if_left(1):
            self._log.write(level, event, **fields)

    def _status(self, asking: Program) -> dict[str, Any]:
        return self._overview.status(each for each in self._programs if each is not asking)
