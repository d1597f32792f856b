"""The Open Inference Protocol, beside KServe's Python server. The clients share the machine with the servers."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import tritonclient.grpc.aio
import tritonclient.http.aio
from tritonclient.utils import np_to_triton_dtype

import real_models
import servers
from benchmarks.harness import Call, CannotRunError, closed_loop, medians, open_loop, p99_ms, remark, report, tokens

_SET_UPS = "inline", "wide", "narrow"


@contextlib.contextmanager
def _kserve() -> Iterator[Any]:
    """In an environment of its own, since it cannot be imported beside tritonclient."""
    folder, environment = real_models.CACHE / "kserve", {**os.environ, "PYTHONPATH": "", "MODEL": real_models.minilm()}
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = "kserve", "uvloop", "httptools", f"onnxruntime=={onnxruntime.__version__}"
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True, env=environment)
        (folder / "installed").touch()
    with servers.namespace(0) as (host, prefix):
        command = [*prefix, folder / "bin/python", "-P", Path(__file__).with_name("kserve_peer.py")]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
            try:
                while not all(servers.is_listening(host, port) for port in (8080, 8081)):
                    assert peer.poll() is None
                    time.sleep(0.2)
                yield types.SimpleNamespace(http=f"{host}:8080", grpc=f"{host}:8081")
            finally:
                peer.kill()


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
async def _both() -> AsyncIterator[tuple[dict[str, Any], dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as name, _kserve() as peer, servers.namespace(1) as (host, prefix):
        for model in "minilm", "batched":
            Path(name, model).mkdir()
            Path(name, model, "model.onnx").symlink_to(real_models.minilm())
        Path(name, "batched/config.pbtxt").write_text("max_batch_size: 16  dynamic_batching {}")
        with servers.inference_server(Path(name), "--no-token", host=host, prefix=prefix) as server:
            async with _clients(server) as ours, _clients(peer) as theirs:
                yield ours, theirs


async def standard_clients() -> None:
    if not servers.has_namespaces():
        raise CannotRunError("this user may not make network namespaces, and the peer needs one")
    async with _both() as (ours, theirs):
        for way in "HTTP", "gRPC":
            calls = {"ours": ours[way]("minilm", tokens(1, 128))}
            calls |= {name: theirs[way](name, tokens(1, 128)) for name in _SET_UPS}
            ms = await medians(calls, rounds=8, repeats=15)
            best = min(_SET_UPS, key=ms.get)
            detail = f"{ms['ours']:.1f} ms against {ms[best]:.1f}, {best}"
            report(f"MiniLM 1x128 over {way}, against KServe", ms["ours"] / ms[best], detail, at_most=1)

            calls = {"ours": ours[way]("batched", tokens(1, 16))}
            calls |= {name: theirs[way](name, tokens(1, 16)) for name in _SET_UPS}
            rates = collections.defaultdict(list)
            for _ in range(3):
                for name, call in calls.items():
                    await closed_loop(call, 64, 1)
                    rates[name].append(await closed_loop(call, 64, 2))
            rate = {name: statistics.median(each) for name, each in rates.items()}
            best = max(_SET_UPS, key=rate.get)
            detail = f"{rate['ours']:.0f} a second against {rate[best]:.0f}, {best}"
            report(
                f"64 callers of MiniLM 1x16 over {way}, against KServe", rate["ours"] / rate[best], detail, at_least=1.3
            )
        await _urgent(ours, theirs)


def _saturate(server: Any, model: str, options: dict[str, Any], seconds: float) -> None:
    async def main() -> None:
        async with _clients(server) as clients:
            await closed_loop(clients["gRPC"](model, tokens(16, 128), **options), 2, seconds)

    asyncio.run(main())


async def _urgent(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """The saturating client is a process of its own. The first round, in which a second worker starts, is left out."""
    small, arrivals, loop = tokens(1, 128), np.arange(60) / 15, asyncio.get_running_loop()
    pairs = {"ours": (ours["gRPC"]("minilm", small, priority=1), (ours["server"], "minilm", {"priority": 3}))}
    pairs |= {"KServe": (theirs["gRPC"]("wide", small), (theirs["server"], "narrow", {}))}
    alone, beside = collections.defaultdict(list), collections.defaultdict(list)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        for turn in range(9):
            for name, (urgent, bulk) in pairs.items():
                await urgent()
                alone[name] += await open_loop(lambda _, urgent=urgent: urgent(), arrivals)
                saturating = loop.run_in_executor(other, _saturate, *bulk, 4.5)
                await asyncio.sleep(0.5)
                beside[name] += await open_loop(lambda _, urgent=urgent: urgent(), arrivals)
                await saturating
            if not turn:
                alone.clear(), beside.clear()
    ratios = {name: p99_ms(beside[name]) / p99_ms(alone[name]) for name in pairs}
    detail = {name: f"{p99_ms(beside[name]):.1f} ms against {p99_ms(alone[name]):.1f}" for name in pairs}
    report(
        "an urgent client's p99 beside a saturating one, against alone", ratios["ours"], detail["ours"], at_most=1.25
    )
    remark(f"KServe, with a pool of threads for each: {ratios['KServe']:.2f}x ({detail['KServe']})")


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


BENCHMARKS = [standard_clients, three_servers]
