"""The Open Inference Protocol, beside other servers. The clients share the machine with the servers."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import json
import multiprocessing
import statistics
import tempfile
import types
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import tritonclient.grpc.aio
import tritonclient.http.aio
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import np_to_triton_dtype

import bare_clients
import real_models
import servers
from benchmarks import peer_servers, peers
from benchmarks.harness import Call, closed_loop, medians, open_loop, p99_ms, remark, report, stolen_seconds, tokens

_WAYS = "HTTP", "gRPC"
_CALLERS, _ROUNDS_OF_MANY = 64, 5
_ROUNDS_OF_URGENT, _SECONDS_URGENT, _URGENT_A_SECOND = 8, 4, 15
_SECONDS_OF_A_STOP = 0.025


@contextlib.contextmanager
def _serving(model: Path, *arguments: Any, **options: Any) -> Iterator[Any]:
    """As `m`, with no config.pbtxt."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.onnx").symlink_to(model)
        with servers.inference_server(Path(folder), *arguments, **options) as server:
            yield server


@contextlib.asynccontextmanager
async def _clients(server: Any) -> AsyncIterator[dict[str, Any]]:
    """By protocol, a function of a model and its inputs that gives a call; and the `server`."""

    def call(module: Any, client: Any, model: str, arrays: dict[str, Any], **options: Any) -> Call:
        inputs = [module.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
        for each, array in zip(inputs, arrays.values(), strict=True):
            each.set_data_from_numpy(array)
        return functools.partial(client.infer, model, inputs, **options)

    http, grpc = tritonclient.http.aio, tritonclient.grpc.aio
    async with http.InferenceServerClient(server.http) as one, grpc.InferenceServerClient(server.grpc) as other:
        calls = {"HTTP": functools.partial(call, http, one), "gRPC": functools.partial(call, grpc, other)}
        yield calls | {"server": types.SimpleNamespace(http=server.http, grpc=server.grpc)}


@contextlib.asynccontextmanager
async def _beside_kserve(model: Path) -> AsyncIterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Ours has a namespace too, so that both are as far from their clients."""
    with (
        peer_servers.kserve(model) as peer,
        servers.namespace(1) as (host, prefix),
        _serving(model, "--no-token", host=host, prefix=prefix) as server,
    ):
        async with _clients(server) as ours, _clients(peer) as theirs:
            yield ours, theirs


async def _one_client(what: str, model: Path, inputs: dict[str, Any], *, rounds: int, repeats: int) -> None:
    async with _beside_kserve(model) as (ours, theirs):
        for way in _WAYS:
            calls = {"ours": ours[way]("m", inputs)}
            calls |= {name: theirs[way](name, inputs) for name in peer_servers.KSERVE_SET_UPS}
            ms = await medians(calls, rounds=rounds, repeats=repeats)
            best = min(peer_servers.KSERVE_SET_UPS, key=ms.get)
            detail = f"{ms['ours']:.2f} ms against {ms[best]:.2f}, {best}"
            report(f"{what} over {way}, against KServe", ms["ours"] / ms[best], detail, at_most=1)


def _image(name: str, *shape: int) -> dict[str, Any]:
    return {name: np.random.default_rng(0).random(shape, np.float32)}


async def one_client() -> None:
    await _one_client("MiniLM 1x128", real_models.minilm(), tokens(1, 128), rounds=10, repeats=12)


async def one_client_small_model() -> None:
    model = real_models.ocr_detector().with_name("ch_ppocr_mobile_v2.0_cls_infer.onnx")
    await _one_client("PP-OCR's direction classifier", model, _image("x", 1, 3, 48, 192), rounds=12, repeats=50)


async def one_client_large_model() -> None:
    await _one_client("ResNet-50", real_models.resnet50(), _image("image", 1, 3, 224, 224), rounds=6, repeats=8)


async def many_clients() -> None:
    """The clients are bare ones, since mosec has no protocol, and a library's would take a tenth of this machine."""
    model, text = real_models.minilm(), tokens(1, 16)
    (expected,) = peers.session(model).run(None, text)
    raw = [each.tobytes() for each in text.values()]
    inputs = [{"name": name, "datatype": "INT64", "shape": each.shape} for name, each in text.items()]
    message = pb.ModelInferRequest(model_name="m", inputs=inputs, raw_input_contents=raw).SerializeToString()
    sized = [each | {"parameters": {"binary_data_size": len(data)}} for each, data in zip(inputs, raw, strict=True)]
    head = json.dumps({"inputs": sized, "parameters": {"binary_data_output": True}}).encode()
    length = f"Inference-Header-Content-Length: {len(head)}"

    async def over_http(address: str, request: bytes) -> Call:
        async def call() -> bytes:
            reader, writer = ends = idle.pop()
            writer.write(request)
            status, body = await bare_clients.http_answer(reader)
            idle.append(ends)
            assert status == 200, body
            return body

        idle = [await stack.enter_async_context(bare_clients.connected(address, "127.0.0.1")) for _ in range(_CALLERS)]
        return call

    async def over_grpc() -> bytes:
        return pb.ModelInferResponse.FromString(await channel.call("ModelInfer", message)).raw_output_contents[0]

    with _serving(model) as server, peer_servers.mosec(model) as peer:
        async with contextlib.AsyncExitStack() as stack:
            channel = await stack.enter_async_context(bare_clients.channel(server.grpc, "127.0.0.1"))
            request = bare_clients.posting("/v2/models/m/infer", b"".join([head, *raw]), length)
            calls = {"HTTP": await over_http(server.http, request), "gRPC": over_grpc}
            for name in peer_servers.MOSEC_SET_UPS:
                calls[name] = await over_http(peer, bare_clients.posting(f"/{name}", b"".join(raw)))
            rates = collections.defaultdict(list)
            for call in calls.values():
                answer = np.frombuffer((await call())[-expected.nbytes :], np.float32)
                np.testing.assert_allclose(answer, expected.ravel(), rtol=1e-3, atol=1e-4)
                await closed_loop(call, _CALLERS, 1)  # in which our second worker starts
            for _ in range(_ROUNDS_OF_MANY):
                for name, call in calls.items():
                    rates[name].append(await closed_loop(call, _CALLERS, 2))
    rate = {name: statistics.median(each) for name, each in rates.items()}
    best = max(peer_servers.MOSEC_SET_UPS, key=rate.get)
    for way in _WAYS:
        what, detail = (
            f"{_CALLERS} callers of MiniLM 1x16",
            f"{rate[way]:.0f} a second against {rate[best]:.0f}, {best}",
        )
        report(f"{what} over {way}, against mosec", rate[way] / rate[best], detail, at_least=1)


def _saturate(server: Any, way: str, model: str, options: dict[str, Any], seconds: float) -> None:
    async def main() -> None:
        async with _clients(server) as clients:
            await closed_loop(clients[way](model, tokens(16, 128), **options), 2, seconds)

    asyncio.run(main())


class _Latencies:
    """Those of a paced client. `undisturbed` lacks those around each time that the machine's host has stopped it."""

    def __init__(self, call: Call) -> None:
        self._call, self.all, self.undisturbed = call, [], []

    async def add_a_round(self) -> None:
        async def call(_: float) -> None:
            await self._call()
            stolen.append(stolen_seconds())

        stolen = [stolen_seconds()]
        latencies = await open_loop(call, np.arange(_SECONDS_URGENT * _URGENT_A_SECOND) / _URGENT_A_SECOND)
        self.all += latencies
        for place, latency in enumerate(latencies):
            around = stolen[max(0, place - 2) : place + 3]
            self.undisturbed += [latency] if around[-1] - around[0] < _SECONDS_OF_A_STOP else []


async def _alone_and_beside(urgent: Call, bulk: tuple[Any, ...], rounds: int) -> tuple[_Latencies, _Latencies]:
    """The saturating client is a process of its own, and gets answers of 3 MB."""
    alone, beside = _Latencies(urgent), _Latencies(urgent)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        saturate = functools.partial(asyncio.get_running_loop().run_in_executor, other, _saturate, *bulk)
        await saturate(1.5)  # in which that process starts, and our second worker
        for _ in range(rounds):
            await urgent()
            await alone.add_a_round()
            saturating = saturate(_SECONDS_URGENT + 0.3)
            await asyncio.sleep(0.3)
            await beside.add_a_round()
            await saturating
    return alone, beside


def _p99s(beside: list[float], alone: list[float]) -> tuple[float, str]:
    return p99_ms(beside) / p99_ms(alone), f"{p99_ms(beside):.1f} ms against {p99_ms(alone):.1f}"


async def _urgent_client(way: str) -> None:
    with _serving(real_models.minilm()) as server:
        async with _clients(server) as ours:
            urgent, bulk = ours[way]("m", tokens(1, 128), priority=1), (ours["server"], way, "m", {"priority": 3})
            alone, beside = await _alone_and_beside(urgent, bulk, _ROUNDS_OF_URGENT)
    what = f"an urgent client's p99 over {way} beside a saturating one, against alone"
    report(what, *_p99s(beside.all, alone.all), at_most=1.25)
    ratio, detail = _p99s(beside.undisturbed, alone.undisturbed)
    remark(f"for the {len(beside.undisturbed)} of {len(beside.all)} that the host left alone: {ratio:.2f}x ({detail})")
    remark(f"the medians: {statistics.median(beside.all) / statistics.median(alone.all):.2f}x")


async def urgent_over_http() -> None:
    await _urgent_client("HTTP")


async def urgent_over_grpc() -> None:
    await _urgent_client("gRPC")


async def urgent_against_kserve() -> None:
    """KServe has no priorities, so each client gets a pool of threads."""
    async with _beside_kserve(real_models.minilm()) as (ours, theirs):
        urgent, bulk = ours["gRPC"]("m", tokens(1, 128), priority=1), (ours["server"], "gRPC", "m", {"priority": 3})
        _, own = await _alone_and_beside(urgent, bulk, 3)
        urgent, bulk = theirs["gRPC"]("wide", tokens(1, 128)), (theirs["server"], "gRPC", "narrow", {})
        alone, beside = await _alone_and_beside(urgent, bulk, 3)
    what = "an urgent client's p99 over gRPC beside a saturating one, against KServe's"
    report(what, *_p99s(own.all, beside.all), at_most=1)
    remark(f"KServe's is {_p99s(beside.all, alone.all)[0]:.2f}x its p99 alone")


async def three_servers() -> None:
    """On simulated devices, as three machines' worth of real work does not fit on this one."""
    text = '<ir_version: 10, opset_import: ["": 17]> m (float[4] x) => (float[4] y) { y = Relu(x) }'
    devices = [json.dumps({"driver": "simulated", "delay": 0.02})]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        onnx.save(onnx.parser.parse_model(text), Path(name, "m.onnx"))
        three = [stack.enter_context(servers.inference_server(Path(name), devices=devices)) for _ in range(3)]
        proxy = types.SimpleNamespace(
            http=stack.enter_context(servers.nginx([each.http for each in three])), grpc=three[0].grpc
        )
        async with _clients(three[0]) as direct, _clients(proxy) as balanced:
            calls = [each["HTTP"]("m", {"x": np.ones(4, np.float32)}) for each in (direct, balanced)]
            one, all_three = np.median([[await closed_loop(call, 24, 3) for call in calls] for _ in range(3)], axis=0)
    detail = f"{all_three:.0f} a second against {one:.0f}"
    report("three servers behind nginx against one, on simulated devices", all_three / one, detail, at_least=2.7)


BENCHMARKS = [
    one_client,
    one_client_small_model,
    one_client_large_model,
    many_clients,
    urgent_over_http,
    urgent_over_grpc,
    urgent_against_kserve,
    three_servers,
]
