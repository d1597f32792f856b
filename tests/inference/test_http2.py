"""gRPC's wire, with no socket. gRPC's own library is the client in the other tests."""

import asyncio
import itertools
import struct

import hpack
import hypothesis
import pytest
from h2.errors import ErrorCodes as Code
from hypothesis import strategies

from bare_clients import DATA, HEADERS, PING, RESET, SETTINGS, WINDOW_UPDATE, frame, message
from nnsched import Error
from nnsched._serve.inference import http2, turns
from nnsched._serve.inference.exchange import status_of
from nnsched._serve.inference.rpc_call import Call
from nnsched._serve.inference.stock import Stock
from nnsched._serve.inference.transfers import Transfers
from tests.inference.direct import connection

LIMIT, WIDE, WINDOW = 1 << 22, http2.WIDE_WINDOW, 65535
GO_AWAY, CONTINUATION, PREFACE = 7, 9, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
ACKNOWLEDGED = frame(SETTINGS, 1, 0)
FIELDS = {":method": "POST", ":path": "/echo", "content-type": "application/grpc", "te": "trailers"}
BLOCK = hpack.Encoder().encode(FIELDS)


class Wire:
    """The transport of a session whose calls answer with their message."""

    def __init__(self):
        self.written, self.is_reading, self.bodies = b"", True, Transfers(LIMIT)
        self.session = http2.Session(connection(), serve=self.echo, sessions=set(), unplaced=Stock(2 * WIDE))
        self.session.connection_made(self)

    async def echo(self, stream):
        turns.client.set(stream.connection.client)
        call = Call(stream)
        with self.bodies.stock.claim(call.connection) as claim:
            try:
                await call.write([await call.read(self.bodies, claim, LIMIT)], is_last=True)
            except Error as error:
                call.end(status_of(error), str(error))

    def write(self, data):
        self.written += data

    def is_closing(self):
        return False

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    async def send(self, *pieces):
        for piece in pieces:
            self.session.data_received(piece)
        for _ in range(100):  # rounds of the loop, after which all that can go on has
            await asyncio.sleep(0)

    def sent(self, kind, stream):
        rest, found = self.written, []
        while rest:
            end = 9 + int.from_bytes(rest[:3])
            if (rest[3], int.from_bytes(rest[5:9])) == (kind, stream):
                found.append(rest[9:end])
            rest = rest[end:]
        return found

    def status(self, stream):
        return dict(hpack.Decoder().decode(self.sent(HEADERS, stream)[-1])).get("grpc-status")


@pytest.fixture
async def wire():
    await (wire := Wire()).send(PREFACE, ACKNOWLEDGED)
    yield wire
    wire.session.connection_lost(None)


def data_frames(stream, data):
    return b"".join(frame(DATA, 0, stream, data[at : at + 16384]) for at in range(0, len(data), 16384))


@hypothesis.given(strategies.integers(1, 60))
async def test_calls_are_read_however_they_are_cut(size):
    hello = message(b"hello")
    first = frame(HEADERS, 8 | 32, 1, b"\x02" + bytes(5) + BLOCK[:7] + b"..") + frame(CONTINUATION, 4, 1, BLOCK[7:])
    padded = frame(DATA, 8, 1, b"\x03" + hello[:3] + b"...")
    second = frame(HEADERS, 4, 3, BLOCK) + frame(DATA, 1, 3, message(b""))
    data = PREFACE + first + padded + second + frame(99, 0, 0, b"unknown") + frame(DATA, 1, 1, hello[3:])
    await (wire := Wire()).send(*(data[at : at + size] for at in range(0, len(data), size)))
    assert (wire.sent(DATA, 1), wire.sent(DATA, 3)) == ([hello], [message(b"")])
    assert (wire.status(1), wire.status(3), wire.session.streams) == ("0", "0", {})


async def test_an_answer_keeps_within_both_windows_and_the_size_of_a_frame(wire):
    def come():
        return len(b"".join(wire.sent(DATA, 1)))

    asked = message(bytes(range(250)) * 400)
    await wire.send(frame(SETTINGS, 0, 0, (4).to_bytes(2) + (10).to_bytes(4)), frame(HEADERS, 4, 1, BLOCK))
    await wire.send(data_frames(1, asked[:WINDOW]))
    await wire.send(data_frames(1, asked[WINDOW:]))
    assert come() == 10
    await wire.send(frame(WINDOW_UPDATE, 0, 1, (5).to_bytes(4)))
    assert come() == 15
    await wire.send(frame(SETTINGS, 0, 0, (4).to_bytes(2) + LIMIT.to_bytes(4)))
    assert come() == WINDOW
    await wire.send(frame(WINDOW_UPDATE, 0, 0, LIMIT.to_bytes(4)))
    assert b"".join(wire.sent(DATA, 1)) == asked and max(map(len, wire.sent(DATA, 1))) == 16384
    assert wire.status(1) == "0" and wire.sent(RESET, 1) == [bytes(4)]  # as its client has not ended it


async def test_the_rest_of_a_large_message_may_come_only_once_it_has_room(wire):
    with wire.bodies.stock.claim(connection(), wire.bodies.stock.capacity):
        await wire.send(frame(HEADERS, 4, 1, BLOCK), data_frames(1, message(bytes(LIMIT))[:WIDE]))
        assert wire.sent(WINDOW_UPDATE, 1) == [] and wire.session.unplaced.total > WIDE // 2
    await wire.send()
    assert wire.sent(WINDOW_UPDATE, 1) and not wire.session.unplaced.total and not wire.session.connection.closed


async def test_a_client_that_sends_past_its_window_is_closed(wire):
    with wire.bodies.stock.claim(connection(), wire.bodies.stock.capacity):
        await wire.send(frame(HEADERS, 4, 1, BLOCK), data_frames(1, message(bytes(LIMIT))[: WIDE + 1]))
    assert wire.sent(GO_AWAY, 0)[0][4:8] == Code.FLOW_CONTROL_ERROR.to_bytes(4) and wire.session.connection.closed


async def test_many_calls_get_narrow_windows_and_a_client_that_ignores_them_is_closed(wire):
    def window():
        return dict(struct.iter_unpack(">HI", wire.sent(SETTINGS, 0)[-1]))[4]

    numbers, start = range(1, 11, 2), message(bytes(LIMIT))[:WIDE]
    with wire.bodies.stock.claim(connection(), wire.bodies.stock.capacity):
        await wire.send(*(frame(HEADERS, 4, number, BLOCK) for number in numbers[:-1]))
        assert window() == WIDE
        await wire.send(frame(HEADERS, 4, numbers[-1], BLOCK))
        assert window() == WINDOW and not wire.session.connection.closed
        await wire.send(*(data_frames(number, start) for number in numbers))
        assert wire.session.connection.closed
        await wire.send(*(frame(RESET, 0, number, bytes(4)) for number in numbers), frame(HEADERS, 4, 11, BLOCK))
        assert window() == WINDOW
        await wire.send(ACKNOWLEDGED)
    assert (window(), wire.session.unplaced.total) == (WIDE, 0)


async def test_the_same_bytes_are_other_headers_once_the_table_has_changed(wire):
    newest, adds_one = b"\xbe", hpack.Encoder().encode({"other": "field"})
    blocks = BLOCK, newest, newest, adds_one + b"\xbf", adds_one + b"\xbf", newest
    wire.session.data_received(b"".join(frame(HEADERS, 4, 2 * at + 1, block) for at, block in enumerate(blocks)))
    decoder = hpack.Decoder()
    expected = [dict(decoder.decode(block, raw=True)) for block in blocks]
    assert [each.headers for each in wire.session.streams.values()] == expected


async def test_a_call_may_end_after_its_window_has_shrunk_below_what_it_has_sent(wire):
    asked = message(bytes(2 * WINDOW))
    with wire.bodies.stock.claim(connection(), wire.bodies.stock.capacity):
        await wire.send(*(frame(HEADERS, 4, number, BLOCK) for number in range(1, 11, 2)), data_frames(1, asked))
        await wire.send(ACKNOWLEDGED + frame(DATA, 1, 1))
    await wire.send(*(frame(WINDOW_UPDATE, 0, number, LIMIT.to_bytes(4)) for number in (0, 1)))
    assert (b"".join(wire.sent(DATA, 1)), wire.status(1), wire.session.connection.closed) == (asked, "0", [])


async def test_one_stream_too_many_is_refused_and_a_client_that_is_leaving_gets_its_answers(monkeypatch):
    monkeypatch.setattr(http2, "MOST_STREAMS", 1)
    await (wire := Wire()).send(PREFACE, frame(HEADERS, 4, 1, BLOCK), frame(HEADERS, 5, 3, BLOCK))
    await wire.send(frame(GO_AWAY, 0, 0, bytes(8)), frame(DATA, 1, 1, message(b"late")))
    assert (wire.status(1), wire.sent(RESET, 3)) == ("0", [Code.REFUSED_STREAM.to_bytes(4)])


async def test_data_after_its_end_resets_only_that_stream_and_what_its_call_still_writes_is_dropped(wire):
    wire.session.data_received(frame(HEADERS, 5, 1, BLOCK))
    stream = wire.session.streams[1]
    await wire.send(frame(DATA, 0, 1, b"more"))
    await Call(stream).write([b"late"], is_last=True)
    assert (wire.sent(RESET, 1), wire.sent(HEADERS, 1)) == ([Code.STREAM_CLOSED.to_bytes(4)], [])
    assert not wire.session.connection.closed


async def test_settings_and_closed_streams_do_not_pile_up(wire):
    h2, known = wire.session.h2, len(wire.session.h2.remote_settings)
    await wire.send(frame(SETTINGS, 0, 0, b"".join(struct.pack(">HI", code, 1) for code in range(100, 1100))))
    await wire.send(*(frame(HEADERS, 4, each, BLOCK) + frame(RESET, 0, each, bytes(4)) for each in range(1, 401, 2)))
    assert (h2.highest_inbound_stream_id, len(h2.remote_settings)) == (399, known)
    assert len(h2.streams) + len(h2._closed_streams) < 100


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"", "3"), (message(b"whole")[:-1], "3"), (b"\0\x7f\0\0\0", "8"), (message(b"", is_compressed=True), "12")],
)
async def test_a_bad_message_fails_only_its_call(wire, data, status):
    await wire.send(frame(HEADERS, 4, 1, BLOCK), frame(DATA, 1, 1, data))
    assert (wire.status(1), len(wire.sent(HEADERS, 1)), wire.session.connection.closed) == (status, 1, [])


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (frame(DATA, 0, 1, bytes(65537)), Code.FRAME_SIZE_ERROR),
        (frame(DATA, 0, 1, bytes(WIDE))[:200_000], Code.ENHANCE_YOUR_CALM),
        (frame(SETTINGS, 0, 0, bytes(7)), Code.FRAME_SIZE_ERROR),
        (frame(SETTINGS, 0, 0, (5).to_bytes(2) + bytes(4)), Code.PROTOCOL_ERROR),
        (frame(HEADERS, 4 | 8, 1, b"\x09" + BLOCK[:3]), Code.PROTOCOL_ERROR),
        (frame(HEADERS, 4, 2, BLOCK), Code.PROTOCOL_ERROR),
        (frame(HEADERS, 4, 1, b"\xff\x7f"), Code.PROTOCOL_ERROR),
        (frame(HEADERS, 4, 1, b"\x82" * 2000), Code.ENHANCE_YOUR_CALM),
        (frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1, bytes(50_000)) * 3, Code.ENHANCE_YOUR_CALM),
        (frame(HEADERS, 0, 1, b" " * 40_000) + frame(CONTINUATION, 4, 1, b" " * 40_000), Code.ENHANCE_YOUR_CALM),
        (frame(HEADERS, 0, 1) + frame(PING, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
        (frame(CONTINUATION, 4, 1, BLOCK), Code.PROTOCOL_ERROR),
    ],
    ids=itertools.count(),
)
async def test_a_broken_rule_ends_the_connection_with_its_code(wire, data, code):
    await wire.send(data)
    assert [int.from_bytes(each[4:8]) for each in wire.sent(GO_AWAY, 0)] == [code] and wire.session.connection.closed


async def test_a_reset_gives_back_its_room_and_a_server_that_stops_takes_no_new_call(wire):
    await wire.send(frame(HEADERS, 4, 1, BLOCK), data_frames(1, message(bytes(LIMIT))[:WINDOW]))
    await wire.send(frame(HEADERS, 4, 3, BLOCK))
    assert wire.bodies.stock.total == LIMIT
    wire.session.go_away()
    await wire.send(frame(RESET, 0, 1, bytes(4)), frame(HEADERS, 4, 5, BLOCK), frame(DATA, 1, 3, message(b"late")))
    assert (wire.bodies.stock.total, wire.sent(GO_AWAY, 0)) == (0, [(3).to_bytes(4) + bytes(4)])
    assert (wire.status(3), wire.sent(RESET, 5)) == ("0", [Code.REFUSED_STREAM.to_bytes(4)])


async def test_many_frames_take_several_rounds_and_a_client_that_does_not_read_is_not_read(wire):
    wire.session.data_received(frame(PING, 0, 0, bytes(8)) * 200)
    assert 0 < len(wire.sent(PING, 0)) < 200 and not wire.is_reading
    wire.session.pause_writing()
    await wire.send()
    assert len(wire.sent(PING, 0)) == 200 and not wire.is_reading
    wire.session.resume_writing()
    assert wire.is_reading


@pytest.mark.parametrize(("timeout", "seconds"), [("2H", 7200), ("3M", 180), ("40S", 40), ("90000000u", 90)])
async def test_a_timeout_is_read_in_its_unit(wire, timeout, seconds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: 100)
        call = Call(http2.Stream(wire.session, 1, {b"grpc-timeout": timeout.encode()}))
    assert call.deadline == pytest.approx(100 + seconds)


@pytest.mark.parametrize("change", [{}, {"te": ""}, {"content-type": "text/plain"}, {":method": "GET"}])
async def test_what_a_web_page_can_send_is_no_call(wire, change):
    headers = {name.encode(): text.encode() for name, text in (FIELDS | change).items()}
    assert Call(http2.Stream(wire.session, 1, headers)).is_grpc == (not change)
