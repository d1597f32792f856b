"""PyTorch, the tuned path to a CUDA GPU. It is imported late, because that takes seconds even where there is none."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from nnsched import driver

from .._cuda import count_gpus, is_exclusive, pci_address
from .._hazards import of_other_kernels


class TorchDriver(driver.Driver):
    def __init__(self, target: str = "cuda") -> None:
        if not isinstance(target, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", target):
            raise driver.InvalidRequestError(f'option target is {target!r}; expected "cuda", "cuda:N" or "cpu"')
        try:
            import torch
        except ImportError as error:
            raise driver.UnsupportedError(
                f"cannot load PyTorch ({error}); install the extra 'torch' of nnsched"
            ) from None
        self._torch, self._device = torch, torch.device("cuda:0" if target == "cuda" else target)
        self._is_gpu = target != "cpu"
        if self._is_gpu and self._device.index >= (count := torch.cuda.device_count()):
            raise driver.UnsupportedError(f"PyTorch {torch.__version__} finds {count} GPUs, so there is no {target!r}")

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        if not count_gpus():
            return {}
        import torch

        return {f"torch-cuda{index}": {"target": f"cuda:{index}"} for index in range(torch.cuda.device_count())}

    @classmethod
    def preload(cls) -> None:
        from . import steps  # noqa: F401

    def describe(self) -> driver.Description:
        card = f" on {self._torch.cuda.get_device_name(self._device)}" if self._is_gpu else ""
        return driver.Description(
            version=f"{self._torch.__version__}{card}",
            type="gpu" if self._is_gpu else "cpu",
            level=driver.Level.L4,
            capabilities=driver.Capabilities(time=0.1 if self._is_gpu else 2, power=2),
            hardware=pci_address(self._device.index) if self._is_gpu else None,
            exclusive=self._is_gpu and is_exclusive(self._device.index),
        )

    def status(self) -> Literal["available", "offline"]:
        """Some of CUDA's errors stick to a process."""
        try:
            if self._is_gpu:
                self._torch.cuda.set_device(self._device)
                self._torch.cuda.current_stream(self._device).synchronize()
        except RuntimeError:
            return "offline"
        return "available"

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        from .program import can_run

        return model.probe(can_run)

    def inexact_operations(self, model: driver.Model) -> Sequence[str | None]:
        return of_other_kernels(model)

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        from .steps import CpuStep, GpuStep

        if not self._is_gpu:
            return CpuStep(model, options)
        with self._torch.cuda.device(self._device):  # each thread has its own current one
            return GpuStep(model, options, self._device)

    def allocate(self, value: driver.ValueInfo) -> driver.Buffer | None:
        from .steps import allocate

        return allocate(value, self._device)
