"""A rude client is the one that suffers, even beside a neighbour at its own address."""

import asyncio
import contextlib
import gzip

import pytest
from tritonclient.grpc import service_pb2 as pb

import bare_clients
import rude_clients
from bare_clients import grpc_inference, http_answer, http_inference, message, posting
from nnsched._serve.inference.listening import MOST_CONNECTIONS
from rude_clients import NEIGHBOUR, RUDE

LIMIT = 4 << 20  # so a client has 16 MiB for its bodies, and as much for its answers
ELEMENTS = 2_000_000  # more than the kernel takes off our hands


@pytest.fixture(scope="module")
def server():
    with rude_clients.server("--body-limit", str(LIMIT)) as server:
        lines = len(server.log)
        yield server
        assert server.log[lines:] == []


@pytest.fixture(scope="module", autouse=True)
async def one_large_answer(server):
    """By which the server learns how much room such an answer needs."""
    await post(server, http_inference("large", [ELEMENTS], binary_data_output=True))


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def post(server, data, source=RUDE):
    async with bare_clients.connected(server.http, source) as (reader, writer):
        writer.write(data)
        return await http_answer(reader)


async def read_to_the_end(reader):
    """How many bytes came before the server closed it."""
    size = 0
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            size += len(data)
    return size


async def test_unread_answers_over_http(server, stack):
    large, ends = http_inference("large", [ELEMENTS], binary_data_output=True), []
    assert (await post(server, large))[0] == 200
    for _ in range(2):
        reader, writer = await stack.enter_async_context(bare_clients.connected(server.http, RUDE))
        writer.write(large)
        await reader.readuntil(b"\r\n\r\n")
        ends.append(reader)
    for source in NEIGHBOUR, RUDE:
        status, body = await post(server, large, source)
        assert status == 200 and len(body) > 4 * ELEMENTS
    late = await asyncio.gather(*(each.readexactly(4 * ELEMENTS) for each in ends), return_exceptions=True)
    assert any(isinstance(each, bare_clients.BROKEN) for each in late)


async def test_stalled_uploads_over_http(server):
    async def stall():
        async with bare_clients.connected(server.http, RUDE) as (reader, writer):
            writer.write(posting("/v2/models/tiny/infer", bytes(LIMIT - 1), length=LIMIT))
            assert await read_to_the_end(reader) == 0

    stalling = [asyncio.create_task(stall()) for _ in range(5)]
    assert (await post(server, http_inference("tiny", [1] * 100_000), NEIGHBOUR))[0] == 200
    done, _ = await asyncio.wait(
        stalling, timeout=50, return_when=asyncio.FIRST_COMPLETED
    )  # sooner than any upload's end
    for task in stalling:
        task.cancel()
    assert done and not any(task.exception() for task in done)


@pytest.mark.parametrize(
    ("method", "data"),
    [
        ("ModelInfer", message(grpc_inference("large", [ELEMENTS]))),
        ("ModelStreamInfer", message(grpc_inference("large", [ELEMENTS])) * 2),
        ("ModelStreamInfer", message(bytes(LIMIT))[:-1]),
    ],
    ids=["unread answers", "an unread stream", "messages that never end"],
)
async def test_a_grpc_connection_that_holds_too_much_is_closed(server, method, data):
    with pytest.raises(ExceptionGroup) as raised:
        async with asyncio.timeout(50), bare_clients.channel(server.grpc, RUDE, reads=False) as channel:
            for _ in range(9):
                await channel.send(channel.begin(method), data)
            await asyncio.Event().wait()
    assert raised.group_contains(bare_clients.BROKEN)
    async with bare_clients.channel(server.grpc, RUDE) as channel:
        assert len(await channel.call("ModelInfer", grpc_inference("large", [ELEMENTS]))) > 4 * ELEMENTS


async def test_polite_clients_that_want_more_than_there_is_only_wait(server):
    x, large = [1] * 500_000, http_inference("large", [ELEMENTS], binary_data_output=True)
    answers = await asyncio.gather(*(post(server, large) for _ in range(8)))
    assert {status for status, _ in answers} == {200}
    async with bare_clients.channel(server.grpc, RUDE) as channel:
        data = grpc_inference("tiny", x)
        calls = [channel.call("ModelInfer", data) for _ in range(20)]
        calls += [channel.call("ModelInfer", gzip.compress(data), "gzip") for _ in range(20)]
        sizes = [
            len(pb.ModelInferResponse.FromString(each).raw_output_contents[0]) for each in await asyncio.gather(*calls)
        ]
    assert sizes == [4 * len(x)] * 40


@pytest.mark.parametrize("way", rude_clients.NEIGHBOURS)
async def test_idle_connections_lose_their_places(server, stack, way):
    before = await stack.enter_async_context(rude_clients.NEIGHBOURS[way](server))
    await before()
    opening = (bare_clients.connected(getattr(server, way), RUDE) for _ in range(MOST_CONNECTIONS))
    ends = [await stack.enter_async_context(each) for each in opening]
    async with rude_clients.NEIGHBOURS[way](server, RUDE) as after:
        await after()
    await read_to_the_end(ends[0][0])
    await before()


async def test_idle_streams_use_up_only_their_own_clients_calls(server, stack):
    tiny = grpc_inference("tiny", [1])
    channels = [await stack.enter_async_context(bare_clients.channel(server.grpc, RUDE)) for _ in range(2)]
    for channel in channels:
        for _ in range(900):
            channel.begin("ModelStreamInfer")
    assert await asyncio.gather(*(each.call("ModelInfer", tiny) for each in channels)) == [b"", b""]
    for source in NEIGHBOUR, RUDE:
        async with rude_clients.NEIGHBOURS["grpc"](server, source) as call:
            await call()


async def test_a_stream_that_is_left_with_a_thousand_answers_unread_ends_quietly(server):
    """The fixture looks at the log. The first answer cannot leave, so the others queue up behind it."""
    data = message(grpc_inference("large", [100_000])) + message(grpc_inference("absent", [1])) * 1000
    async with bare_clients.channel(server.grpc, RUDE, reads=False) as channel:
        # More than its window follows them, which can be sent only once they have been read.
        await channel.send(stream := channel.begin("ModelStreamInfer"), data + message(bytes(2 << 20))[:-1])
        channel.cancel(stream)
        async with rude_clients.NEIGHBOURS["grpc"](server) as call:
            await call()


async def test_rubbish_is_not_logged(server):
    """The fixture looks at the log."""
    broken = b"POST /v2/models/tiny/infer HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
    for address, data in (server.http, b"\0\r\n\r\n"), (server.http, broken), (server.grpc, b"GET / HTTP/1.1\r\n" * 9):
        async with bare_clients.connected(address, RUDE) as (reader, writer):
            writer.write(data)
            await read_to_the_end(reader)
    async with bare_clients.channel(server.grpc, RUDE) as channel:
        assert [await channel.call(method, b"\xff") for method in ("ModelInfer", "ModelReady", "Absent")] == [b""] * 3
