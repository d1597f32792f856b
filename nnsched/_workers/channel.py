"""Messages and descriptors over a Unix stream socket: each message is a length, then MessagePack."""

import array
import collections
import contextlib
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import anyio

from nnsched import _wire

_LENGTH = struct.Struct("<I")
_READ_SIZE = 1 << 16
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(4 * 64)
_TRUNCATED = int(socket.MSG_CTRUNC)  # arithmetic on the enumeration is slow


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def frame(message: object) -> bytes:
    body = _wire.encode(message)
    return _LENGTH.pack(len(body)) + body


class Framer:
    """Turns bytes, however they were split, back into messages."""

    def __init__(self, message_type: Any) -> None:
        self._decode = _wire.decoder(message_type).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(self._decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages


class ChildEnd:
    """The blocking end. A message's descriptors are in `descriptors` by the time that it is yielded."""

    def __init__(self, fd: int, message_type: Any) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._framer = Framer(message_type)
        self.descriptors: collections.deque[int] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        while True:
            data, extras, flags, _ = self._socket.recvmsg(_READ_SIZE, _DESCRIPTOR_SPACE, socket.MSG_CMSG_CLOEXEC)
            if not data:
                return
            if flags & _TRUNCATED:
                raise OSError("out of file descriptors")
            for _, _, descriptors in extras:
                self.descriptors.extend(array.array("i", descriptors))
            yield from self._framer.feed(data)

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))


class CallerEnd:
    """The end on the event loop. It never blocks. `read` and `write` each need a task."""

    def __init__(self, end: socket.socket, message_type: Any) -> None:
        end.setblocking(False)
        self._socket = end
        self._framer = Framer(message_type)
        self._backlog: collections.deque[tuple[bytes, Sequence[HasDescriptor]]] = collections.deque()
        self._stalled = anyio.Event()

    def send(self, message: object, files: Sequence[HasDescriptor] = ()) -> None:
        self._backlog.append((frame(message), files))
        if len(self._backlog) == 1 and not self._flush():
            self._stalled.set()

    async def read(self, deliver: Callable[[Any], None]) -> None:
        """Returns when the child has gone."""
        while True:
            await anyio.wait_readable(self._socket)
            try:
                data = self._socket.recv(_READ_SIZE)
            except BlockingIOError:
                continue
            except ConnectionError:
                return
            if not data:
                return
            for message in self._framer.feed(data):
                deliver(message)

    async def write(self) -> None:
        while True:
            await self._stalled.wait()
            self._stalled = anyio.Event()
            while not self._flush():
                await anyio.wait_writable(self._socket)

    def close(self) -> None:
        self._backlog.clear()
        self._socket.close()

    def _flush(self) -> bool:
        """Whether the backlog is empty now."""
        while self._backlog:
            data, files = self._backlog[0]
            try:
                if files:
                    sent = socket.send_fds(self._socket, [data], [file.fileno() for file in files])
                else:
                    sent = self._socket.send(data, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except (OSError, ValueError):
                # The stream has a gap now. Ending it makes `read` return, and the child count as lost.
                self._backlog.clear()
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                break
            if sent < len(data):
                self._backlog[0] = data[sent:], ()
            else:
                self._backlog.popleft()
        return True
