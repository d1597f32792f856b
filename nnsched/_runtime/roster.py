"""The programs that serve one compiled model: replicas side by side, and other plans in place of the first."""

from collections.abc import Callable, Mapping
from typing import Any

from nnsched._runtime.plan import Plan
from nnsched._runtime.program import Program

# Measuring takes seconds, so it waits until the model has shown that it is in real use.
_REQUESTS_BEFORE_LEARNING, _SECONDS_BEFORE_LEARNING = 5, 0.3


class Roster:
    """Executions under way keep the plan that they started with, unless a device fails them."""

    def __init__(self, programs: list[Program], plan: Plan) -> None:
        self.programs, self.plan = self._usual = programs, plan
        self.learn: Callable[[dict[str, Any]], object] | None = None  # set while a real request is wanted as a sample
        self.on_close: list[Callable[[], object]] = []
        self.closed = False

    @property
    def usual(self) -> list[Program]:
        """Those that serve while no device has failed."""
        return self._usual[0]

    def pick(self) -> Program:
        """The one that would get through its requests first."""
        if len(self.programs) == 1:
            return self.programs[0]
        return min(self.programs, key=lambda program: (program.active + 1) * program.period)

    def offer(self, inputs: Mapping[str, Any]) -> None:
        """The inputs of a request, all of which are ready to read."""
        program = self.usual[0]
        if self.learn and program.completed >= _REQUESTS_BEFORE_LEARNING and program.busy >= _SECONDS_BEFORE_LEARNING:
            learn, self.learn = self.learn, None
            program.completed, program.busy = 0, 0.0
            sample = {name: value.read() for name, value in inputs.items()}
            learn({name: each.copy() if program.inputs[name].is_numeric else each for name, each in sample.items()})

    def replace(self, programs: list[Program], plan: Plan) -> None:
        """With a better plan, for good."""
        old, self._usual = self.usual, (programs, plan)
        if self.programs is old:
            self.restore()
        for program in old:
            program.retire()

    def divert(self, program: Program, plan: Plan) -> None:
        """Until `restore`. Whoever made the program retires it."""
        self.programs, self.plan = [program], plan

    def restore(self) -> None:
        self.programs, self.plan = self._usual

    def close(self) -> None:
        self.learn, self.closed = None, True
        while self.on_close:
            self.on_close.pop()()
        for program in self.usual:
            program.retire()
