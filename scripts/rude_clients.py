"""Clients that would take a server from all others if it let them, and a polite neighbour to watch it by.

`KINDS` has one for each thing that clients share. Each has so many connections, and goes on until it is cancelled.
"""

import asyncio
import contextlib
import functools
import gzip
import http.client
import itertools
import json
import logging
import multiprocessing
import os
import random
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx.parser
from tritonclient.grpc import service_pb2 as pb

import bare_clients
import processes
import servers
from bare_clients import Channel, grpc_inference, http_answer, http_inference, message, posting
from nnsched._os import process

RUDE, NEIGHBOUR = "127.0.0.2", "127.0.0.3"
POLITE_CALLERS, SECONDS_AT_MOST = 64, 120
MOST_GROWTH = 1 << 30  # bytes of the whole server beside one rude client, as the manual has it
_MEGABYTE, _TINY = 1 << 20, "/v2/models/tiny/infer"
_GRAPHS = {
    "tiny": "(float[N] x) => (float[N] y) { y = Neg(x) }",
    "large": "(float[1] x) => (float[N] y) { size = Cast <to = 7> (x)  y = Expand(x, size) }",
    "sum": "(float[1] x, float[1] s) => (float[1] y, float[1] t) { y = Add(x, s)  t = Identity(y) }",
}
_LARGE = [4e6]  # as an input to `large`, for an answer of 16 MB
Act = Callable[[Any], Awaitable[None]]  # it gets the server
Call = Callable[[], Awaitable[None]]


def write_models(folder: Path) -> None:
    for name, graph in _GRAPHS.items():
        (folder / name / "1").mkdir(parents=True)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {name} {graph}')
        onnx.save(model, folder / name / "1/model.onnx")
    (folder / "sum/config.pbtxt").write_text("sequence_batching { state { input_name: 's' output_name: 't' dims: 1 } }")


@contextlib.contextmanager
def server(*arguments: str) -> Iterator[Any]:
    process.allow_all_descriptors()
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        with servers.inference_server(Path(folder), "--unload-after", "never", *arguments) as started:
            _load_models(started)
            yield started


def _load_models(started: Any) -> None:
    """So that whatever the server logs or grows by from then on is the clients' doing."""
    sequence = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    with contextlib.closing(http.client.HTTPConnection(started.http)) as connection:
        for name in _GRAPHS:
            inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]
            body = json.dumps({"inputs": inputs, "parameters": sequence if name == "sum" else {}})
            connection.request("POST", f"/v2/models/{name}/infer", body)
            answer = json.load(connection.getresponse())
            assert "outputs" in answer, answer
    servers.logged(started, "event='model_loaded'", len(_GRAPHS))


def memory(started: Any) -> int:
    """The bytes of all the server's processes."""
    total = 0
    for pid in started.pid, *processes.descendants(started.pid):
        with contextlib.suppress(OSError, StopIteration):  # it has just ended
            total += processes.memory(pid)
    return total


@contextlib.asynccontextmanager
async def _http_neighbour(started: Any, source: str = NEIGHBOUR) -> AsyncIterator[Call]:
    async def call() -> None:
        writer.write(http_inference("tiny", [number := next(numbers) % 1000]))
        status, body = await http_answer(reader)
        assert status == 200 and json.loads(body)["outputs"][0]["data"] == [-number], (status, body)

    numbers = itertools.count()
    async with bare_clients.connected(started.http, source) as (reader, writer):
        yield call


@contextlib.asynccontextmanager
async def _grpc_neighbour(started: Any, source: str = NEIGHBOUR) -> AsyncIterator[Call]:
    async def call() -> None:
        answer = await channel.call("ModelInfer", grpc_inference("tiny", [number := next(numbers) % 1000]))
        outputs = pb.ModelInferResponse.FromString(answer).raw_output_contents
        assert [np.frombuffer(each, "f").tolist() for each in outputs] == [[-number]], answer

    numbers = itertools.count()
    async with bare_clients.channel(started.grpc, source) as channel:
        yield call


# By the way in. Each opens a connection, and gives a call that makes one tiny request on it and checks the answer.
NEIGHBOURS = {"http": _http_neighbour, "grpc": _grpc_neighbour}


async def _many(count: int, once: Callable[[], Awaitable[None]]) -> None:
    """So many at a time. One whose connection the server closes comes back."""

    async def again() -> None:
        while True:
            try:
                await once()
            except* bare_clients.BROKEN:
                await asyncio.sleep(0.1)

    await asyncio.gather(*(again() for _ in range(count)))


async def _repeat(call: Callable[[], Awaitable[Any]]) -> None:
    while True:
        await call()


def _polite(way: str) -> Act:
    async def once(started: Any) -> None:
        async with NEIGHBOURS[way](started, RUDE) as call:
            await _repeat(call)

    return lambda started: _many(POLITE_CALLERS, functools.partial(once, started))


def _on_sockets(way: str, count: int, make: Callable[[], bytes], then: Callable[..., Awaitable[None]]) -> Act:
    """`make` is called once, and `then` gets what it made, with each connection's reader and writer."""

    async def act(started: Any) -> None:
        async def once() -> None:
            async with bare_clients.connected(getattr(started, way), RUDE) as ends:
                await then(data, *ends)

        data = make()
        await _many(count, once)

    return act


async def _send(data: bytes, writer: asyncio.StreamWriter) -> None:
    for start in range(0, len(data), _MEGABYTE):
        writer.write(data[start : start + _MEGABYTE])
        await writer.drain()


async def _then_wait(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await _send(data, writer)
    while await reader.read(_MEGABYTE):
        pass
    await asyncio.sleep(0.1)


async def _unread(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await _send(data, writer)
    await asyncio.sleep(10)


async def _dribble(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await _send(data, writer)
    while True:
        await asyncio.sleep(0.5)
        await _send(b"0", writer)


async def _in_a_loop(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while True:
        await _send(data, writer)
        await http_answer(reader)


async def _pipelined(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_repeat(lambda: http_answer(reader)))
        while True:
            await _send(data, writer)
            await asyncio.sleep(0)


async def _endless(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(f"POST {_TINY} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
    while not reader.at_eof():
        await _send(data, writer)
        await asyncio.sleep(0)


async def _leaving(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await _send(data, writer)
    await asyncio.sleep(0.002)


async def _starting_sequences(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while True:
        writer.write(http_inference("sum", [1], sequence_id=random.getrandbits(63), sequence_start=True))
        await http_answer(reader)


def _on_channels(
    count: int, each: int, make: Callable[[], bytes], then: Callable[..., Any], *, reads: bool = True
) -> Act:
    """`count` connections, with `then` running `each` times over on every one."""

    async def act(started: Any) -> None:
        async def once() -> None:
            async with bare_clients.channel(started.grpc, RUDE, reads=reads) as channel, asyncio.TaskGroup() as tasks:
                for _ in range(each):
                    tasks.create_task(then(data, channel))

        data = make()
        await _many(count, once)

    return act


async def _calling(data: bytes, channel: Channel, method: str = "ModelInfer", coding: str = "identity") -> None:
    await _repeat(lambda: channel.call(method, data, coding))


async def _streaming(data: bytes, channel: Channel) -> None:
    stream = channel.begin("ModelStreamInfer")
    while True:
        await channel.send(stream, data)
        await asyncio.sleep(0.001)


async def _unfinished(data: bytes, channel: Channel, method: str = "ModelStreamInfer") -> None:
    await channel.send(channel.begin(method), data)
    await asyncio.Event().wait()


async def _cancelling(data: bytes, channel: Channel) -> None:
    while True:
        await channel.send(stream := channel.begin("ModelInfer"), data, is_last=True)
        channel.cancel(stream)
        await asyncio.sleep(0)


def _huge_json(before: str, repeated: str, after: str) -> bytes:
    return posting(_TINY, (before + repeated * (48 * _MEGABYTE // len(repeated)) + after).encode())


def _huge_tensor() -> bytes:
    count = 48 * _MEGABYTE // 2 + 1
    return _huge_json(f'{{"inputs":[{{"name":"x","datatype":"FP32","shape":[{count}],"data":[', "1,", "1]}]}")


def _bomb() -> bytes:
    return gzip.compress(bytes(96 * _MEGABYTE), 6)


def _most_of_a_message() -> bytes:
    return message(bytes(48 * _MEGABYTE))[:-1]


class Kind(NamedTuple):
    """`way` is its way in, and its neighbour's."""

    way: str
    act: Act


def _http(count: int, make: Callable[[], bytes], then: Callable[..., Awaitable[None]]) -> Kind:
    return Kind("http", _on_sockets("http", count, make, then))


def _grpc(count: int, each: int, make: Callable[[], bytes], then: Callable[..., Any], *, reads: bool = True) -> Kind:
    return Kind("grpc", _on_channels(count, each, make, then, reads=reads))


POLITE = {way: Kind(way, _polite(way)) for way in NEIGHBOURS}
KINDS = {
    "HTTP answers unread": _http(200, lambda: http_inference("large", _LARGE, binary_data_output=True), _unread),
    "HTTP answers as JSON, unread": _http(200, lambda: http_inference("large", _LARGE), _unread),
    "HTTP uploads that stall": _http(
        40, lambda: posting(_TINY, bytes(47 * _MEGABYTE), length=48 * _MEGABYTE), _dribble
    ),
    "HTTP uploads with no end": _http(8, lambda: b"100000\r\n%s\r\n" % bytes(_MEGABYTE), _endless),
    "HTTP headers that never end": _http(1200, lambda: b"GET /v2 HTTP/1.1\r\nSlow: ", _dribble),
    "HTTP gzip bombs": _http(40, lambda: posting(_TINY, _bomb(), "Content-Encoding: gzip"), _in_a_loop),
    "HTTP huge tensors as JSON": _http(8, _huge_tensor, _in_a_loop),
    "HTTP huge JSON of nothing": _http(
        4, lambda: _huge_json('{"inputs":[],"parameters":{"a":[', "[],", "0]}}"), _in_a_loop
    ),
    "HTTP flood on many connections": _http(900, lambda: http_inference("tiny", [1]), _in_a_loop),
    "HTTP flood of pipelined mistakes": _http(200, lambda: posting("/v2/models/absent/infer", b"{}") * 100, _pipelined),
    "HTTP flood of metrics": _http(200, lambda: b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n", _in_a_loop),
    "HTTP requests left at once": _http(32, lambda: http_inference("tiny", [1]), _leaving),
    "HTTP sequences that never end": _http(64, bytes, _starting_sequences),
    "HTTP rubbish": _http(32, lambda: os.urandom(1000), _then_wait),
    "gRPC idle connections": Kind("grpc", _on_sockets("grpc", 1200, bytes, _then_wait)),
    "gRPC rubbish": Kind("grpc", _on_sockets("grpc", 32, lambda: os.urandom(1000), _then_wait)),
    "gRPC answers unread": _grpc(4, 100, lambda: grpc_inference("large", _LARGE), _calling, reads=False),
    "gRPC stream unread": _grpc(4, 4, lambda: message(grpc_inference("large", _LARGE)) * 100, _streaming, reads=False),
    "gRPC messages that never end": _grpc(4, 16, _most_of_a_message, _unfinished),
    "gRPC idle streams": _grpc(8, 1000, bytes, _unfinished),
    "gRPC gzip bombs": _grpc(2, 100, _bomb, functools.partial(_calling, coding="gzip")),
    "gRPC huge messages of nothing": _grpc(2, 2, lambda: b"\x2a\x00" * 24 * _MEGABYTE, _calling),
    "gRPC flood on one stream": _grpc(1, 1, lambda: message(grpc_inference("tiny", [1])) * 1000, _streaming),
    "gRPC flood on many streams": _grpc(4, 200, lambda: message(grpc_inference("tiny", [1])) * 1000, _streaming),
    "gRPC flood of calls": _grpc(4, 1000, lambda: grpc_inference("tiny", [1]), _calling),
    "gRPC flood of cancelled calls": _grpc(4, 4, lambda: message(grpc_inference("tiny", [1])), _cancelling),
}


@contextlib.contextmanager
def running(kind: Kind, started: Any) -> Iterator[Any]:
    """In a process of its own, which is given."""

    def run() -> None:
        logging.getLogger("asyncio").setLevel(logging.ERROR)  # it warns of writes after the server has hung up
        with contextlib.suppress(TimeoutError):
            asyncio.run(asyncio.wait_for(kind.act(started), SECONDS_AT_MOST))

    (client := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    try:
        yield client
    finally:
        client.kill()
        client.join()
