"""The cores and cards behind the devices, and the workers and threads that each step takes on them."""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.residency import Residency
from nnsched._options import Preference, Priority
from nnsched._os import machine
from nnsched._planning.plan import Bars, Plan
from nnsched._planning.replicas import are_alike
from nnsched._planning.setup import DeviceFacts
from nnsched._planning.threads import widths_up_to
from nnsched._protocol.client import CompileOptions
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.plan import ScheduledPlan, StepNeeds, Variant
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.step_set import StepSet


class DeviceResources:
    def __init__(self, devices: Collection[DeviceWorkers], residency: Residency) -> None:
        self._cores = {
            device.name: frozenset(device.config.cores or machine.allowed_cores())
            for device in devices
            if device.description.type == "cpu"
        }
        self.devices = {device.name: device for device in devices}
        self.residency = residency
        self._expected: collections.Counter[str] = collections.Counter()  # the compiles under way that favour each
        self._budgets = budgets({each.name: self._cores.get(each.name) for each in devices}, machine.usable_cores())
        cards: dict[str, tuple[Budget, ...]] = {}
        for device in devices:
            card = device.description.hardware
            if card:
                self._budgets[device.name] = cards.setdefault(card, self._budgets[device.name])

    @contextlib.contextmanager
    def least_used_first(self, devices: list[DeviceWorkers]) -> Iterator[list[DeviceWorkers]]:
        """The devices in the order that one compile is to prefer them.

        Devices that are alike change places, so that the one with the fewest models comes first and wins a tie. While
        the compile lasts it counts as a model of that device, or several compiles at once would all choose the same.
        """
        facts, ordered, favoured = self.facts(devices), list(devices), []
        places = [place for place, each in enumerate(devices) if each.description.capabilities.steady]
        while places:
            first = facts[devices[places[0]].name]
            alike = [place for place in places if place == places[0] or are_alike(first, facts[devices[place].name])]
            group = sorted(
                (devices[place] for place in alike), key=lambda each: each.models + self._expected[each.name]
            )
            for place, device in zip(alike, group, strict=True):
                ordered[place] = device
            favoured.append(group[0].name)
            places = [place for place in places if place not in alike]
        self._expected.update(favoured)
        try:
            yield ordered
        finally:
            self._expected.subtract(favoured)

    def facts(self, devices: Iterable[DeviceWorkers]) -> dict[str, DeviceFacts]:
        """What the planner needs to know."""
        facts = {}
        for device in devices:
            rivals = [other for other in self.devices if other != device.name and self._share(device.name, other)]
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
        steps: Collection[int],
        on_trial: bool,
        bars: Bars,
        begun: StepSet | None = None,
    ) -> PreparedPlan:
        """The plan with workers assigned to these of its steps, which have yet to be loaded.

        `begun` is a step set from `place` that has already loaded the plan's only step.
        """
        needs = _linked(plan, options)
        step_sets = {}
        for device in sorted({plan.steps[number].device for number in steps}):
            own = {number: needs[number] for number in steps if plan.steps[number].device == device}
            step_sets[device] = begun or self.place(device, options, ownership=ownership, on_trial=on_trial)
            self._lay_out(step_sets[device], plan, own, options, on_trial=on_trial)
        leans_narrow = options.prepare.preference is Preference.THROUGHPUT
        scheduled = ScheduledPlan(needs, leans_narrow=leans_narrow, padded=plan.padded_axes())
        return PreparedPlan(name, plan, scheduled, step_sets, bars=bars)

    def place(self, device: str, options: CompileOptions, *, ownership: Ownership, on_trial: bool) -> StepSet:
        """An empty step set on the device, with its first worker chosen."""
        priority = options.prepare.priority
        step_set = StepSet(self.devices[device], ownership, priority=priority, room=self.residency)
        step_set.first.find_home(on_trial=on_trial)
        return step_set

    def _lay_out(
        self, step_set: StepSet, plan: Plan, needs: Mapping[int, StepNeeds], options: CompileOptions, *, on_trial: bool
    ) -> None:
        """Decides the numbers of threads at which one device's steps may run, and how many workers each may have."""
        device, name, first, home = step_set.device, step_set.device.name, step_set.first, step_set.first.home
        step_set.devices_in_plan = len(plan.devices)
        assert home is not None
        budgets = self._budgets[name]
        # A second worker would repeat the sequence of a seed.
        is_single = on_trial or not device.is_pausable or any(plan.steps[number].is_seeded for number in needs)
        keeps_state = any(plan.steps[number].keeps_state for number in needs)
        planned = {number: plan.steps[number].threads if device.is_cpu else 1 for number in needs}

        def most_workers(threads: Mapping[int, int]) -> int:
            return 1 if is_single else len(Priority) * (budgets[0].size // min(threads.values()))

        first.most_workers = most_workers(planned)
        if keeps_state:
            first.most_workers = (options.replicas or 1) if device.is_cpu else 1
        has_one_width = is_single or any(plan.steps[number].has_one_width for number in needs)
        layouts = [(first, planned)]
        leans_narrow = options.prepare.preference is Preference.THROUGHPUT
        widest = dict.fromkeys(needs, budgets[0].size) if leans_narrow else planned
        other_widths = [] if has_one_width else widths_up_to(max(widest.values()))
        for width in other_widths:
            threads = {number: min(most, width) for number, most in widest.items()}
            if threads != planned:
                group = step_set.at_width(threads)
                layouts.append((group, threads))
                group.most_workers = most_workers(threads)

        for number, its in needs.items():
            variants: dict[int, Variant] = {}
            for group, threads in layouts:
                variant = Variant(
                    name,
                    budgets,
                    group.holders,
                    threads=threads[number],
                    home=None if device.is_cpu else home.number,
                    pausable=device.is_pausable,
                    may_repeat=not keeps_state,
                    is_guest=plan.steps[number].is_guest,
                    declared_time=min(max(device.description.capabilities.time, 1e-3), 1e3),  # a divisor
                )
                variants.setdefault(variant.threads, variant)
            its.first = variants[planned[number]]
            its.devices = [tuple(variants[count] for count in sorted(variants, reverse=True))]

    def _share(self, one: str, other: str) -> bool:
        if one in self._cores and other in self._cores:
            return bool(self._cores[one] & self._cores[other])
        return self._budgets[one] is self._budgets[other]


def _linked(plan: Plan, options: CompileOptions) -> tuple[StepNeeds, ...]:
    """What the scheduler needs to know of the order of the steps. `_lay_out` adds where each may run."""
    predecessors = plan.predecessors()
    successors: list[list[int]] = [[] for _ in plan.steps]
    for number, earlier in enumerate(predecessors):
        for each in earlier:
            successors[each].append(number)
    return tuple(
        StepNeeds(
            waits=len(earlier),
            successors=tuple(later),
            max_rows=options.max_batch if step.batches else 1,
            bodies=step.bodies,
            nested=bool(step.subgraph),
            loops=step.loops,
        )
        for step, earlier, later in zip(plan.steps, predecessors, successors, strict=True)
    )


def budgets(cores: Mapping[str, frozenset[int] | None], limit: int) -> dict[str, tuple[Budget, ...]]:
    """`Variant.budgets` for each device, from its cores, or None for hardware of its own. `limit` bounds them all."""
    sets = {own for own in cores.values() if own}
    # Sets that overlap share what they have between them, and so do all if they have more than the limit.
    while joined := {one | other for one in sets for other in sets if one & other} - sets:
        sets |= joined
    everything = frozenset().union(*sets)
    if machine.physical_cores(everything) > limit:
        sets.add(everything)
    shared = {each: Budget(min(machine.physical_cores(each), limit), is_cpu=True) for each in sorted(sets, key=len)}
    return {
        name: tuple(budget for each, budget in shared.items() if own <= each) if own else (Budget(1),)
        for name, own in cores.items()
    }
