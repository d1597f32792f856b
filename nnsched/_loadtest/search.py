"""Finds the highest rate of one stream at which every miss limit holds.

It doubles or halves the rate until one run has passed and another has failed, and then closes in to within 6%. It
stops after twelve runs, or after four halvings that all fail.
"""

import math
from collections.abc import Mapping

import msgspec

from nnsched._errors import InvalidRequestError
from nnsched._loadtest.scenario import Periodic, Poisson, Scenario

_MOST_RUNS = 12
_MOST_HALVINGS = 4
_CLOSE_ENOUGH = 1.06


def first_rate(scenario: Scenario, name: str) -> float:
    streams = {stream.name: stream for stream in scenario.streams}
    stream = streams.get(name)
    if stream is None:
        raise InvalidRequestError(f"--find is {name!r}; expected one of the streams {list(streams)}")
    if not isinstance(stream.arrivals, Periodic | Poisson):
        raise InvalidRequestError(f"--find needs a rate to vary, so give {name!r} periodic or poisson arrivals")
    if not any(each.timeout and scenario.limit_of(each) is not None for each in scenario.chain_from(stream)):
        raise InvalidRequestError(
            f"--find needs a `timeout` and a `max_miss_rate` for {name!r}, or any rate would pass"
        )
    return stream.arrivals.rate


def next_rate(passed: Mapping[float, bool]) -> float | None:
    """Given how the rates so far have fared. It doubles or halves until one of each is known, and then bisects."""
    good = max((rate for rate in passed if passed[rate]), default=None)
    bad = min((rate for rate in passed if not passed[rate]), default=None)
    if len(passed) >= _MOST_RUNS:
        return None
    if good is None:
        return min(passed) / 2 if len(passed) <= _MOST_HALVINGS else None
    if bad is None:
        return 2 * good
    return float(f"{math.sqrt(good * bad):.3g}") if bad > _CLOSE_ENOUGH * good else None


def at_rate(scenario: Scenario, name: str, rate: float) -> Scenario:
    replace = msgspec.structs.replace
    streams = [
        replace(each, arrivals=replace(each.arrivals, rate=rate)) if each.name == name else each
        for each in scenario.streams
    ]
    return replace(scenario, streams=streams)
