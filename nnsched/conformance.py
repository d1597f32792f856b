"""Tests that every driver must pass. Its author runs them with pytest:

    class TestMine(nnsched.conformance.DriverTests):
        device = nnsched.Device("mine")

They go through a real runtime, so its checks of the contract apply too. A case that the driver declines is skipped,
and so is one of the hard cases, of large integers and of ties, that it says is inexact.
"""

import contextlib
import dataclasses
import itertools
import time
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
        yield Case(name, _parse(text, w=w), inputs, dict(zip(("y", "v"), expected, strict=False)))


def _hard_cases() -> Iterator[Case]:
    """Engines are known to differ on these. None overflows."""
    for dtype in map(np.dtype, ("int8", "uint8", "int32", "int64")):
        ends = np.iinfo(dtype)
        x = np.array([ends.max, ends.max - 1, ends.max - 7, ends.min + 9, ends.min + 1, 100], dtype)
        z = np.array([1, 3, 7, 7, 1, 60], dtype)
        quotient = np.sign(x) * (np.abs(x) // z)
        results = {"Sub": x - z, "Div": quotient, "Mod": x % z, "Min": np.minimum(x, x - z), "Equal": x == x - z}
        for kind, y in results.items():
            given = "bool" if kind == "Equal" else dtype.name
            second = z if kind in ("Sub", "Div", "Mod") else x - z
            text = f"({dtype}[6] x, {dtype}[6] z) => ({given}[6] y) {{ y = {kind}(x, z) }}"
            yield Case(f"{kind} near the ends of {dtype}", _parse(text), {"x": x, "z": second}, {"y": y})

    x = np.random.default_rng(0).integers(0, 3, (5, 70)).astype(np.float32)
    ranks, k = np.argsort(-x, axis=1, kind="stable")[:, :40], np.array([40])
    for name, text, y in (
        ("ArgMax", "(int64[5] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }", x.argmax(1)),
        ("ArgMin", "(int64[5] y) { y = ArgMin<axis = 1, keepdims = 0>(x) }", x.argmin(1)),
        ("TopK", "(int64[5, 40] y) { v, y = TopK(x, k) }", ranks),
    ):
        yield Case(f"ties in {name}", _parse(f"(float[5, 70] x) => {text}", k=k), {"x": x}, {"y": y})


def _scores(rows: int, *, other_rows: int | None = None) -> Case:
    """One model at any size: a reduction, and broadcasts of rows against weights. `other_rows` makes it invalid."""
    numbers = np.random.default_rng(0)
    w, mean, prior = (numbers.standard_normal(shape, np.float32) / 8 for shape in ((64, 64), (1, 24, 64), (1, 24)))
    text = """(float[N, 1, 64] x, float[M, 24] z) => (float[N, 24] y) {
        a = MatMul(x, w)  d = Sub(a, mean)  p = Mul(d, d)  s = ReduceSum<keepdims = 0>(p, axis)
        t = Sub(prior, s)  y = Add(t, z) }"""
    x, z = numbers.standard_normal((rows, 1, 64), np.float32), numbers.random((other_rows or rows, 24), np.float32)
    expected = {} if other_rows else {"y": prior - ((x @ w - mean) ** 2).sum(2) + z}
    return Case(
        f"{rows} rows", _parse(text, w=w, mean=mean, prior=prior, axis=np.array([2])), {"x": x, "z": z}, expected
    )


def _parse(text: str, **weights: Any) -> Any:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


class DriverTests:
    """Set `device`. Add `cases` for what the standard ones leave out, such as operations of your own.

    If the driver declines the model that is run at several sizes, give one of your own. `sized_cases` are of one model,
    at different sizes, the largest last. `rejected_inputs` are inputs that its engine refuses as it runs.
    """

    device: ClassVar[nnsched.Device]
    cases: ClassVar[Sequence[Case]] = ()
    sized_cases: ClassVar[Sequence[Case]] = [_scores(rows) for rows in (1, 4, 20_000)]
    rejected_inputs: ClassVar[Sequence[Mapping[str, Any]]] = [
        _scores(rows, other_rows=3).inputs for rows in (2, 4, 999)
    ]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Gives each case to the tests that take one."""
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", [*_standard_cases(), *self.cases], ids=lambda case: case.name, scope="class")
        if "hard_case" in metafunc.fixturenames:
            metafunc.parametrize("hard_case", list(_hard_cases()), ids=lambda case: case.name)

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

    @pytest.fixture(scope="class")
    @classmethod
    def resizable(cls, driven: nnsched.BlockingRuntime) -> Iterator[Any]:
        """The model of `sized_cases`."""
        if (compiled := _compile(driven, cls.sized_cases[0])) is None:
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
        earlier = [_numeric(model.run(case.inputs)) for _ in range(3)]  # each lies in the memory that was offered
        arrays = [array for result in earlier for array in result.values()]
        for array in arrays:
            array[...] = 0
        _check(model.run(case.inputs), case)
        assert not any(array.any() for array in arrays), "an earlier run's output was written again"

    def test_an_abort_does_not_reach_the_next_run(self, model: Any, case: Case) -> None:
        """Nor does a cancellation harm a driver that cannot abort."""
        for _ in range(10):
            model.submit(case.inputs).cancel()
            _check(model.run(case.inputs), case)

    def test_one_row_and_many(self, resizable: Any) -> None:
        """In every order."""
        for earlier, later in itertools.product(self.sized_cases, repeat=2):
            _check(resizable.run(earlier.inputs), earlier)
            _check(resizable.run(later.inputs), later)

    def test_a_good_request_after_an_aborted_one(self, resizable: Any) -> None:
        """Of any size, after one of any other. Each is cancelled a third of the way through its usual time."""
        seconds = [min(resizable.run(case.inputs).timing.total for _ in range(2)) for case in self.sized_cases]
        for before, (doomed, usual), after in itertools.product(
            self.sized_cases, zip(self.sized_cases, seconds, strict=True), self.sized_cases
        ):
            _check(resizable.run(before.inputs), before)
            execution = resizable.submit(doomed.inputs)
            time.sleep(usual / 3)  # no driver has to say when it is under way
            execution.cancel()
            _check(resizable.run(after.inputs), after)

    def test_a_good_request_after_a_rejected_one(self, resizable: Any) -> None:
        """Of any size, after one of any other."""
        for before, bad, after in itertools.product(self.sized_cases, self.rejected_inputs, self.sized_cases):
            _check(resizable.run(before.inputs), before)
            with pytest.raises(nnsched.ExecutionError):
                resizable.run(bad)
            _check(resizable.run(after.inputs), after)

    def test_it_is_exact_or_says_that_it_is_not(self, driven: nnsched.BlockingRuntime, hard_case: Case) -> None:
        """On integers near the ends of their range, and on ties. See `Driver.inexact_operations`."""
        if (model := _compile(driven, hard_case)) is None:
            pytest.skip("the driver declines it")
        with contextlib.closing(model):
            if any(step.inexact for step in model.plan.steps):
                pytest.skip("the driver says that it is inexact")
            _check(model.run(hard_case.inputs), hard_case)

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
