"""Groups placed nodes into steps.

Nodes of one device share a step if they wait for the same steps of other devices, and are awaited by the same ones.
Merging any further would make some node wait for, or hold up, work that it has nothing to do with.
"""

import dataclasses
import graphlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nnsched._graph import Graph
from nnsched._planning.placement import Placement
from nnsched._planning.plan import Reason


@dataclasses.dataclass(frozen=True)
class StepOutline:
    """A step before its graph is cut out: the positions of its nodes, producers first, and the values at its edge.

    One that the runtime steers has the outlines of each of its `bodies`.
    """

    device: str
    positions: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reasons: tuple[Reason | str, ...] = ()
    bodies: tuple[Sequence["StepOutline"], ...] = ()


def form_steps(graph: Graph, placement: Placement) -> list[StepOutline]:
    """The steps, each after those that it reads from."""
    device = placement.devices
    producer = {name: position for position, node in enumerate(graph.nodes) for name in node.outputs}

    # A unit is what is never cut: a placed node, the quantise nodes that follow it, and the repeated nodes it reads.
    members: dict[int, set[int]] = {}
    for position in sorted(device):
        unit = members.setdefault(placement.followers.get(position, position), set())
        pending = [position]
        while pending:
            member = pending.pop()
            unit.add(member)
            read = (producer[name] for name in graph.nodes[member].inputs if name in producer)
            pending += [earlier for earlier in read if earlier not in device and earlier not in unit]

    before: dict[int, set[int]] = {}
    after: dict[int, set[int]] = {unit: set() for unit in members}
    for leader, unit in members.items():
        read = (producer[name] for member in unit for name in graph.nodes[member].inputs if name in producer)
        before[leader] = {placement.followers.get(earlier, earlier) for earlier in read if earlier not in unit}
        for earlier in before[leader]:
            after[earlier].add(leader)

    waiting_alike = _group(members, before, device, dict.fromkeys(members, 0))
    # Each group whole, and after all that read from it, so that their final division is known.
    backwards = [unit for group in reversed(_sorted(waiting_alike, before)) for unit in reversed(group)]
    step_of = _group(backwards, after, device, waiting_alike)

    # A step that only reshapes is not worth a trip to a worker. It joins its one reader, if that is on the same device.
    for group in reversed(_sorted(step_of, before)):
        readers = {step_of[later]: device[later] for unit in group for later in after[unit]}
        readers.pop(step_of[group[0]], None)
        trivial = all(graph.nodes[unit].role == "reshape" for unit in group)
        if trivial and list(readers.values()) == [device[group[0]]]:
            step_of.update(dict.fromkeys(group, next(iter(readers))))

    groups = _sorted(step_of, before)
    steps = [sorted(set().union(*(members[unit] for unit in group))) for group in groups]
    return _connect(graph, placement, steps, [device[group[0]] for group in groups])


def _group(
    units: Iterable[int], neighbours: Mapping[int, set[int]], device: Mapping[int, str], within: Mapping[int, int]
) -> dict[int, int]:
    """Number the units by the groups of other devices that they reach through `neighbours`, which come first.

    Units that differ in `within` stay apart. Sets of groups are bit masks.
    """
    group_of: dict[int, int] = {}
    numbers: dict[tuple[str, int, int], int] = {}
    reach: defaultdict[int, int] = defaultdict(int)
    own: defaultdict[str, int] = defaultdict(int)
    for unit in units:
        reached = 0
        for neighbour in neighbours[unit]:
            reached |= reach[group_of[neighbour]]
        key = device[unit], within[unit], reached & ~own[device[unit]]
        group = group_of[unit] = numbers.setdefault(key, len(numbers))
        own[device[unit]] |= 1 << group
        reach[group] |= reached | 1 << group
    return group_of


def _sorted(group_of: Mapping[int, int], before: Mapping[int, set[int]]) -> list[list[int]]:
    """The units of each group, with producers first at both levels."""
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for unit in sorted(group_of):
        groups[group_of[unit]].append(unit)
    needs = {
        group: sorted({group_of[earlier] for unit in units for earlier in before[unit]} - {group})
        for group, units in groups.items()
    }
    return [groups[group] for group in graphlib.TopologicalSorter(needs).static_order()]


def _connect(graph: Graph, placement: Placement, steps: list[list[int]], devices: list[str]) -> list[StepOutline]:
    written = [dict.fromkeys(name for p in positions for name in graph.nodes[p].outputs) for positions in steps]
    inputs = [
        tuple({name: None for p in positions for name in graph.nodes[p].inputs if name not in own})
        for positions, own in zip(steps, written, strict=True)
    ]
    wanted = set(graph.outputs.values()).union(*inputs)
    outlines = []
    for device, positions, read, own in zip(devices, steps, inputs, written, strict=True):
        reasons = tuple({placement.reasons[p]: None for p in positions if p in placement.reasons})
        outlines.append(
            StepOutline(device, tuple(positions), read, tuple(name for name in own if name in wanted), reasons)
        )
    return outlines
