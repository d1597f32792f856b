"""Chooses among plans by running them.

A plan on trial runs like any other, in workers of its own. So it pays for its boundaries, shares the cores, and
is pushed aside by urgent work, all as it would be in use. Its times are the scheduler's, which leave pauses out.
"""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Awaitable, Callable

import anyio
import msgspec
import numpy as np

from nnsched._compiling.agreement import disagreement
from nnsched._compiling.samples import Inputs
from nnsched._compiling.trial import Trials
from nnsched._compiling.variations import Variations
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import (
    ClosedError,
    DeviceLostError,
    Error,
    ExecutionError,
    InvalidRequestError,
    ResourceExhaustedError,
)
from nnsched._loop import in_thread
from nnsched._memory import values
from nnsched._options import Preference
from nnsched._planning import costs
from nnsched._planning.plan import Choice, Plan, Reason
from nnsched._planning.race import Entrant, Flaw, Race
from nnsched._planning.setup import HOME_ENGINES, Inexact, Setup
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.helper import Helper, HelperLostError

_RUNS_A_TURN, _SECONDS_A_TURN = 4, 0.15
_LAPS, _SECONDS_A_HEAT = 16, 3.0
_LAPS_IF_UNDECIDED = 48
_SMALL_MODEL = 0.005
NO_CHOICE = "with no choice to measure"


class Contest:
    def __init__(
        self,
        setup: Setup,
        declared: Plan,
        samples: list[Inputs],
        *,
        helper: Helper,
        trials: Trials,
        prepare: Callable[[Plan], Awaitable[PreparedPlan]],
    ) -> None:
        self._setup, self._samples = setup, samples
        self._helper, self._trials, self._prepare = helper, trials, prepare
        self._race, self._declared = Race(setup), Entrant(declared, is_default=True)
        self._prepared: dict[Entrant, PreparedPlan] = {}
        self._expected: list[Inputs | None] = []  # for each sample
        self._judge: Entrant | None = None  # the plan whose results count as right, unless the helper gives those
        self._laps = itertools.count()
        self._patience = self._racing_ends = math.inf
        self.rejection: Error | None = None  # the home engine's, of a sample
        self.failures: list[DeviceFailedError] = []

    async def run(self, seconds: float) -> Choice:
        """With too little time, the best that it has seen and checked by then."""
        self._patience, self._racing_ends = seconds / 3, time.monotonic() + seconds * 2 / 3
        try:
            with anyio.move_on_after(seconds) as limit:
                await self._time_the_plans()
                await self._check_the_winners()
        finally:
            for entrant in list(self._prepared):
                self._dismiss(entrant)
        if not limit.cancelled_caught and self._declared not in self._race.entrants:
            return Choice(plans=[self._declared.plan], basis=NO_CHOICE)
        return self._choice(finished=not limit.cancelled_caught)

    async def _time_the_plans(self) -> None:
        declared, race, setup = self._declared.plan, self._race, self._setup
        shapes = {info.name: np.shape(self._samples[0][info.name]) for info in declared.inputs if info.is_numeric}
        is_open = declared.movable and len(setup.worth_measuring()) > 1
        others = await self._propose(to_helper.Propose(shapes)) if is_open else []
        if not others and not setup.sample:
            return
        race.entrants[:0] = newcomers = [self._declared, *others]
        if home := next(filter(self._is_at_home, newcomers), None):
            home.is_default = True
        await self._heat(newcomers)

        if is_open and len(speeds := dict(race.speeds())) > 1 and time.monotonic() < self._racing_ends:
            race.entrants += (newcomers := await self._propose(to_helper.Propose(shapes, speeds)))
            await self._heat(newcomers)

        # A made-up request says too little of the real ones to give up threads for.
        if setup.sample and setup.options.preference is Preference.LATENCY and time.monotonic() < self._racing_ends:
            newcomers = []
            for wide in filter(None, dict.fromkeys([race.holder(), race.leader()])):
                if wide.cost < _SMALL_MODEL and [step.threads > 1 for step in wide.plan.steps] == [True]:
                    for narrow in await self._propose(to_helper.Propose(shapes, narrow=wide.devices[0])):
                        narrow.is_default = wide.is_default
                        # In front of it, so that a tie leaves the other cores free.
                        race.entrants.insert(race.entrants.index(wide), narrow)
                        newcomers.append(narrow)
            await self._heat(newcomers)

    async def _propose(self, request: to_helper.Propose) -> list[Entrant]:
        try:
            proposed = await self._helper.ask(request, to_helper.Proposed)
        except (ClosedError, DeviceFailedError, HelperLostError):
            raise
        except Error as error:  # a device that the declared plan had no need to ask
            nothing = Plan(name="others")
            self._race.entrants.append(Entrant(nothing, is_default=False, flaw=Flaw.FAILED, complaint=str(error)))
            return []
        return [Entrant(plan, is_default=False) for plan in proposed.plans]

    async def _heat(self, newcomers: list[Entrant]) -> None:
        """Drop the newcomers that are wrong on the samples, and time the rest beside those that are still racing."""
        if not newcomers:
            return
        if not self._expected:
            await self._find_a_judge(newcomers)
        for entrant in newcomers:
            await self._attempt(entrant, self._check_samples)
        # In turns, because a machine's speed drifts by more than plans differ.
        race, end = self._race, time.monotonic() + _SECONDS_A_HEAT
        for count in range(1, _LAPS_IF_UNDECIDED + 1):
            lap, holder = next(self._laps), race.holder()
            for entrant in race.entrants:
                if entrant is holder or not race.is_hopeless(entrant):
                    await self._attempt(entrant, functools.partial(self._take_turn, lap))
                elif entrant is not self._judge:
                    self._dismiss(entrant)
            is_close = sum(not race.is_hopeless(each) for each in race.standing()) > 1
            has_time = count < costs.FEWEST_TURNS or (count < _LAPS and time.monotonic() < end)
            if count > 1 and not (is_close and has_time) and not race.is_undecided():
                break
            if time.monotonic() > self._racing_ends:
                break

    async def _check_the_winners(self) -> None:
        """Only they, as the variations take longer than a race. When one falls, the next is checked."""
        while entrant := next((each for each in self._race.winners() if self._needs_checking(each)), None):
            await self._attempt(entrant, self._check_variations)
            entrant.is_checked = True
            if entrant.is_default and entrant.flaw is Flaw.TOO_SLOW:
                entrant.flaw = None

    def _needs_checking(self, entrant: Entrant) -> bool:
        has_alternative = len(self._race.standing()) > 1
        return has_alternative and not (entrant.is_checked or entrant is self._judge or self._is_at_home(entrant))

    async def _attempt(self, entrant: Entrant, action: Callable[[Entrant], Awaitable[None]]) -> None:
        """Whatever goes wrong puts the entrant out of the race."""
        if entrant.flaw or self.rejection:
            return
        try:
            with anyio.fail_after(self._patience):
                await action(entrant)
        except ClosedError:
            raise
        except Error as error:
            entrant.flaw, entrant.complaint = Flaw.FAILED, f"failed: {error}"
            if isinstance(error, DeviceFailedError):
                self.failures.append(error)
            elif isinstance(error, DeviceLostError) and len(entrant.devices) == 1:
                self.failures.append(DeviceFailedError(error, entrant.devices[0]))
            blames_data = isinstance(error, ExecutionError | InvalidRequestError) and self._is_at_home(entrant)
            is_whole = len(entrant.plan.steps) == 1
            if not entrant.turns and ((blames_data and is_whole) or isinstance(error, ResourceExhaustedError)):
                self.rejection = error
        except TimeoutError:
            entrant.flaw, entrant.complaint = Flaw.TOO_SLOW, "too slow to time"
        if entrant.flaw:
            self._dismiss(entrant)

    async def _prepared_plan(self, entrant: Entrant) -> PreparedPlan:
        if entrant not in self._prepared:
            self._prepared[entrant] = await self._prepare(entrant.plan)
        return self._prepared[entrant]

    async def _run(self, entrant: Entrant, inputs: Inputs) -> Inputs:
        return await self._trials.run(await self._prepared_plan(entrant), inputs)

    def _dismiss(self, entrant: Entrant) -> None:
        if prepared := self._prepared.pop(entrant, None):
            prepared.retire()

    async def _take_turn(self, lap: int, entrant: Entrant) -> None:
        runs, end = [], time.monotonic() + _SECONDS_A_TURN
        for _ in range(_RUNS_A_TURN):
            runs.append(statistics.mean([await self._time(entrant, sample) for sample in self._samples]))
            if time.monotonic() > end:
                break
        entrant.turns[lap] = statistics.median_low(runs)

    async def _time(self, entrant: Entrant, sample: Inputs) -> float:
        prepared = await self._prepared_plan(entrant)
        scheduled, predecessors = prepared.scheduled, prepared.plan.predecessors()
        before = scheduled.estimates.total
        await self._trials.run(prepared, sample)
        if scheduled.owners:  # how often its steps run depends on the data
            return scheduled.estimates.total - before
        steps = [
            costs.TimedStep(
                scheduled.estimates.latest[step],
                predecessors[step],
                {budget: needs.threads / budget.size for budget in needs.budgets},
            )
            for step, needs in enumerate(scheduled.steps)
        ]
        return (costs.period if self._setup.options.preference is Preference.THROUGHPUT else costs.latency)(steps)

    def _is_at_home(self, entrant: Entrant) -> bool:
        return all(map(self._setup.is_home, entrant.devices))

    async def _find_a_judge(self, entrants: list[Entrant]) -> None:
        """The home engine: in a plan, or else in the helper. Where it cannot run the model, the declared plan."""

        async def appoint(entrant: Entrant) -> None:
            self._expected = [await self._run(entrant, sample) for sample in self._samples]
            self._judge = entrant

        if home := next(filter(self._is_at_home, entrants), None):
            await self._attempt(home, appoint)
        if not self._expected and not self.rejection:
            self._expected = [await self._ask_the_helper(sample) for sample in self._samples]
            if None in self._expected:
                await self._attempt(self._declared, appoint)

    async def _ask_the_helper(self, inputs: Inputs) -> Inputs | None:
        packed = await in_thread(lambda: values.pack(dict(inputs)).tobytes())
        try:
            reply = await self._helper.ask(to_helper.Expect(packed), to_helper.Expected)
        except ClosedError:
            raise
        except Error:
            return None
        expected: Inputs | None = await in_thread(values.unpack, reply.results)
        return expected

    async def _check_samples(self, entrant: Entrant) -> None:
        if entrant is not self._judge:
            for sample, expected in zip(self._samples, self._expected, strict=False):
                if expected is not None and not entrant.flaw:
                    await self._compare(entrant, sample, expected)

    async def _check_variations(self, entrant: Entrant) -> None:
        variations = Variations(self._samples, entrant.plan.inputs)
        remaining, uncovered = iter(variations), set(variations.aspects)
        while not entrant.flaw and (variation := await in_thread(next, remaining, None)):
            expected = None
            if self._judge is None:
                expected = await self._ask_the_helper(variation.inputs)
            else:
                with contextlib.suppress(DeviceLostError, ExecutionError, InvalidRequestError, ResourceExhaustedError):
                    expected = await self._run(self._judge, variation.inputs)
            if expected is not None:
                # To refuse an odd size is not to be wrong. In use, such a request goes to the home engine.
                with contextlib.suppress(ExecutionError):
                    await self._compare(entrant, variation.inputs, expected, f" with {variation.description}")
                    uncovered -= variation.covers
        if uncovered and not entrant.flaw and not entrant.is_default:
            entrant.flaw = Flaw.UNCHECKED
            entrant.complaint = f"unchecked: no variation of the sample with {min(uncovered)} would run"

    async def _compare(self, entrant: Entrant, inputs: Inputs, expected: Inputs, where: str = "") -> None:
        result, reduced = await self._run(entrant, inputs), self._setup.options.reduced_precision
        compare = functools.partial(disagreement, reduced=reduced, tolerances=entrant.plan.tolerances)
        if how := await in_thread(compare, result, expected):
            is_home = self._judge is None or self._is_at_home(self._judge)
            judge = HOME_ENGINES[self._setup.format].name if is_home else "the declared plan"
            entrant.flaw, entrant.complaint = Flaw.WRONG, f"disagrees with {judge}: {how}{where}"

    def _choice(self, *, finished: bool) -> Choice:
        race, declared = self._race, self._declared
        # Time has run out, if any is left to check.
        while entrant := next((e for e in race.winners() if self._needs_checking(e) and not e.is_default), None):
            entrant.flaw, entrant.complaint = Flaw.UNCHECKED, "unchecked: the time ran out"
        winners = [] if self.rejection else race.winners()
        trials = race.report(winners)
        wrong = {each.plan.name: each.devices for each in race.entrants if each.flaw is Flaw.WRONG}
        if not winners:
            why = f"the sample did not run ({self.rejection})" if self.rejection else "no plan could be timed"
            sound = (each for each in race.entrants if each.is_default and each.flaw in (None, Flaw.TOO_SLOW))
            plan = next(sound, declared).plan
            return Choice(
                plans=[plan], basis=f"by declared time, as {why}", trials=trials, wrong=wrong, is_lasting=False
            )
        # A plan may only have seemed slow, for want of cores.
        starved = not self._trials.is_quiet() and any(each.flaw is Flaw.TOO_SLOW for each in race.entrants)
        return Choice(
            plans=[self._as_measured(each) for each in winners],
            periods=[each.cost for each in winners],
            trials=trials,
            basis="by measured time" if finished else "by measured time, which ran out",
            is_lasting=finished and not starved and not race.is_undecided(),
            wrong=wrong,
        )

    def _as_measured(self, entrant: Entrant) -> Plan:
        setup = self._setup
        guests = set()
        if not entrant.is_default and setup.inexact is not Inexact.FREELY:
            guests = {name for name in entrant.devices if not setup.is_home(name)}.difference(setup.pins.values())
        steps = []
        for step in entrant.plan.steps:
            reasons = dict.fromkeys(Reason.MEASURED if each is Reason.DECLARED else each for each in step.reasons)
            steps.append(msgspec.structs.replace(step, reasons=tuple(reasons), is_guest=step.device in guests))
        return msgspec.structs.replace(entrant.plan, steps=steps)
