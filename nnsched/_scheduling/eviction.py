"""Which models are unloaded to make room for another.

A load costs as much as several requests, so a model that is loaded goes on serving its queue, ahead of older requests
for models that are not. That lasts for a *turn*, which is so long that loading is a small part of the time.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from nnsched._scheduling.accounts import is_urgent
from nnsched._scheduling.plan import ScheduledPlan
from nnsched._scheduling.tuning import LATELY, REMEMBERED, SLICE, SMALL_PART

Sizes = Mapping[str | None, int]  # bytes on each card, and with None in the machine's own memory

# A caller that waits for each result is back with its next request within so many seconds.
_BETWEEN_REQUESTS = SLICE / 4


class Place(NamedTuple):
    """In the scheduler's order: the lowest goes first."""

    negated_priority: int
    deadline: float
    since: float


class Want(msgspec.Struct, frozen=True, kw_only=True):
    """One that `is_tight` has had deadlines that leave no time for a load. A compile never takes room from those."""

    place: Place
    reload: float
    is_tight: bool = False
    is_compile: bool = False


class Loaded(msgspec.Struct, frozen=True, kw_only=True):
    """A model that is not pinned. `head` is the most urgent of its requests that are ready or running.

    `rate` counts its recent requests, and `priority` is that of the latest.
    """

    sizes: Sizes
    head: Place | None
    priority: int
    is_tight: bool
    rate: float
    reload: float
    loaded_at: float
    last_use: float
    has_served: bool  # since it was loaded


class Verdict(enum.Enum):
    WAIT = enum.auto()
    NO_ROOM = enum.auto()  # not even with all of them gone that it may ever unload


def first_place(plans: Iterable[ScheduledPlan]) -> Place | None:
    """Of the requests to these plans that are ready or running."""
    places = []
    for route in (route for plan in plans for route in plan.routes):
        executions = [flow.queue.first().execution for flow in route.flows.values() if flow.queue.items]
        jobs = (job for account in route.tenant.accounts.values() for job in account.jobs)
        executions += [member.execution for job in jobs for member in job.members[:1]]
        places += [Place(*execution.urgency, execution.submitted) for execution in executions]
    return min(places, default=None)


def choose(want: Want, lacking: Sizes, loaded: list[Loaded], now: float) -> list[int] | Verdict:
    """The places in `loaded` of those to unload now. It gives all that it takes, or none."""
    useful = [place for place, each in enumerate(loaded) if any(each.sizes.get(where) for where in lacking)]
    useful.sort(key=lambda place: _cost_of_losing(loaded[place], now))
    ordinary = [place for place in useful if not _is_needed(loaded[place], want, now)]
    if _enough(ordinary, lacking, loaded) is None and not want.is_compile:
        ordinary += [place for place in useful if place not in ordinary]
    best = _enough(ordinary, lacking, loaded)
    if best is None:
        return Verdict.NO_ROOM
    free_to_go = [place for place in ordinary if _gives_way(loaded[place], want, now)]
    # A job that is under way has to end first, however long it is. So an urgent request prefers idle models.
    if is_urgent(-want.place.negated_priority, want.place.deadline < math.inf):
        idle = [place for place in free_to_go if loaded[place].head is None]
        if at_once := _enough(idle, lacking, loaded):
            return at_once
    if set(best) <= set(free_to_go):
        return best
    # A model that is used often is not given up merely because those that are used seldom are busy for a moment.
    is_patient = want.place.deadline == math.inf and now - want.place.since < want.reload / SMALL_PART
    return (None if is_patient else _enough(free_to_go, lacking, loaded)) or Verdict.WAIT


def _cost_of_losing(model: Loaded, now: float) -> tuple[bool, float, float]:
    """Idle models go first. Among equals, a model is worth the loading that it saves for each byte that it takes.

    Each step of priority multiplies that by eight. The longest unused breaks a tie.
    """
    is_active = model.head is not None or now - model.last_use < LATELY
    per_byte = model.rate * model.reload / max(1, sum(model.sizes.values()))
    return is_active, per_byte / SMALL_PART**model.priority, model.last_use


def _is_needed(model: Loaded, want: Want, now: float) -> bool:
    """For its deadlines. Then it goes only if the other could otherwise never be loaded."""
    priority = -want.place.negated_priority
    if not model.is_tight or want.is_compile:
        return model.is_tight
    is_active = model.head is not None or now - model.last_use < LATELY
    return not want.is_tight or priority < model.priority or (is_active and priority == model.priority)


def _gives_way(model: Loaded, want: Want, now: float) -> bool:
    """Now. Any job that it has is left to end first."""
    place, is_needed = want.place, _is_needed(model, want, now)
    if now - place.since >= REMEMBERED and (model.has_served or model.head is None):  # so that nothing starves for good
        return now - model.loaded_at >= max(LATELY, model.reload / SMALL_PART) or model.head is None
    if model.head is None and now - model.last_use >= (LATELY if is_needed else _BETWEEN_REQUESTS):
        return True
    head = model.head or Place(-model.priority, now if is_needed else math.inf, now)
    if place.negated_priority != head.negated_priority:
        return place.negated_priority < head.negated_priority
    if place.deadline < math.inf and place < head:  # it waits for as much of the turn as it can afford
        is_pressed = head.deadline == math.inf or place.deadline - now < want.reload / SMALL_PART
        if is_pressed and model.has_served:
            return True
    has_had_its_turn = model.has_served and now - model.loaded_at >= model.reload / SMALL_PART
    return has_had_its_turn and (place < head or head.deadline == math.inf)


def _enough(places: list[int], lacking: Sizes, loaded: list[Loaded]) -> list[int] | None:
    """The first of them that make up what is lacking, without any that the later ones have made needless."""

    def is_enough(chosen: Iterable[int]) -> bool:
        return all(sum(loaded[each].sizes.get(where, 0) for each in chosen) >= size for where, size in lacking.items())

    chosen: list[int] = []
    for place in places:
        chosen.append(place)
        if is_enough(chosen):
            for earlier in reversed(chosen[:-1]):
                if is_enough(rest := [each for each in chosen if each != earlier]):
                    chosen = rest
            return chosen
    return None
