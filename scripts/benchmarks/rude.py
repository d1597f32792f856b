"""A neighbour's tiny requests to the model that each rude client uses, and the server's memory meanwhile."""

import asyncio
import time
from typing import Any

import rude_clients
from benchmarks.harness import p99_ms, remark, report

_SECONDS_TO_BEGIN, _SECONDS, _SECONDS_APART = 1.0, 2.0, 0.005


async def _beside(kind: rude_clients.Kind, server: Any) -> tuple[float, int]:
    """The neighbour's p99 in milliseconds, and the most bytes that the server had."""
    times, most = [], 0

    def watch(until: float) -> None:
        nonlocal most
        while time.monotonic() < until:
            most = max(most, rude_clients.memory(server))
            time.sleep(0.25)

    with rude_clients.running(kind, server) as client:
        await asyncio.sleep(_SECONDS_TO_BEGIN)
        watching = asyncio.create_task(asyncio.to_thread(watch, time.monotonic() + _SECONDS))
        async with rude_clients.NEIGHBOURS[kind.way](server) as call:
            await call()
            while not watching.done():
                start = time.perf_counter()
                await call()
                times.append(time.perf_counter() - start)
                await asyncio.sleep(_SECONDS_APART)
        assert client.is_alive()
    return p99_ms(times), most


async def rude_neighbours() -> None:
    with rude_clients.server() as server:
        usual, at_rest = {}, 0
        for way, kind in rude_clients.POLITE.items():
            usual[way], most = await _beside(kind, server)
            at_rest = max(at_rest, most)
            remark(f"p99 over {way} beside {rude_clients.POLITE_CALLERS} polite callers: {usual[way]:.1f} ms")
        peaks = {}
        for name, kind in rude_clients.KINDS.items():
            ms, peaks[name] = await _beside(kind, server)
            detail = f"{ms:.1f} ms; the server had {peaks[name] >> 20} MiB"
            report(f"a neighbour's p99 beside {name}, against a polite one", ms / usual[kind.way], detail, at_most=2)
    worst = max(peaks, key=peaks.get)
    growth, detail = (peaks[worst] - at_rest) >> 20, f"from {at_rest >> 20} MiB, with {worst}"
    report(
        "the server's growth beside rude clients", growth, detail, at_most=rude_clients.MOST_GROWTH >> 20, unit=" MiB"
    )


BENCHMARKS = [rude_neighbours]
