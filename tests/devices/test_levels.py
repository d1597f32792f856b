"""New models on old and simple drivers."""

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import Device, Fence, Level, Priority, UnsupportedError
from tests.graphs import assert_matches, layout, parse, plain_run
from tests.misses import miss_of

EVERY_LEVEL = parse(
    """(float[2, 2] x, float[N] free, string[1] text) => (float[2, 2] y, float[N] z, string[1] same) {
    a = Relu(x)  q = QuantizeLinear(a, s, unsigned)  b = DequantizeLinear(q, s, unsigned)
    wide = Cast<to = 11>(b)  c = Cast<to = 1>(wide)
    v = DequantizeLinear<axis = 0>(w, channels)  d = MatMul(c, v)
    r = QuantizeLinear(d, s, signed)  e = DequantizeLinear(r, s, signed)
    y = Loop(three, "", e) <body = body(int64 i, bool go, float[2, 2] before) => (bool go, float[2, 2] after) {
        after = Add(before, x) }>
    z = Neg(free)  same = Identity(text) }""",
    s=np.float32(0.25),
    unsigned=np.uint8(3),
    signed=np.int8(0),
    w=np.int8([[1, 2], [3, -4]]),
    channels=np.float32([0.5, 0.25]),
    three=np.int64(3),
)
INPUTS = {"x": np.float32([[1, -2], [0.5, 3]]), "free": np.float32([1, 2, 3]), "text": np.array(["a"], object)}


@pytest.fixture(scope="module")
async def ladder(tmp_path_factory):
    """Each keeps, in its folder, every graph that it is shown."""
    root = tmp_path_factory.mktemp("seen")
    devices = [Device("spy", name=level.name, level=level, folder=root / level.name) for level in Level]
    devices += [Device("simulated", name="old", opsets={"": 12}), "onnxruntime"]
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        yield runtime, root


def beyond(model):
    """The level of a graph, worked out apart from the runtime's own code."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = [value.type.tensor_type for value in (*graph.input, *graph.output, *graph.value_info)]
    element_types = {value.elem_type for value in values} | {tensor.data_type for tensor in graph.initializer}
    is_free = any(not dim.HasField("dim_value") for value in values for dim in value.shape.dim)
    if onnx.TensorProto.STRING in element_types:
        return Level.L5
    if any(node.op_type == "Loop" or "signed" in node.input for node in graph.node):
        return Level.L4
    return Level.L3 if is_free or element_types - {1, 2, 6, 7} else Level.L1


@pytest.mark.parametrize("level", Level)
async def test_one_result_at_every_level_and_nothing_above_it_is_seen(ladder, level):
    runtime, root = ladder
    model = await runtime.compile(EVERY_LEVEL, devices=[level.name, "onnxruntime"], preference="low_power")
    result, expected = dict(await model.run(INPUTS)), plain_run(EVERY_LEVEL, INPUTS)
    assert result.pop("same").tolist() == expected.pop("same").tolist()
    assert_matches(result, expected)
    seen = [beyond(onnx.load(path)) for path in (root / level.name).iterdir()]
    assert max(seen) == (Level.L1 if level is Level.L2 else level)
    elsewhere = {kind for device, kinds in layout(model) if device != level.name for kind in kinds}
    quantised, loop = {"QuantizeLinear", "MatMul", "DequantizeLinear"}, {"Loop", "Identity"}
    too_new = {Level.L5: set(), Level.L4: {"Identity"}, Level.L3: quantised | loop}
    assert elsewhere == too_new.get(level, quantised | loop | {"Cast", "Neg"})
    assert (f"too new for {level.name} at level {level.name}: needs L5 for strings" in str(model.plan)) is (level < 5)


async def test_only_what_is_really_too_new_for_an_opset_goes_elsewhere(ladder):
    proto = parse("(float[2, 2] x) => (float[2, 2] y) { a = Relu(x)  b = Add(a, x)  y = Mish(b) }", opset=21)
    model = await ladder[0].compile(proto, devices=["old", "onnxruntime"], preference="low_power")
    assert layout(model) == [("old", ["Relu", "Add"]), ("onnxruntime", ["Mish"])]
    assert "too new for old at opset 12: needs 18" in str(model.plan)
    assert_matches(await model.run({"x": INPUTS["x"]}), plain_run(proto, {"x": INPUTS["x"]}))
    with pytest.raises(UnsupportedError, match="no device runs Mish .*too new for old"):
        await ladder[0].compile(proto, devices=["old"])


async def test_deadlines_priorities_and_fences_hold_at_the_lowest_level():
    hold, filled, x = Fence(), Fence(), {"x": np.float32([1, -1])}
    async with nnsched.Runtime([Device("simulated", level=Level.L1, hold=hold)]) as runtime:
        model = await runtime.compile(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"))
        assert (await miss_of(lambda seconds: model.run(x, timeout=seconds), 0.02)).phase == "running"
        low, high = model.submit(x, priority=Priority.LOW), model.submit(x, priority=Priority.HIGH)
        fenced = model.submit(x, priority=Priority.HIGH, wait_for=[filled])
        hold.signal()
        await low
        filled.signal()
        starts = [(await each).timing.steps[0].start for each in (high, low, fenced)]
        assert starts == sorted(starts)
