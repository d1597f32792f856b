"""What the runtime adds to one request, and what splitting a model gains."""

import asyncio
import concurrent.futures
import multiprocessing
import statistics
import time
from typing import Any

import numpy as np
import onnx.parser

import nnsched
import real_models
from benchmarks import peers
from benchmarks.harness import medians, report, tokens
from nnsched import Device

HEADER = '<ir_version: 8, opset_import: ["": 17]>'
RELU = onnx.parser.parse_model(f"{HEADER} relu(float[N] x) => (float[N] y) {{ y = Relu(x) }}").SerializeToString()
CHAIN = onnx.parser.parse_model(f"{HEADER} chain(float[4] x) => (float[4] y) {{ a = Relu(x) y = Neg(a) }}")
BRANCHES = onnx.parser.parse_model(
    f"{HEADER} branches(float[4] x) => (float[4] y) {{ a = Relu(x) b = Neg(x) y = Add(a, b) }}"
)
DELAY = 0.02
SIMULATED = [
    Device("simulated", name="left", ops=["Relu"], delay=DELAY),
    Device("simulated", name="right", ops=["Neg"], delay=DELAY),
    "onnxruntime",
]


def _by_type(operation: Any) -> str:
    """Left to itself, the planner would find ONNX Runtime faster."""
    return {"Relu": "left", "Neg": "right"}.get(operation.type, "onnxruntime")


async def minilm() -> None:
    inputs = tokens(1, 128)
    session = peers.session(real_models.minilm())
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model = await runtime.compile(real_models.minilm())
        calls = {"ours": lambda: model.run(inputs), "direct": lambda: session.run(None, inputs)}
        ms = await medians(calls, rounds=15, repeats=20)
    detail = f"{ms['ours']:.2f} ms against {ms['direct']:.2f}"
    report("MiniLM 1x128 against a direct call", ms["ours"] / ms["direct"], detail, at_most=1.1)


def start_pool_worker() -> None:
    global pool_session
    pool_session = peers.session(RELU)


def run_in_pool_worker(x: np.ndarray) -> list[np.ndarray]:
    return pool_session.run(None, {"x": x})


async def big_tensor() -> None:
    plain = np.random.default_rng(0).standard_normal(6_000_000, np.float32)
    session = peers.session(RELU)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_pool_worker) as pool:
        async with nnsched.Runtime(["onnxruntime"]) as runtime:
            model = await runtime.compile(RELU)
            shared = runtime.empty(plain.shape, plain.dtype)
            shared[...] = plain
            calls = {
                "ours": lambda: model.run({"x": shared}),
                "direct": lambda: session.run(None, {"x": plain}),
                "pool": lambda: asyncio.wrap_future(pool.submit(run_in_pool_worker, plain)),
            }
            ms = await medians(calls, rounds=10, repeats=15)
    detail = f"{ms['ours']:.2f} ms against {ms['direct']:.2f}"
    report("24 MB through Relu against a direct call", ms["ours"] / ms["direct"], detail, at_most=1.5)
    detail = f"{ms['pool']:.0f} ms against {ms['ours']:.2f}"
    report("the same through ProcessPoolExecutor against ours", ms["pool"] / ms["ours"], detail, at_least=10)


async def pipeline() -> None:
    inputs, count = {"x": np.ones(4, np.float32)}, 40
    async with nnsched.Runtime(SIMULATED) as runtime:
        model = await runtime.compile(CHAIN, placement=_by_type)

        async def in_turn() -> None:
            for _ in range(count):
                await model.run(inputs)

        calls = {"in turn": in_turn, "together": lambda: asyncio.gather(*(model.run(inputs) for _ in range(count)))}
        ms = await medians(calls, rounds=1, repeats=3)
    detail = f"{count} requests in {ms['together']:.0f} ms against {ms['in turn']:.0f}"
    report("throughput of two steps on two simulated devices", ms["in turn"] / ms["together"], detail, at_least=1.8)


async def branches() -> None:
    async with nnsched.Runtime(SIMULATED) as runtime:
        model = await runtime.compile(BRANCHES, placement=_by_type)
        timings = [(await model.run({"x": np.ones(4, np.float32)})).timing for _ in range(50)]
    whole = statistics.median(timing.total for timing in timings) * 1000
    parts = statistics.median(sum(step.end - step.start for step in timing.steps) for timing in timings) * 1000
    detail = f"{whole:.1f} ms against {parts:.1f}"
    report("two branches on two simulated devices against their sum", whole / parts, detail, at_most=0.6)


async def compile_lag() -> None:
    path, lags = real_models.piper(), []
    async with nnsched.Runtime() as runtime:
        for placement in None, lambda op: "onnxruntime" if op.index < 3000 else "openvino":
            compiling = asyncio.create_task(runtime.compile(path, placement=placement))
            while not compiling.done():
                start = time.perf_counter()
                await asyncio.sleep(0.001)
                lags.append((time.perf_counter() - start - 0.001) * 1000)
            await compiling
    detail = f"median {statistics.median(lags):.2f} ms over {len(lags)} sleeps"
    report("worst event-loop lag while Piper compiles, whole and split", max(lags), detail, at_most=20, unit=" ms")


BENCHMARKS = minilm, big_tensor, pipeline, branches, compile_lag
