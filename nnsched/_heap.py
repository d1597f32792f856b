"""A priority queue whose items can be moved and removed."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
_serials = itertools.count()  # one for all, so that the entries of two heaps can be compared too


class Heap(Generic[Item]):
    """Lowest rank first, and then the oldest.

    `items` and `entries` are for reading only; the first entry is that of the first item.
    """

    def __init__(self) -> None:
        self.items: dict[Item, tuple[Any, int, Item]] = {}
        self.entries: list[tuple[Any, int, Item]] = []

    def put(self, item: Item, rank: Any) -> None:
        """Add the item, or give it a new rank."""
        if item in self.items:
            self.discard(item)
        entry = self.items[item] = rank, next(_serials), item
        heapq.heappush(self.entries, entry)

    def discard(self, item: Item) -> None:
        # The entry stays behind until it reaches the top, or until such entries are the majority.
        items, entries = self.items, self.entries
        if items.pop(item, None) is None:
            return
        if len(entries) > 2 * len(items) + 32:
            entries[:] = items.values()
            heapq.heapify(entries)
        while entries and items.get(entries[0][2]) is not entries[0]:
            heapq.heappop(entries)

    def first(self) -> Item:
        return self.entries[0][2]

    def lowest(self, default: float) -> float:
        """The first item's rank."""
        rank: float = self.entries[0][0] if self.entries else default
        return rank

    def __iter__(self) -> Iterator[Item]:
        """In order, at a cost that grows with the items taken. The heap must not change meanwhile."""
        entries = self.entries
        frontier = [(entry, 0) for entry in entries[:1]]
        while frontier:
            entry, index = heapq.heappop(frontier)
            if self.items.get(entry[2]) is entry:
                yield entry[2]
            for child in range(2 * index + 1, min(2 * index + 3, len(entries))):
                heapq.heappush(frontier, (entries[child], child))
