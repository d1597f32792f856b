"""ONNX Runtime's other providers. With no GPU at hand, its answers about them are made up."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import nnsched
from nnsched import Device, DeviceLostError, UnsupportedError, driver
from nnsched_devices import _ort_providers as providers
from nnsched_devices import onnxruntime as ort_driver
from tests.graphs import RELU

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(providers, "count_gpus", lambda: 2)
    monkeypatch.setattr(providers, "is_exclusive", lambda index: index == 1)
    monkeypatch.setattr(providers, "total_memory", lambda index: 8 << 30)
    monkeypatch.setattr(providers, "pci_address", lambda index: f"0000:0{index}:00.0")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, TENSORRT, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session := mock.Mock())
    return session


def test_two_gpus_are_two_devices_and_use_no_tf32(two_gpus):
    two_gpus.return_value.get_providers.return_value = [CUDA, "CPUExecutionProvider"]
    found = ort_driver.OnnxRuntimeDriver.discover()
    assert list(found) == ["onnxruntime", "onnxruntime-cuda0", "onnxruntime-cuda1"]
    description = ort_driver.OnnxRuntimeDriver(**found["onnxruntime-cuda1"]).describe()
    assert (description.type, description.hardware, description.exclusive) == ("gpu", "0000:01:00.0", True)
    options = {"device_id": "1", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert two_gpus.call_args.kwargs["providers"] == [(CUDA, options)]
    assert (description.memory, ort_driver.OnnxRuntimeDriver(CUDA, memory=5).describe().memory) == (6 << 30, 5)
    with pytest.raises(UnsupportedError, match="finds 2 devices"):
        ort_driver.OnnxRuntimeDriver(CUDA, 2)


def test_tensorrt_uses_no_tf32(two_gpus, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    two_gpus.return_value.get_providers.return_value = [TENSORRT]
    ort_driver.OnnxRuntimeDriver(TENSORRT)
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


@pytest.mark.parametrize(
    ("words", "sticks", "blamed"),
    [
        ("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer", False, DeviceLostError),
        ("CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED", False, DeviceLostError),
        ("CUDA failure 700: an illegal memory access was encountered", True, DeviceLostError),
        ("words that nobody has seen", True, DeviceLostError),
        ("Reshape node. Name:'CudnnRNN' The input tensor cannot be reshaped", False, RuntimeError),
    ],
)
def test_who_is_blamed_for_an_error_on_a_gpu(two_gpus, words, sticks, blamed):
    session, error = two_gpus.return_value, RuntimeError(words)
    session.get_providers.return_value = [CUDA]
    device = ort_driver.OnnxRuntimeDriver(CUDA)
    step = device.prepare(
        driver.StepModel(graph=b"", weights=memoryview(b"0"), inputs=(), outputs=()), driver.PrepareOptions()
    )
    session.run.side_effect = [error, *[error if sticks else [np.float32([0, 0, 1, 2])]] * 2]
    with pytest.raises(blamed, match=words):
        step.execute([], [])
    assert device.status() == ("offline" if sticks else "available")


def test_a_provider_that_fails_to_start_never_runs_on_the_cpu(two_gpus):
    two_gpus.return_value.get_providers.return_value = ["CPUExecutionProvider"]
    assert list(ort_driver.OnnxRuntimeDriver.discover()) == ["onnxruntime"]
    with pytest.raises(UnsupportedError, match=f"cannot use {CUDA}"):
        ort_driver.OnnxRuntimeDriver(CUDA)


def test_a_plug_in_is_found_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_toy.py").write_text(
        "get_library_path = lambda: 'toy.so'\nget_ep_names = lambda: ['Toy']"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", register := mock.Mock())
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: [mock.Mock(ep_name=name) for name in ("Toy", "Other")])
    assert [each.ep_name for each in providers._plugged_devices.__wrapped__()] == ["Toy"]
    register.assert_any_call("onnxruntime_ep_toy", "toy.so")


async def test_an_operation_that_a_provider_hands_back_is_not_supported():
    """Azure's provider comes with every build, and has no kernels."""
    async with nnsched.Runtime([Device("onnxruntime", provider="AzureExecutionProvider")]) as runtime:
        with pytest.raises(UnsupportedError, match="no device runs Relu"):
            await runtime.compile(RELU)


async def test_two_builds_that_share_their_files_are_named(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime").symlink_to(Path(onnxruntime.__file__).parent)
    for name, folder in [("onnxruntime",) * 2, ("onnxruntime-gpu", "onnxruntime"), ("onnxruntime-genai", "genai")]:
        (info := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{folder}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    advice = "`pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
    with pytest.warns(RuntimeWarning, match=advice) as warned:
        async with nnsched.Runtime(["onnxruntime", Device("onnxruntime", name="second")]):
            assert len(warned) == 1
    with pytest.raises(UnsupportedError, match=f"no provider 'CUDAExecutionProvider'.*{advice}"):
        await nnsched.Runtime([Device("onnxruntime", provider=CUDA)]).start()


@pytest.mark.parametrize(
    "options",
    [
        {"provider": CUDA, "provider_options": {"enable_cuda_graph": True}},
        {"provider": TENSORRT, "provider_options": {"trt_cuda_graph_enable": "1"}},
        {"provider": "WebGpuExecutionProvider", "provider_options": {"enableGraphCapture": 1}},
        {"session_options": {"ep.webgpuexecutionprovider.enableGraphCapture": "1"}},
    ],
)
def test_graph_capture_is_refused(two_gpus, options):
    with pytest.raises(nnsched.InvalidRequestError, match="would get that answer again"):
        ort_driver.OnnxRuntimeDriver(**options)
    two_gpus.return_value.get_providers.return_value = [CUDA]
    ort_driver.OnnxRuntimeDriver(CUDA, provider_options={"enable_cuda_graph": False})


def test_a_plug_in_that_builds_engines_is_no_default(monkeypatch):
    names = "NvTensorRTRTXExecutionProvider", "WebGpuExecutionProvider", "QNNExecutionProvider"
    monkeypatch.setattr(providers, "_plugged_devices", lambda: [mock.Mock(ep_name=name) for name in names])
    assert providers.default_providers() == ["WebGpuExecutionProvider"]


def test_trimming_names_the_gpus_arena(two_gpus):
    (session := two_gpus.return_value).get_providers.return_value = [CUDA]
    output = driver.ValueInfo("y", np.dtype("f"), ())
    model = driver.StepModel(graph=b"", weights=memoryview(b"0"), inputs=(), outputs=(output,))
    ort_driver.OnnxRuntimeDriver(CUDA, 1).prepare(model, driver.PrepareOptions()).trim()
    _, options = session.run_with_iobinding.call_args.args
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0;gpu:1"
