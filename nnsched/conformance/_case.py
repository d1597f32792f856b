"""A case, and whether a result is right for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

import nnsched
from nnsched._compiling.agreement import ATOL, REDUCED, RTOL


@dataclasses.dataclass(frozen=True)
class Case:
    """A `model` as `compile` takes it, some `inputs`, and the outputs `expected` of them."""

    name: str
    model: Any
    inputs: Mapping[str, Any]
    expected: Mapping[str, Any]


class Judge:
    """Holds one compiled model to its device's word: the tolerance that it declares, or else what it calls inexact."""

    def __init__(self, runtime: nnsched.BlockingRuntime, model: Any) -> None:
        (device,) = runtime.devices.values()
        is_inexact = any(step.inexact for step in model.plan.steps)
        self._for_integers = device.tolerance or 0.0
        self._for_floats = device.tolerance or (REDUCED if is_inexact else 0.0)
        self._model = model

    def run(self, case: Case) -> None:
        self.check(self._model.run(case.inputs), case)

    def check(self, result: Mapping[str, Any], case: Case) -> None:
        for name, expected in case.expected.items():
            given, subject = result[name], f"output {name!r} of the case {case.name!r}"
            if is_numeric(given) and not is_numeric(expected):  # a list
                expected = np.asarray(expected, given.dtype)
            if is_numeric(expected) and expected.dtype.kind == "f":
                room = ATOL + self._for_floats * _largest(expected)
                np.testing.assert_allclose(given, expected, rtol=RTOL, atol=room, err_msg=subject, strict=True)
            elif is_numeric(expected) and expected.dtype.kind in "iu" and self._for_integers:
                room = self._for_integers * _largest(expected)
                np.testing.assert_allclose(given, expected, rtol=0, atol=room, err_msg=subject, strict=True)
            else:
                np.testing.assert_equal(given, expected, err_msg=subject)


def _largest(array: Any) -> float:
    return float(np.abs(np.asarray(array, np.float64)[np.isfinite(array)]).max(initial=0))


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OU"


def numeric(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if is_numeric(value)}
