"""Joins the inputs of several requests along their first axis, and parts the results again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._children.worker.step import AdaptedStep

Array = NDArray[Any]


class Batch:
    """`inputs` has all those of one request, then those of the next. `rows` has a count for each request."""

    def __init__(self, step: AdaptedStep, inputs: Sequence[Array], rows: Sequence[int]) -> None:
        self._step, self._rows = step, rows
        self._given = {info.name: inputs[index :: len(step.inputs)] for index, info in enumerate(step.inputs)}

    def inputs(self) -> list[Array]:
        fillers = self._step.padding.fillers if self._step.padding else {}
        return [_joined(arrays, fillers.get(name)) for name, arrays in self._given.items()]

    def part(self, results: Sequence[Array]) -> list[Array]:
        """All the results of one request, then of the next. A result may have several entries for each row."""
        cuts = [self._cuts(info.name, result) for info, result in zip(self._step.outputs, results, strict=True)]
        total, start, parts = sum(self._rows), 0, []
        for member, count in enumerate(self._rows):
            for result, lengths in zip(results, cuts, strict=True):
                if not result.ndim or len(result) * count % total:
                    raise ValueError(f"a result of shape {result.shape} cannot be divided among {total} rows")
                index = [slice(None)] * result.ndim
                index[0] = slice(len(result) * start // total, len(result) * (start + count) // total)
                for position, each in lengths.items():
                    index[position] = slice(each[member])
                parts.append(result[tuple(index)])
            start += count
        return parts

    def _cuts(self, output: str, result: Array) -> dict[int, list[int]]:
        """By the positions of its padded axes, the length that each request has there."""
        cuts = {}
        padded_axes = self._step.padding.axes if self._step.padding else ()
        for axis in padded_axes:
            for position in (position for name, position in axis.outputs if name == output):
                source, at = next(place for place in axis.inputs if place[0] in self._given)
                lengths = cuts[position] = [array.shape[at] for array in self._given[source]]
                # The compile tried only a few lengths. After this error, each request is run alone.
                if result.shape[position] != max(lengths):
                    raise ValueError(f"a result of shape {result.shape} lacks the padded length {max(lengths)}")
        return cuts


def _joined(arrays: Sequence[Array], filler: float | None) -> Array:
    if filler is None:
        return np.concatenate(arrays)
    rows, *others = zip(*(array.shape for array in arrays), strict=True)
    joined, start = np.full((sum(rows), *map(max, others)), filler, arrays[0].dtype), 0
    for array in arrays:
        joined[start : start + len(array)][tuple(map(slice, array.shape))] = array
        start += len(array)
    return joined
