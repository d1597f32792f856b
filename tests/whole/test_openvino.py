"""OpenVINO's IR, against the engine's own answers."""

import contextlib
import io
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import nnsched
from nnsched import ExecutionError, InvalidModelError, InvalidRequestError, UnsupportedError, driver
from nnsched_devices.openvino import OpenVinoDriver
from nnsched_devices.openvino.ir import IR

NUMBERS = np.random.default_rng(0)
WEIGHTS = NUMBERS.standard_normal((256, 256), np.float32)
X = NUMBERS.standard_normal((8, 256), np.float32)


def parameter(name, shape, dtype=np.float32):
    node = ops.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


def model_of(inputs, sinks=(), **outputs):
    for name, node in outputs.items():
        node.output(0).tensor.add_names({name})
    return ov.Model([ops.result(node) for node in outputs.values()], list(sinks), inputs)


def dense(shape=(-1, 256)):
    x = parameter("x", shape)
    return model_of([x], y=ops.matmul(x, WEIGHTS, False, False))


def summing():
    """It adds up each of its requests' `x`, after adding `more` to that."""
    x, more = parameter("x", [-1]), parameter("more", [-1])
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1]), ov.Type.f32, "total"
    variable = ov.op.util.Variable(info)
    total = ops.add(ops.read_value(np.float32([0]), variable), ops.reduce_sum(ops.add(x, more), [0], True))
    return model_of([x, more], [ops.assign(total, variable)], total=total)


@pytest.fixture
def saved(tmp_path):
    def save(model, *, compress=False):
        ov.save_model(model, path := tmp_path / "model.xml", compress_to_fp16=compress)
        return path

    return save


def own_answers(path, inputs):
    compiled = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(inputs).to_tuple()


async def run(runtime, path, inputs, **options):
    async with contextlib.aclosing(await runtime.compile(path, **options)) as model:
        return await model.run(inputs)


def load(path, device=None, **options):
    model = driver.WholeModel(format=IR, path=str(path), companions={".bin": str(path.with_suffix(".bin"))})
    return (device or OpenVinoDriver()).load(model, driver.PrepareOptions(**options))


@pytest.mark.parametrize("compress", [False, True])
async def test_the_engines_own_answers_at_float32(runtime, saved, compress):
    path = saved(dense(), compress=compress)
    async with contextlib.aclosing(await runtime.compile(path)) as model:
        assert [step.device for step in model.plan.steps] == ["openvino"]
        assert (model.inputs["x"].shape, model.outputs["y"].dtype) == ((None, 256), np.float32)
        for rows in 8, 1, 0, 8:
            result = (await model.run({"x": X[:rows]}))["y"]
            weights = WEIGHTS.astype(np.float16) if compress else WEIGHTS
            np.testing.assert_allclose(result, X[:rows] @ weights, 1e-4, 1e-4)
        np.testing.assert_allclose(result, own_answers(path, [X])[0], 1e-5, 1e-5)


@pytest.mark.parametrize(("reduced", "mode"), [(False, "ACCURACY"), (True, "PERFORMANCE")])
def test_it_is_told_its_threads_and_its_precision_and_maps_the_weights(saved, reduced, mode):
    loaded = load(path := saved(dense()), threads=1, reduced_precision=reduced)
    loaded.execute([X], [None])
    compiled = loaded._request.get_compiled_model()
    assert compiled.get_property("INFERENCE_NUM_THREADS") == 1
    assert compiled.get_property("EXECUTION_MODE_HINT").name == mode
    assert str(path.with_suffix(".bin")) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: b"\n  " + text,
        lambda text: text.partition(b"\n")[2],
        lambda text: b"<!-- " + b"A licence. " * 300 + b"-->\n" + text.partition(b"\n")[2],
        lambda text: text.decode().encode("utf-16"),
    ],
    ids=["BOM", "space", "no declaration", "comment", "UTF-16"],
)
async def test_a_file_as_people_save_it(runtime, saved, rewrite):
    path = saved(dense())
    path.write_bytes(rewrite(path.read_bytes()))
    np.testing.assert_allclose((await run(runtime, path, {"x": X}))["y"], X @ WEIGHTS, 1e-4, 1e-4)


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"\x00\xff<net",
        b"<html><net version='11'/></html>",
        b"<!-- <net version='11'> --><opencv_storage/>",
        b"<net/>",
        b"<?xml version='1.0' encoding='none'?><net version='11'/>",
        b"<!DOCTYPE net [<!ENTITY a '11'>]><net version='&a;'/>",
    ],
)
def test_other_files_are_not_taken_for_one(text):
    assert OpenVinoDriver.recognise(io.BytesIO(text)) is None


def test_no_other_front_end_sees_a_file_that_its_own_declines(saved, monkeypatch):
    path = saved(dense())
    path.write_bytes(path.read_bytes().replace(b'version="11"', b'version="7"'))
    monkeypatch.delattr(ov.Core, "read_model")
    monkeypatch.delattr(ov._pyopenvino.Core, "read_model")
    with pytest.raises(ValueError, match="of version 7; convert the model again"):
        load(path)


async def test_version_10_has_the_types_that_the_engine_gives_it(runtime, saved):
    x = parameter("x", [2], np.float16)
    path = saved(model_of([x], y=ops.relu(x)))
    path.write_bytes(path.read_bytes().replace(b'version="11"', b'version="10"'))
    (result,) = (await run(runtime, path, {"x": [-1, 2]})).values()
    np.testing.assert_array_equal(result, own_answers(path, [np.float32([-1, 2])])[0], strict=True)


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [(".bin", None, r"model\.bin"), (".bin", 100, "weights is too short"), (".xml", 400, "pars")],
)
async def test_a_damaged_model(runtime, saved, suffix, content, words):
    path = saved(dense())
    file = path.with_suffix(suffix)
    file.write_bytes(file.read_bytes()[:content]) if content else file.unlink()
    with pytest.raises(InvalidModelError, match=words):
        await runtime.compile(path)


async def test_shapes(runtime, saved):
    path = saved(dense([1, 256]))
    for shape in (8, 256), (None, 256):
        assert (await run(runtime, path, {"x": X}, shapes={"x": shape}))["y"].shape == (8, 256)
    with pytest.raises(InvalidRequestError, match="cannot give its inputs these shapes"):
        await runtime.compile(path, shapes={"x": (1, 3)})


async def test_an_input_of_any_rank(runtime, saved):
    x = parameter("x", ov.PartialShape.dynamic())
    async with contextlib.aclosing(await runtime.compile(saved(model_of([x], y=ops.relu(x))))) as model:
        for each in X, X[0], X[None]:
            np.testing.assert_array_equal((await model.run({"x": each}))["y"], each.clip(0), strict=True)


async def test_ports_with_no_name_or_several_and_metadata(runtime, saved):
    image, bare = parameter("image", X.shape), ops.parameter(X.shape, np.float32)
    image.output(0).tensor.add_names({"17", "alias"})
    bare.friendly_name = "bare"
    total = ops.add(image, bare)
    total.output(0).set_names({"42", "total"})
    model = ov.Model([ops.result(each) for each in (total, total, bare)], [image, bare])
    model.set_rt_info("cat dog", ["model_info", "labels"])
    path = saved(model)
    path.write_text(re.sub(r' (output_)?names="(bare|Result_\d+)"', "", path.read_text()))
    async with contextlib.aclosing(await runtime.compile(path)) as compiled:
        assert (list(compiled.inputs), list(compiled.outputs)) == (["image", "bare"], ["total", "total_1", "bare"])
        assert compiled.metadata["model_info.labels"] == "cat dog"
        for other in X + 1, X + 2:
            result = await compiled.run({"image": X, "bare": other})
            np.testing.assert_array_equal(list(result.values()), [X + other, X + other, other])


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (ov.Type.string, np.array(["", "été", "猫 and dog"], object)),
        (ov.Type.bf16, np.array([1.5, -3, 2e30], ml_dtypes.bfloat16)),
        (ov.Type.boolean, np.array([True, False, True])),
    ],
    ids=["string", "bfloat16", "bool"],
)
@pytest.mark.parametrize("size", [3, -1])
async def test_types(runtime, saved, kind, given, size):
    x = parameter("x", [size], kind)
    result = await run(runtime, saved(model_of([x], y=ops.reshape(x, [1, -1], False))), {"x": given})
    np.testing.assert_array_equal(result["y"], given[None], strict=True)


async def test_a_type_that_numpy_lacks(runtime, saved):
    x = parameter("x", [4], ov.Type.u4)
    with pytest.raises(UnsupportedError, match="'x' has OpenVINO's type u4"):
        await runtime.compile(saved(model_of([x], y=ops.convert(x, np.float32))))


async def test_a_failed_request_does_not_change_the_next(runtime, saved):
    a, b = parameter("a", [-1]), parameter("b", [-1])
    path = saved(model_of([a, b], y=ops.add(ops.cum_sum(a, 0), b)))
    async with contextlib.aclosing(await runtime.compile(path)) as model:
        for _ in range(2):
            assert (await model.run({"a": [1, 2], "b": [0, 1]}))["y"].tolist() == [1, 4]
            with pytest.raises(ExecutionError):
                await model.run({"a": [1, 2, 3], "b": [0, 1]})


async def test_variables_last_from_request_to_request_and_through_an_error(runtime, saved):
    async with contextlib.aclosing(await runtime.compile(saved(summing()))) as model:
        executions = [model.submit({"x": [1, 2], "more": [0, 0]}) for _ in range(6)]
        assert [(await each)["total"].item() for each in executions] == [3, 6, 9, 12, 15, 18]
        with pytest.raises(ExecutionError):
            await model.run({"x": [1, 2, 3], "more": [0, 0]})
        assert (await model.run({"x": [1, 2], "more": [4, 0]}))["total"] == 25


def test_variables_outlast_trimming(saved):
    loaded, inputs = load(saved(summing())), [np.float32([2])] * 2
    assert loaded.keeps_state and loaded.execute(inputs, [None])[0] == 4
    loaded.trim()
    assert loaded.execute(inputs, [None])[0] == 8


def test_validating_one_names_its_format(saved):
    assert "OpenVINO IR" in str(nnsched.validate(saved(dense())))
