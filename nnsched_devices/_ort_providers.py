"""ONNX Runtime's execution providers: which there are, and how to open a session on one.

Providers that compute on the CPU take their threads from the core budget. OpenVINO's defaults to the CPU and to full
precision, and `scripts/test-openvino-provider` tests it. TensorRT never uses TF32. WebGPU is not safe in threads, so a
compile holds up the jobs in its worker.
"""

import contextlib
import functools
import importlib
import math
import os
import pkgutil
import re
import threading
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnxruntime as ort

from nnsched import driver

from ._cuda import count_gpus, is_exclusive, pci_address, total_memory
from ._faults import raise_if_devices_fault, raise_if_out_of_memory
from ._ort_builds import rival_builds
from ._ort_options import THREADS, refuse_graph_capture

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4
_CUDA, _TENSORRT, _WEBGPU = "CUDAExecutionProvider", "TensorrtExecutionProvider", "WebGpuExecutionProvider"
_OPENVINO, _TENSORRT_RTX = "OpenVINOExecutionProvider", "NvTensorRTRTXExecutionProvider"
# Others that compute on the CPU, each with its option for the number of threads, if it has threads of its own.
_ON_THE_CPU = {
    _OPENVINO: "num_of_threads",
    "DnnlExecutionProvider": "num_of_threads",
    "XnnpackExecutionProvider": "intra_op_num_threads",
    "ACLExecutionProvider": None,
}
# These have a kernel for each operation. Others build an engine for every question, which takes minutes for a model.
_QUICK_TO_ASK = _CUDA, _WEBGPU
_LEAST_BINDING = 1 << 27  # bytes, by WebGPU's standard
_MEMORIES = {_CUDA: "cuda", _TENSORRT: "cuda", _WEBGPU: "webgpu"}
_TRIAL = '<ir_version: 8, opset_import: ["": 17]> trial (float[4] x) => (float[4] y) { y = Relu(x) }'


def default_providers() -> list[str]:
    """Besides the CPU's, and once for each device."""
    providers = [_CUDA] * count_gpus() if _CUDA in ort.get_available_providers() else []
    return providers + [each.ep_name for each in _plugged_devices() if each.ep_name in _QUICK_TO_ASK]


class Provider:
    """One device of one provider. `memory` is ONNX Runtime's name for its memory, if values can be left there.

    `is_home` is for the CPU's own provider, which says what is right. `most_bytes` bounds a tensor on the device.
    """

    def __init__(self, name: str, index: int, options: Mapping[str, Any] | None) -> None:
        self.name, self.index, self._options = name, index, dict(options or {})
        for option, value in self._options.items():
            refuse_graph_capture("provider_options", option, value)
        threads = _ON_THE_CPU.get(name)
        if threads in self._options:
            raise driver.InvalidRequestError(f"provider_options may not have {threads!r}: {THREADS}")
        self.is_home, self.is_nvidia, self.memory = name == CPU, name in (_CUDA, _TENSORRT), _MEMORIES.get(name)
        plugged = [] if self.is_home else [each for each in _plugged_devices() if each.ep_name == name]
        available = [*ort.get_available_providers(), *(each.ep_name for each in plugged)]
        if name not in available:
            missing = f"ONNX Runtime has no provider {name!r}, only {', '.join(available)}"
            raise driver.UnsupportedError("; ".join([missing, *rival_builds()]))
        count = len(plugged) or (count_gpus() if self.is_nvidia else 1)
        if index not in range(count):
            raise driver.UnsupportedError(f"{name} finds {count} devices, so there is none with the index {index!r}")
        self._plugged = plugged[index] if plugged else None
        # WebGPU's sessions share one command encoder, which has no lock. Even freeing a value uses it.
        self.turn: Any = threading.RLock() if name == _WEBGPU else contextlib.nullcontext()
        self._trial: Any = None
        self.most_bytes = _webgpu_binding_bytes(index) if name == _WEBGPU and plugged else math.inf
        if not self.is_home:
            self._start()

    @property
    def type(self) -> Literal["cpu", "gpu", "accelerator"]:
        if self.memory:
            return "gpu"
        kind = "CPU" if self.is_home or self.name in _ON_THE_CPU else ""
        if self._plugged:
            kind = self._plugged.device.type.name
        elif self.name == _OPENVINO:
            kind = str(self._options.get("device_type", "CPU"))
        return "cpu" if kind.startswith("CPU") else "gpu" if kind.startswith("GPU") else "accelerator"

    @property
    def has_wide_integers(self) -> bool:
        return self.name == _CUDA

    @property
    def leaves_integers_to_the_host(self) -> bool:
        """Whether an operation that it declines by itself stays on the host in any graph."""
        return self.name == _WEBGPU

    @property
    def survives_errors(self) -> bool:
        """Each run has a frame of its own, but OpenVINO keeps half-updated shapes."""
        return self.name != _OPENVINO

    @property
    def hardware(self) -> str | None:
        if self._plugged:
            return self._plugged.device.metadata.get("pci_bus_id", "").lower() or None
        return pci_address(self.index) if self.is_nvidia else None

    @property
    def card_bytes(self) -> int | None:
        """WebGPU has no way to ask."""
        return total_memory(self.index) if self.is_nvidia else None

    @property
    def is_exclusive(self) -> bool:
        return (self.is_nvidia or self.name == _TENSORRT_RTX) and is_exclusive(self.index)

    def status(self) -> Literal["available", "offline"]:
        """Some of CUDA's errors stick to a process, and so does the loss of a WebGPU device."""
        if self._trial is None:
            return "available"
        try:
            with self.turn:
                (result,) = self._trial.run(None, {"x": np.array([-1, 0, 1, 2], np.float32)})
        except Exception:  # its errors share no other base
            return "offline"
        return "available" if result.tolist() == [0, 0, 1, 2] else "offline"

    def raise_if_at_fault(self, error: Exception) -> None:
        if self.type == "cpu":
            raise_if_out_of_memory(error)
        else:
            raise_if_devices_fault(error, self.status)

    def session(self, graph: bytes | str, settings: Any, *, reduced: bool = False) -> Any:
        settings.log_severity_level = FATAL_ONLY
        options = {name: str(value) for name, value in (self._defaults(reduced=reduced) | self._options).items()}
        threads = _ON_THE_CPU.get(self.name)
        if self.type == "cpu" and threads:
            options[threads] = str(settings.intra_op_num_threads)
        if self._plugged:
            settings.add_provider_for_devices([self._plugged], options)
        providers = None if self._plugged else [(self.name, options)]
        try:
            with self.turn:
                session = ort.InferenceSession(graph, settings, providers=providers, enable_fallback=False)
        except Exception as error:
            self.raise_if_at_fault(error)
            raise
        session._model_bytes = None  # noqa: SLF001  (it keeps them only for a fallback, which is off)
        # Where a provider fails to start, it only logs that, and runs on the CPU.
        if self.name not in session.get_providers():
            raise driver.DeviceLostError("the provider did not start; its libraries may be missing")
        return session

    def _defaults(self, *, reduced: bool) -> dict[str, Any]:
        if self.name == _CUDA:  # left alone, it uses TF32, and times every convolution at each new shape
            return {"device_id": self.index, "use_tf32": int(reduced), "cudnn_conv_algo_search": "HEURISTIC"}
        if self.name == _TENSORRT:
            return {"device_id": self.index, "trt_fp16_enable": reduced}
        if self.name == _OPENVINO and not self._plugged:  # left alone, it uses float16 on a GPU
            return {"device_type": "CPU"} if reduced else {"device_type": "CPU", "precision": "ACCURACY"}
        if self.name == _WEBGPU:  # its usual cache of buffers never gives one back
            return {"storageBufferCacheMode": "lazyRelease"}
        return {"enable_cuda_graph": 0} if self.name == _TENSORRT_RTX else {}

    def _start(self) -> None:
        """One whose libraries are missing is listed all the same."""
        from onnx import parser

        if self.name == _TENSORRT:  # it has no option for TF32
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        if self.is_nvidia:
            ort.preload_dlls()  # those from NVIDIA's wheels
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = 1
        try:
            self._trial = self.session(parser.parse_model(_TRIAL).SerializeToString(), settings)
        except Exception as error:
            raise driver.UnsupportedError(f"ONNX Runtime cannot use {self.name}: {error}") from None


@functools.cache
def _webgpu_binding_bytes(index: int) -> int:
    """It tells its limit only when it is asked for more, and only before its first session."""
    from onnx import parser

    settings, device = ort.SessionOptions(), [each for each in _plugged_devices() if each.ep_name == _WEBGPU][index]
    settings.log_severity_level = FATAL_ONLY
    settings.add_provider_for_devices([device], {"maxStorageBufferBindingSize": str(1 << 50)})
    try:
        ort.InferenceSession(parser.parse_model(_TRIAL).SerializeToString(), settings, enable_fallback=False)
    except Exception as error:  # its errors share no other base
        if found := re.search(r"supported limit \((\d+)\)", str(error)):
            return int(found[1])
    return _LEAST_BINDING


@functools.cache
def _plugged_devices() -> list[Any]:
    """Those of the plug-in providers that are installed, such as onnxruntime-ep-webgpu."""
    names: list[str] = []
    for name in (each.name for each in pkgutil.iter_modules() if each.name.startswith("onnxruntime_ep_")):
        with contextlib.suppress(Exception):  # then it has no devices
            plug_in = importlib.import_module(name)
            ort.register_execution_provider_library(name, plug_in.get_library_path())
            names += plug_in.get_ep_names()
    return [each for each in ort.get_ep_devices() if each.ep_name in names] if names else []
