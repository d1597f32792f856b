"""The Python functions of chaos_run.py. Workers import this, so it imports little."""

import os
import time
from typing import Any

import numpy as np


def squash(x: Any) -> dict[str, Any]:
    """It writes to its input, which must reach nobody."""
    if not len(x):
        raise ValueError("no rows")
    return {"y": np.tanh(x, out=x)}


class Ledger:
    """Raises if a call is repeated, even on another instance, or if the input that it kept has changed.

    Every element of `frame` is the call's `ticket`. The file has a byte for each ticket.
    """

    def __init__(self, path: str) -> None:
        self._file, self._kept = os.open(path, os.O_RDWR), None

    def __call__(self, ticket: Any, frame: Any, seconds: Any) -> dict[str, Any]:
        if os.pread(self._file, 1, int(ticket)) == b"x":
            raise AssertionError("a call was repeated")
        os.pwrite(self._file, b"x", int(ticket))
        if self._kept and (self._kept[1] != self._kept[0]).any():
            raise AssertionError("an input changed after its call")
        self._kept = (int(ticket), frame) if ticket % 3 == 0 else None
        time.sleep(float(seconds))
        return {"seen": frame[-1]}
