"""Tests that every driver must pass. Its author runs them with pytest:

    class TestMine(nnsched.conformance.DriverTests):
        device = nnsched.Device("mine")

They go through a real runtime, so its checks of the contract apply too. A case that the driver declines is skipped.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx.parser
import pytest

import nnsched

__all__ = ["Case", "DriverTests"]


@dataclasses.dataclass(frozen=True)
class Case:
    """A `model` as `compile` takes it, some `inputs`, and the outputs `expected` of them."""

    name: str
    model: Any
    inputs: Mapping[str, Any]
    expected: Mapping[str, Any]


def _standard_cases() -> Iterator[Case]:
    x, z, w = np.random.default_rng(0).standard_normal((3, 160, 160), np.float32)
    xyz = "(float[160, 160] x, float[160, 160] z) => (float[160, 160] y)"
    xy, free = "(float[160, 160] x) => (float[160, 160] y)", "(float[N, M] x) => (float[N, M] y)"
    branches = "then_branch = t() => (float[160, 160] a) { a = Relu(x) }, else_branch = e() => (float[160, 160] b) { b = Neg(x) }"  # noqa: E501
    words, counts = np.array(["", "na\u00efve", "end\0"], object), np.arange(6)
    for name, text, inputs, expected in (
        ("Relu", f"{xy} {{ y = Relu(x) }}", {"x": x}, [np.maximum(x, 0)]),
        ("two inputs", f"{xyz} {{ y = Sub(x, z) }}", {"x": x, "z": z}, [x - z]),
        ("one input twice", f"{xy} {{ y = Add(x, x) }}", {"x": x}, [x + x]),
        ("large weights", f"{xy} {{ y = MatMul(x, w) }}", {"x": x}, [x @ w]),
        ("nothing to do", f"{xy} {{ y = Identity(x) }}", {"x": x}, [x]),
        ("two outputs", f"{xy[:-1]}, float[160, 160] v) {{ v = Neg(x) y = Relu(v) }}", {"x": x}, [-x * (x < 0), -x]),
        ("a scalar", "(float x) => (float y) { y = Neg(x) }", {"x": x[0, 0]}, [-x[0, 0]]),
        ("integers", "(int64[6] x) => (int64[6] y) { y = Add(x, x) }", {"x": counts}, [2 * counts]),
        ("free sizes", f"{free} {{ y = Relu(x) }}", {"x": x}, [np.maximum(x, 0)]),
        ("no elements", f"{free} {{ y = Relu(x) }}", {"x": x[:0]}, [x[:0]]),
        ("a size from the data", "(float[160, 160] x) => (int64[2, N] y) { y = NonZero(x) }", {"x": x * (x > 0)}, [np.array(np.nonzero(x > 0))]),  # noqa: E501
        ("If", f"(float[160, 160] x, bool c) => (float[160, 160] y) {{ y = If(c) <{branches}> }}", {"x": x, "c": np.False_}, [-x]),  # noqa: E501
        ("strings", "(string[3] x) => (string[3] y) { y = Identity(x) }", {"x": words}, [words]),
    ):  # fmt: skip
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> case {text}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
        yield Case(name, model, inputs, dict(zip(("y", "v"), expected, strict=False)))


class DriverTests:
    """Set `device`. Add `cases` for what the standard ones leave out, such as operations of your own."""

    device: ClassVar[nnsched.Device]
    cases: ClassVar[Sequence[Case]] = ()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Gives each case to the tests that take one."""
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", [*_standard_cases(), *self.cases], ids=lambda case: case.name, scope="class")

    @pytest.fixture(scope="class")
    @classmethod
    def driven(cls) -> Iterator[nnsched.BlockingRuntime]:
        """A runtime with only this device, and no cache."""
        with nnsched.BlockingRuntime([cls.device], cache_dir=None) as runtime:
            yield runtime

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, driven: nnsched.BlockingRuntime, case: Case) -> Iterator[Any]:
        """The case's model. What the driver says that it supports, it must prepare."""
        if (compiled := _compile(driven, case)) is None:
            pytest.skip("the driver declines it")
        yield compiled
        compiled.close()

    def test_it_supports_some_case(self, driven: nnsched.BlockingRuntime) -> None:
        """Or the other tests would say nothing."""
        assert any(_compile(driven, case) for case in (*self.cases, *_standard_cases())), "add `cases` that it runs"

    def test_results_are_right_and_stay_so(self, model: Any, case: Case) -> None:
        """From the third run on, every output is offered in place."""
        for result in [model.run(case.inputs) for _ in range(4)]:
            _check(result, case)

    def test_inputs_are_not_written(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """They are the caller's own memory."""
        shared = {name: _shared(driven, np.asarray(value)) for name, value in case.inputs.items()}
        _check(model.run(shared), case)
        for name, value in case.inputs.items():
            np.testing.assert_array_equal(shared[name], value, f"input {name!r} was changed")

    def test_an_offer_is_filled_only_by_its_own_run(
        self, driven: nnsched.BlockingRuntime, model: Any, case: Case
    ) -> None:
        """A driver must not keep one, and write to it later."""
        into = {name: _shared(driven, np.zeros_like(each)) for name, each in _numeric(case.expected).items()}
        for _ in range(3):
            _check(model.run(case.inputs, into=into), case)
        for target in into.values():
            target[...] = 0
        _check(model.run(case.inputs), case)
        assert not any(target.any() for target in into.values()), "an earlier run's output was written again"

    def test_an_abort_does_not_reach_the_next_run(self, model: Any, case: Case) -> None:
        """Nor does a cancellation harm a driver that cannot abort."""
        for _ in range(10):
            model.submit(case.inputs).cancel()
            _check(model.run(case.inputs), case)

    def test_device_buffers(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """In the device's memory if it allocates any."""
        inputs, into = dict(case.inputs), {}
        for name, value in _numeric(case.inputs).items():
            inputs[name] = driven.device_buffer(model.inputs[name], shape=np.shape(value))
            inputs[name].write(value)
            np.testing.assert_array_equal(inputs[name].read(), value)
        for name, value in _numeric(case.expected).items():
            into[name] = driven.device_buffer(model.outputs[name], shape=np.shape(value))
        for _ in range(2):
            _check({**model.run(inputs, into=into), **{name: buffer.read() for name, buffer in into.items()}}, case)

    def test_another_process_prepares_from_the_cache(self, tmp_path: Path) -> None:
        """With every option that a compile may pass on."""
        options = {"priority": nnsched.Priority.HIGH, "preference": nnsched.Preference.LOW_POWER, "timeout": 600}
        for _ in "cold", "warm":
            with nnsched.BlockingRuntime([self.device], cache_dir=tmp_path) as runtime:
                for case in (*_standard_cases(), *self.cases):
                    if compiled := _compile(runtime, case, **options):
                        _check(compiled.run(case.inputs), case)


def _compile(runtime: nnsched.BlockingRuntime, case: Case, **options: Any) -> Any:
    try:
        return runtime.compile(case.model, **options)
    except nnsched.UnsupportedError:
        return None


def _numeric(values: Mapping[str, Any]) -> dict[str, Any]:
    arrays = np.ndarray | np.generic
    return {name: value for name, value in values.items() if isinstance(value, arrays) and value.dtype.kind not in "OU"}


def _shared(runtime: nnsched.BlockingRuntime, array: Any) -> Any:
    if array.dtype.kind in "OU":
        return array.copy()
    copy = runtime.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _check(result: Mapping[str, Any], case: Case) -> None:
    for name, expected in case.expected.items():
        if name in _numeric(case.expected) and expected.dtype.kind == "f":
            np.testing.assert_allclose(result[name], expected, rtol=1e-3, atol=1e-4, err_msg=name, strict=True)
        else:
            np.testing.assert_equal(result[name], expected, err_msg=name)
