"""Short and long requests of one priority on the same cores, and whether the simulator tells the truth about them."""

import asyncio
import collections
import dataclasses
import functools
import statistics
import time

import numpy as np

import nnsched
import real_models
from benchmarks import peers
from benchmarks.harness import closed_loop, open_loop, p99_ms, remark, report, tokens
from simulation.machine import Machine
from simulation.runtime import SimulatedRuntime
from simulation.workloads import Kind, Traffic

_STALL = 0.015  # a loop that wakes so late has not lost to a worker: the machine itself has stood still


async def _in_time(call, timeout: float, offsets) -> list[bool]:
    latencies = await open_loop(lambda at: call(deadline=at + timeout), offsets)
    return [each is not None and bool(each <= timeout) for each in latencies]


async def short_deadline() -> None:
    """The time counts from when the request was meant to arrive, so a loop that wakes late loses it."""
    path, long, numbers = real_models.minilm(), tokens(16, 128), np.random.default_rng(0)
    async with nnsched.Runtime() as runtime:
        bulk = await runtime.compile(path, name="bulk")
        for length in 4, 16, 48:
            short = functools.partial((await runtime.compile(path, name=f"short {length}")).run, tokens(1, length))
            seconds = 1 / await closed_loop(short, 1, 1)
            offsets = np.cumsum(numbers.uniform(0.02, 0.04, 500))
            alone = await _in_time(short, 4 * seconds, offsets[:100])
            filling = asyncio.create_task(closed_loop(functools.partial(bulk.run, long), 2, 1e9))
            await _in_time(short, 4 * seconds, offsets[:50])
            stalls: list[float] = []

            async def call(deadline: float, short=short, seconds=seconds, stalls=stalls) -> None:
                if time.monotonic() - (deadline - 4 * seconds) > _STALL:
                    stalls.append(time.monotonic())
                await short(deadline=deadline)

            start, met = time.monotonic(), await _in_time(call, 4 * seconds, offsets)
            filling.cancel()
            missed = [start + at for at, is_met in zip(offsets, met, strict=True) if not is_met]
            stalled = sum(any(abs(at - stall) < 0.2 for stall in stalls) for at in missed)
            what = f"a model of {seconds * 1000:.1f} ms within four run times, beside MiniLM 16x128"
            detail = f"{len(missed)} of {len(met)} missed, {stalled} around a stall; alone {statistics.mean(alone):.0%}"
            report(what, 100 * statistics.mean(met), detail, at_least=99, unit="%")


async def loop_wakes() -> None:
    path, late = real_models.minilm(), collections.defaultdict(list)
    async with nnsched.Runtime() as runtime:
        bulk = functools.partial((await runtime.compile(path)).run, tokens(16, 128))
        await closed_loop(bulk, 2, 2)
        for is_busy in (False, True) * 3:
            filling = asyncio.create_task(closed_loop(bulk, 2 * is_busy, 1e9))
            for _ in range(300):
                start = time.monotonic()
                await asyncio.sleep(0.005)
                late[is_busy].append(time.monotonic() - start - 0.005)
            filling.cancel()
    busy, idle = (1000 * float(np.percentile(late[each], 95)) for each in (True, False))
    detail = f"{busy:.2f} ms against {idle:.2f}; p99 {p99_ms(late[True]):.2f} against {p99_ms(late[False]):.2f}"
    report(
        "p95 lateness of the loop while workers hold every core, over idle",
        busy - idle,
        detail,
        at_most=0.5,
        unit=" ms",
    )


async def _side_by_side(short, long) -> tuple[float, float]:
    """Their rates during eight of the long one's requests, after two in which the widths settle."""
    ends: list[float] = []

    async def call_short() -> None:
        await short()
        ends.append(time.monotonic())

    calling = asyncio.create_task(closed_loop(call_short, 1, 1e9))
    for count in range(10):
        if count == 2:
            start = time.monotonic()
        await long()
    seconds = time.monotonic() - start
    calling.cancel()
    return sum(end > start for end in ends) / seconds, 8 / seconds


async def short_and_long() -> None:
    path, inputs = real_models.minilm(), {"short": tokens(1, 16), "long": tokens(16, 128)}
    async with nnsched.Runtime() as runtime:
        contenders = {
            "nnsched": {name: (await runtime.compile(path, name=name)).run for name in inputs},
            "one thread each": {name: peers.in_threads(path, max(1, peers.CORES // 2)) for name in inputs},
            "all threads, not spinning": {name: peers.in_threads(path, spin=False) for name in inputs},
        }
        rates = collections.defaultdict(list)
        for _ in range(3):
            for contender, calls in contenders.items():
                short, long = (functools.partial(calls[name], inputs[name]) for name in inputs)
                for name, rate in zip(inputs, await _side_by_side(short, long), strict=True):
                    rates[contender, name].append(rate)
    rate = {key: statistics.median(each) for key, each in rates.items()}
    ratios = {peer: [rate["nnsched", name] / rate[peer, name] for name in inputs] for peer in list(contenders)[1:]}
    peer = min(ratios, key=lambda each: sum(ratios[each]))
    what = "a short and a long model with a caller each, against two plain threads"
    report(what, 100 * statistics.mean(ratios[peer]), f"with {peer}", at_least=90, unit="%")
    for name, ratio in zip(inputs, ratios[peer], strict=True):
        detail = f"{rate['nnsched', name]:.1f} a second against {rate[peer, name]:.1f}"
        report(f"the {name} one", 100 * ratio, detail, at_least=75, unit="%")


async def _kind(name: str, inputs: dict) -> Kind:
    """By its engine's own times on all the cores, and on one while the others are busy too."""
    path, cores = real_models.minilm(), peers.CORES
    wide = 1 / await closed_loop(functools.partial(peers.in_threads(path), inputs), 1, 2)
    await asyncio.sleep(0.2)
    narrow = cores / await closed_loop(functools.partial(peers.in_threads(path, 1, at_once=cores), inputs), cores, 3)
    return Kind(name, narrow, serial=max(0.0, (wide / narrow - 1 / cores) / (1 - 1 / cores)), on_accelerator=0.0)


async def simulator() -> None:
    """The same three loads, on this machine and on a simulated one like it."""
    path, inputs = real_models.minilm(), {"query": tokens(1, 128), "short": tokens(1, 16), "bulk": tokens(16, 128)}
    seconds, numbers = 10, np.random.default_rng(0)
    async with nnsched.Runtime() as runtime:
        calls = {
            name: functools.partial((await runtime.compile(path, name=name)).run, its) for name, its in inputs.items()
        }
        kinds = {name: await _kind(name, its) for name, its in inputs.items()}
        capacity = peers.CORES / kinds["query"].seconds
        query = dataclasses.replace(kinds["query"], timeout=6 * kinds["query"].seconds)
        loads = {
            "overload": [Traffic("query", query, rate=2 * capacity)],
            "half the cores": [Traffic("query", query, rate=capacity / 2), Traffic("bulk", kinds["bulk"], callers=4)],
            "a caller each": [Traffic(name, kinds[name], callers=1) for name in ("short", "bulk")],
        }

        async def real_rate(traffic: Traffic, seconds: float) -> float:
            if traffic.callers:
                counts = []

                async def count() -> None:
                    await calls[traffic.model]()
                    counts.append(time.monotonic())

                start = time.monotonic()
                await closed_loop(count, traffic.callers, seconds)
                return sum(each < start + seconds for each in counts) / seconds
            offsets = np.sort(numbers.uniform(0, seconds, int(traffic.rate * seconds)))
            return sum(await _in_time(calls[traffic.model], traffic.kind.timeout, offsets)) / seconds

        for load, traffic in loads.items():
            for length in 2, seconds:
                real = await asyncio.gather(*(real_rate(each, length) for each in traffic))
            machine = Machine(peers.CORES, 0)
            simulated = machine.play(SimulatedRuntime(machine, traffic), traffic, warm_up=2, seconds=60).rates()
            for each, rate in zip(traffic, real, strict=True):
                detail = f"{simulated[each.kind]:.1f} a second against {rate:.1f}"
                error = 100 * abs(simulated[each.kind] / rate - 1)
                report(f"the simulator's error for {each.model}, at {load}", error, detail, at_most=10, unit="%")
    remark("; ".join(f"{each.name}: {each.seconds * 1000:.1f} ms, {each.serial:.0%} serial" for each in kinds.values()))


BENCHMARKS = short_deadline, loop_wakes, short_and_long, simulator
