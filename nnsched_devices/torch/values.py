"""Between PyTorch's nested arguments and results, and arrays with names.

bfloat16 and float8 are `ml_dtypes` arrays outside the worker, and a request may give float32 for them.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnsched import driver

Number = bool | int | float | torch.SymInt | torch.SymFloat | torch.SymBool
_BITS = {1: torch.uint8, 2: torch.int16}  # in which the narrow floats pass, as numpy has none of its own


def leaves(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in a nest, with names such as "logits", "hidden_states_0", "output_1" or "output"."""
    parts: Any
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | Number):
        yield name or "output", value
        return
    fields = getattr(value, "__match_args__", None)  # of a named tuple, or of one that PyTorch returns
    if isinstance(value, Mapping):
        parts = value.items()
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple) and fields:
        parts = zip(fields, value, strict=True)
    elif isinstance(value, tuple | list):
        parts, name = enumerate(value), name or "output"
    else:  # None, or such as a cache that only Python could use
        return
    for key, part in parts:
        yield from leaves(part, f"{name}_{key}" if name else str(key))


def free_value(name: str, dtype: np.dtype[Any], ranks: Sequence[int]) -> driver.ValueInfo:
    """As far as samples can tell of it."""
    return driver.ValueInfo(name, dtype, (None,) * ranks[0] if len(set(ranks)) == 1 else None)


@functools.cache
def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches numpy these names)
    try:
        return np.dtype(name)
    except TypeError:
        raise driver.UnsupportedError(f"it takes or gives {dtype}, which cannot be exchanged as an array") from None


def to_tensor(array: NDArray[Any]) -> Tensor:
    """A copy, since a model may write to its input, or keep it."""
    if array.dtype.isbuiltin == 2:
        return torch.from_numpy(array.view(numpy_type(_BITS[array.itemsize])).copy()).view(
            getattr(torch, array.dtype.name)
        )
    return torch.from_numpy(array.copy())


def to_array(tensor: Tensor) -> NDArray[Any]:
    dtype = numpy_type(tensor.dtype)
    plain = tensor.view(_BITS[dtype.itemsize]) if dtype.isbuiltin == 2 else tensor
    array: NDArray[Any] = plain.numpy(force=True).view(dtype)
    return array
