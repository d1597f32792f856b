"""Counts NVIDIA's GPUs, in far less time than importing an engine takes."""

import ctypes


def count_gpus() -> int:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)) else count.value
