import copy
import io
import os
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import nnsched
import real_models
from nnsched import InvalidModelError, Level, _model, validate
from nnsched._model import other_files
from nnsched._os.descriptors import create_sealable
from tests.graphs import CUSTOM, RELU, RELU_OF_X, X, parse

XY = "(float[2] x) => (float[2] y)"
HALF, LOCAL = np.float32(0.5), ', "local": 1'


def choose(then="r = Neg(x)", other="r = Relu(x)", *, outputs="float[2] r", given="", inputs="bool c"):
    branches = f"then_branch = t({given}) => ({outputs}) {{ {then} }}, else_branch = e() => (float[2] r) {{ {other} }}"
    return parse(f"(float[2] x, {inputs}) => (float[2] y) {{ y = If(c) <{branches}> }}")


def repeat(body="u = Neg(v)", *, inputs="float[2] v", outputs="float[2] u", first="float[2]"):
    graph = f"b(int64 i, bool go, {inputs}) => (bool on, {outputs}) {{ on = Identity(go) {body} }}"
    return parse(f'({first} x, int64 n) => (float[N] y) {{ y = Loop(n, "", x) <body = {graph}> }}')


def dequantise(kind="uint8", arguments="s", *, axis=1, **weights):
    return parse(
        f"({kind}[2, 3] x) => (float[2, 3] y) {{ y = DequantizeLinear<axis = {axis}>(x, {arguments}) }}", **weights
    )


def function(name, body):
    return f'<domain: "local", opset_import: ["": 17{LOCAL}]> {name} (a) => (b) {{ {body} }}'


def with_weight(proto=None, **fields):
    proto = proto or parse(f"{XY} {{ y = Add(x, w) }}")
    proto.graph.initializer.add(**{"name": "w", "data_type": TensorProto.FLOAT, "dims": [2], **fields})
    return proto


def external(**entries):
    listed = [{"key": key, "value": value} for key, value in {"location": "w.bin", **entries}.items()]
    return with_weight(data_location=TensorProto.EXTERNAL, external_data=listed)


INVALID = [
    (parse(f"{XY} {{ y = Relu(x)  y = Neg(x) }}"), r"'y' is written twice, the second time by Neg \(operation 1\)"),
    (parse("(float x, float x) => (float y) { y = Neg(x) }"), "'x' is written twice"),
    (choose("r = Neg(x)  r = Abs(x)"), "If .* then_branch .* 'r' is written twice"),
    (choose("x = Constant<value = float[2] {1, 2}>()  r = Neg(x)"), "'x' is written twice"),
    (parse(f"{XY} {{ y = Neg(b)  a = Add(x, b)  b = Abs(a) }}"), r"(Add|Abs) \(operation [12]\) is in a cycle"),
    (parse(f"{XY} {{ y = Neg(x)  dead = Abs(dead) }}"), "Abs .* is in a cycle"),
    (choose("r = Neg(a)  a = Abs(r)"), "then_branch .* is in a cycle"),
    (choose("r = Neg(y)"), "If .* is in a cycle"),
    (choose("r = Neg(nowhere)"), "nothing produces the value 'nowhere'"),
    (parse(f"{XY} {{ y = Neg(x) }} {function('F', 'b = local.G(a)')} {function('G', 'b = local.F(a)')}", domains=LOCAL), "cycle F -> G -> F"),
    (with_weight(raw_data=bytes(7)), r"weight 'w' has 7 bytes; its shape \(2,\) needs 8"),
    (with_weight(float_data=[1, 2, 3]), "weight 'w' has 3 values"),
    (with_weight(dims=[-2]), "weight 'w' has a negative size"),
    (with_weight(data_type=99), "weight 'w' has the unknown element type 99"),
    (choose("r = Constant<value = float[2] {1}>()"), "weight .r.* has 1 values"),
    (external(offset="-8"), "weight 'w' has external data with offset '-8'"),
    (external(length="4"), "length '4'; its shape"),
    (external(offset="4"), "weight 'w' .* ends 4 bytes too soon"),
    (external(location="/etc/hostname"), "outside the model's folder"),
    (dequantise(s=np.float32([1, 1])), "'s' has 2 values for axis 1 of 'x'.* needs 3"),
    (dequantise(axis=2, s=np.float32([1, 1])), "axis 2 is out of range"),
    (dequantise(arguments="s, z", s=np.float32([1, 1, 1]), z=np.uint8([0, 0])), "scale and zero point must have one shape"),
    (dequantise(arguments="s, z", s=HALF, z=np.int8(0)), "'x' and 'z' must have one type"),
    (choose("r = Neg(x)  s = Abs(x)", outputs="float[2] r, float[2] s"), "then_branch has 2 outputs; the operation needs 1"),
    (choose(given="float[2] z"), "then_branch has 1 inputs"),
    (choose("r = Cast<to = 7>(x)", outputs="int64[2] r"), "If .* disagrees with it on a type"),
    (choose(inputs="float c"), r"'c' has the type tensor\(float\)"),
    (choose(inputs="bool[2] c"), "its condition 'c' is bool of shape"),
    (repeat(inputs="float[2] v, float[2] extra"), "its body has 4 inputs; the operation needs 3"),
    (repeat("u = Cast<to = 7>(v)", outputs="int64[2] u"), "Loop .* disagrees with it on a type"),
    (repeat("u = Add(v, i)"), r"Add in Loop \(operation 0\): 'v' and 'i' must have one type"),
    (parse(f'{XY} {{ ["odd"] y = Frobnicate(x) }}'), r"Frobnicate \(operation 0, 'odd'\): opset 17 of ONNX has no such"),
    (parse(f"{XY} {{ y = Relu(x, x) }}"), "Relu .*input size 2"),
    (parse(f"{XY} {{ y = Cast(x) }}"), "Cast .*'to'"),
    (parse("(float[2] x) => (int64[2] y) { y = Relu(x) }"), "'x' and 'y' must have one type"),
    (parse("(float[2] x) => (int64[2] y) { y = Cast<to = 6>(x) }"), r"'y' is declared as tensor\(int64\)"),
    (parse("(float[2, 3] x) => (float[2, 3] y) { y = MatMul(x, x) }"), r"MatMul .* cannot take the shapes of 'x' \(2, 3\)"),
]  # fmt: skip


@pytest.mark.parametrize(("model", "message"), INVALID, ids=[message for _, message in INVALID])
async def test_a_broken_rule_is_named_by_validate_and_by_compile(runtime, tmp_path, model, message):
    (tmp_path / "w.bin").write_bytes(bytes(8))
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidModelError, match=message):
        validate(path)
    with pytest.raises(InvalidModelError, match=message):
        await runtime.compile(path)


@pytest.mark.parametrize(
    ("model", "level", "reason"),
    [
        (parse(f"{XY} {{ y = Relu(x)  dead = Cast<to = 11>(x) }}"), Level.L1, "opset 14 of ai.onnx for Relu (operation 0)"),
        (dequantise(s=HALF), Level.L1, "opset 13"),
        (RELU, Level.L3, "L3 for shapes that are not fixed: Relu (operation 0), 'x' has (N,)"),
        (dequantise("int8", s=np.float32([1, 2, 3])), Level.L3, "per-channel quantisation"),
        (parse(f"{XY} {{ y = com.example.Warp(x) }}", domains=CUSTOM), Level.L3, "the domain com.example"),
        (parse(f"{XY} {{ y = local.F(x) }} {function('F', 'b = Neg(a)')}", domains=LOCAL), Level.L1, "Neg in local.F"),
        (parse(f"{XY} {{ y = local.F(x) }} {function('F', 'c = Cast<to = 10>(a) b = Cast<to = 1>(c)')}", domains=LOCAL), Level.L3, "float16"),
        (dequantise("int8", s=HALF), Level.L4, "int8 quantised per tensor"),
        (choose(), Level.L4, "L4 for control flow: If (operation 0)"),
        (repeat(), Level.L4, "L4 for control flow: Loop"),
        (repeat("u = Concat<axis = 0>(v, v)"), Level.L5, "control flow over shapes that are not fixed"),
        (choose("s = Cast<to = 8>(x)  r = Cast<to = 1>(s)"), Level.L5, "L5 for strings: If (operation 0), 's'"),
        (parse("(seq(float) s) => (int64 y) { y = SequenceLength(s) }"), Level.L5, "sequences"),
    ],
)  # fmt: skip
def test_the_lowest_level_and_what_forces_it(model, level, reason):
    found = validate(model)
    assert found.level is level
    assert any(reason in line for line in found.reasons), found.reasons


def test_opsets_combine_by_maximum_through_subgraphs():
    assert validate(parse(f"{XY} {{ y = Relu(x) }}", opset=onnx.defs.onnx_opset_version())).opsets == {"": 14}
    model = choose("r = Mish(x)")
    model.opset_import[0].version = 18
    assert validate(model).opsets == {"": 18}
    assert validate(parse(f"{XY} {{ y = com.example.Warp(x) }}", domains=CUSTOM)).opsets == {"com.example": 1}


async def test_what_exporters_really_write(runtime):
    branches = """then_branch = t() => (float[N] r) { r = Cast<to = 1>(k)  k = Cast<to = 11>(a) },
                  else_branch = e() => (float[N] r) { r = Cast<to = 1>(k)  k = Cast<to = 7>(a)  dead = Neg(a) }"""
    text = f"""(float[N] x, float w) => (float[N] y) {{
        y = If(c) <{branches}>  a = Relu(b)  b = Mul(x, w)  dead = Frobnicate(missing) }}"""
    proto = parse(text, w=np.float32(1), c=True)
    proto.graph.name = proto.graph.node[0].attribute[0].g.name = ""
    proto.graph.initializer.append(proto.graph.initializer[0])
    assert validate(proto).level is Level.L5
    for device in "onnxruntime", "reference":
        assert (await (await runtime.compile(proto, devices=[device])).run(X))["y"].tolist() == RELU_OF_X


@pytest.mark.parametrize(
    ("fetch", "level"),
    [(real_models.minilm_int8, Level.L3), (real_models.ocr_recogniser, Level.L3), (real_models.silero_vad, Level.L5)],
)
def test_real_models_are_valid(fetch, level):
    assert validate(fetch()).level is level


SEEDS = [choose(), repeat(), dequantise(arguments="s, z", s=np.float32([1, 2, 3]), z=np.uint8([0, 1, 2])), external()]
SEEDS.append(parse(f"{XY} {{ y = local.F(x) }} {function('F', 'k = Constant<value_float = 2.0>() b = Mul(a, k)')}", domains=LOCAL))  # fmt: skip


@settings(max_examples=1500)
@example(SEEDS[-1], [(93, 8), (441, 10)])
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 127)), min_size=1, max_size=3))
def test_a_mutated_model_is_valid_or_is_refused_by_a_rule(seed, changes):
    """In this process, where any other exception shows."""
    data = bytearray(seed.SerializeToString())
    for place, byte in changes:
        data[place % len(data)] = byte
    with open(create_sealable("test")) as file:
        try:
            found = _model.requirements(_model.load(bytes(data), _model.ModelFile(file.fileno())))
        except InvalidModelError as error:
            assert str(error)
        else:
            assert found.level in Level


def nested_ifs(depth):
    model = parse("(float x, bool c) => (float y) { y = Neg(x) }")
    node, name = model.graph.node[0], "y"
    for level in range(depth):
        node.CopyFrom(helper.make_node("If", ["c"], [name]))
        for side in "else", "then":
            body = node.attribute.add(name=f"{side}_branch", type=onnx.AttributeProto.GRAPH).g
            body.output.add(name=(name := f"{side}{level}"))
            body.node.append(helper.make_node("Neg", ["x"], [name]))
        node = body.node[0]
    return model


def doubling(depth):
    functions = (function(f"F{n}", f"c = local.F{n + 1}(a) b = local.F{n + 1}(c)") for n in range(depth))
    return parse(
        f"{XY} {{ y = local.F0(x) }} {' '.join(functions)} {function(f'F{depth}', 'b = Neg(a)')}", domains=LOCAL
    )


def doubling_shape(depth):
    """onnx follows the contents of shapes."""
    doublings = " ".join(f"s{n + 1} = Concat<axis = 0>(s{n}, s{n})" for n in range(depth))
    return parse(f"(float[2] x) => (int64[N] s{depth}) {{ s0 = Shape(x) {doublings} }}")


def sparse(size):
    model = parse(f"{XY} {{ y = Add(x, w) }}")
    values, indices = onnx.numpy_helper.from_array(np.float32([1]), "w"), onnx.numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nested_ifs(31), "nested past the limit of 30"),
        (lambda: nested_ifs(60), "nested past the limit of 30"),
        (lambda: doubling(40), "limit of 500,000 operations"),
        (lambda: doubling(200), "functions are nested past the limit of 100"),
        (lambda: doubling_shape(40), "past the limit"),
        (lambda: with_weight(dims=[1 << 40]), "weight 'w' .* past the limit of 64 GiB"),
        (lambda: sparse(1 << 33), "sparse weight 'w' .* past the limit of 1 GiB"),
        (lambda: parse("(float[1099511627776] x) => (float[N] y) { y = Neg(x) }"), "input 'x' .* past the limit"),
        (
            lambda: parse("() => (float[N, M] y) { y = ConstantOfShape(s) }", s=[1 << 20, 1 << 20]),
            "'y' .* past the limit",
        ),
    ],
)
def test_past_a_limit(build, message):
    with pytest.raises(InvalidModelError, match=message):
        validate(build())


def test_at_the_limit_of_nesting():
    assert validate(nested_ifs(30)).level is Level.L4


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (RELU.SerializeToString()[:-6], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b'<?xml version="1.0"?>\n<Error><Code>NoSuchKey</Code></Error>', "the download may have failed"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "PyTorch checkpoint that is damaged"),
        (zipped("m/data/0", "m/data.pkl"), "PyTorch checkpoint; export"),
        (zipped("m/data.pkl", "m/code/__torch__.py", "m/constants.pkl"), "TorchScript"),
        (zipped("config.json", "model.weights.h5"), "Keras"),
        (zipped("model.onnx"), "unpack it"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        (b'\x50\x01\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors"),
        (b'\x08\x01\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors.*nnsched.Function"),
        (b"GGUF\3\0\0\0", "GGUF.*llama.cpp in an nnsched.Function"),
        ((0x67676D6C).to_bytes(4, "little"), "ggml"),
        ((0x01484546).to_bytes(4, "big") + bytes(8), "Hailo HEF"),
        ((0x4E4E4B52).to_bytes(8, "little"), "Rockchip RKNN"),
        ((1953657958).to_bytes(4, "little"), "TensorRT"),
        (b'\x08\0\0\0{"a": 1}ftrt', "TensorRT"),
        (b"\x38\0\0\0ET12eh00", "ExecuTorch"),
        (b"7767517\r\n3 3\r\n", "ncnn"),
        (b'{"error": "Entry not found"}', "JSON"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_something_else(tmp_path, content, message):
    (path := tmp_path / "mon mod\u00e8le.onnx").write_bytes(content)
    for model in path, content:
        with pytest.raises(InvalidModelError, match=message):
            validate(model)


@pytest.mark.parametrize(
    ("content", "extra"),
    [
        (b'<?xml version="1.0"?>\n<net name="Model0" version="11">', "openvino"),
        (zipped("m/data/sample_inputs/model.pt", "m/archive_format"), "torch"),
    ],
    ids=["IR", "pt2"],
)
def test_a_file_whose_driver_is_not_installed(content, extra):
    assert f"install the extra '{extra}' of nnsched" in other_files.describe_file(io.BytesIO(content), "")


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("model.bin", bytes(9), "model.bin", "for an OpenVINO IR, pass the .xml"),
        ("m.mlmodel", b"\x08\x04\x12\0", "m.mlmodel", "Core ML"),
        ("Manifest.json", b"{}", "", "a folder with a Core ML"),
        ("saved_model.pb", b"\x08\x01\x12\0", "saved_model.pb", "SavedModel"),
        ("saved_model.pb", b"", "", "a folder with a TensorFlow SavedModel"),
    ],
)
def test_a_format_that_is_known_by_its_name(tmp_path, name, content, given, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidModelError, match=message):
        validate(tmp_path / given)


@pytest.mark.parametrize("name", ["model.bin", "saved_model.pb", os.fsdecode(b"\xff.onnx")], ids=ascii)
def test_an_onnx_model_is_one_whatever_its_name_and_its_producer(tmp_path, name):
    (proto := copy.deepcopy(RELU)).producer_name = "ET12"
    (tmp_path / name).write_bytes(proto.SerializeToString())
    assert validate(tmp_path / name).opsets == {"": 14}


def test_paths_that_cannot_be_read_as_a_model(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(1 << 35)
    for name, message in ("", "a folder"), ("pipe", "not a regular file"), ("huge", "2 GiB"), ("none", "No such file"):
        with pytest.raises(InvalidModelError, match=message):
            validate(tmp_path / name)
    with pytest.raises(nnsched.InvalidRequestError, match="a model is a path"):
        validate(42)
