"""Messages and descriptors over a Unix stream socket: each message is a length, then MessagePack."""

import array
import collections
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

from nnsched import _wire

_LENGTH = struct.Struct("<I")
READ_SIZE = 1 << 16
DESCRIPTOR_SPACE = socket.CMSG_SPACE(4 * 253)  # the most that one message can carry
# As plain numbers, because the enumeration is slow.
_TRUNCATED, CLOSE_ON_EXEC, NO_SIGNAL = map(int, (socket.MSG_CTRUNC, socket.MSG_CMSG_CLOEXEC, socket.MSG_NOSIGNAL))
_LINGER = 0.0005  # seconds
_FLOOD, _LARGE = 16, 1 << 16  # messages in one read; bytes of one message


def frame(message: object) -> bytes:
    body = _wire.encode(message)
    return _LENGTH.pack(len(body)) + body


class Framer:
    """Turns bytes, however they were split, back into messages."""

    def __init__(self, message_type: Any, largest: int = 1 << 32) -> None:
        self._decode, self.largest = _wire.decoder(message_type).decode, largest
        self._buffer = bytearray()
        self.is_flooded = False  # the last bytes held many messages, or a part of a large one

    @property
    def is_amid_a_large_message(self) -> bool:
        return len(self._buffer) > _LARGE

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        # The usual case is exactly one whole message, which need not pass through the buffer.
        if not buffer and len(data) > _LENGTH.size and _LENGTH.unpack_from(data)[0] == len(data) - _LENGTH.size:
            self.is_flooded = False
            return [self._decode(data[_LENGTH.size :])]
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(self._decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        if len(buffer) >= _LENGTH.size:
            (size,) = _LENGTH.unpack_from(buffer)
            if size > self.largest:
                raise ValueError(f"a message has {size} bytes; expected at most {self.largest}")
        self.is_flooded = len(messages) > _FLOOD or len(buffer) > _LARGE
        return messages


class BlockingEnd:
    """A child's end. A message's descriptors are in `descriptors` by the time that it is yielded."""

    def __init__(self, fd: int, message_type: Any) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._framer = Framer(message_type)
        self.descriptors: collections.deque[int] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        incoming = select.poll()
        incoming.register(self._socket, select.POLLIN)
        brisk = False
        while True:
            # A core that has gone idle is slow to wake, and slow for a while after. So while messages come close on
            # each other's heels, look out for the next one a moment longer, giving way to anything that can run.
            until = time.monotonic() + _LINGER
            while brisk and not incoming.poll(0) and time.monotonic() < until:
                os.sched_yield()
            data, extras, flags, _ = self._socket.recvmsg(READ_SIZE, DESCRIPTOR_SPACE, CLOSE_ON_EXEC)
            brisk = time.monotonic() < until
            if not data:
                return
            if flags & _TRUNCATED:
                raise OSError("out of file descriptors")
            for _, _, descriptors in extras:
                self.descriptors.extend(array.array("i", descriptors))
            yield from self._framer.feed(data)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = frame(message)
        sent = socket.send_fds(self._socket, [data], descriptors) if descriptors else 0
        self._socket.sendall(data[sent:])

    def close(self) -> None:
        self._socket.close()
