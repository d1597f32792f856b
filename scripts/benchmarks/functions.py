"""Python functions as models: what a call costs, how they use the cores, and how they share them with a camera."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import nnsched
import real_models
from benchmarks import peers
from benchmarks.bare_worker import bare_worker
from benchmarks.harness import Call, closed_loop, medians, open_loop, remark, report
from benchmarks.overhead import RELU
from benchmarks.sharing import FPS, every, frame_for, rate_beside

VECTOR = {"x": ("float32", (None,))}
COUNT = {"n": ("int64", ())}
STEPS = {"n": np.int64(1_000_000)}
Work = Callable[..., Any]


def same(x: Any) -> dict[str, Any]:
    return {"x": x}


def count_up(n: Any) -> dict[str, Any]:
    total = 0
    for number in range(int(n)):
        total += number % 7
    return {"n": total}


def _make_count_up() -> Work:
    return count_up


def _start_pool_worker(make: Callable[[], Work]) -> None:
    global _work
    _work = make()


def _work_in_pool(inputs: Mapping[str, Any]) -> Any:
    return _work(**inputs)


@contextlib.contextmanager
def in_processes(make: Callable[[], Work], count: int) -> Iterator[peers.Peer]:
    """Each process calls `make` once. What that gives takes the inputs by keyword."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, context, _start_pool_worker, (make,)) as pool:
        yield lambda inputs: asyncio.wrap_future(pool.submit(_work_in_pool, inputs))


@contextlib.contextmanager
def in_threads(make: Callable[[], Work], count: int) -> Iterator[peers.Peer]:
    work = make()
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        yield lambda inputs: asyncio.wrap_future(pool.submit(work, **inputs))


async def function_call() -> None:
    small, large = np.ones(4, np.float32), np.random.default_rng(0).standard_normal(6_000_000, np.float32)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with nnsched.Runtime() as runtime:
            model = await runtime.compile(nnsched.Function(same, inputs=VECTOR, outputs=VECTOR))
            relu = await runtime.compile(RELU)
            calls = {"ours": lambda: model.run({"x": small}), "thread": lambda: asyncio.to_thread(same, small)}
            with bare_worker(RELU, {"x": small}) as bare:
                ms = await medians(
                    calls | {"Relu": lambda: relu.run({"x": small}), "bare": bare}, rounds=15, repeats=300
                )
            detail = f"{ms['ours'] * 1000:.0f} µs against {ms['thread'] * 1000:.0f}"
            report("16 bytes through a function against to_thread", ms["ours"] / ms["thread"], detail, at_most=1.2)
            remark(f"a Relu: {ms['Relu'] / ms['thread']:.2f}x, and in a bare worker {ms['bare'] / ms['thread']:.2f}x")

            shared = runtime.empty(large.shape, large.dtype)
            shared[...] = large
            calls = {
                "ours": lambda: model.run({"x": large}),
                "shared": lambda: model.run({"x": shared}),
                "pool": lambda: asyncio.wrap_future(pool.submit(same, large)),
            }
            ms = await medians(calls, rounds=4, repeats=7)
            assert np.array_equal((await model.run({"x": large}))["x"], large)
    detail = f"{ms['pool']:.0f} ms against {ms['ours']:.1f}, or {ms['shared']:.1f} from a pool array"
    report("24 MB through ProcessPoolExecutor against a function", ms["pool"] / ms["ours"], detail, at_least=20)


async def two_functions() -> None:
    with in_processes(_make_count_up, 2) as pool, in_threads(_make_count_up, 2) as threads:
        async with nnsched.Runtime() as runtime:
            function = nnsched.Function(count_up, inputs=COUNT, outputs=COUNT)
            first, second = [(await runtime.compile(function)).run for _ in range(2)]
            groups = {"one": [first], "two": [first, second], "pool": [pool, pool], "threads": [threads, threads]}
            rates = collections.defaultdict(list)
            for _ in range(15):
                for name, group in groups.items():
                    loops = (closed_loop(functools.partial(each, STEPS), 1, 0.4) for each in group)
                    rates[name].append(sum(await asyncio.gather(*loops)))
    # Round by round, because the speed of a virtual machine's cores changes from second to second.
    gain = {name: float(np.median(np.divide(each, rates["one"]))) for name, each in rates.items()}
    detail = f"a process pool {gain['pool']:.2f}x, threads {gain['threads']:.2f}x"
    report("two functions of pure Python against one", gain["two"], detail, at_least=1.8)


async def camera_beside(
    what: str,
    source: Any,
    inputs: dict[str, Any],
    others: Mapping[str, peers.Peer],
    *,
    rounds: int = 5,
    seconds: float = 8,
    **options: Any,
) -> None:
    """A camera on a third of the machine, and a background that would take all of it. Neither has a priority.

    The background is `source`, compiled with `options`. `others` are other ways to run it, each beside a camera in a
    thread.
    """
    detection, frames = real_models.ocr_detector(), every(1 / FPS, seconds)
    async with nnsched.Runtime() as runtime:
        detector, background = await runtime.compile(detection), await runtime.compile(source, **options)
        image, in_a_thread = await frame_for(1 / 3, detector), peers.in_threads(detection, spin=False)

        def ours(arrival: float) -> Any:
            return detector.run(image, deadline=arrival + 1 / FPS)

        def plain(arrival: float) -> Any:  # a frame that is still queued is dropped
            return asyncio.wait_for(in_a_thread(image), arrival + 1 / FPS - time.monotonic())

        def cameras_time() -> float:
            return runtime.stats()["time"][detector.name]["of_the_cores"]

        contenders = {"nnsched": (ours, background.run)} | {name: (plain, run) for name, run in others.items()}
        in_time, rates, capacities = (collections.defaultdict(list) for _ in range(3))
        before = cameras_time()
        for _ in range(rounds):
            for name, (detect, run) in contenders.items():
                work: Call = functools.partial(run, inputs)
                await closed_loop(work, 2 * peers.CORES, 0.2)
                capacities[name].append(await closed_loop(work, 2 * peers.CORES, seconds / 4))
                latencies, rate = await rate_beside(open_loop(detect, frames), work, callers=2 * peers.CORES)
                in_time[name] += [each is not None and float(each) <= 1 / FPS for each in latencies]
                rates[name].append(rate)
        used = (cameras_time() - before) / (rounds * seconds)
    left, met = max(map(statistics.mean, capacities.values())) * (1 - used), in_time["nnsched"]
    detail = f"{sum(met)} of {len(met)}, at {'x'.join(map(str, image['x'].shape[2:]))}"
    report(f"a camera in time beside {what}", 100 * statistics.mean(met), detail, at_least=99.9, unit="%")
    share, detail = 100 * statistics.mean(rates["nnsched"]) / left, f"the camera uses {used:.0%}"
    report(f"what {what} gets of what is left", share, detail, at_least=85, unit="%")
    for name in others:
        share = statistics.mean(rates[name]) / left
        remark(f"{name}: {statistics.mean(in_time[name]):.1%} in time; the background gets {share:.0%} of what is left")


async def camera_beside_a_function(**lengths: Any) -> None:
    """One instance takes one core, so it takes one for each core to saturate the machine."""
    function = nnsched.Function(count_up, inputs=COUNT, outputs=COUNT)
    with in_threads(_make_count_up, peers.CORES) as threads, in_processes(_make_count_up, peers.CORES) as pool:
        others = {"plain threads": threads, "a process pool": pool}
        await camera_beside("a function", function, STEPS, others, replicas=peers.CORES, **lengths)


BENCHMARKS = function_call, two_functions, camera_beside_a_function
