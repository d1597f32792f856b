"""Placement by measured time. The devices differ by a delay far larger than any noise."""

import numpy as np
import pytest

import nnsched
from nnsched import Device, Preference
from tests.graphs import CHAIN, RELU, RELU_OF_X, X, layout, parse, where

FIXED = parse("(float[4] x) => (float[4] y) { a = Neg(x)  b = Relu(a)  y = Neg(b) }")


@pytest.fixture(scope="module")
async def mixed():
    devices = [
        Device("simulated", name="slow", delay=0.06),
        Device("simulated", name="partial", ops=["Relu"], delay=0.02),
        Device("simulated", name="stuck", delay=1000),
        Device("scripted", name="wrong", act="claim everything"),
        "onnxruntime",
        "reference",
    ]
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        yield runtime


def verdicts(model):
    return {trial.name: trial.verdict for trial in model.plan.trials}


@pytest.mark.parametrize(("proto", "sample"), [(FIXED, None), (CHAIN, X), (CHAIN, [X, {"x": [1.0]}])])
async def test_measured_time_overrules_what_a_device_declares(mixed, proto, sample):
    before = mixed.stats()["requests"]
    model = await mixed.compile(proto, devices=["slow", "onnxruntime", "reference"], sample=sample)
    assert [step.device for step in model.plan.steps] == ["onnxruntime"]
    assert (verdicts(model)["slow"], "reference" in verdicts(model)) == ("no faster", False)
    assert model.plan.trials[0].seconds >= 0.06
    assert "fastest measured" in str(model.plan)
    assert mixed.stats()["requests"] == before


async def test_an_island_that_cannot_pay_its_way_is_merged(mixed):
    model = await mixed.compile(FIXED, devices=["partial", "onnxruntime"])
    assert layout(model) == [("onnxruntime", ["Neg", "Relu", "Neg"])]


async def test_low_power_goes_by_the_declared_figures(mixed):
    model = await mixed.compile(FIXED, devices=["onnxruntime", "slow"], preference=Preference.LOW_POWER)
    assert ([step.device for step in model.plan.steps], model.plan.trials) == (["slow"], ())


async def test_placement_binds_every_candidate(mixed):
    placement = lambda op: "slow" if op.type == "Relu" else None  # noqa: E731
    model = await mixed.compile(FIXED, devices=["slow", "onnxruntime"], placement=placement)
    assert ["Relu" in types for device, types in layout(model) if device == "slow"] == [True]


@pytest.mark.parametrize("other", ["onnxruntime", "slow"])
async def test_a_plan_with_wrong_results_is_dropped_with_a_warning(mixed, other):
    with pytest.warns(
        RuntimeWarning, match="'wrong' disagrees with ONNX Runtime: output 'y' is off by up to 6, and was"
    ):
        model = await mixed.compile(RELU, devices=["wrong", other], sample=X)
    assert (await model.run(X))["y"].tolist() == RELU_OF_X


async def test_a_random_model_is_exempt(mixed):
    proto = parse("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }")
    assert verdicts(await mixed.compile(proto, devices=["wrong", "slow"]))["wrong"] == "chosen"


async def test_measuring_keeps_within_the_compiles_timeout(mixed):
    model = await mixed.compile(RELU, devices=["stuck", "onnxruntime"], sample=X, timeout=12)
    assert (verdicts(model)["stuck"], model.plan.steps[0].device) == ("too slow to time", "onnxruntime")


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"z": [1]}, r"a sample has \['z'\]"),
        ({"x": [[1]]}, "the sample's input 'x' .* has shape"),
        (np.ones(4), "sample is a mapping"),
        ({"x": [7]}, "the sample cannot be run: .*Gather"),
    ],
)
async def test_a_bad_sample(mixed, sample, message):
    proto = parse("(int64[N] x) => (float[N] y) { y = Gather(w, x) }", w=np.float32([1, 2]))
    with pytest.raises(nnsched.InvalidRequestError, match=message):
        await mixed.compile(proto, devices=["onnxruntime", "slow"], sample=sample)


async def test_a_made_up_sample_that_fails_is_no_error(mixed):
    proto = parse(
        "(float[4] x, int64[1] n) => (float[] y) { m = Mul(n, k)  s = Add(m, j)  y = Reshape(x, s) }", k=[1], j=[2]
    )
    model = await mixed.compile(proto, devices=["onnxruntime", "slow"])
    assert "the sample did not run" in model.plan.basis
    assert (await model.run(X | {"n": [2]}))["y"].shape == (4,)


async def test_traffic_never_changes_a_plan(mixed):
    model = await mixed.compile(RELU, devices=["slow", "onnxruntime"])
    plan = model.plan
    assert [where(await model.run(X)) for _ in range(20)] == [["slow"]] * 20
    assert model.plan is plan and "no sample" in plan.basis


def long_chain(last):
    body = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(120))
    return parse(f"(int16[N] v0) => (int16[N] y) {{ {body}  y = {last} }}")


async def test_the_home_engine_gets_a_large_model_unasked_and_is_asked_if_it_lacks_something(runtime):
    inputs, devices = {"v0": np.int16([-1, 2])}, ["onnxruntime", "reference"]
    whole = await runtime.compile(long_chain("Abs(v120)"), devices=devices)
    assert [step.device for step in whole.plan.steps] == ["onnxruntime"]
    for _ in "cold", "warm":
        split = await runtime.compile(long_chain("Relu(v120)"), devices=devices)
        assert ([step.device for step in split.plan.steps], split.plan.failures) == (devices, ())
        assert (await split.run(inputs))["y"].tolist() == [0, 2]
