"""One model on several devices, with default settings. Each turn begins with a load that lets the model spread."""

import collections
import functools
import os
import statistics

import numpy as np

import nnsched
import real_models
from benchmarks import peers
from benchmarks.harness import CannotRunError, closed_loop, open_loop, remark, report, tokens
from benchmarks.overhead import RELU
from nnsched import Device

X = {"x": np.ones(4, np.float32)}


async def _rates(calls: dict[str, peers.Peer], inputs: dict, *, callers: int) -> dict[str, float]:
    rates = collections.defaultdict(list)
    for turn in range(4):
        for name, call in calls.items():
            rate = await closed_loop(functools.partial(call, inputs), callers, 2 if turn else 3)
            rates[name] += [rate] * bool(turn)
    return {name: statistics.median(each) for name, each in rates.items()}


async def like_devices() -> None:
    devices = [Device("simulated", name=f"gpu{index}", gpu=True, delay=0.02) for index in range(4)]
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        models = {"four": await runtime.compile(RELU), "one": await runtime.compile(RELU, devices=["gpu0"])}
        from_cold = await closed_loop(functools.partial(models["four"].run, X), 16, 3)
        rate = await _rates({name: model.run for name, model in models.items()}, X, callers=16)
    detail = f"{rate['four']:.0f} a second against {rate['one']:.0f}"
    report("one model on four simulated devices, against one", rate["four"] / rate["one"], detail, at_least=3.8)
    remark(f"in its first 3 s, while it spreads: {from_cold / rate['one']:.2f}x")


async def unlike_devices() -> None:
    delays, timeout, seconds, numbers = (0.01, 0.02, 0.04), 0.15, 20, np.random.default_rng(0)
    devices = [Device("simulated", name=f"npu{index}", delay=delay) for index, delay in enumerate(delays)]
    rate = 0.8 * sum(1 / delay for delay in delays)
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        model, in_time = await runtime.compile(RELU), []
        for length in 3, seconds:
            offsets = np.sort(numbers.uniform(0, length, int(rate * length)))
            latencies = await open_loop(lambda at: model.run(X, deadline=at + timeout), offsets)
            in_time.append(100 * statistics.mean(each is not None and float(each) <= timeout for each in latencies))
        jobs = runtime.stats()["requests"]["jobs"]
    what = "in time on simulated devices of 10, 20 and 40 ms, at 80% of their joint capacity"
    report(what, in_time[1], f"within {timeout * 1000:.0f} ms; jobs {jobs}", at_least=99, unit="%")
    remark(f"in its first 3 s, while it spreads: {in_time[0]:.0f}%")


async def two_engines() -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    devices = [Device("onnxruntime", name=f"core{core}", cores=[core]) for core in cores]
    async with nnsched.Runtime(devices) as runtime:
        models = {
            "both": await runtime.compile(real_models.minilm()),
            "one": await runtime.compile(real_models.minilm(), replicas=1),
        }
        calls = {name: model.run for name, model in models.items()}
        calls["threads"] = peers.in_threads(real_models.minilm(), 1, at_once=2)
        rate = await _rates(calls, tokens(1, 128), callers=8)
    detail = f"{rate['both']:.1f} a second against {rate['threads']:.1f}; on one of them, {rate['one']:.1f}"
    what = "MiniLM on two ONNX Runtime devices with a core each, against two plain threads"
    report(what, rate["both"] / rate["threads"], detail, at_least=0.9)


async def webgpu_beside_the_cpu() -> None:
    """Software Vulkan takes its time from the same cores, so there this shows only that the answers are right."""
    path, frame = real_models.ocr_recogniser(), {"x": np.random.default_rng(0).random((1, 3, 48, 64), np.float32)}
    async with nnsched.Runtime() as runtime:
        gpu = next((name for name in runtime.devices if "webgpu" in name), None)
        if gpu is None:
            raise CannotRunError("there is no WebGPU device; scripts/test-webgpu shows how to make one")
        home = await runtime.compile(path, devices=["onnxruntime"])
        model, expected = await runtime.compile(path, devices=["onnxruntime", gpu]), await home.run(frame)
        ran, wrong = collections.Counter(), 0

        async def run() -> None:
            nonlocal wrong
            result = await model.run(frame)
            ran.update({step.device for step in result.timing.steps})
            wrong += any(not np.allclose(result[name], expected[name], rtol=1e-3, atol=1e-4) for name in expected)

        for _ in range(8):
            if len(ran) < 2:
                await closed_loop(run, 16, 5)
        await closed_loop(run, 16, 5)
        report(
            "devices that PP-OCR recognition has spread to",
            len(ran),
            f"{dict(ran)}; {model.plan.unused}",
            at_least=2,
            unit="",
        )
        report("results that differ from the home engine's", wrong, f"of {ran.total()}", at_most=0, unit="")


BENCHMARKS = like_devices, unlike_devices, two_engines, webgpu_beside_the_cpu
