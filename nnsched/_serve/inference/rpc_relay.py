"""gRPC's library listens on a socket that only this process can reach, and each connection is relayed to it.

If it accepted them itself, we could neither close one, nor know how much it holds of messages that are still coming.
"""

import asyncio
import collections
import contextlib
import socket
from typing import Any

from nnsched._serve.inference import turns
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.rpc_uploads import Uploads
from nnsched._serve.inference.stock import Claim, Stock

# The library drops some calls unheard, such as those that are cancelled at once. They count for this long.
_SECONDS_TO_BEGIN = 0.1


class Relays:
    """`path` leads to the library's socket. `unplaced` is the bytes of messages that have yet to be taken up."""

    def __init__(self, path: str, *, most_unplaced: int, most_messages: int) -> None:
        self.path, self.unplaced, self.most_messages = path, Stock(most_unplaced), most_messages
        self.by_name: dict[str, Relay] = {}

    def relay_for(self, context: Any) -> "Relay | None":
        """None if its connection has closed."""
        return self.by_name.get(context.peer().partition(":")[2])


class Relay(asyncio.Protocol):
    """The client's side of one."""

    def __init__(self, relays: Relays, connection: Connection) -> None:
        self.connection, self.uploads, self._relays = connection, Uploads(), relays
        self._outer: Any = None
        self._inner: Any = None
        self._arrived: asyncio.Queue[bytes] = asyncio.Queue()
        self._inner_has_room = asyncio.Event()
        self._beginning: collections.deque[asyncio.TimerHandle] = collections.deque()

    def connection_made(self, transport: Any) -> None:
        self._outer, self._task = transport, asyncio.get_running_loop().create_task(self._relay())

    def data_received(self, data: bytes) -> None:
        self.connection.moved += len(data)
        self._arrived.put_nowait(data)
        if self._arrived.qsize() > 1:
            self._outer.pause_reading()

    def pause_writing(self) -> None:
        if not self._inner.is_closing():
            self._inner.pause_reading()

    def resume_writing(self) -> None:
        if not self._inner.is_closing():
            self._inner.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._task.cancel()

    def call_has_begun(self) -> None:
        if self._beginning:
            self._beginning.popleft().cancel()
            self.connection.client.beginning.release()

    def holding(self, size: int) -> Claim:
        """For a message that has come whole, until it has room among the bodies."""
        self._hold(claim := self._relays.unplaced.claim(self.connection), size)
        return claim

    def _hold(self, claim: Claim, size: int) -> None:
        """Not reading a connection would also hold up its answers, so there is no waiting for this room."""
        claim.resize(size)
        if size and (unplaced := self._relays.unplaced).total > unplaced.capacity:
            unplaced.greediest().close()

    async def _relay(self) -> None:
        turns.client.set(self.connection.client)
        with contextlib.ExitStack() as stack:
            try:
                await self._open(stack)
            except OSError:
                self.connection.close()
                return
            claim = stack.enter_context(self._relays.unplaced.claim(self.connection))
            while True:
                if self._arrived.empty() and not self._outer.is_closing():
                    self._outer.resume_reading()
                await self._pass_on(memoryview(await self._arrived.get()), claim)

    async def _open(self, stack: contextlib.ExitStack) -> None:
        end = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        end.bind("")  # the kernel picks a name, by which a call tells whose it is
        end.connect(self._relays.path)
        self._relays.by_name[name := end.getsockname()[1:].decode()] = self
        stack.callback(self._relays.by_name.pop, name)
        inner = _Inner(self.connection, self._outer, self._inner_has_room)
        self._inner, _ = await asyncio.get_running_loop().create_unix_connection(lambda: inner, sock=end)
        stack.callback(self._inner.abort)

    async def _pass_on(self, data: memoryview, claim: Claim) -> None:
        """The library gives us new calls slowly and in order, so a client may have only a few in that line."""
        beginning, sent, taken = self.connection.client.beginning, 0, 0
        while taken < len(data):
            taken += self.uploads.take(data[taken:])
            self._hold(claim, self.uploads.held)
            if len(self.uploads) > self._relays.most_messages:
                self.connection.close()
            if not self.uploads.has_new_call or beginning.locked():
                await self._inner_has_room.wait()
                if not self._inner.is_closing():
                    self._inner.write(data[sent:taken])
                sent = taken
            if self.uploads.has_new_call:
                await beginning.acquire()
                self._beginning.append(asyncio.get_running_loop().call_later(_SECONDS_TO_BEGIN, self.call_has_begun))
            elif taken < len(data):
                await turns.for_long_work()
        if sent < taken and not self._inner.is_closing():
            self._inner.write(data[sent:])


class _Inner(asyncio.Protocol):
    """The library's side."""

    def __init__(self, connection: Connection, outer: Any, has_room: asyncio.Event) -> None:
        self._connection, self._outer, self._has_room = connection, outer, has_room
        has_room.set()

    def data_received(self, data: bytes) -> None:
        self._connection.moved += len(data)
        if not self._outer.is_closing():
            self._outer.write(data)

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._outer.close()
