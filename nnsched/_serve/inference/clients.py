"""Who is calling. A client is an address, or a process on a Unix socket, and may have many connections."""

import asyncio
import collections
import dataclasses
import socket
import time
import weakref
from collections.abc import Callable, Mapping

from nnsched import Priority
from nnsched._os import sockets

_SHORT_WORK_A_ROUND = 8
Urgency = tuple[Priority, bool]  # with whether there is a deadline. The greater goes first.


class Client:
    """`machine` is its address, and is empty on a Unix socket."""

    def __init__(self, machine: str) -> None:
        self.machine = machine
        # By urgency, since an urgent caller and a bulk one may have one address.
        self.long_work: Mapping[Urgency | None, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self.short_work = asyncio.Semaphore(_SHORT_WORK_A_ROUND)


_clients: weakref.WeakValueDictionary[tuple[str, int], Client] = weakref.WeakValueDictionary()


def client_at(end: socket.socket) -> Client:
    key = ("", sockets.peer_of(end).pid) if end.family == socket.AF_UNIX else (end.getpeername()[0], 0)
    return _clients.get(key) or _clients.setdefault(key, Client(key[0]))


@dataclasses.dataclass(eq=False)
class Connection:
    """`close` drops it at once, with all that it has yet to send or to read."""

    client: Client
    close: Callable[[], None]
    calls: int = 0  # that are under way
    awaited: int = 0  # those of them that wait for it to send or to read
    last_call: float = dataclasses.field(default_factory=time.monotonic)  # when one last ended
    urgency: Urgency | None = None  # of its latest request, and so a guess at that of the next
    moved: int = 0  # bytes, in either direction

    def __enter__(self) -> None:
        """Around a call."""
        self.calls += 1

    def __exit__(self, *exception: object) -> None:
        self.calls -= 1
        self.last_call = time.monotonic()
