"""A plan in the form that requests run from."""

import collections
from collections.abc import Callable

from nnsched._graph import Shape, ValueInfo
from nnsched._scheduling.route import Route, Stage
from nnsched._workers import messages

_REMEMBERED_SHAPES = 256

InputShapes = tuple[Shape, ...]
# From a step, the count of those that it waits for, and those that wait for it.
StageMaker = Callable[[messages.PlannedStep, int, tuple[int, ...]], Stage]


class Forecast:
    """Guesses a step's outputs from earlier runs, so that the engine can write them where they will stay."""

    def __init__(self, outputs: tuple[ValueInfo, ...]) -> None:
        self._fixed = [info.fixed_shape if info.is_numeric else None for info in outputs]
        self._erratic = [not info.is_numeric for info in outputs]
        self._latest: list[Shape | None] = self._fixed
        self._seen: dict[InputShapes, tuple[list[Shape | None], list[Shape | None]]] = {}

    def guess(self, inputs: InputShapes) -> tuple[list[Shape | None], list[Shape | None]]:
        """For each output, a shape to reserve room for, and a shape that is sure enough to offer to the engine."""
        return self._seen.get(inputs) or (self._latest, self._fixed)

    def learn(self, inputs: InputShapes, shapes: list[Shape | None]) -> None:
        """A wrong offer costs a second run. So a shape must repeat first, and must never have depended on the data."""
        self._latest = shapes
        earlier = self._seen.get(inputs)
        if earlier is None:
            if len(self._seen) >= _REMEMBERED_SHAPES:
                del self._seen[next(iter(self._seen))]
            self._seen[inputs] = shapes, self._fixed
            return
        if shapes != earlier[0]:
            self._erratic = [
                was or now != then for was, now, then in zip(self._erratic, shapes, earlier[0], strict=True)
            ]
            self._seen.clear()
        elif shapes == earlier[1]:
            return
        self._seen[inputs] = shapes, [None if bad else shape for bad, shape in zip(self._erratic, shapes, strict=True)]


class Program:
    def __init__(self, number: int, name: str, planned: messages.Planned, stage: StageMaker) -> None:
        self.number, self.name = number, name
        self.inputs = {info.name: info for info in planned.inputs}
        self.outputs = {info.name: info for info in planned.outputs}
        self.counts = [info.name for info in planned.inputs if info.dtype.kind in "iu" and info.shape in ((), (1,))]
        self.output_values = planned.output_values
        self.steps = [step.code for step in planned.steps]
        self.forecasts = [Forecast(step.outputs) for step in self.steps]
        self.producer = {info.name: number for number, step in enumerate(self.steps) for info in step.outputs}
        # The result counts as a reader that never finishes.
        self.readers = dict(collections.Counter(info.name for step in self.steps for info in step.inputs))
        self.readers.update((value, self.readers.get(value, 0) + 1) for value in self.output_values.values())

        self.after = [
            tuple(sorted({self.producer[info.name] for info in step.inputs if info.name in self.producer}))
            for step in self.steps
        ]
        successors: list[list[int]] = [[] for _ in self.steps]
        for step, earlier_steps in enumerate(self.after):
            for earlier in earlier_steps:
                successors[earlier].append(step)
        self.route = Route(name, tuple(map(stage, planned.steps, map(len, self.after), map(tuple, successors))))
