"""What is asked of every driver, whatever its formats."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import pytest

import nnsched
from nnsched.conformance._case import Case, Judge, numeric


class CommonTests:
    """A subclass has the fixtures `case`, and `model` for that case's model."""

    device: ClassVar[nnsched.Device]
    cases: ClassVar[Sequence[Case]] = ()

    @pytest.fixture(scope="class")
    @classmethod
    def driven(cls) -> Iterator[nnsched.BlockingRuntime]:
        """A runtime with only this device, and no cache."""
        with nnsched.BlockingRuntime([cls.device], cache_dir=None) as runtime:
            yield runtime

    def test_inputs_are_not_written(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """They are the caller's own memory."""
        shared = {name: _shared(driven, np.asarray(value)) for name, value in case.inputs.items()}
        Judge(driven, model).check(model.run(shared), case)
        for name, value in case.inputs.items():
            np.testing.assert_array_equal(shared[name], value, f"input {name!r} was changed")

    def test_an_offer_is_filled_only_by_its_own_run(
        self, driven: nnsched.BlockingRuntime, model: Any, case: Case
    ) -> None:
        """A driver must not keep one, and write to it later."""
        earlier = [numeric(model.run(case.inputs)) for _ in range(3)]  # each lies in the memory that was offered
        arrays = [array for result in earlier for array in result.values()]
        for array in arrays:
            array[...] = 0
        check_a_later_run(driven, model, case)
        assert not any(array.any() for array in arrays), "an earlier run's output was written again"

    def test_an_abort_does_not_reach_the_next_run(
        self, driven: nnsched.BlockingRuntime, model: Any, case: Case
    ) -> None:
        """Nor does a cancellation harm a driver that cannot abort."""
        for _ in range(10):
            model.submit(case.inputs).cancel()
            check_a_later_run(driven, model, case)


def keeps_state(model: Any) -> bool:
    return any(step.keeps_state for step in model.plan.steps)


def check_a_later_run(runtime: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
    """Of a model that keeps state, a case tells only what the first run gives."""
    result = model.run(case.inputs)
    if not keeps_state(model):
        Judge(runtime, model).check(result, case)


def _shared(runtime: nnsched.BlockingRuntime, array: Any) -> Any:
    if array.dtype.kind in "OU":
        return array.copy()
    copy = runtime.empty(array.shape, array.dtype)
    copy[...] = array
    return copy
