"""Inputs for trying a model out: from a file, or random."""

import os
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._errors import InvalidRequestError
from nnsched._graph import Shape, ValueInfo

_WORDS = np.array(["a", "The", "of", "Hello, world", "42", "été", "猫", " ", ""], object)


def read_arrays(path: str | os.PathLike[str]) -> NDArray[Any] | dict[str, NDArray[Any]]:
    """From a .npy or a .npz file."""
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InvalidRequestError(f"{path} is not a whole .npy or .npz file of plain arrays") from None


def random_array(info: ValueInfo, shape: Shape, generator: "np.random.Generator") -> NDArray[Any]:
    """Floats are in [0, 1). Integers are 0 or 1, as suits an index or a mask."""
    try:
        if info.dtype.kind == "O":
            return np.asarray(_WORDS[generator.integers(0, _WORDS.size, shape)], object)
        drawn = generator.integers(0, 2, shape) if info.dtype.kind in "biu" else generator.random(shape, np.float32)
    except (MemoryError, ValueError):
        raise InvalidRequestError(f"input {info.name!r} of shape {shape} does not fit in memory") from None
    return np.asarray(drawn, info.dtype)


def example_shape(info: ValueInfo) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in ((1,) if info.shape is None else info.shape)]
