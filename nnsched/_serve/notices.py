"""What processes have said about themselves in notices."""

import socket

import anyio
import msgspec

from nnsched import _notice
from nnsched._os.sockets import Peer


class PlainSession(msgspec.Struct, frozen=True):
    """A session of ONNX Runtime that runs in its own program, and why."""

    model: str
    reason: str


class Notice(msgspec.Struct, frozen=True):
    name: str = ""
    plain_sessions: list[PlainSession] = []


class Notices:
    def __init__(self) -> None:
        self.by_pid: dict[int, Notice] = {}

    async def receive(self, end: socket.socket, peer: Peer) -> None:
        """After the greeting. One that is too long or makes no sense is dropped."""
        data = b""
        while len(data) <= _notice.LARGEST:
            await anyio.wait_readable(end)
            if not (more := end.recv(_notice.LARGEST)):
                break
            data += more
        try:
            earlier = msgspec.to_builtins(self.by_pid.get(peer.pid, Notice()))
            self.by_pid[peer.pid] = msgspec.convert(earlier | msgspec.json.decode(data, type=dict), Notice)
        except msgspec.DecodeError:
            return
