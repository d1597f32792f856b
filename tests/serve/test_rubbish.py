"""Whatever a program sends, the server goes on for the others."""

import asyncio
import contextlib
import copy
import math
import os
import random
import socket

import msgspec
import numpy as np
import pytest

import nnsched
from nnsched import _wire
from nnsched._notice import GREETING, MARK
from nnsched._os import sockets
from nnsched._protocol import to_server
from nnsched._protocol.async_end import AsyncEnd
from tests.graphs import RELU, RELU_OF_X, X, parse
from tests.serving import ThreadedServer

STEP = parse("(float[N, 4] x, float[1] s, int64 n) => (float[N, 4] y, float[1] t) { y = Relu(x)  t = Neg(s) }")
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    1 << 40,
    (1 << 64) - 1,
    -(1 << 62),
    math.nan,
    math.inf,
    -math.inf,
    1e300,
    "",
    "x",
    "y",
]
ODD += ["object", "packed", "float64", "V8", b"", b"\xff" * 9, [], [0], [-1], [1 << 62, 4], [[1]], {}, {"x": 1}]


@pytest.fixture(scope="module")
def server():
    with ThreadedServer() as server:
        yield server


@pytest.fixture
async def bystander(server):
    async with nnsched.Runtime.connect(server.path) as runtime:
        models = await runtime.compile(RELU), await runtime.compile(STEP)
        yield runtime
        assert (await models[0].run(X))["y"].tolist() == RELU_OF_X
        assert (await models[1].run({"x": -X["x"][None], "s": [1], "n": 0}))["y"].tolist() == [[1, 0, 3, 0]]
        while runtime._client.connection.status()["programs"]:
            await asyncio.sleep(0.01)
        core = server.server._core
        assert not core.dispatcher._executions and len(core.models._open) == 2


def exchange(path, data):
    with socket.socket(socket.AF_UNIX) as end, contextlib.suppress(ConnectionError):
        end.connect(str(path))
        end.sendall(data)
        end.shutdown(socket.SHUT_WR)
        return end.makefile("rb").read()


def test_bytes_that_are_no_messages(server, bystander):
    numbers, greeting = random.Random(0), GREETING.pack(MARK, to_server.VERSION)
    earlier = len(server.log.of("program_dropped"))
    for data in b"", b"GET / HTTP/1.1\r\n\r\n", greeting + b"\xff" * 8, greeting + bytes(64):
        exchange(server.path, data)
    for _ in range(200):
        body = numbers.randbytes(numbers.choice([1, 5, 50, 5000]))
        exchange(server.path, greeting + len(body).to_bytes(4, "little") + numbers.choice([b"", b"\x94\x91"]) + body)
    assert "expected at most" in server.log.of("program_dropped")[earlier]["reason"]


def spoil(message, numbers):
    places = []

    def walk(holder):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], list | dict):
                walk(holder[key])

    walk(message)
    holder, key = numbers.choice(places)
    other, others_key = numbers.choice(places)
    if (kind := numbers.random()) < 0.1:
        del holder[key]
    elif kind < 0.4 and type(holder[key]) is int:
        holder[key] += numbers.choice([-2, -1, 1, 4096])
    elif kind < 0.5:
        holder[key] = copy.deepcopy(other[others_key])
    else:
        holder[key] = numbers.choice([each for each in ODD if type(each) is type(holder[key]) or kind > 0.9] or ODD)


async def use_everything(runtime):
    model, fence = await runtime.compile(STEP), nnsched.Fence()
    state, x, y = model.state({"s": "t"}), runtime.empty((2, 4), "f"), runtime.empty((2, 4), "f")
    first = model.submit({"x": x, "n": runtime.empty((), "q")}, state=state, wait_for=[fence], into={"y": y}, timeout=9)
    second = model.submit({"x": first["y"], "n": 1}, state=state, timeout_after_fence=9, label="a")
    frames = [model.submit({"x": x[::-1], "s": [1], "n": 2}, supersede=0, wait_for=[second.fence]) for _ in range(3)]
    model.submit({"x": np.ones((1, 4)), "s": [1], "n": 2}, wait_for=[nnsched.Fence()]).cancel()
    fence.signal()
    await model.run({"x": (await frames[-1])["y"], "s": [1], "n": 3})
    await model.aclose()


async def test_messages_with_one_part_spoilt(server, bystander, monkeypatch):
    numbers, send, target = random.Random(0), AsyncEnd.send, {}

    def spoiling(self, message, files=()):
        if self is target.get("end"):
            target["countdown"] -= 1
            if not target["countdown"]:
                spoil(message := msgspec.msgpack.decode(_wire.encode(message)), numbers)
        send(self, message, files)

    monkeypatch.setattr(AsyncEnd, "send", spoiling)
    outcomes = []
    for turn in range(int(os.environ.get("NNSCHED_FUZZ_ROUNDS", 300))):
        runtime = await nnsched.Runtime.connect(server.path).start()
        target.update(
            end=runtime._client.connection.joining.server.link.end, countdown=numbers.randrange(1, 13) if turn else 0
        )
        using = asyncio.ensure_future(use_everything(runtime))
        await asyncio.wait([using], timeout=0.1 if turn else None)  # it may well wait for what never comes
        using.cancel()
        outcomes += await asyncio.gather(using, return_exceptions=True)
        target.clear()
        await runtime.aclose()
    assert outcomes[0] is None and sum(isinstance(each, nnsched.ClosedError) for each in outcomes) > len(outcomes) / 10


async def test_a_file_that_the_program_could_not_read_itself_is_refused(server, bystander, tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(bytes(1 << 20))  # the program reads a small one itself
    monkeypatch.setattr("os.O_NONBLOCK", os.O_PATH)  # which needs no right to the file
    async with nnsched.Runtime.connect(server.path) as runtime:
        with pytest.raises(nnsched.ClosedError, match="not open for reading"):
            await runtime.compile(path)


async def test_another_version_is_told_which_to_upgrade(server, monkeypatch):
    assert exchange(server.path, GREETING.pack(MARK, 99)) == GREETING.pack(MARK, to_server.VERSION)

    async def newer(end):
        return to_server.VERSION + 1

    monkeypatch.setattr("nnsched._connection.remote.dialling.read_greeting", newer)
    with pytest.raises(nnsched.UnsupportedError, match=r"speaks version \d+ .* upgrade the program's"):
        await nnsched.Runtime.connect(server.path).start()


@pytest.mark.parametrize(("group", "mode"), [(None, 0o600), (os.getegid(), 0o660)])
async def test_only_the_owner_and_a_named_group_may_connect(group, mode, monkeypatch):
    with ThreadedServer(group=group) as server:
        assert server.path.stat().st_mode & 0o777 == mode
        for groups in {4321}, {4321, os.getegid()}:
            monkeypatch.setattr(sockets, "peer_of", lambda _, groups=groups: sockets.Peer(1, 4321, groups))
            refusal = pytest.raises(nnsched.ClosedError, match="user 4321 is not its owner")
            with contextlib.nullcontext() if group in groups else refusal:
                await (await nnsched.Runtime.connect(server.path).start()).aclose()
