"""Checks the plain arguments of public calls."""

import enum
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from nnsched._errors import InvalidRequestError
from nnsched._graph import LoadOptions

_YEAR = 365 * 24 * 3600.0
_LONGEST_TEXT = 1024
Choice = TypeVar("Choice", bound=enum.Enum)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)) or math.isnan(value):
        raise InvalidRequestError(f"{name} is {value!r}; expected a number of seconds")
    return float(value)


def duration(name: str, value: float | None) -> float:
    """Seconds, with None as infinity."""
    if value is None:
        return math.inf
    if (type(value) is float or type(value) is int) and 0 <= value <= _YEAR:  # the full check takes a while
        return value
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
    """A member, or its name as scenario files spell it."""
    try:
        return kind[value.upper()] if isinstance(value, str) else kind(value)
    except (KeyError, ValueError):
        expected = ", ".join(f"{kind.__name__}.{member.name} ({member.name.lower()!r})" for member in kind)
        raise InvalidRequestError(f"{name} is {value!r}; expected one of {expected}") from None


def key(name: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        raise InvalidRequestError(f"{name} is a {type(value).__name__}; expected a hashable key") from None


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InvalidRequestError(f"{name} is {value!r}; expected a positive whole number")
    return int(value)


def share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InvalidRequestError(f"{name} is {value!r}; expected a number from 0 to 1, such as 0.05 for 5%")
    return float(value)


def text(name: str, value: object) -> str | None:
    """For errors, logs and traces. What UTF-8 cannot hold, such as the odd bytes of a file name, is spelt out."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} is a {type(value).__name__}; expected a string")
    if len(value) > _LONGEST_TEXT:
        raise InvalidRequestError(f"{name} has {len(value)} characters; expected at most {_LONGEST_TEXT}")
    return value.encode(errors="backslashreplace").decode()


def folder(name: str, value: object) -> bytes:
    """As an absolute path."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidRequestError(f"{name} is {value!r}; expected a folder's path, or None")
    return os.fsencode(os.path.abspath(os.path.expanduser(value)))


def token(value: object) -> bytes | None:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if value is not None and not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"cache_token is a {type(value).__name__}; expected bytes or a string")
    return None if value is None else bytes(value)


def samples(sample: object) -> list[Mapping[str, Any]]:
    listed: list[Any] = [] if sample is None else list(sample) if isinstance(sample, list | tuple) else [sample]
    if not all(isinstance(each, Mapping) for each in listed):
        raise InvalidRequestError("sample is a mapping from input names to arrays, or a list of such mappings")
    return listed


def pad(value: object) -> dict[str, bool | int | float]:
    if not isinstance(value, Mapping | None):
        raise InvalidRequestError(f"pad is a {type(value).__name__}; expected a mapping from input names to numbers")
    fillers = {}
    for name, given in (value or {}).items():
        number = given.item() if getattr(given, "shape", None) == () else given
        if not isinstance(number, float) and not (isinstance(number, int) and -(1 << 63) <= number < 1 << 64):
            raise InvalidRequestError(f"pad gives {name!r} {given!r}; expected one number, of at most 64 bits")
        fillers[_names("pad", [name])[0]] = number
    return fillers


def load_options(
    signature: object, *, outputs: object = None, shapes: object = None, overridable: object = None
) -> LoadOptions:
    if not isinstance(signature, str | None):
        raise InvalidRequestError(f"signature is {signature!r}; expected the name of one")
    wanted = None if outputs is None else _names("outputs", outputs)
    if wanted == ():
        raise InvalidRequestError("outputs is empty; expected at least one name, or None for all")
    if not isinstance(shapes, Mapping | None):
        raise InvalidRequestError(f"shapes is a {type(shapes).__name__}; expected a mapping from input names to shapes")
    return LoadOptions(
        signature=signature,
        outputs=wanted,
        shapes={name: _shape(name, shapes[name]) for name in _names("shapes", shapes)} if shapes else {},
        overridable=() if overridable is None else _names("overridable", overridable),
    )


def _names(argument: str, value: object) -> tuple[str, ...]:
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = [name for name in listed if isinstance(name, str)]
    if len(names) < len(listed):
        raise InvalidRequestError(f"{argument} has {listed!r}; expected names")
    return tuple(dict.fromkeys(name.encode(errors="backslashreplace").decode() for name in names))


def _shape(name: str, value: object) -> tuple[int | None, ...]:
    sizes = list(value) if isinstance(value, Iterable) else None
    if sizes is None or not all(size is None or _is_size(size) for size in sizes):
        raise InvalidRequestError(f"shapes gives {name!r} {value!r}; expected a tuple of sizes, with None for any")
    return tuple(None if size is None else int(size) for size in sizes)


def _is_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and 0 <= int(value) < 1 << 31
