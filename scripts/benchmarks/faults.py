"""What a fault costs, and whether anything builds up over a long run."""

import asyncio
import gc
import os
import signal
import statistics
import tempfile
import time

import numpy as np
import onnx.parser

import nnsched
import processes
import real_models
from benchmarks import peers
from benchmarks.harness import report, tokens


async def recovery() -> None:
    """MiniLM's worker is killed in a request, with 200 other models open. It is compiled last, so it shares one."""
    path, inputs = real_models.minilm(), tokens(1, 128)
    async with nnsched.Runtime() as runtime:
        others = [await runtime.compile(_model(number)) for number in range(200)]
        model = await runtime.compile(path)
        expected = (await model.run(inputs))["last_hidden_state"]
        served, answered, loads = 0, [], []
        for _ in range(rounds := 7):
            await asyncio.sleep(9)  # for the others in that worker to be loaded again
            start = time.monotonic()
            peers.session(path)
            loads.append(time.monotonic() - start)
            for _ in range(10):  # on a quick machine, the job may be over before its worker is found
                execution = model.submit(inputs)
                await asyncio.sleep(0.002)
                if busy := [pid for pid in runtime.devices["onnxruntime"].pids if processes.state(pid) == "R"]:
                    break
                await execution
            killed = time.monotonic()
            for pid in busy:
                os.kill(pid, signal.SIGKILL)
            result = await execution
            answered.append(time.monotonic() - killed)
            served += bool(busy) and np.allclose(result["last_hidden_state"], expected, rtol=1e-3, atol=1e-4)
        await asyncio.gather(*(other.run({"x": np.zeros((1, 256), np.float32)}) for other in others))
    report("requests served though their worker died", served, f"of {rounds}", at_least=rounds, unit="")
    answer, load = (statistics.median(each) * 1000 for each in (answered, loads))
    detail = f"{answer:.0f} ms, at worst {max(answered) * 1000:.0f}; a plain session loads in {load:.0f}"
    report("from the kill to the result, against 100 ms and one load", answer / (100 + load), detail, at_most=1)


def _model(number: int) -> onnx.ModelProto:
    """Each has other weights, so that none comes from the cache."""
    text = "(float[N, 256] x) => (float[N, 256] y) { a = MatMul(x, w)  b = Tanh(a)  y = Sub(b, x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> model{number} {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((256, 256), number, np.float32), "w"))
    return model


async def leaks() -> None:
    split = {"placement": lambda operation: "openvino" if operation.type == "Tanh" else "onnxruntime"}
    sound = {"input": np.zeros((1, 576), np.float32), "state": np.zeros((2, 1, 128), np.float32), "sr": 16000}
    async with nnsched.Runtime(
        ["onnxruntime", "openvino"], cache_dir=(folder := tempfile.TemporaryDirectory()).name
    ) as runtime:
        vad = await runtime.compile(real_models.silero_vad(), devices=["onnxruntime"])
        dense = await runtime.compile(_model(0), **split)

        async def caller(requests: int, priority: nnsched.Priority) -> None:
            for turn in range(requests):
                if turn % 4:
                    await vad.run(sound, priority=priority, timeout=60)
                else:
                    await dense.run({"x": np.zeros((1 + turn % 37, 256), np.float32)}, priority=priority)

        async def work(requests: int, models: range) -> tuple[int, int]:
            await asyncio.gather(*(caller(-(-requests // 3), priority) for priority in nnsched.Priority))
            for number in models:
                model = await runtime.compile(_model(number), **split)
                await model.run({"x": np.zeros((8, 256), np.float32)})
                await model.aclose()
            del model
            gc.collect()
            await asyncio.sleep(13)  # for the pools to shrink, and further workers to go
            everyone = ["self", *processes.descendants()]
            return sum(map(processes.memory, everyone)), sum(map(processes.descriptors, everyone))

        before = await work(15_000, range(1, 51))
        after = await work(100_000, range(51, 551))
    folder.cleanup()
    what = "after 100,000 requests and 500 compiles"
    growth, sizes = 100 * (after[0] / before[0] - 1), f"{before[0] >> 20} MB, then {after[0] >> 20} MB"
    report(f"memory grown {what}", growth, sizes, at_most=5, unit="%")
    report(f"descriptors grown {what}", after[1] - before[1], f"from {before[1]}", at_most=0, unit="")


BENCHMARKS = (recovery, leaks)
