"""What it takes to hand the engine a tensor or a file."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


@functools.cache
def engine() -> Any:
    import openvino

    return openvino


@functools.cache
def front_end(name: str) -> Any:
    return engine().frontend.FrontEndManager().load_by_framework(name)


@contextlib.contextmanager
def linked(paths: Mapping[str, str]) -> Iterator[str]:
    """OpenVINO goes by a path's suffix. So this makes a link for each suffix, and gives their common stem.

    A worker that is killed meanwhile leaves the temporary folder behind.
    """
    with tempfile.TemporaryDirectory(prefix="nnsched-") as folder:
        for suffix, path in paths.items():
            os.symlink(path, f"{folder}/model{suffix}")
        yield f"{folder}/model"


def as_tensor(array: NDArray[Any]) -> Any:
    """It shares the array's memory where it can."""
    ov = engine()
    if array.dtype.kind == "O":
        return ov.Tensor(array.astype(str))
    if array.dtype.isbuiltin == 2:  # bfloat16, the only type of another package's that a port may have
        return ov.Tensor(array.view(np.uint16), ov.Shape(array.shape), ov.Type.bf16)
    return ov.Tensor(array, shared_memory=bool(array.size and array.ndim))


def as_array(tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    array: NDArray[Any] = tensor.str_data.astype(object) if dtype.kind == "O" else tensor.data
    return array.view(dtype) if dtype.isbuiltin == 2 else array
