"""On the CPU a model leaves its home engine only for a reason, and the plan says where results may differ."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import nnsched
from nnsched import Device
from tests.graphs import X, assert_matches, layout, parse, plain_run, where
from tests.logs import Log
from tests.model.tflite.building import quantised
from tests.rigging import against_home, rig

FREE = parse("(float[N, M] x) => (float[N, M] y) { a = Relu(x)  y = Neg(a) }")
SAMPLE = {"x": np.ones((1, 8), np.float32)}
MIXED = parse(
    "(float[4] x, int64[2] stamp) => (float[4] y, int64[2] minute) { y = Tanh(x)  minute = Div(stamp, k) }", k=60
)
STAMPS = X | {"stamp": np.array([1798279199, 1700000039])}
MINUTES = [29971319, 28333333]


@pytest.fixture(scope="module")
async def rivals():
    devices = [Device("flawed", name=when, when=when) for when in ("none", "always", "many rows", "odd columns")]
    devices += [
        Device("flawed", name="negative numbers", when="negative numbers"),
        Device("flawed", name="two off", when="always", by=2),
        Device("flawed", name="picky", when="odd columns", refuses=True),
    ]
    async with nnsched.Runtime([*devices, "openvino", "onnxruntime", "litert", "reference"], logger=Log()) as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def rigged(monkeypatch):
    rig(monkeypatch, against_home)


def devices(model):
    return [step.device for step in model.plan.steps]


def verdict(model, name):
    return next(trial.verdict for trial in model.plan.trials if trial.name == name)


@pytest.mark.parametrize("rival", ["none", "openvino"])
async def test_without_a_sample_a_model_stays_at_home_whatever_a_driver_declares(rivals, rival):
    for proto in FREE, parse("(float[4] x) => (float[4] y) { y = Relu(x) }"):
        model = await rivals.compile(proto, devices=[rival, "onnxruntime"])
        assert (devices(model), model.plan.trials) == (["onnxruntime"], ())
    assert devices(await rivals.compile(FREE, devices=[rival, "onnxruntime"], sample=SAMPLE)) == [rival]


async def test_only_the_operation_that_the_home_engine_lacks_leaves_it(rivals):
    text = "(float[4] x) => (float[4] y) { a = Relu(x)  y = org.openvinotoolkit.Swish(a) }"
    model = await rivals.compile(parse(text, domains=', "org.openvinotoolkit": 1'), devices=["openvino", "onnxruntime"])
    assert layout(model) == [("onnxruntime", ["Relu"]), ("openvino", ["Swish"])]


@pytest.mark.parametrize(
    ("times", "outcome", "is_kept"),
    [
        ([0.85], "chosen", True),
        ([0.98], "not faster by enough", True),
        ([0.5] * 4 + [1.5] * 4 + [0.5] * 4 + [1.5] * 4 + [0.5] * 4, "faster, but within the noise", False),
    ],
)
async def test_it_must_be_faster_by_a_margin_and_beyond_the_noise(rivals, monkeypatch, times, outcome, is_kept):
    endless = itertools.cycle(times)
    rig(monkeypatch, lambda device: next(endless) if device == "none" else 1.0)
    for _ in range(2):
        model = await rivals.compile(FREE, devices=["none", "onnxruntime"], sample=SAMPLE, cache_token=outcome)
        assert (verdict(model, "none"), devices(model) == ["none"]) == (outcome, outcome == "chosen")
    assert ("earlier compile" in model.plan.basis) == is_kept


@pytest.mark.parametrize(
    ("flaw", "found"),
    [("many rows", "size 2 along axis 'N'"), ("odd columns", "size 1 along axis 'M'"), ("negative numbers", "values")],
)
async def test_it_must_agree_on_variations_of_the_sample(rivals, flaw, found):
    with pytest.warns(RuntimeWarning, match=f"'{flaw}' disagrees with ONNX Runtime: .*{found}, and was dropped"):
        model = await rivals.compile(FREE, devices=[flaw, "onnxruntime"], sample=SAMPLE)
    assert devices(model) == ["onnxruntime"]


async def test_an_axis_that_cannot_be_varied_is_no_evidence_unless_the_samples_vary_it(rivals):
    proto = parse("(float[1, M] x) => (float[7, K] y) { a = Relu(x)  y = Reshape(a, s) }", s=[7, -1])
    small, large = ({"x": np.ones((1, size), np.float32)} for size in (7, 21))
    large_only = parse("(float[1, M] x) => (float[1, 2] y) { y = MatMul(x, w) }", w=np.ones((7, 2), np.float32))
    model = await rivals.compile(large_only, devices=["none", "onnxruntime"], sample=small)
    assert devices(model) == ["onnxruntime"] and "another size along axis 'M'" in verdict(model, "none")
    assert devices(await rivals.compile(proto, devices=["none", "onnxruntime"], sample=[large, small])) == ["none"]


async def test_a_request_that_the_winner_refuses_is_for_the_home_engine_to_judge(rivals):
    proto = parse("(float[N, M] x, float[K, M] z) => (float[N, M] y) { y = Add(x, z) }")
    model = await rivals.compile(proto, devices=["picky", "onnxruntime"], sample=SAMPLE | {"z": SAMPLE["x"]})
    result = await model.run({"x": [[1, 2, 3]], "z": [[1, 1, 1]]})
    assert (result["y"].tolist(), where(result)) == ([[2, 3, 4]], ["onnxruntime"])
    with pytest.raises(nnsched.ExecutionError, match="failed on 'onnxruntime'"):
        await model.run({"x": [[1, 2], [3, 4]], "z": [[1, 1]] * 3})
    assert where(await model.run({"x": [[1, 2]], "z": [[1, 1]]})) == devices(model) == ["picky"]


@pytest.mark.parametrize(
    ("body", "rival", "is_accepted"),
    [
        ("y = Neg(x)  r = RandomUniformLike(x)  v = Add(r, x)", "always", True),
        ("y = RandomUniformLike(x)  v = Neg(x)", "always", False),
        ("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)  v = Neg(x)", "always", False),
        ("y = Neg(x)  q = QuantizeLinear(x, s)  v = DequantizeLinear(q, s)", "always", True),
        ("y = Neg(x)  q = QuantizeLinear(x, s)  v = DequantizeLinear(q, s)", "two off", False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*disagrees with ONNX Runtime. output 'v'")
async def test_each_output_is_judged_by_itself(rivals, body, rival, is_accepted):
    proto = parse(f"(float[4] x) => (float[4] y, float[4] v) {{ {body} }}", s=np.float32(1))
    model = await rivals.compile(proto, devices=[rival, "onnxruntime"], sample=X)
    assert (verdict(model, rival) == "chosen") == is_accepted


async def test_an_inexact_operation_stays_at_home_whatever_the_race_says(rivals):
    model = await rivals.compile(MIXED, devices=["openvino", "onnxruntime"], sample=X | {"stamp": [0, 1]})
    assert sorted(layout(model)) == [("onnxruntime", ["Div"]), ("openvino", ["Tanh"])]
    assert "openvino differs in integer arithmetic" in str(model.plan) and "is inexact" not in str(model.plan)
    assert (await model.run(STAMPS))["minute"].tolist() == MINUTES


@pytest.mark.parametrize("options", [{"devices": ["openvino", "reference"]}, {"placement": lambda _: "openvino"}])
async def test_a_caller_may_insist_and_the_plan_says_so(rivals, options):
    model = await rivals.compile(MIXED, **options)
    assert devices(model) == ["openvino"]
    assert [(operation.type, what) for operation, what in model.plan.steps[0].inexact] == [
        ("Div", "integer arithmetic")
    ]
    assert "Step 0 is inexact: for Div (operation 1), openvino may differ" in str(model.plan)


async def test_an_inexact_operation_that_nothing_else_runs(rivals):
    text = "(float[4] x) => (int64[1] y) <float[4] a> { a = org.openvinotoolkit.Swish(x)  y = ArgMax(a) }"
    model = await rivals.compile(parse(text, domains=', "org.openvinotoolkit": 1'), devices=["openvino", "onnxruntime"])
    assert layout(model) == [("openvino", ["Swish"]), ("onnxruntime", ["ArgMax"])]
    assert "may differ from the home engine in rounding before a threshold" in str(model.plan)


@pytest.mark.parametrize("others", [[], ["reference"]])
async def test_a_fallback_is_exact_or_fails(others):
    async with nnsched.Runtime(["onnxruntime", "openvino", *others], cache_dir=None) as runtime:
        model = await runtime.compile(MIXED)
        fail_at_home(runtime)
        if others:
            result = await model.run(STAMPS)
            assert (result["minute"].tolist(), sorted(where(result))) == (MINUTES, ["openvino", "reference"])
        else:
            with pytest.raises(nnsched.DeviceLostError, match="unplugged"):
                await model.run(STAMPS)


def fail_at_home(runtime):
    for step_set in runtime._client.connection._core.devices["onnxruntime"]._step_sets:
        step_set.first.failure = nnsched.DeviceLostError("it was unplugged")
        step_set.first.announce()


async def test_a_fallback_avoids_a_device_that_was_wrong_on_the_sample():
    async with nnsched.Runtime(
        ["onnxruntime", Device("flawed", when="always"), "reference"], cache_dir=None
    ) as runtime:
        with pytest.warns(RuntimeWarning, match="disagrees"):
            model = await runtime.compile(FREE, sample=SAMPLE)
        fail_at_home(runtime)
        assert where(await model.run(SAMPLE)) == ["reference"]


async def test_a_quantised_tflite_model_stays_on_litert(rivals):
    sample = {"x": np.zeros((1, 8, 8, 3), np.int8)}
    assert devices(await rivals.compile(bytes(quantised()), sample=sample)) == ["litert"]


@pytest.mark.parametrize("keepdims", [0, 1])
async def test_openvino_on_a_reduction_that_weights_are_added_to(rivals, keepdims):
    numbers = np.random.default_rng(0)
    text = f"(float[N, 40, 9] x) => (float[] y) {{ s = ReduceMax<axes = [2], keepdims = {keepdims}>(x)  r = Relu(s)  y = Add(r, w) }}"  # noqa: E501
    proto = parse(text, w=numbers.random((1, 40, 1)[: 2 + keepdims], np.float32))
    model, inputs = await rivals.compile(proto, devices=["openvino"]), {"x": numbers.random((4, 40, 9), np.float32)}
    assert_matches(await model.run(inputs), plain_run(proto, inputs))


def test_quantised_models_on_a_processor_without_vnni():
    tests = ["tests/model/tflite/test_running.py", "-k", "within_one_unit", "-q", "-p", "no:cacheprovider"]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    finished = subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0 and "4 passed" in finished.stdout, finished.stdout


async def test_an_index_that_a_size_can_put_out_of_range_stays_at_home(rivals):
    text = "s = Shape(x)  p = Gather(table, s)  a = Add(x, p)  y = Tanh(a)"
    proto = parse(f"(float[N] x) => (float[N] y) {{ {text} }}", table=np.arange(100, dtype=np.float32) / 100)
    model = await rivals.compile(proto, devices=["openvino", "onnxruntime"], sample=X)
    assert "openvino" in devices(model)
    with pytest.raises(nnsched.ExecutionError, match="out of data bounds"):
        await model.run({"x": np.ones(100)})
