"""Tests the claim of `pad=`, by running inputs with and without padding.

The same runs show which axes of the outputs grow with the padding. Their declared names cannot be trusted for that.
"""

import collections
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nnsched._arrays import conform
from nnsched._compiling import samples
from nnsched._compiling.agreement import disagreement
from nnsched._compiling.samples import Inputs
from nnsched._errors import DeadlineMissedError, ExecutionError, InvalidRequestError
from nnsched._graph import ValueInfo, format_shape
from nnsched._loop import in_thread
from nnsched._planning.padding import Filler, PaddedAxis, Padding, Place
from nnsched._planning.plan import Plan

Run = Callable[[Inputs, float], Awaitable[Inputs]]  # with the seconds that a loop may take
_Axis = tuple[Place, ...]

# For made-up inputs, until one runs. An image may need a multiple of 32, and sound some hundreds of values.
_LENGTHS = 6, 64, 1024
_MOST_ELEMENTS = 1 << 24
# Some faults show only once the padding is longer than a window or a block of the model's.
_MUCH_PADDING = 131
_LOOP_TIMEOUT = 30.0  # on inputs that the model was not meant for, a loop may never end


class _Case(NamedTuple):
    inputs: Inputs
    results: Inputs


def with_padding(plan: Plan, padding: Padding) -> Plan:
    """Only a plan of one step pads. Nobody has said what the values between steps could be padded with."""
    steps = plan.steps
    if len(steps) == 1 and steps[0].batches:
        steps = [msgspec.structs.replace(steps[0], padding=padding.in_values(plan.output_values))]
    return msgspec.structs.replace(plan, steps=steps, padding=padding)


class PaddingClaim:
    """Making one checks the arguments. All its refusals are `InvalidRequestError`."""

    def __init__(self, fillers: Mapping[str, Filler], plan: Plan, *, model: str, reduced_precision: bool) -> None:
        self._fillers, self._plan, self._model, self._reduced = dict(fillers), plan, model, reduced_precision
        self._axes = _free_axes(fillers, plan.inputs, model)
        self._rejection = ""  # of the last inputs that would not run

    async def test(self, given: Sequence[Mapping[str, Any]], run: Run) -> Padding:
        """`given` are the caller's samples."""
        conformed = [samples.conformed(sample, self._plan, self._model) for sample in given]
        telling = [sample for sample in conformed if self._is_telling(sample)]
        cases = await (self._cases_of(telling, run) if telling else self._made_up_cases(run))
        pairs = await self._tie_axes(cases[0], run)
        for case in cases:
            pairs += await self._padded_cases(case, run)
        if not pairs:
            raise InvalidRequestError(
                f"pad does not hold for {self._model}: it fails on padded inputs, so check that pad lists every input "
                f"whose length has to match: {self._rejection}"
            )
        padding = Padding(self._fillers, tuple(self._with_outputs(pairs)))
        for plain, padded in pairs:
            how = await in_thread(self._difference, padding, plain, padded)
            if how:
                hint = "" if telling else "; if its inputs cannot be made up, give a sample"
                raise InvalidRequestError(f"pad does not hold for {self._model}: with padding, {how}{hint}")
        return padding

    def _is_telling(self, sample: Inputs) -> bool:
        """Whether padding it could show a fault. One that is all padding gives the same mean, say, at any length."""
        return any(np.any(sample[name] != filler) for name, filler in self._fillers.items())

    async def _attempt(self, inputs: Inputs, run: Run) -> _Case | None:
        try:
            return _Case(inputs, await run(inputs, _LOOP_TIMEOUT))
        except (ExecutionError, InvalidRequestError, DeadlineMissedError) as error:
            self._rejection = str(error)
            return None

    async def _cases_of(self, given: Sequence[Inputs], run: Run) -> list[_Case]:
        cases = []
        for sample in given:
            case = await self._attempt(sample, run)
            if not case:
                raise InvalidRequestError(f"the sample cannot be run: {self._rejection}")
            # It may be as long as the model allows. Then its first half stands in for it.
            if not await self._padded_cases(case, run, most=1):
                halved = await in_thread(self._resized, sample, self._axes, lambda length: (length + 1) // 2)
                case = await self._attempt(halved, run) or case
            cases.append(case)
        return cases

    async def _made_up_cases(self, run: Run) -> list[_Case]:
        for length in _LENGTHS:
            inputs = await in_thread(self._made_up, length)
            case = await self._attempt(inputs, run) if inputs else None
            if case:
                # A maximum, say, is seldom changed by the padding of a long input.
                shortest = await self._attempt(self._resized(case.inputs, self._axes, lambda _: 1), run)
                return [case, shortest] if shortest else [case]
        why = f": {self._rejection}" if self._rejection else ""
        raise InvalidRequestError(f"testing pad needs a sample, as {self._model} takes no made-up inputs{why}")

    def _made_up(self, length: int) -> Inputs | None:
        """Nothing in it looks like padding: a text that is wholly masked has no right answer."""
        firsts = {info.shape[0] for info in self._plan.inputs if info.shape and _is_named(info.shape[0])}
        shapes = {
            info.name: tuple(
                size if isinstance(size, int) else length if position and size not in firsts else 2
                for position, size in enumerate(info.shape)
            )
            for info in self._plan.inputs
            if info.shape is not None
        }
        if sum(map(math.prod, shapes.values())) > _MOST_ELEMENTS:
            return None
        made = samples.made_up(self._plan, shapes)
        if not made:
            return None
        inputs = dict(made[0])
        for info in self._plan.inputs:
            if info.is_numeric and info.name not in self._plan.defaults:
                if info.dtype.kind in "biu" or "mask" in info.name.lower():
                    not_padding = 0 if self._fillers.get(info.name) == 1 else 1
                    inputs[info.name] = np.full_like(inputs[info.name], not_padding)
                else:
                    # One row of each sign.
                    inputs[info.name] = (np.atleast_1d(inputs[info.name]) + 0.25).astype(info.dtype)
                    inputs[info.name][1::2] *= -1
                    inputs[info.name] = inputs[info.name].reshape(shapes[info.name])
        return inputs

    async def _tie_axes(self, case: _Case, run: Run) -> list[tuple[_Case, _Case]]:
        """Pad each axis alone. Those of one length that cannot be padded so are one axis under several names."""
        if len(self._axes) == 1:
            return []
        pairs, loose, tied = [], [], collections.defaultdict[int, _Axis](tuple)
        for axis in self._axes:
            padded = await self._padded_cases(case, run, axes=[axis], most=1)
            if padded:
                pairs += padded
                loose.append(axis)
            else:
                tied[_length(case, axis)] += axis
        self._axes = [*loose, *tied.values()]
        return pairs

    async def _padded_cases(
        self, case: _Case, run: Run, *, axes: Sequence[_Axis] = (), most: int = 3
    ) -> list[tuple[_Case, _Case]]:
        """To fail is not to be wrong: the requests of a batch that fails are run again one by one."""
        pairs: list[tuple[_Case, _Case]] = []
        for longer in (lambda length: length + 1), (lambda length: 2 * length), (lambda length: length + _MUCH_PADDING):
            if len(pairs) < most:
                with contextlib.suppress(MemoryError):
                    inputs = await in_thread(self._resized, case.inputs, axes or self._axes, longer)
                    padded = await self._attempt(inputs, run)
                    if padded:
                        pairs.append((case, padded))
        return pairs

    def _resized(self, inputs: Inputs, axes: Sequence[_Axis], new_length: Callable[[int], int]) -> Inputs:
        resized = dict(inputs)
        for name, position in (place for axis in axes for place in axis):
            old = resized[name]
            shape = list(old.shape)
            shape[position] = new_length(shape[position])
            if math.prod(shape) > max(_MOST_ELEMENTS, 2 * old.size):
                raise MemoryError
            common = tuple(map(slice, map(min, shape, old.shape)))
            resized[name] = np.full(shape, self._fillers[name], old.dtype)
            resized[name][common] = old[common]
        return resized

    def _with_outputs(self, pairs: Sequence[tuple[_Case, _Case]]) -> Iterator[PaddedAxis]:
        """An output has a padded axis if it had that length in every run, and so not merely by chance."""
        cases = [case for pair in pairs for case in pair]
        unclaimed = [
            (name, position)
            for name, result in cases[0].results.items()
            if isinstance(result, np.ndarray)
            for position in range(1, result.ndim)
        ]
        for axis in self._axes:
            outputs = tuple(
                (name, position)
                for name, position in unclaimed
                if all(case.results[name].shape[position:][:1] == (_length(case, axis),) for case in cases)
            )
            unclaimed = [place for place in unclaimed if place not in outputs]
            yield PaddedAxis(axis, outputs)

    def _difference(self, padding: Padding, plain: _Case, padded: _Case) -> str | None:
        results = dict(padded.results)
        for axis in padding.axes:
            for name, position in axis.outputs:
                results[name] = results[name].take(range(_length(plain, axis.inputs)), position)
        tolerances = {name: each for name, each in self._plan.tolerances.items() if each < math.inf}
        return disagreement(results, plain.results, reduced=self._reduced, tolerances=tolerances)


def _length(case: _Case, axis: _Axis) -> int:
    name, position = axis[0]
    return int(case.inputs[name].shape[position])


def _is_named(size: int | str | None) -> bool:
    return isinstance(size, str) and size not in ("", "?")


def _free_axes(fillers: Mapping[str, Filler], inputs: Sequence[ValueInfo], model: str) -> list[_Axis]:
    """Those that are to be padded. Places of one name are one axis."""
    infos = {info.name: info for info in inputs}
    firsts = {info.shape[0] for info in inputs if info.shape and _is_named(info.shape[0])}
    axes = collections.defaultdict[object, _Axis](tuple)
    for name, filler in fillers.items():
        info = infos.get(name)
        if info is None:
            raise InvalidRequestError(f"pad names {name!r}; {model} takes {list(infos)}")
        if not info.is_numeric:
            raise InvalidRequestError(f"pad names input {name!r} of {model}, which is no tensor of numbers")
        conform.check_fits(np.array([filler]), info.dtype, f"pad for input {name!r} of {model}")
        sizes = list(enumerate(info.shape or ()))[1:]
        free = [(position, size) for position, size in sizes if not isinstance(size, int) and size not in firsts]
        if not free:
            raise InvalidRequestError(
                f"pad names input {name!r} of {model}, which has shape {format_shape(info.shape)}, "
                "and so no free axis after the first"
            )
        for position, size in free:
            axes[size if _is_named(size) else (name, position)] += ((name, position),)
    for info in inputs:
        shared = [size for size in info.shape or () if size in axes]
        if info.name not in fillers and shared:
            raise InvalidRequestError(
                f"pad lacks a value for input {info.name!r} of {model}, which also has the padded axis {shared[0]!r}"
            )
    return list(axes.values())
