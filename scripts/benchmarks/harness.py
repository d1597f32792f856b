"""Timing and reporting."""

import asyncio
import inspect
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Awaitable[Any]]
missed: list[str] = []


def report(
    what: str, figure: float, detail: str, *, at_most: float | None = None, at_least: float = 0, unit: str = "x"
) -> None:
    met = figure >= at_least if at_most is None else figure <= at_most
    target = f">= {at_least}" if at_most is None else f"<= {at_most}"
    print(f"{'ok  ' if met else 'MISS'} {what}: {round(figure, 2)}{unit} (target {target}{unit}; {detail})", flush=True)
    if not met:
        missed.append(what)


def remark(text: str) -> None:
    print(f"       {text}", flush=True)


def p99_ms(seconds: Sequence[float]) -> float:
    return float(np.percentile(seconds, 99)) * 1000


def tokens(rows: int, length: int) -> dict[str, Any]:
    """Inputs for MiniLM."""
    ids = np.random.default_rng(0).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


async def medians(calls: Mapping[str, Callable[[], Any]], *, rounds: int, repeats: int) -> dict[str, float]:
    """Median milliseconds for each call. They take turns, so that the machine's moods reach them all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # Lets the last one's threads stop spinning. The first three runs after it are not counted.
            await asyncio.sleep(0.1)
            for repeat in range(-3, repeats):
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
