"""The course of a compile: recall a plan or choose one, and prepare it."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Sequence

import anyio
import msgspec

from nnsched import _wire
from nnsched._cache import Cache
from nnsched._compiling import retries, samples
from nnsched._compiling.contest import NO_CHOICE, Contest
from nnsched._compiling.preparation import Preparation
from nnsched._compiling.reading import Reading
from nnsched._compiling.retries import Attempt, PlanFailedError, Retries, Trust
from nnsched._compiling.sharing import Sharing
from nnsched._compiling.source import Source
from nnsched._compiling.trial import Trials
from nnsched._dispatch.fallback import Fallback, Fallbacks
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import (
    DeviceLostError,
    Error,
    InvalidRequestError,
    ResourceExhaustedError,
    UnsupportedError,
)
from nnsched._graph import FORMAT_NAMES
from nnsched._loop import in_thread
from nnsched._observing.observer import Observer
from nnsched._options import Preference
from nnsched._os.held import HeldFile
from nnsched._planning.plan import Bars, Choice, Plan
from nnsched._planning.report import PlanReport, report_on
from nnsched._planning.setup import HOME_ENGINES, Inexact, Setup
from nnsched._protocol import to_helper
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData
from nnsched._supervision.device import DeviceFailedError, DeviceWorkers
from nnsched._supervision.helper import Helpers

_MEASURING_SECONDS = 30.0
_MOST_AT_ONCE = 8  # each takes descriptors and a worker while it lasts
_NO_SAMPLE = "by declared time, as there is no sample to measure with"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    """What `compile` was asked for. That for a fallback has its `bars`, and the `digest` of what was first compiled."""

    name: str
    source: Source
    devices: list[DeviceWorkers]
    options: CompileOptions
    placement: AskPlacement | None
    deadline: float
    digest: bytes | None = None
    bars: Bars = frozenset()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compiled:
    """Several `plans` are replicas."""

    plans: list[PreparedPlan]
    report: PlanReport
    choice: Choice
    setup: Setup
    digest: bytes
    cautions: list[str]


class Compiler:
    def __init__(
        self, *, cache: Cache | None, helpers: Helpers, sharing: Sharing, trials: Trials, observer: Observer
    ) -> None:
        self._cache, self._helpers, self._sharing = cache, helpers, sharing
        self._trials, self._observer = trials, observer
        self._turns = anyio.Semaphore(_MOST_AT_ONCE)

    async def compile(
        self,
        model: ModelData,
        options: CompileOptions,
        *,
        devices: list[DeviceWorkers],
        placement: AskPlacement | None,
        deadline: float,
    ) -> tuple[Compiled, Fallbacks]:
        async with self._turns:
            source = await in_thread(Source, model, self._cache)
            first = Order(
                name=model.name, source=source, devices=devices, options=options, placement=placement, deadline=deadline
            )
            compiled = await self._build(first, None)
        options = dataclasses.replace(options, samples=[])
        again = dataclasses.replace(first, options=options, placement=None, deadline=math.inf, digest=compiled.digest)
        setup = retries.for_fallbacks(compiled.setup, compiled.choice)
        build = functools.partial(self._build_fallback, again, setup)
        return compiled, Fallbacks(build, self._observer.log, has_choice=len(setup.devices) > 1)

    async def identify(self, model: ModelData) -> bytes:
        """The digest that it would be compiled under, if it came with all its files."""
        return await in_thread(lambda: Source(model, self._cache).identity(), abandon_on_cancel=True)

    async def _build_fallback(self, order: Order, setup: Setup, like: Plan | None, bars: Bars) -> Fallback:
        setup = retries.avoiding(setup, like, bars) if like else setup
        compiled = await self._build(dataclasses.replace(order, bars=bars), setup)
        return Fallback(compiled.plans[0], compiled.report)

    async def _build(self, order: Order, setup: Setup | None) -> Compiled:
        retrying = Retries(setup)
        while True:
            try:
                return await self._attempt(order, retrying.attempt, retrying.failures)
            except Error as error:
                retrying.after(error)

    async def _attempt(self, order: Order, attempt: Attempt, earlier: Sequence[DeviceFailedError]) -> Compiled:
        cache, key, recalled = self._cache, b"", None
        failures: list[DeviceFailedError] = []
        async with contextlib.AsyncExitStack() as helping:
            # A fallback has requests waiting for it.
            turn = self._helpers.turn(order.source.where, order.devices, is_urgent=order.digest is not None)
            reading = Reading(order.source, order.digest, lambda: helping.enter_async_context(turn))
            await reading.begin()
            setup = attempt.setup or await self._set_up(order, reading.summary)
            if cache:
                recall = functools.partial(reading.recall_choice, cache, setup, look=attempt.trust is Trust.PLAN)
                key, recalled = await in_thread(recall)
            try:
                choice, file = recalled or (
                    await self._choose(order, setup, reading, failures, attempt),
                    reading.model_file(),
                )
            except DeviceFailedError as failure:
                raise PlanFailedError(failure, setup, None) from None

        with contextlib.ExitStack() as on_failure:
            preparations = []
            for plan, period in zip(choice.plans, choice.periods, strict=True):
                preparations.append(preparation := self._preparation(order, plan, file, period=period))
                on_failure.callback(preparation.prepared.retire)
                failures += [DeviceFailedError(DeviceLostError(why), name) for name, why in plan.faults.items()]
                try:
                    if cache:
                        await preparation.through_cache(cache, trust=attempt.trust >= Trust.STEPS)
                    else:
                        await preparation.from_graphs()
                except DeviceFailedError as failure:
                    raise PlanFailedError(failure, setup, plan) from None
            # A device that has failed may be well again next time.
            if cache and not recalled and choice.is_lasting and not failures:
                is_needed = any(each.needs_graphs() for each in preparations)
                await in_thread(lambda: cache.put(key, _wire.encode(choice), [file if is_needed else HeldFile(b"")]))
            on_failure.pop_all()

        reasons = {str(failure): failure.device for failure in (*earlier, *failures)}
        for reason, device in reasons.items():
            self._observer.fell_back(order.name, device=device, to=choice.plans[0].devices, reason=reason)
        self._observer.log.flush()
        report = report_on(
            choice,
            max_batch=order.options.max_batch,
            cached=[each.fetched for each in preparations],
            remembered=recalled is not None,
            failures=reasons,
        )
        return Compiled(
            plans=[each.prepared for each in preparations],
            report=report,
            choice=choice,
            setup=setup,
            digest=reading.digest,
            cautions=[] if recalled else _disagreements(order.name, choice),
        )

    async def _set_up(self, order: Order, summary: to_helper.Summary) -> Setup:
        allowed, kind = self._sharing.facts(order.devices), FORMAT_NAMES[summary.format]
        devices = {name: facts for name, facts in allowed.items() if summary.format in facts.description.formats}
        if not devices:
            advice = f"allow the driver {HOME_ENGINES[summary.format].driver!r}"
            raise UnsupportedError(f"{order.name}: no device takes {kind} models; tried {', '.join(allowed)}; {advice}")
        pins = await order.placement(summary.operations, list(allowed)) if order.placement else {}
        if others := set(pins.values()) - devices.keys():
            raise UnsupportedError(f"{order.name}: placement names {min(others)}, which takes no {kind} models")
        setup = Setup(
            devices=devices,
            pins=pins,
            options=order.options.prepare,
            batched=order.options.max_batch > 1,
            token=order.options.token,
            sample=list(map(samples.outline, order.options.samples)),
            format=summary.format,
        )
        has_home = any(map(setup.is_home, devices))
        return setup if has_home else msgspec.structs.replace(setup, inexact=Inexact.FREELY)

    async def _choose(
        self,
        order: Order,
        setup: Setup,
        reading: Reading,
        failures: list[DeviceFailedError],
        attempt: Attempt,
    ) -> Choice:
        """Adds to `failures` those of the plans that it tried."""
        helper, context = await reading.helper(), reading.context(setup) if self._cache else None
        (declared,) = (
            await helper.ask(
                to_helper.Declare(setup, context, attempt.may_presume and not setup.sample), to_helper.Proposed
            )
        ).plans
        given = [samples.conformed(sample, declared, order.name) for sample in order.options.samples]
        if basis := "around a failure" if attempt.setup else _basis_without_measuring(setup, declared):
            return Choice(plans=[declared], basis=basis)
        if not (tried := given or await in_thread(samples.made_up, declared)):
            return Choice(plans=[declared], basis=_NO_SAMPLE)

        async def prepare(plan: Plan) -> PreparedPlan:
            preparation = self._preparation(order, plan, reading.model_file(), on_trial=True)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(preparation.prepared.retire)
                await preparation.from_graphs()
                on_failure.pop_all()
            return preparation.prepared

        contest = Contest(setup, declared, tried, helper=helper, trials=self._trials, prepare=prepare)
        # The other half is for preparing the winner.
        choice = await contest.run(min(_MEASURING_SECONDS, (order.deadline - time.monotonic()) / 2))
        failures += contest.failures
        if given and contest.rejection and not isinstance(contest.rejection, ResourceExhaustedError):
            raise InvalidRequestError(f"the sample cannot be run: {contest.rejection}")
        return choice

    def _preparation(
        self, order: Order, plan: Plan, file: HeldFile, *, period: float = 1.0, on_trial: bool = False
    ) -> Preparation:
        prepared = self._sharing.prepared(
            order.name, plan, order.options, on_trial=on_trial, bars=order.bars, period=period
        )
        options = msgspec.structs.replace(order.options.prepare, deadline=order.deadline)
        return Preparation(prepared, file=file, options=options)


def _basis_without_measuring(setup: Setup, declared: Plan) -> str | None:
    """None if plans are to be measured."""
    if setup.options.preference is Preference.LOW_POWER:
        return "by declared power"
    if unsteady := [name for name, facts in setup.devices.items() if not facts.description.capabilities.steady]:
        return f"by declared time, as {unsteady[0]} cannot be timed"
    if setup.sample or (declared.movable and len(setup.worth_measuring()) > 1):
        return None
    return _NO_SAMPLE if declared.movable and len(setup.contenders()) > 1 else NO_CHOICE


def _disagreements(name: str, choice: Choice) -> list[str]:
    kept = {plan.name for plan in choice.plans}
    return [
        f"for {name}, the plan {trial.name!r} {trial.verdict}, "
        + ("but there is no other" if trial.name in kept else "and was dropped")
        for trial in choice.trials
        if trial.name in choice.wrong
    ]
