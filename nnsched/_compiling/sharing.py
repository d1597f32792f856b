"""The devices as things to be shared: their cores, and the workers and threads that a step takes on them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping

import msgspec

from nnsched._dispatch.narrowing import BuildTwin
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import ResourceExhaustedError
from nnsched._options import Preference, Priority
from nnsched._os import machine
from nnsched._planning.plan import Bars, Plan, Step
from nnsched._planning.setup import DeviceFacts
from nnsched._planning.threads import MOST_SIDE_BY_SIDE
from nnsched._protocol.client import CompileOptions
from nnsched._scheduling.plan import Budget, ScheduledPlan, StepNeeds
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.memory import MemoryGauge
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.step_set import StepSet

_MOST_MEMORY_FOR_A_TWIN = 1 / 4  # of the machine's


class Sharing:
    def __init__(self, devices: Collection[DeviceWorkers]) -> None:
        self._cores = {
            device.name: frozenset(device.config.cores or machine.allowed_cores())
            for device in devices
            if device.description.type == "cpu"
        }
        self._devices = {device.name: device for device in devices}
        self._numbers = itertools.count()
        self._budgets = budgets({each.name: self._cores.get(each.name) for each in devices}, machine.usable_cores())
        cards: dict[str, tuple[Budget, ...]] = {}
        for device in devices:
            if card := device.description.hardware:
                self._budgets[device.name] = cards.setdefault(card, self._budgets[device.name])

    def facts(self, devices: Iterable[DeviceWorkers]) -> dict[str, DeviceFacts]:
        """What the planner needs to know."""
        facts = {}
        for device in devices:
            rivals = [other for other in self._devices if other != device.name and self._share(device.name, other)]
            facts[device.name] = DeviceFacts(
                device.config, device.description, self._budgets[device.name][0].size, rivals
            )
        return facts

    def prepared(
        self,
        name: str,
        plan: Plan,
        options: CompileOptions,
        *,
        ownership: Ownership,
        on_trial: bool = False,
        bars: Bars = frozenset(),
        period: float = 1.0,
        is_twin: bool = False,
    ) -> PreparedPlan:
        """With a place for its steps on each of its devices, where they have yet to be loaded."""
        number, step_sets = next(self._numbers), {}
        for device in sorted(plan.devices):
            width = max(self._width(step, options) for step in plan.steps if step.device == device)
            step_sets[device] = StepSet(
                self._devices[device],
                ownership,
                plan=number,
                priority=options.prepare.priority,
                most_workers=len(Priority) * width if self._devices[device].is_pausable and not on_trial else 1,
                on_trial=on_trial,
            )
        scheduled = ScheduledPlan(name, self._linked(plan, options, step_sets), on_trial=on_trial)
        return PreparedPlan(number, plan, scheduled, step_sets, bars=bars, period=period, is_twin=is_twin)

    def twin_builder(self, plans: list[PreparedPlan], options: CompileOptions, gauge: MemoryGauge) -> BuildTwin | None:
        """Only for a plan that runs one job at a time, wholly on several cores."""
        devices = plans[0].devices
        has_cores = all(name in self._cores and self._budgets[name][0].size > 1 for name in devices)
        is_fit = len(plans) == 1 and devices and has_cores and options.prepare.preference is Preference.LATENCY
        return functools.partial(self._twin, dataclasses.replace(options, samples=[]), gauge) if is_fit else None

    async def _twin(
        self, options: CompileOptions, gauge: MemoryGauge, wide: PreparedPlan, width: int, *, can_wait: bool
    ) -> PreparedPlan:
        size = sum(step_set.resident_bytes(gauge) for step_set in wide.step_sets.values())
        if wide.is_retired or width * size > machine.usable_memory() * _MOST_MEMORY_FOR_A_TWIN:
            raise ResourceExhaustedError(f"there is no room for {width} more workers of {wide.name}")
        threads = {name: self._budgets[name][0].size // width for name in wide.devices}
        replace = msgspec.structs.replace
        steps = [replace(step, threads=min(step.threads, threads.get(step.device, 1))) for step in wide.plan.steps]
        options = dataclasses.replace(options, prepare=replace(options.prepare, preference=Preference.THROUGHPUT))
        plan, ownership = replace(wide.plan, steps=steps), next(iter(wide.step_sets.values())).ownership
        twin = self.prepared(wide.name, plan, options, ownership=ownership, bars=wide.bars, is_twin=True)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(twin.retire)
            wide.acquire()  # so that it keeps its files
            try:
                for name, step_set in twin.step_sets.items():
                    await step_set.load_like(wide.step_sets[name], threads[name], can_wait=can_wait)
            finally:
                wide.release()
            on_failure.pop_all()
        return twin

    def _share(self, one: str, other: str) -> bool:
        if one in self._cores and other in self._cores:
            return bool(self._cores[one] & self._cores[other])
        return self._budgets[one] is self._budgets[other]

    def _linked(self, plan: Plan, options: CompileOptions, step_sets: Mapping[str, StepSet]) -> tuple[StepNeeds, ...]:
        predecessors = plan.predecessors()
        successors: list[list[int]] = [[] for _ in plan.steps]
        for number, earlier in enumerate(predecessors):
            for each in earlier:
                successors[each].append(number)
        steps = (
            dataclasses.replace(self._needs(step, options, step_sets), waits=len(earlier), successors=tuple(later))
            for step, earlier, later in zip(plan.steps, predecessors, successors, strict=True)
        )
        return tuple(steps)

    def _needs(self, step: Step, options: CompileOptions, step_sets: Mapping[str, StepSet]) -> StepNeeds:
        """Without its links to the other steps."""
        needs = functools.partial(
            StepNeeds, step.device, nested=bool(step.subgraph), loops=step.loops, is_guest=step.is_guest
        )
        if step.control:
            return needs((), bodies=step.bodies)
        step_set, is_on_cpu = step_sets[step.device], step.device in self._cores
        return needs(
            self._budgets[step.device],
            threads=step.threads if is_on_cpu else 1,
            step_set=step_set.number,
            width=self._width(step, options),
            home=None if is_on_cpu else step_set.home.number,
            pausable=self._devices[step.device].is_pausable,
            max_rows=options.max_batch if step.batches else 1,
        )

    def _width(self, step: Step, options: CompileOptions) -> int:
        is_narrow = step.device in self._cores and options.prepare.preference is Preference.THROUGHPUT
        return min(self._budgets[step.device][0].size // step.threads, MOST_SIDE_BY_SIDE) if is_narrow else 1


def budgets(cores: Mapping[str, frozenset[int] | None], limit: int) -> dict[str, tuple[Budget, ...]]:
    """`StepNeeds.budgets` for each device, from its cores, or None for hardware of its own. `limit` bounds them all."""
    sets = {own for own in cores.values() if own}
    # Sets that overlap in part share what they have between them.
    sets |= {one | other for one in sets for other in sets if one & other}
    sets.add(frozenset().union(*sets))
    shared = {each: Budget(min(machine.physical_cores(each), limit)) for each in sorted(sets, key=len)}
    return {
        name: tuple(budget for each, budget in shared.items() if own <= each) if own else (Budget(1),)
        for name, own in cores.items()
    }
