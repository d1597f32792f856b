"""Checks what a caller passed against what a model takes. `subject` names the input in an error."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._errors import InvalidRequestError
from nnsched._graph import ValueInfo, format_shape


@functools.cache
def _family(dtype: np.dtype[Any]) -> str:
    """Types that differ only in width. numpy's `kind` says nothing useful of the narrow types."""
    return next((word for word in ("int", "float", "complex", "bool") if word in dtype.name), dtype.kind)


def as_array(given: Any, dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    """An array of the same family as `dtype`. It shares the caller's memory if it can."""
    try:
        if isinstance(given, np.ndarray | np.generic):
            array = np.asarray(given)
        elif hasattr(given, "__dlpack__"):
            array = np.from_dlpack(given)
        else:
            array = np.asarray(given)
            if isinstance(given, list | tuple | range | int | float) and array.dtype.kind in "biuf":
                return _from_numbers(array, dtype, subject)
    except InvalidRequestError:
        raise
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InvalidRequestError(f"{subject} cannot be read as an array: {error}") from None
    if array.dtype != dtype:
        check_family(array.dtype, dtype, subject)
    return array


def _from_numbers(array: NDArray[Any], dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    """Python numbers have no dtype to get wrong, so only their values count."""
    check_fits(array, dtype, subject)
    return array.astype(dtype)


def check_family(given: np.dtype[Any], dtype: np.dtype[Any], subject: str) -> None:
    if _family(given) != _family(dtype):
        raise InvalidRequestError(f"{subject} has dtype {given}; expected {dtype}")


def check_fits(array: NDArray[Any], dtype: np.dtype[Any], subject: str) -> None:
    """Floats may lose precision but not overflow. Integers and booleans must stay exact."""
    if not array.size or np.can_cast(array.dtype, dtype):
        return
    with np.errstate(all="ignore"):
        if _family(dtype) in ("float", "complex"):
            lost = np.isfinite(array) & ~np.isfinite(array.astype(dtype))
        else:
            lost = array.astype(dtype) != array
    if lost.any():
        raise InvalidRequestError(f"{subject} holds {array[lost][0]}, which does not fit the expected {dtype}")


def check_shape(shape: tuple[int | str | None, ...] | None, info: ValueInfo, subject: str) -> None:
    """Only sizes that are known on both sides can disagree."""
    expected = info.shape
    if shape is None or expected is None or shape == expected:
        return
    if len(shape) == len(expected):
        for size, wanted in zip(shape, expected, strict=True):
            if size != wanted and isinstance(wanted, int) and isinstance(size, int):
                break
        else:
            return
    raise InvalidRequestError(f"{subject} has shape {format_shape(shape)}; expected {format_shape(expected)}")


def check_feeds(output: ValueInfo, info: ValueInfo, subject: str) -> None:
    """Whether an output that does not exist yet may be this input."""
    if output.kind != info.kind:
        raise InvalidRequestError(f"{subject} is a {output.kind}; expected a {info.kind}")
    check_family(output.dtype, info.dtype, subject)
    check_shape(output.shape, info, subject)


def converted(array: NDArray[Any], dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    """As an engine wants it: contiguous, aligned and of `dtype`. Copies only if it must."""
    check_fits(array, dtype, subject)
    return np.require(array, dtype, ["C", "A"])


def as_packable(given: Any, info: ValueInfo, subject: str) -> object:
    """Strings, a sequence, a map or an optional, with each tensor in it checked and converted."""
    if info.kind == "tensor":
        array = _element(given, info.dtype, subject)
        check_shape(array.shape, info, subject)
        return array
    if info.kind == "optional" and given is None:
        return None
    if info.kind == "map" and isinstance(given, Mapping):
        wrong = [key for key in given if not isinstance(key, str | int | np.integer)]
        if wrong:
            raise InvalidRequestError(f"{subject} has the key {wrong[0]!r}; expected strings or integers")
        return {key: _element(item, info.dtype, subject).tolist() for key, item in given.items()}
    # A list for an optional is a sequence if it holds arrays, and one tensor if it holds numbers.
    if isinstance(given, list | tuple) and (
        info.kind == "sequence" or (info.kind == "optional" and all(isinstance(item, np.ndarray) for item in given))
    ):
        return [_element(item, info.dtype, subject) for item in given]
    if info.kind == "optional":
        return _element(given, info.dtype, subject)
    raise InvalidRequestError(f"{subject} is a {type(given).__name__}; expected a {info.kind}")


def _element(given: Any, dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    if dtype.kind != "O":
        return converted(as_array(given, dtype, subject), dtype, subject)
    array = np.asarray(given, object)
    for item in array.flat:
        if not isinstance(item, str):
            raise InvalidRequestError(f"{subject} holds a {type(item).__name__}; expected str")
        try:
            item.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{subject} holds {item!r}, which is not valid Unicode") from None
    return array
