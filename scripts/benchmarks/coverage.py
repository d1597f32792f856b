"""How much of ONNX runs: the node cases of its backend test suite, through the public interface.

The cases that fail, with onnx 1.24 and ONNX Runtime 1.32:

- 44 round beyond the case's tolerance, mostly near zero: `LogSoftmax`, `SoftmaxCrossEntropyLoss`, `DFT`, `STFT`,
  `Attention` in float16, and a gated GELU.
- 10 draw other random numbers: `Bernoulli`, and `Dropout` in training.
- 9 are of `ImageDecoder`, for which `reference` needs Pillow.
- 6 are loaded by ONNX Runtime, which then rejects their data: a grouped matrix product of nothing, `Attention`,
  `ConvInteger`, `MaxUnpool`, and `ReduceMax` of no booleans.
- 5 get other values or sizes from it: the masked scores of a causal `Attention`, and a dilated `AveragePool`.
"""

import collections
import warnings
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import nnsched
from benchmarks.harness import remark, report


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [_plain(each) for each in value] if isinstance(value, list) else value


def _compare(given: Any, expected: Any, rtol: float, atol: float) -> None:
    """As the suite's own runner does."""
    if isinstance(expected, list):
        assert isinstance(given, list) and len(given) == len(expected), "another length"
        for pair in zip(given, expected, strict=True):
            _compare(*pair, rtol, atol)
    elif expected is None:
        assert given is None, "not empty"
    elif (expected := np.asarray(expected)).dtype.kind in "OU":
        assert given.tolist() == expected.tolist(), "other strings"
    else:
        assert (given.dtype, given.shape) == (expected.dtype, expected.shape), "another type or shape"
        if expected.dtype.type.__module__ != "numpy":
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
            given, expected = given.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_allclose(given, expected, rtol, atol)


async def _run(runtime: nnsched.Runtime, case: Any) -> set[str]:
    """The devices that ran it."""
    model = await runtime.compile(case.model, timeout=60)
    try:
        for inputs, outputs in case.data_sets:
            result = await model.run(dict(zip(model.inputs, map(_plain, inputs), strict=True)), timeout=60)
            _compare(list(result.values()), _plain(list(outputs)), case.rtol, case.atol)
    finally:
        await model.aclose()
    return {step.device for step in result.timing.steps}


async def node_cases() -> None:
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    failures, on_engine = collections.defaultdict(list), 0
    async with nnsched.Runtime(["onnxruntime", "reference"], cache_dir=None) as runtime:
        for case in cases:
            try:
                on_engine += await _run(runtime, case) == {"onnxruntime"}
            except (nnsched.Error, AssertionError) as error:
                failures[type(error).__name__].append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    passed = len(cases) - sum(map(len, failures.values()))
    report("node cases passed", passed, f"of {len(cases)}", at_least=2140, unit="")
    report("those wholly on ONNX Runtime", on_engine, f"of {passed}", at_least=1600, unit="")
    for kind, lines in failures.items():
        for line in lines:
            remark(f"{kind}, {line}")


BENCHMARKS = (node_cases,)
