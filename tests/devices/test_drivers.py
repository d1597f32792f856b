import os

import numpy as np
import pytest

import nnsched
from nnsched import Device, ExecutionError, Level, UnsupportedError
from tests.graphs import CHAIN, CUSTOM, X, assert_matches, layout, parse, plain_run

ENGINES = ["onnxruntime", "openvino", "reference"]


async def test_another_packages_driver_adds_an_operation_and_nobody_prints(capfd):
    text = "(float[4] x) => (float[4] y) <float[4] b> { a = Relu(x)  b = com.example.Double(a)  y = Gather(b, i) }"
    async with nnsched.Runtime(["onnxruntime", "scripted"]) as runtime:
        assert runtime.devices["scripted"].extensions == ("com.example",)
        model = await runtime.compile(parse(text, domains=CUSTOM, i=[3, 2, 1, 0]))
        assert layout(model) == [("onnxruntime", ["Relu"]), ("scripted", ["Double"]), ("onnxruntime", ["Gather"])]
        assert (await model.run(X))["y"].tolist() == [8, 0, 4, 0]
    assert capfd.readouterr() == ("", "")


async def test_cores_limit_a_worker_and_its_threads():
    core = min(os.sched_getaffinity(0))
    async with nnsched.Runtime([Device("scripted", act="threads", cores=[core])]) as runtime:
        model = await runtime.compile(parse("(float[4] x) => (float[4] y) { y = com.example.A(x) }", domains=CUSTOM))
        assert (await model.run(X))["y"][0] == 1
        assert os.sched_getaffinity(runtime.devices["scripted"].pids[0]) == {core}
    with pytest.raises(nnsched.InvalidRequestError, match="expected some of"):
        Device("onnxruntime", cores=[100000])


async def test_simulated_options():
    device = Device("simulated", ops={"Relu"}, delay=0.05, level=Level.L1, version="2.0")
    async with nnsched.Runtime(["onnxruntime", device]) as runtime:
        assert (runtime.devices["simulated"].level, runtime.devices["simulated"].version) == (Level.L1, "2.0")
        proto = parse("(float[4] x) => (float[4] y) { a = Relu(x)  y = Neg(a) }")
        fixed = await runtime.compile(proto, preference=nnsched.Preference.LOW_POWER)
        assert layout(fixed) == [("simulated", ["Relu"]), ("onnxruntime", ["Neg"])]
        step = (await fixed.run(X)).timing.steps[0]
        assert step.end - step.start >= 0.05
        assert layout(await runtime.compile(CHAIN)) == [("onnxruntime", ["Relu", "Neg"])]  # its shapes are not fixed


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("operation", ["Identity", "Sum", "Dropout"])
async def test_an_operation_that_does_nothing(runtime, engine, operation):
    text = f"(float[20000] x) => (float[20000] y, float[20000] z, float[20000] w) {{ y = {operation}(x)  z = Neg(x)  w = {operation}(z) }}"  # noqa: E501
    model, x = await runtime.compile(parse(text), devices=[engine]), np.arange(20000, dtype=np.float32)
    assert_matches(await model.run({"x": x}), {"y": x, "z": -x, "w": -x})


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_quantised_group(runtime, engine):
    text = """(float[1, 64] x) => (float[1, 64] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, s, z)
        m = MatMul(d, v)  r = QuantizeLinear(m, s, z)  y = DequantizeLinear(r, s, z) }"""
    proto = parse(text, opset=13, s=np.float32(0.5), z=np.uint8(8), w=np.eye(64, dtype=np.uint8) * 2 + 8)
    model = await runtime.compile(proto, placement=lambda op: engine if op.type == "MatMul" else None)
    assert (engine, ["DequantizeLinear", "DequantizeLinear", "MatMul", "QuantizeLinear"]) in [
        (device, types[types.index("MatMul") - 2 :][:4]) for device, types in layout(model) if "MatMul" in types
    ]
    inputs = {"x": np.arange(64, dtype=np.float32)[None] / 2}
    assert_matches(await model.run(inputs), plain_run(proto, inputs))


async def test_support_comes_from_the_engine_and_depends_on_the_type(runtime):
    devices = ["onnxruntime", "reference"]
    for dtype, device in ("float", "onnxruntime"), ("double", "reference"):
        conv = parse(f"({dtype}[1, 1, 3, 3, 3] x) => ({dtype}[1, 1, 1, 1, 1] y) {{ y = GlobalMaxPool(x) }}")
        assert layout(await runtime.compile(conv, devices=devices)) == [(device, ["GlobalMaxPool"])]


async def test_openvino_does_not_narrow_numbers_in_silence(runtime):
    add = "({0}[1] x) => ({0}[1] y) {{ y = Add(x, k) }}".format
    for proto in parse(add("double"), k=[1e-12]), parse(add("int64"), k=[2**40]):
        with pytest.raises(UnsupportedError, match="no device runs Add"):
            await runtime.compile(proto, devices=["openvino"])
    model = await runtime.compile(parse(add("int64"), k=[1]), devices=["openvino"])
    assert (await model.run({"x": [5]}))["y"].tolist() == [6]
    with pytest.raises(ExecutionError, match="holds 1099511627776, and OpenVINO computes integers in 32 bits"):
        await model.run({"x": [2**40]})


async def test_openvino_on_a_step_that_it_reduces_to_nothing(runtime):
    proto = parse("(float[3] x) => (float[3] y) { a = Add(x, x)  b = Dropout(a)  y = Neg(b) }")
    model = await runtime.compile(proto, placement=lambda op: "openvino" if op.type == "Dropout" else "onnxruntime")
    for size in 1, 10, 100:
        assert (await model.run({"x": [size] * 3}))["y"].tolist() == [-2 * size] * 3


async def test_openvino_does_not_take_a_hash_for_no_bound(runtime):
    model = await runtime.compile(parse("(int64[1] x) => (int64[1] y) { y = Neg(x) }"), devices=["openvino"])
    with pytest.raises(nnsched.ExecutionError, match="32 bits"):
        await model.run({"x": [2**62 + 12345]})


@pytest.mark.parametrize("engine", ENGINES)
async def test_several_read_only_inputs(runtime, engine, tmp_path):
    np.arange(8, dtype=np.float32).tofile(tmp_path / "inputs")
    a, b = nnsched.MemoryPool.from_file(tmp_path / "inputs").array((2, 4), "float32")
    model = await runtime.compile(parse("(float[4] a, float[4] b) => (float[4] y) { y = Sub(b, a) }"), devices=[engine])
    assert (await model.run({"a": a, "b": b}))["y"].tolist() == [4] * 4
