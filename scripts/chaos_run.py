"""A seeded, mixed load on real engines, with random kills, stops, cancellations, timeouts and bad requests.

It has the default devices, and so every engine that is installed, and Python functions. After each end it scribbles on
the result and on the target, as a caller may. It exits with 1 on a wrong value, a scribble that was written over, a
function's call that was repeated, a request left hanging, an error that is not nnsched's, or a process left behind.
With --tight, the workers' memory is too small for the models, idle ones are unloaded at once, each model's file is
spoilt once it has been opened, and the cache is cleared again and again.
The seed fixes the requests and the faults, but not the moments at which they meet.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import openvino
from ai_edge_litert.interpreter import Interpreter

import chaos_functions
import nnsched
import processes
import real_models
from nnsched._cache import Cache
from nnsched._os import process as linux

CALLERS, SAMPLES = 12, 16
HANGING = 120  # seconds
SCRIBBLE = 77
LATE = 1  # past a deadline
# Below this, a run that served nothing would pass.
LEAST_SERVED = 0.5
# A kill of an idle worker tests little.
LEAST_KILLS_IN_A_JOB = 1 / 3
RECOMPILED = "batched", "split", "copy", "deep", "sized by its data", "IR", "function"
TIGHT_MEMORY, TIGHT_UNLOAD_AFTER = 200_000_000, 0.2
# How often a call of the ledger takes so many seconds, with such a timeout.
LEDGER_CALLS = {(0, None): 300, (0.005, None): 100, (0.005, 0.004): 100, (1e6, 0.2): 1}


@dataclasses.dataclass
class Subject:
    """A model, and for each sample what its home engine makes of it."""

    source: Any
    options: dict[str, Any]
    weight: float
    samples: list[dict[str, Any]]
    rejected: dict[str, Any] | None = None  # inputs that the engine refuses as it runs
    twin: Any = None  # for what is neither ONNX nor TFLite: an ONNX model that computes the same
    model: Any = None

    def __post_init__(self) -> None:
        if str(self.source).endswith(".tflite"):
            self.expected = [interpreted(self.source, each) for each in self.samples]
            return
        session = onnxruntime.InferenceSession(self.twin or self.source)
        names = [output.name for output in session.get_outputs()]
        self.expected = [dict(zip(names, session.run(None, each), strict=True)) for each in self.samples]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as this process."""
    return tempfile.TemporaryDirectory()


def as_ir(model: bytes) -> Path:
    path = Path(_folder().name, "model.xml")
    openvino.save_model(openvino.Core().read_model(model), path, compress_to_fp16=False)
    return path


def interpreted(path: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    (interpreter := Interpreter(str(path))).allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], inputs[each["name"]])
    interpreter.invoke()
    return {each["name"]: interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()}


def parse(text: str, opset: int = 17, **weights: Any) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model.SerializeToString()


def make_subjects(seed: int) -> dict[str, Subject]:
    numbers = np.random.default_rng(seed)

    def normal(*shape: int) -> Any:
        return numbers.standard_normal(shape, np.float32)

    def rows(*counts: int) -> list[dict[str, Any]]:
        """Sizes come back, with other values. That is when an engine's stale state shows."""
        return [{"x": normal(counts[index % len(counts)], 64)} for index in range(SAMPLES)]

    signature = "(float[N, 64] x) => (float[N, 64] y)"
    dense = parse(f"dense {signature} {{ a = MatMul(x, w)  b = Tanh(a)  y = Sub(b, x) }}", w=normal(64, 64) / 8)
    copy = parse(f"copy {signature} {{ a = Neg(x)  y = Neg(a) }}")
    tanh, matrix = parse(f"tanh {signature} {{ y = Tanh(x) }}"), ("float32", (None, 64))
    squash = nnsched.Function(chaos_functions.squash, inputs={"x": matrix}, outputs={"y": matrix})
    picked = parse("picked (float[N, 64] x) => (int64[2, M] y) { a = Relu(x)  y = NonZero(a) }")
    layers = " ".join(f"a{n} = MatMul(h{n}, w)  h{n + 1} = Tanh(a{n})" for n in range(8))
    deep = parse(
        f"deep (float[N, 64] h0, float[M, 1] z) => (float[N, 64] y) {{ {layers}  y = Add(h8, z) }}",
        w=normal(64, 64) / 8,
    )
    ranked = parse(
        "ranked (float[N, 64] v, int64[N] n) => (float[N, 64] y, int64[N, 9] i, int64[N] m) "
        "{ y = Softmax(v)  r = Round(v)  t, i = TopK(r, k)  m = Div(n, sixty) }",
        k=np.array([9]),
        sixty=np.array(60),
    )
    # OpenVINO gets both of these wrong: it ignores `antialias`, and makes 0 of NaN.
    shrunk = parse(
        'shrunk (float[1, 1, N, N] v) => (float[1, 1, M, M] y) { y = Resize<mode = "linear", antialias = 1>(v, , s) }',
        18,
        s=np.float32([1, 1, 0.25, 0.25]),
    )
    chain = " ".join(f"a{n} = Mul(t{n}, k)  b{n} = Add(a{n}, k)  t{n + 1} = Relu(b{n})" for n in range(12))
    rectified = parse(f"rectified (float[N, 64] t0) => (float[N, 64] t12) {{ {chain} }}", k=np.float32(0.5))

    gappy = [{"t0": each["x"]} for each in rows(4000, 30, 4000)]
    for each in gappy[1::4]:
        each["t0"][3, 5] = np.nan
    raced = {"devices": ["onnxruntime", "openvino"], "sample": gappy[0]}
    faces = [{"input": normal(1, 128, 128, 3) / 3} for _ in range(2)]
    layered = [{"h0": each["x"], "z": normal(len(each["x"]), 1)} for each in rows(1, 4, 300, 4, 6000)]
    stamped = [{"v": each["x"], "n": numbers.integers(0, 1 << 40, len(each["x"]))} for each in rows(1, 5, 90)]
    sound = [
        {"input": normal(count, 576) / 9, "state": normal(2, count, 128) / 9, "sr": np.array(16000)}
        for count in (1, 1, 2, 5) * 2
    ]
    texts = [numbers.integers(1000, 20000, shape) for shape in ((1, 16), (1, 7), (3, 40), (1, 16))]
    tokens = [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in texts]
    split = {"placement": lambda operation: "openvino" if operation.type == "Tanh" else "onnxruntime"}
    return {
        "batched": Subject(dense, {"max_batch": 8, "placement": lambda _: "onnxruntime"}, 30, rows(1, 1, 2, 5)),
        "split": Subject(dense, split, 15, rows(300, 1, 41)),
        "copy": Subject(copy, {"devices": ["openvino"]}, 5, rows(40, 1, 300)),
        "deep": Subject(deep, {"devices": ["openvino"]}, 10, layered, {"h0": normal(9, 64), "z": normal(5, 1)}),
        "ranked": Subject(ranked, {}, 7, stamped),
        "shrunk": Subject(shrunk, {}, 7, [{"v": normal(1, 1, size, size)} for size in (16, 64, 600)]),
        "raced": Subject(rectified, raced, 3, gappy),
        "sized by its data": Subject(picked, {}, 7, rows(30, 1, 200)),
        "IR": Subject(as_ir(dense), {}, 8, rows(1, 300, 4, 6000), twin=dense),
        "function": Subject(squash, {"replicas": 2}, 10, rows(1, 30, 6000), {"x": normal(0, 64)}, twin=tanh),
        "Silero VAD": Subject(real_models.silero_vad(), {}, 25, sound),
        "MiniLM int8": Subject(real_models.minilm_int8(), {}, 1, tokens),
        "face detector": Subject(real_models.mediapipe(real_models.MEDIAPIPE["face"]), {}, 2, faces),
    }


async def compiled(runtime: nnsched.Runtime, source: Any, **options: Any) -> nnsched.CompiledModel:
    while True:
        with contextlib.suppress(nnsched.DeviceLostError):
            return await runtime.compile(source, **options)


@contextlib.contextmanager
def spoilt_afterwards(source: Any) -> Iterator[Any]:
    """Gives a copy of a model's files, which are then written over or replaced, and deleted."""
    if isinstance(source, nnsched.Function):
        yield source
        return
    with tempfile.TemporaryDirectory(dir=_folder().name) as name:
        if isinstance(source, bytes):
            (copy := Path(name, "model.onnx")).write_bytes(source)
        else:
            copy = Path(shutil.copy(source, name))
            if copy.suffix == ".xml":
                shutil.copy(source.with_suffix(".bin"), name)
        yield copy
        for path in list(Path(name).iterdir()):
            zeros = bytes(path.stat().st_size)
            if random.random() < 0.5:
                path.unlink()
            path.write_bytes(zeros)


@contextlib.contextmanager
def clearing(cache: Path, seed: int) -> Iterator[None]:
    """Every few seconds, as `nnsched cache` would, or with all its folders."""

    def clear() -> None:
        while not is_over.wait(pick.random() * 4):
            if pick.random() < 0.5:
                Cache(cache).clear()
            else:
                shutil.rmtree(cache, ignore_errors=True)

    pick, is_over = random.Random(seed), threading.Event()
    (thread := threading.Thread(target=clear)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def scribble_on(result: nnsched.Result) -> None:
    for array in result.values():
        array[...] = SCRIBBLE


class LostWorkers:
    """The runtime's logger. It counts the workers that died in a job."""

    def __init__(self) -> None:
        self.in_a_job = 0

    def warning(self, event: str, **fields: Any) -> None:
        # Not those that the runtime has killed itself, after a stop or an abort.
        self.in_a_job += event == "worker_lost" and fields["had_job"] and "died (" in fields["reason"]

    info = warning


class Chaos:
    def __init__(self, runtime: nnsched.Runtime, subjects: dict[str, Subject], options: argparse.Namespace) -> None:
        self.runtime, self.subjects, self.options = runtime, subjects, options
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.done: collections.Counter[str] = collections.Counter()
        self.faults: list[str] = []
        self.kept: collections.deque[tuple[str, Any]] = collections.deque()
        self.strangers = processes.descendants()
        self.most_late = LATE
        self.source_of = spoilt_afterwards if options.tight else contextlib.nullcontext

    async def run(self) -> None:
        self.strangers -= {pid for device in self.runtime.devices.values() for pid in device.pids}
        for subject in self.subjects.values():
            subject.model = await self.compile(subject)
        seeds = (random.Random(f"{self.options.seed} {number}") for number in range(CALLERS + 3))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.make_trouble(next(seeds)))
            tasks.create_task(self.recompile(next(seeds)))
            tasks.create_task(self.keep_ledger(next(seeds)))
            for pick in seeds:
                tasks.create_task(self.call(pick))
        # Once it is calm, everything must work again.
        for name, subject in self.subjects.items():
            async with asyncio.timeout(HANGING):
                while any(device.status != "available" for device in self.runtime.devices.values()):
                    await asyncio.sleep(0.1)
                self.check(name, await subject.model.run(subject.samples[0]), subject.expected[0])

    async def compile(self, subject: Subject) -> nnsched.CompiledModel:
        with self.source_of(subject.source) as source:
            return await self.runtime.compile(source, **subject.options)

    def is_over(self) -> bool:
        return self.outcomes.total() >= self.options.requests and self.done["kills"] >= self.options.kills

    async def call(self, pick: random.Random) -> None:
        names, weights = list(self.subjects), [subject.weight for subject in self.subjects.values()]
        target = self.runtime.empty((300, 64), "float32")  # used again at once, even after a miss
        target[...] = SCRIBBLE
        while not self.is_over():
            (name,) = pick.choices(names, weights)
            timeout = pick.choice([None] * 8 + [0.002, 0.02, 0.2, 5])
            start = time.monotonic()
            try:
                async with asyncio.timeout(HANGING) as patience:
                    await self.request(name, timeout, target, pick)
                self.outcomes["served"] += 1
            except nnsched.Error as error:
                self.check_scribbles(f"{name}, a target that was not to be filled", {"y": target})
                self.outcomes[type(error).__name__] += 1
                if "the runtime has failed" in str(error):  # so there would never be another worker to kill
                    raise
                if isinstance(error, nnsched.ExecutionError | nnsched.InvalidRequestError):
                    self.faults.append(f"{name}: a good request was blamed: {error}")
                await asyncio.sleep(0.001)
            except Exception as error:
                self.outcomes["fault"] += 1
                self.faults.append(f"{name}: {'left hanging' if patience.expired() else repr(error)}")
            target[...] = SCRIBBLE
            if timeout and (late := time.monotonic() - start - timeout) > self.most_late:
                self.faults.append(f"{name}: ended {late:.1f} s after its deadline")

    async def request(self, name: str, timeout: float | None, target: Any, pick: random.Random) -> None:
        subject, loop = self.subjects[name], asyncio.get_running_loop()
        inputs, expected = subject.samples[index := pick.randrange(len(subject.samples))], subject.expected[index]
        options: dict[str, Any] = {"timeout": timeout, "priority": pick.choice(list(nnsched.Priority))}
        if subject.rejected and timeout is None and pick.random() < 0.01:  # or its time would count as lateness
            with contextlib.suppress(nnsched.ExecutionError):
                await subject.model.run(subject.rejected, priority=options["priority"])
                self.faults.append(f"{name}: a bad request was served")
        producer = None
        if "x" in inputs and pick.random() < 0.1:
            producer = self.subjects["copy"].model.submit(inputs, priority=nnsched.Priority.LOW)
            inputs = {"x": producer["y"]}
        if pick.random() < (0.5 if producer else 0.05):
            options["wait_for"] = [fence := nnsched.Fence()]
            loop.call_later(pick.random() / 200, fence.signal)
        if name == "split" and pick.random() < 0.5:
            options["into"] = {"y": target}
        if producer or pick.random() < 0.5:
            waiting = asyncio.ensure_future(execution := subject.model.submit(inputs, **options))
            cancel = pick.choice([execution.cancel, waiting.cancel])
        else:
            cancel = (waiting := asyncio.ensure_future(subject.model.run(inputs, **options))).cancel
        if pick.random() < 0.05:
            loop.call_later(pick.random() / 500, cancel)
        if producer:
            editing = asyncio.ensure_future(self.scribble_on_result(producer))
            await asyncio.wait([editing, waiting], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([waiting])
        if waiting.cancelled():
            raise nnsched.ExecutionCancelledError
        self.check(name, result := waiting.result(), expected)
        if "into" not in options:  # the runtime must never change a result, so some are looked at again much later
            scribble_on(result)
            self.kept.append((f"{name}, later", result))
            if len(self.kept) > 200:
                self.check_scribbles(*self.kept.popleft())

    async def keep_ledger(self, pick: random.Random) -> None:
        """Calls a function with state, a few at a time. Some calls are late, and a few hang."""
        scalar, tickets = ("int64", ()), itertools.count()
        inputs = {"ticket": scalar, "frame": ("int64", (None,)), "seconds": ("float64", ())}

        async def call(model: nnsched.CompiledModel, ticket: int) -> None:
            ((seconds, timeout),) = pick.choices(list(LEDGER_CALLS), list(LEDGER_CALLS.values()))
            given = {"ticket": ticket, "frame": np.full(pick.choice([1, 1000, 200_000]), ticket), "seconds": seconds}
            try:
                result = await model.run(given, timeout=timeout, priority=pick.choice(list(nnsched.Priority)))
                if result["seen"] != ticket:
                    self.faults.append("ledger: a wrong value")
                self.done["calls of the ledger"] += 1
            except (nnsched.ExecutionError, nnsched.InvalidRequestError) as error:
                self.faults.append(f"ledger: {error}")
            except nnsched.Error:
                pass

        with tempfile.TemporaryFile() as file:
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"  # so that not even a kill leaves it behind
            ledger = nnsched.Function(chaos_functions.Ledger, args=[path], inputs=inputs, outputs={"seen": scalar})
            model = await compiled(self.runtime, ledger)
            while not self.is_over():
                async with asyncio.timeout(HANGING):
                    await asyncio.gather(*(call(model, next(tickets)) for _ in range(3)))
                await asyncio.sleep(0.02)

    async def scribble_on_result(self, execution: nnsched.Execution) -> None:
        with contextlib.suppress(nnsched.Error):
            scribble_on(await execution)

    def check(self, name: str, result: Any, expected: dict[str, Any]) -> None:
        for output, wanted in expected.items():
            given = result[output]
            is_float = wanted.dtype.kind == "f" and given.shape == wanted.shape
            is_close = is_float and np.allclose(given, wanted, 1e-3, 1e-4, equal_nan=True)
            if given.dtype != wanted.dtype or not (is_close or np.array_equal(given, wanted)):
                self.faults.append(f"{name}: a wrong value of {output!r}")

    def check_scribbles(self, name: str, arrays: Any) -> None:
        for output, array in arrays.items():
            if (array != SCRIBBLE).any():
                self.faults.append(f"{name}: {output!r} was written after its caller had heard of the end")

    async def make_trouble(self, pick: random.Random) -> None:
        """Any child may be hit: a worker that is starting, preparing, running, paused or idle, or the helper.

        Most kills wait for a worker that is running (R) or paused (T).
        """
        while self.done["kills"] < self.options.kills:
            await asyncio.sleep(pick.random() / 5)
            is_due = self.outcomes.total() * self.options.kills >= self.done["kills"] * self.options.requests
            victims = sorted(processes.descendants() - self.strangers)
            if is_due and pick.random() < 0.8:
                victims = await self.at_work(pick.choice(["R", "R", "T"])) or victims
            if not victims:
                continue
            with contextlib.suppress(ProcessLookupError), open(linux.open_pidfd(pick.choice(victims))) as victim:
                if is_due:
                    linux.send_signal(victim.fileno(), pick.choice([signal.SIGKILL, signal.SIGSEGV]))
                    self.done["kills"] += 1
                elif pick.random() < 0.2:
                    linux.send_signal(victim.fileno(), signal.SIGSTOP)
                    self.done["stops"] += 1
                    if pick.random() < 0.95:  # the rest are for the runtime to notice
                        await asyncio.sleep(pick.random() / 10)
                        linux.send_signal(victim.fileno(), signal.SIGCONT)

    async def at_work(self, state: str) -> list[int]:
        """Workers that are in this state at two looks in a row, and so are not just between two jobs."""
        before: set[int] = set()
        for _ in range(500):
            workers = (pid for device in self.runtime.devices.values() for pid in device.pids)
            now = {pid for pid in workers if processes.state(pid) == state}
            if now & before:
                return sorted(now & before)
            before = now
            await asyncio.sleep(0.001)
        return []

    async def recompile(self, pick: random.Random) -> None:
        while not self.is_over():
            await asyncio.sleep(pick.random() * 3)
            subject = self.subjects[pick.choice(RECOMPILED)]
            try:
                async with asyncio.timeout(HANGING):
                    old, subject.model = subject.model, await self.compile(subject)
                await old.aclose()
                self.done["compiles"] += 1
            except nnsched.Error:
                self.done["failed compiles"] += 1


async def main(options: argparse.Namespace) -> list[str]:
    subjects, before, start = make_subjects(options.seed), processes.descendants(), time.monotonic()
    cache = Path(_folder().name, "cache")
    tight = {"cache_dir": cache, "model_memory": TIGHT_MEMORY, "unload_after": TIGHT_UNLOAD_AFTER}
    runtime = nnsched.Runtime(**tight if options.tight else {"cache_dir": None}, logger=(lost := LostWorkers()))
    chaos = Chaos(runtime, subjects, options)
    asyncio.get_running_loop().set_exception_handler(lambda _, context: chaos.faults.append(str(context)))
    async with runtime:
        with clearing(cache, options.seed) if options.tight else contextlib.nullcontext():
            await chaos.run()
        stats = runtime.stats()
    for each in chaos.kept:
        chaos.check_scribbles(*each)
    total = chaos.outcomes.total()
    print(f"seed {options.seed}: {total} requests in {time.monotonic() - start:.0f} s; {dict(chaos.done)}")
    print(f"jobs: { ({name: device['jobs'] for name, device in stats['devices'].items()}) }")
    print(f"outcomes: {dict(chaos.outcomes.most_common())}; {stats['requests']['retried']} retries")
    print(f"{lost.in_a_job} of {chaos.done['kills']} kills hit a worker that was running or paused in a job")
    reloads = sum(each["loads"] - 1 for each in stats["loading"].values())
    print(f"{reloads} reloads of the models that are still open")
    conditions = {
        "no model was loaded again": options.tight and not reloads,
        # Among a few kills, the share is luck.
        "too few kills hit a job": options.kills >= 30 and lost.in_a_job < LEAST_KILLS_IN_A_JOB * options.kills,
        "too few requests were served": chaos.outcomes["served"] < LEAST_SERVED * total,
        "the function with state was never served": not chaos.done["calls of the ledger"],
        "executions are still active": stats["requests"]["active"] > CALLERS,
        "processes were left behind": processes.descendants() - before,
    }
    return chaos.faults + [text for text, holds in conditions.items() if holds]


def conclude(faults: list[str]) -> None:
    for fault, count in collections.Counter(faults).items():
        print(f"{count} x {fault}")
    print("FAILED" if faults else "ok")
    sys.exit(bool(faults))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=200_000, help="at least so many")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--tight", action="store_true", help="with too little memory, and files that do not last")
    conclude(asyncio.run(main(parser.parse_args())))
