"""A step whose device fails moves to the next best one. A request that is to blame fails alone."""

import asyncio

import numpy as np
import pytest

import nnsched
import real_models
from nnsched import DeadlineMissedError, Device, DeviceLostError, ExecutionError, Fence
from nnsched._dispatch import model as open_model
from tests.api.test_real_models import minilm_inputs
from tests.graphs import CHAIN, DOUBLE, RELU, RELU_OF_X, X, assert_matches, layout, parse, plain_run, where
from tests.logs import Log
from tests.misses import miss_of

CHAIN_OF_X = [0, -2, 0, -4]
POISON = {"x": np.float32([1, np.nan, 1, 1])}


@pytest.fixture(scope="module")
async def shaky():
    devices = [
        *(Device("simulated", name=fail, ops=["Relu"], fail=fail) for fail in ("prepare", "device", "crash", "hang")),
        Device("simulated", name="held", hold=Fence()),
        Device("simulated", name="negator", ops=["Neg"], hold=(always := Fence())),
        "onnxruntime",
    ]
    always.signal()
    async with nnsched.Runtime(devices, logger=(log := Log())) as runtime:
        yield runtime, log


async def test_a_step_that_cannot_be_prepared_moves_and_the_others_stay(shaky):
    runtime, log = shaky
    model = await runtime.compile(CHAIN, devices=["prepare", "negator", "onnxruntime"])
    assert layout(model) == [("onnxruntime", ["Relu"]), ("negator", ["Neg"])]
    assert (await model.run(X))["y"].tolist() == CHAIN_OF_X
    assert "simulated failure to prepare" in model.plan.failures[0] in str(model.plan)
    assert len(log.of("fallback", device="prepare")) == runtime.stats()["devices"]["prepare"]["fallbacks"] == 1


@pytest.mark.parametrize("fail", ["device", "crash"])
async def test_requests_survive_a_failing_device_and_the_model_remembers(shaky, fail):
    runtime, log = shaky
    earlier = len(log.of("fallback", device=fail))
    model = await runtime.compile(CHAIN, devices=[fail, "negator", "onnxruntime"])
    assert layout(model) == [(fail, ["Relu"]), ("negator", ["Neg"])]
    target = runtime.empty(4, "float32")
    first = model.submit(X, into={"y": target})
    results = await asyncio.gather(first, model.submit({"x": first["y"]}), *(model.submit(X) for _ in range(5)))
    assert [each["y"].tolist() for each in results] == [CHAIN_OF_X, [0] * 4, *[CHAIN_OF_X] * 5]
    assert target.tolist() == CHAIN_OF_X
    assert layout(model) == [("onnxruntime", ["Relu"]), ("negator", ["Neg"])]
    assert f"'{fail}'" in model.plan.failures[0]
    jobs = runtime.stats()["devices"][fail]["jobs"]
    assert where(await model.run(X)) == ["onnxruntime", "negator"]
    assert runtime.stats()["devices"][fail]["jobs"] == jobs
    assert len(log.of("fallback", device=fail)) == runtime.stats()["devices"][fail]["fallbacks"] == earlier + 1


async def test_fallback_keeps_to_the_allowed_devices(shaky):
    model = await shaky[0].compile(CHAIN, devices=["device", "negator"])
    with pytest.raises(DeviceLostError, match="simulated device fault"):
        await model.run(X)
    assert layout(model)[0][0] == "device"


async def test_fallback_keeps_to_the_deadline(shaky):
    model = await shaky[0].compile(RELU, devices=["device", "held"])
    with pytest.raises(DeadlineMissedError):
        await model.run(X, timeout=0.5)


async def test_after_a_hang_has_cost_a_deadline_the_next_request_goes_elsewhere(shaky):
    runtime, log = shaky
    model = await runtime.compile(RELU, devices=["hang", "onnxruntime"])
    await miss_of(lambda seconds: model.run(X, timeout=seconds), 0.2)
    await log.until("fallback", device="hang")
    assert where(await model.run(X)) == ["onnxruntime"]


async def test_the_model_tries_its_own_plan_again_later(shaky, monkeypatch):
    monkeypatch.setattr(open_model, "_FIRST_SECONDS_AWAY", 0)
    runtime, log = shaky
    model = await runtime.compile(RELU, devices=["device", "onnxruntime"])
    for turn in 1, 2:
        assert (await model.run(X))["y"].tolist() == RELU_OF_X
        await log.until("plan_restored", turn)
        assert (layout(model), model.plan.failures) == ([("device", ["Relu"])], ())


async def test_rejected_data_changes_no_plan(runtime):
    proto = parse("(int64[N] i) => (float[N] y) { y = Gather(w, i) }", w=np.float32([1, 2]))
    model = await runtime.compile(proto, devices=["onnxruntime", "openvino"])
    plan = model.plan
    with pytest.raises(ExecutionError, match="failed on 'onnxruntime'"):
        await model.run({"i": [7]})
    assert model.plan is plan and where(await model.run({"i": [1]})) == ["onnxruntime"]


@pytest.mark.parametrize("kind", ["cpu", "other"])
async def test_an_input_that_crashes_every_worker_fails_alone(kind):
    devices = [Device("scripted", name=name, kind=kind) for name in ("first", "second")]
    async with nnsched.Runtime(devices, logger=(log := Log())) as runtime:
        model = await runtime.compile(DOUBLE, placement=lambda operation: "first")
        await model.run(X)
        for turn in range(1, 4):
            before, poisoned, after = model.submit(X), model.submit(POISON), model.submit(X)
            with pytest.raises(DeviceLostError, match="died .Segmentation fault.*tries"):
                await poisoned
            assert (await before)["y"].tolist() == (await after)["y"].tolist() == [-2, 4, -6, 8]
            assert len(log.of("worker_lost")) <= turn * open_model._MOST_ATTEMPTS
        assert layout(model) == [("first", ["Double"])]
        assert not log.of("device_offline") and not log.of("fallback")


async def test_a_real_model_finishes_on_another_engine():
    path, inputs = real_models.minilm(), minilm_inputs(np.random.default_rng(0))
    async with nnsched.Runtime([Device("simulated", fail="crash"), "openvino"], cache_dir=None) as runtime:
        model = await runtime.compile(path)
        assert_matches(result := await model.run(inputs), plain_run(path, inputs))
        assert where(result) == [step.device for step in model.plan.steps] == ["openvino"]
        assert runtime.stats()["requests"]["retried"] == 1


async def test_a_fallback_does_not_wait_for_another_compile():
    started, hold = Fence(), Fence()
    stalling = Device("scripted", act="stall when asked", started=started, hold=hold)
    async with nnsched.Runtime([Device("simulated", fail="device"), stalling, "onnxruntime"]) as runtime:
        model = await runtime.compile(RELU, devices=["simulated", "onnxruntime"])
        compiling = asyncio.create_task(runtime.compile(DOUBLE, devices=["scripted"]))
        await started.wait()
        assert where(await model.run(X)) == ["onnxruntime"]
        assert not compiling.done()
        hold.signal()
        await compiling


async def test_a_fault_that_the_data_was_to_blame_for_moves_no_model():
    proto = parse("(int64[N] i) => (float[N] y) { y = Gather(table, i) }", table=np.float32([1, 2]))
    async with nnsched.Runtime([nnsched.Device("simulated", fail="device"), "onnxruntime"]) as runtime:
        model = await runtime.compile(proto)
        with pytest.raises(nnsched.ExecutionError, match="failed on 'onnxruntime'"):
            await model.run({"i": [7]})
        assert [step.device for step in model.plan.steps] == ["simulated"]
