"""OpenVINO's other targets. With none at hand, its CPU answers to their names."""

import types
from unittest import mock

import numpy as np
import openvino as ov
import pytest

from nnsched import DeviceLostError, driver
from nnsched_devices.openvino import OpenVinoDriver
from tests.graphs import RELU

PROPERTIES = {
    "GPU.0": {
        "DEVICE_ARCHITECTURE": "GPU: vendor=0x8086 arch=v12.0.0",
        "DEVICE_PCI_INFO": types.SimpleNamespace(domain=0, bus=59, device=2, function=0),
        "GPU_DEVICE_TOTAL_MEM_SIZE": 8 << 30,
    },
    "GPU.1": {"DEVICE_ARCHITECTURE": "GPU: vendor=0x10de arch=v8.6.0"},
    "NPU": {},
}


@pytest.fixture(autouse=True)
def core(monkeypatch):
    real = ov.Core()
    core = mock.Mock(wraps=real, available_devices=["CPU", *PROPERTIES])
    core.get_property = lambda target, name: PROPERTIES[target].get(name, PROPERTIES[target])
    core.compile_model = lambda model, target, config=None: real.compile_model(model, "CPU")
    monkeypatch.setattr(ov, "Core", lambda: core)
    monkeypatch.setattr("nnsched_devices.openvino._DEVICE_FILES", ["/dev/null"])
    return core


def test_gpu_means_the_first_and_only_intels_are_offered():
    assert OpenVinoDriver("GPU").describe().hardware == "0000:3b:02.0"
    assert OpenVinoDriver("GPU.1").describe().type == "gpu"
    assert list(OpenVinoDriver.discover()) == ["openvino", "openvino-gpu.0", "openvino-npu"]


def test_a_gpu_declares_part_of_its_memory_or_what_it_is_told():
    assert [OpenVinoDriver(each).describe().memory for each in ("GPU", "GPU.1", "CPU")] == [6 << 30, None, None]
    assert OpenVinoDriver("GPU", memory=5).describe().memory == 5


def test_the_npu_says_that_it_rounds_everything():
    model = types.SimpleNamespace(hazards=[frozenset(), {driver.Hazard.TIES}])
    assert OpenVinoDriver("NPU").inexact_operations(model) == [driver.Hazard.ROUNDING, driver.Hazard.TIES]
    assert OpenVinoDriver("GPU").inexact_operations(model) == [None, driver.Hazard.TIES]


@pytest.mark.parametrize(
    ("words", "sticks", "blamed"),
    [
        ("clFlush, error code: -5 CL_OUT_OF_RESOURCES", False, DeviceLostError),
        ("L0 zeFenceHostSynchronize result: ZE_RESULT_ERROR_DEVICE_LOST", True, DeviceLostError),
        ("words that nobody has seen", True, DeviceLostError),
        ("Argument shapes are inconsistent", False, RuntimeError),
    ],
)
def test_who_is_blamed_for_an_error(core, monkeypatch, words, sticks, blamed):
    device, fail = OpenVinoDriver("GPU"), mock.Mock(side_effect=RuntimeError(words))
    x, y = (driver.ValueInfo(name, np.dtype("f"), ("N",)) for name in "xy")
    model = driver.StepModel(graph=RELU.SerializeToString(), weights=memoryview(b"0"), inputs=(x,), outputs=(y,))
    step = device.prepare(model, driver.PrepareOptions())
    monkeypatch.setattr(ov.InferRequest, "set_input_tensor", fail)
    if sticks:
        core.compile_model = fail
    with pytest.raises(blamed, match=words):
        step.execute([np.ones(2, "f")], [None])
    assert device.status() == ("offline" if sticks else "available")
