"""Whom a model belongs to. That decides which workers it may share, and whose turns its compiles take."""

import anyio

from nnsched._os import machine

_COMPILES_AT_ONCE = 8  # each takes descriptors and a worker while it lasts
_FEWEST_HELPERS, _MOST_HELPERS = 2, 4  # each has a whole model in its memory
_URGENT_HELPERS = 16


def helpers_at_once() -> int:
    return min(max(_FEWEST_HELPERS, machine.usable_cores()), _MOST_HELPERS)


class Owner:
    """One program, or all the programs that share one model. Two owners wait for none of each other's turns."""

    def __init__(self) -> None:
        self.compiles = anyio.Semaphore(_COMPILES_AT_ONCE)
        self.helpers, self.urgent_helpers = anyio.Semaphore(helpers_at_once()), anyio.Semaphore(_URGENT_HELPERS)


class Ownership:
    """Whom one model belongs to.

    `programs` are those that have it open. Once there have been two, it gets an `owner` of its own, so that it shares a
    worker with neither's other models.
    """

    def __init__(self, program: Owner) -> None:
        self.owner, self.programs = program, {program}
        self.is_shared = False
        self.can_wait = True  # whether its compiles give way to urgent jobs; not if they are for an urgent replica
