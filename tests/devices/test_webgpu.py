"""A real GPU path: ONNX Runtime's WebGPU plug-in. `scripts/test-webgpu` runs it on software Vulkan."""

import asyncio
import os
import signal

import numpy as np
import pytest

import nnsched
import real_models
from nnsched import Device, Priority
from nnsched._os import process as linux
from nnsched.conformance import DriverTests
from nnsched.conformance._onnx_cases import scores
from nnsched.driver import PrepareOptions, StepModel, ValueInfo
from nnsched_devices.onnxruntime import OnnxRuntimeDriver
from tests.api.test_real_models import detector_inputs, minilm_inputs
from tests.api.test_state import GROWING
from tests.dispatch.test_preemption import stopped
from tests.graphs import X, assert_matches, layout, parse, plain_run, where
from tests.loading.models import MB, answer, heavy
from tests.rigging import against_home, rig

GPU = Device("onnxruntime", name="gpu", provider="WebGpuExecutionProvider")
MODELS = {
    "MiniLM": (real_models.minilm, minilm_inputs),
    "PP-OCR": (real_models.ocr_detector, detector_inputs),
    "with int32 shapes": (real_models.ocr_recogniser, lambda numbers: {"x": numbers.random((1, 3, 48, 64), "f")}),
}

IS_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER" in os.environ

if not IS_SOFTWARE and "onnxruntime-webgpu0" not in OnnxRuntimeDriver.discover():
    pytest.skip("it needs the extra webgpu, and Vulkan; see scripts/test-webgpu", allow_module_level=True)


class TestWebGpu(DriverTests):
    device = GPU
    sized_cases = tuple(map(scores, (1, 4, 1000)))


@pytest.fixture(scope="module")
async def both():
    async with nnsched.Runtime([GPU, "onnxruntime"], cache_dir=None) as runtime:
        yield runtime


@pytest.mark.parametrize("name", MODELS)
async def test_real_models_whole_and_cut(both, name):
    path, numbers = MODELS[name][0](), np.random.default_rng(0)
    whole = await both.compile(path, devices=["gpu"])
    cut = await both.compile(path, placement=lambda each: ("gpu", "onnxruntime")[each.index // 90 % 2])
    assert [step.device for step in whole.plan.steps] == ["gpu"]
    assert {step.device for step in cut.plan.steps} == {"gpu", "onnxruntime"}
    for model in whole, cut:
        for inputs in [MODELS[name][1](numbers) for _ in range(2)]:
            assert_matches(await model.run(inputs), plain_run(path, inputs))
        await model.aclose()


async def test_an_urgent_job_stops_a_long_one(both):
    products = " ".join(f"v{turn + 1} = MatMul(v{turn}, v0)" for turn in range(200))
    long = parse(f"(float[N, N] v0) => (float[N, N] v200) {{ {products} }}")
    bulk = await both.compile(long, devices=["gpu"], priority=Priority.LOW)
    urgent = await both.compile(long, devices=["gpu"], priority=Priority.HIGH)
    large, small = {"v0": np.eye(1024, dtype="f")}, {"v0": np.eye(2, dtype="f")}
    behind = bulk.submit(large)
    assert (await urgent.run(small))["v200"].tolist() == [[1, 0], [0, 1]] and "pending" in repr(behind.fence)
    urgent.submit(large)
    assert stopped(both.devices["gpu"].pids)
    await bulk.aclose()
    await urgent.aclose()


async def test_a_killed_worker_is_replaced_and_a_state_outlives_it():
    async with nnsched.Runtime([GPU]) as runtime:
        model = await runtime.compile(GROWING)
        state = model.state({"past": "all"}, initial={"past": np.zeros(0, "f")})
        for total in range(1, 7):
            result = await model.run({"x": [1]}, state=state)
            assert (result["y"], where(result)) == (total, ["gpu"])
            if total == 3:
                os.kill(runtime.devices["gpu"].pids[0], signal.SIGKILL)


@pytest.mark.skipif(not IS_SOFTWARE, reason="a card may well have room for 2.3 GB")
async def test_lack_of_device_memory_falls_back(both):
    proto = parse("(float[N, 1] a, float[1, N] b) => (float y) { c = Add(a, b)  y = ReduceMax<keepdims = 0>(c) }")
    model = await both.compile(proto, placement=lambda _: "gpu")
    for size, device in (4, "gpu"), (24_000, "onnxruntime"):
        result = await model.run({"a": np.ones((size, 1), "f"), "b": np.ones((1, size), "f")})
        assert (result["y"], where(result)) == (2, [device])
    await model.aclose()


async def test_a_buffer_goes_round_on_the_device(both):
    model = await both.compile(parse("(float[4] x) => (float[4] y) { y = Add(x, x) }"), devices=["gpu"])
    buffer, other = [await both.device_buffer(model.inputs["x"], model.outputs["y"]) for _ in range(2)]
    await buffer.write(X["x"])
    for _ in range(3):
        await model.run({"x": buffer}, into={"y": other})
        buffer, other = other, buffer
    assert (await model.run({"x": buffer}))["y"].tolist() == [-16, 32, -48, 64]
    for pid in both.devices["gpu"].pids:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(nnsched.Error, match="lost|written"):  # so it was never in shared memory
        await model.run({"x": buffer})
    await model.aclose()


async def test_nan_in_a_buffer_goes_to_the_home_engine(both):
    proto = parse("(float[N] x) => (float[N] y) { y = Clip(x, low, high) }", low=np.float32(0), high=np.float32(6))
    model = await both.compile(proto)
    buffer = await both.device_buffer(model.inputs["x"], shape=(2,))
    for value, device in (np.nan, "onnxruntime"), (1, "gpu"):
        await buffer.write(inputs := np.float32([value, 7]))
        assert_matches(result := await model.run({"x": buffer}), plain_run(proto, {"x": inputs}))
        assert (buffer.device, where(result)) == ("gpu", [device])
    await model.aclose()


TABLE = np.arange(1, 21, dtype="f").reshape(10, 2)
INDEXINGS = {
    "Gather": ("int64[N] i", "y = Gather(t, i)", [-10, 9], [2**32 + 1]),
    "by a size": ("float[N] i", "s = Shape(i)  y = Gather(t, s)", [0] * 9, [0] * 10),
    "GatherElements": ("int32[N, 1] i", "y = GatherElements<axis = -1>(t, i)", [[1], [-2]], [[0], [2]]),
    "by position": ("int32[N, 1] i", "y = GatherElements<axis = -1>(t, i)", [[1], [0]], [[0]] * 11),
    "GatherND": ("int64[N, 2] i", "y = GatherND(t, i)", [[9, 1]], [[1, 9]]),
    "ScatterND": ("int64[1, 2] i", "y = ScatterND(t, i, one)", [[9, 1]], [[-11, 0]]),
    "in a branch": (
        "int64[N] i",
        "f = Cast<to = 1>(i)  n = ReduceMax<keepdims = 0>(f)  c = Cast<to = 9>(n) "
        "y = If(c) <then_branch = a() => (float[N, 2] p) { p = Gather(t, i) }, "
        "else_branch = b() => (float[N, 2] q) { q = Neg(t) }>",
        [3],
        [50],
    ),
}


@pytest.mark.parametrize("kind", INDEXINGS)
@pytest.mark.parametrize("is_alone", [False, True])
async def test_an_index_that_is_out_of_range_is_an_error_as_at_home(both, monkeypatch, kind, is_alone):
    rig(monkeypatch, against_home)
    signature, body, good, bad = INDEXINGS[kind]
    proto = parse(f"({signature}) => (float[] y) {{ {body} }}", t=TABLE, one=np.float32([1]))
    good, bad = ({"i": np.array(each, signature.partition("[")[0].replace("float", "f"))} for each in (good, bad))
    model = await both.compile(proto, **{"devices": ["gpu"]} if is_alone else {"sample": good})
    result = await model.run(good)
    assert "gpu" in where(result) or (kind, is_alone) == ("in a branch", False)  # the home engine takes an If whole
    assert_matches(result, plain_run(proto, good))
    with pytest.raises(nnsched.ExecutionError, match="out of range" if is_alone else "failed on 'onnxruntime'"):
        await model.run(bad)
    await model.aclose()


@pytest.mark.skipif(not IS_SOFTWARE, reason="a card may well bind more than 128 MB")
async def test_a_tensor_past_the_limit_of_a_binding_gives_no_zeros(both, monkeypatch):
    rig(monkeypatch, against_home)
    text = "c = Add(a, b)  d = Softmax(c)  y = ReduceSum<keepdims = 0>(d, last)"
    proto = parse(f"(float[N, 1] a, float[1, M] b) => (float[N] y) {{ {text} }}", last=[1])
    small, large = ({"a": np.ones((size, 1), "f"), "b": np.ones((1, size), "f")} for size in (8, 6000))
    model, alone = await both.compile(proto, sample=small), await both.compile(proto, devices=["gpu"])
    assert_matches(await model.run(large), plain_run(proto, large))
    assert where(await model.run(small)) == ["gpu"]
    with pytest.raises(nnsched.ExecutionError, match="past this GPU's limit of 134217728 bytes"):
        await alone.run(large)


async def test_integers_that_it_would_compute_itself_stay_at_home(both, monkeypatch):
    rig(monkeypatch, against_home)
    proto = parse("(int32[2] a, int32[2] b, float[4] x) => (int32[2] p, float[4] y) { p = Pow(a, b)  y = Neg(x) }")
    model = await both.compile(proto, sample=X | {"a": [2, 3], "b": [2, 2]})
    assert sorted(layout(model)) == [("gpu", ["Neg"]), ("onnxruntime", ["Pow"])]
    assert (await model.run(X | {"a": [7, 5], "b": [11, 3]}))["p"].tolist() == [7**11, 125]


@pytest.mark.skipif(not IS_SOFTWARE, reason="a card's memory is not counted in the process's")
def test_working_memory_comes_back():
    proto = parse("(float[N, 1] a, float[1, N] b) => (float y) { c = Add(a, b)  y = ReduceMax<keepdims = 0>(c) }")
    inputs = tuple(ValueInfo(name, np.dtype("f"), None) for name in "ab")
    graph = StepModel(
        graph=proto.SerializeToString(),
        weights=memoryview(b"0"),
        inputs=inputs,
        outputs=(ValueInfo("y", np.dtype("f"), ()),),
    )
    step = OnnxRuntimeDriver("WebGpuExecutionProvider").prepare(graph, PrepareOptions())
    step.execute([np.ones((5000, 1), "f"), np.ones((1, 5000), "f")], [None])
    before = linux.resident_bytes(os.getpid())
    step.trim()
    assert before - linux.resident_bytes(os.getpid()) > 90e6


async def test_more_models_than_its_memory_holds():
    gpu = Device("onnxruntime", name="gpu", provider="WebGpuExecutionProvider", memory=20 * MB)
    async with nnsched.Runtime([gpu], cache_dir=None) as runtime:
        models = [await runtime.compile(heavy(n, megabytes=8)) for n in range(5)]
        for _ in range(2):
            assert await asyncio.gather(*map(answer, models * 2)) == pytest.approx([0, 1, 2, 3, 4] * 2)
            assert sum(model.loaded for model in models) <= 2
        assert runtime.stats()["requests"]["retried"] == 0
