"""Our drivers pass the kit, the kit fails bad ones, and the example package works once installed."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnsched
from nnsched import Device, Level
from nnsched.conformance import Case, DriverTests
from nnsched.conformance._onnx_cases import hard_cases, standard_cases
from tests.flawed_drivers import Half
from tests.graphs import CUSTOM, DOUBLE, X, parse
from tests.model.tflite.building import Model, chain


class TestOnnxRuntime(DriverTests):
    device = Device("onnxruntime")


class TestOpenVino(DriverTests):
    device = Device("openvino")


def adding(size):
    graph = (source := Model()).graph()
    graph.give(y=graph.apply("ADD", [graph.input("a", (-1,)), graph.input("b", (-1,))]))
    a, b = np.random.default_rng(size).random((2, size), np.float32)
    return Case(str(size), bytes(source), {"a": a, "b": b}, {"y": a + b})


class TestLiteRt(DriverTests):
    device = Device("litert")
    cases = (
        Case("fixed", bytes(chain("NEG")), X, {"y": -X["x"]}),
        Case("resizable", bytes(chain("NEG", shape=(-1,))), X, {"y": -X["x"]}),
    )
    sized_cases = tuple(map(adding, (1, 4, 200_000)))
    rejected_inputs = tuple({"a": np.ones(size, "f"), "b": np.ones(3, "f")} for size in (2, 4, 999))


class TestReference(DriverTests):
    device = Device("reference")


class TestSimulated(DriverTests):
    device = Device("simulated")


class TestSimulatedAtTheLowestLevel(DriverTests):
    device = Device("simulated", level=Level.L1)


@pytest.mark.parametrize(
    ("act", "test", "message"),
    [
        ("write the input", DriverTests.test_inputs_are_not_written, "input 'x' was changed"),
        ("keep the offer", DriverTests.test_an_offer_is_filled_only_by_its_own_run, "written again"),
    ],
)
def test_the_kit_fails_a_bad_driver(act, test, message):
    with nnsched.BlockingRuntime([Device("scripted", act=act, kind="other")]) as runtime:
        large = parse("(float[2048] x) => (float[2048] y) { y = com.example.Double(x) }", domains=CUSTOM)
        case = Case("Double", large, {"x": np.ones(2048, np.float32)}, {"y": np.full(2048, 2, np.float32)})
        with pytest.raises(AssertionError, match=message):
            test(DriverTests(), runtime, runtime.compile(large), case)


def test_the_kit_fails_a_driver_that_wrongly_says_that_it_survives_errors():
    class Tests(DriverTests):
        sized_cases = (Case("Double", DOUBLE, X, {"y": 2 * X["x"]}),)
        rejected_inputs = ({"x": np.ones(4, "f")},)

    device = Device("scripted", act="wrongly survive", kind="other")
    with nnsched.BlockingRuntime([device]) as runtime, pytest.raises(AssertionError, match="Not equal"):
        Tests().test_a_good_request_after_a_rejected_one(runtime, runtime.compile(DOUBLE))


def test_the_kit_fails_a_driver_that_is_inexact_and_does_not_say_so():
    case = next(case for case in hard_cases() if case.name == "Div near the ends of int32")
    with nnsched.BlockingRuntime([Device("silent")]) as runtime, pytest.raises(AssertionError, match="not equal"):
        DriverTests().test_it_is_exact_or_says_that_it_is_not(runtime, case)


def test_the_kit_judges_a_float16_device_by_what_it_declares():
    case = next(case for case in standard_cases() if case.name == "large weights")
    # With no tolerance it calls its operations inexact, and gets 5%.
    verdicts = {(0.01, 1): True, (0.01, 1.03): False, (1e-6, 1): False, (None, 1.03): True, (None, 1.1): False}
    for (tolerance, off), passes in verdicts.items():
        with (
            nnsched.BlockingRuntime([Device(Half, tolerance=tolerance, off=off)], cache_dir=None) as runtime,
            contextlib.nullcontext() if passes else pytest.raises(AssertionError, match="Not equal"),
        ):
            DriverTests().test_results_are_right_and_stay_so(runtime, runtime.compile(case.model), case)


def test_the_example_package(tmp_path):
    source = shutil.copytree(Path(__file__).parents[2] / "docs/example-driver", tmp_path / "source")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    shutil.copy(source / "test_median.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-m", "pytest", "-q", "test_median.py"]
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0 and "8 passed" in finished.stdout, finished.stdout
