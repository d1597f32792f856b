"""Accepts one protocol's connections, and decides whose is closed when there are too many."""

import asyncio
import collections
import contextlib
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from nnsched._os import sockets
from nnsched._serve.front import Address, FrontOptions
from nnsched._serve.inference.clients import Client, Connection, client_at

MOST_CONNECTIONS = 1024
_SECONDS_TO_FLUSH = 1
Speaker = Callable[[Connection], asyncio.Protocol]


class Watched(asyncio.Protocol):
    """It passes everything on to the protocol that speaks."""

    def __init__(self, client: Client, speaker: Speaker, forget: Callable[["Watched"], None]) -> None:
        self.connection, self._forget = Connection(client, self._close), forget
        self._speaking = speaker(self.connection)
        self._transport: Any = None
        self._opening: asyncio.Task[Any] | None = None

    def open(self, end: socket.socket, context: ssl.SSLContext | None) -> None:
        def opened(task: asyncio.Task[Any]) -> None:
            self._opening = None
            if task.cancelled() or task.exception():  # a handshake that fails is the client's affair
                end.close()
                self._forget(self)

        loop = asyncio.get_running_loop()
        self._opening = loop.create_task(loop.connect_accepted_socket(lambda: self, end, ssl=context))
        self._opening.add_done_callback(opened)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._speaking.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._speaking.data_received(data)

    def eof_received(self) -> bool | None:
        return self._speaking.eof_received()

    def pause_writing(self) -> None:
        self._speaking.pause_writing()

    def resume_writing(self) -> None:
        self._speaking.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget(self)
        if self._transport:
            self._transport = None
            self._speaking.connection_lost(error)

    def _close(self) -> None:
        self._forget(self)
        if self._transport:
            self._transport.abort()
        elif self._opening:
            self._opening.cancel()


class Listener:
    def __init__(self, options: FrontOptions, speaker: Speaker, *, alpn: str, seconds_idle: float) -> None:
        self._options, self._speaker, self._seconds_idle = options, speaker, seconds_idle
        self._open: set[Watched] = set()
        self._context: ssl.SSLContext | None = None
        if options.tls:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.load_cert_chain(*options.tls)
            self._context.set_alpn_protocols([alpn])

    @contextlib.asynccontextmanager
    async def accepting(self, address: Address) -> AsyncIterator[Address]:
        """Gives the address, with the port that it got. Connections outlast this."""
        with contextlib.ExitStack() as stack:
            if address.path:
                end = stack.enter_context(sockets.listening(Path(os.fsdecode(address.path)), self._options.group))
            else:
                family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
                end = socket.create_server((address.host, address.port), family=family, backlog=MOST_CONNECTIONS)
                stack.enter_context(end).setblocking(False)
                address = Address(address.host, end.getsockname()[1])
            tasks = [asyncio.create_task(self._accept(end)), asyncio.create_task(self._close_idle())]
            try:
                yield address
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def flush(self) -> None:
        """The last answers may still be on their way out."""
        until = time.monotonic() + _SECONDS_TO_FLUSH
        while self._open and time.monotonic() < until:
            await asyncio.sleep(0.01)

    async def _accept(self, listener: socket.socket) -> None:
        """One for each round of the loop, so a flood of them leaves it time for all else."""
        while True:
            try:
                end, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # no descriptor is left
                self._make_room(None)
                await asyncio.sleep(0.01)
                continue
            try:
                client = client_at(end)
            except OSError:  # it has gone already
                end.close()
                continue
            if len(self._open) >= MOST_CONNECTIONS and not self._make_room(client):
                end.close()
                continue
            watched = Watched(client, self._speaker, self._open.discard)
            self._open.add(watched)
            watched.open(end, self._context)

    def _make_room(self, newcomer: Client | None) -> bool:
        """The client that has most loses its idlest. It does not lose one that we are working for to its own next."""
        connections = [each.connection for each in self._open]
        for client, _ in collections.Counter(each.client for each in connections).most_common(1):
            its_own = (each for each in connections if each.client is client)
            idlest = min(its_own, key=lambda each: (each.calls > each.awaited, each.last_call))
            if client is not newcomer or idlest.calls <= idlest.awaited:
                idlest.close()
                return True
        return False

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(1)
            since = time.monotonic() - self._seconds_idle
            for connection in [each.connection for each in self._open]:
                if not connection.calls and connection.last_call < since:
                    connection.close()
