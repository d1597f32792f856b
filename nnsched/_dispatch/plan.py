"""A plan in the form that executions run from."""

import collections
from collections.abc import Iterable, Mapping

from nnsched._dispatch.forecast import Forecast
from nnsched._planning.plan import Bars, Plan
from nnsched._protocol.client import Home
from nnsched._scheduling.plan import ScheduledPlan
from nnsched._supervision.step_set import StepSet


class PreparedPlan:
    """A plan whose steps the workers hold, until it is retired and its last user has let go."""

    def __init__(
        self, name: str, plan: Plan, scheduled: ScheduledPlan, step_sets: Mapping[str, StepSet], *, bars: Bars
    ) -> None:
        """`bars` is what it was made to avoid."""
        self.name, self.plan, self.scheduled, self.bars, self.devices = name, plan, scheduled, bars, plan.devices
        self.users = 0
        self.is_retired = self.has_succeeded = False
        self.replicas: dict[str, PreparedPlan] = {}  # by device; each is cut as this is, and goes with it
        self.step_sets = step_sets  # by device
        self.inputs = {info.name: info for info in plan.inputs}
        # A lone integer counts like a size, because it often is one: the turns of a loop, or the length of a text.
        self.counts = [info.name for info in plan.inputs if info.dtype.kind in "iu" and info.shape in ((), (1,))]
        self.forecasts = [Forecast(step.outputs) for step in plan.steps]
        self.reads = [[info.name for info in step.inputs] for step in plan.steps]
        producers = plan.producers()
        self.step_of_output = {output: producers[value] for output, value in plan.output_values.items()}
        self.results: list[list[tuple[str, str]]] = [[] for _ in plan.steps]  # by step: output names, with their values
        for output, value in plan.output_values.items():
            self.results[producers[value]].append((output, value))
        outermost = [step for step in plan.steps if not step.subgraph]
        self.readers = collections.Counter(info.name for step in outermost for info in step.inputs)
        # The result counts as a reader that never finishes, and so does a fallback, which starts from the inputs.
        self.readers.update([*plan.output_values.values(), *self.inputs])

    @property
    def is_damaged(self) -> bool:
        return any(step_set.is_damaged for step_set in self.step_sets.values())

    @property
    def seconds_a_run(self) -> float:
        """What one execution takes, by each step's latest job."""
        return sum(self.scheduled.latest.values())

    def home_of_input(self, name: str) -> Home | None:
        """The worker whose buffer could be this input."""
        steps = enumerate(self.plan.steps)
        return self._home([number for number, step in steps if any(info.name == name for info in step.inputs)])

    def home_of_output(self, name: str) -> Home | None:
        """The worker whose buffer could take this output. One that another step reads has to be shared."""
        is_read_elsewhere = self.readers[self.plan.output_values[name]] > 1
        return None if is_read_elsewhere else self._home([self.step_of_output[name]])

    def _home(self, steps: Iterable[int]) -> Home | None:
        """The one lane that all these steps have their device buffers in, if there is one."""
        homes = set()
        for needs in map(self.scheduled.steps.__getitem__, steps):
            first = needs.first
            has_own_memory = first is not None and first.home is not None and needs.max_rows == 1
            lane = self.step_sets[first.device].first.home if first and has_own_memory else None
            homes.add((first.device, lane.number) if first and lane else None)
        return homes.pop() if len(homes) == 1 else None

    def acquire(self) -> None:
        self.users += 1

    def release(self, *, succeeded: bool = False) -> None:
        self.users -= 1
        self.has_succeeded |= succeeded
        if self.is_retired and not self.users:
            self._free()

    def retire(self) -> None:
        """It is to get no more executions."""
        was_retired, self.is_retired = self.is_retired, True
        if not was_retired and not self.users:
            self._free()

    def resident_bytes(self) -> int:
        own = sum(step_set.resident_bytes() for step_set in self.step_sets.values())
        return own + sum(replica.resident_bytes() for replica in self.replicas.values())

    def _free(self) -> None:
        self.scheduled.is_retired = True
        for replica in self.replicas.values():
            replica.retire()
        for step_set in self.step_sets.values():
            step_set.close()
