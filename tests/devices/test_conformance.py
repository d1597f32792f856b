"""Our drivers pass the kit, the kit fails bad ones, and the example package works once installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nnsched
from nnsched import Device, Level
from nnsched.conformance import Case, DriverTests
from tests.graphs import DOUBLE, X
from tests.tflite.building import chain


class TestOnnxRuntime(DriverTests):
    device = Device("onnxruntime")


class TestOpenVino(DriverTests):
    device = Device("openvino")


class TestLiteRt(DriverTests):
    device = Device("litert")
    cases = (
        Case("fixed", bytes(chain("NEG")), X, {"y": -X["x"]}),
        Case("resizable", bytes(chain("NEG", shape=(-1,))), X, {"y": -X["x"]}),
    )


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
        case = Case("Double", DOUBLE, X, {"y": 2 * X["x"]})
        with pytest.raises(AssertionError, match=message):
            test(DriverTests(), runtime, runtime.compile(DOUBLE), case)


def test_the_example_package(tmp_path):
    source = shutil.copytree(Path(__file__).parents[2] / "docs/example-driver", tmp_path / "source")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    shutil.copy(source / "test_median.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-m", "pytest", "-q", "test_median.py"]
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0 and "8 passed" in finished.stdout, finished.stdout
