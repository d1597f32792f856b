"""What all that runs on a GPU in one worker has in common."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnsched import driver

TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ["bool", "float16", "float32", "float64", "int8", "int32", "int64", "uint8"]
}
# PyTorch's switches hold for the whole process, and only one capture may be under way.
launching = threading.RLock()


@functools.cache
def streams(device: torch.device) -> tuple[Any, Any]:
    """One to run on, and one to capture on.

    Streams come from a pool of 32, so with one for each step, a step might run on the very stream that another
    thread is capturing.
    """
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def set_switches(*, is_reduced: bool, has_fixed_shapes: bool) -> None:
    """For whoever holds `launching`. Left alone, cuDNN computes float32 as TF32."""
    # PyTorch has older switches too. If those disagree, it raises where a model asks for them, as `cudnn.flags` does.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_reduced
    for library in torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn:
        library.fp32_precision = "tf32" if is_reduced else "ieee"
    torch.backends.cudnn.benchmark = has_fixed_shapes  # it tries every algorithm on each new shape


@contextlib.contextmanager
def blaming_the_device() -> Iterator[None]:
    """Any other error counts against the request."""
    try:
        yield
    except RuntimeError as error:
        names_a_library = any(word in str(error) for word in ("CUDA", "cuDNN", "CUDNN", "CUBLAS"))
        if names_a_library or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
            raise driver.DeviceLostError(str(error).partition("\n")[0]) from None
        raise


class GpuBuffer:
    """`driver.Buffer`. A step has finished with it before it answers, so these copies wait for nothing."""

    def __init__(self, value: driver.ValueInfo, device: torch.device) -> None:
        self.shape: tuple[int, ...] = value.fixed_shape or ()
        self.dtype = value.dtype
        self._room = torch.empty(math.prod(self.shape), dtype=TYPES[value.dtype], device=device)

    def tensor(self) -> Tensor:
        return self._room[: math.prod(self.shape)].view(self.shape)

    def take(self, tensor: Tensor) -> bool:
        """Whether it fits."""
        fits = tensor.numel() <= self._room.numel()
        if fits:
            self.shape = tuple(tensor.shape)
            self.tensor().copy_(tensor)
        return bool(fits)

    def read(self) -> NDArray[Any]:
        with blaming_the_device():
            array: NDArray[Any] = self.tensor().to("cpu", copy=True).numpy()
        return array

    def write(self, array: NDArray[Any]) -> None:
        with blaming_the_device():
            self.take(torch.from_numpy(np.asarray(array, order="C")))


def allocate(value: driver.ValueInfo, device: torch.device) -> GpuBuffer | None:
    with contextlib.suppress(torch.OutOfMemoryError):
        return GpuBuffer(value, device) if value.dtype in TYPES else None
    return None
