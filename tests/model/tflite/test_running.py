import asyncio
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import nnsched
import real_models
from nnsched import DeadlineMissedError, Device, ExecutionError, InvalidRequestError, Level, UnsupportedError
from nnsched_devices import litert as litert_driver
from tests.graphs import RELU, X, alternating, assert_matches, layout, where
from tests.model.tflite.building import Model, chain, interpret, looping, quantised

ENGINES = "litert", "openvino"


@pytest.fixture(scope="module")
async def lite():
    old = Device("simulated", name="old", wraps="litert", level=Level.L1)
    broken = Device("simulated", name="broken", wraps="litert", fail="crash")
    async with nnsched.Runtime([*ENGINES, "onnxruntime", old, broken]) as runtime:
        yield runtime


def picture(info):
    """Smooth, as a photograph is."""
    _, height, width, _ = info.shape
    rows, columns, channels = np.ogrid[0 : 6 : height * 1j, 0 : 5 : width * 1j, 0:3]
    return {info.name: np.float32(0.5 + np.sin(rows + channels) * np.cos(columns) / 2)[None]}


@pytest.mark.parametrize("name", real_models.MEDIAPIPE)
async def test_mediapipe_whole_and_cut(lite, name):
    path = real_models.mediapipe(real_models.MEDIAPIPE[name])
    whole = await lite.compile(path, devices=["litert"])
    expected = interpret(path.read_bytes(), inputs := picture(*whole.inputs.values()))
    assert_matches(await whole.run(inputs), expected)
    room = {}
    if name == "pose":  # its mask is so sensitive that LiteRT's two sets of kernels differ by far more than the promise
        plain = interpret(path.read_bytes(), inputs, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        room["Identity_2"] = 3 * np.abs(plain["Identity_2"] - expected["Identity_2"]).max()
    indices = [operation.index for operation in whole.plan.steps[0].operations]
    middle = indices[len(indices) // 3 : len(indices) // 2]
    for placement in (lambda op: ENGINES[not op.domain], lambda op: ENGINES[op.index in middle]):
        model = await lite.compile(path, devices=ENGINES, placement=placement)
        result = await model.run(inputs)
        for output, value in expected.items():
            np.testing.assert_allclose(result[output], value, 1e-3, room.get(output, 1e-4), strict=True)
        await model.aclose()
    assert set(where(result)) == set(ENGINES)


async def test_a_custom_operation_is_split_around_or_named(lite):
    selfie = real_models.mediapipe(real_models.MEDIAPIPE["selfie"])
    with pytest.raises(UnsupportedError, match="no device runs custom.Convolution2DTransposeBias"):
        await lite.compile(selfie, devices=["openvino"])
    with pytest.raises(UnsupportedError, match="no device runs custom.Landmarks2TransformMatrix .*litert, openvino"):
        await lite.compile(real_models.mediapipe("face_landmark/face_landmark_with_attention"), devices=ENGINES)
    alone = await lite.compile(selfie, devices=ENGINES)
    model = await lite.compile(selfie, devices=ENGINES, sample=picture(*alone.inputs.values()))
    assert {"litert", "openvino where it can"} <= {trial.name for trial in model.plan.trials if trial.seconds}


async def test_a_hundred_callers_each_get_their_own_result(lite):
    path = real_models.mediapipe(real_models.MEDIAPIPE["face"])
    model = await lite.compile(path, devices=["litert"], preference=nnsched.Preference.THROUGHPUT)
    frames = [{"input": picture(model.inputs["input"])["input"] * np.float32(n / 100)} for n in range(100)]
    for frame, result in zip(frames, await asyncio.gather(*map(model.run, frames)), strict=True):
        assert_matches(result, interpret(path.read_bytes(), frame))


@pytest.mark.parametrize("devices", [["litert"], ["openvino"], ENGINES, ENGINES[::-1]], ids="+".join)
async def test_a_quantised_model_matches_within_one_unit(lite, devices):
    model = await lite.compile(source := bytes(quantised()), devices=devices, placement=alternating(*devices))
    assert (model.inputs["x"].scale, model.inputs["x"].zero_point) == (np.float32(0.02), -3)
    assert (model.outputs["y"].scale, model.outputs["y"].zero_point, model.outputs["y"].dtype) == (0.5, 1, np.int8)
    for x in np.random.default_rng(0).integers(-128, 128, (10, 1, 8, 8, 3), np.int8):
        expected = interpret(source, {"x": x})["y"]
        assert np.ptp(expected.astype(int)) > 20
        np.testing.assert_allclose((await model.run({"x": x}))["y"].astype(int), expected, atol=1)


@pytest.mark.parametrize("devices", [["litert"], ["openvino"], ENGINES], ids="+".join)
async def test_resizable_inputs(lite, devices):
    source = bytes(chain("RELU", "NEG", shape=(-1, 3)))
    model = await lite.compile(source, devices=devices, placement=alternating(*devices))
    assert model.inputs["x"].shape == (None, 3)
    for rows in 2, 2, 2, 5000, 0, 1:
        x = np.random.default_rng(rows).standard_normal((rows, 3), np.float32)
        assert_matches(await model.run({"x": x}), {"y": -np.maximum(x, 0)})


async def test_sizes_that_do_not_fit_fail_one_request(lite):
    graph = (source := Model()).graph()
    graph.give(y=graph.apply("ADD", [graph.input("a", (-1,)), graph.input("b", (-1,))]))
    model = await lite.compile(bytes(source), devices=["litert"])
    for _ in range(2):
        assert (await model.run({"a": [1, 2], "b": [3, 4]}))["y"].tolist() == [4, 6]
        with pytest.raises(ExecutionError, match="failed on 'litert'"):
            await model.run({"a": [1, 2], "b": [3, 4, 5]})


async def test_signatures_give_the_names(lite):
    source = Model()
    for key, kind in ("less", "SUB"), ("more", "ADD"):
        graph = source.graph()
        a, b = graph.input("arg:0", (1,)), graph.input("arg:0", (1,))
        graph.give(result := graph.apply(kind, [a, b]))
        graph.sign(key, {"second": b, "first": a}, {"result": result})
    for key, value in ("less", 2), ("more", 8):
        for device in ENGINES:
            model = await lite.compile(bytes(source), devices=[device], signature=key)
            assert (await model.run({"first": [5], "second": [3]}))["result"].tolist() == [value]
    for key, message in (None, r"several signatures.*\['less', 'more'\]"), ("most", "no signature 'most'"):
        with pytest.raises(InvalidRequestError, match=message):
            await lite.compile(bytes(source), signature=key)


@pytest.mark.parametrize("device", ENGINES)
async def test_outputs_that_are_inputs_weights_or_each_other(lite, device):
    graph = (source := Model()).graph()
    x, w = graph.input("x", (4,)), graph.constant(np.float32([7, 8]))
    graph.give(y := graph.apply("NEG", [x]), x, w)
    graph.sign("only", {"x": x}, {"y": y, "again": y, "x": x, "w": w})
    result = await (await lite.compile(bytes(source), devices=[device])).run(X)
    assert_matches(result, {"y": -X["x"], "again": -X["x"], "x": X["x"], "w": np.float32([7, 8])})


async def test_strings(lite):
    graph = (source := Model()).graph()
    words = graph.input("words", (3,), "string")
    graph.give(y=graph.apply("GATHER", [words, graph.input("i", (2,), "int32")], graph.tensor((2,), "string")))
    model = await lite.compile(bytes(source), devices=ENGINES)
    assert (await model.run({"words": ["", "b", "na\u00efve\0"], "i": [2, 0]}))["y"].tolist() == ["na\u00efve\0", ""]


async def test_if_and_while_stay_whole_and_a_runaway_loop_ends(lite):
    model = await lite.compile(bytes(looping()), devices=ENGINES, placement=lambda op: ENGINES[op.type == "SUB"])
    assert layout(model) == [("litert", ["WHILE"]), ("openvino", ["SUB"])]
    with pytest.raises(DeadlineMissedError):
        await model.run({"x": [3], "n": 2**31 - 1}, loop_timeout=0.05)
    for turns, value in (0, 2), (3, -13):
        assert (await model.run({"x": [3], "n": turns}))["y"].tolist() == [value]


async def test_an_old_device_gets_only_what_its_level_allows(lite):
    with pytest.raises(UnsupportedError, match="too new for old at level L1: needs L4 for int8"):
        await lite.compile(bytes(quantised()), devices=["old"])
    assert where(await (await lite.compile(bytes(chain("NEG")), devices=["old"])).run(X)) == ["old"]


async def test_fallback_and_the_cache(lite):
    for is_warm in False, True:
        model = await lite.compile(bytes(chain("ABS", "NEG")), devices=ENGINES, placement=alternating(*ENGINES))
        assert [step.from_cache for step in model.plan.steps] == [is_warm] * 2
        assert (await model.run(X))["y"].tolist() == [-1, -2, -3, -4]
    model = await lite.compile(bytes(chain("NEG")), devices=["broken", "onnxruntime", "litert"])
    assert where(await model.run(X)) == ["litert"] and "'broken'" in model.plan.failures[0]


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (RELU, {"devices": ["litert"]}, UnsupportedError, "no device takes ONNX models; tried litert"),
        (RELU, {"signature": "a"}, InvalidRequestError, "only TFLite models have signatures"),
        (None, {"devices": ["onnxruntime"]}, UnsupportedError, "no device takes TFLite .* allow the driver 'litert'"),
        (None, {"placement": lambda _: "onnxruntime"}, UnsupportedError, "onnxruntime, which takes no TFLite"),
        (None, {"max_batch": 2}, InvalidRequestError, "not batched"),
    ],
)
async def test_refusals(lite, model, options, error, message):
    with pytest.raises(error, match=message):
        await lite.compile(model or bytes(chain("NEG")), **options)


# It claims nothing. It is made only if it gets the option "mode".
DELEGATE = """
#include <stdlib.h>
#include <string.h>
static int prepare(void *context, void *delegate) { return 0; }
void *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    if (count != 1 || strcmp(keys[0], "mode")) { report("give a mode"); return NULL; }
    void **fields = calloc(16, sizeof(void *));
    fields[1] = prepare;
    return fields;
}
void tflite_plugin_destroy_delegate(void *delegate) { free(delegate); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
async def test_a_delegate_gets_its_options_and_no_operation_that_it_leaves(tmp_path):
    library = tmp_path / "delegate.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DELEGATE, text=True, check=True)
    with pytest.raises(UnsupportedError, match="give a mode"):
        await nnsched.Runtime([Device("litert", delegate=library)]).start()
    async with nnsched.Runtime([Device("litert", delegate=library, delegate_options={"mode": 1})]) as runtime:
        assert runtime.devices["litert"].type == "accelerator"
        with pytest.raises(UnsupportedError, match="no device runs NEG"):
            await runtime.compile(bytes(chain("NEG")))


@pytest.mark.parametrize(("has_delegate", "blamed"), [(True, nnsched.DeviceLostError), (False, RuntimeError)])
def test_a_delegate_that_fails_is_the_devices_fault(has_delegate, blamed):
    interpreter = mock.MagicMock(**{"invoke.side_effect": RuntimeError("Node number 1 (EdgeTpu) failed to invoke.")})
    step = litert_driver._Step(interpreter, nnsched.driver.CacheFiles(), has_delegate=has_delegate)
    with pytest.raises(blamed, match="failed to invoke"):
        step.execute([], [])
