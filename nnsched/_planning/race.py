"""The standings among plans that are being measured: who leads, and on what evidence. It runs nothing."""

import dataclasses
import enum
import math
import statistics
from collections.abc import Mapping, Sequence

from nnsched._planning import costs
from nnsched._planning.plan import Plan, Trial
from nnsched._planning.setup import Setup

_OUT_OF_THE_RACE = 1.5  # times the best


class Flaw(enum.Enum):
    FAILED = enum.auto()
    TOO_SLOW = enum.auto()
    WRONG = enum.auto()
    UNCHECKED = enum.auto()


@dataclasses.dataclass(eq=False)
class Entrant:
    """A plan in a race, with what has been found out about it. A `flaw` puts it out, and `complaint` tells the user.

    The declared plan `is_default`, and so is the home engine's. Those win unless another is shown to be faster.
    """

    plan: Plan
    is_default: bool
    turns: dict[int, float] = dataclasses.field(default_factory=dict)  # its cost, by lap
    is_checked: bool = False  # on the variations of the sample
    proven_outputs: set[str] = dataclasses.field(default_factory=set)  # those that have agreed, and were not blank
    flaw: Flaw | None = None
    complaint: str = ""

    @property
    def cost(self) -> float:
        return statistics.median(self.turns.values()) if self.turns else math.inf

    @property
    def devices(self) -> list[str]:
        return sorted(self.plan.devices)

    def leave_unchecked(self, why: str) -> None:
        self.flaw, self.complaint = Flaw.UNCHECKED, f"unchecked: {why}"

    def beside(self, other: "Entrant") -> tuple[list[float], list[float]]:
        """The costs of both, in the laps that they shared."""
        laps = self.turns.keys() & other.turns.keys()
        return [self.turns[lap] for lap in laps], [other.turns[lap] for lap in laps]


class Race:
    """Among plans that are about as fast, the earlier in `entrants` wins."""

    def __init__(self, setup: Setup) -> None:
        self.entrants: list[Entrant] = []
        self._setup = setup

    def standing(self) -> list[Entrant]:
        return [each for each in self.entrants if not each.flaw and each.turns]

    def holder(self) -> Entrant | None:
        """The plan that the others have to beat."""
        standing = self.standing()
        return _cheapest([each for each in standing if each.is_default] or standing[:1])

    def leader(self) -> Entrant | None:
        """The plan that would win now: the best of those that have clearly beaten the holder, or else the holder."""
        holder = self.holder()
        if holder is None:
            return None
        challengers = [each for each in self._faster(holder) if costs.is_beyond_noise(*each.beside(holder))]
        return _cheapest(challengers) or holder

    def is_undecided(self) -> bool:
        """Whether a plan seems to be faster than the holder, but that may still be luck."""
        holder = self.holder()
        return holder is not None and holder is self.leader() and bool(self._faster(holder))

    def is_hopeless(self, entrant: Entrant) -> bool:
        best = min((each.cost for each in self.standing()), default=math.inf)
        return len(entrant.turns) > 1 and costs.beats(best * _OUT_OF_THE_RACE, entrant.cost)

    def speeds(self) -> Mapping[str, float]:
        """Of the devices that have run the whole model."""
        whole = (each for each in self.standing() if len(each.plan.steps) == 1)
        return {each.devices[0]: 1 / each.cost for each in whole if each.devices[0] in self._setup.contenders()}

    def report(self, winner: Entrant | None) -> list[Trial]:
        return [
            Trial(each.plan.name, each.cost if each in self.standing() else None, self._verdict(each, winner))
            for each in self.entrants
        ]

    def _verdict(self, entrant: Entrant, winner: Entrant | None) -> str:
        if entrant.flaw:
            return entrant.complaint
        if not entrant.turns:
            return "not timed"
        if entrant is winner:
            return "chosen"
        if winner is None or entrant.cost >= winner.cost:
            return "no faster"
        is_faster = costs.is_faster(*entrant.beside(winner))
        return "faster, but within the noise" if is_faster else "not faster by enough"

    def _faster(self, holder: Entrant) -> list[Entrant]:
        return [each for each in self.standing() if not each.is_default and costs.is_faster(*each.beside(holder))]


def _cheapest(entrants: Sequence[Entrant]) -> Entrant | None:
    return entrants[costs.choose([each.cost for each in entrants])] if entrants else None
