"""Hardware that is dear to open, that only one process may open, or that two devices share. It is simulated."""

import os
import signal

import numpy as np
import pytest

import nnsched
from nnsched import Device, DeviceLostError, Priority
from nnsched._planning.setup import DeviceConfig
from nnsched._supervision import discovery
from nnsched.driver import Capabilities, Description
from tests.api.test_state import GROWING
from tests.dispatch.test_preemption import BRIEF, ENDLESS, LOOP, stopped
from tests.graphs import CHAIN, NEG, RELU, RELU_OF_X, X, parse, where
from tests.model.tflite.building import chain


def noted(folder, name):
    return list(map(int, (folder / name).read_text().split()))


@pytest.mark.parametrize("gpu", [False, True])
async def test_an_exclusive_device_does_all_its_work_in_one_worker(tmp_path, gpu):
    card = Device("card", folder=tmp_path, exclusive=True, gpu=gpu)
    async with nnsched.Runtime([card, "onnxruntime"], cache_dir=None) as runtime:
        models = [await runtime.compile(RELU, devices=["card"], priority=priority) for priority in Priority]
        measured = await runtime.compile(CHAIN, sample=X)
        assert "card" in str(measured.plan) and not measured.plan.failures
        for model in models:
            result = await model.run(X, priority=Priority.HIGH)
            assert (result["y"].tolist(), where(result)) == (RELU_OF_X, ["card"])
        (pid,) = runtime.devices["card"].pids
        assert {*noted(tmp_path, "asked"), *noted(tmp_path, "prepared")} == {pid}

        os.kill(pid, signal.SIGKILL)
        assert (await (await runtime.compile(NEG, devices=["card"])).run(X))["y"][0] == 1
        assert (await models[0].run(X))["y"].tolist() == RELU_OF_X


async def test_a_tflite_model_is_asked_about_in_a_worker_too():
    async with nnsched.Runtime([Device("simulated", wraps="litert", exclusive=True)], cache_dir=None) as runtime:
        assert (await (await runtime.compile(bytes(chain("NEG")))).run(X))["y"][0] == 1


async def test_no_helper_opens_a_gpu_and_a_crash_over_a_question_spares_its_models(tmp_path):
    card = Device("card", folder=tmp_path, gpu=True, crash_on="Neg")
    async with nnsched.Runtime([card, "onnxruntime"], cache_dir=None) as runtime:
        model = await runtime.compile(RELU, devices=["card"])
        await runtime.compile(RELU, sample=X)
        assert set(noted(tmp_path, "asked")) <= set(noted(tmp_path, "prepared"))
        before = runtime.devices["card"].pids
        with pytest.raises(DeviceLostError, match="'card' cannot say what it supports"):
            await runtime.compile(NEG, devices=["card"])
        assert where(await (await runtime.compile(NEG)).run(X)) == ["onnxruntime"]
        assert (where(await model.run(X)), runtime.devices["card"].pids) == (["card"], before)


async def test_urgent_work_on_one_device_stops_the_other_on_its_card():
    devices = [Device("simulated", name=name, gpu=True, hardware="0000:01:00.0") for name in ("one", "other")]
    async with nnsched.Runtime(devices) as runtime:
        bulk = await runtime.compile(LOOP, devices=["one"], priority=Priority.LOW)
        urgent = await runtime.compile(LOOP, devices=["other"], priority=Priority.HIGH)
        bulk.submit(ENDLESS)
        await urgent.run(BRIEF)
        urgent.submit(ENDLESS)
        assert stopped(runtime.devices["one"].pids)


async def test_carried_values_are_uploaded_only_to_a_worker_that_lacks_them(tmp_path):
    async with nnsched.Runtime([Device("card", folder=tmp_path, gpu=True)]) as runtime:
        model = await runtime.compile(GROWING)
        one, other = (model.state({"past": "all"}, initial={"past": np.zeros(0, "f")}) for _ in range(2))

        async def sums():
            queued = [model.submit({"x": [x]}, state=state) for state, x in ((one, 1), (one, 1), (other, 10))]
            return [(await each)["y"] for each in queued]

        assert (await sums(), await sums()) == ([1, 2, 10], [3, 4, 20])
        assert sorted(noted(tmp_path, "uploads")) == [1, 1, 1, 1, 2, 2]  # `x` each time, and `past` once a stream
        os.kill(runtime.devices["card"].pids[0], signal.SIGKILL)
        assert await sums() == [5, 6, 30]


async def test_what_a_failed_request_left_on_the_device_is_not_used(tmp_path):
    proto = parse(
        "(float[1] sum, int64[1] at) => (float[1] next, float[1] y) { next = Add(sum, one)  y = Gather(next, at) }",
        one=np.float32([1]),
    )
    async with nnsched.Runtime([Device("card", folder=tmp_path, gpu=True), "onnxruntime"]) as runtime:
        model = await runtime.compile(proto, placement=lambda each: "card" if each.type == "Add" else "onnxruntime")
        state = model.state({"sum": "next"})
        assert (await model.run({"at": [0]}, state=state))["y"] == 1
        with pytest.raises(nnsched.ExecutionError):
            await model.run({"at": [5]}, state=state)
        assert [(await model.run({"at": [0]}, state=state))["y"] for _ in range(2)] == [2, 3]


async def test_a_card_that_takes_one_process_has_one_device():
    devices = [Device("simulated", name=name, gpu=True, exclusive=True, hardware="0000:01:00.0") for name in "ab"]
    with pytest.raises(nnsched.InvalidRequestError, match="'a' and 'b' are both on 0000:01:00.0"):
        await nnsched.Runtime(devices).start()

    def found(name, time, **fields):
        return DeviceConfig(name, name, {}), [], Description(version="", capabilities=Capabilities(time=time), **fields)

    cuda = {"hardware": "card", "exclusive": True}
    defaults = [
        found("cpu", 1),
        found("ort", 0.2, **cuda),
        found("vulkan", 1, hardware="card"),
        found("torch", 0.1, **cuda),
    ]
    kept = discovery._one_for_each_exclusive_card(defaults, are_listed=False)
    assert [config.name for config, *_ in kept] == ["cpu", "vulkan", "torch"]
