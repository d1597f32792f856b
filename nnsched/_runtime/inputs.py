"""Turns a request's inputs into values in shared memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnsched._errors import InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._memory import conform, values
from nnsched._memory.allocator import Allocator
from nnsched._runtime.buffer import Content, DeviceBuffer
from nnsched._runtime.execution import PendingOutput
from nnsched._runtime.program import Program

_MAPPINGS = dict, Mapping  # the first is much faster to check


def bind_inputs(
    program: Program, inputs: Mapping[str, Any], allocator: Allocator
) -> tuple[dict[str, Content], dict[str, PendingOutput]]:
    """The inputs that exist now, and those that other executions will give."""
    expected = program.inputs
    if not isinstance(inputs, _MAPPINGS) or inputs.keys() != expected.keys():
        given = (
            (", ".join(map(repr, inputs)) or "none") if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        )
        raise InvalidRequestError(
            f"{program.name} takes a mapping with the inputs {', '.join(map(repr, expected)) or 'none'}; given {given}"
        )
    ready: dict[str, Content] = {}
    pending = {}
    for name, info in expected.items():
        item = inputs[name]
        # Most requests are like the one before.
        if type(item) is np.ndarray and (item.dtype, item.shape) == program.checked.get(name):
            ready[name] = values.locate(item) or values.copy_in(item, info.dtype, allocator)
            continue
        subject = f"input {name!r} of {program.name}"
        if isinstance(item, DeviceBuffer):
            item._check_role((program.model, False, name), subject, allocator)
            item = item._current(f"{subject}, a device buffer,")
            if not isinstance(item, PendingOutput):
                conform.check_shape(item.shape, info, subject)
                ready[name] = item
                continue
        if isinstance(item, PendingOutput):
            _check_pending(item._info, info, subject)
            pending[name] = item
        elif info.is_numeric:
            array = conform.as_array(item, info.dtype, subject)
            conform.check_shape(array.shape, info, subject)
            program.checked[name] = info.dtype, array.shape
            # A pool array may not be filled yet, so the worker converts it if that is needed.
            if (value := values.locate(array)) is None:
                conform.check_fits(array, info.dtype, subject)
            ready[name] = value or values.copy_in(array, info.dtype, allocator)
        else:
            ready[name] = values.pack_in(conform.as_packable(item, info, subject), allocator)
    return ready, pending


def _check_pending(output: ValueInfo, info: ValueInfo, subject: str) -> None:
    if output.kind != info.kind:
        raise InvalidRequestError(f"{subject} is a {output.kind}; expected a {info.kind}")
    conform.check_family(output.dtype, info.dtype, subject)
    conform.check_shape(output.shape, info, subject)


def resolve(program: Program, name: str, pending: PendingOutput) -> Content:
    """The value of a pending output whose execution has succeeded."""
    value = pending._value()
    if pending._info.is_numeric:
        conform.check_shape(value.shape, program.inputs[name], f"input {name!r} of {program.name}")
    return value
