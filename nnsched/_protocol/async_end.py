"""A channel's end on the event loop."""

import array
import asyncio
import collections
import contextlib
import select
import socket
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import msgspec

from nnsched._os.descriptors import Descriptor, HasDescriptor
from nnsched._protocol.channel import CLOSE_ON_EXEC, DESCRIPTOR_SPACE, NO_SIGNAL, READ_SIZE, Framer, frame

_MOST_WAITING = 512  # descriptors


class AsyncEnd:
    """It never blocks. `read` and `write` each need a task."""

    def __init__(
        self,
        end: socket.socket,
        message_type: Any,
        *,
        takes_descriptors: bool = False,
        read_size: int = READ_SIZE,
        largest: int = 1 << 32,
    ) -> None:
        """A message over the `largest` size raises."""
        end.setblocking(False)
        self._receive_bytes = self._receive_with_descriptors if takes_descriptors else end.recv
        self._descriptors: list[Descriptor] = []
        self._socket = end
        self.framer, self._read_size = Framer(message_type, largest), read_size
        self.unsent_bytes = 0
        self._backlog: collections.deque[tuple[bytes | memoryview, Sequence[HasDescriptor]]] = collections.deque()
        self._stalled = anyio.Event()
        self.unread = False  # the child went without reading the last message

    def send(self, message: object, files: Sequence[HasDescriptor] = ()) -> None:
        data: bytes | memoryview = frame(message)
        if not self._backlog and not files:
            try:
                sent = self._socket.send(data, NO_SIGNAL)
            except OSError:  # `_flush` meets it again
                sent = 0
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
        self._backlog.append((data, files))
        self.unsent_bytes += len(data)
        if len(self._backlog) == 1 and not self._flush():
            self._stalled.set()

    async def read(self, deliver: Callable[[Any], None], until: Callable[[], bool] | None = None) -> bool:
        """Until the other side has gone, or `until` holds after a read. Gives whether more may come."""
        loop = asyncio._get_running_loop()
        if loop is None or anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            while self.receive(deliver):
                if until and until():
                    return True
                await self.wait_readable()
            return False

        # A standing callback saves two system calls and a turn of the loop for each message.
        def on_readable() -> None:
            try:
                if ended.done():
                    return
                if not self.receive(deliver):
                    ended.set_result(False)
                elif until and until():
                    ended.set_result(True)
            except Exception as error:
                ended.set_exception(error)

        ended: asyncio.Future[bool] = loop.create_future()
        fd = self._socket.fileno()
        loop.add_reader(fd, on_readable)
        try:
            return await ended
        finally:
            loop.remove_reader(fd)

    async def wait_readable(self) -> None:
        await anyio.wait_readable(self._socket)

    def receive(self, deliver: Callable[[Any], None], size: int | None = None) -> bool:
        """Read once, and deliver each message that is then complete. Says whether more may come."""
        try:
            data = self._receive_bytes(size or self._read_size)
        except BlockingIOError:
            return True
        except ConnectionError:  # the kernel's word for a peer that closed with data still to read
            self.unread = True
            return False
        try:
            received = self.framer.feed(data)
        except msgspec.DecodeError:  # an engine has written to the wrong descriptor
            return False
        for message in received:
            deliver(message)
        return bool(data)

    def is_readable(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def take_descriptors(self, most: int = _MOST_WAITING) -> list[Descriptor]:
        """Those of the message that is being delivered. The kernel ends a read with the first that has any."""
        taken, self._descriptors = self._descriptors[:most], self._descriptors[most:]
        return taken

    def _receive_with_descriptors(self, size: int) -> bytes:
        data, extras, _, _ = self._socket.recvmsg(size, DESCRIPTOR_SPACE, CLOSE_ON_EXEC)
        for _, _, packed in extras:
            self._descriptors += map(Descriptor, array.array("i", packed))
        if len(self._descriptors) > _MOST_WAITING:
            raise ValueError("descriptors have come that belong to no message")
        return data

    async def write(self) -> None:
        while True:
            await self._stalled.wait()
            self._stalled = anyio.Event()
            while not self._flush():
                await anyio.wait_writable(self._socket)

    def close(self) -> None:
        self.unread |= bool(self._backlog)
        self._backlog.clear()
        self._descriptors.clear()
        self._socket.close()

    def _flush(self) -> bool:
        """Whether the backlog is empty now."""
        while self._backlog:
            data, files = self._backlog[0]
            try:
                if files:
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [each.fileno() for each in files])
                    sent = self._socket.sendmsg([data], [rights], NO_SIGNAL)
                else:
                    sent = self._socket.send(data, NO_SIGNAL)
            except BlockingIOError:
                return False
            except (OSError, ValueError):
                # The stream has a gap now. Ending it makes `read` return, and the child count as lost.
                self._backlog.clear()
                self.unread, self.unsent_bytes = True, 0
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                break
            self.unsent_bytes -= sent
            if sent < len(data):
                self._backlog[0] = memoryview(data)[sent:], ()
            else:
                self._backlog.popleft()
        return True
