"""Programs that know nothing of nnsched, under `nnsched exec`. Each has a session of its own, as a service does."""

import asyncio
import collections
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import nnsched
import real_models
import servers
from benchmarks.harness import p99_ms, remark, report, report_not_run
from benchmarks.programs import Driven, driven, under_exec
from benchmarks.sharing import FPS, frame_for

_HERE = Path(__file__).parent
_OURS, _PLAIN, _BY_HAND = "nnsched exec", "plain", "19 in its autogroup"
_ROUNDS = 3
_SECONDS = {"capacity": 1.5, "alone": 1.7, "ours": 5, "a peer": 2.4}  # in each round


async def camera_beside_commands() -> None:
    jobs = {
        "an ONNX Runtime indexer": [sys.executable, _HERE / "embedder.py", real_models.minilm()],
        "a numpy job": [sys.executable, _HERE / "multiplier.py"],
        "sha256sum": ["bash", _HERE / "hasher.sh"],
    }
    with servers.server_process(prefix=["setsid"]) as server:
        async with nnsched.Runtime.connect(server.path) as runtime:
            size = (await frame_for(1 / 3, await runtime.compile(real_models.ocr_detector())))["x"].shape[2:]
        command = sys.executable, _HERE / "camera.py", real_models.ocr_detector(), *map(str, size)
        with driven(*under_exec(server, "medium"), *command) as ours, driven(*command) as plain:
            alone: dict[str, list[float]] = {_OURS: [], _PLAIN: []}
            cameras = {_OURS: ours, _PLAIN: plain}
            results = {name: await _beside(server, job, cameras, alone) for name, job in jobs.items()}
    use = FPS * min(map(statistics.median, alone.values()))
    remark(f"frames of {size} take {use:.0%} of the machine")
    for name, latencies in alone.items():
        remark(f"alone, {name}: {_summary(latencies)}")
    for job, (latencies, rates, capacity) in results.items():
        parts = {name: 100 * statistics.mean(each) / (capacity * (1 - use)) for name, each in rates.items()}
        for name, part in parts.items():
            remark(f"beside {job}, {name}: {_summary(latencies[name])}; the job gets {part:.0f}% of what is left")
        own, what = latencies[_OURS], f"a camera beside {job}"
        report(f"{what}: frames in time", _in_time(own), f"of {len(own)}", at_least=99, unit="%")
        for name, figure, most in ("p50", statistics.median, 1.25), ("p99", p99_ms, 1.5):
            report(f"{what}: its {name}", figure(own) / figure(alone[_OURS]), "against alone", at_most=most)
        report(f"{what}: the job's part", parts[_OURS], "of what is left", at_least=85, unit="%")


async def _beside(
    server: Any, job: list[Any], cameras: dict[str, Driven], alone: dict[str, list[float]]
) -> tuple[dict[str, list[float]], dict[str, list[float]], float]:
    """The camera's latencies and the job's rates in each set-up, and the job's best rate alone. It adds to `alone`."""
    prefixes = {_OURS: under_exec(server), _PLAIN: [], "nice 19": ["nice", "-n", "19"], _BY_HAND: []}
    latencies, rates, capacities = (collections.defaultdict(list) for _ in range(3))
    with contextlib.ExitStack() as running:
        programs = {name: running.enter_context(driven(*prefix, *job)) for name, prefix in prefixes.items()}
        for program in programs.values():
            await program.rate(0.01)
        try:
            Path(f"/proc/{programs[_BY_HAND].pid}/autogroup").write_text("19")
        except OSError as error:
            report_not_run(f"the peer with {_BY_HAND}", str(error))
            del programs[_BY_HAND]
        for _ in range(_ROUNDS):
            for name, program in programs.items():
                if name in cameras:
                    capacities[name].append(await program.rate(_SECONDS["capacity"]))
                    await asyncio.sleep(0.2)  # until its threads have stopped spinning
                    alone[name] += await cameras[name].ask(FPS, _SECONDS["alone"])
                camera, seconds = cameras.get(name, cameras[_PLAIN]), _SECONDS["ours" if name == _OURS else "a peer"]
                rate, frames = await asyncio.gather(program.rate(seconds), camera.ask(FPS, seconds))
                rates[name].append(rate)
                latencies[name] += frames
                await asyncio.sleep(0.2)
    return latencies, rates, max(map(statistics.mean, capacities.values()))


def _in_time(latencies: list[float]) -> float:
    return 100 * statistics.mean(latency <= 1 / FPS for latency in latencies)


def _summary(latencies: list[float]) -> str:
    times = f"p50 {statistics.median(latencies) * 1000:.1f} ms, p99 {p99_ms(latencies):.1f}"
    return f"{_in_time(latencies):.1f}% of {len(latencies)} in time, {times}"


async def exec_start() -> None:
    with servers.server_process() as server:
        for name, command in ("true", ["true"]), ("an empty Python program", [sys.executable, "-c", ""]):
            times: tuple[list[float], list[float]] = [], []
            for _ in range(15):
                await asyncio.sleep(0.1)  # as the kernel takes one autogroup's weight in that time from a user
                for prefix, own in zip(([], under_exec(server)), times, strict=True):
                    start = time.perf_counter()
                    subprocess.run([*prefix, *command], check=True, start_new_session=True)
                    own.append(time.perf_counter() - start)
            plain, ranked = map(statistics.median, times)
            detail = f"{ranked:.3f} s against {plain:.3f}"
            report(f"what exec adds to the start of {name}", ranked - plain, detail, at_most=0.15, unit=" s")


BENCHMARKS = [camera_beside_commands, exec_start]
