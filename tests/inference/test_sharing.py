"""The parts that bound what clients share, each by itself."""

import asyncio
import functools
import json
import os
import tempfile
import types

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from tritonclient.grpc import service_pb2 as pb

import nnsched
from bare_clients import grpc_inference
from nnsched._serve.inference import json_envelope, json_tensors, rpc_messages, transfers, turns
from nnsched._serve.inference.clients import Client
from nnsched._serve.inference.exchange import RefusedError
from nnsched._serve.inference.shared_memory import SharedMemory
from nnsched._serve.inference.stock import Stock
from nnsched._serve.inference.transfers import Transfers
from tests.graphs import parse
from tests.inference.direct import connection

MEGABYTE = 1 << 20


def fill(stock, holder):
    claims = []
    while stock.has_room(holder, 1):
        claims.append(stock.claim(holder, 1))
    return claims


def test_a_connection_gets_a_third_a_client_half_and_another_has_room():
    stock, client = Stock(600), Client("rude")
    held = [len(fill(stock, connection(client))) for _ in range(20)]
    assert (held[0], sum(held), len(fill(stock, connection()))) == (200, 300, 100)


async def test_waiters_take_turns_by_connection_and_one_that_leaves_takes_nothing():
    stock, client, order = Stock(2), Client("one"), []
    busy, other, first = connection(client), connection(client), stock.claim(connection(client), 1)

    async def use(name, holder):
        with stock.claim(holder) as claim:
            await claim.grow_to(1)
            order.append(name)

    tasks = [asyncio.create_task(use(*each)) for each in [*zip("abcd", [busy] * 4, strict=True), ("other", other)]]
    await asyncio.sleep(0)
    tasks[1].cancel()  # while it waits
    first.release()
    tasks[0].cancel()  # as it gets its room
    await asyncio.gather(*tasks, return_exceptions=True)
    assert (order, stock.total, stock.waiting) == (["other", "c", "d"], 0, 0)


async def test_only_a_slow_client_that_is_in_the_way_is_closed_early():
    transfers, client = Transfers(MEGABYTE), Client("crowded")
    stalled, quick, modest = connection(client), connection(client), connection()
    claims = [
        transfers.stock.claim(each, size)
        for each, size in zip((stalled, quick, modest), (2 << 20, 2 << 20, 1), strict=True)
    ]
    with (
        transfers.waiting_for_client(claims[0]),
        transfers.waiting_for_client(claims[1]),
        transfers.waiting_for_client(claims[2]),
    ):
        began = max(each.began for each in transfers._moving)
        transfers.close_stalled(began + 3)
        assert not stalled.closed
        waiting = asyncio.create_task(transfers.make_room(transfers.stock.claim(connection(client)), MEGABYTE))
        await asyncio.sleep(0)
        quick.moved += MEGABYTE
        transfers.close_stalled(began + 6)
        assert [bool(each.closed) for each in (stalled, quick, modest)] == [True, False, False]
        transfers.close_stalled(began + 61)
        assert modest.closed
    claims[0].release()
    await waiting


async def test_answers_that_are_larger_than_expected_do_not_pile_up(direct):
    await direct.load(parse("(int64[1] x) => (int64[N] y) { y = Expand(x, x) }"))
    await direct.infer({"x": np.int64([1])})
    with (
        direct.service.answers.stock.claim(direct.connection, 4 * MEGABYTE),
        pytest.raises(RefusedError, match="not read"),
    ):
        await direct.infer({"x": np.int64([400_000])})
    assert len((await direct.infer({"x": np.int64([1_000_000])}))["y"]) == 1_000_000  # one alone may have any size


def test_regions_of_shared_memory_are_bounded_and_cleared_for_each_client():
    memory, rude, other = SharedMemory(is_on=True, most_bytes=100), connection(), connection(Client("elsewhere"))
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="nnsched-test-") as file:
        file.truncate(60)
        register = functools.partial(memory.register, key=os.path.basename(file.name), offset=0, byte_size=60)
        with pytest.raises(nnsched.ResourceExhaustedError, match="too many regions"):
            for number in range(257):
                register(str(number), connection=rude)
        register("other", connection=other)
    memory.unregister("", connection())
    assert [each["name"] for each in memory.status("")] == ["other"]
    with pytest.raises(nnsched.ResourceExhaustedError, match="120 bytes"):
        memory.bytes_in([{"shared_memory_region": "other", "shared_memory_byte_size": 60}] * 2)


async def test_long_work_goes_to_one_client_after_another():
    order = []

    async def work(client):
        turns.client.set(client)
        await turns.for_long_work()
        order.append(client.machine)

    await asyncio.gather(*map(work, [*[Client("rude")] * 50, Client("other")]))
    assert order.index("other") == 1


LOW, HIGH = (nnsched.Priority.LOW, False), (nnsched.Priority.HIGH, False)


async def send(urgency, sent):
    turns.urgency.set(urgency)
    async for piece in transfers.pieces([bytes(2 * transfers.PIECE)]):
        sent.append(len(piece))


async def rounds():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
def load(monkeypatch):
    """What /proc/loadavg says, on two cores. Work that gives way looks again in each round, and for ever."""
    load = types.SimpleNamespace(text="0.1 0.2 0.3 3/100 999")
    monkeypatch.setattr(turns.machine, "setting", lambda _: load.text)
    monkeypatch.setattr(turns, "_cores", lambda: 2)
    monkeypatch.setattr(turns, "_SECONDS_A_LOOK", 0)
    monkeypatch.setattr(turns, "_LOOKS_A_PIECE", 1 << 60)
    return load


async def test_a_large_answer_waits_only_for_a_more_urgent_request_on_a_full_machine(load):
    bulk, equal = [], []
    with turns.running(HIGH):
        sending = asyncio.gather(send(LOW, bulk), send(HIGH, equal))
        await rounds()
        assert (len(bulk), len(equal)) == (0, 2)
    await sending
    assert len(bulk) == 2
    load.text = "0.1 0.2 0.3 2/100 999"
    with turns.running(HIGH):
        await asyncio.create_task(send(LOW, bulk))
    assert len(bulk) == 4


async def test_a_large_answer_is_not_starved(load, monkeypatch):
    monkeypatch.setattr(turns, "_LOOKS_A_PIECE", 3)
    with turns.running(HIGH):
        await asyncio.create_task(send(LOW, sent := []))
    assert len(sent) == 2


async def test_a_large_upload_waits_for_a_more_urgent_request(load):
    async def chunks():
        for _ in range(4):
            come.append(True)
            yield bytes(transfers.PIECE // 2)

    async def upload():
        turns.urgency.set(LOW)
        return await bodies.gather(chunks(), bodies.stock.claim(connection()), most=1 << 20)

    come, bodies = [], Transfers(1 << 20)
    with turns.running(HIGH):
        uploading = asyncio.create_task(upload())
        await rounds()
        assert len(come) == 2
    assert len(await uploading) == 2 * transfers.PIECE


async def test_a_large_input_is_copied_in_pieces_which_an_urgent_request_overtakes(direct, load):
    await direct.load(parse("(float[N, M] x) => (float[N, M] y) { y = Neg(x) }"))
    x = np.arange(3 * 100_001, dtype="f").reshape(3, -1)
    bulk = asyncio.create_task(direct.infer({"x": x}, priority=3))
    assert await direct.infer({"x": [[1]]}, priority=1) == {"y": [[-1]]}
    assert direct.connection.urgency == LOW and not bulk.done() and not turns._running[LOW]
    assert await bulk == {"y": (-x).tolist()}


TRICKY = strategies.text('"\\[]{}:, data', max_size=200)


@hypothesis.given(
    strategies.lists(strategies.lists(strategies.lists(TRICKY, max_size=9), max_size=3), max_size=3), TRICKY
)
async def test_data_is_taken_out_of_json_whole(tensors, other):
    given = {"id": other, "inputs": [{"data": each, "name": other} for each in tensors]}
    text = json.dumps(given).replace('{"data"', '{"d\\u0061ta" ', 1)
    turns.client.set(Client(""))
    envelope, arrays = await json_envelope.split(memoryview(text.encode()))
    assert [json.loads(bytes(each)) for each in arrays] == tensors
    assert json.loads(envelope) == given | {"inputs": [{"data": [n], "name": other} for n in range(len(tensors))]}


@pytest.mark.parametrize("text", [b"[1 2]", b"[[1][2]]", b"[1,,2]"])
async def test_numbers_that_no_parser_has_seen_are_not_run_together(text):
    with pytest.raises(nnsched.InvalidRequestError, match="not INT8"):
        await json_tensors.read(text, "INT8", [1], "x")


async def test_a_large_message_has_to_be_mostly_tensors():
    turns.client.set(Client(""))
    contents = {"fp32_contents": [1.0] * 100_000}
    typed = pb.ModelInferRequest(inputs=[{"name": "x", "contents": contents}]).SerializeToString()
    for data in grpc_inference("m", [1] * 100_000), typed:
        assert (await rpc_messages.request_in(data))[0].inputs[0].name == "x"
        with pytest.raises(nnsched.InvalidRequestError, match="is no ModelInferRequest"):
            await rpc_messages.request_in(data[:-1])
    shaped = pb.ModelInferRequest(inputs=[{"shape": [1] * 300_000}]).SerializeToString()
    for data in b"\x2a\x00" * 200_000, shaped:
        with pytest.raises(RefusedError, match="apart from its tensors"):
            await rpc_messages.request_in(data)
