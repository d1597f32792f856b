"""The arrays and device buffers that a request's `into` names."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from nnsched._errors import InvalidRequestError
from nnsched._graph import Shape, ValueInfo, format_shape
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Value, locate
from nnsched._runtime.buffer import Content, DeviceBuffer
from nnsched._runtime.execution import PendingOutput, no_such_output
from nnsched._runtime.program import Program
from nnsched._scheduling.events import Region


@dataclasses.dataclass(frozen=True)
class Target:
    array: NDArray[Any]
    region: Region | None  # if it lies in a pool
    direct: Value | None  # if a worker can write it as it is; otherwise the result is copied in at the end

    def part_for(self, shape: Shape) -> NDArray[Any] | None:
        """Where a result of this shape goes: at the start of a contiguous target, or in the corner of any other."""
        array = self.array
        if array.shape == shape:
            return array
        if array.flags.c_contiguous:
            size = math.prod(shape)
            return array.reshape(-1)[:size].reshape(shape) if size <= array.size else None
        fits = array.ndim == len(shape) and all(size <= room for size, room in zip(shape, array.shape, strict=True))
        return array[tuple(map(slice, shape))] if fits else None


def bind_targets(
    program: Program,
    into: Mapping[str, Any],
    inputs: Mapping[str, Content],
    pending: Mapping[str, PendingOutput],
) -> dict[str, Target]:
    """The arrays, by output name."""
    if not isinstance(into, Mapping):
        raise InvalidRequestError(f"into is a {type(into).__name__}; expected a mapping from output names to arrays")
    targets = {}
    for name, given in into.items():
        if name not in program.outputs:
            raise no_such_output(program, name)
        if not isinstance(given, DeviceBuffer):
            targets[name] = _target(given, program.outputs[name], f"the target for output {name!r} of {program.name}")

    for (first, one), (second, other) in itertools.combinations(targets.items(), 2):
        if _overlap(one.array, other.array):
            raise InvalidRequestError(f"the targets for outputs {first!r} and {second!r} of {program.name} overlap")
    read = [*inputs.items(), *((name, each._target()) for name, each in pending.items())]
    for (output, target), (name, value) in itertools.product(targets.items(), read):
        if isinstance(value, Value) and isinstance(value.owner, np.ndarray) and _overlap(target.array, value.owner):
            raise InvalidRequestError(
                f"the target for output {output!r} of {program.name} overlaps input {name!r}, which is read in place"
            )
    return targets


def bind_buffers(
    program: Program, into: Mapping[str, Any], inputs: Mapping[str, Any], allocator: Allocator
) -> dict[str, DeviceBuffer]:
    """The device buffers, by output name."""
    buffers: dict[str, DeviceBuffer] = {}
    for name, given in into.items():
        if isinstance(given, DeviceBuffer):
            subject = f"the target for output {name!r} of {program.name}"
            given._check_role((program.model, True, name), subject, allocator)
            if others := [other for other, each in (*inputs.items(), *buffers.items()) if each is given]:
                raise InvalidRequestError(f"{subject} is the same device buffer as {others[0]!r}; use two in turn")
            buffers[name] = given
    return buffers


def _target(given: Any, info: ValueInfo, subject: str) -> Target:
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

    value = locate(array)
    if value is None:
        return Target(array, None, None)
    start, end = (bound - value.segment.address for bound in byte_bounds(array))
    direct = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
    return Target(array, Region(value.segment.identity, start, end), value if direct else None)


def _is_meant_for(array: NDArray[Any], info: ValueInfo) -> bool:
    """Too large is spare room, and too small is for the result to show. Another arrangement is a mistake."""
    if (fixed := info.fixed_shape) is not None:
        return array.ndim == len(fixed) and (array.shape == fixed or array.size != math.prod(fixed))
    return info.shape is None or array.ndim in (1, len(info.shape))


def _overlap(one: NDArray[Any], other: NDArray[Any]) -> bool:
    # Two mappings of one file have different addresses.
    here, there = locate(one), locate(other)
    if here and there and here.segment is not there.segment and here.segment.identity == there.segment.identity:
        longer = max(here.segment, there.segment, key=len)
        one, other = here.handle.read(longer), there.handle.read(longer)
    return bool(np.shares_memory(one, other))
