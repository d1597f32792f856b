"""The socket between a program and its server, from either end: messages, and the loans that go with them."""

import socket
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from nnsched._loop import Loop
from nnsched._memory.pool import Segment
from nnsched._notice import GREETING, MARK
from nnsched._os.descriptors import Descriptor, HasDescriptor
from nnsched._protocol.async_end import AsyncEnd
from nnsched._protocol.loans import Loans

# What is in no hurry waits so many seconds for a message to go with.
_SECONDS_TO_GATHER = 0.05
_MOST_READS = 64  # which empty a socket
# In one packet, which is dealt with in one turn of the other side's event loop.
_MOST_MESSAGES, _MOST_TICKETS = 16, 1024

Received = TypeVar("Received")


class Packet(msgspec.Struct, Generic[Received], array_like=True):
    """`shared` numbers a segment whose descriptor comes with it. The other descriptors are its messages'."""

    messages: list[Received]
    returned: list[int] = []
    unshared: list[int] = []
    shared: int | None = None


class Link:
    def __init__(
        self, end: socket.socket, message_type: Any, deliver: Callable[[Any], None], loop: Loop, **limits: int
    ) -> None:
        self.end = AsyncEnd(end, Packet[message_type], takes_descriptors=True, **limits)
        self._deliver, self._loop = deliver, loop
        self.loans = Loans(self._share, self._hurry)
        self._posted: list[object] = []
        self._is_hurried = self._is_delivering = self._is_closed = False
        self._hurried = anyio.Event()

    def send(self, message: object, files: Sequence[HasDescriptor] = ()) -> None:
        self._posted.append(message)
        self.flush(files)

    def post(self, message: object) -> None:
        """Send a message that is in no hurry: with the next one, or within 50 ms."""
        self._posted.append(message)
        if len(self._posted) < _MOST_MESSAGES:
            self._hurry()
        else:
            self.flush()

    def flush(self, files: Sequence[HasDescriptor] = ()) -> None:
        returned, unshared = self.loans.returned, self.loans.unshared
        packet: Packet[object] = Packet(self._posted)
        self._posted = []
        while returned and len(packet.returned) < _MOST_TICKETS:
            packet.returned.append(returned.popleft())
        while unshared:
            packet.unshared.append(unshared.popleft())
        if (packet.messages or packet.returned or packet.unshared) and not self._is_closed:
            self.end.send(packet, files)
        while returned and not self._is_closed:
            self.end.send(Packet([], [returned.popleft() for _ in range(min(len(returned), _MOST_TICKETS))]))

    def take_files(self, count: int) -> list[Descriptor]:
        """The descriptors that came with the message that is being delivered."""
        files = self.end.take_descriptors(count)
        if len(files) != count:
            raise OSError("descriptors were lost on the way; there may be too many open files")
        return files

    async def read(self, until: Callable[[], bool] | None = None) -> bool:
        """As `AsyncEnd.read`."""
        return await self.end.read(self.take, until)

    def catch_up(self) -> bool:
        """Deliver what has arrived, now. Gives false if it has found that the other side has gone."""
        for _ in range(_MOST_READS):
            if self._is_closed or self._is_delivering or not self.end.is_readable():
                break
            if not self.end.receive(self.take):
                return False
        return True

    async def write(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.end.write)
            while True:
                await self._hurried.wait()
                await anyio.sleep(_SECONDS_TO_GATHER)
                self._hurried, self._is_hurried = anyio.Event(), False
                self.flush()

    def close(self) -> None:
        self._is_closed = self._is_hurried = True
        self.end.close()
        self.loans.close()

    def _share(self, segment: Segment) -> None:
        if not self._is_closed:
            self.end.send(Packet([], shared=segment.id), [segment])

    def _hurry(self) -> None:
        if not self._is_hurried:
            self._is_hurried = True
            self._loop.call_soon(lambda: self._hurried.set())

    def take(self, packet: Packet[Any]) -> None:
        """Act on a packet that `end` has received."""
        if len(packet.messages) > _MOST_MESSAGES or len(packet.returned) > _MOST_TICKETS:
            raise ValueError(f"a packet has over {_MOST_MESSAGES} messages, or over {_MOST_TICKETS} tickets")
        for ticket in packet.returned:
            self.loans.lent.pop(ticket, None)
        for number in packet.unshared:
            self.loans.unmap(number)
        if packet.shared is not None:
            self.loans.map(packet.shared, *self.take_files(1))
        self._is_delivering = True
        try:
            for message in packet.messages:
                self._deliver(message)
        finally:
            self._is_delivering = False


async def read_greeting(end: socket.socket) -> int | None:
    """The other side's version, or None if it is not nnsched."""
    data = b""
    while len(data) < GREETING.size:
        await anyio.wait_readable(end)
        more = end.recv(GREETING.size - len(data))
        if not more:
            return None
        data += more
    mark, version = GREETING.unpack(data)
    return version if mark == MARK else None
