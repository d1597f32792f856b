"""The tests of a driver that runs operations of ONNX or TFLite."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

import nnsched
from nnsched.conformance._case import Case, Judge, numeric
from nnsched.conformance._common import CommonTests
from nnsched.conformance._onnx_cases import hard_cases, scores, standard_cases


class DriverTests(CommonTests):
    """Set `device`. Add `cases` for what the standard ones leave out, such as operations of your own.

    If the driver declines the model that is run at several sizes, give one of your own. `sized_cases` are of one model,
    at different sizes, the largest last. `rejected_inputs` are inputs that its engine refuses as it runs.

    That model is run at every pair of sizes, and after an aborted request and a rejected one. This tests the claim of
    `PreparedStep.survives_errors`.

    Some further cases, with large integers and with ties, test the claim of `Driver.inexact_operations`. One that the
    driver calls inexact is skipped, and so is any case that it declines.
    """

    sized_cases: ClassVar[Sequence[Case]] = [scores(rows) for rows in (1, 4, 20_000)]
    rejected_inputs: ClassVar[Sequence[Mapping[str, Any]]] = [scores(rows, other_rows=3).inputs for rows in (2, 4, 999)]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Gives each case to the tests that take one."""
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", [*standard_cases(), *self.cases], ids=lambda case: case.name, scope="class")
        if "hard_case" in metafunc.fixturenames:
            metafunc.parametrize("hard_case", list(hard_cases()), ids=lambda case: case.name)

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, driven: nnsched.BlockingRuntime, case: Case) -> Iterator[Any]:
        """The case's model. What the driver says that it supports, it must prepare."""
        compiled = _compile(driven, case)
        if compiled is None:
            pytest.skip("the driver declines it")
        yield compiled
        compiled.close()

    @pytest.fixture(scope="class")
    @classmethod
    def resizable(cls, driven: nnsched.BlockingRuntime) -> Iterator[Any]:
        """The model of `sized_cases`."""
        compiled = _compile(driven, cls.sized_cases[0])
        if compiled is None:
            pytest.skip("the driver declines it")
        yield compiled
        compiled.close()

    def test_it_supports_some_case(self, driven: nnsched.BlockingRuntime) -> None:
        """Or the other tests would say nothing."""
        assert any(_compile(driven, case) for case in (*self.cases, *standard_cases())), "add `cases` that it runs"

    def test_results_are_right_and_stay_so(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """From the third run on, every output is offered in place."""
        for result in [model.run(case.inputs) for _ in range(4)]:
            Judge(driven, model).check(result, case)

    def test_one_row_and_many(self, driven: nnsched.BlockingRuntime, resizable: Any) -> None:
        """In every order."""
        judge = Judge(driven, resizable)
        for earlier, later in itertools.product(self.sized_cases, repeat=2):
            judge.run(earlier)
            judge.run(later)

    def test_a_good_request_after_an_aborted_one(self, driven: nnsched.BlockingRuntime, resizable: Any) -> None:
        """Of any size, after one of any other. Each is cancelled a third of the way through its usual time."""
        judge = Judge(driven, resizable)
        seconds = [min(resizable.run(case.inputs).timing.total for _ in range(2)) for case in self.sized_cases]
        for before, (doomed, usual), after in itertools.product(
            self.sized_cases, zip(self.sized_cases, seconds, strict=True), self.sized_cases
        ):
            judge.run(before)
            execution = resizable.submit(doomed.inputs)
            time.sleep(usual / 3)  # no driver has to say when it is under way
            execution.cancel()
            judge.run(after)

    def test_a_good_request_after_a_rejected_one(self, driven: nnsched.BlockingRuntime, resizable: Any) -> None:
        """Of any size, after one of any other."""
        judge = Judge(driven, resizable)
        for before, bad, after in itertools.product(self.sized_cases, self.rejected_inputs, self.sized_cases):
            judge.run(before)
            with pytest.raises(nnsched.ExecutionError):
                resizable.run(bad)
            judge.run(after)

    def test_it_is_exact_or_says_that_it_is_not(self, driven: nnsched.BlockingRuntime, hard_case: Case) -> None:
        """On integers near the ends of their range, and on ties. See `Driver.inexact_operations`."""
        model = _compile(driven, hard_case)
        if model is None:
            pytest.skip("the driver declines it")
        with contextlib.closing(model):
            if any(step.inexact for step in model.plan.steps):
                pytest.skip("the driver says that it is inexact")
            Judge(driven, model).run(hard_case)

    def test_device_buffers(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """In the device's memory if it allocates any."""
        inputs, into = dict(case.inputs), {}
        for name, value in numeric(case.inputs).items():
            inputs[name] = driven.device_buffer(model.inputs[name], shape=np.shape(value))
            inputs[name].write(value)
            np.testing.assert_array_equal(inputs[name].read(), value)
        for name, value in numeric(case.expected).items():
            into[name] = driven.device_buffer(model.outputs[name], shape=np.shape(value))
        for _ in range(2):
            result = {**model.run(inputs, into=into), **{name: buffer.read() for name, buffer in into.items()}}
            Judge(driven, model).check(result, case)

    def test_another_process_prepares_from_the_cache(self, tmp_path: Path) -> None:
        """With every option that a compile may pass on."""
        options = {"priority": nnsched.Priority.HIGH, "preference": nnsched.Preference.LOW_POWER, "timeout": 600}
        for _ in "cold", "warm":
            with nnsched.BlockingRuntime([self.device], cache_dir=tmp_path) as runtime:
                for case in (*standard_cases(), *self.cases):
                    compiled = _compile(runtime, case, **options)
                    if compiled:
                        Judge(runtime, compiled).run(case)


def _compile(runtime: nnsched.BlockingRuntime, case: Case, **options: Any) -> Any:
    try:
        return runtime.compile(case.model, **options)
    except nnsched.UnsupportedError:
        return None
