"""An inference and its outcome, whichever way they travel."""

import dataclasses
import enum
import math
import time
from collections.abc import Mapping, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnsched import Priority, _errors
from nnsched._arrays import datatypes
from nnsched._serve.inference.clients import Urgency

Parameters = Mapping[str, Any]
Kind = TypeVar("Kind")
MOST_ENVELOPE = 1 << 18  # the bytes of a request that are not its tensors' data, and so are parsed all at once
_MOST_TENSORS, _LONGEST_ERROR = 1024, 1500  # an error may quote a request, and over gRPC it travels in a header


@dataclasses.dataclass(slots=True)
class Inference:
    """`outputs` has the parameters of each that is wanted, or is empty for all."""

    model: str
    version: str
    id: str
    parameters: Parameters
    inputs: dict[str, NDArray[Any]]
    outputs: Mapping[str, Parameters]
    received: float
    deadline: float = math.inf
    answer_expansion: int = 1  # how many bytes its answer takes in memory, for each byte of its tensors


@dataclasses.dataclass(frozen=True, slots=True)
class Terms:
    """A request is refused if it has not started at the moment `start_by`, and stopped at its `deadline`."""

    priority: Priority
    start_by: float
    deadline: float

    @property
    def urgency(self) -> Urgency:
        return self.priority, self.deadline < math.inf


@dataclasses.dataclass(slots=True)
class Output:
    name: str
    datatype: str
    array: NDArray[Any]
    is_in_shared_memory: bool = False

    def raw(self) -> bytes | memoryview:
        """Numbers are not copied."""
        array = self.array
        return datatypes.to_raw(array) if array.dtype.kind == "O" else array.ravel().view(np.uint8).data


@dataclasses.dataclass(slots=True)
class Answer:
    version: str
    outputs: list[Output]
    timing: dict[str, int]


class Status(enum.Enum):
    """By gRPC's names, with HTTP's numbers."""

    INVALID_ARGUMENT = 400
    UNAUTHENTICATED = 401
    PERMISSION_DENIED = 403
    NOT_FOUND = 404
    RESOURCE_EXHAUSTED = 413
    INTERNAL = 500
    UNIMPLEMENTED = 501
    UNAVAILABLE = 503
    DEADLINE_EXCEEDED = 504


class RefusedError(_errors.Error):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: _errors.Error, deadline: float = math.inf) -> Status:
    """UNAVAILABLE is for what another server might still do."""
    match error:
        case RefusedError():
            return error.status
        case _errors.DeadlineMissedError():
            is_worth_it = error.phase == "refused" and error.transient and time.monotonic() < deadline
            return Status.UNAVAILABLE if is_worth_it else Status.DEADLINE_EXCEEDED
        case _errors.ResourceExhaustedError():
            return Status.UNAVAILABLE if error.transient else Status.RESOURCE_EXHAUSTED
        case _errors.ClosedError():
            return Status.UNAVAILABLE
        case ValueError() | _errors.ExecutionError() | _errors.UnsupportedError():
            return Status.INVALID_ARGUMENT
    return Status.INTERNAL  # a request that has crashed one server's workers should not go on to the next


def text_of(error: _errors.Error) -> str:
    return str(error)[:_LONGEST_ERROR].encode(errors="backslashreplace").decode()


def check_tensors(inputs: Sequence[Any], outputs: Sized) -> None:
    """Before any is read. Each input has a `name`, a `datatype` and a `shape`."""
    if max(len(inputs), len(outputs)) > _MOST_TENSORS:
        raise _errors.InvalidRequestError(f"a request has at most {_MOST_TENSORS} inputs, and as many outputs")
    names, strings = set(), 0
    for each in inputs:
        if each.name in names:
            raise _errors.InvalidRequestError(f"input {each.name!r} is given twice")
        names.add(each.name)
        if each.datatype == "BYTES":
            strings += datatypes.count_of(each.shape, "BYTES", f"input {each.name!r}")
    if strings:
        datatypes.count_of([strings], "BYTES", "the request")


def envelope_too_large() -> RefusedError:
    return RefusedError(
        Status.RESOURCE_EXHAUSTED, f"apart from its tensors' data, a request has at most {MOST_ENVELOPE} bytes"
    )


def parameter(parameters: Parameters, name: str, default: Kind) -> Kind:
    """Of the default's type. A number is not negative."""
    value: Kind = parameters.get(name, default)
    if type(value) is not type(default) or (isinstance(value, int) and value < 0):
        expected = {int: "a whole number", bool: "true or false", str: "a string"}[type(default)]
        raise _errors.InvalidRequestError(f"the parameter {name!r} is {value!r:.100}; expected {expected}")
    return value
