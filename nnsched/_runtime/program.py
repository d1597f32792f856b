"""A plan in the form that requests run from."""

import collections
from collections.abc import Callable

from nnsched._graph import Shape
from nnsched._runtime.reservation import Forecast
from nnsched._scheduling.route import Route, Stage
from nnsched._workers import messages

TRIAL = -1  # stands for the model of a program that is only being measured
# From a step, the count of those that it waits for, and those that wait for it.
StageMaker = Callable[[messages.PlannedStep, int, tuple[int, ...]], Stage]


class Program:
    def __init__(
        self,
        number: int,
        model: int,
        name: str,
        planned: messages.Planned,
        stage: StageMaker,
        release: Callable[[], None],
    ) -> None:
        """`model` numbers the compiled model that it serves. `release` frees what the workers hold for it."""
        self.number, self.model, self.name, self.metadata = number, model, name, planned.metadata
        self.active = self.completed = 0  # executions
        self.busy = 0.0  # seconds
        self.period = 1.0  # between its results, if it has replicas
        self.retired = False
        self._release = release
        self.inputs = {info.name: info for info in planned.inputs}
        self.outputs = {info.name: info for info in planned.outputs}
        self.checked: dict[str, tuple[object, Shape]] = {}  # for each input, a dtype and a shape that it takes
        self.counts = [info.name for info in planned.inputs if info.dtype.kind in "iu" and info.shape in ((), (1,))]
        self.output_values = planned.output_values
        self.steps = [step.code for step in planned.steps]
        self.forecasts = [Forecast(step.outputs) for step in self.steps]
        self.producer = {info.name: number for number, step in enumerate(self.steps) for info in step.outputs}
        self.results: list[list[tuple[str, str]]] = [[] for _ in self.steps]  # by step: output names, with their values
        for output, value in self.output_values.items():
            self.results[self.producer[value]].append((output, value))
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

    def retire(self) -> None:
        """It gets no more requests, and is released after its last."""
        self.retired = True
        if not self.active:
            self._release()
