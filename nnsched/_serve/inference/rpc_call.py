"""One call of gRPC on its stream of HTTP/2: its messages in and out, and its status."""

import math
import re
import time
import urllib.parse
from collections.abc import AsyncIterator

from nnsched import InvalidRequestError
from nnsched._serve.inference import compression, transfers
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.http2 import Stream
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import SMALL, Parts, Transfers

_HEAD = 5  # the bytes before a message: whether it is compressed, and its size
_MOST_AHEAD = 1 << 20  # bytes that a client may send beyond those that we have taken, of a message that has room
_LONGEST_STATUS = 2000  # bytes. Each may take three, and clients refuse over 8 KiB.
_UNITS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_CODES = {
    Status.INVALID_ARGUMENT: 3,
    Status.DEADLINE_EXCEEDED: 4,
    Status.NOT_FOUND: 5,
    Status.PERMISSION_DENIED: 7,
    Status.RESOURCE_EXHAUSTED: 8,
    Status.UNIMPLEMENTED: 12,
    Status.INTERNAL: 13,
    Status.UNAVAILABLE: 14,
    Status.UNAUTHENTICATED: 16,
}
_OPENING = (":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")


class Call:
    def __init__(self, stream: Stream) -> None:
        self.connection, self._stream, self._has_answered = stream.connection, stream, False
        timeout = re.fullmatch(r"([0-9]{1,8})([HMSmun])", self.header(b"grpc-timeout"))
        self.deadline = time.monotonic() + int(timeout[1]) * _UNITS[timeout[2]] if timeout else math.inf

    def header(self, name: bytes) -> str:
        return self._stream.headers.get(name, b"").decode("latin-1")

    @property
    def header_bytes(self) -> int:
        """As HTTP/2 counts them."""
        return sum(len(name) + len(text) + 32 for name, text in self._stream.headers.items())

    @property
    def is_grpc(self) -> bool:
        """A web page can speak HTTP/2 too, but may not set `te`."""
        has_type = self.header(b"content-type").startswith("application/grpc")
        return has_type and self.header(b"te") == "trailers" and self.header(b":method") == "POST"

    async def has_message(self) -> bool:
        """It waits until another begins, or the client has ended."""
        stream = self._stream
        while len(stream.arrived) < _HEAD and not stream.has_ended:
            await stream.more()
        return bool(stream.arrived)

    async def read(self, bodies: Transfers, claim: Claim, limit: int) -> bytes | memoryview:
        """The next message, unpacked."""
        if len(self._stream.arrived) < _HEAD:
            with bodies.waiting_for_client(claim):
                await self.has_message()
        head = self._stream.take(_HEAD)
        if len(head) < _HEAD:
            raise InvalidRequestError("the call has no message")
        is_compressed, size = head[0], int.from_bytes(head[1:])
        transfers.check_size(size, limit)
        if is_compressed:
            coding = self.header(b"grpc-encoding")
            if coding not in compression.CODINGS:
                raise RefusedError(Status.UNIMPLEMENTED, f"grpc-encoding is {coding!r:.100}; expected gzip or deflate")
            return await bodies.gather(compression.unpacked(self._chunks(size, claim), coding), claim, most=limit)
        if size <= min(SMALL, len(self._stream.arrived)):
            return self._stream.take(size)
        return await bodies.gather(self._chunks(size, claim), claim, most=size)

    async def write(self, parts: Parts, *, is_last: bool = False) -> None:
        """With `is_last` the call ends well, and a small answer is one write with its headers and its status."""
        stream, size = self._stream, sum(map(len, parts))
        if size >= 1 << 32:
            raise RefusedError(Status.RESOURCE_EXHAUSTED, f"the answer has {size} bytes, and gRPC carries under 4 GiB")
        if not self._has_answered:
            self._has_answered = True
            stream.add_headers(_OPENING)
        async for piece in transfers.pieces([size.to_bytes(_HEAD), *parts]):
            await stream.add_data(piece)
            if len(piece) == transfers.PIECE:
                stream.flush()
        if is_last:
            self.end()
        stream.flush()

    def end(self, status: Status | None = None, text: str = "") -> None:
        """With no answer it sends no headers first, so that its client may try another server."""
        fields = [*(() if self._has_answered else _OPENING), ("grpc-status", str(_CODES[status] if status else 0))]
        if text:
            whole = text.encode()[:_LONGEST_STATUS].decode(errors="ignore")
            fields.append(("grpc-message", urllib.parse.quote(whole)))
        self._stream.add_headers(tuple(fields), is_last=True)
        self._stream.flush()

    def refuse_as_http(self) -> None:
        self._stream.add_headers(((":status", "415"),), is_last=True)
        self._stream.flush()

    async def _chunks(self, size: int, claim: Claim) -> AsyncIterator[bytes]:
        stream = self._stream
        while size:
            if stream.arrived:
                chunk = stream.take(min(size, transfers.PIECE))
                size -= len(chunk)
                yield chunk
            elif stream.has_ended:
                raise InvalidRequestError(f"the message has broken off, {size} bytes before its end")
            else:
                await stream.more(min(size, _MOST_AHEAD) if claim.amount else 0)
