"""A model spreads to further devices, on real workers."""

import asyncio
import collections
import json
import os
import signal

import numpy as np
import pytest

import nnsched
from nnsched import Device
from nnsched._dispatch import replicas
from nnsched._dispatch.model import OpenModel
from tests.graphs import NEG, RELU, RELU_OF_X, X, parse, where
from tests.logs import Log

TAILED = parse("(float[N] x) => (float[N] y) { a = Relu(x)  y = Neg(a) }")
SEEDED = parse("(float[N] x) => (float[N] y) { r = RandomUniformLike <seed = 1.0> (x)  y = Add(x, r) }")
PAIR = ["g0", "g1"]


@pytest.fixture(scope="module")
async def box():
    devices = [
        *(Device("simulated", name=name, gpu=True, delay=0.01) for name in PAIR),
        *(Device("simulated", name=name, ops=["Relu"], delay=0.01) for name in ("n0", "n1")),
        Device("scripted", name="wrong", act="claim everything", kind="accelerator"),
        "onnxruntime",
        "openvino",
        "reference",
    ]
    async with nnsched.Runtime(devices) as runtime:
        yield runtime


async def press(model, until):
    """Keeps a queue. Gives the results of the last round, by the devices of their steps."""
    while True:
        results = await asyncio.gather(*[model.submit(X) for _ in range(24)])
        found = collections.defaultdict(list)
        for result in results:
            found[tuple(where(result))].append(result["y"].tolist())
        if until(found):
            return found


async def test_models_spread_over_like_devices(box):
    models = await asyncio.gather(*(box.compile(proto, devices=PAIR) for proto in (RELU, NEG)))
    assert sorted(model.plan.steps[0].device for model in models) == PAIR
    for model in models:
        await model.aclose()


async def test_a_model_whose_requests_keep_waiting_gets_a_replica_until_that_is_unused(box, tmp_path, monkeypatch):
    model = await box.compile(RELU, devices=PAIR, name="spreading")
    (other,) = set(PAIR) - {model.plan.steps[0].device}
    assert (model.plan.replicas, model.plan.unused) == ((), {other: "no request has had to wait for it"})
    with box.trace(tmp_path / "trace.json"):
        found = await press(model, lambda found: len(found) == 2)
    assert all(result == RELU_OF_X for results in found.values() for result in results)
    assert ([step.device for (step,) in model.plan.replicas], model.plan.unused) == ([other], {})
    assert sorted(box.stats()["models"]["spreading"]["jobs"]) == PAIR
    assert other in json.dumps(json.loads((tmp_path / "trace.json").read_text()))
    monkeypatch.setattr(replicas, "_SECONDS_IT_STAYS", 1)
    for _ in range(2):
        box._client.connection._core.models.tidy()
    assert model.plan.replicas == () and where(await model.run(X)) != [other]
    await model.aclose()


async def test_two_accelerators_share_the_cpu_for_what_they_lack(box):
    model = await box.compile(TAILED, devices=["n0", "n1", "onnxruntime"], replicas=2)
    found = await press(model, lambda found: len(found) == 2)
    assert set(found) == {("n0", "onnxruntime"), ("n1", "onnxruntime")}
    assert all(result == [-each for each in RELU_OF_X] for results in found.values() for result in results)
    await model.aclose()


async def test_the_cpu_takes_what_a_busy_gpu_cannot(box):
    model = await box.compile(RELU, devices=["g0", "onnxruntime", "openvino", "reference"])
    await press(model, lambda found: ("onnxruntime",) in found)
    assert model.plan.steps[0].device == "g0"
    assert model.plan.unused == {
        "openvino": "it shares its cores with onnxruntime",
        "reference": "it is only a last resort",
    }
    await model.aclose()


async def test_a_device_that_disagrees_with_the_home_engine_gets_no_replica(box):
    model = await box.compile(RELU, devices=["g0", "wrong", "onnxruntime"])
    found = await press(model, lambda found: "disagrees" in model.plan.unused.get("wrong", ""))
    assert ("wrong",) not in found and "Not on wrong, as " in str(model.plan)
    await model.aclose()


@pytest.mark.parametrize(
    ("proto", "options", "reason"),
    [
        (RELU, {"placement": lambda operation: "g0"}, "the placement keeps the model where it is"),
        (SEEDED, {}, "random operations have a seed"),
        (NEG, {"devices": ["g0", "n0"]}, r"not on n0, as it cannot run Neg \(operation 0\)"),
        (RELU, {"devices": ["g0"]}, "can be prepared on only 1"),
    ],
)
async def test_a_number_of_replicas_that_cannot_be_had_is_an_error_that_says_why(box, proto, options, reason):
    with pytest.raises(nnsched.UnsupportedError, match=reason):
        await box.compile(proto, **{"devices": PAIR} | options, replicas=2)


@pytest.mark.parametrize("replicas", [0, -1, 1.5, "2"])
async def test_replicas_is_a_count(box, replicas):
    with pytest.raises(nnsched.InvalidRequestError, match="replicas is"):
        await box.compile(RELU, replicas=replicas)


async def test_one_replica_never_spreads(box):
    model = await box.compile(RELU, devices=PAIR, replicas=1)
    rounds = iter(range(3))
    assert len(await press(model, lambda found: next(rounds) == 2)) == 1
    assert list(model.plan.unused.values()) == ["replicas is 1"]
    await model.aclose()


async def test_a_device_buffer_keeps_its_requests_where_it_is(box):
    model = await box.compile(RELU, devices=PAIR, replicas=2)
    buffer = await box.device_buffer(model.inputs["x"], shape=(4,))
    await buffer.write(np.asarray(X["x"], np.float32))
    results = await asyncio.gather(*[model.submit({"x": buffer}) for _ in range(8)])
    assert [(where(each), each["y"].tolist()) for each in results] == [([model.plan.steps[0].device], RELU_OF_X)] * 8
    await model.aclose()


async def test_streams_keep_their_values_whichever_device_runs_them(box):
    adder = parse("(float[1] x, float[1] total) => (float[1] y, float[1] next) { next = Add(x, total)  y = Neg(next) }")
    model = await box.compile(adder, devices=PAIR, replicas=2)
    states = [model.state({"total": "next"}) for _ in range(3)]
    executions = [model.submit({"x": [step]}, state=state) for _ in range(9) for step, state in enumerate(states, 1)]
    results = await asyncio.gather(*executions)
    assert [each["y"].item() for each in results] == [-turn * step for turn in range(1, 10) for step in (1, 2, 3)]
    assert {device for each in results for device in where(each)} == set(PAIR)
    await model.aclose()


@pytest.mark.both_kinds
@pytest.mark.parametrize("has_bugs", [False, True])
async def test_no_request_is_lost_with_a_replica(has_bugs, monkeypatch):
    if has_bugs:
        monkeypatch.setattr(OpenModel, "avoid", lambda *arguments: 1 / 0)
    devices = [Device("simulated", name=name, delay=0.05) for name in PAIR]
    async with nnsched.Runtime(devices, logger=(log := Log())) as runtime:
        model = await runtime.compile(RELU, replicas=2)
        assert [step.device for (step,) in model.plan.replicas] == ["g1"]
        (pid,) = runtime.devices["g1"].pids
        os.kill(pid, signal.SIGSTOP)
        executions = [model.submit(X) for _ in range(4)]
        await executions[0]
        os.kill(pid, signal.SIGKILL)
        assert [each["y"].tolist() for each in await asyncio.gather(*executions)] == [RELU_OF_X] * 4
        assert model.plan.steps[0].device == "g0" and not log.of("fallback")


async def test_a_replica_that_fails_is_dropped():
    devices = [Device("simulated", name="g0", delay=0.01), Device("simulated", name="g1", fail="device")]
    async with nnsched.Runtime(devices, logger=(log := Log())) as runtime:
        model = await runtime.compile(RELU, replicas=2)
        assert list(await press(model, lambda found: not model.plan.replicas)) == [("g0",)]
        assert "simulated device fault" in model.plan.unused["g1"] and len(log.of("replica_failed")) == 1
