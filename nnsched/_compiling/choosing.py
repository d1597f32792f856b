"""Chooses a model's plan: as the devices declare, or by a race. No guest has a part in it without evidence.

Nothing is measured without a sample if there is only one device, or if `placement` has pinned every operation.
Measuring stops after 30 seconds, or after half of what is left of the compile's timeout.

A GPU or an accelerator that no input at hand can show to be right *awaits evidence*. The home engine serves the model
meanwhile, and `_dispatch.probation` has this choice made again on copies of real requests.
"""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import anyio
import msgspec

from nnsched._compiling import samples
from nnsched._compiling.contest import Contest
from nnsched._compiling.evidence import Examiner, awaits_a_request, wrong_among
from nnsched._compiling.samples import Inputs
from nnsched._compiling.trial import Trials
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import InvalidRequestError, ResourceExhaustedError, UnsupportedError
from nnsched._loop import in_thread
from nnsched._options import Preference
from nnsched._planning.plan import Choice, Plan, Trial
from nnsched._planning.race import Entrant, Flaw
from nnsched._planning.setup import Setup
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.helper import Helper

_SECONDS_IN_A_COMPILE = 30.0
_SECONDS_IN_THE_BACKGROUND = 900.0  # nobody waits there, and an engine may take minutes to build
_NO_CHOICE = "with no choice to measure"
_NO_SAMPLE = "by declared time, as there is no sample to measure with"


class Chooser:
    """For one attempt at a compile. `failures` gets those of the plans that it has tried."""

    def __init__(
        self,
        setup: Setup,
        *,
        context: bytes | None,
        helper: Helper,
        trials: Trials,
        prepare: Callable[[Plan], Awaitable[PreparedPlan]],
        deadline: float,
        in_background: bool,
    ) -> None:
        self.failures: list[DeviceFailedError] = []
        self._setup, self._context, self._helper, self._trials = setup, context, helper, trials
        self._new_examiner = functools.partial(Examiner, setup, helper=helper, trials=trials, prepare=prepare)
        self._in_background, now = in_background, time.monotonic()
        # The other half of the time is for preparing the winner.
        self._most_seconds = _SECONDS_IN_THE_BACKGROUND if in_background else _SECONDS_IN_A_COMPILE
        self._halfway = now + (deadline - now) / 2

    async def choose(
        self, given: Sequence[Mapping[str, Any]], *, model: str, may_presume: bool, is_around_a_failure: bool
    ) -> Choice:
        """`given` are the caller's samples or, in the background, a request."""
        setup = self._setup
        declared = await self._declare(setup, may_presume=may_presume and not setup.sample)
        conformed = [samples.conformed(sample, declared, model) for sample in given]
        basis = "around a failure" if is_around_a_failure else _basis_without_measuring(setup, declared)
        choice = Choice(plan=declared, basis=basis or _NO_CHOICE)
        if basis is None:
            # With free axes, only the caller can say which sizes matter for speed.
            typical = conformed if setup.sample else await in_thread(samples.made_up, declared)
            if typical:
                choice, is_checked = await self._race(choice, conformed or typical)
                if is_checked:
                    return choice
            else:
                choice = msgspec.structs.replace(choice, basis=_NO_SAMPLE)
        return await self._with_evidence(choice, conformed)

    async def _declare(self, setup: Setup, *, may_presume: bool = False) -> Plan:
        request = to_helper.Declare(setup, self._context, may_presume)
        return (await self._helper.ask(request, to_helper.Proposed)).plans[0]

    def _seconds(self) -> float:
        return min(self._most_seconds, self._halfway - time.monotonic())

    async def _race(self, declared: Choice, tried: list[Inputs]) -> tuple[Choice, bool]:
        """Also gives whether the choice has evidence."""
        with contextlib.closing(self._new_examiner()) as examiner:
            contest = Contest(
                self._setup, declared.plan, tried, helper=self._helper, trials=self._trials, examiner=examiner
            )
            choice = await contest.run(self._seconds())
        self.failures += examiner.failures
        if self._setup.sample and examiner.rejection and not isinstance(examiner.rejection, ResourceExhaustedError):
            raise InvalidRequestError(f"the sample cannot be run: {examiner.rejection}")
        return choice or declared, contest.has_checked

    async def _with_evidence(self, choice: Choice, given: list[Inputs]) -> Choice:
        """Guests that cannot be shown to agree are sent away, and the model is planned again, until none is left."""
        setup, plan, dropped = self._setup, choice.plan, list[Entrant]()
        while unproven := _unproven_guests(plan, setup):
            entrant = Entrant(msgspec.structs.replace(plan, name=" and ".join(sorted(unproven))), is_default=True)
            await self._examine(entrant, given)
            if not entrant.flaw:
                break
            dropped.append(entrant)
            setup = setup.without_guests(unproven)
            plan = await self._declare(setup)
        if not dropped:
            return choice
        # The plan that was chosen has been replaced, so it too is dropped now.
        wrong_before = [msgspec.structs.replace(each, is_dropped=True) for each in choice.wrong]
        return msgspec.structs.replace(
            choice,
            plan=plan,
            trials=[*choice.trials, *(Trial(each.plan.name, None, each.complaint) for each in dropped)],
            wrong=wrong_before + wrong_among(dropped),
            is_lasting=choice.is_lasting and all(each.flaw is Flaw.WRONG for each in dropped),
            awaits_evidence=any(awaits_a_request(each, setup) for each in dropped),
        )

    async def _examine(self, entrant: Entrant, given: list[Inputs]) -> None:
        if not self._may_try(entrant.plan):
            entrant.leave_unchecked("it is not steady enough for a trial in the compile")
            return
        judge = None
        with contextlib.suppress(UnsupportedError):  # the home engine has failed, so the helper is to judge
            home = await self._declare(self._setup.without_guests())
            if self._may_try(home):
                judge = Entrant(home, is_default=True)
        with contextlib.closing(self._new_examiner()) as examiner, anyio.move_on_after(self._seconds()):
            await examiner.take_evidence(given, samples.guesses(entrant.plan, self._setup.sample), judge)
            if examiner.samples:
                await examiner.attempt(entrant, examiner.check_samples)
                await examiner.attempt(entrant, examiner.check_variations)
            else:
                entrant.leave_unchecked("no input could be made up that the home engine takes")
        self.failures += examiner.failures
        if not entrant.flaw and not entrant.is_checked:
            entrant.leave_unchecked("the time ran out")

    def _may_try(self, plan: Plan) -> bool:
        devices = self._setup.devices
        return self._in_background or all(devices[name].description.capabilities.steady for name in plan.devices)


def _unproven_guests(plan: Plan, setup: Setup) -> set[str]:
    """In a fallback, a guest needs no new evidence for the operations that it had before."""
    kept = set(setup.kept)
    guests = (number for number, step in enumerate(plan.steps) if step.is_guest)
    return {device for *_, device in plan.places(guests) - kept}


def _basis_without_measuring(setup: Setup, declared: Plan) -> str | None:
    """None if plans are to be measured."""
    if setup.options.preference is Preference.LOW_POWER:
        return "by declared power"
    unsteady = [name for name, facts in setup.devices.items() if not facts.description.capabilities.steady]
    if unsteady:
        return f"by declared time, as {unsteady[0]} cannot be timed"
    if setup.sample or (declared.movable and len(setup.worth_measuring()) > 1):
        return None
    return _NO_SAMPLE if declared.movable and len(setup.contenders()) > 1 else _NO_CHOICE
