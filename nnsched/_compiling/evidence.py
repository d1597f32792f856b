"""Whether a plan gives the home engine's results: on samples, and on variations of them.

Agreement on an output counts only if zeros would not have agreed too. So a guest gets no part in an output that is
blank for every input tried, nor in a model whose outputs all depend on random operations.

If the model takes no other size along some free axis, a plan that is not the declared one stays unchecked, and loses.
The caller can mend that with samples that differ along that axis, or by fixing its size.

If the home engine cannot run the whole model, the declared plan's results count as right. A plan that disagrees is
dropped, unless it is the only one.
"""

import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

import anyio

from nnsched._compiling.agreement import disagreement, is_telling
from nnsched._compiling.samples import Inputs
from nnsched._compiling.trial import Trials
from nnsched._compiling.variations import Variations
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import (
    ClosedError,
    DeadlineMissedError,
    DeviceLostError,
    Error,
    ExecutionError,
    InvalidRequestError,
    ResourceExhaustedError,
)
from nnsched._loop import in_thread
from nnsched._memory import values
from nnsched._planning.plan import Plan, WrongPlan
from nnsched._planning.race import Entrant, Flaw
from nnsched._planning.setup import Inexact, Setup, home_engine
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.helper import Helper

# A made-up input is given up if a loop runs on it for both so many seconds, and so many times the slowest run so far.
_LEAST_LOOP_TIMEOUT, _LOOP_OVER_SLOWEST_RUN = 1.0, 4


class Examiner:
    """Runs plans, and notes in each `Entrant` what is wrong with it. They stay prepared until this is closed.

    The *judge* is the plan whose results count as right. Where there is none, the helper runs the home engine.
    """

    def __init__(
        self, setup: Setup, *, helper: Helper, trials: Trials, prepare: Callable[[Plan], Awaitable[PreparedPlan]]
    ) -> None:
        self.samples: Sequence[Inputs] = ()
        self.judge: Entrant | None = None
        self.patience = math.inf  # seconds, for each `attempt`
        self.rejection: Error | None = None  # the home engine's, of a sample
        self.failures: list[DeviceFailedError] = []
        self._setup, self._helper, self._trials, self._prepare = setup, helper, trials, prepare
        self._prepared: dict[Entrant, PreparedPlan] = {}
        self._expected: list[Inputs | None] = []  # for each sample
        self._loop_timeout = _LEAST_LOOP_TIMEOUT

    def close(self) -> None:
        for entrant in list(self._prepared):
            self.dismiss(entrant)

    def dismiss(self, entrant: Entrant) -> None:
        prepared = self._prepared.pop(entrant, None)
        if prepared:
            prepared.retire()

    async def prepared(self, entrant: Entrant) -> PreparedPlan:
        if entrant not in self._prepared:
            self._prepared[entrant] = await self._prepare(entrant.plan)
        return self._prepared[entrant]

    def is_at_home(self, entrant: Entrant) -> bool:
        return all(map(self._setup.is_home, entrant.devices))

    def home_plan(self, entrants: Sequence[Entrant]) -> Entrant | None:
        """The plan that is wholly on the home engine if there is one, or else the first that has no guest."""
        has_home = self._setup.inexact is not Inexact.FREELY
        without_guests = (each for each in entrants if has_home and not each.plan.guests)
        return next(filter(self.is_at_home, entrants), None) or next(without_guests, None)

    async def attempt(self, entrant: Entrant, action: Callable[[Entrant], Awaitable[None]]) -> None:
        """Does `action`, unless the entrant is out already. An error or a timeout puts it out, and is not raised."""
        if entrant.flaw or self.rejection:
            return
        try:
            with anyio.fail_after(self.patience):
                await action(entrant)
        except ClosedError:
            raise
        except Error as error:
            entrant.flaw, entrant.complaint = Flaw.FAILED, f"failed: {error}"
            if isinstance(error, DeviceFailedError):
                self.failures.append(error)
            elif isinstance(error, DeviceLostError) and len(entrant.devices) == 1:
                self.failures.append(DeviceFailedError(error, entrant.devices[0]))
            blames_data = isinstance(error, ExecutionError | InvalidRequestError) and self.is_at_home(entrant)
            is_whole = len(entrant.plan.steps) == 1
            if not entrant.turns and ((blames_data and is_whole) or isinstance(error, ResourceExhaustedError)):
                self.rejection = error  # the sample is to blame, so no other plan need be tried on it
        except TimeoutError:
            entrant.flaw, entrant.complaint = Flaw.TOO_SLOW, "too slow to time"
        if entrant.flaw:
            self.dismiss(entrant)

    async def take_samples(self, samples: Sequence[Inputs], entrants: Sequence[Entrant]) -> None:
        """Find a judge, and its results for these. If the home engine cannot run the model, the first plan judges."""
        self.samples = samples

        async def appoint(entrant: Entrant) -> None:
            prepared = await self.prepared(entrant)
            self._expected = [await self._run_judge(prepared, sample, math.inf) for sample in samples]
            self.judge = entrant

        home = self.home_plan(entrants)
        if home and self.is_at_home(home):
            await self.attempt(home, appoint)
        if not self._expected and not self.rejection:
            self._expected = [await self._ask_the_helper(sample) for sample in samples]
            other = home or entrants[0]
            if None in self._expected and not other.plan.guests:
                await self.attempt(other, appoint)

    async def take_evidence(self, given: Sequence[Inputs], guesses: Iterator[Inputs], judge: Entrant | None) -> None:
        """Sets the samples to those `given` that the judge accepts. With none given, it takes the first such guess."""
        self.judge = judge
        taken = [(sample, await self._expect(sample, is_made_up=False)) for sample in given]
        while not taken and (guess := await in_thread(next, guesses, None)) is not None:
            expected = await self._expect(guess)
            if expected is not None:
                taken = [(guess, expected)]
        self.samples = [sample for sample, expected in taken if expected is not None]
        self._expected = [expected for _, expected in taken if expected is not None]

    async def check_samples(self, entrant: Entrant) -> None:
        if entrant is not self.judge:
            for sample, expected in zip(self.samples, self._expected, strict=False):
                if expected is not None and not entrant.flaw:
                    await self._compare(entrant, sample, expected)

    async def check_variations(self, entrant: Entrant) -> None:
        """Call it after `check_samples`. It also puts out a plan whose agreement shows nothing, as on blank outputs."""
        variations = await in_thread(Variations, self.samples, entrant.plan.inputs)
        remaining, uncovered = iter(variations), set(variations.aspects)
        while not entrant.flaw and (variation := await in_thread(next, remaining, None)):
            expected = await self._expect(variation.inputs)
            if expected is not None:
                # To refuse an odd size is not to be wrong. In use, such a request goes to the home engine.
                with contextlib.suppress(ExecutionError):
                    await self._compare(entrant, variation.inputs, expected, f" with {variation.description}")
                    uncovered -= variation.covers
        if entrant.flaw:
            return
        compared = comparable_outputs(entrant.plan)
        blank = compared - entrant.proven_outputs
        if uncovered and not entrant.is_default:
            entrant.leave_unchecked(f"no variation of the sample with {min(map(str, uncovered))} would run")
        elif entrant.plan.guests and not compared:
            entrant.leave_unchecked("all that it gives hangs on random operations")
        elif entrant.plan.guests and blank:
            entrant.leave_unchecked(f"output {min(blank)!r} was blank for every input that was tried")
        entrant.is_checked = True

    async def _run(self, entrant: Entrant, inputs: Inputs) -> Inputs:
        return await self._trials.run(await self.prepared(entrant), inputs)

    async def _expect(self, inputs: Inputs, *, is_made_up: bool = True) -> Inputs | None:
        """None if the judge rejects them. On inputs that the model was not meant for, a loop may never end."""
        if self.judge is None:
            return await self._ask_the_helper(inputs)
        rejections = DeviceFailedError, DeviceLostError, ExecutionError, InvalidRequestError, ResourceExhaustedError
        with contextlib.suppress(DeadlineMissedError, *rejections):
            prepared = await self.prepared(self.judge)
            return await self._run_judge(prepared, inputs, self._loop_timeout if is_made_up else math.inf)
        return None

    async def _run_judge(self, prepared: PreparedPlan, inputs: Inputs, loop_timeout: float) -> Inputs:
        start = time.monotonic()
        expected = await self._trials.run(prepared, inputs, loop_timeout)
        self._loop_timeout = max(self._loop_timeout, _LOOP_OVER_SLOWEST_RUN * (time.monotonic() - start))
        return expected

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

    async def _compare(self, entrant: Entrant, inputs: Inputs, expected: Inputs, where: str = "") -> None:
        result, reduced = await self._run(entrant, inputs), self._setup.options.reduced_precision
        tolerances = entrant.plan.tolerances
        how = await in_thread(functools.partial(disagreement, result, expected, reduced=reduced, tolerances=tolerances))
        if how:
            is_home = self.judge is None or self.is_at_home(self.judge)
            judge = home_engine(self._setup.format).name if is_home else "the declared plan"
            entrant.flaw, entrant.complaint = Flaw.WRONG, f"disagrees with {judge}: {how}{where}"
            return
        for name in comparable_outputs(entrant.plan) - entrant.proven_outputs:
            tells = functools.partial(is_telling, expected[name], reduced=reduced, tolerance=tolerances.get(name, 0.0))
            if await in_thread(tells):
                entrant.proven_outputs.add(name)


def comparable_outputs(plan: Plan) -> set[str]:
    """Those that a guest has a part in, and that hang on no random operation."""
    touched: set[str] = set()
    for step in plan.steps:  # a step with bodies comes after their steps
        inside = [info for body in step.bodies for number in body for info in plan.steps[number].outputs]
        if step.is_guest or any(info.name in touched for info in (*step.inputs, *inside)):
            touched.update(info.name for info in step.outputs)
    outputs = (name for name, value in plan.output_values.items() if value in touched)
    return {name for name in outputs if plan.tolerances.get(name, 0.0) < math.inf}


def wrong_among(entrants: Sequence[Entrant], *, chosen: Entrant | None = None) -> list[WrongPlan]:
    return [
        WrongPlan(name=each.plan.name, devices=each.devices, complaint=each.complaint, is_dropped=each is not chosen)
        for each in entrants
        if each.flaw is Flaw.WRONG
    ]


def awaits_a_request(entrant: Entrant, setup: Setup) -> bool:
    """Whether it is on other hardware, and lacks only the evidence that a real request could give."""
    is_on_hardware = any(setup.devices[name].description.type != "cpu" for name in entrant.plan.guests)
    return entrant.flaw is Flaw.UNCHECKED and is_on_hardware and bool(comparable_outputs(entrant.plan))
