"""What one request costs, by each way in."""

import asyncio
import functools
import statistics
import sys
from typing import Any

import numpy as np

import nnsched
import nnsched.ort
import real_models
import servers
from benchmarks import peers
from benchmarks.bare_worker import bare_worker
from benchmarks.harness import medians, remark, report
from benchmarks.overhead import RELU

_SECONDS_OF_A_CHUNK = 0.032


async def silero() -> None:
    path = real_models.silero_vad()
    sound = np.random.default_rng(0).standard_normal((1, 576), np.float32) / 10
    inputs = {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    sessions = {
        "spinning": peers.session(path),
        "not spinning": peers.session(path, spin=False),
        "one thread": peers.session(path, 1),
    }
    calls = {name: functools.partial(asyncio.to_thread, each.run, None, inputs) for name, each in sessions.items()}
    with bare_worker(path, inputs) as bare:
        async with nnsched.Runtime() as runtime:
            model = await runtime.compile(path)
            calls |= {"ours": lambda: model.run(inputs, timeout=1), "bare": bare}
            for how, most, options in (
                ("back to back", 1.05, {"rounds": 30, "repeats": 300}),
                ("a chunk every 32 ms", 1.25, {"rounds": 10, "repeats": 20, "pause": _SECONDS_OF_A_CHUNK}),
            ):
                ms = await medians(calls, **options)
                best = min(sessions, key=ms.__getitem__)
                detail = f"{ms['ours'] * 1000:.0f} µs against {ms[best] * 1000:.0f}, {best}"
                report(
                    f"Silero VAD with a timeout against to_thread, {how}", ms["ours"] / ms[best], detail, at_most=most
                )
                remark(f"a bare worker: {ms['bare'] / ms[best]:.2f}x")


async def calls() -> None:
    """The event loop's own functions count too."""
    inputs, counts = {"x": np.ones(4, np.float32)}, []

    def count(frame: Any, event: str, _: object) -> None:
        counts[-1] += event == "call"

    async with nnsched.Runtime() as runtime:
        model = await runtime.compile(RELU)
        for timeout in None, 1:
            for _ in range(200):
                counts.append(0)
                sys.setprofile(count)
                await model.run(inputs, timeout=timeout)
                sys.setprofile(None)
    plain, timed = statistics.median(counts[100:200]), statistics.median(counts[300:])
    report("Python functions that a repeated Relu calls", plain, f"{timed:.0f} with a timeout", at_most=110, unit="")


async def ways_in() -> None:
    """Each against the plain call that it stands in for: `to_thread` for the async ones, and `run` for the others."""
    numbers = np.random.default_rng(0)
    models = {
        "PP-OCR's classifier": (real_models.ocr_classifier(), (1, 3, 48, 192), 60),
        "ResNet-50": (real_models.resnet50(), (1, 3, 224, 224), 6),
    }
    with (
        servers.server_process() as server,
        nnsched.BlockingRuntime() as blocking,
        nnsched.BlockingRuntime.connect(server.path) as far_blocking,
    ):
        async with nnsched.Runtime() as local, nnsched.Runtime.connect(server.path) as far:
            for name, (path, shape, repeats) in models.items():
                session = peers.session(path)
                inputs = {session.get_inputs()[0].name: numbers.standard_normal(shape, np.float32)}
                awaited = {"async": await local.compile(path), "connected": await far.compile(path)}
                called = {"blocking": blocking.compile(path), "connected and blocking": far_blocking.compile(path)}
                calls = {way: functools.partial(each.run, inputs) for way, each in (awaited | called).items()}
                hosted = nnsched.ort.InferenceSession(path, runtime=blocking)
                calls["nnsched.ort"] = functools.partial(hosted.run, None, inputs)
                plain = {
                    "run": functools.partial(session.run, None, inputs),
                    "to_thread": functools.partial(asyncio.to_thread, session.run, None, inputs),
                }
                ms = await medians(calls | plain, rounds=12, repeats=repeats)
                for way in calls:
                    peer = "to_thread" if way in awaited else "run"
                    detail = f"{ms[way]:.2f} ms against {ms[peer]:.2f} for {peer}"
                    report(
                        f"what {way} adds to {name}",
                        ms[way] - ms[peer],
                        detail,
                        at_most=max(0.5, round(ms[peer] / 20, 1)),
                        unit=" ms",
                    )


BENCHMARKS = silero, calls, ways_in
