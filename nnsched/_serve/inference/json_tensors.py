"""Tensors as JSON. Large ones are done a piece at a time, so that other clients' requests pass meanwhile."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from nnsched._arrays import datatypes
from nnsched._errors import InvalidRequestError
from nnsched._serve.inference import turns
from nnsched._serve.inference.exchange import MOST_ENVELOPE

_BYTES_A_PIECE, _ELEMENTS_A_PIECE = 1 << 14, 1 << 12
_BLANKS_FOR_BRACKETS = bytes.maketrans(b"[]", b"  ")


async def read(data: msgspec.Raw, datatype: str, shape: Sequence[int], subject: str) -> NDArray[Any]:
    """`data` may be flat or nested."""
    dtype, count = datatypes.dtype_for(datatype, subject), datatypes.count_of(shape, datatype, subject)
    try:
        if datatype == "BYTES":
            if len(data) > MOST_ENVELOPE and not re.match(rb'[\s\[]{0,999}"', memoryview(data)):
                raise ValueError("expected strings")  # which only then have been counted
            flat = np.array(msgspec.json.decode(data), object).ravel()
            if not all(isinstance(each, str) for each in flat):
                raise ValueError("expected strings, in lists of equal lengths")
        else:
            flat = await _numbers(memoryview(data), dtype, count)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise InvalidRequestError(f"{subject} has data that is not {datatype}: {error}") from None
    return datatypes.shaped(flat, shape, subject)


async def _numbers(text: memoryview, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    kind: Any = bool if dtype.kind == "b" else int if dtype.kind in "iu" else float
    if count > len(text):  # which bounds the memory that a shape can ask for
        raise ValueError(f"it is too short for {count} elements")
    flat, filled, rest = np.empty(count, dtype), 0, b""
    for start in range(0, len(text), _BYTES_A_PIECE):
        piece = (rest + bytes(text[start : start + _BYTES_A_PIECE]).translate(_BLANKS_FOR_BRACKETS)).lstrip()
        if start + _BYTES_A_PIECE < len(text):
            piece, _, rest = piece.rpartition(b",")
            rest = re.sub(rb"\s+", b" ", rest)
            if len(rest) > _BYTES_A_PIECE:
                raise ValueError("a number is too long")
            await turns.for_long_work()
        numbers = msgspec.json.decode(b"[%s]" % (piece if count else piece.replace(b",", b" ")), type=list[kind])
        if filled + len(numbers) > count:
            raise ValueError(f"it has over the {count} elements of its shape")
        with np.errstate(over="ignore"):
            flat[filled : filled + len(numbers)] = np.array(numbers, dtype)
        filled += len(numbers)
    return flat[:filled]


async def write(array: NDArray[Any]) -> list[bytes]:
    """Flat, in parts. JSON has no NaN or Infinity, so they are spelt as Triton spells them, rather than lost."""
    flat, parts = array.reshape(-1), [b"["]
    for start in range(0, flat.size, _ELEMENTS_A_PIECE):
        if start:
            await turns.for_long_work()
        piece = flat[start : start + _ELEMENTS_A_PIECE]
        is_plain = piece.dtype.kind in "biuO" or np.isfinite(piece).all()
        text = msgspec.json.encode(piece.tolist()) if is_plain else json.dumps(piece.tolist()).encode()
        parts.append((b"," if start else b"") + text[1:-1])
    return [*parts, b"]"]
