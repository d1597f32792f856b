"""Turns a request's inputs into values in shared memory."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import msgspec
import numpy as np

from nnsched._api.buffer import DeviceBuffer, state_of
from nnsched._api.client import Client
from nnsched._api.execution import PendingOutput, source_of
from nnsched._api.result import Result
from nnsched._api.state import StateStream
from nnsched._arrays import conform
from nnsched._connection import Content, ModelInfo
from nnsched._errors import InvalidRequestError
from nnsched._graph import Shape, ValueInfo
from nnsched._memory import values
from nnsched._memory.allocator import Allocates
from nnsched._terms import Terms
from nnsched._wire import dtype_name

_MAPPINGS = dict, Mapping  # the first is much faster to check


class _Usual(msgspec.Struct, frozen=True):
    """An array that needs no more checks: it has the input's dtype and rank, and `pick` finds `sizes` in its shape."""

    dtype: np.dtype[Any]
    dtype_name: str
    rank: int | None
    pick: Callable[[Shape], object]
    sizes: object

    @classmethod
    def of(cls, info: ValueInfo) -> Self:
        fixed = [axis for axis, size in enumerate(info.shape or ()) if isinstance(size, int)]
        pick: Callable[[Any], object] = operator.itemgetter(*fixed) if fixed else operator.itemgetter(slice(0))
        rank = None if info.shape is None else len(info.shape)
        return cls(info.dtype, dtype_name(info.dtype), rank, pick, pick(info.shape or ()))


class InputBinder:
    def __init__(self, model: ModelInfo, client: Client) -> None:
        self._model, self._client = model, client
        self._usual = {name: _Usual.of(info) for name, info in model.inputs.items() if info.is_numeric}

    def bind(
        self, inputs: Mapping[str, Any], terms: Terms, state: StateStream | None
    ) -> tuple[dict[str, Content], dict[str, PendingOutput]]:
        """The inputs that exist now, and those that other executions will give. Neither has those of the state."""
        model, expected = self._model, self._model.inputs if state is None else state.given
        ready = {name: model.defaults[name] for name in model.variables} if model.variables and not state else {}
        if not isinstance(inputs, _MAPPINGS) or inputs.keys() != expected.keys():
            self._check_names(inputs, expected)
            ready |= {name: model.defaults[name] for name in expected if name not in inputs}
            expected = {name: expected[name] for name in inputs}
        pending = {}
        for name in expected:
            item, usual = inputs[name], self._usual.get(name)
            # Most inputs are arrays of just the right type, so those take a short way with no further calls.
            is_usual = (
                type(item) is np.ndarray
                and usual is not None
                and item.dtype == usual.dtype
                and usual.rank in (item.ndim, None)
                and usual.pick(item.shape) == usual.sizes
            )
            if usual is None or not is_usual:
                bound = self._bind_one(name, item, expected[name], terms)
                if isinstance(bound, PendingOutput):
                    pending[name] = bound
                else:
                    ready[name] = bound
                continue
            in_place = None if item.base is None else values.locate(item)
            if in_place:
                ready[name] = in_place
            elif item.nbytes <= values.INLINE_BYTES:
                ready[name] = values.Inline(item.tobytes(), usual.dtype_name, item.shape)
            else:
                ready[name] = values.copy_in(item, usual.dtype, self._memory(terms))
        return ready, pending

    def _memory(self, terms: Terms) -> Allocates:
        has_deadline = terms.deadline < math.inf or terms.after_fence < math.inf
        return self._client.connection.allocator.for_requests(terms.priority, has_deadline=has_deadline)

    def _check_names(self, inputs: object, expected: Mapping[str, ValueInfo]) -> None:
        model, advice = self._model, ""
        if isinstance(inputs, Mapping):
            others = [name for name in inputs if name not in expected]
            if not others and all(name in inputs or name in model.defaults for name in expected):
                return
            defaulted = [name for name in others if name in model.overridable]
            carried = [name for name in others if name in model.inputs]
            if defaulted:
                advice = f"; {defaulted[0]!r} has a default in the file, so compile with overridable={defaulted}"
            elif carried:
                advice = f"; {carried[0]!r} is carried by the state"
        given = _listed(inputs) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        raise InvalidRequestError(
            f"{model.name} takes a mapping with the inputs {_listed(expected)}; given {given}{advice}"
        )

    def _bind_one(self, name: str, item: Any, info: ValueInfo, terms: Terms) -> Content | PendingOutput:
        subject, memory = f"input {name!r} of {self._model.name}", self._memory(terms)
        if isinstance(item, DeviceBuffer):
            buffer = state_of(item)
            buffer.check_role((self._model.number, False, name), subject, self._client)
            content = buffer.current(f"{subject}, a device buffer,")
            if not isinstance(content, PendingOutput):
                conform.check_shape(content.shape, info, subject)
                return content
            item = content
        if isinstance(item, PendingOutput):
            producer, output = source_of(item)
            conform.check_feeds(producer.model.inferred[output], info, subject)
            if not isinstance(producer.outcome, Result) or output in producer.outputs:
                return item
            item = producer.outcome[output].copy()  # only its target has it now
        if not info.is_numeric:
            return values.pack_in(conform.as_packable(item, info, subject), memory)
        array = conform.as_array(item, info.dtype, subject)
        conform.check_shape(array.shape, info, subject)
        # A pool array may not be filled yet, so the worker converts it if that is needed.
        in_place = values.locate(array)
        if in_place:
            return in_place
        conform.check_fits(array, info.dtype, subject)
        return values.copy_in(array, info.dtype, memory)


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"
