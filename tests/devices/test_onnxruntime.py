"""What only ONNX Runtime has: its own format, libraries of custom operations, and session options."""

import os
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import nnsched
import real_models
from nnsched import Device, InvalidModelError, InvalidRequestError, UnsupportedError
from tests.api.test_edges import SCALED
from tests.api.test_real_models import minilm_inputs, silero_inputs
from tests.graphs import RELU, X, assert_matches, parse, plain_run, where


def converted(model, folder):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(path := folder / "model.ort"), 3
    onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, settings)
    return path


@pytest.mark.parametrize(
    ("fetch", "inputs_of"), [(real_models.minilm_int8, minilm_inputs), (real_models.silero_vad, silero_inputs)]
)
async def test_an_ort_file_runs_whole(runtime, tmp_path, fetch, inputs_of):
    path, inputs = converted(fetch(), tmp_path), inputs_of(np.random.default_rng(0))
    original = await runtime.compile(fetch())
    for given in path, path, path.read_bytes():
        model = await runtime.compile(given)
        assert dict(model.inputs) == dict(original.inputs)
        assert_matches(result := await model.run(inputs), plain_run(path, inputs))
        assert where(result) == ["onnxruntime"]
        await model.aclose()
    await original.aclose()


async def test_an_ort_file_with_a_default(runtime, tmp_path):
    model = await runtime.compile(converted(SCALED, tmp_path), overridable=["k"])
    assert [(await model.run({"x": [1], **given}))["y"].item() for given in ({}, {"k": [3]})] == [-2, -3]


async def test_what_an_ort_file_cannot_do(runtime, tmp_path):
    source = converted(RELU, tmp_path).read_bytes()
    with pytest.raises(UnsupportedError, match="allow the driver 'onnxruntime'"):
        await runtime.compile(source, devices=["openvino"])
    with pytest.raises(InvalidRequestError, match="not batched"):
        await runtime.compile(source, max_batch=2)
    with pytest.raises(InvalidModelError, match="truncated or damaged"):
        await runtime.compile(source[: len(source) // 2])


async def test_custom_operations(runtime):
    with mock.patch.dict(os.environ):  # importing it sets a variable that would slow down every later subprocess
        extensions = pytest.importorskip("onnxruntime_extensions")
    proto = parse(
        "(string[N] x) => (string[N] y, int64[N] n) { y = ai.onnx.contrib.StringUpper(x) "
        "m = ai.onnx.contrib.StringLength(y)  n = Neg(m) }",
        domains=', "ai.onnx.contrib": 1',
    )
    with pytest.raises(UnsupportedError, match="no device runs ai.onnx.contrib.StringUpper"):
        await runtime.compile(proto)
    async with nnsched.Runtime([Device("onnxruntime", custom_ops=[extensions.get_library_path()])]) as extended:
        for _ in "cold", "warm":
            result = await (await extended.compile(proto)).run({"x": ["ab", "cde"]})
            assert (result["y"].tolist(), result["n"].tolist()) == (["AB", "CDE"], [-2, -3])


async def test_session_options_reach_the_engine_and_the_cache():
    """The engine drops one of these two roundings, unless it is told not to."""
    proto = parse(
        """(float[4] x) => (float[4] y) { a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)
        c = QuantizeLinear(b, t, z)  y = DequantizeLinear(c, t, z) }""",
        s=np.float32(3),
        t=np.float32(1),
        z=np.int8(0),
    )
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    keeping = {
        "session.disable_double_qdq_remover": True,
        "graph_optimization_level": level,
        "enable_mem_pattern": False,
    }
    once, twice = [-1, 2, -3, 4], [0, 3, -3, 3]
    for options, expected in ({}, once), (keeping, twice), ({"graph_optimization_level": "ORT_DISABLE_ALL"}, twice):
        async with nnsched.Runtime([Device("onnxruntime", session_options=options)]) as runtime:
            assert (await (await runtime.compile(proto)).run(X))["y"].tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"session_options": {"intra_op_num_threads": 8}}, "'intra_op_num_threads': the scheduler deals out the cores"),
        ({"session_options": {"session.intra_op.allow_spinning": 0}}, "the scheduler deals out the cores"),
        ({"session_options": {"optimized_model_filepath": "x"}}, "see cache_dir="),
        ({"session_options": {"enable_mem_patern": 0}}, "expected one of .*enable_mem_pattern"),
        ({"session_options": {"graph_optimization_level": "most"}}, "'most', which it cannot be"),
        ({"custom_ops": ["missing.so"]}, "cannot load the custom_ops .*missing.so"),
    ],
)
async def test_options_that_are_refused(options, message):
    with pytest.raises((InvalidRequestError, UnsupportedError), match=message):
        await nnsched.Runtime([Device("onnxruntime", **options)]).start()
