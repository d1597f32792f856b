"""Runs an If or a Loop whose bodies are split across devices: reads its conditions, and passes its values round."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from nnsched._arrays import conform
from nnsched._errors import ExecutionError
from nnsched._graph import ValueInfo
from nnsched._memory import values
from nnsched._memory.allocator import Allocates
from nnsched._memory.values import Inline, Value
from nnsched._planning.plan import Step

Values = MutableMapping[str, Any]


class Steering:
    """One run of one such step. It works on the values of the whole execution, whose names are unique."""

    def __init__(self, step: Step, scope: Values, allocator: Allocates) -> None:
        assert step.control is not None
        self._control, self._scope, self._allocator = step.control, scope, allocator
        self._infos = {info.name: info for info in step.outputs}
        constants = {name: Inline(*fields) for name, fields in step.constants.items()}
        self._inputs: list[Any] = [constants.get(name) or scope.get(name) for name in step.control.inputs]
        self._is_loop = step.loops
        self._body: int | None = None
        self._turns = 0
        # A Loop's inputs are its trip count, its condition, and then the values that it carries from turn to turn. Its
        # outputs are those values, and then the *scanned* ones, which have a row from each turn.
        self._results: list[Any] = self._inputs[2:]
        self._scanned: list[list[Value]] = [[] for _ in step.control.outputs[len(self._results) :]]

    def advance(self) -> int | None:
        """The body to run next, with its inputs in place, or None if that was all."""
        if self._is_loop:
            return 0 if self._start_turn() else None
        if self._body is None:
            self._body = 0 if self._one(self._inputs[0], "condition") else 1
            return self._body
        self._results = [self._scope[name] for name in self._control.bodies[self._body].outputs]
        return None

    def outputs(self) -> dict[str, Value]:
        """The step's outputs. A value that is also an input or another output is copied, as callers may write to it."""
        outputs: dict[str, Value] = {}
        for position, name in enumerate(self._control.outputs):
            info = self._infos.get(name)
            if info is None:
                continue
            if position >= len(self._results):
                outputs[name] = self._stack(self._scanned[position - len(self._results)], info)
                continue
            value = self._results[position]
            shared = (self._is_loop and not self._turns) or any(value is other for other in outputs.values())
            outputs[name] = self._copy(value.read(), info) if shared else value
        return outputs

    def _start_turn(self) -> bool:
        """Take the last turn's outputs, and set the next one's inputs. Says whether there is a next."""
        (body,) = self._control.bodies
        most, condition = self._inputs[:2]
        if self._turns:
            condition, *results = (self._scope[name] for name in body.outputs)
            self._results, scanned = results[: len(self._results)], results[len(self._results) :]
            for rows, row in zip(self._scanned, scanned, strict=True):
                rows.append(row)
        if most is not None and self._turns >= self._one(most, "trip count"):
            return False
        if condition is not None and not self._one(condition, "condition"):
            return False
        counters = zip(body.inputs, (self._turns, True), strict=False)
        given = [Inline.of(np.full(info.fixed_shape or (), value, info.dtype)) for info, value in counters]
        self._scope.update(zip((info.name for info in body.inputs), given + self._results, strict=True))
        self._turns += 1
        return True

    def _one(self, value: Value | Inline, what: str) -> int:
        array = value.read()
        if array.size != 1:
            raise ExecutionError(
                f"the {what} of {self._control.operation} has shape {array.shape}; expected one element"
            )
        return int(array.item())

    def _stack(self, rows: list[Value], info: ValueInfo) -> Value:
        arrays = [row.read() for row in rows]
        shapes = {array.shape for array in arrays}
        if len(shapes) > 1:
            raise ExecutionError(f"{self._control.operation} cannot stack {info.name!r} from shapes {sorted(shapes)}")
        if not arrays:
            sizes = (size if isinstance(size, int) else 0 for size in (info.shape or ())[1:])
            return self._copy(np.empty((0, *sizes), info.dtype), info)
        if not info.is_numeric:
            return self._copy(np.stack(arrays), info)
        value = values.empty((len(arrays), *arrays[0].shape), info.dtype, self._allocator)
        np.stack(arrays, out=value.read())
        return value

    def _copy(self, content: Any, info: ValueInfo) -> Value:
        if not info.is_numeric or not isinstance(content, np.ndarray):
            return values.pack_in(content, self._allocator)
        value = values.empty(content.shape, info.dtype, self._allocator)
        value.read()[...] = conform.converted(content, info.dtype, f"the input for {info.name!r}")
        return value
