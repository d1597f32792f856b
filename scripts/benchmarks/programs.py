"""Separate programs on one server."""

import asyncio
import collections
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

import nnsched
import processes
import real_models
import servers
from benchmarks import peers
from benchmarks.bare_worker import bare_worker
from benchmarks.harness import medians, open_loop, p99_ms, remark, report
from benchmarks.overhead import RELU
from benchmarks.sharing import FPS, frame_for


class Driven:
    """A program that answers each line of its input with a line of JSON."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.pid, self._process = process.pid, process

    async def ask(self, *words: float) -> Any:
        print(*words, file=self._process.stdin, flush=True)
        return json.loads(await asyncio.to_thread(self._process.stdout.readline))

    async def rate(self, seconds: float, rows: int = 16) -> float:
        return await self.ask(rows, seconds)


@contextlib.contextmanager
def driven(*command: Any) -> Iterator[Driven]:
    """In a session of its own, as programs in separate terminals or services are."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        yield Driven(process)


def _embedder(*prefix: Any) -> contextlib.AbstractContextManager[Driven]:
    return driven(*prefix, sys.executable, Path(__file__).with_name("embedder.py"), real_models.minilm())


def under_exec(server: Any, priority: str = "low") -> list[Any]:
    return [sys.executable, "-m", "nnsched", "exec", "--socket", server.path, "--priority", priority, "--"]


async def camera_program() -> None:
    with servers.server_process() as server, contextlib.ExitStack() as programs:
        prefixes = {"nnsched": under_exec(server), "plain processes": [], "the script at nice 19": ["nice", "-n", "19"]}
        embedders = {name: programs.enter_context(_embedder(*prefix)) for name, prefix in prefixes.items()}
        for embedder in embedders.values():
            await embedder.rate(0)
        async with nnsched.Runtime.connect(server.path) as runtime:
            detector = await runtime.compile(real_models.ocr_detector(), priority="high")
            plain = peers.in_threads(real_models.ocr_detector(), spin=False)
            image, frames, held = await frame_for(1 / 3, detector), np.arange(4 * FPS) / FPS, []

            async def scheduled(_: float) -> None:
                held.append((await detector.run(image)).timing.on_device)

            alone, beside, capacities, rates = (collections.defaultdict(list) for _ in range(4))
            uses = []
            for _ in range(8):
                for name, embedder in embedders.items():
                    detect = scheduled if name == "nnsched" else lambda _: plain(image)
                    capacities[name].append(await embedder.rate(2))
                    await asyncio.sleep(0.3)
                    await detect(0), await detect(0)
                    alone[name] += await open_loop(detect, frames)
                    held.clear()
                    rate, latencies = await asyncio.gather(embedder.rate(4), open_loop(detect, frames))
                    beside[name] += latencies
                    rates[name].append(rate)
                    uses += [sum(held) / 4] if held else []
    left = max(map(statistics.mean, capacities.values())) * (1 - statistics.mean(uses))
    for name in embedders:
        late = f"{sum(latency > 1 / FPS for latency in beside[name])} of {len(beside[name])} frames late"
        times = f"p99 {p99_ms(beside[name]):.1f} ms against {p99_ms(alone[name]):.1f} alone"
        remark(f"{name}: {times}, {late}; the script gets {statistics.mean(rates[name]) / left:.0%} of what is left")
    detail = f"frames of {image['x'].shape[2:]}"
    ratio = p99_ms(beside["nnsched"]) / p99_ms(alone["nnsched"])
    report("a camera beside a script under nnsched exec, against alone", ratio, detail, at_most=1.1)
    share, detail = 100 * statistics.mean(rates["nnsched"]) / left, f"the camera uses {statistics.mean(uses):.0%}"
    report("the script's part of what is left", share, detail, at_least=85, unit="%")


async def connected() -> None:
    """The engine's own time is left out, as it varies by more than the trip takes."""
    head = '<ir_version: 10, opset_import: ["": 17]> m (float[N] x) => '
    texts = {"Relu": head + "(float[N] y) { y = Relu(x) }", "Size": head + "(int64 y) { y = Size(x) }"}
    with servers.server_process() as server:
        async with nnsched.Runtime(["onnxruntime"]) as local, nnsched.Runtime.connect(server.path) as remote:
            for operation, size in ("Relu", 16), ("Relu", 1 << 20), ("Relu", 24 << 20), ("Size", 24 << 20):
                trips = collections.defaultdict(list)
                calls = {}
                for runtime in local, remote:
                    (x := runtime.empty(size // 4, np.float32))[...] = 1
                    calls[runtime] = await runtime.compile(onnx.parser.parse_model(texts[operation])), {"x": x}
                for _ in range(20):
                    for runtime, (model, inputs) in calls.items():
                        for repeat in range(-10, 100):
                            start, engine = time.perf_counter(), (await model.run(inputs)).timing.on_device
                            trips[runtime] += [(time.perf_counter() - start - engine) * 1000] * (repeat >= 0)
                near, far = map(statistics.median, trips.values())
                what = f"a connected request for {operation} of {size:,} bytes in a pool, over a local one"
                report(what, far - near, f"a trip of {far:.3f} ms against {near:.3f}", at_most=0.1, unit=" ms")
    inputs = {"x": np.ones(4, np.float32)}
    with bare_worker(RELU, inputs) as near, bare_worker(RELU, inputs, is_relayed=True) as far:
        ms = await medians({"near": near, "far": far}, rounds=10, repeats=300)
    remark(f"a bare relay adds {ms['far'] - ms['near']:.3f} ms to a bare worker's {ms['near']:.3f}")


def _memory(*roots: int) -> float:
    pids = [pid for root in roots for pid in (root, *processes.descendants(root))]
    return (sum(map(processes.memory, pids)) + processes.unmapped_memory(pids)) / 1e6


async def one_copy() -> None:
    weights = real_models.minilm().stat().st_size / 1e6
    with servers.server_process() as server, contextlib.ExitStack() as programs:
        served, embedders = [], []
        for count in 1, 3:
            embedders += [programs.enter_context(_embedder(*under_exec(server))) for _ in range(count)]
            await asyncio.gather(*(each.rate(0, rows=1) for each in embedders))
            await asyncio.sleep(4)  # until the helper has gone
            await asyncio.gather(*(each.rate(1, rows=1) for each in embedders))
            served.append(_memory(server.pid))
        ours = _memory(server.pid, *(each.pid for each in embedders))
    with contextlib.ExitStack() as programs:
        embedders = [programs.enter_context(_embedder()) for _ in range(4)]
        await asyncio.gather(*(each.rate(1, rows=1) for each in embedders))
        theirs = _memory(*(each.pid for each in embedders))
    detail = f"the server has {served[1]:.0f} MB against {served[0]:.0f}; the file has {weights:.0f}"
    growth = (served[1] - served[0]) / weights
    report("four programs on MiniLM against one, in further copies of it", growth, detail, at_most=0.5, unit="")
    remark(f"with the programs, {ours:.0f} MB; four plain ones, {theirs:.0f}")


async def equal_time() -> None:
    with (
        servers.server_process() as server,
        _embedder(*under_exec(server)) as large,
        _embedder(*under_exec(server)) as small,
    ):
        await asyncio.gather(large.rate(1, 32), small.rate(1, 1))
        alone = await large.rate(5, 32), await small.rate(5, 1)
        together = await asyncio.gather(large.rate(15, 32), small.rate(15, 1))
    shares = [100 * rate / most for rate, most in zip(together, alone, strict=True)]
    detail = f"{shares[0]:.0f}% with batches of 32, {shares[1]:.0f}% with single rows"
    report("the lesser of two programs' parts of their rates alone", min(shares), detail, at_least=40, unit="%")


BENCHMARKS = [camera_program, connected, one_copy, equal_time]
