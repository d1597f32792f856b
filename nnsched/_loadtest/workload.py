"""What one stream's requests are made of: their inputs, and the values that they carry from turn to turn."""

import dataclasses
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnsched._arrays import conform, examples
from nnsched._errors import InvalidRequestError
from nnsched._graph import ValueInfo, format_shape
from nnsched._loadtest.scenario import Range, Stream, beside

Inputs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`inputs` has every input at its largest, with the first value of each that is in `carry`.

    `shapes` has those of the inputs that have a range of sizes.
    """

    stream: Stream
    inputs: Inputs
    shapes: Mapping[str, Sequence[int | Range]]
    seed: int
    carry: dict[str, str] = dataclasses.field(default_factory=dict)
    device: str | None = None  # of a whole model

    def requests(self) -> Iterator[Inputs]:
        """The inputs of one request after another. Each pass draws the same sizes, so a baseline has the same work."""
        generator = random.Random(f"{self.seed} {self.stream.name}")
        ranges = dict.fromkeys(size for shape in self.shapes.values() for size in shape if isinstance(size, Range))
        while True:
            # Equal ranges get one size, as a text and its mask have to.
            drawn: dict[int | Range, int] = {each: generator.choice(each.sizes) for each in ranges}
            cuts = {name: tuple(slice(drawn.get(size)) for size in shape) for name, shape in self.shapes.items()}
            yield self.inputs | {name: self.inputs[name][cut] for name, cut in cuts.items()}

    def turns(self, inputs: Inputs) -> Iterator[Inputs]:
        """The inputs of each turn of the request that starts with these, but for those that are carried."""
        given = {name: value for name, value in inputs.items() if name not in self.carry}
        yield given
        for _ in range(1, self.stream.turns or 1):
            given = given | {name: np.append(given[name], given[name][..., -1:], -1) for name in self.stream.growing}
            yield given

    @property
    def initial(self) -> Inputs:
        return {name: self.inputs[name] for name in self.carry}


def make(stream: Stream, expected: Mapping[str, ValueInfo], *, path: Path, seed: int, fed: Inputs) -> Workload:
    """`path` is the scenario's, and `fed` has examples of the inputs that come from another stream."""
    stored = examples.read_arrays(beside(path, stream.inputs)) if stream.inputs else {}
    if not isinstance(stored, dict):
        if len(expected) != 1:
            raise InvalidRequestError(f"{stream.inputs} holds one array; use a .npz file with {list(expected)}")
        stored = dict.fromkeys(expected, stored)
    patterns = {key: shape for key, shape in stream.shapes.items() if "*" in key and key not in expected}
    names = [*stored, *stream.values, *fed, *(key for key in stream.shapes if key not in patterns)]
    for name in names:
        if name not in expected or names.count(name) > 1:
            raise InvalidRequestError(f"{name!r} is given twice, or is not among the model's inputs {list(expected)}")
    shapes = dict(stream.shapes)
    for pattern, sizes in patterns.items():
        shapes = dict.fromkeys(_matches(pattern, expected), sizes) | shapes

    inputs, generator = stored | stream.values | fed, np.random.default_rng(seed)
    ranged = {
        name: shapes[name] for name in expected if name not in inputs and Range in map(type, shapes.get(name, ()))
    }
    for name, info in expected.items():
        shape, subject = shapes.get(name, info.fixed_shape), f"input {name!r}"
        if name not in inputs and not info.is_numeric:
            raise InvalidRequestError(f"{subject} is not a tensor of numbers, so it needs `values`")
        if name not in inputs:
            if shape is None:
                advice = f'shapes = {{ "{name}" = {examples.example_shape(info)} }}'
                raise InvalidRequestError(f"{subject} has shape {format_shape(info.shape)}; give its sizes: {advice}")
            inputs[name] = _random_input(stream, info, shape, generator)
        if info.is_numeric:
            inputs[name] = conform.converted(conform.as_array(inputs[name], info.dtype, subject), info.dtype, subject)
            conform.check_shape(inputs[name].shape, info, subject)
    return Workload(stream, inputs, ranged, seed, _carry(stream, inputs, ranged))


def _random_input(stream: Stream, info: ValueInfo, shape: Sequence[int | Range], generator: np.random.Generator) -> Any:
    smallest, largest = (tuple(size if isinstance(size, int) else size.sizes[end] for size in shape) for end in (0, -1))
    conform.check_shape(smallest, info, f"input {info.name!r}")
    array = examples.random_array(info, largest, generator)
    if info.name in stream.pad and info.dtype.kind in "biu":  # a mask could otherwise hide a whole text
        array[...] = stream.pad[info.name] != 1
    return array


def _carry(stream: Stream, inputs: Inputs, ranged: Collection[str]) -> dict[str, str]:
    carry = {}
    for pattern, output in (stream.state or {}).items():
        if pattern.count("*") != output.count("*"):
            raise InvalidRequestError(f"state has {pattern!r} = {output!r}; expected as many * on each side")
        for name, parts in _matches(pattern, inputs).items():
            carry[name] = "".join(text + part for text, part in zip(output.split("*"), (*parts, ""), strict=True))
    for name in stream.growing:
        if name in carry or not getattr(inputs.get(name), "ndim", 0):
            raise InvalidRequestError(f"growing has {name!r}; expected an input that has an axis, and is not carried")
    both = carry.keys() & ranged
    if both:
        raise InvalidRequestError(f"{min(both)!r} is carried in `state`, so it cannot have a range of sizes")
    return carry


def _matches(pattern: str, inputs: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Each with the parts of its name that the stars stand for."""
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))))
    found = {name: match.groups() for name in inputs if (match := expression.fullmatch(name))}
    if not found:
        raise InvalidRequestError(f"{pattern!r} matches none of the model's inputs {list(inputs)}")
    return found
