"""How much of the devices' own memory one program's buffers take."""

import math
import weakref

from nnsched._graph import ValueInfo


class Claim:
    """So many bytes are a program's for as long as this lives."""

    def keep_with(self, value: object) -> None:
        # A finaliser holds its arguments until its object goes, and so keeps this claim alive.
        weakref.finalize(value, lambda claim: None, self).atexit = False


class DeviceMemory:
    """A value that finds no room lies in shared memory instead, which has a bound of its own."""

    def __init__(self, limit: int) -> None:
        self._left = limit

    def claim(self, capacity: ValueInfo) -> Claim | None:
        size = math.prod(capacity.fixed_shape or ()) * capacity.dtype.itemsize
        if not 0 <= size <= self._left:
            return None
        self._left -= size
        claim = Claim()
        weakref.finalize(claim, self._give_back, size).atexit = False
        return claim

    def _give_back(self, size: int) -> None:
        self._left += size
