"""The Open Inference Protocol's datatypes, and tensors as raw bytes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._errors import InvalidRequestError
from nnsched._wire import dtype_name, dtype_named

_NUMPY_NAMES = {
    **{name.upper(): name for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))},
    "BOOL": "bool",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    "BF16": "bfloat16",
    "BYTES": "object",
}
_DATATYPES = {name: datatype for datatype, name in _NUMPY_NAMES.items()}
_MOST_STRINGS, _MOST_AXES = 100_000, 64


def datatype_of(dtype: np.dtype[Any]) -> str | None:
    return _DATATYPES.get(dtype_name(dtype))


def dtype_for(datatype: str, subject: str) -> np.dtype[Any]:
    if datatype not in _NUMPY_NAMES:
        raise InvalidRequestError(f"{subject} has the datatype {datatype!r}; expected one of {', '.join(_NUMPY_NAMES)}")
    return dtype_named(_NUMPY_NAMES[datatype])


def count_of(shape: Sequence[int], datatype: str, subject: str) -> int:
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 48:
        raise InvalidRequestError(f"{subject} has a negative size, too many elements or over {_MOST_AXES} axes")
    count = math.prod(shape)
    if count > _MOST_STRINGS and datatype == "BYTES":
        raise InvalidRequestError(f"{subject} has {count} strings; expected at most {_MOST_STRINGS}")
    return count


def shaped(flat: NDArray[Any], shape: Sequence[int], subject: str) -> NDArray[Any]:
    if flat.size != math.prod(shape):
        raise InvalidRequestError(
            f"{subject} has {flat.size} elements; its shape {list(shape)} needs {math.prod(shape)}"
        )
    return flat.reshape(shape)


def from_raw(data: bytes | memoryview, datatype: str, shape: Sequence[int], subject: str) -> NDArray[Any]:
    dtype, count = dtype_for(datatype, subject), count_of(shape, datatype, subject)
    if datatype == "BYTES":
        return shaped(from_strings(_split(data, count, subject), subject), shape, subject)
    needed = count * dtype.itemsize
    if len(data) != needed:
        raise InvalidRequestError(f"{subject} has {len(data)} bytes; {datatype} of shape {list(shape)} needs {needed}")
    array = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)
    return array.reshape(shape)


def from_strings(strings: Sequence[bytes | memoryview], subject: str) -> NDArray[Any]:
    try:
        return np.array([str(each, "utf-8") for each in strings], object)
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{subject} is not UTF-8, as the strings of a model are: {error}") from None


def to_raw(array: NDArray[Any]) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, array.flat))


def _split(data: bytes | memoryview, count: int, subject: str) -> list[bytes | memoryview]:
    """Each string follows its length."""
    strings: list[bytes | memoryview] = []
    end = 0
    while len(strings) < count and end + 4 <= len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end])
    if end != len(data):
        raise InvalidRequestError(f"{subject} has {len(data)} bytes, which are not {count} strings after their lengths")
    return strings
