"""A compiled model: the plans that serve it, and what happens to its executions when a device fails them.

An execution starts again from its inputs, on a plan that avoids what failed. The model follows it there, unless the
execution fails there too, which shows that it was to blame. Later the model tries its usual plan again.
"""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import anyio

from nnsched._dispatch.backlog import Backlogs
from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.execution import ExecutionState
from nnsched._dispatch.fallback import Fallback, Fallbacks
from nnsched._dispatch.narrowing import BuildTwin, Narrowing
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.probation import Probation, Reconsider
from nnsched._errors import DeviceLostError, Error, ExecutionError
from nnsched._loop import Tasks
from nnsched._observing.log import report_fault
from nnsched._observing.observer import Observer
from nnsched._planning.report import PlanReport
from nnsched._scheduling import events
from nnsched._supervision.memory import MemoryGauge
from nnsched._supervision.ownership import Ownership

_MOST_ATTEMPTS = 4
_FIRST_SECONDS_AWAY, _MOST_SECONDS_AWAY = 30.0, 900.0


class OpenModel:
    """Executions under way keep the plan that they started with, unless a device fails them."""

    def __init__(
        self,
        usual: list[PreparedPlan],
        report: PlanReport,
        *,
        ownership: Ownership,
        fallbacks: Fallbacks,
        reconsider: Reconsider | None,
        build_twin: BuildTwin | None,
        backlogs: Backlogs,
        dispatcher: Dispatcher,
        observer: Observer,
        tasks: Tasks,
        on_change: Callable[[PlanReport], None],
    ) -> None:
        """Several `usual` plans are replicas. There is no `build_twin` if narrower jobs would gain it nothing."""
        self.name, self.plans, self.report = usual[0].name, usual, report
        self._usual, self._usual_report = usual, report
        self._ownership, self._fallbacks, self._on_change = ownership, fallbacks, on_change
        self._dispatcher, self._observer, self._tasks = dispatcher, observer, tasks
        self._scopes: set[anyio.CancelScope] = set()
        self._seconds_away = _FIRST_SECONDS_AWAY
        self._is_closed = False
        self._probation = Probation(reconsider) if reconsider else None
        self._compiling_again = anyio.Lock()
        self._narrowing = build_twin and Narrowing(
            usual[0], build=build_twin, backlogs=backlogs, dispatcher=dispatcher, start=self._start
        )

    def pick(self) -> PreparedPlan:
        """The plan that would get through its executions first."""
        if len(self.plans) == 1:
            return self.plans[0]
        return min(self.plans, key=lambda prepared: (prepared.users + 1) * prepared.period)

    def admit(self, execution: ExecutionState) -> None:
        if self._narrowing and execution.prepared is self._narrowing.wide:
            self._narrowing.admit(execution)

    def note_success(self, execution: ExecutionState) -> None:
        if self._probation and (inputs := self._probation.pick(execution)) is not None:
            self._start(functools.partial(self._check_on, self._probation, inputs))

    async def _check_on(self, probation: Probation, inputs: Mapping[str, Any]) -> None:
        try:
            found = await probation.check(inputs)
        except Error as error:  # the home engine goes on serving
            self._log("warning", "check_failed", model=self.name, reason=str(error))
            return
        if not found.awaits_evidence:
            self._probation = None
        if any(prepared.plan.guests for prepared in found.plans):
            self._replace_usual(found.plans, found.report)
            self._narrowing = None  # it is only for plans on the CPU
            self._log("info", "device_agrees", model=self.name, to=sorted(found.plans[0].devices))
            return
        for prepared in found.plans:
            prepared.retire()
        self._usual_report = dataclasses.replace(self._usual_report, trials=found.report.trials)
        if self.plans is self._usual:
            self._serve_with(self._usual, self._usual_report)

    def _replace_usual(self, plans: list[PreparedPlan], report: PlanReport) -> None:
        serving, old, self._usual, self._usual_report = self.plans, self._usual, plans, report
        self._serve_with(plans, report)
        if self._narrowing:
            self._narrowing.give_up()
            self._narrowing.wide = plans[0]
        self._dispatcher.evacuate(serving, plans[0])
        for prepared in old:
            prepared.retire()

    def tidy(self) -> None:
        """To be called once a second."""
        if self._narrowing:
            self._narrowing.tidy()

    def resident_bytes(self, gauge: MemoryGauge) -> int:
        return sum(each.resident_bytes(gauge) for prepared in self._all_plans() for each in prepared.step_sets.values())

    def drop_spare_memory(self) -> None:
        for prepared in self._all_plans():
            for forecast in prepared.forecasts:
                forecast.drop_spare()

    def _all_plans(self) -> list[PreparedPlan]:
        twins = [self._narrowing.twin] if self._narrowing and self._narrowing.twin else []
        return [*self._usual, *self._fallbacks.plans, *twins]

    def close(self) -> None:
        """Its executions have ended."""
        self._is_closed = True
        for scope in self._scopes:
            scope.cancel()
        self._fallbacks.close()
        if self._narrowing:
            self._narrowing.give_up()
        for prepared in self._usual:
            prepared.retire()

    def rescue(self, execution: ExecutionState, stranded: events.Stranded) -> None:
        rescue = self._widen if execution.prepared.is_twin else self._rescue
        if stranded.cause is events.Cause.REJECTED:
            rescue = self._ask_at_home
        if execution.prepared.is_damaged:
            rescue = self._compile_again
        self._start(lambda: self._dispatcher.guarded(execution, lambda: rescue(execution, stranded)))

    def avoid(self, prepared: PreparedPlan, step: int, error: Error) -> None:
        """A step has hung. Its execution has ended, but the next should not go the same way."""

        async def move() -> None:
            if fallback := await self._fallbacks.avoiding(prepared, [step], self.plans):
                self._adopt(fallback, prepared.plan.steps[step].device, error)

        self._start(move)

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            with anyio.CancelScope() as scope:
                self._scopes.add(scope)
                try:
                    if not self._is_closed:
                        await work()
                except Exception as error:
                    report_fault(f"nnsched failed on a fallback for {self.name}", error)
                finally:
                    self._scopes.discard(scope)

        self._tasks.start(run)

    async def _rescue(self, execution: ExecutionState, stranded: events.Stranded) -> None:
        failed, error, attempts = execution.prepared, stranded.error, len(execution.failed_on)
        prepared = None
        if attempts < _MOST_ATTEMPTS and not (prepared := self._at_hand(execution, stranded)):
            steps = [stranded.step]
            if stranded.cause is events.Cause.OFFLINE:
                steps = failed.plan.steps_on(failed.plan.steps[stranded.step].device)
            if fallback := await self._fallbacks.avoiding(failed, steps, self.plans):
                prepared = fallback.prepared
                self._follow(execution, stranded, fallback)
            elif stranded.cause is events.Cause.WORKER_LOST and failed.scheduled.steps[stranded.step].pausable:
                prepared = self.pick() if failed.is_retired else failed  # on yet another worker
        if prepared is not None:
            await self._dispatcher.reroute(execution, prepared)
        else:
            self._dispatcher.stop(
                execution.number, type(error)(f"{error}, after {attempts} tries") if attempts > 1 else error
            )

    async def _widen(self, execution: ExecutionState, stranded: events.Stranded) -> None:
        """The trouble may be the twin's alone, such as a lack of memory for its workers."""
        if self._narrowing and self._narrowing.twin is execution.prepared:
            self._narrowing.give_up()
        await self._dispatcher.reroute(execution, self.pick())

    def _at_hand(self, execution: ExecutionState, stranded: events.Stranded) -> PreparedPlan | None:
        """A plan that is worth a try, and needs no making."""
        failed, current = execution.prepared, self.pick()
        needs = failed.scheduled.steps[stranded.step]
        if failed not in self.plans and current.devices.isdisjoint([needs.device, *execution.failed_on]):
            return current
        is_first_loss = stranded.cause is events.Cause.WORKER_LOST and execution.failed_on.count(needs.device) == 1
        if is_first_loss and needs.pausable:  # a new worker is quick to start, or another has the step prepared
            return current if failed.is_retired else failed
        return None

    def _follow(self, execution: ExecutionState, stranded: events.Stranded, fallback: Fallback) -> None:
        """Have the model move to the fallback too, once it is clear that the execution was not to blame."""
        failed = execution.prepared
        needs = failed.scheduled.steps[stranded.step]

        def adopt_unless_to_blame(outcome: Error | None) -> None:
            if not isinstance(outcome, DeviceLostError | ExecutionError):
                self._adopt(fallback, needs.device, stranded.error)

        has_lost_inputs = any(each.is_gone_for_good for each in execution.residents().values())
        if execution.has_ended or stranded.cause is events.Cause.OFFLINE or has_lost_inputs:
            self._adopt(fallback, needs.device, stranded.error)
            return
        newcomers = (each.device for name, each in fallback.prepared.step_sets.items() if name not in failed.devices)
        is_last_resort = any(each.description.capabilities.is_last_resort for each in newcomers)
        # A slow last resort is for this execution alone, while the device that it crashed serves others well.
        if not (is_last_resort and needs.pausable and failed.has_succeeded):
            execution.when_ended(adopt_unless_to_blame)

    async def _ask_at_home(self, execution: ExecutionState, stranded: events.Stranded) -> None:
        """A guest has rejected the data. The home plan decides, for this execution alone."""
        if fallback := await self._fallbacks.at_home(execution.prepared, self.plans):
            await self._dispatcher.reroute(execution, fallback.prepared)
        else:
            self._dispatcher.stop(execution.number, stranded.error)

    async def _compile_again(self, execution: ExecutionState, stranded: events.Stranded) -> None:
        """Another program has written to the cache files that its plan runs from."""
        async with self._compiling_again:
            if any(prepared.is_damaged for prepared in (*self._usual, *self.plans)):
                fresh = await self._fallbacks.again(self._usual[0])
                self._replace_usual([fresh], self._usual_report)
                self._log("warning", "cache_damaged", model=fresh.name)
        await self._dispatcher.reroute(execution, self.pick())

    def _adopt(self, fallback: Fallback, device: str, error: Error) -> None:
        old, new = self.plans, fallback.prepared
        # An execution may have failed on several plans in turn, none of which the model has followed it to yet.
        if new.is_retired or self._is_closed or not any(each.bars < new.bars for each in old):
            return
        if old is self._usual:
            self._start(self._return_later)
        failures = (*self.report.failures, str(error), *fallback.report.failures)
        self._serve_with([new], dataclasses.replace(fallback.report, failures=failures))
        self._observer.fell_back(self._ownership.programs, new.name, device=device, to=new.devices, reason=str(error))

        async def evacuate() -> None:
            self._observer.log.flush()
            self._dispatcher.evacuate(old, new)

        self._start(evacuate)

    def _log(self, level: Literal["info", "warning"], event: str, /, **fields: object) -> None:
        self._observer.write(self._ownership.programs, level, event, **fields)

    def _serve_with(self, plans: list[PreparedPlan], report: PlanReport) -> None:
        self.plans, self.report = plans, report
        self._on_change(report)

    async def _return_later(self) -> None:
        while True:
            await anyio.sleep(self._seconds_away)
            if not any(each.failure for prepared in self._usual for each in prepared.step_sets.values()):
                break
        next_time = self._seconds_away = min(2 * self._seconds_away, _MOST_SECONDS_AWAY)
        self._serve_with(self._usual, self._usual_report)
        self._log("info", "plan_restored", model=self.name)
        await anyio.sleep(_MOST_SECONDS_AWAY)
        if self._seconds_away == next_time and self.plans is self._usual:
            self._seconds_away = _FIRST_SECONDS_AWAY
