"""Asks NVIDIA's driver about its GPUs, in far less time than importing an engine takes, and with no context."""

import ctypes

_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3


def count_gpus() -> int:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)) else count.value


def pci_address(index: int) -> str | None:
    """Of a GPU that `count_gpus` counts, as Linux spells it."""
    library, device, text = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
    has_failed = (
        library.cuInit(0)
        or library.cuDeviceGet(ctypes.byref(device), index)
        or library.cuDeviceGetPCIBusId(text, len(text), device)
    )
    return None if has_failed else text.value.decode().lower()


def is_exclusive(index: int) -> bool:
    """Whether such a GPU has been set to allow only one process a context."""
    library, device, mode = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    has_failed = (
        library.cuInit(0)
        or library.cuDeviceGet(ctypes.byref(device), index)
        or library.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
    )
    return not has_failed and mode.value == _EXCLUSIVE_PROCESS


def total_memory(index: int) -> int | None:
    """Of such a GPU, in bytes. The function without `_v2` counts in 32 bits."""
    library, device, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
    has_failed = (
        library.cuInit(0)
        or library.cuDeviceGet(ctypes.byref(device), index)
        or library.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    )
    return None if has_failed else size.value
