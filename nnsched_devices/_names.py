"""Names for the inputs and outputs of formats that do not insist on any."""

import itertools
from collections.abc import Iterable


def unique(names: Iterable[str]) -> list[str]:
    """A name that comes again gets a number, as in "y_1"."""
    wanted = list(names)
    given: list[str] = []
    for name in wanted:
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        given.append(next(each for each in numbered if each not in given + wanted) if name in given else name)
    return given
