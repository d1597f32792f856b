"""In a worker: gives a function inputs that are its own, to write to and to keep.

They lie in memory that is the caller's, or that is soon reused. A read-only flag would not do: PyTorch ignores it.
"""

import weakref
from typing import Any

import numpy as np

from nnsched._memory.pool import Segment
from nnsched._memory.values import QUICKLY_COPIED
from nnsched._os.pages import CopyOnWrite

_MOST_SPARES = 8
_Place = tuple[int, int, int]  # segment, offset and size


class OwnInputs:
    """A large input is mapped copy-on-write, and its pages are copied only if it outlives its call."""

    def __init__(self) -> None:
        self._mapped: list[tuple[weakref.ref[Any], _Place, CopyOnWrite]] = []  # of the running job
        self._copied: list[weakref.ref[Any]] = []
        self._used: dict[_Place, CopyOnWrite] = {}
        self._were_kept = False  # the last job's large inputs; if so, copying them at once costs less
        # The same blocks come again and again, and a new mapping costs as much as a copy.
        self._spare: dict[_Place, CopyOnWrite] = {}

    def own(self, value: Any) -> Any:
        if value.flags.owndata or value.dtype.hasobject:  # converted, joined or unpacked for this job
            return value
        if value.nbytes <= QUICKLY_COPIED:
            return value.copy()
        segment = value.base
        if self._were_kept or not isinstance(segment, Segment):
            copy = value.copy()
            self._copied.append(weakref.ref(copy))
            return copy
        offset = value.__array_interface__["data"][0] - segment.address
        place = segment.id, offset, value.nbytes
        pages = self._spare.pop(place, None) or CopyOnWrite(segment.fileno(), offset, value.nbytes, None)
        memory = np.asarray(pages)  # the base of every view
        self._mapped.append((weakref.ref(memory), place, pages))
        return np.ndarray(value.shape, value.dtype, memory)

    def copy_what_is_kept(self) -> None:
        """Before the job's answer, which frees its memory. The worker must have let go of its inputs and results."""
        if not self._mapped and not self._copied:
            return
        self._were_kept = any(copy() is not None for copy in self._copied)
        for memory, place, pages in self._mapped:
            if memory() is None:
                self._used[place] = pages
            else:
                pages.copy_all()
                self._were_kept = True
        self._mapped, self._copied = [], []

    def save_what_is_unwritten(self) -> None:
        """After the answer, which need not wait for this."""
        while self._used:
            place, pages = self._used.popitem()
            if not pages.may_be_written():
                self._spare[place] = pages
            if len(self._spare) > _MOST_SPARES:
                del self._spare[next(iter(self._spare))]

    def drop_spares(self) -> None:
        """Each keeps its segment's memory from being freed."""
        self._spare.clear()
