"""What a program costs in memory and in time to start, against the same program on plain ONNX Runtime."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import processes
import real_models
from benchmarks import first_results
from benchmarks.harness import remark, report, tokens
from benchmarks.planning import MODELS, SHORT_MODELS, image

SOUND = {"input": np.zeros((1, 576), np.float32), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
# For the cache to be written, workers to move to it, and the helper to end. The models then run again, so that no
# worker is measured without its working memory.
_SECONDS_TO_SETTLE = 7
# In this order, each with the kind of program. One that comes again finds the cache that it has filled.
_STARTS = {
    "plain": "plain",
    "cold": "in turn",
    "plain, saving": "saving",
    "plain, warm": "saving",
    "warm": "in turn",
    "cold, side by side": "together",
}
_PLAIN_SCRIPT = (
    "import sys, numpy, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"
)
Models = Mapping[Path, dict[str, Any]]


@contextlib.contextmanager
def _folder_with(models: Models) -> Iterator[tuple[Path, list[str]]]:
    """Gives the program's arguments too. It is beside the models, as a folder for temporary files may be in memory."""
    with tempfile.TemporaryDirectory(dir=real_models.silero_vad().parent) as folder:
        files = []
        for number, (path, inputs) in enumerate(models.items()):
            np.savez(saved := f"{folder}/{number}.npz", **inputs)
            files += [str(path), saved]
        yield Path(folder), files


@contextlib.contextmanager
def _at_first_results(kind: str, folder: Path, files: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], float]]:
    (cache := folder / kind).mkdir(exist_ok=True)
    os.sync()  # or it would wait for what the one before it has written
    command, start = [sys.executable, "-P", first_results.__file__, kind, *files], time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, bufsize=0, **pipes) as program:
        assert program.stdout.readline()
        yield program, time.perf_counter() - start
        program.communicate()
    assert program.returncode == 0


def _seconds(models: Models, rounds: int) -> dict[str, float]:
    """Medians. The files of the models are in the page cache for all."""
    times: dict[str, list[float]] = {name: [] for name in _STARTS}
    for _ in range(rounds):
        with _folder_with(models) as (folder, files):
            # The first after a pause finds that a virtual machine's host has taken its free pages back.
            with _at_first_results("plain", folder, files):
                pass
            for name, kind in _STARTS.items():
                with _at_first_results(kind, folder, files) as (_, seconds):
                    times[name].append(seconds)
    return {name: statistics.median(its) for name, its in times.items()}


def _report_memory(what: str, models: Models, *, at_most: float) -> None:
    megabytes = []
    with _folder_with(models) as (folder, files):
        for kind in "plain", "in turn", "in turn":
            with _at_first_results(kind, folder, files) as (program, _):
                time.sleep(0 if kind == "plain" else _SECONDS_TO_SETTLE)
                program.stdin.write(b"\n")
                assert program.stdout.readline()
                everyone = [program.pid, *processes.descendants(program.pid)]
                megabytes.append((sum(map(processes.memory, everyone)) + processes.unmapped_memory(everyone)) / 1e6)
    plain, cold, warm = megabytes
    detail = f"{cold:.0f} MB cold and {warm:.0f} warm, against {plain:.0f}"
    report(f"memory of {what}", max(cold, warm) / plain, detail, at_most=at_most)


def _report_starts(what: str, models: Models, targets: Mapping[str, float]) -> None:
    seconds = _seconds(models, rounds=5)
    for name in "cold", "cold, side by side", "warm":
        ours, peer = seconds[name], seconds["plain, warm" if name == "warm" else "plain"]
        title, detail = (
            f"from starting Python to the first results of {what}, {name}",
            f"{ours:.2f} s against {peer:.2f}",
        )
        if name in targets:
            report(title, ours / peer, detail, at_most=targets[name])
        else:
            remark(f"{title}: {ours / peer:.2f}x ({detail})")


def _named(*names: str) -> Models:
    return {MODELS[name][0](): MODELS[name][1] for name in names} | {real_models.silero_vad(): SOUND}


_FIVE = "MiniLM", "PP-OCR detection", "PP-OCR recognition", "Piper"


async def five_models() -> None:
    _report_starts("five models", _named(*_FIVE), {"cold": 1.4, "cold, side by side": 1.4, "warm": 1.0})


async def five_small_models() -> None:
    """From 0.6 to 11 MB."""
    others = {
        SHORT_MODELS["PP-OCR direction"][0](): image(1, 3, 48, 192),
        real_models.silero_vad().with_name("silero_vad_16k_op15.onnx"): SOUND,
    }
    _report_starts("five small models", {**_named("PP-OCR detection", "PP-OCR recognition"), **others}, {"cold": 1.4})


async def command_line() -> None:
    """Until the process has ended, which for a cold one is when it has written the cache."""
    # A second interpreter and the imports take half a second, however small the model is.
    small, large = ("Silero", real_models.silero_vad(), SOUND, 4), ("MiniLM", real_models.minilm(), tokens(1, 128), 2)
    for name, path, inputs, at_most in small, large:
        times: dict[str, list[float]] = {"plain": [], "cold": [], "warm": []}
        for _ in range(5):
            with _folder_with({path: inputs}) as (folder, files):
                script = [sys.executable, "-c", _PLAIN_SCRIPT, *files]
                ours = [sys.executable, "-P", "-m", "nnsched", "run", files[0], "--input", files[1]]
                for its, command in zip(times.values(), (script, ours, ours), strict=True):
                    start = time.perf_counter()
                    subprocess.run(
                        command, env=os.environ | {"XDG_CACHE_HOME": str(folder)}, check=True, capture_output=True
                    )
                    its.append(time.perf_counter() - start)
        plain, cold, warm = map(statistics.median, times.values())
        detail = f"{warm:.2f} s against {plain:.2f}; cold, {cold:.2f}"
        report(f"`nnsched run` of {name} against a plain script", warm / plain, detail, at_most=at_most)


async def memory() -> None:
    _report_memory("five models", _named(*_FIVE), at_most=1.1)


async def language_model() -> None:
    ids = np.arange(100, 116)[None]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids - 100}
    for layer in range(30):
        inputs |= {f"past_key_values.{layer}.{kind}": np.zeros((1, 3, 0, 64), "float32") for kind in ("key", "value")}
    _report_memory("SmolLM2", models := {real_models.smollm2(): inputs}, at_most=1.25)
    remark("to its first result: " + ", ".join(f"{name} {its:.2f} s" for name, its in _seconds(models, 3).items()))


BENCHMARKS = five_models, five_small_models, command_line, memory, language_model
