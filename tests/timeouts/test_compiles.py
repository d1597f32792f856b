"""Each way to end a compile, while the graph is being read and while a device prepares."""

import asyncio
import os

import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, Fence
from tests.graphs import RELU, RELU_OF_X, X, parse

CUSTOM = parse("(float[4] x) => (float[4] y) { y = com.example.Double(x) }", domains=', "com.example": 1')


@pytest.mark.parametrize("cause", ["timeout", "task cancellation", "closing"])
@pytest.mark.parametrize("stage", ["reading", "preparing"])
async def test_a_stalled_compile_ends(tmp_path, stage, cause):
    started, hold = Fence(), Fence()
    os.mkfifo(silent_pipe := tmp_path / "model.onnx")
    devices = [Device("scripted", act="stall in prepare", started=started, hold=hold), "onnxruntime"]
    async with nnsched.Runtime(devices) as runtime:
        await runtime.compile(RELU)
        source = silent_pipe if stage == "reading" else CUSTOM
        compiling = asyncio.create_task(runtime.compile(source, timeout=0.5 if cause == "timeout" else None))
        if cause == "timeout":
            with pytest.raises(DeadlineMissedError, match="took longer than 0.5 s") as caught:
                await compiling
            assert caught.value.phase == "compile"
        else:
            # Opening a pipe to write returns once the helper has opened it to read.
            with await asyncio.to_thread(open, silent_pipe if stage == "reading" else os.devnull, "wb"):
                if stage == "preparing":
                    await started.wait()
                if cause == "closing":
                    await runtime.aclose()
                else:
                    compiling.cancel()
                with pytest.raises(ClosedError if cause == "closing" else asyncio.CancelledError):
                    await compiling
        if cause != "closing":
            assert (await (await runtime.compile(RELU)).run(X))["y"].tolist() == RELU_OF_X
