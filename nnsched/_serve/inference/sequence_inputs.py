"""The inputs that a model takes from its sequence rather than from its client: states and controls."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched import CompiledModel, InvalidModelError, InvalidRequestError, State
from nnsched._api.model import submitter_of
from nnsched._arrays import conform, datatypes
from nnsched._graph import ValueInfo
from nnsched._serve.inference import ports
from nnsched._serve.inference.config import Configured
from nnsched._serve.inference.exchange import Inference, parameter


@dataclasses.dataclass(frozen=True, slots=True)
class Memory:
    """What one sequence carries. A `State` keeps its outputs from us, so those that clients see too are in `shown`."""

    state: State | None
    shown: Mapping[str, NDArray[Any]]  # by input


class SequenceInputs:
    def __init__(self, model: CompiledModel, configured: Configured, *, shown_outputs: Container[str]) -> None:
        self._model, batching = model, configured.config.sequence_batching
        self._batch = (1,) if configured.config.max_batch_size else ()  # a sequence's requests have one row
        self.names = [each.input_name for each in batching.state] + [each.name for each in batching.control_input]
        unknown = [name for name in self.names if name not in model.inputs]
        if unknown:
            raise InvalidModelError(
                f"config.pbtxt has the state or control {unknown[0]!r}; the model's inputs are {list(model.inputs)}"
            )
        self._controls = {each.name: self._checked_control(each) for each in batching.control_input}
        self._initial = {each.input_name: self._initial_value(each, configured) for each in batching.state}
        carry = {each.input_name: each.output_name for each in batching.state}
        self._shown = {name: output for name, output in carry.items() if output in shown_outputs}
        self._kept = {name: output for name, output in carry.items() if name not in self._shown}
        self.kept_outputs = set(self._kept.values())
        self.has_variables = bool(submitter_of(model).info.variables)
        if carry or (self.has_variables and configured.config.HasField("sequence_batching")):
            model.state(carry, initial=self._initial)  # which checks that they can be carried

    def new_memory(self) -> Memory:
        state = None
        if self._kept or self.has_variables:
            state = self._model.state(self._kept, initial={name: self._initial[name] for name in self._kept})
        return Memory(state, {name: self._initial[name] for name in self._shown})

    def after(self, memory: Memory, result: Mapping[str, Any]) -> Memory:
        return Memory(memory.state, {name: result[output] for name, output in self._shown.items()})

    def controls_for(self, request: Inference) -> dict[str, NDArray[Any]]:
        infos = self._model.inputs
        return {name: _control_value(control, request, infos[name]) for name, control in self._controls.items()}

    def _checked_control(self, entry: Any) -> Any:
        info, subject = self._model.inputs[entry.name], f"the control {entry.name!r}"
        if len(entry.control) != 1:
            raise InvalidModelError(f"config.pbtxt gives {subject} {len(entry.control)} kinds; expected one")
        (control,) = entry.control
        datatype = ports.checked_datatype(info, control.data_type, subject)
        ports.check_dims(info, _ones(info), subject)
        if control.kind == control.CONTROL_SEQUENCE_CORRID:
            if datatype not in ("INT32", "UINT32", "INT64", "UINT64", "BYTES"):
                raise InvalidModelError(f"{subject} is {datatype}, which cannot hold a sequence's id")
        elif len(_false_and_true(control)) != 2:
            raise InvalidModelError(f"config.pbtxt has to give {subject} two values, as in int32_false_true: [0, 1]")
        return control

    def _initial_value(self, state: Any, configured: Configured) -> NDArray[Any]:
        info, subject = self._model.inputs[state.input_name], f"the state {state.input_name!r}"
        if len(state.initial_state) > 1:
            raise InvalidModelError(f"config.pbtxt gives {subject} several initial states; expected one")
        for entry in state, *state.initial_state:
            datatype = ports.checked_datatype(info, entry.data_type, subject)
        dims = state.initial_state[0].dims if state.initial_state else state.dims
        shape = (*self._batch, *(1 if size < 0 else size for size in dims))
        if info.shape == () and set(shape) <= {1}:
            shape = ()
        conform.check_shape(shape, info, f"{subject}, as config.pbtxt has it,")
        data = configured.initial_data.get(info.name)
        if data is None:
            return np.full(shape, "" if info.dtype.kind == "O" else 0, info.dtype)
        return datatypes.from_raw(data, datatype, shape, f"the initial value of {subject}")


def _ones(info: ValueInfo) -> ports.Shape:
    return (1,) * (1 if info.shape is None else len(info.shape))


def _false_and_true(control: Any) -> list[float]:
    return [*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true]


def _control_value(control: Any, request: Inference, info: ValueInfo) -> NDArray[Any]:
    if control.kind != control.CONTROL_SEQUENCE_CORRID:
        flags = {control.CONTROL_SEQUENCE_START: "sequence_start", control.CONTROL_SEQUENCE_END: "sequence_end"}
        is_set = control.kind not in flags or parameter(request.parameters, flags[control.kind], False)
        return np.full(_ones(info), _false_and_true(control)[is_set], info.dtype)
    given = request.parameters["sequence_id"]
    if info.dtype.kind == "O":
        return np.full(_ones(info), str(given), object)
    if isinstance(given, str):
        raise InvalidRequestError(f"the sequence_id is the string {given!r}; the model takes it as {info.dtype}")
    return np.full(_ones(info), given, np.uint64).astype(info.dtype)  # a narrower type gets the low bits
