"""No engine but the home one gets work that nobody chose it for, or answers before it has been seen to agree."""

import os
import signal

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import Device
from tests.compiling.test_evidence import FREE, SAMPLE, devices, fail_at_home, verdict
from tests.graphs import assert_matches, layout, parse, plain_run, where
from tests.logs import Log
from tests.model.tflite.building import quantised
from tests.rigging import against_home, rig

# No size that could be guessed suits it.
FUSSY = parse("(float[N] x) => (float[7, 11] y) { a = Neg(x)  y = Reshape(a, s) }", s=[7, 11])
FUSSY_INPUTS = {"x": np.arange(77, dtype=np.float32)}
pytestmark = pytest.mark.filterwarnings("ignore:.*disagrees with ONNX Runtime")


@pytest.fixture(autouse=True)
def rigged(monkeypatch):
    rig(monkeypatch, against_home)


@pytest.fixture(scope="module")
async def found():
    """The default devices."""
    async with nnsched.Runtime(cache_dir=None) as runtime:
        yield runtime


@pytest.fixture(scope="module")
async def listed():
    flaws = "none", "always", "anything but blanks", "zeros"
    devices = [Device("flawed", name=when, when=when) for when in flaws]
    devices += [Device("flawed", name=f"gpu {when}", when=when, kind="gpu") for when in flaws[:2]]
    devices += [Device("flawed", name=f"unsteady {when}", when=when, kind="gpu", steady=False) for when in flaws[:2]]
    devices += [Device("flawed", name="blanking", when="always", by="blanking", kind="gpu")]
    devices += [Device("flawed", name="large numbers", when="large numbers", by=100, kind="gpu")]
    devices += [Device("flawed", name="hides NaN", when="none", hides_nan=True)]
    async with nnsched.Runtime([*devices, "onnxruntime"], cache_dir=None, logger=(log := Log())) as runtime:
        runtime.log = log
        yield runtime


async def test_an_engine_on_the_cpu_is_raced_only_if_it_is_named(found):
    assert "openvino" in found.devices
    unnamed = await found.compile(FREE, sample=SAMPLE)
    assert devices(unnamed) == ["onnxruntime"] and "openvino" not in str(unnamed.plan.trials)
    assert devices(await found.compile(FREE, sample=SAMPLE, devices=["onnxruntime", "openvino"])) == ["openvino"]
    first_there = await found.compile(FREE, sample=SAMPLE, placement=lambda op: None if op.index else "openvino")
    assert layout(first_there) == [("openvino", ["Relu", "Neg"])]


@pytest.mark.parametrize("named", [None, ["onnxruntime", "openvino"]])
async def test_another_engine_gets_what_the_home_engine_lacks_and_no_more(found, named):
    body = "g(int64 i, bool go, float[4] v) => (bool go, float[4] w) { a = Neg(v)  w = org.openvinotoolkit.Swish(a) }"
    for text in "a = Neg(x)  y = org.openvinotoolkit.Swish(a)", f'y = Loop(n, "", x) <body = {body}>':
        proto = parse(f"(float[4] x) => (float[4] y) {{ {text} }}", domains=', "org.openvinotoolkit": 1', n=2)
        model = await found.compile(proto, devices=named, sample=None if named else {"x": np.ones(4)})
        assert [each for each in layout(model) if each[1]] == [("onnxruntime", ["Neg"]), ("openvino", ["Swish"])]


async def test_with_no_engine_named_a_request_gets_new_workers_of_the_home_engine(found, monkeypatch):
    model, kills = await found.compile(FREE), [signal.SIGKILL] * 3
    dispatcher = found._client.connection._core.dispatcher
    send = type(next(iter(dispatcher.jobs._workers.values()))).run

    def die_in_the_job(worker, *arguments):
        if kills:
            os.kill(worker.process.pid, signal.SIGSTOP)
        send(worker, *arguments)
        if kills:
            monkeypatch.setattr(type(worker.process), "left_job_unread", False)
            os.kill(worker.process.pid, kills.pop())

    monkeypatch.setattr("nnsched._supervision.worker.Worker.run", die_in_the_job)
    assert where(await model.run(SAMPLE)) == devices(model) == ["onnxruntime"] and not kills


async def test_a_home_engine_that_is_offline_hands_nothing_to_the_others():
    async with nnsched.Runtime(cache_dir=None) as runtime:
        model = await runtime.compile(FREE)
        fail_at_home(runtime)
        with pytest.raises(nnsched.DeviceLostError, match="unplugged"):
            await model.run(SAMPLE)
        runtime._client.connection._core.devices["onnxruntime"].failure = nnsched.DeviceLostError("it was unplugged")
        with pytest.raises(nnsched.DeviceLostError, match="unplugged"):
            await runtime.compile(FUSSY)


@pytest.mark.parametrize(
    ("flaw", "proto", "inputs"), [("none", FREE, SAMPLE), ("always", FREE, SAMPLE), ("none", FUSSY, FUSSY_INPUTS)]
)
async def test_a_fallback_to_a_named_engine_needs_evidence(flaw, proto, inputs):
    async with nnsched.Runtime(["onnxruntime", Device("flawed", when=flaw)], cache_dir=None) as runtime:
        model = await runtime.compile(proto)
        fail_at_home(runtime)
        if (flaw, proto) == ("none", FREE):
            assert where(await model.run(inputs)) == ["flawed"]
        else:
            with pytest.raises(nnsched.DeviceLostError, match="unplugged"):
                await model.run(inputs)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
async def test_a_request_with_nan_or_infinity_gets_the_home_engines_answer(listed, odd):
    model = await listed.compile(FREE, devices=["hides NaN", "onnxruntime"], sample=SAMPLE)
    result = await model.run(inputs := {"x": np.float32([[1, odd]])})
    assert_matches(result, plain_run(FREE, inputs))
    assert (where(result), where(await model.run(SAMPLE))) == (["onnxruntime"], ["hides NaN"])


@pytest.mark.parametrize("preference", ["latency", "low_power"])
async def test_a_gpu_is_checked_on_made_up_inputs_where_it_cannot_be_measured(listed, preference):
    choices = ["gpu always", "gpu none", "onnxruntime"]
    with pytest.warns(RuntimeWarning, match="'gpu always' disagrees with ONNX Runtime"):
        model = await listed.compile(FREE, devices=choices, preference=preference)
    assert devices(model) == ["gpu none"] or preference == "low_power"
    assert_matches(await model.run(SAMPLE), plain_run(FREE, SAMPLE))


@pytest.mark.parametrize(("kind", "proto", "inputs"), [("gpu", FUSSY, FUSSY_INPUTS), ("unsteady", FREE, SAMPLE)])
@pytest.mark.parametrize("flaw", ["none", "always"])
async def test_or_else_on_a_request_while_the_home_engine_answers(listed, kind, flaw, proto, inputs):
    model, given = (
        await listed.compile(proto, devices=[f"{kind} {flaw}", "onnxruntime"], name=kind + flaw),
        listed.empty(inputs["x"].shape, "f"),
    )
    assert devices(model) == ["onnxruntime"] and verdict(model, f"{kind} {flaw}").startswith("unchecked")
    given[...] = inputs["x"]
    first = await model.run({"x": given})
    given[...] = np.nan  # it is the caller's again
    await listed.log.until("device_agrees" if flaw == "none" else "device_disagrees", model=model.name)
    second = await model.run(inputs)
    assert where(first) + where(second) == ["onnxruntime", f"{kind} {flaw}" if flaw == "none" else "onnxruntime"]
    for result in first, second:
        assert_matches(result, plain_run(proto, inputs))


BLANKS = {
    "bytes": ("uint8[4, 8] x", "y = Cast<to = 1>(x)", np.zeros((4, 8), np.uint8)),
    "indices": ("int64[4, 8] x", "y = Cast<to = 1>(x)", np.zeros((4, 8), np.int64)),
    "one index": ("int64[1] x", "y = Cast<to = 1>(x)", np.zeros(1, np.int64)),
    "flags": ("bool[4, 8] x", "y = Cast<to = 1>(x)", np.zeros((4, 8), bool)),
    "halves": ("float16[4, 8] x", "y = Cast<to = 1>(x)", np.zeros((4, 8), np.float16)),
    "nothing": ("float[N] x", "y = Neg(x)", np.zeros(0, np.float32)),
    "a sequence": ("seq(float[N]) x", "y = ConcatFromSequence<axis = 0>(x)", [np.zeros(3, np.float32)]),
    "text": ("string[2] x", "e = Equal(x, word)  n = Not(e)  y = Cast<to = 1>(n)", np.array(["", ""], object)),
}


@pytest.mark.parametrize("kind", BLANKS)
async def test_a_blank_sample_of_any_kind_is_varied(listed, kind):
    signature, body, blank = BLANKS[kind]
    proto = parse(f"({signature}) => (float[] y) {{ {body} }}", opset=19, word=np.array("a", object))
    for rival, outcome in ("anything but blanks", "disagrees"), ("none", "chosen"):
        model = await listed.compile(proto, devices=[rival, "onnxruntime"], sample={"x": blank})
        assert verdict(model, rival).startswith(outcome)


async def test_a_blank_input_is_tried_too(listed):
    model = await listed.compile(FREE, devices=["zeros", "onnxruntime"], sample=SAMPLE)
    assert verdict(model, "zeros").endswith("with zeros")


async def test_to_agree_on_a_blank_output_shows_nothing(listed):
    detector = parse("(float[8] x) => (float[8] y) { a = Sub(x, bar)  y = Relu(a) }", bar=np.float32(50))
    model = await listed.compile(detector, devices=["blanking", "onnxruntime"], name="detector")
    assert "output 'y' was blank" in verdict(model, "blanking")
    assert (await model.run({"x": [60] * 8}))["y"].tolist() == [10] * 8
    await listed.log.until("device_disagrees", model="detector")
    assert devices(model) == ["onnxruntime"]


async def test_random_outputs_alone_show_nothing(listed):
    noise = parse("(float[8] x) => (float[8] y) { r = RandomUniformLike(x)  y = Add(r, x) }")
    model = await listed.compile(noise, devices=["gpu always", "onnxruntime"])
    assert devices(model) == ["onnxruntime"] and "random operations" in verdict(model, "gpu always")


async def test_every_sample_counts_where_nothing_is_raced(listed):
    samples = [SAMPLE, {"x": SAMPLE["x"] * 1000}]
    model = await listed.compile(FREE, devices=["large numbers", "onnxruntime"], sample=samples, preference="low_power")
    assert devices(model) == ["onnxruntime"] and verdict(model, "large numbers").startswith("disagrees")


async def test_a_loop_that_never_ends_on_a_made_up_input_holds_up_no_check(listed):
    body = "w = Add(v, v)  m = ReduceMax<keepdims = 0>(w)  more = Less(m, bar)"
    loop = f'y = Loop("", t, x) <body = g(int64 i, bool go, float[N] v) => (bool more, float[N] w) {{ {body} }}>'
    proto = parse(f"(float[N] x) => (float[N] y) {{ {loop} }}", t=np.array(True), bar=np.float32(100))
    assert devices(await listed.compile(proto, devices=["gpu none", "onnxruntime"])) == ["gpu none"]


async def test_nan_in_a_sequence_goes_to_the_home_engine_too(listed):
    proto = parse("(seq(float[2]) x) => (float[N] y) { a = ConcatFromSequence<axis = 0>(x)  y = Neg(a) }")
    model = await listed.compile(proto, devices=["hides NaN", "onnxruntime"], sample={"x": [np.float32([1, 2])]})
    result = await model.run({"x": [np.float32([1, np.nan])]})
    assert devices(model) == ["hides NaN"] and np.isnan(result["y"][1])


async def test_a_first_request_with_nan_only_puts_the_check_off(listed):
    model = await listed.compile(FUSSY, devices=["gpu none", "onnxruntime"], name="gappy")
    for inputs in {"x": FUSSY_INPUTS["x"] * np.nan}, *[FUSSY_INPUTS] * 3:
        await model.run(inputs)
    await listed.log.until("device_agrees", model=model.name)
    assert where(await model.run(FUSSY_INPUTS)) == ["gpu none"]


@pytest.mark.parametrize("narrow", [onnx.TensorProto.INT4, onnx.TensorProto.BFLOAT16])
async def test_narrow_values_inside_a_model_keep_it_at_home_unless_a_cut_needs_them(found, narrow):
    proto = parse(f"(float[4] x) => (float[4] y) {{ a = Cast<to = {narrow}>(x)  y = Cast<to = 1>(a) }}", opset=21)
    model, inputs = await found.compile(proto), {"x": np.float32([0.5, 1.5, 2.5, 3])}
    assert devices(model) == ["onnxruntime"]
    assert_matches(await model.run(inputs), plain_run(proto, inputs))
    with pytest.warns(RuntimeWarning, match="slow reference device"):
        cut = await found.compile(proto, placement=lambda operation: "reference" if operation.index else None)
    assert set(where(await cut.run(inputs))) == {"reference"}


async def test_a_default_engine_does_not_stand_in_for_a_litert_that_did_not_start(monkeypatch):
    monkeypatch.setattr("nnsched._supervision.discovery.installed_drivers", lambda: ["onnxruntime", "openvino"])
    async with nnsched.Runtime(cache_dir=None) as runtime:
        with pytest.raises(nnsched.UnsupportedError, match="LiteRT did not start"):
            await runtime.compile(bytes(quantised()))
