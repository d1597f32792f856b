"""Tells whether a run has changed a module, which then keeps state.

A change is any write to a buffer or a parameter, any attribute that is set, and any list that grows.
"""

import collections
import logging
import types
import zlib

import numpy as np
import torch
from torch import Tensor

_MOST_BYTES_READ = 1 << 20


class Fingerprint:
    """All that a module holds. Two are equal if nothing was set, added or written between them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._held: dict[int, object] = {}  # so that no address is used again
        self._marks: list[object] = []
        waiting: list[object] = [module]
        while waiting:
            value = waiting.pop()
            self._marks.append(id(value))
            if id(value) not in self._held:
                self._held[id(value)] = value
                self._marks.append(_content(value))
                waiting += _parts(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._marks == other._marks


def _parts(value: object) -> list[object]:
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | collections.deque):
        return list(value)
    # Code and graphs lead to all the rest of the process.
    is_data = not isinstance(value, type | types.ModuleType | types.FunctionType | torch.fx.Graph | logging.Logger)
    return [vars(value)] if is_data and isinstance(getattr(value, "__dict__", None), dict) else []


def _content(value: object) -> object:
    """A tensor counts the writes to it, but not those through `.data` or numpy. So a small one is read too."""
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    writes = None if value.is_inference() else value._version  # noqa: SLF001
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if not is_plain or value.is_quantized or value.is_meta or value.nbytes > _MOST_BYTES_READ:
        return writes
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
    return writes, zlib.crc32(flat.view(torch.uint8).numpy())
