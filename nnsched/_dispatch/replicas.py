"""The further devices that one plan is prepared on: so many for good, or as many as its load needs.

A replica is cut as the plan is, and takes each step that its device can run unchanged. So two accelerators can share
the CPU for an operation that both lack. If a replica fails a job, that job runs again on the first device, and the
replica goes.
"""

import copy
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import anyio

from nnsched._arrays.odd_numbers import has_odd_numbers
from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.execution import Execution
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import Error, UnsupportedError
from nnsched._planning import replicas
from nnsched._planning.report import StepReport
from nnsched._planning.setup import Setup
from nnsched._scheduling import events

_SECONDS_IT_STAYS = 60  # without a job
# After a failure, or a replica that was of no use. It doubles each time.
_SECONDS_BEFORE_TRYING_AGAIN = 30.0

Inputs = Mapping[str, Any]


class Replica(NamedTuple):
    """Only the steps that have moved are prepared. `steps` has the others too."""

    prepared: PreparedPlan
    steps: tuple[StepReport, ...]


class Spread(NamedTuple):
    """All that it takes to give a model replicas. `build` gets a plan, a device, and inputs to check a guest on."""

    setup: Setup
    replicas: int | None
    build: Callable[[PreparedPlan, str, list[Inputs]], Awaitable[Replica]]


class _Setback(NamedTuple):
    reason: str
    until: float
    seconds: float


class Replicas:
    def __init__(
        self, prepared: PreparedPlan, spread: Spread, *, dispatcher: Dispatcher, on_change: Callable[[], None]
    ) -> None:
        self.prepared, self.is_adding = prepared, False
        self._spread, self._setup, self._dispatcher, self._on_change = spread, spread.setup, dispatcher, on_change
        self._made: dict[str, Replica] = {}
        self._setbacks: dict[str, _Setback] = {}
        self._unused: dict[str, tuple[int, int]] = {}  # by device: its jobs so far, and the seconds since the last
        prepared.scheduled.may_spread = spread.replicas is None and bool(self._candidates())

    @property
    def reports(self) -> tuple[tuple[StepReport, ...], ...]:
        return tuple(replica.steps for replica in self._made.values())

    @property
    def is_short(self) -> bool:
        """Whether there are fewer than were asked for, and some device could still add one."""
        return 1 + len(self._made) < (self._spread.replicas or 0) and bool(self._candidates())

    def unused(self) -> dict[str, str]:
        """Why each device that has no part of the model has none."""
        count, reasons = self._spread.replicas, {}
        for device in self._setup.devices:
            if device not in self.prepared.devices and device not in self._made:
                setback = self._setbacks.get(device)
                usual = "no request has had to wait for it" if count is None else f"replicas is {count}"
                reasons[device] = self._obstacle(device) or (setback.reason if setback else usual)
        return reasons

    async def fill(self, samples: list[Inputs]) -> None:
        """Add replicas up to the number that was asked for, as far as that is possible."""
        while self.is_short:
            lacking = (self._spread.replicas or 0) - 1 - len(self._made)
            await self.add(self._apart(self._candidates())[:lacking], samples)

    def check_count(self) -> None:
        count = self._spread.replicas
        if count and 1 + len(self._made) < count:
            reasons = "".join(f"; not on {device}, as {why}" for device, why in self.unused().items())
            made = f"{self.prepared.name} can be prepared on only {1 + len(self._made)} of them"
            raise UnsupportedError(
                f"replicas is {count}, and of the devices {list(self._setup.devices)}, {made}{reasons}"
            )

    def choose(self, command: events.NeedReplica[Execution]) -> list[str]:
        """The best device for that step, and as many that are like it as its queue could use at once."""
        step, facts = self.prepared.plan.steps[command.step], self._setup.devices
        devices = [] if self.is_adding else self._candidates()
        devices = [device for device in devices if replicas.may_move(step, device, self._setup)]
        alike = [each for each in devices if each == devices[0] or replicas.are_alike(facts[devices[0]], facts[each])]
        return self._apart(alike)[: command.jobs]

    def evidence(self, devices: list[str], execution: Execution) -> list[Inputs]:
        """A copy of its inputs, if a guest is to be checked. Its caller may soon reuse its own."""
        if set(devices).isdisjoint(self._setup.guests) or execution.residents():
            return []
        inputs = {name: value.read() for name, value in execution.inputs().items()}
        return [] if has_odd_numbers(inputs) else [{name: copy.copy(value) for name, value in inputs.items()}]

    async def add(self, devices: list[str], samples: list[Inputs]) -> None:
        self.is_adding = True
        try:
            async with anyio.create_task_group() as tasks:
                for device in devices:
                    tasks.start_soon(self._add, device, samples)
        finally:
            self.is_adding = False

    def drop(self, device: str, reason: str) -> None:
        if self._made.pop(device, None):
            self._dispatcher.replica_changed(self.prepared, device, None)
            self._set_back(device, reason)

    def drop_spare(self) -> None:
        """Drop those that only its load has brought. They may come back as soon as they are needed."""
        if self._spread.replicas is not None:
            return
        for device in list(self._made):
            self.drop(device, "the model was unloaded")
            del self._setbacks[device]

    def tidy(self) -> None:
        """To be called once a second."""
        for device, replica in list(self._made.items()):
            step_set, steps = replica.prepared.step_sets[device], replica.prepared.scheduled.steps
            jobs = sum(variant.runs for needs in steps for widths in needs.devices for variant in widths)
            before, seconds = self._unused.get(device, (0, 0))
            seconds = 0 if jobs != before or step_set.has_job else seconds + 1
            self._unused[device] = jobs, seconds
            if step_set.failure:
                self.drop(device, f"it has failed: {step_set.failure}")
            elif self._spread.replicas is None and seconds >= _SECONDS_IT_STAYS:
                self.drop(device, "its replica went unused")
                if jobs:  # so it is of use under load
                    del self._setbacks[device]

    async def _add(self, device: str, samples: list[Inputs]) -> None:
        try:
            replica = await self._spread.build(self.prepared, device, samples)
        except Error as error:
            # What a device lacks, or computes otherwise, it always will.
            self._set_back(device, str(error), is_final=isinstance(error, UnsupportedError))
            return
        if self.prepared.is_retired:
            replica.prepared.retire()
            self._set_back(device, "the model has left this plan", is_final=True)
            return
        self._made[device], self._unused[device] = replica, (0, 0)
        self._dispatcher.replica_changed(self.prepared, device, replica.prepared)
        self._on_change()

    def _set_back(self, device: str, reason: str, *, is_final: bool = False) -> None:
        earlier = self._setbacks.get(device)
        seconds = 2 * earlier.seconds if earlier else _SECONDS_BEFORE_TRYING_AGAIN
        if is_final:
            seconds = math.inf
        self._setbacks[device] = _Setback(reason, time.monotonic() + seconds, seconds)
        self._on_change()

    def _candidates(self) -> list[str]:
        now = time.monotonic()
        barred = {device for device, setback in self._setbacks.items() if setback.until > now}
        devices = [each for each in self._setup.devices if each not in barred and each not in self._made]
        return replicas.best_first(
            self._setup, self.prepared.plan, [each for each in devices if not self._obstacle(each)]
        )

    def _apart(self, devices: list[str]) -> list[str]:
        """Without those that share cores or a card with an earlier one."""
        facts = self._setup.devices
        return [each for place, each in enumerate(devices) if set(devices[:place]).isdisjoint(facts[each].rivals)]

    def _obstacle(self, device: str) -> str | None:
        prepared, facts = self.prepared, self._setup.devices
        reason = replicas.obstacle(self._setup, prepared.plan, device, bars=prepared.bars, taken=self._made)
        if reason:
            return reason
        unsteady = [name for name in (device, *prepared.devices) if not facts[name].description.capabilities.steady]
        return f"{unsteady[0]} cannot be timed" if unsteady and self._spread.replicas is None else None
