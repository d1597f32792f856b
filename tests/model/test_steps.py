"""What a step's own model holds, and how it is stamped."""

import os

import numpy as np
import onnx
import pytest

from nnsched import Level, _model
from nnsched._model.onnx import stamp
from nnsched._model.onnx.view import OnnxView
from nnsched._os.descriptors import create_sealable
from tests.graphs import assert_matches, layout, parse

NEWEST = onnx.defs.onnx_opset_version()


@pytest.fixture
def cutter():
    fd = create_sealable("test")

    def load(proto):
        file = _model.ModelFile(fd)
        return _model.load(proto.SerializeToString(), file).cutter(file.view())

    yield load
    os.close(fd)


def step(cutter, position=0):
    node = cutter.model.graph.nodes[position]
    return onnx.ModelProto.FromString(cutter.cut([position], node.inputs, node.outputs).graph)


def test_a_step_has_only_the_weights_that_it_reads_and_they_are_stored_once(cutter):
    big = np.ones((64, 64), np.float32)
    text = "(float[1, 64] x) => (float[1, 64] y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, u) }"
    cut = cutter(parse(text, u=big, v=big))
    (first,), (second,), (third,) = (step(cut, position).graph.initializer for position in range(3))
    assert (first.name, second.name) == ("u", "v")
    assert first == third
    assert first.external_data != second.external_data
    assert not first.raw_data


@pytest.mark.parametrize(
    ("text", "saved", "opset", "ir_version"),
    [
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", NEWEST, 14, 7),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", 12, 7, 4),
        ("(float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }", 12, 11, 6),
        ("(float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }", NEWEST, 13, 7),
        ("(float[2, 2] x) => (float[2, 2] y) { y = Gemm(x, x) }", 29, 13, 7),
        # Only the newer revisions take these ranks and types.
        ("(float[2, 2, 2] x, float[2, 2] w) => (float[2, 2, 2] y) { y = Gemm(x, w) }", 29, 29, 14),
        ("(float[2] x) => (float[2] y) { y = Sin(x) }", NEWEST, 7, 4),
        ("(bfloat16[2] x) => (bfloat16[2] y) { y = Sin(x) }", NEWEST, 22, 10),
    ],
)
def test_the_stamp_is_the_lowest_that_keeps_the_meaning(cutter, text, saved, opset, ir_version):
    stamped = step(cutter(parse(text, opset=saved)))
    assert ([(entry.domain, entry.version) for entry in stamped.opset_import], stamped.ir_version) == (
        [("", opset)],
        ir_version,
    )


def test_nodes_that_are_alike_are_put_to_the_version_converter_once(cutter, monkeypatch):
    asked, convert = [], onnx.version_converter.convert_version
    monkeypatch.setattr(onnx.version_converter, "convert_version", lambda *each: asked.append(1) or convert(*each))
    stamp._converts_unchanged.cache_clear()
    chain = " ".join(f"v{number + 1} = Sin(v{number})" for number in range(20))
    stamped = step(cutter(parse(f"(float[N] v0) => (float[N] v20) {{ {chain} }}", opset=22)))
    assert stamped.opset_import[0].version < 22 and len(asked) == 1


async def test_a_model_saved_by_the_newest_onnx_runs_on_onnx_runtime(runtime):
    proto = parse("(float[2, 2] x) => (float[2, 2] y) { a = Gemm(x, x)  y = Relu(a) }", opset=NEWEST)
    proto.ir_version = onnx.IR_VERSION
    model = await runtime.compile(proto, devices=["onnxruntime"])
    assert layout(model) == [("onnxruntime", ["Gemm", "Relu"])]
    assert_matches(await model.run({"x": [[1, -2], [3, 4]]}), {"y": np.float32([[0, 0], [15, 10]])})


@pytest.mark.parametrize(
    ("text", "level"),
    [
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", Level.L1),
        ("(uint8[2] x, float s) => (float[2] y) { y = DequantizeLinear(x, s) }", Level.L1),
        ("(float[N] x) => (float[N] y) { y = Relu(x) }", Level.L3),
        ("(double[2] x) => (double[2] y) { y = Relu(x) }", Level.L3),
        ("(int8[1, 2] x, float[2] s) => (float[1, 2] y) { y = DequantizeLinear(x, s) }", Level.L3),
        ("(int8[2] x, float s) => (float[2] y) { y = DequantizeLinear(x, s) }", Level.L4),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", Level.L5),
    ],
)
def test_levels(cutter, text, level):
    assert OnnxView(cutter(parse(text)).model).highest_need(0).level == level
