"""Chooses a device for each node.

A node goes where the caller has pinned it; or else where a proposal wishes it; or else to the cheapest device that
supports it. Among equally cheap devices, the one that supports most of the model wins, and then the first listed.

A group of dequantise, operation and quantise stays together unless a pin or a lack of support forces a cut. Dequantise
nodes, and nodes that read only constants, get no device: they are repeated in each step that reads them.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from nnsched._errors import UnsupportedError
from nnsched._graph import Graph
from nnsched._planning.plan import Reason

_RUNTIME = "\0"  # no device's name starts so


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An allowed device. `support` gives a flag for each node; it may take seconds, so it is called only at need.

    `costs` has exceptions to `cost`, by the kind of work. `obstacle` says why the device does not get a node.
    A node that `is_inexact` on it goes there only if it is pinned there, or is exact nowhere. One that
    `is_unwanted` goes there only if it is pinned. A device that `defers` comes after the others of its cost.
    """

    name: str
    cost: float
    support: Callable[[], Sequence[bool]]
    costs: Mapping[str, float] = dataclasses.field(default_factory=dict)
    obstacle: Callable[[int], str | None] = lambda position: None
    defers: bool = False
    is_inexact: Callable[[int], bool] = lambda position: False
    is_unwanted: Callable[[int], bool] = lambda position: False


@dataclasses.dataclass(frozen=True)
class Placement:
    """Nodes by position. One that has no device is computed again in every step that reads it."""

    devices: dict[int, str]
    reasons: dict[int, Reason | str]  # text says what kept the node off a better device
    followers: dict[int, int]  # a quantise node → the node whose step it must share


def place(
    graph: Graph,
    candidates: Sequence[Candidate],
    pins: Mapping[int, str],
    wishes: Mapping[int, str] | None = None,
    *,
    steered: Collection[int] = (),
    kind_of: Callable[[int], str] = lambda position: "",
) -> Placement:
    """`pins` maps positions to the devices that the caller chose, and `wishes` to those to use if they can.

    The runtime itself runs the `steered` nodes, so each gets a device of its own. Raises `UnsupportedError`.
    """
    return _Placer(graph, candidates, pins, wishes or {}, steered, kind_of).place()


class _Placer:
    def __init__(
        self,
        graph: Graph,
        candidates: Sequence[Candidate],
        pins: Mapping[int, str],
        wishes: Mapping[int, str],
        steered: Collection[int],
        kind_of: Callable[[int], str],
    ) -> None:
        self._graph = graph
        self._nodes = graph.nodes
        self._pins, self._pinned_devices, self._wishes = pins, set(pins.values()), wishes
        self._candidates = {candidate.name: candidate for candidate in candidates}
        self._steered = steered
        self._kind_of = kind_of if any(candidate.costs for candidate in candidates) else lambda position: ""
        self._rankings: dict[str, list[str]] = {}
        self._support = {candidate.name: functools.cache(candidate.support) for candidate in candidates}
        self._producer = {name: position for position, node in enumerate(self._nodes) for name in node.outputs}
        self._consumers: defaultdict[int, list[int]] = defaultdict(list)
        for position in range(len(self._nodes)):
            for producer in self._producers(position):
                self._consumers[producer].append(position)

    def place(self) -> Placement:
        for position, device in self._pins.items():
            if not self._supports(device, position):
                raise UnsupportedError(
                    f"placement puts {self._nodes[position].operation} on {device}, which cannot run it"
                    f"{self._obstacles([device], position)}"
                )
        followers = self._followers()
        groups: dict[int, list[int]] = {}
        for position in range(len(self._nodes)):
            groups.setdefault(followers.get(position, position), []).append(position)

        placement = Placement({}, {}, {})
        repeatable = self._repeatable()
        hosts: dict[int, set[str]] = {}
        # Consumers first, since what is cheap to repeat goes wherever they went.
        for leader, members in reversed(groups.items()):
            if repeatable.issuperset(members) and self._can_repeat(members, hosts):
                continue
            dequantisers = [p for p in self._producers(leader) if self._nodes[p].role == "dequantise"]
            for position in members:
                # A quantised group moves as one if it can, and as much of it as can if not.
                device, reason = self._choose(position, [members + dequantisers, members, [position]])
                placement.devices[position], placement.reasons[position] = device, reason
                hosts[position] = {device}
                read = {placement.followers.get(earlier, earlier) for earlier in self._producers(position)}
                if read == {leader} and device == placement.devices[leader]:
                    placement.followers[position] = leader
        self._keep_copies_near(placement)
        return placement

    def _supports(self, device: str, position: int) -> bool:
        return device in self._support and position not in self._steered and self._support[device]()[position]

    def _runs(self, device: str, position: int) -> bool:
        """Whether the planner may put the node there of its own accord."""
        if not self._may_have(device, position):
            return False
        return self._is_exact(device, position) or not any(self._is_exact(other, position) for other in self._support)

    def _is_exact(self, device: str, position: int) -> bool:
        return self._may_have(device, position) and not self._candidates[device].is_inexact(position)

    def _may_have(self, device: str, position: int) -> bool:
        # In this order, so that a device which is wanted for nothing is never asked.
        is_wanted = device in self._candidates and not self._candidates[device].is_unwanted(position)
        return is_wanted and self._supports(device, position)

    def _obstacles(self, devices: Collection[str], position: int) -> str:
        found = "; ".join(filter(None, (self._candidates[device].obstacle(position) for device in devices)))
        return f" ({found})" if found else ""

    def _producers(self, position: int) -> list[int]:
        return list({self._producer[name]: None for name in self._nodes[position].inputs if name in self._producer})

    def _ranking(self, kind: str) -> list[str]:
        """Cheapest first; among equals, the one that covers most, because every cut costs something."""
        if kind not in self._rankings:
            costs = {name: candidate.costs.get(kind, candidate.cost) for name, candidate in self._candidates.items()}
            standing = {name: (cost, self._candidates[name].defers) for name, cost in costs.items()}
            scored: list[tuple[tuple[float, bool], int, int, str]] = []
            for name in sorted(standing, key=standing.__getitem__):
                lacking = sum(not self._is_exact(name, position) for position in range(len(self._nodes)))
                lacking -= len(self._steered)
                scored.append((standing[name], lacking, len(scored), name))
                if not lacking:
                    break
            self._rankings[kind] = [name for *_, name in sorted(scored)]
        return self._rankings[kind]

    def _choose(self, position: int, groups: list[list[int]]) -> tuple[str, Reason | str]:
        if position in self._steered:
            return f"{_RUNTIME}{position}", ""
        if position in self._pins:
            return self._pins[position], Reason.PINNED
        for group in groups:
            for device in (self._pins[member] for member in group if member in self._pins):
                if all(self._supports(device, member) for member in group):
                    return device, Reason.PINNED
            wish = self._wishes.get(group[0])
            if wish and all(self._runs(wish, member) for member in group):
                return wish, Reason.MEASURED
            ranking = self._ranking(self._kind_of(group[0]))
            for device in ranking:
                if all(self._runs(device, member) for member in group):
                    best = wish or ranking[0]
                    obstacles = filter(None, map(self._candidates[best].obstacle, group))
                    return device, Reason.DECLARED if device == best else next(obstacles, f"not supported by {best}")
        placeless = (p for p in range(position + 1) if not any(self._runs(name, p) for name in self._support))
        culprit = next(p for p in placeless if p not in self._steered)
        raise UnsupportedError(
            f"no device runs {self._nodes[culprit].operation}; tried {', '.join(self._candidates)}"
            f"{self._obstacles(self._candidates, culprit)}. Allow, or install, a driver that has it"
        )

    def _followers(self) -> dict[int, int]:
        followers: dict[int, int] = {}
        for position, node in enumerate(self._nodes):
            if node.role == "quantise" and node.inputs and node.inputs[0] in self._producer:
                leader = self._producer[node.inputs[0]]
                # With a scale computed elsewhere, the pair could have another step both before and after it.
                if self._producers(position) == [leader]:
                    followers[position] = followers.get(leader, leader)
        return followers

    def _repeatable(self) -> set[int]:
        """Nodes better computed beside their readers: engines fold constants, and fuse a dequantise with its reader."""
        constant: set[int] = set()
        for position, node in enumerate(self._nodes):
            if node.role != "random" and all(self._producer.get(name) in constant for name in node.inputs):
                constant.add(position)
        dequantisers = {position for position, node in enumerate(self._nodes) if node.role == "dequantise"}
        return (constant | dequantisers) - {self._producer[name] for name in self._graph.outputs.values()}

    def _can_repeat(self, members: list[int], hosts: dict[int, set[str]]) -> bool:
        """Whether every device that reads these nodes may compute them. If so, note those devices in `hosts`."""
        readers = [reader for member in members for reader in self._consumers[member] if reader not in members]
        wanted = {device for reader in readers for device in hosts[reader]}
        if not all(self._may_repeat(member, device) for member in members for device in wanted):
            return False
        hosts.update(dict.fromkeys(members, wanted))
        return True

    def _may_repeat(self, position: int, device: str) -> bool:
        if position in self._pins:
            return self._pins[position] == device
        if device not in self._pinned_devices:
            return self._runs(device, position)
        # To pin an operation is to pin its constants and, in a quantised model, that device's quantised arithmetic.
        is_fit = self._nodes[position].role == "dequantise" or not self._candidates[device].is_inexact(position)
        return self._supports(device, position) if is_fit else self._runs(device, position)

    def _keep_copies_near(self, placement: Placement) -> None:
        """Copying an input or a weight to an output is no reason to bring in another device."""
        used = {device: None for position, device in placement.devices.items() if not self._nodes[position].implicit}
        for position, node in enumerate(self._nodes):
            if node.implicit and placement.devices[position] not in used:
                near = (device for device in used if self._runs(device, position))
                placement.devices[position] = next(near, placement.devices[position])
