import os
import signal

import numpy as np
import pytest
import structlog

import nnsched
from nnsched import Device, DeviceLostError, InvalidModelError
from tests.graphs import NEG, RELU, RELU_OF_X, X, parse

CUSTOM = parse("(float[4] x) => (float[4] y) { y = com.example.Double(x) }", domains=', "com.example": 1')


@pytest.fixture(scope="module")
async def faulty():
    devices = [
        Device("simulated", name="crash", fail="crash", fail_after=1),
        Device("simulated", name="fault", fail="device", fail_after=1),
        Device("simulated", name="unprepared", fail="prepare"),
        Device("scripted", name="liar", act="wrong type"),
        Device("scripted", name="fragile", act="crash when asked"),
        "onnxruntime",
    ]
    log = structlog.testing.CapturingLogger()
    async with nnsched.Runtime(devices, logger=log) as runtime:
        yield runtime, log


async def test_a_crash_fails_one_request_and_the_worker_is_replaced(faulty):
    runtime, log = faulty
    model, bystander = (
        await runtime.compile(RELU, devices=["crash"]),
        await runtime.compile(NEG, devices=["onnxruntime"]),
    )
    old = runtime.devices["crash"].pids
    before, crashing, after = (model.submit(X) for _ in range(3))
    with pytest.raises(DeviceLostError, match="the worker of 'crash' died"):
        await crashing
    assert (await bystander.run(X))["y"][0] == 1
    assert (await before)["y"].tolist() == (await after)["y"].tolist() == RELU_OF_X
    assert runtime.devices["crash"].pids != old
    assert [(*call.args, call.kwargs.get("device")) for call in log.calls] == [
        ("worker_lost", "crash"),
        ("request_failed", None),
    ]


async def test_a_fault_that_the_driver_reports(faulty):
    model = await faulty[0].compile(RELU, devices=["fault"])
    await model.run(X)
    with pytest.raises(DeviceLostError, match="failed on 'fault': simulated device fault"):
        await model.run(X)


async def test_a_failure_to_prepare(faulty):
    with pytest.raises(DeviceLostError, match="'unprepared' cannot prepare step 0 of model 'test'"):
        await faulty[0].compile(RELU, devices=["unprepared"])


async def test_a_result_that_breaks_the_contract_is_not_used(faulty):
    model = await faulty[0].compile(CUSTOM, devices=["liar"])
    with pytest.raises(DeviceLostError, match="'liar': its driver returned float64 for 'y'; expected float32"):
        await model.run(X)


async def test_a_crash_in_the_helper_fails_one_compile(faulty):
    runtime, _ = faulty
    with pytest.raises(InvalidModelError, match="the helper process died"):
        await runtime.compile(CUSTOM, devices=["fragile"])
    assert (await (await runtime.compile(RELU, devices=["onnxruntime"])).run(X))["y"].tolist() == RELU_OF_X


async def test_a_stopped_worker_blocks_no_large_send(faulty):
    runtime, _ = faulty
    names = [f"x{index:0200}" for index in range(3000)]
    proto = parse(f"({', '.join(f'float {name}' for name in names)}) => (float y) {{ y = Sum({', '.join(names)}) }}")
    pid = runtime.devices["onnxruntime"].pids[0]
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(nnsched.DeadlineMissedError):
            await runtime.compile(proto, devices=["onnxruntime"], timeout=2)
    finally:
        os.kill(pid, signal.SIGCONT)
    model = await runtime.compile(proto, devices=["onnxruntime"])
    assert (await model.run(dict.fromkeys(names, np.float32(1))))["y"] == 3000
