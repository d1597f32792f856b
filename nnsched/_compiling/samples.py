"""The inputs that plans are measured and checked with: the caller's samples, or a made-up one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnsched._arrays import conform
from nnsched._arrays.examples import random_array
from nnsched._errors import InvalidRequestError
from nnsched._graph import Shape, ValueInfo
from nnsched._memory.values import Inline
from nnsched._planning.plan import Plan

Inputs = Mapping[str, Any]

_MOST_MADE_UP = 1 << 26  # elements
# Sizes to try for a free first axis, and for the others. An image may need a multiple of 32, or 3 colours.
_GUESSES = (1, 64), (1, 512), (1, 3), (1, 1), (64, 64)


def made_up(plan: Plan, shapes: Mapping[str, Shape | None] | None = None) -> list[Inputs]:
    """One sample if every input without a default is a tensor, with a shape here or a fixed one."""
    inputs = [info for info in plan.inputs if info.name not in plan.defaults]
    known = [(shapes or {}).get(info.name, info.fixed_shape) for info in inputs if info.kind == "tensor"]
    usable = [shape for shape in known if shape is not None]
    if len(usable) < len(inputs) or sum(map(math.prod, usable)) > _MOST_MADE_UP:
        return []
    generator = np.random.default_rng(0)
    arrays = {info.name: random_array(info, shape, generator) for info, shape in zip(inputs, usable, strict=True)}
    return [_defaults(plan) | arrays]


def guesses(plan: Plan, outlines: Sequence[Mapping[str, Shape]]) -> Iterator[Inputs]:
    """Made-up inputs that the model may accept: in the shapes of its samples, or with sizes for its free axes."""
    tried: list[Mapping[str, Shape | None]] = []
    for shapes in (*outlines[:1], *({each.name: _sized(each, *sizes) for each in plan.inputs} for sizes in _GUESSES)):
        if shapes not in tried:
            tried.append(shapes)
            yield from made_up(plan, shapes)


def _sized(info: ValueInfo, first: int, others: int) -> Shape | None:
    if info.shape is None:
        return None
    # A lone free axis is a length, rather than a batch.
    free = [first if len(info.shape) > 1 else others, *[others] * len(info.shape)]
    return tuple(size if isinstance(size, int) else guess for size, guess in zip(info.shape, free, strict=False))


def _defaults(plan: Plan) -> dict[str, Any]:
    return {name: Inline(*each).read() for name, each in plan.defaults.items()}


def outline(sample: Mapping[str, Any]) -> dict[str, Shape]:
    """Its shapes. Samples that are alike in these share a cached plan."""
    shapes = {}
    for name, value in sample.items():
        try:
            shapes[str(name)] = tuple(map(int, np.shape(value)))
        except ValueError:  # a sequence of unequal tensors
            shapes[str(name)] = (len(value),)
    return shapes


def conformed(sample: Mapping[str, Any], plan: Plan, model: str) -> Mapping[str, Any]:
    """The sample as an engine would get it: checked, converted, and with the defaults of the inputs that it lacks."""
    inputs, given, sample = plan.inputs, list(sample), {**_defaults(plan), **sample}
    if sample.keys() != {info.name for info in inputs}:
        names = [info.name for info in inputs if info.name not in plan.variables]
        raise InvalidRequestError(f"a sample has {given}; {model} takes {names}")
    ready: dict[str, Any] = {}
    for info in inputs:
        subject = f"the sample's input {info.name!r} of {model}"
        if info.is_numeric:
            array = conform.as_array(sample[info.name], info.dtype, subject)
            conform.check_shape(array.shape, info, subject)
            ready[info.name] = conform.converted(array, info.dtype, subject)
        else:
            ready[info.name] = conform.as_packable(sample[info.name], info, subject)
    return ready
