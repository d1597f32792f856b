"""The arrays and device buffers that a request's `into` names.

No worker writes an array of the caller's, even in a pool. A worker cannot be stopped at once, so after a miss it would
go on writing over whatever the caller had put there since. The array is filled by a copy when the execution succeeds.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._api.buffer import DeviceBuffer, state_of
from nnsched._api.client import Client
from nnsched._api.execution import Destination, ExecutionRecord, PendingOutput, is_in_a_pool, no_such_output, source_of
from nnsched._connection import Content, DeviceValue, ModelInfo, Target
from nnsched._errors import InvalidRequestError
from nnsched._graph import ValueInfo, format_shape
from nnsched._memory.values import Value, locate


@dataclasses.dataclass(frozen=True)
class _Array:
    array: NDArray[Any]
    target: Target

    def expect(self, record: ExecutionRecord, name: str) -> None:
        record.has_effects = True

    def deliver(self, value: Content) -> NDArray[Any]:
        """A result goes at the start of a contiguous target, or in the corner of any other."""
        part, shape = self.array, value.shape
        if part.shape != shape and self.target.is_flat:
            part = part.reshape(-1)[: math.prod(shape)].reshape(shape)
        elif part.shape != shape:
            part = part[tuple(map(slice, shape))]
        assert not isinstance(value, DeviceValue)
        part[...] = value.read()
        return part


@dataclasses.dataclass(frozen=True)
class _Buffer:
    buffer: DeviceBuffer

    @property
    def target(self) -> Target:
        return state_of(self.buffer).target

    def expect(self, record: ExecutionRecord, name: str) -> None:
        state_of(self.buffer).expect(record, name)

    def deliver(self, value: Content) -> DeviceBuffer:
        return self.buffer


def bind_targets(
    model: ModelInfo,
    into: Mapping[str, Any],
    *,
    client: Client,
    given: Mapping[str, Any],
    ready: Mapping[str, Content],
    pending: Mapping[str, PendingOutput],
) -> dict[str, Destination]:
    """By output name. The inputs are as they were `given`, and as they were bound: `ready` or `pending`."""
    if not isinstance(into, Mapping):
        raise InvalidRequestError(f"into is a {type(into).__name__}; expected a mapping from output names to arrays")
    arrays: dict[str, _Array] = {}
    buffers: dict[str, DeviceBuffer] = {}
    for name, item in into.items():
        if name not in model.outputs:
            raise no_such_output(model, name)
        subject = f"the target for output {name!r} of {model.name}"
        if not isinstance(item, DeviceBuffer):
            arrays[name] = _array(item, model.outputs[name], subject)
            continue
        state_of(item).check_role((model.number, True, name), subject, client)
        others = [other for other, each in (*given.items(), *buffers.items()) if each is item]
        if others:
            raise InvalidRequestError(f"{subject} is the same device buffer as {others[0]!r}; use two in turn")
        buffers[name] = item

    for (first, one), (second, other) in itertools.combinations(arrays.items(), 2):
        if _overlap(one.array, other.array):
            raise InvalidRequestError(f"the targets for outputs {first!r} and {second!r} of {model.name} overlap")
    read = {name: each.owner for name, each in ready.items() if isinstance(each, Value)}
    read |= {name: _target_of(each) for name, each in pending.items()}
    for (output, each), (name, array) in itertools.product(arrays.items(), read.items()):
        if isinstance(array, np.ndarray) and _overlap(each.array, array):
            raise InvalidRequestError(f"the target for output {output!r} of {model.name} overlaps input {name!r}")
    return {**arrays, **{name: _Buffer(buffer) for name, buffer in buffers.items()}}


def _target_of(pending: PendingOutput) -> Any:
    """The array in a pool that it is to fill, if any."""
    producer, output = source_of(pending)
    target = producer.targets.get(output)
    return target.array if isinstance(target, _Array) and is_in_a_pool(target.array) else None


def _array(given: Any, info: ValueInfo, subject: str) -> _Array:
    if not info.is_numeric:
        raise InvalidRequestError(f"{subject} cannot be filled: only numeric tensors can")
    try:
        array = np.asarray(given) if isinstance(given, np.ndarray) else np.from_dlpack(given)
    except (AttributeError, BufferError, RuntimeError, TypeError):
        raise InvalidRequestError(f"{subject} is a {type(given).__name__}; expected an array") from None
    if array.dtype.name != info.dtype.name:
        raise InvalidRequestError(f"{subject} has dtype {array.dtype}; expected {info.dtype}")
    if not array.flags.writeable:
        raise InvalidRequestError(f"{subject} is read-only")
    if not _is_meant_for(array, info):
        raise InvalidRequestError(f"{subject} has shape {array.shape}; expected {format_shape(info.shape)}")
    return _Array(array, Target(shape=array.shape, is_flat=array.flags.c_contiguous))


def _is_meant_for(array: NDArray[Any], info: ValueInfo) -> bool:
    """Too large is spare room, and too small is for the result to show. Another arrangement is a mistake."""
    fixed = info.fixed_shape
    if fixed is not None:
        return array.ndim == len(fixed) and (array.shape == fixed or array.size != math.prod(fixed))
    return info.shape is None or array.ndim in (1, len(info.shape))


def _overlap(one: NDArray[Any], other: NDArray[Any]) -> bool:
    # Two mappings of one file have different addresses.
    here, there = locate(one), locate(other)
    if here and there and here.segment is not there.segment and here.segment.identity == there.segment.identity:
        longer = max(here.segment, there.segment, key=len)
        one, other = here.handle.read(longer), there.handle.read(longer)
    return bool(np.shares_memory(one, other))
