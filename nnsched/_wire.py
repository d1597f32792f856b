"""How numpy's types are spelt in MessagePack."""

import functools
from typing import Any

import msgspec
import numpy as np


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """A name that `dtype_named` reads back, byte order included."""
    return dtype.name if dtype.isnative else dtype.str


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        # Only now, for bfloat16 and the other narrow types, because the import takes most of a second.
        import ml_dtypes

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return narrow


def _encode(value: object) -> object:
    if isinstance(value, np.dtype):
        return dtype_name(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"cannot send a {type(value).__name__} to a worker")


encode = msgspec.msgpack.Encoder(enc_hook=_encode).encode


def decoder(message_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(message_type, dec_hook=lambda _, name: dtype_named(name))
