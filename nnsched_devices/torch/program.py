"""A step as a list of PyTorch calls.

All that does not hang on the elements of the inputs is computed once, on the CPU: constants when the step is prepared,
and the arithmetic on shapes for each new set of them. What is left needs no word from the host, so it can be captured.
"""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnsched import driver

from .operations import DTYPES, TABLE, Entry

_MOST_SETTINGS = 16  # elements in an input that counts as a setting, such as a shape from another step
# The arrays are read-only mappings, and nothing here writes to an input or a weight.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


@dataclasses.dataclass(frozen=True)
class _Call:
    type: str
    entry: Entry
    function: Callable[..., Any]
    inputs: Sequence[str]  # an omitted one is ""
    outputs: Sequence[str]

    @property
    def read_back(self) -> Sequence[str]:
        """The inputs whose elements the host has to know."""
        return self.inputs if self.type == "Range" else self.inputs[self.entry.settings :]

    def apply(self, values: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Its results, and whether its indices were bad."""
        given: list[Any] = [values[name] if name else None for name in self.inputs]
        given[self.entry.settings :] = [
            None if each is None else each.tolist() for each in given[self.entry.settings :]
        ]
        results = self.function(*given)
        results = [results] if isinstance(results, Tensor) else list(results)
        faults = [results.pop()] if self.entry.checks else []
        return dict(zip(self.outputs, results, strict=False)), faults


def _translate(proto: onnx.ModelProto) -> list[_Call]:
    """Raises `UnsupportedError`."""
    graph, opset = proto.graph, next((each.version for each in proto.opset_import if not each.domain), 0)
    tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
    types = {name: each.elem_type for name, each in tensors.items()} | {w.name: w.data_type for w in graph.initializer}
    ranks = {name: len(each.shape.dim) for name, each in tensors.items() if each.HasField("shape")}
    if not DTYPES.keys() >= set(types.values()):
        raise driver.UnsupportedError("it has a type that the torch driver lacks")
    calls = []
    for node in graph.node:
        refusal = driver.UnsupportedError(f"the torch driver lacks this kind of {node.op_type}")
        inputs, outputs, entry = list(node.input), list(node.output), TABLE.get(node.op_type)
        for names in inputs, outputs:
            while names and not names[-1]:
                names.pop()
        if entry is None or node.domain or opset < entry.since or len(outputs) > entry.outputs:
            raise refusal
        attributes = {each.name: _attribute(each) for each in node.attribute}
        signature, first = inspect.signature(entry.call), inputs[0]
        implied = {"opset": opset, "count": len(outputs)}
        attributes |= {name: value for name, value in implied.items() if name in signature.parameters}
        try:
            signature.bind(*inputs, **attributes)
        except TypeError:
            raise refusal from None
        if (
            any(name in attributes and attributes[name] not in values for name, values in entry.allowed.items())
            or (entry.floats_only and first in types and not DTYPES[types[first]].is_floating_point)
            or (entry.ranks and ranks.get(first) not in entry.ranks)
        ):
            raise refusal
        calls.append(_Call(node.op_type, entry, functools.partial(entry.call, **attributes), inputs, outputs))
    return calls


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return torch.from_numpy(onnx.numpy_helper.to_array(value))
    return value.decode() if isinstance(value, bytes) else value


def _weight(tensor: onnx.TensorProto, weights: memoryview) -> NDArray[Any]:
    if not tensor.external_data:
        return onnx.numpy_helper.to_array(tensor)
    offset = next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")
    return np.ndarray(tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), weights, offset)


def can_run(step: driver.StepModel) -> bool:
    try:
        return bool(_translate(onnx.ModelProto.FromString(step.graph)))
    except driver.UnsupportedError:
        return False


def check(faults: Sequence[Any]) -> None:
    if any(faults):
        raise IndexError("an index of Gather is out of range")


def _fold(call: _Call, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    results, faults = call.apply(values)
    check(faults)
    return results


class Program:
    def __init__(self, model: driver.StepModel, device: torch.device) -> None:
        proto = onnx.ModelProto.FromString(model.graph)
        self.device, self.calls = device, list[_Call]()
        self.inputs, self.outputs = [value.name for value in model.inputs], [value.name for value in model.outputs]
        constants = {each.name: torch.from_numpy(_weight(each, model.weights)) for each in proto.graph.initializer}
        for call in _translate(proto):
            if all(name in constants for name in call.inputs if name):
                constants |= _fold(call, constants)
            else:
                self.calls.append(call)
        read = {name for call in self.calls for name in call.inputs}.union(self.outputs)
        self.constants = {name: tensor for name, tensor in constants.items() if name in read}
        self.placed = {name: tensor.to(device) for name, tensor in self.constants.items()}

        needed: set[str] = set()
        for call in reversed(self.calls):
            is_needed = call.type != "Shape" and not needed.isdisjoint(call.outputs)
            needed.update(call.inputs if is_needed else call.read_back)
        self._steering = [position for position, name in enumerate(self.inputs) if name in needed]

    def settings(self, inputs: Sequence[Any]) -> dict[int, NDArray[Any]]:
        """By position: the inputs whose elements a trace depends on, as it does on all their shapes."""
        arrays = ((position, inputs[position]) for position in self._steering)
        return {place: each for place, each in arrays if isinstance(each, np.ndarray) and each.size <= _MOST_SETTINGS}


class Trace:
    """The program for inputs of one set of shapes. It is `is_static` unless some size depends on the data."""

    def __init__(self, program: Program, settings: Mapping[int, NDArray[Any]]) -> None:
        self._program = program
        self._given = {program.inputs[position]: torch.from_numpy(each.copy()) for position, each in settings.items()}
        known = {"", *program.constants, *self._given}
        for call in program.calls:
            if call.type == "Shape" or known.issuperset(call.inputs):
                known.update(call.outputs)
        self.is_static = all(known.issuperset(call.read_back) for call in program.calls)
        self._known = known if self.is_static else {""}
        self._run: Callable[[dict[str, Tensor]], list[Tensor]] = self._run_first
        self._left: list[tuple[_Call, dict[str, Tensor], set[str]]] = []
        self._fixed: dict[str, Tensor] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the flags to `check` once they have been computed."""
        values = dict(zip(self._program.inputs, inputs, strict=True))
        faults = self._run(values)
        return [self._fixed[name] if name in self._fixed else values[name] for name in self._program.outputs], faults

    def _run_first(self, values: dict[str, Tensor]) -> list[Tensor]:
        program, faults, left = self._program, [], []
        host, placed = program.constants | self._given, dict(program.placed)

        def on_device(name: str) -> Tensor:
            if name not in placed:
                placed[name] = host[name].to(program.device)
            return placed[name]

        last_reader = {name: call for call in program.calls for name in call.inputs}
        for call in program.calls:
            if self._known.issuperset(call.outputs):
                host |= _fold(call, host if call.inputs[0] in host else values)
                continue
            data, settings = call.inputs[: call.entry.settings], call.inputs[call.entry.settings :]
            bound = {name: host[name] for name in settings if name in host}
            bound |= {name: on_device(name) for name in data if name in host and name not in bound}
            spent = {name for name in call.inputs if last_reader[name] is call} - {*program.outputs}
            left.append((call, bound, spent))
            faults += self._perform(*left[-1], values)
        self._fixed = {name: on_device(name) for name in program.outputs if name in host}
        self._left, self._run = left, self._run_again
        return faults

    def _run_again(self, values: dict[str, Tensor]) -> list[Tensor]:
        return [fault for each in self._left for fault in self._perform(*each, values)]

    def _perform(
        self, call: _Call, bound: dict[str, Tensor], spent: set[str], values: dict[str, Tensor]
    ) -> list[Tensor]:
        results, faults = call.apply({name: values[name] for name in call.inputs if name in values} | bound)
        # Where a size depends on the data, `Shape` and `ConstantOfShape` are left too, and answer on the host.
        values |= results if self.is_static else {name: each.to(self._program.device) for name, each in results.items()}
        for name in spent:
            values.pop(name, None)
        return faults
