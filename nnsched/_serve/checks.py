"""Holds a program's requests to what the runtime takes for granted. Its own nnsched has checked them, if it has one.

An `Error` ends only the request. Any other exception means that the program sends rubbish.
"""

import math
import time
from collections.abc import Mapping

from nnsched._arrays import conform
from nnsched._connection import Content, DeviceValue, ModelInfo, Target
from nnsched._dispatch.device_memory import Resident
from nnsched._errors import InvalidRequestError
from nnsched._graph import Shape, ValueInfo
from nnsched._memory.values import INLINE_BYTES, PACKED, Inline, Value
from nnsched._protocol.loans import is_within, numeric_dtype
from nnsched._terms import Terms

_FARTHEST = 1e8  # seconds
_LONGEST_TEXT = 8192  # what `arguments.text` allows, with each character spelt out


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def check_text(text: str | None) -> None:
    require(text is None or len(text) <= _LONGEST_TEXT, "a name or a label is too long")


def check_times(request: Terms) -> None:
    now, deadline = time.monotonic(), request.deadline
    require(0 <= request.submitted <= now + 1, "its clock is not the server's")
    require(deadline < now + _FARTHEST or deadline == math.inf, "a deadline is out of range")
    for duration in request.after_fence, request.loop_timeout:
        if duration != math.inf:
            require(0 <= duration < _FARTHEST, "a timeout is out of range")
    if request.label is not None:
        check_text(request.label)


def check_not_lost(value: DeviceValue, subject: str) -> None:
    if not isinstance(value, Resident):
        raise InvalidRequestError(f"{subject} is in the memory of another runtime's device")
    if value.is_lost:
        raise InvalidRequestError(f"{subject} is unwritten, since the worker that held it was lost; write it again")


def dtype_of(value: Value | Inline) -> str:
    if isinstance(value, Value):
        return value.handle.dtype
    require(len(value.data) <= INLINE_BYTES, "a large input is not in shared memory")
    require(is_within(value.data, value.dtype, value.shape), "an input lacks bytes")
    return value.dtype


class ModelChecks:
    """`inputs` includes the model's variables."""

    def __init__(self, info: ModelInfo, inputs: Mapping[str, ValueInfo]) -> None:
        self.info, self.inputs = info, inputs
        self._checked: dict[str, tuple[str, Shape]] = {}  # most requests are like the one before

    def check_inputs(self, contents: Mapping[str, Content]) -> None:
        for name, value in contents.items():
            if isinstance(value, DeviceValue):
                check_not_lost(value, f"input {name!r} of {self.info.name}, a device buffer,")
                conform.check_shape(value.shape, self.inputs[name], f"input {name!r} of {self.info.name}")
                continue
            form = dtype_of(value), value.shape
            if form != self._checked.get(name):
                self._check_input(self.inputs[name], *form)
                self._checked[name] = form

    def _check_input(self, info: ValueInfo, dtype: str, shape: Shape) -> None:
        require(info.is_numeric == (dtype != PACKED), f"input {info.name!r} is of another kind")
        if info.is_numeric:
            subject = f"input {info.name!r} of {self.info.name}"
            conform.check_family(numeric_dtype(dtype), info.dtype, subject)
            conform.check_shape(shape, info, subject)

    def check_feed(self, output: ValueInfo, name: str) -> None:
        conform.check_feeds(output, self.inputs[name], f"input {name!r} of {self.info.name}")

    def check_carry(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> None:
        require(carry.keys() == initial.keys(), "a state lacks initial values")
        require(not any(isinstance(each, DeviceValue) for each in initial.values()), "a state starts on a device")
        for name, output in carry.items():
            if self.info.variables.get(name) != output:
                self.check_feed(self.info.inferred[output], name)
        self.check_inputs(initial)

    def check_target(self, name: str, target: Target) -> None:
        info = self.info.outputs[name]
        require(info.is_numeric and min(target.shape or (), default=0) >= 0, f"the target for {name!r} is unfit")
