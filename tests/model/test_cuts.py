"""Awkward models, cut between every two operations, against the uncut model."""

import numpy as np
import onnx
import pytest

from tests.graphs import alternating, assert_matches, layout, parse, plain_run

W = np.random.default_rng(0).standard_normal((32, 32), np.float32)
INPUTS = {"x": W[:3]}
SIGNATURE = "(float[N, 32] x) =>"
CASES = {
    "captured by If": """(float[N, 32] y) {
        a = Relu(x)  b = Neg(x)  total = ReduceSum<keepdims = 0>(a)  positive = Greater(total, zero)
        y = If(positive) <
            then_branch = t() => (float[N, 32] r) { r = MatMul(a, w) },
            else_branch = e() => (float[N, 32] r) { r = Identity(b) }> }""",
    "captured two bodies deep": """(float[N, 32] y) {
        a = Sigmoid(x)  b = Neg(x)
        y = Loop(three, , b) <body = l(int64 i, bool go, float[N, 32] v) => (bool on, float[N, 32] next) {
            on = Identity(go)
            next = If(go) <
                then_branch = t() => (float[N, 32] r) { r = Add(v, a) },
                else_branch = e() => (float[N, 32] r) { r = MatMul(v, w) }> }> }""",
    "captured by Scan": """(float[32] y, float[N, 32] rows) {
        a = ReduceMax<axes = [0], keepdims = 0>(x)  b = Neg(a)
        y, rows = Scan(b, x) <num_scan_inputs = 1, body = s(float[32] v, float[32] row) => (float[32] o, float[32] r) {
            o = Add(v, row)  r = Mul(o, a) }> }""",
    "nested local functions": """(float[N, 32] y) { a = Neg(x)  b = local.Outer<slope = 0.25>(a)  y = local.Outer(b) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Outer<slope: float = 0.5>(x) => (y) { a = LeakyRelu<alpha: float = @slope>(x)  y = local.Inner(a) }
        <domain: "local", opset_import: ["": 17]>
        Inner(x) => (y) { one = Constant<value_float = 1.0>()  y = Sub(x, one) }""",
    "unknown rank": "(float[?, ?] y) { a = Squeeze(x)  b = Relu(a)  c = Neg(b)  y = MatMul(c, w) }",
    "size from the data": "(float[2, K] y) { a = Relu(x)  b = NonZero(a)  c = Cast<to = 1>(b)  y = Neg(c) }",
    "shared initializer": "(float[N, 32] y) { a = MatMul(x, w)  b = Tanh(a)  c = Neg(b)  y = MatMul(c, w) }",
    "outputs that are inputs, weights or constants": """(float[N, 32] x, float[32, 32] w, int64 k, float[32, 32] t,
        float[N, 32] y) { k = Constant<value_int = 7>()  t = Transpose(w)  y = Neg(x) }""",
    "an output that is read again": "(float[N, 32] a, float[N, 32] y) { a = Relu(x)  y = Add(a, a) }",
    "unsorted, with a dead operation": "(float[N, 32] y) { y = Neg(a)  a = Relu(x)  dead = Exp(x) }",
    "a sequence": """(float[N, 32] y) {
        a = Neg(x)  s = SequenceConstruct(x, a)  t = SequenceInsert(s, x)  y = SequenceAt(t, one) }""",
    "an engine's own operation": "(float[N, 32] y) { a = com.microsoft.Gelu(x)  b = Neg(a)  y = Relu(b) }",
    "a bound of int64's largest": """(float[?, 32] y) {
        s = Shape<end = 1>(x)  end = Max(s, largest)  first = Sub(s, s)  y = Slice(x, first, end) }""",
}


def build(text):
    constants = {"w": W, "zero": np.float32(0), "one": np.int64(1), "three": np.int64(3), "largest": [2**63 - 1]}
    return parse(SIGNATURE + text, domains=', "local": 1, "com.microsoft": 1', **constants)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("devices", [("onnxruntime",), ("onnxruntime", "second"), ("second", "onnxruntime", "second")])
async def test_on_two_workers(runtime, case, devices):
    proto = build(CASES[case])
    model = await runtime.compile(proto, placement=alternating(*devices))
    assert_matches(await model.run(INPUTS), plain_run(proto, INPUTS))
    for step in model.plan.steps:
        assert all(alternating(*devices)(operation) == step.device for operation in step.operations)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("a sequence", "an engine's own operation")])
@pytest.mark.parametrize("engine", ["openvino", "reference"])
async def test_across_engines(runtime, case, engine):
    proto = build(CASES[case])
    declined = ("Loop", "Scan", "Squeeze") if engine == "openvino" else ()  # these uses of them
    for devices in (engine, "onnxruntime"), ("onnxruntime", engine):
        pins = alternating(*devices)
        model = await runtime.compile(proto, placement=lambda op, pins=pins: None if op.type in declined else pins(op))
        assert_matches(await model.run(INPUTS), plain_run(proto, INPUTS))


async def test_a_stale_shape_in_the_file_is_not_enforced_at_a_cut(runtime):
    proto = build("(float[N, 32] y) { a = Relu(x)  y = Neg(a) }")
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 32]))
    model = await runtime.compile(proto, placement=alternating("onnxruntime", "second"))
    assert_matches(await model.run(INPUTS), {"y": -np.maximum(INPUTS["x"], 0)})


async def test_an_output_that_is_an_input_is_a_copy(runtime):
    model = await runtime.compile(parse("(float[100000] x) => (float[100000] x) {}"))
    x = runtime.empty(100000, "float32")
    x[:] = 1
    result = await model.run({"x": x})
    x[:] = 2
    assert (result["x"] == 1).all()
    assert layout(model) == [("onnxruntime", [])]
