"""Ways to spread a model over devices that may be worth measuring.

Each is a wish for a device for every node, by position. `work` is a rough figure for each node's arithmetic, and
`speeds` one for each device. Only their ratios matter, and only for what to propose: measuring decides.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from nnsched._graph import Graph
from nnsched._planning.steps import StepOutline

Wishes = dict[int, str]

# An *island* is a step of one device between those of others. One with less than such a part of the model's work may
# not pay for its two cuts, so a plan without them is proposed for each of these.
_SMALL_ISLANDS = 0.02, 0.15
# The part of the work that must be able to run beside the rest.
_WORTH_BRANCHING = 0.15


def without_islands(
    outlines: Sequence[StepOutline], device: str, other: str, work: Sequence[float]
) -> Iterator[Wishes]:
    """As `outlines`, with the small steps of `device` handed to `other`."""
    for share in _SMALL_ISLANDS:
        limit, wishes = share * sum(work), {}
        for outline in outlines:
            small = outline.device == device and sum(work[position] for position in outline.positions) < limit
            wishes.update(dict.fromkeys(outline.positions, other if small else outline.device))
        yield wishes


def apart(speeds: Mapping[str, float], rivals: Mapping[str, Collection[str]]) -> dict[str, float]:
    """The fastest devices that share no cores."""
    chosen: dict[str, float] = {}
    for device in sorted(speeds, key=lambda name: -speeds[name]):
        if chosen.keys().isdisjoint(rivals[device]):
            chosen[device] = speeds[device]
    return chosen


def branches(graph: Graph, work: Sequence[float], speeds: Mapping[str, float]) -> Wishes | None:
    """Large branches side by side, each on the device that would finish it first, and the rest on the fastest."""
    fastest = max(speeds, key=speeds.__getitem__)
    wishes, moved = dict.fromkeys(range(len(work)), fastest), 0.0
    for parallel in _parallel_parts(graph, work):
        busy = dict.fromkeys([fastest, *speeds], 0.0)
        for size, part in sorted(((sum(work[p] for p in part), part) for part in parallel), reverse=True):
            device = min(busy, key=lambda name: (busy[name] + size) / speeds[name])
            if device != fastest and size >= _SMALL_ISLANDS[0] * sum(work):
                wishes.update(dict.fromkeys(part, device))
                moved += size
            busy[wishes[part[0]]] += size
    return wishes if moved >= _WORTH_BRANCHING * sum(work) > 0 else None


def _parallel_parts(graph: Graph, work: Sequence[float]) -> list[list[list[int]]]:
    """Between each two nodes that all the data passes through, the groups of nodes that never meet."""
    source = dict.fromkeys(graph.inputs, -1)
    reads: dict[int, set[int]] = {}
    for position, node in enumerate(graph.nodes):
        earlier = {source[name] for name in node.inputs if name in source}
        if earlier:  # constants are repeated anyway
            reads[position] = earlier
            source.update(dict.fromkeys(node.outputs, position))
    last_reader = {earlier: position for position, its in reads.items() for earlier in its}
    last_reader.update((source[name], len(work)) for name in graph.outputs.values() if name in source)

    stretches: list[list[int]] = [[]]
    reach = last_reader.get(-1, -1)
    for position in reads:
        if reach <= position:
            stretches.append([])
        else:
            stretches[-1].append(position)
        reach = max(reach, last_reader.get(position, position))
    return [_connected(stretch, reads) for stretch in stretches if stretch]


def _connected(positions: list[int], reads: Mapping[int, set[int]]) -> list[list[int]]:
    leader = {position: position for position in positions}

    def find(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    for position in positions:
        for earlier in reads[position] & leader.keys():
            leader[find(earlier)] = find(position)
    groups = defaultdict(list)
    for position in positions:
        groups[find(position)].append(position)
    return list(groups.values())
