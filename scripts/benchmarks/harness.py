"""Timing and reporting."""

import asyncio
import inspect
import os
import statistics
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Awaitable[Any]]
met: list[str] = []
missed: list[str] = []
unmeasured: list[str] = []


class CannotRunError(Exception):
    """This machine lacks something that a benchmark needs. The message says what."""


def report(
    what: str, figure: float, detail: str, *, at_most: float | None = None, at_least: float = 0, unit: str = "x"
) -> None:
    is_met = figure >= at_least if at_most is None else figure <= at_most
    target = f">= {at_least}" if at_most is None else f"<= {at_most}"
    verdict = "ok  " if is_met else "MISS"
    print(f"{verdict} {what}: {round(figure, 2)}{unit} (target {target}{unit}; {detail})", flush=True)
    (met if is_met else missed).append(what)


def report_not_run(what: str, reason: str) -> None:
    """For a part of a benchmark, such as one of its peers. The rest goes on, but the run does not pass."""
    print(f"NOT RUN {what}: {reason}", flush=True)
    unmeasured.append(what)


def run(benchmarks: Mapping[str, Callable[[], Coroutine[Any, Any, None]]]) -> int:
    """The exit status: 1 if a target is missed, or else 2 if something could not be measured."""
    for name, benchmark in benchmarks.items():
        stolen_before, figures_before = stolen_seconds(), len(met) + len(missed)
        try:
            asyncio.run(benchmark())
        except CannotRunError as error:
            report_not_run(name, str(error))
        except Exception as error:  # those after it may take an hour, and are still worth having
            traceback.print_exc()
            report_not_run(name, f"it failed with {error!r}")
        else:
            if len(met) + len(missed) == figures_before:
                report_not_run(name, "it reported no figure")
        if stolen := stolen_seconds() - stolen_before:
            remark(f"the machine's host took {stolen:.1f} s of its cores during {name}")
    print(f"{len(met)} met, {len(missed)} missed, {len(unmeasured)} not run", flush=True)
    return 1 if missed else 2 if unmeasured else 0


def remark(text: str) -> None:
    print(f"       {text}", flush=True)


def p99_ms(seconds: Sequence[float]) -> float:
    return float(np.percentile(seconds, 99)) * 1000


def tokens(rows: int, length: int) -> dict[str, Any]:
    """Inputs for MiniLM."""
    ids = np.random.default_rng(0).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


async def medians(
    calls: Mapping[str, Callable[[], Any]], *, rounds: int, repeats: int, pause: float = 0
) -> dict[str, float]:
    """Median milliseconds for each call. They take turns, so that the machine's moods reach them all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # Lets the last one's threads stop spinning. The first three runs after it are not counted.
            await asyncio.sleep(0.1)
            for repeat in range(-3, repeats):
                if pause:
                    await asyncio.sleep(pause)
                start = time.perf_counter()
                if inspect.isawaitable(result := call()):
                    await result
                del result
                if repeat >= 0:
                    times[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(values) for name, values in times.items()}


async def closed_loop(call: Call, callers: int, seconds: float) -> float:
    """Completions a second, with each caller making one call after another."""
    start, count = time.monotonic(), 0

    async def caller() -> None:
        nonlocal count
        while time.monotonic() < start + seconds:
            await call()
            count += 1

    await asyncio.gather(*(caller() for _ in range(callers)))
    return count / (time.monotonic() - start)


async def open_loop(call: Callable[[float], Awaitable[Any]], offsets: Sequence[float]) -> list[float | None]:
    """`call` gets its intended moment of arrival. Gives latencies from that moment, or None for a timeout."""

    async def one(arrival: float) -> float | None:
        try:
            await call(arrival)
        except TimeoutError:
            return None
        return time.monotonic() - arrival

    start, tasks = time.monotonic(), []
    for offset in offsets:
        await asyncio.sleep(start + offset - time.monotonic())
        tasks.append(asyncio.create_task(one(start + offset)))
    return await asyncio.gather(*tasks)


def stolen_seconds() -> float:
    """So far, by the host of a virtual machine. No scheduler inside it can help what is held up meanwhile."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
