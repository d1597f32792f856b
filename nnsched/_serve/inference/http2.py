"""The server's end of an HTTP/2 connection, as far as gRPC needs it.

gRPC's own library would take a message in and send it out whole, on threads of its own, and could neither close one
client's connection nor say how much it holds. Here a client sends little more than there is room for, and every large
message moves in pieces, which can wait for a more urgent request.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import hpack

from nnsched._serve.inference import http2_frames as frames
from nnsched._serve.inference import turns
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.http2_frames import FIRST_WINDOW, WIDEST_WINDOW, Code, ProtocolError
from nnsched._serve.inference.stock import Stock

MOST_STREAMS = 1024
# While a connection has few calls, each may send so much at once, which saves a picture a round trip.
WIDE_WINDOW, _MOST_WIDE = 1 << 20, 4
_MOST_HEADERS = 1 << 14  # bytes
_NAMES_AN_ENTRY = 0x80
# Of one connection, in one round of the loop. Headers count once more for so many of their bytes.
_FRAMES_A_ROUND, _HEADER_BYTES_AS_A_FRAME = 64, 32


class Stream:
    """One request. Its task is cancelled if its client resets it or leaves."""

    task: asyncio.Task[None]

    def __init__(self, session: "Session", number: int, headers: dict[bytes, bytes]) -> None:
        self.connection, self.headers, self._session, self._number = session.connection, headers, session, number
        self.arrived, self.has_ended = bytearray(), False  # what its client has sent, and whether that is all
        self._granted = 0  # what it may send beyond our first window, less what it has sent
        self._held = session.unplaced.claim(self.connection)
        self._credit = 0  # what we may send, beyond the first window, which its client can change at any time
        self._changed: asyncio.Event | None = None
        self._unsent: list[bytes | memoryview] = []

    async def more(self, ahead: int = 0) -> None:
        """Until more has `arrived`, or it `has_ended`. Its client may be so many bytes beyond a first window ahead."""
        size = len(self.arrived)
        while len(self.arrived) == size and not self.has_ended:
            wanted, allowed = FIRST_WINDOW + ahead - size, self._session.own_first_window + self._granted
            if allowed <= wanted // 2:
                self._granted += wanted - allowed
                self._session.write(frames.frame(frames.WINDOW_UPDATE, 0, self._number, (wanted - allowed).to_bytes(4)))
            await self._change()

    def take(self, size: int) -> bytes:
        """At most so many of the bytes that have arrived."""
        taken = bytes(memoryview(self.arrived)[:size])
        del self.arrived[:size]
        self._count_held()
        return taken

    def drop(self) -> None:
        self._held.release()

    def add_headers(self, fields: frames.Fields, *, is_last: bool = False) -> None:
        """They leave with the next `flush`."""
        flags = frames.END_HEADERS | (frames.END_STREAM if is_last else 0)
        self._unsent.append(frames.frame(frames.HEADERS, flags, self._number, frames.header_block(fields)))
        if is_last and not self.has_ended:  # so that it sends no more
            self._unsent.append(frames.frame(frames.RESET, 0, self._number, Code.NO_ERROR.to_bytes(4)))

    async def add_data(self, data: bytes) -> None:
        """It waits for its client to make room. The last of it leaves with the next `flush`."""
        session, rest = self._session, memoryview(data)
        while rest:
            if (window := session.first_window + self._credit) <= 0:
                self.flush()
                await self._change()
            elif not session.has_room:
                self.flush()
                await session.room()
            else:
                size = min(len(rest), window, session.window, session.frame_size)
                self._credit, session.window = self._credit - size, session.window - size
                self._unsent += frames.head(frames.DATA, 0, self._number, size), rest[:size]
                self.connection.moved, rest = self.connection.moved + size, rest[size:]

    def flush(self) -> None:
        if self._unsent:
            self._session.write(b"".join(self._unsent))
            self._unsent.clear()

    def take_data(self, flags: int, payload: memoryview) -> None:
        self._granted -= len(payload)
        if self._granted < -WIDE_WINDOW or self.has_ended:
            raise ProtocolError("a stream has had more than it was allowed", Code.FLOW_CONTROL_ERROR)
        self.arrived += frames.content_of(frames.DATA, flags, payload)
        self.has_ended = bool(flags & frames.END_STREAM)
        self._count_held()
        self.wake()

    def take_credit(self, size: int) -> None:
        self._credit += size
        self.wake()

    def wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def _count_held(self) -> None:
        """The limits on calls bound what fits a narrow window. There is no waiting for the rest, which has come."""
        if (size := max(0, len(self.arrived) - FIRST_WINDOW)) != self._held.amount:
            self._held.resize(size)
            if (unplaced := self._session.unplaced).total > unplaced.capacity:
                unplaced.greediest().close()

    async def _change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()


class Session(asyncio.Protocol):
    """It has a task `serve` each stream, and is in `sessions` while it is open.

    `unplaced` counts the bytes that have arrived on wide windows, until they are taken.
    """

    def __init__(
        self,
        connection: Connection,
        *,
        serve: Callable[[Stream], Coroutine[Any, Any, None]],
        sessions: set["Session"],
        unplaced: Stock,
    ) -> None:
        self.connection, self._serve, self._sessions, self.unplaced = connection, serve, sessions, unplaced
        self.own_first_window = WIDE_WINDOW
        self.streams: dict[int, Stream] = {}
        # What the client allows us: on the whole connection, on a new stream, and in one frame.
        self.window, self.first_window, self.frame_size = FIRST_WINDOW, FIRST_WINDOW, frames.FIRST_FRAME_SIZE
        self._decoder = hpack.Decoder(_MOST_HEADERS)
        self._block, self._headers = b"", dict[bytes, bytes]()  # the latest
        self._unread, self._has_preface = memoryview(b""), False
        self._last_stream = self._uncredited = 0
        self._begun: tuple[int, int, bytes] | None = None  # the stream, flags and start of headers that go on
        self._is_going = self._is_clogged = False
        self._backlog: asyncio.Task[None] | None = None
        self._line, self._widened = asyncio.Lock(), asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self.window > 0 and not self._is_clogged

    async def room(self) -> None:
        """Streams wait in a line, or a client could wake a thousand with each byte that it allows."""
        async with self._line:
            while not self.has_room:
                self._widened.clear()
                await self._widened.wait()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def go_away(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        """The streams that have begun go on. Its client knows that it may take any later ones elsewhere."""
        self._is_going = True
        self.write(
            frames.frame(frames.GO_AWAY, 0, 0, self._last_stream.to_bytes(4) + code.to_bytes(4) + reason.encode())
        )

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._sessions.add(self)
        limits = {frames.MAX_CONCURRENT_STREAMS: MOST_STREAMS, frames.MAX_HEADER_LIST_SIZE: _MOST_HEADERS}
        settings = frames.settings(limits | {frames.INITIAL_WINDOW_SIZE: WIDE_WINDOW})
        # Only the streams' windows bound what we hold. With a narrow one for all, those that wait would stop the rest.
        self.write(settings + frames.frame(frames.WINDOW_UPDATE, 0, 0, (WIDEST_WINDOW - FIRST_WINDOW).to_bytes(4)))

    def connection_lost(self, error: Exception | None) -> None:
        self._sessions.discard(self)
        for number in list(self.streams):
            self._forget(number).task.cancel()
        if self._backlog:
            self._backlog.cancel()

    def pause_writing(self) -> None:
        self._is_clogged = True
        self._pace()

    def resume_writing(self) -> None:
        self._is_clogged = False
        self._widened.set()
        self._pace()

    def data_received(self, data: bytes) -> None:
        self._unread = memoryview(b"".join((self._unread, data)) if self._unread else data)
        if not self._backlog and not self._take_some():
            self._backlog = asyncio.get_running_loop().create_task(self._take_backlog())
            self._pace()

    def _pace(self) -> None:
        """Many frames call for an answer, so a client that does not read is not read either."""
        if not self._transport.is_closing():
            (self._transport.pause_reading if self._is_clogged or self._backlog else self._transport.resume_reading)()

    async def _take_backlog(self) -> None:
        turns.client.set(self.connection.client)
        await turns.for_long_work()
        while not self._take_some():
            await turns.for_long_work()
        self._backlog = None
        self._pace()

    def _take_some(self) -> bool:
        """Whether that was all the frames that have come."""
        try:
            work = 0
            while self._is_past_preface() and (frame := frames.first_in(self._unread)):
                if work >= _FRAMES_A_ROUND:
                    return False
                self._unread = self._unread[frames.HEAD.size + len(frame[-1]) :]
                work += 1 + self._take(*frame)
            self._unread = memoryview(bytes(self._unread))  # a view would keep all that came with it
        except ProtocolError as error:
            self.go_away(error.code, str(error))
            self._unread = memoryview(b"")
            asyncio.get_running_loop().call_soon(self.connection.close)
        return True

    def _is_past_preface(self) -> bool:
        if not self._has_preface:
            if not frames.PREFACE.startswith(start := bytes(self._unread[: len(frames.PREFACE)])):
                raise ProtocolError("this port speaks gRPC, over HTTP/2")
            if start == frames.PREFACE:
                self._has_preface, self._unread = True, self._unread[len(start) :]
        return self._has_preface

    def _take(self, kind: int, flags: int, number: int, payload: memoryview) -> int:
        """Gives its work, in further frames. One for a stream that we have ended may have been on its way."""
        stream = self.streams.get(number)
        if (self._begun[0] if self._begun else None) != (number if kind == frames.CONTINUATION else None):
            raise ProtocolError("CONTINUATION has to follow its headers, and nothing else may")
        match kind:
            case frames.DATA:
                self._count_data(len(payload))
                if stream:
                    stream.take_data(flags, payload)
            case frames.HEADERS | frames.CONTINUATION:
                return self._take_headers(kind, flags, number, payload) // _HEADER_BYTES_AS_A_FRAME
            case frames.WINDOW_UPDATE if stream:
                stream.take_credit(int.from_bytes(payload) & WIDEST_WINDOW)
            case frames.WINDOW_UPDATE if not number:
                self.window += int.from_bytes(payload) & WIDEST_WINDOW
                self._widened.set()
            case frames.RESET if stream:
                self._forget(number).task.cancel()
            case frames.PING if not flags & frames.ACK:
                self.write(frames.frame(frames.PING, frames.ACK, 0, bytes(payload)))
            case frames.SETTINGS if not flags & frames.ACK:
                self._take_settings(dict(frames.SETTING.iter_unpack(payload)))
                return len(self.streams) + len(payload) // _HEADER_BYTES_AS_A_FRAME
            case frames.PUSH_PROMISE:
                raise ProtocolError("a client cannot push")
        return 0

    def _count_data(self, size: int) -> None:
        self._uncredited += size
        if self._uncredited > WIDEST_WINDOW // 2:
            self.write(frames.frame(frames.WINDOW_UPDATE, 0, 0, self._uncredited.to_bytes(4)))
            self._uncredited = 0

    def _take_settings(self, settings: dict[int, int]) -> None:
        self.first_window = settings.get(frames.INITIAL_WINDOW_SIZE, self.first_window)
        self.frame_size = settings.get(frames.MAX_FRAME_SIZE, self.frame_size)
        if self.first_window > WIDEST_WINDOW or not frames.FIRST_FRAME_SIZE <= self.frame_size < 1 << 24:
            raise ProtocolError("a setting is out of its range")
        self.write(frames.frame(frames.SETTINGS, frames.ACK, 0))
        for stream in self.streams.values():
            stream.wake()

    def _take_headers(self, kind: int, flags: int, number: int, payload: memoryview) -> int:
        """Gives the bytes that it has decoded. Those of a stream that is refused change the table too."""
        if self._begun:
            _, first_flags, block = self._begun
            block += payload
        else:
            first_flags, block = flags, bytes(frames.content_of(kind, flags, payload))
        if len(block) > _MOST_HEADERS or not number % 2:
            raise ProtocolError(f"headers have over {_MOST_HEADERS} bytes, or an even stream")
        self._begun = None if flags & frames.END_HEADERS else (number, first_flags, block)
        if self._begun:
            return 0
        headers = self._decoded(block)
        if number > self._last_stream:
            self._open(number, headers)
        if first_flags & frames.END_STREAM and (stream := self.streams.get(number)):
            stream.take_data(frames.END_STREAM, memoryview(b""))
        return len(block)

    def _decoded(self, block: bytes) -> dict[bytes, bytes]:
        """Most calls repeat the one before, in bytes that each name an entry of the table, and so leave it as it is."""
        if block != self._block or min(block, default=0) < _NAMES_AN_ENTRY:
            try:
                self._block, self._headers = block, dict(self._decoder.decode(block, raw=True))
            except hpack.HPACKError as error:
                raise ProtocolError(str(error), Code.COMPRESSION_ERROR) from None
        return self._headers

    def _open(self, number: int, headers: dict[bytes, bytes]) -> None:
        if self._is_going or len(self.streams) >= MOST_STREAMS:
            self.write(frames.frame(frames.RESET, 0, number, Code.REFUSED_STREAM.to_bytes(4)))
            return
        self._last_stream, self.streams[number] = number, (stream := Stream(self, number, headers))
        stream.task = asyncio.get_running_loop().create_task(self._run(number, stream))
        if len(self.streams) in (1, _MOST_WIDE + 1):
            self._set_own_first_window(WIDE_WINDOW if len(self.streams) == 1 else FIRST_WINDOW)

    def _set_own_first_window(self, size: int) -> None:
        if size != self.own_first_window:
            self.own_first_window = size
            self.write(frames.settings({frames.INITIAL_WINDOW_SIZE: size}))
            for stream in self.streams.values():
                stream.wake()

    def _forget(self, number: int) -> Stream:
        (stream := self.streams.pop(number)).drop()
        return stream

    async def _run(self, number: int, stream: Stream) -> None:
        try:
            await self._serve(stream)
        finally:
            if number in self.streams:
                self._forget(number)
            del stream.task  # whose error would hold this frame, and so the stream and its data, in a cycle
