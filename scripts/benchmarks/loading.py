"""More models than memory: what idle ones cost, what the next request costs, and what a small budget serves."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import nnsched
import processes
import real_models
from benchmarks import peers
from benchmarks.footprint import SOUND
from benchmarks.harness import open_loop, p99_ms, remark, report, tokens
from benchmarks.planning import MODELS, SHORT_MODELS, image
from benchmarks.sharing import FPS, every, frame_for, rate_beside

MODELS_IN_ALL, MODELS_THAT_FIT, CALLERS = 30, 6, 4
TEXT = tokens(1, 128)
_SECONDS_TO_SETTLE = 7  # for the cache to be written, and the helper to end
_SECONDS_BETWEEN_SAMPLES = 0.1
Models = dict[Path, dict[str, Any]]


def _cache_folder() -> tempfile.TemporaryDirectory[str]:
    """Beside the models, as a folder for temporary files may be in memory."""
    return tempfile.TemporaryDirectory(dir=real_models.silero_vad().parent)


async def _until_unloaded(*models: nnsched.CompiledModel) -> None:
    async with asyncio.timeout(60):
        while any(model.loaded for model in models):
            await asyncio.sleep(0.02)


def _twelve() -> Models:
    names = "MiniLM", "MiniLM int8", "PP-OCR detection", "PP-OCR recognition", "Piper"
    speech = {"input_ids": np.arange(20)[None], "style": np.zeros((1, 256), np.float32), "speed": np.float32([1])}
    silero = real_models.silero_vad()
    return {MODELS[name][0](): MODELS[name][1] for name in names} | {
        SHORT_MODELS["PP-OCR direction"][0](): image(1, 3, 48, 192),
        real_models.resnet50(): image(1, 3, 224, 224, name="image"),
        real_models.whisper_encoder(): image(1, 80, 3000, name="input_features"),
        real_models.kokoro(): speech,
        silero: SOUND,
        silero.with_name("silero_vad_16k_op15.onnx"): SOUND,
        silero.with_name("silero_vad_op18_ifless.onnx"): SOUND,
    }


def _memory_of_program() -> int:
    everyone = [os.getpid(), *processes.descendants()]
    return sum(map(processes.memory, everyone)) + processes.unmapped_memory(everyone)


def _growth_of_plain_sessions(models: Models) -> int:
    before, sessions = _memory_of_program(), [peers.session(path) for path in models]
    for session, inputs in zip(sessions, models.values(), strict=True):
        session.run(None, inputs)
    return _memory_of_program() - before


def _growth_of_idle_runtime(models: Models, cache: str) -> int:
    async def growth() -> int:
        async with nnsched.Runtime(cache_dir=cache, unload_after=1) as runtime:
            await asyncio.sleep(_SECONDS_TO_SETTLE)
            before, opened = _memory_of_program(), []
            for path, inputs in models.items():
                opened.append(await runtime.compile(path))
                await opened[-1].run(inputs)
            await _until_unloaded(*opened)
            await asyncio.sleep(_SECONDS_TO_SETTLE)
            return _memory_of_program() - before

    return asyncio.run(growth())


def _another_process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _in_new_program(work: Callable[..., int], *arguments: Any) -> int:
    with _another_process() as pool:
        return pool.submit(work, *arguments).result()


async def idle_models() -> None:
    models = _twelve()
    plain = _in_new_program(_growth_of_plain_sessions, models) / 1e6
    with _cache_folder() as cache:
        cold, warm = (_in_new_program(_growth_of_idle_runtime, models, cache) / 1e6 for _ in range(2))
    detail = f"{cold:.0f} MB cold and {warm:.0f} warm, against {plain:.0f}"
    share = 100 * max(cold, warm) / plain
    report("memory of twelve idle models against plain sessions", share, detail, at_most=15, unit="%")


def _saved_optimised(model: Path, folder: str) -> Callable[[], Any]:
    """Gives what makes a session from it. Its weights are mapped from a file of their own, already packed."""
    saving, loading = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    saving.optimized_model_filepath = path = f"{folder}/optimised.onnx"
    saving.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimised.data")
    saving.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    onnxruntime.InferenceSession(model, saving)
    loading.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    loading.intra_op_num_threads = peers.CORES
    return lambda: onnxruntime.InferenceSession(path, loading)


async def first_request(rounds: int = 15) -> None:
    path, times = real_models.minilm(), collections.defaultdict(list)
    with _cache_folder() as folder:
        makers = {"plain": functools.partial(peers.session, path), "saved": _saved_optimised(path, folder)}
        async with nnsched.Runtime(cache_dir=f"{folder}/cache", unload_after=0.2) as runtime:
            await (model := await runtime.compile(path)).run(TEXT)
            await asyncio.sleep(_SECONDS_TO_SETTLE)
            for _ in range(rounds):
                await _until_unloaded(model)
                await asyncio.sleep(0.1)
                start = time.perf_counter()
                result = await model.run(TEXT)
                times["ours"].append(time.perf_counter() - start)
                times["loading"].append(result.timing.loading)
                await _until_unloaded(model)
                for name, make in makers.items():
                    await asyncio.sleep(0.1)
                    start = time.perf_counter()
                    (expected,) = (session := make()).run(None, TEXT)
                    times[name].append(time.perf_counter() - start)
                    del session
                    assert np.allclose(result["last_hidden_state"], expected, atol=1e-4)
    ms = {name: statistics.median(each) * 1000 for name, each in times.items()}
    detail = f"{ms['ours']:.0f} ms, of which {ms['loading']:.0f} loading, against {ms['plain']:.0f}"
    what = "the first request to an unloaded MiniLM against making a session and running it"
    report(what, ms["ours"] / ms["plain"], detail, at_most=0.333)
    remark(f"against a session from a saved optimised file: {ms['ours'] / ms['saved']:.2f}x ({ms['saved']:.0f} ms)")


class RecentSessions:
    """Plain sessions in a least-recently-used cache. Callers of one that is being made wait for it together."""

    def __init__(self, size: int) -> None:
        self._size, self._pool = size, concurrent.futures.ThreadPoolExecutor(CALLERS)
        self._sessions: collections.OrderedDict[Path, asyncio.Future[Any]] = collections.OrderedDict()
        self.loads = 0

    async def run(self, path: Path, inputs: dict[str, Any]) -> Any:
        in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, self._pool)
        if path not in self._sessions:
            if len(self._sessions) == self._size:
                self._sessions.popitem(last=False)
            # With more callers than cores, one thread for each session serves the most.
            self._sessions[path] = in_thread(peers.session, path, max(1, peers.CORES // CALLERS))
            self.loads += 1
        self._sessions.move_to_end(path)
        return (await in_thread((await self._sessions[path]).run, None, inputs))[0]


def _memory_of_workers(program: int) -> int:
    """All that the runtime's own children have forked, and so also workers that are starting or ending."""
    size = 0
    for pid in processes.descendants(program) - processes.children(program):
        if not processes.children(pid):  # or it is an engine's parent, which holds no model
            with contextlib.suppress(OSError, StopIteration):  # it has just ended
                size += processes.memory(pid)
    return size


def _sample(measure: Callable[[int], int], program: int, seconds: float) -> list[int]:
    """For a process of its own."""
    end, samples = time.monotonic() + seconds, []
    while time.monotonic() < end:
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
        samples.append(measure(program))
    return samples


def _runtime(cache: Path, **options: Any) -> nnsched.Runtime:
    """The default limit of the cache is just too small for all the models."""
    return nnsched.Runtime(["onnxruntime"], cache_dir=cache, cache_limit=8 << 30, **options)


async def _frame_and_budget(paths: list[Path], text: dict[str, Any], cache: Path) -> tuple[dict[str, Any], int]:
    """The budget is what the camera and the first few models take, with one worker each. It fills the cache too."""
    async with _runtime(cache) as runtime:
        frame = await frame_for(1 / 4, await runtime.compile(real_models.ocr_detector()))
        for path in paths:
            await (await runtime.compile(path)).aclose()
    async with _runtime(cache) as runtime:
        await (detector := await runtime.compile(real_models.ocr_detector())).run(frame)
        models = [await runtime.compile(path) for path in paths[:MODELS_THAT_FIT]]
        for model in models:
            await model.run(text)
        sizes = list(map(processes.memory, runtime.devices["onnxruntime"].pids))
        del detector
    # With half a model more, so that a megabyte either way does not change how many fit.
    return frame, sum(sizes) + max(sizes) // 2


async def _small_budget(length: int, rounds: int = 4, seconds: float = 9) -> None:
    """Callers pick models by Zipf's law, and each waits for its result. A camera takes a quarter of the machine."""
    paths, cache = real_models.tuned_minilms(MODELS_IN_ALL), real_models.CACHE / "tuned-minilms-cache"
    text = tokens(1, length)
    expected = [peers.session(path).run(None, text)[0] for path in paths]
    frame, budget = await _frame_and_budget(paths, text, cache)
    plain, plain_camera = RecentSessions(MODELS_THAT_FIT), peers.in_threads(real_models.ocr_detector(), spin=False)
    rates, latencies, samples, counts = (collections.defaultdict(list) for _ in range(4))
    weights, failures = 1 / np.arange(1, MODELS_IN_ALL + 1), []

    async def ask(name: str, embed: Callable[[int], Awaitable[Any]], pick: random.Random) -> None:
        (number,) = pick.choices(range(MODELS_IN_ALL), weights)
        start = time.monotonic()
        try:
            # One row is enough to tell the models apart.
            assert np.allclose((await embed(number))[0, 0], expected[number][0, 0], atol=1e-3)
        except nnsched.Error as error:
            failures.append(error)
        counts[name].append(time.monotonic() - start)

    async with contextlib.AsyncExitStack() as stack:
        await asyncio.wrap_future((outside := stack.enter_context(_another_process())).submit(_memory_of_program))
        runtime = await stack.enter_async_context(_runtime(cache, model_memory=budget))
        detector = await runtime.compile(real_models.ocr_detector())
        models = [await runtime.compile(path) for path in paths]
        await asyncio.sleep(_SECONDS_TO_SETTLE)
        for _ in range(3):
            await detector.run(frame)

        async def embed(number: int) -> Any:
            return (await models[number].run(text))["last_hidden_state"]

        contenders = {
            "nnsched": (lambda arrival: detector.run(frame, deadline=arrival + 1 / FPS), embed, _memory_of_workers),
            "plain": (lambda _: plain_camera(frame), lambda number: plain.run(paths[number], text), processes.memory),
        }
        # For both alike. A full collection of this program's imports would hold up its event loop for two frames.
        gc.freeze()
        stack.callback(gc.unfreeze)
        for turn in range(rounds):
            for name, (detect, its_embed, measure) in contenders.items():
                await asyncio.sleep(0.2)
                background = functools.partial(ask, name, its_embed, random.Random(turn))
                sampling = asyncio.wrap_future(outside.submit(_sample, measure, os.getpid(), seconds))
                camera = open_loop(detect, every(1 / FPS, seconds))
                its, rate = await rate_beside(camera, background, callers=CALLERS)
                samples[name] += await sampling
                latencies[name] += its
                rates[name].append(rate)
        loading = runtime.stats()["loading"]
    loads = {"nnsched": sum(loading[model.name]["loads"] - 1 for model in models), "plain": plain.loads}
    in_time = {name: sum(each is not None and each <= 1 / FPS for each in its) for name, its in latencies.items()}
    rate, frames = {name: statistics.mean(each) for name, each in rates.items()}, len(latencies["plain"])
    what, sizes = (
        f"{MODELS_IN_ALL} models in a budget for {MODELS_THAT_FIT}, on {length} tokens",
        np.divide(samples["nnsched"], budget),
    )
    detail = f"{len(sizes)} samples, with a median of {np.median(sizes):.2f}x of {budget / 1e6:.0f} MB"
    report(f"{what}, the workers' peak against the budget", sizes.max(), detail, at_most=1.1)
    detail = f"{in_time['nnsched']} of {frames}; beside plain sessions {in_time['plain']}"
    report(f"{what}, a camera's frames in time", 100 * in_time["nnsched"] / frames, detail, at_least=99.9, unit="%")
    report(f"{what}, failed requests", len(failures), f"of {len(counts['nnsched'])}", at_most=0, unit="")
    detail = f"{rate['nnsched']:.1f} requests a second against {rate['plain']:.1f}"
    report(f"{what}, against a cache of plain sessions", rate["nnsched"] / rate["plain"], detail, at_least=2)
    for name, its in counts.items():
        remark(f"{name}: {loads[name]} loads for {len(its)} requests, with a p99 of {p99_ms(its):.0f} ms")
    remark(f"the program with plain sessions peaked at {max(samples['plain']) / 1e6:.0f} MB")


async def small_budget() -> None:
    await _small_budget(128)


async def small_budget_short_requests() -> None:
    """A search query's length, for which a load counts for more."""
    await _small_budget(16)


BENCHMARKS = idle_models, first_request, small_budget, small_budget_short_requests
