"""PyTorch: its own models, and the tuned path to a CUDA GPU for ONNX. It is imported late, as that takes seconds.

PyTorch's own models run eagerly, with no CUDA graph: see `whole`. They go to a GPU without being measured or checked
against the CPU, since PyTorch is their own engine. One that fails on its sample there goes to the CPU instead.

An ONNX model is turned into PyTorch calls through the table in `operations`, which covers all of ResNet-50, MiniLM and
PP-OCR detection. The rest is declined, control flow and quantisation included, and the planner cuts around it.
`target="cpu"` runs the same table on the CPU.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Literal

from nnsched import driver

from .._cuda import count_gpus, is_exclusive, pci_address, total_memory
from .._hazards import of_other_kernels
from .._memory import checked_memory, part_for_models
from .formats import is_pt2

_ADVICE = "install the extra 'torch' of nnsched"
# How long GNU OpenMP's threads wait for more work before they sleep. Its default is 300,000, which takes milliseconds
# from whoever runs next. With none at all, each operation of a model would have to wake them.
_SPINS = 10_000


@functools.cache
def _torch() -> Any:
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
    try:
        import torch
    except ImportError as error:
        raise driver.UnsupportedError(f"cannot load PyTorch ({error}); {_ADVICE}") from None
    return torch


class TorchDriver(driver.Driver):
    """Without `onnx`, it takes only PyTorch's own models."""

    def __init__(self, target: str = "cuda", onnx: bool = True, memory: int | None = None) -> None:
        if not isinstance(target, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", target):
            raise driver.InvalidRequestError(f'option target is {target!r}; expected "cuda", "cuda:N" or "cpu"')
        if not isinstance(onnx, bool):
            raise driver.InvalidRequestError(f"option onnx is {onnx!r}; expected True or False")
        if not importlib.util.find_spec("torch"):
            raise driver.UnsupportedError(f"PyTorch is not installed; {_ADVICE}")
        self._target, self._takes_onnx = "cuda:0" if target == "cuda" else target, onnx
        self._is_gpu, self._memory = target != "cpu", checked_memory(memory, is_cpu=target == "cpu")
        if self._is_gpu:
            count = _torch().cuda.device_count()
            if self._device.index >= count:
                raise driver.UnsupportedError(f"PyTorch {_version()} finds {count} GPUs, so there is no {target!r}")

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        """On the CPU it is slower than ONNX Runtime, and asking it about an ONNX model would cost its import."""
        if not importlib.util.find_spec("torch"):
            return {}
        found: dict[str, dict[str, Any]] = {"torch-cpu": {"target": "cpu", "onnx": False}}
        with contextlib.suppress(driver.UnsupportedError):  # a model that needs it will hear why
            for index in range(count_gpus() and _torch().cuda.device_count()):
                found[f"torch-cuda{index}"] = {"target": f"cuda:{index}"}
        return found

    @classmethod
    def preload(cls) -> None:
        """What reads a .pt2 file takes as long as PyTorch itself, and each worker would have a copy of its own."""
        _torch()
        from . import exported, module, steps  # noqa: F401

        with contextlib.suppress(ImportError):
            importlib.import_module("torch._functorch.aot_autograd")  # it waits for the first program

    @functools.cached_property
    def _device(self) -> Any:
        return _torch().device(self._target)

    def describe(self) -> driver.Description:
        card = f" on {_torch().cuda.get_device_name(self._device)}" if self._is_gpu else ""
        own = driver.TORCH_PROGRAM, driver.TORCH_MODULE
        return driver.Description(
            version=f"{_version()}{card}",
            type="gpu" if self._is_gpu else "cpu",
            level=driver.Level.L4,
            capabilities=driver.Capabilities(time=0.1 if self._is_gpu else 2, power=2),
            formats=("onnx", *own) if self._takes_onnx else own,
            hardware=pci_address(self._device.index) if self._is_gpu else None,
            exclusive=self._is_gpu and is_exclusive(self._device.index),
            memory=(self._memory or part_for_models(total_memory(self._device.index))) if self._is_gpu else None,
        )

    def status(self) -> Literal["available", "offline"]:
        """Some of CUDA's errors stick to a process."""
        try:
            if self._is_gpu:
                _torch().cuda.set_device(self._device)
                _torch().cuda.current_stream(self._device).synchronize()
        except RuntimeError:
            return "offline"
        return "available"

    @classmethod
    def recognise(cls, file: BinaryIO) -> driver.WholeFormat | None:
        return driver.TORCH_PROGRAM if is_pt2(file) else None

    def load(self, model: driver.WholeModel, options: driver.PrepareOptions) -> driver.LoadedModel:
        device = self._device
        from .whole import CpuModel, GpuModel

        if model.format == driver.TORCH_MODULE:
            from .module import read
        else:
            from .exported import read
        if not self._is_gpu:
            return CpuModel(lambda: read(model, device), options)
        with _torch().cuda.device(device):
            return GpuModel(lambda: read(model, device), options, device)

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        from .program import can_run

        return model.probe(can_run)

    def inexact_operations(self, model: driver.Model) -> Sequence[str | None]:
        return of_other_kernels(model)

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        from .steps import CpuStep, GpuStep

        if not self._is_gpu:
            return CpuStep(model, options)
        with _torch().cuda.device(self._device):  # each thread has its own current one
            return GpuStep(model, options, self._device)

    def allocate(self, value: driver.ValueInfo) -> driver.Buffer | None:
        from .cuda import allocate

        return allocate(value, self._device)


def _version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:  # it is used from its source
        return str(_torch().__version__)
