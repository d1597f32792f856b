"""Chooses among plans by running them.

A plan on trial runs like any other, in workers of its own that end with the compile. So its time includes its cuts and
the cores that its devices share, as it would in use. The times are the scheduler's, which leave out pauses for urgent
work.

Plans join the race in up to three *heats*:

1. The declared plan, and each device with all the operations that it may have.
2. Large parallel branches on different devices, unless the model is for throughput.
3. For latency, and only with a sample, a quick model on one thread. It stays there unless that is clearly slower.

In each *lap* of a heat, every plan takes one *turn* of a few runs. A plan that is wrong on the samples is dropped
before it is timed, and only the winner is checked on their variations. A choice that may be down to luck, or to a lack
of time or cores, is not cached, so the next compile measures again.
"""

import functools
import itertools
import math
import statistics
import time

import anyio
import msgspec
import numpy as np

from nnsched._compiling.evidence import Examiner, awaits_a_request, wrong_among
from nnsched._compiling.samples import Inputs
from nnsched._compiling.trial import Trials
from nnsched._errors import (
    ClosedError,
    Error,
)
from nnsched._options import Preference
from nnsched._planning import costs
from nnsched._planning.plan import Choice, Plan, Reason
from nnsched._planning.race import Entrant, Flaw, Race
from nnsched._planning.setup import Setup
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.helper import Helper, HelperLostError

_RUNS_A_TURN, _SECONDS_A_TURN = 4, 0.15
_LAPS, _SECONDS_A_HEAT = 16, 3.0
_LAPS_IF_UNDECIDED = 48
_SMALL_MODEL = 0.005  # seconds; a quicker one is also tried on one thread


class Contest:
    def __init__(
        self, setup: Setup, declared: Plan, samples: list[Inputs], *, helper: Helper, trials: Trials, examiner: Examiner
    ) -> None:
        self._setup, self._samples = setup, samples
        self._helper, self._trials, self._examiner = helper, trials, examiner
        self._race, self._declared = Race(setup), Entrant(declared, is_default=True)
        self._laps = itertools.count()
        self._racing_ends = math.inf

    async def run(self, seconds: float) -> Choice | None:
        """The winner, or None if there was nothing to race. If time runs out, the best plan checked so far wins."""
        self._examiner.patience = seconds / 3  # so that one slow plan cannot use up all the time
        self._racing_ends = time.monotonic() + seconds * 2 / 3  # the rest is for checking the winner
        with anyio.move_on_after(seconds) as limit:
            await self._time_the_plans()
            await self._check_the_winner()
        if not limit.cancelled_caught and self._declared not in self._race.entrants:
            return None
        return self._choice(finished=not limit.cancelled_caught)

    @property
    def has_checked(self) -> bool:
        """Whether its choice has evidence for all its guests."""
        return self._race.leader() is not None and not self._examiner.rejection

    async def _time_the_plans(self) -> None:
        declared, race, setup = self._declared.plan, self._race, self._setup
        shapes = {info.name: np.shape(self._samples[0][info.name]) for info in declared.inputs if info.is_numeric}
        is_open = declared.movable and len(setup.worth_measuring()) > 1
        others = await self._propose(to_helper.Propose(shapes)) if is_open else []
        if not others and not setup.sample:
            return
        newcomers = [self._declared, *others]
        race.entrants[:0] = newcomers  # in front, as the earlier plan wins a tie
        home = self._examiner.home_plan(newcomers)
        if home:
            home.is_default = True
        await self._examiner.take_samples(self._samples, newcomers)
        await self._heat(newcomers)

        # Branches side by side end sooner, and get no more done.
        is_open = is_open and setup.options.preference is not Preference.THROUGHPUT
        speeds = dict(race.speeds())
        if is_open and len(speeds) > 1 and time.monotonic() < self._racing_ends:
            newcomers = await self._propose(to_helper.Propose(shapes, speeds))
            race.entrants += newcomers
            await self._heat(newcomers)

        # A made-up request says too little of the real ones to give up threads for.
        if setup.sample and setup.options.preference is Preference.LATENCY and time.monotonic() < self._racing_ends:
            newcomers = []
            for wide in filter(None, dict.fromkeys([race.holder(), race.leader()])):
                steps = wide.plan.steps
                if wide.cost < _SMALL_MODEL and len(steps) == 1 and steps[0].threads > 1:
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
        examiner = self._examiner
        for entrant in newcomers:
            await examiner.attempt(entrant, examiner.check_samples)
        # In turns, because a machine's speed drifts by more than plans differ.
        race, end = self._race, time.monotonic() + _SECONDS_A_HEAT
        for count in range(1, _LAPS_IF_UNDECIDED + 1):
            lap, holder = next(self._laps), race.holder()
            for entrant in race.entrants:
                if entrant is holder or not race.is_hopeless(entrant):
                    await examiner.attempt(entrant, functools.partial(self._take_turn, lap))
                elif entrant is not examiner.judge:
                    examiner.dismiss(entrant)
            is_close = sum(not race.is_hopeless(each) for each in race.standing()) > 1
            has_time = count < costs.FEWEST_TURNS or (count < _LAPS and time.monotonic() < end)
            is_worth_another_lap = count == 1 or (is_close and has_time) or race.is_undecided()
            if not is_worth_another_lap:
                break
            if time.monotonic() > self._racing_ends:
                break

    async def _check_the_winner(self) -> None:
        """Only the leader, since the variations take longer than a race. If it fails, the next leader is checked."""
        while (entrant := self._race.leader()) and self._needs_checking(entrant):
            await self._examiner.attempt(entrant, self._examiner.check_variations)
            entrant.is_checked = True
            if entrant.flaw is Flaw.TOO_SLOW and entrant.is_default and not entrant.plan.guests:
                entrant.flaw = None  # it takes no risk with results, so it need not have finished the check

    def _needs_checking(self, entrant: Entrant) -> bool:
        if entrant.is_checked or entrant is self._examiner.judge or self._examiner.is_at_home(entrant):
            return False
        return bool(entrant.plan.guests) or len(self._race.standing()) > 1

    async def _take_turn(self, lap: int, entrant: Entrant) -> None:
        runs, end = [], time.monotonic() + _SECONDS_A_TURN
        for _ in range(_RUNS_A_TURN):
            runs.append(statistics.mean([await self._time(entrant, sample) for sample in self._samples]))
            if time.monotonic() > end:
                break
        entrant.turns[lap] = statistics.median_low(runs)

    async def _time(self, entrant: Entrant, sample: Inputs) -> float:
        prepared = await self._examiner.prepared(entrant)
        scheduled, predecessors = prepared.scheduled, prepared.plan.predecessors()
        before = scheduled.total
        await self._trials.run(prepared, sample)
        if scheduled.owners:  # how often its steps run depends on the data
            return scheduled.total - before
        steps = [
            costs.TimedStep(
                scheduled.latest[step],
                predecessors[step],
                {budget: first.threads / budget.size for budget in first.budgets},
            )
            for step, needs in enumerate(scheduled.steps)
            if (first := needs.first)
        ]
        return (costs.period if self._setup.options.preference is Preference.THROUGHPUT else costs.latency)(steps)

    def _choice(self, *, finished: bool) -> Choice:
        race, rejection = self._race, self._examiner.rejection
        # A leader that is still unchecked here has run out of time, and may not win.
        while (entrant := race.leader()) and self._is_unfit_unchecked(entrant):
            entrant.leave_unchecked("the time ran out")
        winner = None if rejection else race.leader()
        sound = (each for each in race.entrants if each.is_default and each.flaw in (None, Flaw.TOO_SLOW))
        chosen = winner or next(sound, self._declared)
        choice = functools.partial(Choice, trials=race.report(winner), wrong=wrong_among(race.entrants, chosen=chosen))
        if winner is None:
            why = f"the sample did not run ({rejection})" if rejection else "no plan could be timed"
            return choice(plan=chosen.plan, basis=f"by declared time, as {why}", is_lasting=False)
        # A plan may only have seemed slow, for want of cores.
        starved = not self._trials.is_quiet() and any(each.flaw is Flaw.TOO_SLOW for each in race.entrants)
        awaits_evidence = any(awaits_a_request(each, self._setup) for each in race.entrants)
        return choice(
            plan=_as_measured(winner.plan),
            basis="by measured time" if finished else "by measured time, which ran out",
            is_lasting=finished and not starved and not race.is_undecided() and not awaits_evidence,
            awaits_evidence=awaits_evidence,
        )

    def _is_unfit_unchecked(self, entrant: Entrant) -> bool:
        return self._needs_checking(entrant) and (bool(entrant.plan.guests) or not entrant.is_default)


def _as_measured(plan: Plan) -> Plan:
    steps = []
    for step in plan.steps:
        reasons = dict.fromkeys(Reason.MEASURED if each is Reason.DECLARED else each for each in step.reasons)
        steps.append(msgspec.structs.replace(step, reasons=tuple(reasons)))
    return msgspec.structs.replace(plan, steps=steps)
