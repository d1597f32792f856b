"""A priority queue whose items can be moved and removed."""

import heapq
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Heap(Generic[Item]):
    """Lowest rank first. Ranks, and items among equal ranks, must be comparable."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, Item]] = []
        self._current: dict[Item, tuple[Any, Item]] = {}

    def __len__(self) -> int:
        return len(self._current)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._current)

    def put(self, item: Item, rank: Any) -> None:
        """Add the item, or give it a new rank."""
        self.discard(item)
        entry = self._current[item] = rank, item
        heapq.heappush(self._entries, entry)

    def discard(self, item: Item) -> None:
        # The entry stays behind until it reaches the top, or until such entries are the majority.
        if self._current.pop(item, None) is not None and len(self._entries) > 2 * len(self._current) + 32:
            self._entries = list(self._current.values())
            heapq.heapify(self._entries)

    def first(self) -> tuple[Any, Item]:
        """The rank and the item."""
        while self._current.get(self._entries[0][1]) is not self._entries[0]:
            heapq.heappop(self._entries)
        return self._entries[0]
