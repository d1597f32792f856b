"""A compiled model: the plans that serve it, and what happens to its executions when a device fails them.

An execution starts again from its inputs, on a plan that avoids what failed. The model follows it there, unless the
execution fails there too, which shows that it was to blame. Later the model tries its usual plan again: after
30 s, doubling with each relapse up to 15 minutes.
"""

import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import anyio

from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.execution import Execution
from nnsched._dispatch.fallback import Fallback, Fallbacks
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.probation import Probation, Reconsider
from nnsched._dispatch.replicas import Replicas, Spread
from nnsched._dispatch.residency import Residency
from nnsched._dispatch.usage import Usage
from nnsched._errors import DeviceLostError, Error, ExecutionError
from nnsched._loop import Tasks
from nnsched._observing.log import report_fault
from nnsched._observing.observer import Observer
from nnsched._planning.report import PlanReport
from nnsched._scheduling import events
from nnsched._scheduling.plan import Variant
from nnsched._supervision.ownership import Ownership

_MOST_ATTEMPTS = 4
_FIRST_SECONDS_AWAY, _MOST_SECONDS_AWAY = 30.0, 900.0


class OpenModel:
    """Executions under way keep the plan that they started with, unless a device fails them."""

    def __init__(
        self,
        usual: PreparedPlan,
        report: PlanReport,
        *,
        ownership: Ownership,
        fallbacks: Fallbacks,
        reconsider: Reconsider | None,
        spread: Spread,
        dispatcher: Dispatcher,
        observer: Observer,
        tasks: Tasks,
        residency: Residency,
        on_change: Callable[[PlanReport], None],
    ) -> None:
        self.name, self.plan, self._report = usual.name, usual, report
        self._usual, self._usual_report = usual, report
        self._ownership, self._fallbacks, self._on_change = ownership, fallbacks, on_change
        self._dispatcher, self._observer, self._tasks = dispatcher, observer, tasks
        self.usage, self._residency = Usage(now=time.monotonic()), residency
        self._scopes: set[anyio.CancelScope] = set()
        self._seconds_away = _FIRST_SECONDS_AWAY
        self._is_closed = False
        self._probation = Probation(reconsider) if reconsider else None
        self._compiling_again = anyio.Lock()
        self._spread = spread
        self._replicas: dict[PreparedPlan, Replicas] = {}

    @property
    def report(self) -> PlanReport:
        replicas = self.replicas
        return dataclasses.replace(self._report, replicas=replicas.reports, unused=replicas.unused())

    @property
    def replicas(self) -> Replicas:
        """Those of the plan that serves it. An earlier plan's stay until they are unused, or it is retired."""
        if self.plan not in self._replicas:
            self._replicas[self.plan] = Replicas(
                self.plan, self._spread, dispatcher=self._dispatcher, on_change=lambda: self._on_change(self.report)
            )
        return self._replicas[self.plan]

    def spread(self, execution: Execution, command: events.NeedReplica[Execution]) -> None:
        replicas = self.replicas
        if self.usage.unloaded_at is not None or not self._residency.has_spare(0):  # it waits for memory, not a device
            return
        devices = replicas.choose(command) if execution.prepared is self.plan else []
        if devices:
            samples = replicas.evidence(devices, execution)
            replicas.is_adding = True  # at once, since the command may come again before the task has started

            async def add() -> None:
                self._ownership.can_wait = not command.is_urgent
                try:
                    await replicas.add(devices, samples)
                finally:
                    self._ownership.can_wait = True

            self.start(add)

    def want_loaded(self, *, insists: bool) -> None:
        self._residency.want(self._ownership, insists=insists)

    def drop_spare_plans(self) -> None:
        """Retire the replicas that its load has brought, and the fallbacks that are not serving, to unload it."""
        self._fallbacks.retire_all(but=self.plan)
        for replicas in self._replicas.values():
            replicas.drop_spare()

    def note_success(self, execution: Execution) -> None:
        if self._probation is None:
            return
        inputs = self._probation.pick(execution)
        if inputs is not None:
            self.start(functools.partial(self._check_on, self._probation, inputs))

    async def _check_on(self, probation: Probation, inputs: Mapping[str, Any]) -> None:
        try:
            found = await probation.check(inputs)
        except Error as error:  # the home engine goes on serving
            self._log("warning", "check_failed", model=self.name, reason=str(error))
            return
        if not found.awaits_evidence:
            self._probation = None
        if found.prepared.plan.guests:
            self._replace_usual(found.prepared, found.report)
            self._log("info", "device_agrees", model=self.name, to=sorted(found.prepared.devices))
            return
        found.prepared.retire()
        self._usual_report = dataclasses.replace(self._usual_report, trials=found.report.trials)
        if self.plan is self._usual:
            self._serve_with(self._usual, self._usual_report)

    def _replace_usual(self, prepared: PreparedPlan, report: PlanReport) -> None:
        serving, old = self.plan, self._usual
        self._usual, self._usual_report = prepared, report
        self._serve_with(prepared, report)
        self._dispatcher.evacuate(serving, prepared)
        old.retire()

    def tidy(self) -> None:
        """To be called once a second."""
        self._replicas = {prepared: its for prepared, its in self._replicas.items() if not prepared.is_retired}
        for replicas in list(self._replicas.values()):
            replicas.tidy()
        if self.replicas.is_short and self.usage.unloaded_at is None and not self.replicas.is_adding:
            self.start(functools.partial(self.replicas.fill, []))

    def resident_bytes(self) -> int:
        return sum(prepared.resident_bytes() for prepared in self.all_plans())

    def all_plans(self) -> list[PreparedPlan]:
        return [self._usual, *self._fallbacks.plans]

    def close(self) -> None:
        """Its executions must have ended."""
        self._is_closed = True
        for scope in self._scopes:
            scope.cancel()
        self._fallbacks.close()
        self._usual.retire()
        self._replicas = {}  # they refer to this, which would then keep its files until a collection
        self._residency.remove(self._ownership)

    def rescue(self, execution: Execution, stranded: events.Stranded[Execution]) -> None:
        rescue = self._rescue
        if stranded.cause is events.Cause.REJECTED:
            rescue = self._ask_at_home
        if execution.prepared.is_damaged:
            rescue = self._compile_again
        self.start(lambda: self._dispatcher.guarded(execution, lambda: rescue(execution, stranded)))

    def avoid(self, prepared: PreparedPlan, step: int, device: str, error: Error) -> None:
        """A step has hung there, or a replica has failed it. The next execution should not go the same way."""

        async def move() -> None:
            if device != prepared.plan.steps[step].device:
                if device in prepared.replicas and prepared in self._replicas:
                    self._log("warning", "replica_failed", model=self.name, device=device, reason=str(error))
                    self._replicas[prepared].drop(device, f"it has failed: {error}")
                return
            fallback = await self._fallbacks.avoiding(prepared, [step], self.plan)
            if fallback:
                self._adopt(fallback, device, error)

        self.start(move)

    def start(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run it in a task that is cancelled when the model closes."""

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

    async def _rescue(self, execution: Execution, stranded: events.Stranded[Execution]) -> None:
        error, attempts = stranded.error, len(execution.failed_on)
        prepared = await self._plan_for(execution, stranded) if attempts < _MOST_ATTEMPTS else None
        if prepared is not None:
            await self._dispatcher.reroute(execution, prepared)
            return
        if attempts > 1:
            error = type(error)(f"{error}, after {attempts} tries")
        self._dispatcher.stop(execution.request.execution, error)

    async def _plan_for(self, execution: Execution, stranded: events.Stranded[Execution]) -> PreparedPlan | None:
        """The plan on which a stranded execution is to try next, if there is any."""
        at_hand = self._at_hand(execution, stranded)
        if at_hand:
            return at_hand
        failed, steps = execution.prepared, [stranded.step]
        if stranded.cause is events.Cause.OFFLINE:
            steps = failed.plan.steps_on(failed.plan.steps[stranded.step].device)
        fallback = await self._fallbacks.avoiding(failed, steps, self.plan)
        if fallback:
            self._follow(execution, stranded, fallback)
            return fallback.prepared
        if stranded.cause is events.Cause.WORKER_LOST and _first(failed, stranded).pausable:
            return self.plan if failed.is_retired else failed  # on yet another worker
        return None

    def _at_hand(self, execution: Execution, stranded: events.Stranded[Execution]) -> PreparedPlan | None:
        """A plan that is worth a try, and needs no making."""
        failed, current = execution.prepared, self.plan
        variant = _first(failed, stranded)
        if failed is not current and current.devices.isdisjoint([variant.device, *execution.failed_on]):
            return current
        is_first_loss = stranded.cause is events.Cause.WORKER_LOST and execution.failed_on.count(variant.device) == 1
        if is_first_loss and variant.pausable:  # a new worker is quick to start, or another has the step prepared
            return current if failed.is_retired else failed
        return None

    def _follow(self, execution: Execution, stranded: events.Stranded[Execution], fallback: Fallback) -> None:
        """Have the model move to the fallback too, once it is clear that the execution was not to blame."""
        failed = execution.prepared
        variant = _first(failed, stranded)

        def adopt_unless_to_blame(outcome: Error | None) -> None:
            if not isinstance(outcome, DeviceLostError | ExecutionError):
                self._adopt(fallback, variant.device, stranded.error)

        has_lost_inputs = any(each.is_gone_for_good for each in execution.residents().values())
        if not execution.live or stranded.cause is events.Cause.OFFLINE or has_lost_inputs:
            self._adopt(fallback, variant.device, stranded.error)
            return
        newcomers = (each.device for name, each in fallback.prepared.step_sets.items() if name not in failed.devices)
        is_last_resort = any(each.description.capabilities.is_last_resort for each in newcomers)
        # A slow last resort is for this execution alone, while the device that it crashed serves others well.
        if not (is_last_resort and variant.pausable and failed.has_succeeded):
            execution.when_ended(adopt_unless_to_blame)

    async def _ask_at_home(self, execution: Execution, stranded: events.Stranded[Execution]) -> None:
        """A guest has rejected the data. The home plan decides, for this execution alone."""
        fallback = await self._fallbacks.at_home(execution.prepared, self.plan)
        if fallback:
            await self._dispatcher.reroute(execution, fallback.prepared)
        else:
            self._dispatcher.stop(execution.request.execution, stranded.error)

    async def _compile_again(self, execution: Execution, stranded: events.Stranded[Execution]) -> None:
        """Another program has written to the cache files that its plan runs from."""
        async with self._compiling_again:
            if self._usual.is_damaged or self.plan.is_damaged:
                fresh = await self._fallbacks.again(self._usual)
                self._replace_usual(fresh, self._usual_report)
                self._log("warning", "cache_damaged", model=fresh.name)
        await self._dispatcher.reroute(execution, self.plan)

    def _adopt(self, fallback: Fallback, device: str, error: Error) -> None:
        old, new = self.plan, fallback.prepared
        # An execution may have failed on several plans in turn, none of which the model has followed it to yet.
        if new.is_retired or self._is_closed or not old.bars < new.bars:
            return
        if old is self._usual:
            self.start(self._return_later)
        failures = (*self._report.failures, str(error), *fallback.report.failures)
        self._serve_with(new, dataclasses.replace(fallback.report, failures=failures))
        self._observer.fell_back(self._ownership.programs, new.name, device=device, to=new.devices, reason=str(error))

        async def evacuate() -> None:
            self._observer.log.flush()
            self._dispatcher.evacuate(old, new)

        self.start(evacuate)

    def _log(self, level: Literal["info", "warning"], event: str, /, **fields: object) -> None:
        self._observer.write(self._ownership.programs, level, event, **fields)

    def _serve_with(self, prepared: PreparedPlan, report: PlanReport) -> None:
        self.plan, self._report = prepared, report
        self._on_change(self.report)

    async def _return_later(self) -> None:
        while True:
            await anyio.sleep(self._seconds_away)
            if not any(each.failure for each in self._usual.step_sets.values()):
                break
        next_time = self._seconds_away = min(2 * self._seconds_away, _MOST_SECONDS_AWAY)
        self._serve_with(self._usual, self._usual_report)
        self._log("info", "plan_restored", model=self.name)
        # If it does not relapse for long, the next failure counts as a first one.
        await anyio.sleep(_MOST_SECONDS_AWAY)
        if self._seconds_away == next_time and self.plan is self._usual:
            self._seconds_away = _FIRST_SECONDS_AWAY


def _first(prepared: PreparedPlan, stranded: events.Stranded[Execution]) -> Variant:
    """The step's first variant. An execution that fails on any other runs again on this one, and is not stranded."""
    first = prepared.scheduled.steps[stranded.step].first
    assert first is not None
    return first
