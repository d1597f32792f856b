"""Checks the plain arguments of public calls."""

import enum
import math
import numbers
from typing import TypeVar

from nnsched._errors import InvalidRequestError

_YEAR = 365 * 24 * 3600.0
Choice = TypeVar("Choice", bound=enum.Enum)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)) or math.isnan(value):
        raise InvalidRequestError(f"{name} is {value!r}; expected a number of seconds")
    return float(value)


def duration(name: str, value: float | None) -> float:
    """Seconds, with None as infinity."""
    if value is None:
        return math.inf
    seconds = _number(name, value)
    if seconds < 0 or _YEAR < seconds < math.inf:
        raise InvalidRequestError(f"{name} is {value!r}; expected seconds from 0 to a year, or None")
    return seconds


def moment(now: float, timeout: float | None, deadline: float | None) -> float:
    """The earlier of the two, on `time.monotonic()`."""
    if timeout is None and deadline is None:
        return math.inf
    fixed = math.inf if deadline is None else _number("deadline", deadline)
    if now + _YEAR < fixed < math.inf:
        raise InvalidRequestError(f"deadline {deadline!r} is over a year away; expected a moment on time.monotonic()")
    return min(fixed, now + duration("timeout", timeout))


def choice(name: str, value: object, kind: type[Choice]) -> Choice:
    try:
        return kind(value)
    except ValueError:
        expected = ", ".join(f"{kind.__name__}.{member.name}" for member in kind)
        raise InvalidRequestError(f"{name} is {value!r}; expected one of {expected}") from None


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InvalidRequestError(f"{name} is {value!r}; expected a positive whole number")
    return int(value)
