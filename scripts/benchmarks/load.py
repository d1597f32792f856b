"""What happens to deadlines when the machine is busy."""

import asyncio
import collections
import functools
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import nnsched
import processes
import real_models
from benchmarks import batchers, peers
from benchmarks.harness import closed_loop, open_loop, p99_ms, remark, report, tokens
from benchmarks.overhead import RELU
from nnsched import Priority


async def overload() -> None:
    path, text, numbers, seconds = real_models.minilm(), tokens(1, 128), np.random.default_rng(0), 4
    async with nnsched.Runtime() as runtime:
        model, side_by_side = await runtime.compile(path), await runtime.compile(path, preference="throughput")
        timeout = 5 / await closed_loop(lambda: model.run(text), 1, 2)
        plain = peers.all_for(path)
        at_once = {name: peers.CORES if "each" in name or "throughput" in name else 1 for name in plain}
        contenders = {"nnsched": model.run} | {name: peers.Skipping(plain[name], at_once[name]).run for name in plain}
        unhurried = {"nnsched": model.run, "nnsched, THROUGHPUT": side_by_side.run} | plain
        capacities, good = collections.defaultdict(list), collections.defaultdict(list)
        for _ in range(4):
            for name, call in unhurried.items():
                await asyncio.sleep(0.1)
                capacities[name].append(await closed_loop(functools.partial(call, text), 2 * peers.CORES, 2))
            load = 2 * max(rates[-1] for name, rates in capacities.items() if "AsyncInferQueue" not in name)
            offsets = np.sort(numbers.uniform(0, seconds, int(load * seconds)))
            for name, run in contenders.items():
                await asyncio.sleep(0.3)
                latencies = await open_loop(lambda at, run=run: run(text, deadline=at + timeout), offsets)
                # The last deadline is a timeout after the last arrival, and that time counts too.
                good[name].append(sum(each is not None and each <= timeout for each in latencies) / (seconds + timeout))
    capacity, rate = ({name: statistics.mean(each) for name, each in its.items()} for its in (capacities, good))
    on_this_engine = max(value for name, value in capacity.items() if "AsyncInferQueue" not in name)
    what = f"MiniLM 1x128 at twice the capacity: completions within {timeout * 1000:.0f} ms, against the best set-up"
    for whose, best in ("of its engine", on_this_engine), ("of any", max(capacity.values())):
        detail = f"{rate['nnsched']:.1f} a second of {best:.1f}"
        report(f"{what} {whose}", 100 * rate["nnsched"] / best, detail, at_least=95, unit="%")
    peer = max((name for name in rate if name != "nnsched" and "AsyncInferQueue" not in name), key=rate.__getitem__)
    report("the same against its best peer on that engine", rate["nnsched"] / rate[peer], peer, at_least=1)
    for name, value in capacity.items():
        remark(
            f"{name}: {value:.1f} a second with no deadlines" + (f", {rate[name]:.1f} in time" if name in rate else "")
        )


async def timeouts() -> None:
    """Real work fills the cores throughout. It never finishes in time, so no estimate forms to refuse it early."""
    path, text = real_models.minilm(), tokens(16, 128)
    lateness, lags = collections.defaultdict(list), []

    async def miss(timeout: float, **options: Any) -> None:
        deadline = time.monotonic() + timeout
        try:
            await model.run(text, deadline=deadline, **options)
        except nnsched.DeadlineMissedError as error:
            lateness[error.phase].append(time.monotonic() - deadline)

    async def watch_loop() -> None:
        while True:
            start = time.monotonic()
            await asyncio.sleep(0.002)
            lags.append(time.monotonic() - start - 0.002)

    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model, background = await runtime.compile(path), await runtime.compile(path)
        watching = asyncio.create_task(watch_loop())
        filling = asyncio.create_task(closed_loop(lambda: background.run(text), 2, 1e9))
        for _ in range(400):
            # The second has the lower priority, or its earlier deadline would have it run.
            await asyncio.gather(miss(0.02, priority=Priority.HIGH), miss(0.01, priority=Priority.MEDIUM))
            await miss(0.04, wait_for=[nnsched.Fence()])
        filling.cancel(), watching.cancel()
    for phase in "fenced", "queued", "running":
        detail = f"median {statistics.median(lateness[phase]) * 1000:.2f} ms over {len(lateness[phase])}"
        report(f"p99 lateness of a timeout while {phase}", p99_ms(lateness[phase]), detail, at_most=5, unit=" ms")
    report("p99 event-loop lag meanwhile", p99_ms(lags), f"over {len(lags)} sleeps", at_most=5, unit=" ms")


async def batching() -> None:
    path, text, full = real_models.minilm(), tokens(1, 16), tokens(16, 16)
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model, unbatched = await runtime.compile(path, max_batch=16), peers.all_for(path)
        alone = {name: await closed_loop(functools.partial(call, text), 64, 1) for name, call in unbatched.items()}
        await closed_loop(lambda: model.run(text), 64, 2)
        ours, engines = [], collections.defaultdict(list)
        for _ in range(8):
            for name in "threads, spinning", "threads, one core each":
                await asyncio.sleep(0.1)
                engines[name].append(16 * await closed_loop(functools.partial(unbatched[name], full), 4, 2))
            await asyncio.sleep(0.1)
            ours.append(await closed_loop(lambda: model.run(text), 64, 2))
    best, theirs = max(engines.items(), key=lambda each: statistics.median(each[1]))
    detail = f"{statistics.median(ours):.0f} a second against {statistics.median(theirs):.0f}, {best}"
    what = "64 callers of MiniLM 1x16 with max_batch=16, against full batches made beforehand"
    report(what, 100 * statistics.median(np.divide(ours, theirs)), detail, at_least=97, unit="%")
    for name, value in alone.items():
        remark(f"with no batches, {name}: {value:.0f} a second")


async def texts(numbers_of_callers: tuple[int, ...] = (16, 64)) -> None:
    """Each contender gets the same sentences in a turn. Short turns first pick the best batcher of each kind."""
    path, sentences = real_models.minilm(), batchers.sentences()
    all_at_once = batchers.ByHand(path, threads=1, most=8, sorts=True)

    async def turn(run: peers.Peer, callers: int, seed: int, count: int = 400) -> tuple[float, list[float]]:
        """Texts a second, and their latencies."""
        chosen, latencies = iter(np.random.default_rng(seed).choice(len(sentences), count)), []

        async def caller() -> None:
            for index in chosen:
                sent = time.monotonic()
                await run(sentences[index])
                latencies.append(time.monotonic() - sent)

        await asyncio.sleep(0.1)
        start = time.monotonic()
        await asyncio.gather(*(caller() for _ in range(callers)))
        return len(latencies) / (time.monotonic() - start), latencies

    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model = await runtime.compile(path, max_batch=32, pad=dict.fromkeys(sentences[0], 0))
        for callers in numbers_of_callers:
            contenders = {"nnsched": model.run}
            await turn(model.run, callers, 0)
            for kind, sorts in ("in order of arrival", False), ("sorted by length", True):
                options = {}
                for threads, most in (1, 2), (1, 4), (1, 8), (peers.CORES, 8 if sorts else 4):
                    batcher = batchers.ByHand(path, threads=threads, most=most, sorts=sorts)
                    options[f"{kind}, batches of {most}, threads={threads}"] = batcher.run
                # By the better of two, so that one bad moment does not put the strongest out.
                first = dict.fromkeys(options, 0.0)
                for name in [*options] * 2:
                    first[name] = max(first[name], (await turn(options[name], callers, 0, 200))[0])
                best = max(first, key=first.__getitem__)
                contenders[best] = options[best]
            rates, latencies, bounds = collections.defaultdict(list), collections.defaultdict(list), []
            for seed in range(1, 6):
                bounds.append((await turn(all_at_once.run, 400, seed))[0])
                for name, run in contenders.items():
                    rate, its = await turn(run, callers, seed)
                    rates[name].append(rate)
                    latencies[name] += its
            rate = {name: statistics.harmonic_mean(each) for name, each in rates.items()}
            p99 = {name: p99_ms(each) for name, each in latencies.items()}
            peer = max(list(contenders)[1:], key=rate.__getitem__)
            what = f"{callers} callers of MiniLM with real sentences and pad=, against the best batcher written by hand"
            report(what, rate["nnsched"] / rate[peer], peer, at_least=1.1)
            report("its p99 against that one's", p99["nnsched"] / p99[peer], f"{p99['nnsched']:.0f} ms", at_most=1)
            for name in contenders:
                remark(f"{name}: {rate[name]:.0f} a second, p99 {p99[name]:.0f} ms")
            bound = statistics.harmonic_mean(bounds)
            remark(f"the engine, given all of a turn's sentences at once and sorted: {bound:.0f} a second")


async def long_queue() -> None:
    inputs, costs, numbers = {"x": np.ones(4, np.float32)}, collections.defaultdict(list), np.random.default_rng(0)
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model = await runtime.compile(RELU, max_queued=20_000)
        for depth in (100, 10_000) * 5:
            # Deadlines out of order, so that a newcomer belongs in the middle of the queue.
            due = iter(1000 + numbers.random(depth + 5000) / 10)
            waiting = collections.deque(model.submit(inputs, timeout=next(due)) for _ in range(depth))
            start = time.perf_counter()
            for timeout in due:
                await waiting.popleft()
                waiting.append(model.submit(inputs, timeout=timeout))
            done = runtime.stats()["requests"]["active"]
            costs[depth].append((time.perf_counter() - start) / (depth + 5000 - done) * 1e6)
            await asyncio.gather(*waiting)
    long, short = statistics.median(costs[10_000]), statistics.median(costs[100])
    report("a request with 10,000 waiting against 100", long / short, f"{long:.0f} µs against {short:.0f}", at_most=2)


async def idle() -> None:
    def cpu_seconds() -> float:
        """With that of threads and children that have ended, which would otherwise drop out of the sum."""
        stats = [Path(f"/proc/{pid}/stat").read_text() for pid in ("self", *processes.descendants())]
        # After the command's name come the state, ten other fields, and then utime, stime, cutime and cstime.
        ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
        return ticks / os.sysconf("SC_CLK_TCK")

    async with nnsched.Runtime() as runtime:
        for device in "onnxruntime", "openvino":
            model = await runtime.compile(real_models.minilm(), devices=[device])
            await model.run(tokens(1, 16), timeout=10)
        await asyncio.sleep(5)  # for the helper to end
        before = cpu_seconds()
        await asyncio.sleep(10)
        used = cpu_seconds() - before
    report("an idle runtime's part of a core", used * 10, "all its processes, over 10 s", at_most=1, unit="%")


BENCHMARKS = overload, timeouts, batching, texts, long_queue, idle
