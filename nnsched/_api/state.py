"""What one stream carries from request to request, as its user holds it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnsched._api.client import Client
from nnsched._api.execution import no_such_output
from nnsched._api.requests.queue_limit import QueueLimit
from nnsched._arrays import conform
from nnsched._connection import Content, ModelInfo, StreamHandle
from nnsched._errors import InvalidRequestError, UnsupportedError
from nnsched._graph import ValueInfo, format_shape
from nnsched._memory import values
from nnsched._memory.allocator import Allocates


class State:
    """The values that one stream carries from request to request. `CompiledModel.state` makes it.

    Its requests take effect in the order of the calls, and an urgent one hurries those before it. It changes only if
    the caller gets the result: a request that fails, misses or is cancelled leaves it as it was. Only your process
    knows which of those happened, so each request waits for your event loop to see the end of the one before.

    While a `run` with this state waits for room in a full queue, a `submit` with it raises `ResourceExhaustedError`,
    rather than overtake that.

    It is freed with its last reference.
    """

    def __init__(self, carried: "Carried") -> None:
        self._carried = carried

    def reset(self) -> None:
        """Start again from the initial values. Requests that were submitted before go on from where it was."""
        self._carried.reset()

    def __repr__(self) -> str:
        return f"<State of {self._carried.model.name}>"


def stream_of(state: object, model: ModelInfo) -> "StateStream":
    if not isinstance(state, State):
        raise InvalidRequestError(f"state is a {type(state).__name__}; expected what model.state() gives")
    if state._carried.model is not model:
        raise InvalidRequestError(f"state is for the model {state._carried.model.name}, not for {model.name}")
    return state._carried.stream


class Carried:
    """A checked state. `given` has the inputs that are left for requests to give, and `outputs` those that it keeps."""

    def __init__(self, model: ModelInfo, client: Client, carry: object, initial: object) -> None:
        if model.has_unreachable_state:
            raise UnsupportedError(
                f"{model.name} has a variable tensor inside control flow, where it cannot be read or set; "
                "export it as a resource variable, or as an input and an output"
            )
        named, arrays = _mapping("carry", carry), _mapping("initial", initial)
        if not named and not model.variables:
            raise InvalidRequestError(
                f"{model.name} has no variables of its own; say which output feeds which input next time, "
                "as in state({'state': 'stateN'})"
            )
        for name, output in named.items():
            _check_pair(model, name, output)
        others = [name for name in arrays if name not in named]
        if others:
            raise InvalidRequestError(f"initial has {others[0]!r}, but carry has only {list(named)}")

        self.model, self._client, self._carry = model, client, {**named, **model.variables}
        self.given = {name: info for name, info in model.inputs.items() if name not in named}
        self.outputs = frozenset(named.values())
        self._initial = {name: model.defaults[name] for name in self._carry if name in model.defaults}
        for name in named:
            if name in arrays or name not in self._initial:
                self._initial[name] = _initial(model.inputs[name], arrays, model.name, client.connection.allocator)
        self.reset()

    def reset(self) -> None:
        """On any thread."""
        opening = functools.partial(self._client.connection.open_stream, self._carry, self._initial)
        self.stream = StateStream(self.given, self.outputs, opening)


class StateStream:
    """A state from one reset to the next. A request belongs to the one of the moment at which it was called."""

    def __init__(
        self, given: Mapping[str, ValueInfo], outputs: frozenset[str], opening: Callable[[], StreamHandle]
    ) -> None:
        self.given, self.outputs = given, outputs
        self.handle = functools.cache(opening)  # on the loop only
        # A caller of `run` holds this while it waits for room in a queue, so that no later call overtakes it.
        self.entrance = QueueLimit(1)


def _mapping(name: str, given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError(f"{name} is a {type(given).__name__}; expected a mapping from the names of inputs")
    return given or {}


def _check_pair(model: ModelInfo, name: str, output: object) -> None:
    if name not in model.inputs:
        advice = "; carry maps an input to an output, not the reverse" if name in model.outputs else ""
        raise InvalidRequestError(f"{model.name} has no input {name!r}; it has {list(model.inputs)}{advice}")
    if not isinstance(output, str) or output not in model.outputs:
        raise no_such_output(model, output)
    conform.check_feeds(model.inferred[output], model.inputs[name], f"output {output!r}, as input {name!r},")


def _initial(info: ValueInfo, arrays: Mapping[str, Any], model: str, memory: Allocates) -> Content:
    """A copy, even of a pool array, since `reset` needs it as it is now."""
    subject = f"the initial value of {info.name!r} of {model}"
    if info.name not in arrays and (not info.is_numeric or info.fixed_shape is None):
        shape = f"has the shape {format_shape(info.shape)}" if info.is_numeric else "is not numeric"
        raise InvalidRequestError(f"input {info.name!r} of {model} {shape}, so initial= has to give its first value")
    if not info.is_numeric:
        return values.pack_in(conform.as_packable(arrays[info.name], info, subject), memory)
    given = arrays[info.name] if info.name in arrays else np.zeros(info.fixed_shape or (), info.dtype)
    array = conform.as_array(given, info.dtype, subject)
    conform.check_shape(array.shape, info, subject)
    conform.check_fits(array, info.dtype, subject)
    return values.copy_in(array, info.dtype, memory)
