"""What it takes to hand the engine a tensor or a file."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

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
    """It goes by a path's suffix. So there is a link for each suffix here, and this gives their common stem."""
    with tempfile.TemporaryDirectory(prefix="nnsched-") as folder:
        for suffix, path in paths.items():
            os.symlink(path, f"{folder}/model{suffix}")
        yield f"{folder}/model"


def as_tensor(array: NDArray[Any]) -> Any:
    return engine().Tensor(array, shared_memory=bool(array.size and array.ndim))
