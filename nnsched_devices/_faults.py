"""Tells an engine's lack of memory, and a device's faults, from errors in a request. Only the words differ."""

import re
from collections.abc import Callable

from nnsched import driver

_NO_MEMORY = re.compile(
    r"bad_alloc|failed to allocate|can(no|')t allocate memory|out of memory|is smaller than requested bytes",
    re.IGNORECASE,
)
# Narrow, since a message also holds the name of an operation, such as "CudnnRNN".
_DEVICE = re.compile(
    r"(CUDA|CUDNN|CUDNN_FE|CUBLAS|CUFFT) (failure|error)|TensorRT EP|[Dd]evice (is |was )?lost"
    r"|WebGPU (device|validation)|Too many storage buffers"  # it only logs a lack of memory, and then fails thus
    r"|\bCL_(OUT_OF|MEM_OBJECT|DEVICE)\w+|\bZE_RESULT_ERROR_\w+"
)


def raise_if_out_of_memory(error: Exception) -> None:
    """For an engine on the CPU."""
    if _NO_MEMORY.search(str(error)):
        raise MemoryError(error) from None


def raise_if_devices_fault(error: Exception, status: Callable[[], str]) -> None:
    """For an engine on other hardware. Whatever the words, a device that fails a trial now is to blame."""
    if _NO_MEMORY.search(str(error)) or _DEVICE.search(str(error)) or status() != "available":
        raise driver.DeviceLostError(str(error)) from None
