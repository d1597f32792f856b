"""Streams with deadlines beside background work that would take the whole machine."""

import asyncio
import collections
import functools
import statistics
import time
from collections.abc import Awaitable
from typing import Any

import numpy as np

import nnsched
import real_models
from benchmarks import peers
from benchmarks.harness import Call, closed_loop, open_loop, p99_ms, remark, report, tokens

FPS = 30
CHUNK, WHISPER_EVERY = 0.032, 3.0  # seconds, which are their deadlines too


async def frame_for(share: float, detector: nnsched.CompiledModel) -> dict[str, Any]:
    """One that takes this share of the machine at the camera's own pace, as cores that idle run at another speed."""
    sizes = [(side, side + extra) for side in range(128, 4096, 32) for extra in (0, 32)]
    costs: list[float] = []  # seconds for a pixel
    for height, width in sizes:
        frame = np.random.default_rng(0).random((1, 3, height, width), np.float32)
        for _ in range(FPS):
            seconds = (await detector.run({"x": frame})).timing.on_device
            costs.append(seconds / (height * width))
            await asyncio.sleep(1 / FPS - seconds)
        # By the last few sizes, so that one slow moment does not decide.
        if statistics.median(costs[-3 * FPS :]) * height * width * FPS > 0.94 * share:
            return {"x": frame}


async def rate_beside(streams: Awaitable[Any], background: Call, *, callers: int = 2) -> tuple[Any, float]:
    """What the streams give, and the rate of the background's callers meanwhile."""
    ends: list[list[float]] = [[] for _ in range(callers)]
    streaming = asyncio.ensure_future(streams)

    async def caller(own: list[float]) -> None:
        own.append(time.monotonic())
        while not streaming.done():
            await background()
            own += [] if streaming.done() else [time.monotonic()]

    await asyncio.gather(*map(caller, ends))
    return await streaming, sum((len(own) - 1) / (own[-1] - own[0]) for own in ends if len(own) > 1)


def every(period: float, seconds: float) -> Any:
    return np.arange(0, seconds - period / 2, period)


def _busy(runtime: nnsched.Runtime, *models: nnsched.CompiledModel) -> float:
    return sum(runtime.stats()["time"][model.name]["running"] for model in models)


async def camera() -> None:
    detection, minilm, text = real_models.ocr_detector(), real_models.minilm(), tokens(16, 128)
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        detector = await runtime.compile(detection, priority="high")
        embedder = await runtime.compile(minilm, priority="low")
        image, held = await frame_for(1 / 2, detector), []

        async def detect_and_time(inputs: dict[str, Any]) -> None:
            held.append((await detector.run(inputs)).timing.on_device)

        spinning, sleeping = peers.in_threads(detection), peers.in_threads(detection, spin=False)
        pairs = {
            "nnsched": (detect_and_time, embedder.run),
            "threads, spinning": (spinning, peers.in_threads(minilm)),
            "threads, not spinning": (sleeping, peers.in_threads(minilm, spin=False)),
            "threads, background on one": (sleeping, peers.in_threads(minilm, 1)),
            "threads, background at nice 19": (sleeping, peers.in_humble_threads(minilm, "nice 19")),
            "threads, background in SCHED_IDLE": (sleeping, peers.in_humble_threads(minilm, "SCHED_IDLE")),
            "AsyncInferQueue": (peers.infer_queue(detection, "LATENCY"), peers.infer_queue(minilm, "LATENCY")),
        }
        alone, beside, capacities, rates = (collections.defaultdict(list) for _ in range(4))
        uses, frames = [], every(1 / FPS, 4)
        for _ in range(5):
            for name, pair in pairs.items():
                detect, embed = functools.partial(pair[0], image), functools.partial(pair[1], text)
                await detect(), await detect(), await embed()
                await asyncio.sleep(0.2)
                alone[name] += await open_loop(lambda _, detect=detect: detect(), frames)
                capacities[name].append(await closed_loop(embed, 2, 2))
                held.clear()
                latencies, rate = await rate_beside(open_loop(lambda _, detect=detect: detect(), frames), embed)
                beside[name] += latencies
                rates[name].append(rate)
                # Only the engine's own time counts as used, so all the runtime's overhead is a loss.
                uses += [sum(held) / 4] if held else []
    for name in pairs:
        late = sum(latency > 1 / FPS for latency in beside[name])
        times = f"p99 {p99_ms(beside[name]):.1f} ms against {p99_ms(alone[name]):.1f} alone"
        rate = f"{statistics.mean(rates[name]):.2f} batches a second against {statistics.mean(capacities[name]):.2f}"
        remark(f"{name}: {times}, {late} of {len(beside[name])} frames late; background {rate}")
    what, ours = (
        f"PP-OCR detection at {'x'.join(map(str, image['x'].shape[2:]))} beside MiniLM",
        p99_ms(beside["nnsched"]),
    )
    for whose, names in ("on its engine", pairs.keys() - {"AsyncInferQueue"}), ("of any contender", pairs):
        best = min(p99_ms(alone[name]) for name in names)
        report(
            f"{what}, against the best p99 alone {whose}", ours / best, f"{ours:.1f} ms against {best:.1f}", at_most=1.1
        )
    used, rate, capacity = map(statistics.mean, (uses, rates["nnsched"], capacities["nnsched"]))
    share = 100 * rate / (capacity * (1 - used))
    report("the background's part of what is left", share, f"the camera uses {used:.0%}", at_least=85, unit="%")


async def assistant() -> None:
    """Four models at the default priority, told apart by their deadlines alone."""
    paths = {"Silero": real_models.silero_vad(), "camera": real_models.ocr_detector()}
    paths |= {"Whisper": real_models.whisper_encoder(), "MiniLM": real_models.minilm()}
    periods, seconds, numbers = (
        {"Silero": CHUNK, "camera": 1 / FPS, "Whisper": WHISPER_EVERY},
        12,
        np.random.default_rng(0),
    )
    sound = numbers.standard_normal((1, 576), np.float32) / 10
    inputs = {
        "Silero": {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)},
        "Whisper": {"input_features": numbers.standard_normal((1, 80, 3000), np.float32)},
        "MiniLM": tokens(16, 128),
    }
    async with nnsched.Runtime() as runtime:
        models = {name: await runtime.compile(path, name=name) for name, path in paths.items()}
        inputs["camera"] = await frame_for(1 / 3, models["camera"])
        threads = {name: peers.in_threads(path, spin=False) for name, path in paths.items()}
        humble = {name: peers.in_humble_threads(paths[name], "nice 19") for name in ("Whisper", "MiniLM")}
        contenders = {
            "nnsched": {name: model.run for name, model in models.items()},
            "threads": threads,
            "threads, MiniLM at nice 19": threads | {"MiniLM": humble["MiniLM"]},
            "threads, Whisper and MiniLM at nice 19": threads | humble,
        }

        def stream(contender: str, name: str) -> Awaitable[list[float | None]]:
            run, period = contenders[contender][name], periods[name]

            async def call(arrival: float) -> None:
                if contender == "nnsched":
                    await run(inputs[name], deadline=arrival + period)
                else:  # one that is still queued is dropped
                    await asyncio.wait_for(run(inputs[name]), arrival + period - time.monotonic())

            return open_loop(call, every(period, seconds))

        in_time, rates, capacities = (collections.defaultdict(list) for _ in range(3))
        uses = []
        for _ in range(5):
            for contender, calls in contenders.items():
                for name in [*calls] * 3:
                    await calls[name](inputs[name])
                embed = functools.partial(calls["MiniLM"], inputs["MiniLM"])
                capacities[contender].append(await closed_loop(embed, 2, 3))
                before = _busy(runtime, *map(models.get, periods))
                streams = asyncio.gather(*(stream(contender, name) for name in periods), asyncio.sleep(seconds))
                results, rate = await rate_beside(streams, embed)
                rates[contender].append(rate)
                for name, latencies in zip(periods, results, strict=False):
                    in_time[contender, name] += [
                        each is not None and float(each) <= periods[name] for each in latencies
                    ]
                if contender == "nnsched":
                    uses.append((_busy(runtime, *map(models.get, periods)) - before) / seconds)
    left = max(map(statistics.mean, capacities.values())) * (1 - statistics.mean(uses))
    for name in periods:
        met = in_time["nnsched", name]
        report(f"{name} in time", 100 * statistics.mean(met), f"{sum(met)} of {len(met)}", at_least=99, unit="%")
    detail = f"the streams use {statistics.mean(uses):.0%}, with frames of {inputs['camera']['x'].shape[2:]}"
    report(
        "MiniLM's part of what is left", 100 * statistics.mean(rates["nnsched"]) / left, detail, at_least=85, unit="%"
    )
    for contender in list(contenders)[1:]:
        met = ", ".join(f"{name} {statistics.mean(in_time[contender, name]):.1%}" for name in periods)
        remark(f"{contender}: {met}; MiniLM {statistics.mean(rates[contender]) / left:.0%} of what is left")


async def starvation() -> None:
    """The same load with the default share, and with none."""
    detection, minilm, text, seconds = real_models.ocr_detector(), real_models.minilm(), tokens(1, 128), 10
    frames, late, rates, image = every(1 / FPS, seconds), collections.Counter(), [], None
    for share in (0.05, 0) * 3:
        async with nnsched.Runtime(["onnxruntime"], min_share=share) as runtime:
            detector, hog = [await runtime.compile(path, priority="high") for path in (detection, minilm)]
            starved = functools.partial((await runtime.compile(minilm, priority="low")).run, text)
            image = image or await frame_for(1 / 3, detector)
            await detector.run(image), await detector.run(image)
            capacity, done = await closed_loop(starved, 1, 2), []

            async def count(starved: Call = starved, done: list[float] = done) -> None:
                await starved()
                done.append(time.monotonic())

            loads = [closed_loop(functools.partial(hog.run, text), 4, 1e9), closed_loop(count, 1, 1e9)]
            tasks = list(map(asyncio.create_task, loads))
            await asyncio.sleep(2)
            start = time.monotonic()
            detect = functools.partial(detector.run, image)
            latencies = await open_loop(lambda at, detect=detect: detect(deadline=at + 1 / FPS), frames)
            late[share] += sum(each is None or each > 1 / FPS for each in latencies)
            rates += [sum(each > start for each in done) / (time.monotonic() - start) / capacity] if share else []
            for task in tasks:
                task.cancel()
    what = "LOW work's rate under saturating HIGH work and a HIGH camera, against 5% of its rate alone"
    report(what, 100 * statistics.mean(rates) / 0.05, "MiniLM 1x128", at_least=90, unit="%")
    detail = f"{late[0.05]} of {3 * len(frames)} late, and {late[0]} with min_share=0"
    report("the frames that it costs the camera", late[0.05] - late[0], detail, at_most=0, unit="")


BENCHMARKS = camera, assistant, starvation
