"""TFLite models, against their engines."""

import asyncio
import functools
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from ai_edge_litert.interpreter import Interpreter

import nnsched
import real_models
from benchmarks.harness import medians, report
from benchmarks.peers import CORES


def _litert(path: Path, threads: int, frame: Any) -> Any:
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    given, *_ = (each["index"] for each in interpreter.get_input_details())
    taken = [each["index"] for each in interpreter.get_output_details()]

    def run() -> list[Any]:
        interpreter.set_tensor(given, frame)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in taken]

    return run


async def mediapipe() -> None:
    async with nnsched.Runtime(cache_dir=None) as runtime:
        for name, member in real_models.MEDIAPIPE.items():
            path = real_models.mediapipe(member)
            (details,) = Interpreter(str(path)).get_input_details()
            frame = runtime.empty(tuple(map(int, details["shape"])), "float32")
            frame[...] = np.random.default_rng(0).random(frame.shape)
            model, inputs = await runtime.compile(path), {details["name"]: frame}
            calls = {f"LiteRT on {threads}": _litert(path, threads, frame) for threads in sorted({1, CORES})}
            if name != "selfie":  # OpenVINO lacks its custom operation
                config = {"PERFORMANCE_HINT": "LATENCY", "EXECUTION_MODE_HINT": "ACCURACY"}
                request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
                calls["OpenVINO"] = functools.partial(request.infer, frame, share_inputs=True)
            threaded = {f"{peer}, in a thread": call for peer, call in calls.items() if "LiteRT" in peer}
            calls |= {peer: functools.partial(asyncio.to_thread, call) for peer, call in threaded.items()}
            ms = await medians({"ours": functools.partial(model.run, inputs), **calls}, rounds=20, repeats=15)
            ours, where = ms.pop("ours"), "+".join(step.device for step in model.plan.steps)
            detail = f"{ours:.2f} ms on {where}; {', '.join(f'{peer} {time:.2f}' for peer, time in ms.items())}"
            report(f"{name} against LiteRT in a thread", ours / min(map(ms.get, threaded)), detail, at_most=1.05)
            await model.aclose()


BENCHMARKS = (mediapipe,)
