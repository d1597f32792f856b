"""Serves the same streams the usual way: the engine in a pool of threads, with the less urgent at nice 19 if wanted.

With `threads`, the engine has its defaults, and a request has its timeout but no priority. With `nice`, no thread of
the engine spins either. A function is called in the pool's own threads. A whole model is loaded through its driver,
in this process and on all the cores; that, and an instance of a class, serve one request at a time.
"""

import asyncio
import concurrent.futures
import contextlib
import enum
import math
import os
import threading
import time
from collections.abc import Hashable, Mapping
from pathlib import Path

from nnsched._errors import UnsupportedError, describe
from nnsched._loadtest import engines, traffic
from nnsched._loadtest.progress import Progress
from nnsched._loadtest.scenario import Scenario, model_of
from nnsched._loadtest.serving import devices_of
from nnsched._loadtest.traffic import Miss, Run, Values
from nnsched._loadtest.workload import Workload
from nnsched._options import Priority
from nnsched._os import process as linux
from nnsched._os.machine import usable_cores


class Baseline(enum.Enum):
    THREADS = "threads"
    NICE = "nice"


async def play(
    kind: Baseline,
    scenario: Scenario,
    *,
    path: Path,
    workloads: Mapping[str, Workload],
    run: Run,
    offsets: traffic.Offsets,
    progress: Progress,
) -> None:
    def note_memory() -> None:
        run.loading_memory = max(run.loading_memory, linux.memory_use(os.getpid()).proportional)

    def tick() -> None:
        run.use["cpu"] = (time.process_time() - before) / (time.monotonic() - run.start) / usable_cores()
        run.memory.append(linux.memory_use(os.getpid()).proportional)
        progress.playing(run)

    loaded: dict[Hashable, engines.Infer] = {}

    def load(work: Workload, pool: object) -> engines.Infer:
        """In a thread of that pool, whose nice value the engine's threads inherit."""
        stream = work.stream
        key = stream.model, stream.signature, stream.outputs, work.device, pool
        if key not in loaded:
            source = model_of(stream, path)
            loaded[key] = engines.load(source, stream, devices, on=work.device, spins=kind is Baseline.THREADS)
        return loaded[key]

    devices = devices_of(scenario)
    at_nice_19 = less_urgent(scenario) if kind is Baseline.NICE else set()
    loop, serves = asyncio.get_running_loop(), {}
    with (
        concurrent.futures.ThreadPoolExecutor(thread_name_prefix="thread") as usual,
        concurrent.futures.ThreadPoolExecutor(thread_name_prefix="nice thread", initializer=_be_nice) as nice,
    ):
        for name, work in workloads.items():
            pool = nice if name in at_nice_19 else usual
            try:
                async with progress.doing(f"loading the model of {name} for {kind.value}", note_memory):
                    infer = await loop.run_in_executor(pool, load, work, pool)
                    for _ in range(scenario.warmup):
                        await _InThreads(work, infer, pool, run).request(math.inf, {})
            except Exception as error:  # the engines' errors share no other base
                cause = error.error if isinstance(error, Miss) else describe(error)
                raise UnsupportedError(f"the baseline cannot run stream {name!r}: {cause}") from None
            serves[name] = _InThreads(work, infer, pool, run).request
        before = time.process_time()
        await traffic.Player(run, scenario.streams, serves).play(offsets, tick)
    loaded.clear()


def less_urgent(scenario: Scenario) -> set[str]:
    """Those below the highest priority, and those with no deadline if some stream of their priority has one."""
    urgency = {each.name: (Priority[each.priority.upper()], scenario.has_deadline(each)) for each in scenario.streams}
    return {name for name, own in urgency.items() if own < max(urgency.values())}


def _be_nice() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class _InThreads:
    """One stream, whose state is fed back by hand."""

    def __init__(self, work: Workload, infer: engines.Infer, pool: concurrent.futures.Executor, run: Run) -> None:
        self._work, self._infer, self._pool, self._run = work, infer, pool, run
        self._lasting, self._requests = work.initial, work.requests()
        self._in_order = asyncio.Lock() if work.carry and not work.stream.turns else contextlib.nullcontext()

    async def request(self, deadline: float, fed: Values) -> Values:
        phase, work, first = "queued", self._work, {**next(self._requests), **fed}

        def turns() -> Values:
            nonlocal phase
            phase, start = "running", time.monotonic()
            carried, outputs = work.initial if work.stream.turns else self._lasting, fed
            for inputs in work.turns(first):
                outputs = self._infer(inputs | carried)
                carried = {name: outputs[output] for name, output in work.carry.items()}
                if time.monotonic() > deadline:
                    break
            thread = threading.current_thread().name.replace("_", " ")
            self._run.add_span(traffic.Span("cpu", thread, (work.stream.name,), start, time.monotonic()))
            return outputs

        try:
            async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()), self._in_order:
                outputs = await asyncio.get_running_loop().run_in_executor(self._pool, turns)
                self._lasting = {name: outputs[output] for name, output in work.carry.items()}
        except TimeoutError:
            raise Miss(phase) from None
        except Exception as error:
            raise Miss("failed", error=describe(error)) from None
        return outputs
