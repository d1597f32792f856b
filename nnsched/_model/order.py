"""Puts the nodes of one graph in order, and refuses a graph that has none."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from nnsched._errors import InvalidModelError
from nnsched._graph import Node


def needed_in_order(nodes: Sequence[Node], given: Container[str], outputs: Iterable[str]) -> list[int]:
    """The positions of the nodes that the outputs need: producers first, and otherwise as in the file."""
    producer: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in node.outputs:
            if name in given or name in producer:
                raise InvalidModelError(f"value {name!r} is written twice, the second time by {node.operation}")
            producer[name] = position

    needed: set[int] = set()
    wanted: list[tuple[str, object]] = [(name, "the model's outputs") for name in outputs]
    while wanted:
        name, reader = wanted.pop()
        if name not in producer:
            raise InvalidModelError(f"nothing produces the value {name!r}, needed by {reader}")
        position = producer[name]
        if position not in needed:
            needed.add(position)
            wanted += [(value, nodes[position].operation) for value in nodes[position].inputs if value not in given]

    needs = [{producer[name] for name in node.inputs if name in producer} for node in nodes]
    consumers = defaultdict(list)
    for position, producers in enumerate(needs):
        for earlier in producers:
            consumers[earlier].append(position)
    ready = [position for position, producers in enumerate(needs) if not producers]
    order = []
    while ready:
        done = heapq.heappop(ready)
        order.append(done)
        for position in consumers[done]:
            needs[position].remove(done)
            if not needs[position]:
                heapq.heappush(ready, position)
    if len(order) < len(nodes):
        raise InvalidModelError(f"{nodes[_in_a_cycle(needs)].operation} is in a cycle: it needs its own result")
    return [position for position in order if position in needed]


def _in_a_cycle(unmet: list[set[int]]) -> int:
    position, seen = next(position for position, producers in enumerate(unmet) if producers), set()
    while position not in seen:
        seen.add(position)
        position = min(unmet[position])
    return position
