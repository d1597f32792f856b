"""In a worker: gives a function inputs that are its own, to write to and to keep.

They lie in memory that is the caller's, or that is soon reused. A read-only flag would not do: PyTorch ignores it.
"""

import weakref
from typing import Any

import numpy as np

from nnsched._memory.pool import Segment
from nnsched._memory.values import QUICKLY_COPIED
from nnsched._os.pages import CopyOnWrite


class OwnInputs:
    """A large input is mapped copy-on-write, and its pages are copied only if it outlives its call."""

    def __init__(self) -> None:
        self._large: list[weakref.ref[Any]] = []  # the memory of the running job's
        self._were_kept = False  # the last job's; if so, copying them at once costs less

    def own(self, value: Any) -> Any:
        if value.flags.owndata or value.dtype.hasobject:  # converted, joined or unpacked for this job
            return value
        if value.nbytes <= QUICKLY_COPIED:
            return value.copy()
        if self._were_kept or not isinstance(segment := value.base, Segment):
            self._large.append(weakref.ref(copy := value.copy()))
            return copy
        offset = value.__array_interface__["data"][0] - segment.address
        self._large.append(weakref.ref(pages := CopyOnWrite(segment.fileno(), offset, value.nbytes, None)))
        return np.ndarray(value.shape, value.dtype, np.asarray(pages))

    def settle(self) -> None:
        """Before the job's answer, which frees its memory. The worker must have let go of its inputs and results."""
        if not self._large:
            return
        kept = [memory for each in self._large if (memory := each()) is not None]
        self._large, self._were_kept = [], bool(kept)
        for memory in kept:
            if isinstance(memory, CopyOnWrite):
                memory.copy_all()
