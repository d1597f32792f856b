"""The server's end of an HTTP/2 connection: h2 speaks the protocol, and this decides when bytes may move.

gRPC's own library would take a message in and send it out whole, on threads of its own, and could neither close one
client's connection nor say how much it holds. Here a client sends little more than there is room for, and every large
message moves in pieces, which can wait for a more urgent request.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame

from nnsched._serve.inference import turns
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.http2_bounds import BoundedConnection
from nnsched._serve.inference.stock import Stock

MOST_STREAMS, MOST_HEADER_BYTES = 1024, 1 << 14
_NARROW_WINDOW, _WIDEST_WINDOW = (1 << 16) - 1, (1 << 31) - 1
# While a connection has few calls, each may send so much at once, which saves a picture a round trip.
WIDE_WINDOW, _MOST_WIDE = 1 << 20, 4
_FRAMES_A_ROUND = 32  # of one connection, in one round of the loop


class Stream:
    """One request. Its task is cancelled if its client resets it or leaves."""

    task: asyncio.Task[None]

    def __init__(self, session: "Session", number: int, headers: dict[bytes, bytes]) -> None:
        self.connection, self.headers, self._session, self._number = session.connection, headers, session, number
        self.arrived, self.has_ended = bytearray(), False  # what its client has sent, and whether that is all
        self._held = session.unplaced.claim(self.connection)
        self._changed: asyncio.Event | None = None
        # h2 raises on a stream that is closed, and the tasks of a call hear of a reset only some rounds later.
        self._is_open = True

    async def more(self, ahead: int = 0) -> None:
        """Until more has `arrived`, or it `has_ended`. Its client may be so many bytes beyond a narrow window ahead."""
        size = len(self.arrived)
        while len(self.arrived) == size and not self.has_ended:
            self.allow(_NARROW_WINDOW + ahead - size)
            self.flush()
            await self._change()

    def allow(self, size: int) -> None:
        """Its client may send so much more, or at least half of that."""
        if self._is_open and not self.has_ended:
            h2 = self._session.h2
            allowed = h2.remote_flow_control_window(self._number)
            if allowed < size / 2:
                h2.increment_flow_control_window(size - allowed, self._number)

    def take(self, size: int) -> bytes:
        """At most so many of the bytes that have arrived."""
        taken = bytes(memoryview(self.arrived)[:size])
        del self.arrived[:size]
        self._count_held()
        return taken

    def drop(self) -> None:
        self._is_open = False
        self._held.release()

    def add_headers(self, fields: tuple[tuple[str, str], ...], *, is_last: bool = False) -> None:
        """They leave with the next `flush`."""
        if self._is_open:
            self._session.h2.send_headers(self._number, fields, end_stream=is_last)
            if is_last and not self.has_ended:  # so that it sends no more
                self.reset(ErrorCodes.NO_ERROR)
            self._is_open = not is_last

    async def add_data(self, data: bytes) -> None:
        """It waits for its client to make room. The last of it leaves with the next `flush`."""
        session, h2, rest = self._session, self._session.h2, memoryview(data)
        while rest and self._is_open:
            if not session.has_room:
                self.flush()
                await session.room()
                continue
            window = h2.local_flow_control_window(self._number)
            if window <= 0:
                self.flush()
                await self._change()
            else:
                size = min(len(rest), window, h2.max_outbound_frame_size)
                h2.send_data(self._number, rest[:size])
                self.connection.moved += size
                rest = rest[size:]

    def flush(self) -> None:
        self._session.flush()

    def reset(self, code: ErrorCodes) -> None:
        if self._is_open:
            self._is_open = False
            self._session.h2.reset_stream(self._number, code)
            self.flush()

    def take_data(self, data: bytes) -> None:
        self.arrived += data
        self._count_held()
        self.wake()

    def wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def _count_held(self) -> None:
        """The limits on calls bound what fits a narrow window. There is no waiting for the rest, which has come."""
        size = max(0, len(self.arrived) - _NARROW_WINDOW)
        if size != self._held.amount:
            self._held.resize(size)
            unplaced = self._session.unplaced
            if unplaced.total > unplaced.capacity:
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
        self.streams: dict[int, Stream] = {}
        self.h2 = BoundedConnection(
            {
                SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MOST_HEADER_BYTES,
                SettingCodes.INITIAL_WINDOW_SIZE: WIDE_WINDOW,
            }
        )
        self._first_window, self._are_settings_acknowledged = WIDE_WINDOW, False  # the one that we want
        self._last_stream = 0
        self._is_going = self._is_clogged = self._has_failed = False
        self._backlog: asyncio.Task[None] | None = None
        self._line, self._widened = asyncio.Lock(), asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self.h2.outbound_flow_control_window > 0 and not self._is_clogged

    async def room(self) -> None:
        """Streams wait in a line, or a client could wake a thousand with each byte that it allows."""
        async with self._line:
            while not self.has_room:
                self._widened.clear()
                await self._widened.wait()

    def flush(self) -> None:
        self._write(self.h2.data_to_send())

    def go_away(self, code: int = ErrorCodes.NO_ERROR, reason: str = "") -> None:
        """The streams that have begun go on, which they could not after h2's `close_connection`.

        Its client knows that it may take any later ones elsewhere.
        """
        self._is_going = True
        self._write(GoAwayFrame(0, self._last_stream, code, f"{reason:.200}".encode()).serialize())

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._sessions.add(self)
        self._keep_wide_open()
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._sessions.discard(self)
        self._cancel_streams()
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
        if not self._has_failed and not self._take_some(data) and not self._backlog:
            self._backlog = asyncio.get_running_loop().create_task(self._take_backlog())
            self._pace()

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _pace(self) -> None:
        """Many frames call for an answer, so a client that does not read is not read either."""
        if self._transport.is_closing():
            return
        if self._is_clogged or self._backlog:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    async def _take_backlog(self) -> None:
        turns.client.set(self.connection.client)
        await turns.for_long_work()
        while not self._has_failed and not self._take_some():
            await turns.for_long_work()
        self._backlog = None
        self._pace()

    def _take_some(self, data: bytes = b"") -> bool:
        """Whether that was all the frames that have come."""
        left = _FRAMES_A_ROUND
        try:
            self.h2.add(data)
            while left > 0:
                happened, work = self.h2.take_frame()
                if not work:
                    break
                left -= work
                for event in happened:
                    self._take(event)
        except ProtocolError as error:
            self._fail(error)
            return True
        self._keep_wide_open()
        self.flush()
        return left > 0

    def _take(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.RequestReceived():
                self._open(event.stream_id, dict(event.headers))
            case events.DataReceived() if stream:
                stream.take_data(event.data)
            case events.StreamEnded() if stream:
                stream.has_ended = True
                stream.wake()
            case events.WindowUpdated() if stream:
                stream.wake()
            case events.WindowUpdated(stream_id=0):
                self._widened.set()
            case events.StreamReset() if stream:
                self._forget(event.stream_id).task.cancel()
            case events.RemoteSettingsChanged():
                for each in self.streams.values():
                    each.wake()
            case events.SettingsAcknowledged():
                self._are_settings_acknowledged = True
                for each in self.streams.values():
                    each.allow(0)  # with a window below zero, h2 would refuse even the empty frame that ends a stream
                    each.wake()
                self._tell_first_window()

    def _fail(self, error: ProtocolError) -> None:
        self._has_failed = True
        self.h2.clear_outbound_data_buffer()  # its own GOAWAY gives no reason
        self.go_away(error.error_code, str(error))
        self._cancel_streams()
        asyncio.get_running_loop().call_soon(self.connection.close)

    def _keep_wide_open(self) -> None:
        """The streams' windows bound what we hold. With a narrow one for all, those that wait would stop the rest."""
        window = self.h2.inbound_flow_control_window
        if window < _WIDEST_WINDOW // 2:
            self.h2.increment_flow_control_window(_WIDEST_WINDOW - window)

    def _open(self, number: int, headers: dict[bytes, bytes]) -> None:
        if self._is_going or len(self.streams) >= MOST_STREAMS:
            self.h2.reset_stream(number, ErrorCodes.REFUSED_STREAM)
            return
        self._last_stream = number
        stream = self.streams[number] = Stream(self, number, headers)
        stream.task = asyncio.get_running_loop().create_task(self._run(number, stream))
        # The window narrows once there are too many calls, and widens again only when a call is alone.
        if len(self.streams) in (1, _MOST_WIDE + 1):
            self._first_window = WIDE_WINDOW if len(self.streams) == 1 else _NARROW_WINDOW
            self._tell_first_window()

    def _tell_first_window(self) -> None:
        """One change at a time: h2 would queue them, and apply one when our first settings are acknowledged."""
        if self._are_settings_acknowledged and self._first_window != self.h2.local_settings.initial_window_size:
            self._are_settings_acknowledged = False
            self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: self._first_window})

    def _cancel_streams(self) -> None:
        for number in list(self.streams):
            self._forget(number).task.cancel()

    def _forget(self, number: int) -> Stream:
        stream = self.streams.pop(number)
        stream.drop()
        return stream

    async def _run(self, number: int, stream: Stream) -> None:
        try:
            await self._serve(stream)
        finally:
            stream.reset(ErrorCodes.INTERNAL_ERROR)  # if it is still open
            if number in self.streams:
                self._forget(number)
            del stream.task  # whose error would hold this frame, and so the stream and its data, in a cycle
