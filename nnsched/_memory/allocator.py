"""Hands out blocks of shared memory, and takes them back when the last reference goes.

A new mapping costs a page fault for every page in every process that touches it, many times the cost of a copy. So
segments are few, large and sparse, and a freed block waits for the next request of its size class. It is *warm* at
first, with all its pages; *stale* once `trim` has found it unused; and *cold* after the next `trim`, which gives its
pages back to the system.

A *rank* is a request's urgency, by which `Reserves` keeps memory for the more urgent ones.
"""

import collections
import functools
import mmap
import os
import threading
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nnsched._errors import ClosedError, ResourceExhaustedError, WrongLoopError
from nnsched._memory.pool import Segment
from nnsched._memory.reserves import Reserves, rank_of
from nnsched._options import Priority
from nnsched._os.pages import release_pages

_ALIGNMENT = 64
_FIRST_SEGMENT = 1 << 26
_LARGEST_SEGMENT = 1 << 30
# Freed blocks of other sizes give their pages back before the total grows past twice the peak in use, plus this.
_SLACK = 1 << 26
# Giving back so many bytes takes under a millisecond.
_QUICKLY_RELEASED = 1 << 23
# An output whose size is only guessed gets its memory in advance while no more than this part of the limit is in use.
_MOST_IN_USE_FOR_A_GUESS = 1 / 4

_Place = tuple[Segment, int]
_Places = collections.defaultdict[int, list[_Place]]  # by size


class Block:
    """Whoever may still touch the memory holds a reference: an array, a request, or a job on a worker."""

    __slots__ = ("_allocator", "_rank", "offset", "segment", "size")

    def __init__(self, allocator: "Allocator", segment: Segment, offset: int, size: int, rank: int | None) -> None:
        self._allocator: Allocator | None = allocator
        self._rank = rank
        self.segment = segment
        self.offset = offset
        self.size = size

    @property
    def __array_interface__(self) -> dict[str, Any]:
        address = self.segment.address + self.offset
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (address, False)}

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array that keeps this block alive, as do all its views."""
        return np.ndarray(shape, dtype, np.asarray(self))

    def give_away(self) -> None:
        """Another process may read it for good, so it is never reused, and its pages go only with the segment."""
        self._allocator = None

    def __del__(self) -> None:
        if self._allocator:
            self._allocator.take_back(self.segment, self.offset, self.size, self._rank)


class Allocates(Protocol):
    def allocate(self, size: int, /) -> Block: ...
    def spare(self) -> float: ...


class _Ranked:
    """For the requests of one urgency."""

    __slots__ = ("_allocator", "_rank")

    def __init__(self, allocator: "Allocator", rank: int) -> None:
        self._allocator, self._rank = allocator, rank

    def allocate(self, size: int) -> Block:
        return self._allocator.allocate(size, self._rank)

    def spare(self) -> float:
        return self._allocator.spare()


class Allocator:
    """Safe to use from any thread. `limit` bounds the bytes in use."""

    def __init__(self, limit: int) -> None:
        self._limit, self._reserves = limit, Reserves(limit)
        self._lock = threading.Lock()
        self._ranked: dict[tuple[int, bool], _Ranked] = {}
        self._pid = os.getpid()
        self._closed = self._is_retired = False
        # `Block.__del__` may run inside `allocate`, so it leaves a note here and takes no lock.
        self._returned: collections.deque[tuple[Segment, int, int, int | None]] = collections.deque()
        self._warm: _Places = collections.defaultdict(list)
        self._stale: _Places = collections.defaultdict(list)  # warm, and unused since the last trim
        self._cold: _Places = collections.defaultdict(list)
        self._segment: Segment | None = None
        self._top = 0
        self._in_use = self._peak = self._warm_bytes = 0

    def for_requests(self, priority: Priority, *, has_deadline: bool) -> Allocates:
        """From now on, less urgent requests leave some memory for these."""
        ranked = self._ranked.get((priority, has_deadline))
        if ranked is None:
            rank = rank_of(priority, has_deadline=has_deadline)
            self._reserves.expect(rank)
            ranked = self._ranked[priority, has_deadline] = _Ranked(self, rank)
        return ranked

    def successor(self, limit: int) -> "Allocator":
        """An empty one, which keeps memory for the same urgent requests."""
        new = Allocator(limit)
        for rank in self._reserves.ranks:
            new._reserves.expect(rank)
        return new

    def allocate(self, size: int, rank: int | None = None) -> Block:
        size = _size_class(size)
        with self._lock:
            if self._closed:
                raise ClosedError("the runtime is closed")
            if self._returned:
                self._collect()
            if self._in_use + size > self._limit:
                raise ResourceExhaustedError(
                    f"{size} more bytes of shared memory, on top of {self._in_use} in use, "
                    f"would pass the memory_limit of {self._limit}",
                    transient=size <= self._limit,
                )
            most = None if rank is None else self._reserves.shortfall(rank, size, self._in_use)
            if most is not None:
                raise ResourceExhaustedError(
                    f"{size} more bytes of shared memory, on top of {self._in_use} in use, would pass the {most} that "
                    f"such requests may have; the rest of the memory_limit of {self._limit} is for more urgent ones",
                    transient=size <= most,
                )
            warm = self._warm[size] or self._stale[size]
            if warm:
                self._warm_bytes -= size
                place = warm.pop()
            else:
                if self._in_use + self._warm_bytes + size > min(self._limit, 2 * self._peak + _SLACK):
                    self._shed()
                place = self._cold[size].pop() if self._cold[size] else self._carve(size)
            self._in_use += size
            if self._in_use > self._peak:
                self._peak = self._in_use
            if rank is not None:
                self._reserves.count(rank, size)
        return Block(self, *place, size, rank)

    def spare(self) -> float:
        """The bytes that may go to guesses, which should not be what makes any request fail."""
        with self._lock:
            self._collect()
            return self._limit * _MOST_IN_USE_FOR_A_GUESS - self._in_use

    def take_back(self, segment: Segment, offset: int, size: int, rank: int | None) -> None:
        if not self._is_retired:
            self._returned.append((segment, offset, size, rank))
        # A forked child shares these pages with its parent, which may still be using them. And `os` is None in a
        # finaliser that runs as Python shuts down.
        elif os is not None and os.getpid() == self._pid:
            release_pages(segment.address + offset, size)

    def usage(self) -> dict[str, int]:
        """In bytes."""
        with self._lock:
            self._collect()
            return {"in_use": self._in_use, "spare": self._warm_bytes, "peak": self._peak, "limit": self._limit}

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise WrongLoopError("this runtime belongs to another process; a forked child must start its own")

    def trim(self) -> None:
        """Give back the pages of the blocks that nobody has wanted since the last call. It may take a while."""
        with self._lock:
            self._collect()
            unwanted, self._stale, self._warm = self._stale, self._warm, collections.defaultdict(list)
            self._warm_bytes -= sum(size * len(places) for size, places in unwanted.items())
        self._cool(unwanted)

    def close(self) -> None:
        """As `retire`, and it hands out no more."""
        self._closed = True
        self.retire()

    def retire(self) -> None:
        """No block is used again. Those in use stay valid, and pin no pages but their own. It may take a while."""
        with self._lock:
            self._is_retired = True
            self._collect()
            unwanted = self._take_spares()
            self._cold.clear()
            self._ranked.clear()
            self._segment = None
        self._cool(unwanted)

    def _collect(self) -> None:
        while self._returned:
            segment, offset, size, rank = self._returned.pop()
            if rank is not None:
                self._reserves.count(rank, -size)
            self._warm[size].append((segment, offset))
            self._in_use -= size
            self._warm_bytes += size

    def _shed(self) -> None:
        """Give back the pages of all the freed blocks, without holding up whoever is allocating."""
        is_quick = self._warm_bytes <= _QUICKLY_RELEASED
        unwanted = self._take_spares()
        if is_quick:
            _release_all(unwanted)
            self._keep_cold(unwanted)
        else:
            threading.Thread(target=self._cool, args=(unwanted,), name="nnsched-pages", daemon=True).start()

    def _take_spares(self) -> _Places:
        spares, self._warm, self._warm_bytes = self._warm, collections.defaultdict(list), 0
        while self._stale:
            size, places = self._stale.popitem()
            spares[size] += places
        return spares

    def _cool(self, unwanted: _Places) -> None:
        """Without the lock."""
        _release_all(unwanted)
        with self._lock:
            if not self._is_retired:
                self._keep_cold(unwanted)

    def _keep_cold(self, released: _Places) -> None:
        for size, places in released.items():
            self._cold[size] += places

    def _carve(self, size: int) -> _Place:
        alignment = mmap.PAGESIZE if size >= 4 * mmap.PAGESIZE else _ALIGNMENT
        offset = _round_up(self._top, alignment)
        if self._segment is None or offset + size > len(self._segment):
            usual = _FIRST_SEGMENT if self._segment is None else min(2 * len(self._segment), _LARGEST_SEGMENT)
            self._segment, offset = Segment.create(max(size, usual)), 0
        self._top = offset + size
        return self._segment, offset


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@functools.lru_cache(1024)
def _size_class(size: int) -> int:
    """Four classes to each doubling."""
    next_power_of_two = 1 << size.bit_length()
    return _round_up(max(size, 1), max(_ALIGNMENT, next_power_of_two // 8))


def _release_all(blocks: _Places) -> None:
    """Neighbours together, since small blocks share their pages."""
    spans = ((segment, offset, size) for size, places in blocks.items() for segment, offset in places)
    starts: dict[tuple[Segment, int], int] = {}  # of each run of neighbours, by its segment and its end
    for segment, offset, size in sorted(spans, key=lambda span: span[1]):
        starts[segment, offset + size] = starts.pop((segment, offset), offset)
    for (segment, end), start in starts.items():
        release_pages(segment.address + start, end - start)
