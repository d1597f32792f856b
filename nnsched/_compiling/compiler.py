"""The course of a compile: recall a plan or choose one, and prepare it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from nnsched import _wire
from nnsched._compiling import retries, samples
from nnsched._compiling.choosing import Chooser
from nnsched._compiling.head_start import HeadStart
from nnsched._compiling.padding import PaddingClaim, with_padding
from nnsched._compiling.preparation import Preparation
from nnsched._compiling.reading import Reading, recall_choice
from nnsched._compiling.retries import Attempt, PlanFailedError, Retries, Trust
from nnsched._compiling.sharing import Sharing
from nnsched._compiling.source import Source, first_intact
from nnsched._compiling.trial import Trials
from nnsched._compiling.writer import CacheWriter, Unwritten
from nnsched._dispatch.fallback import Fallback, Fallbacks
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.probation import Reconsider, Reconsidered
from nnsched._dispatch.replicas import Replica, Spread
from nnsched._errors import (
    DeviceLostError,
    Error,
    UnsupportedError,
)
from nnsched._graph import FORMAT_NAMES, Format
from nnsched._loop import Tasks, in_thread
from nnsched._observing.observer import Observer
from nnsched._os.held import HeldFile
from nnsched._planning.padding import Padding
from nnsched._planning.plan import Bars, Choice, Plan, Reason
from nnsched._planning.report import PlanReport, report_on
from nnsched._planning.setup import HOME_ENGINES, Inexact, Setup, is_home
from nnsched._planning.threads import threads_for_whole
from nnsched._protocol import to_helper
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData
from nnsched._supervision.device import DeviceFailedError, DeviceWorkers
from nnsched._supervision.helper import Helper, Helpers
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.step_set import StepSet


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    """What `compile` was asked for. A later one has the `digest` and the `padding` of what was first compiled.

    That for a fallback has its `bars`. That for checking a device on a request has the first `setup`.
    """

    name: str
    source: Source
    other_sources: Collection[Source]  # those of the programs that share the model, as of now
    ownership: Ownership
    devices: list[DeviceWorkers]
    are_devices_named: bool  # by the caller, rather than merely found
    options: CompileOptions
    placement: AskPlacement | None
    deadline: float
    digest: bytes | None = None
    padding: Padding | None = None
    bars: Bars = frozenset()
    setup: Setup | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compiled:
    prepared: PreparedPlan
    report: PlanReport
    choice: Choice
    setup: Setup
    digest: bytes
    cautions: list[str]


class Later(NamedTuple):
    """The compiles that a model may yet need.

    There is a `reconsider` if requests are to be the evidence for some device.
    """

    fallbacks: Fallbacks
    reconsider: Reconsider | None
    spread: Spread


class Compiler:
    def __init__(
        self,
        *,
        writer: CacheWriter | None,
        helpers: Helpers,
        sharing: Sharing,
        trials: Trials,
        observer: Observer,
        tasks: Tasks,
        are_devices_listed: bool,
    ) -> None:
        """With no `writer`, there is no cache."""
        self._are_devices_listed = are_devices_listed
        self._writer, self._cache = writer, writer.cache if writer else None
        self._helpers, self._sharing = helpers, sharing
        self._trials, self._observer, self._tasks = trials, observer, tasks

    async def compile(
        self,
        model: ModelData,
        options: CompileOptions,
        *,
        devices: list[DeviceWorkers],
        placement: AskPlacement | None,
        deadline: float,
        ownership: Ownership,
        other_sources: Collection[Source],
    ) -> tuple[Compiled, Later]:
        async with ownership.owner.compiles:
            source = await in_thread(Source, model, self._cache)
            first = Order(
                name=model.name,
                source=source,
                other_sources=other_sources,
                ownership=ownership,
                devices=devices,
                are_devices_named=self._are_devices_listed or options.devices is not None,
                options=options,
                placement=placement,
                deadline=deadline,
            )
            with self._sharing.least_used_first(devices) as ordered:
                compiled = await self._build(dataclasses.replace(first, devices=ordered), None)
        options = dataclasses.replace(options, samples=[])
        again = dataclasses.replace(
            first,
            options=options,
            placement=None,
            deadline=math.inf,
            digest=compiled.digest,
            padding=compiled.choice.plan.padding,
        )
        setup = retries.for_fallbacks(compiled.setup, compiled.choice)
        build = functools.partial(self._build_fallback, again, setup)
        has_choice = len(compiled.choice.plan.devices.union(filter(setup.is_candidate, setup.devices))) > 1
        reconsider = functools.partial(self._reconsider, dataclasses.replace(again, setup=compiled.setup))
        fallbacks = Fallbacks(build, self._observer, ownership, has_choice=has_choice)
        spread = Spread(setup, options.replicas, functools.partial(self._build_replica, again, setup))
        return compiled, Later(fallbacks, reconsider if compiled.choice.awaits_evidence else None, spread)

    async def identify(self, model: ModelData) -> tuple[Source, bytes]:
        """With the digest that it would be compiled under, if it came with all its files."""
        source = await in_thread(Source, model, self._cache)
        return source, await in_thread(source.identity, abandon_on_cancel=True)

    async def _build_fallback(self, order: Order, setup: Setup, like: Plan | None, bars: Bars) -> Fallback:
        setup = retries.avoiding(setup, like, bars) if like else retries.at_home(setup)
        compiled = await self._build(dataclasses.replace(order, bars=bars), setup)
        return Fallback(compiled.prepared, compiled.report)

    async def _build_replica(
        self, order: Order, setup: Setup, like: PreparedPlan, device: str, given: list[Mapping[str, Any]]
    ) -> Replica:
        if failure := next(each for each in order.devices if each.name == device).failure_for(order.ownership.programs):
            raise DeviceLostError(f"it is offline: {failure}")
        setup = msgspec.structs.replace(retries.avoiding(setup, like.plan, like.bars), moved_to=device)
        order = dataclasses.replace(order, options=dataclasses.replace(order.options, samples=given), setup=setup)
        compiled = await self._build(order, setup)
        if not compiled.choice.plan.is_cut_like(like.plan):
            compiled.prepared.retire()
            raise UnsupportedError("the model would have to be cut otherwise for it")
        return Replica(compiled.prepared, compiled.report.steps)

    async def _reconsider(self, order: Order, request: Mapping[str, Any]) -> Reconsidered:
        options = dataclasses.replace(order.options, samples=[request])
        compiled = await self._build(dataclasses.replace(order, options=options), None)
        for caution in compiled.cautions:
            self._observer.write(
                order.ownership.programs, "warning", "device_disagrees", model=order.name, reason=caution
            )
        return Reconsidered(compiled.prepared, compiled.report, compiled.choice.awaits_evidence)

    async def _build(self, order: Order, setup: Setup | None) -> Compiled:
        if order.digest and order.other_sources:
            sources = [order.source, *order.other_sources]
            source = await in_thread(first_intact, sources, order.digest, abandon_on_cancel=True)
            order = dataclasses.replace(order, source=source)
        retrying = Retries(setup)
        while True:
            try:
                with contextlib.closing(head_start := HeadStart(order.source, self._tasks)):
                    return await self._attempt(order, retrying.attempt, retrying.failures, head_start)
            except Error as error:
                retrying.after(error)

    async def _attempt(
        self, order: Order, attempt: Attempt, earlier: Sequence[DeviceFailedError], head_start: HeadStart
    ) -> Compiled:
        writer, key, recalled = self._writer, b"", None
        failures: list[DeviceFailedError] = []

        async def take_helper() -> Helper:
            # A fallback has requests waiting for it.
            is_urgent = order.digest is not None
            turn = self._helpers.turn(order.source.where, order.devices, order.ownership, is_urgent=is_urgent)
            helper = await helping.enter_async_context(turn)
            if attempt.may_presume and not is_urgent:
                await self._begin_if_foreseeable(order, head_start)
            return helper

        async with contextlib.AsyncExitStack() as helping:
            reading = Reading(order.source, order.digest, take_helper)
            await reading.begin()
            setup = attempt.setup or order.setup or await self._set_up(order, reading.summary)
            if writer:
                key = await in_thread(reading.plan_key, setup)
            if writer and attempt.trust is Trust.PLAN:
                await writer.hurry(key)
                recalled = await in_thread(recall_choice, writer.cache, key)
            try:
                choice, file = recalled or (
                    await self._choose(order, setup, reading, failures, attempt),
                    reading.model_file(),
                )
            except DeviceFailedError as failure:
                raise PlanFailedError(failure, setup, None) from None

        plan = choice.plan
        if setup.moved_to and not any(Reason.REPLICA in step.reasons for step in plan.steps):
            raise _no_replica(choice)
        if recalled:  # its compiled form loads sooner
            head_start.close()
        with contextlib.ExitStack() as on_failure:
            preparation = self._preparation(order, plan, file, begun=await head_start.take(plan))
            on_failure.callback(preparation.prepared.retire)
            failures += [DeviceFailedError(DeviceLostError(why), name) for name, why in plan.faults.items()]
            # A device that has failed may be well again next time.
            to_keep = choice if not recalled and choice.is_lasting and not failures else None
            try:
                await self._prepare(order, preparation, attempt, key=key, to_keep=to_keep)
            except DeviceFailedError as failure:
                raise PlanFailedError(failure, setup, plan) from None
            on_failure.pop_all()

        reasons = {str(failure): failure.device for failure in (*earlier, *failures)}
        for reason, device in () if setup.moved_to else reasons.items():
            self._observer.fell_back(
                order.ownership.programs, order.name, device=device, to=choice.plan.devices, reason=reason
            )
        self._observer.log.flush()
        report = report_on(
            choice,
            max_batch=order.options.max_batch,
            cached=preparation.files.fetched,
            remembered=recalled is not None,
            failures=reasons,
        )
        return Compiled(
            prepared=preparation.prepared,
            report=report,
            choice=choice,
            setup=setup,
            digest=reading.digest,
            cautions=[] if recalled else _disagreements(order.name, choice),
        )

    async def _begin_if_foreseeable(self, order: Order, head_start: HeadStart) -> None:
        if order.placement or order.options.samples or not order.source.is_worth_loading_as_it_is:
            return
        try:
            setup = await self._set_up(order, to_helper.Summary("onnx", [], []))
        except UnsupportedError:  # it may be of another format
            return
        if device := setup.favourite():
            threads = threads_for_whole(setup.devices[device].cores, setup.options.preference)
            step_set = self._sharing.place(device, order.options, ownership=order.ownership, on_trial=False)
            head_start.begin(step_set, msgspec.structs.replace(setup.options, threads=threads), name=order.name)

    async def _prepare(
        self, order: Order, preparation: Preparation, attempt: Attempt, *, key: bytes, to_keep: Choice | None
    ) -> None:
        """Loads the steps, and sees that the cache gets what it lacks of them, and `to_keep` under that key."""
        writer, files = self._writer, preparation.files
        if writer is None:
            await preparation.load()
            return
        await preparation.fetch(writer.cache, trust=attempt.trust >= Trust.STEPS)
        choice = None if to_keep is None else _wire.encode(to_keep)
        if order.digest is None and choice and files.unsaved and preparation.can_save_later():
            await preparation.load()
            step_sets = preparation.prepared.step_sets.values()
            devices = [(each.device.config, each.device.files) for each in step_sets]
            writer.add(
                Unwritten(key=key, choice=choice, files=files, devices=devices, when_written=preparation.move_to_saved)
            )
            return
        await preparation.save(writer.cache)
        await preparation.load()
        if choice or files.saved.keys() != files.fetched:
            await in_thread(files.keep, writer.cache, (key, choice) if choice else None)

    async def _set_up(self, order: Order, summary: to_helper.Summary) -> Setup:
        allowed, kind = self._sharing.facts(_usable(order, summary.format)), FORMAT_NAMES[summary.format]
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
            must_batch=order.options.must_batch,
            pad=order.options.pad,
            token=order.options.token,
            sample=list(map(samples.outline, order.options.samples)),
            format=summary.format,
        )
        if not any(map(setup.is_home, devices)):
            if not order.are_devices_named:
                home, rest = HOME_ENGINES[summary.format].name, ", ".join(devices)
                raise UnsupportedError(f"{order.name}: {home} did not start; to use {rest} instead, name it in devices")
            return msgspec.structs.replace(setup, inexact=Inexact.FREELY)
        # No list of the ways in which an engine differs is ever whole. So on the CPU, where there is little to gain,
        # it is for the caller to take that risk.
        named = devices if order.are_devices_named else pins.values()
        guests = [name for name, facts in devices.items() if name in named or facts.description.type != "cpu"]
        return msgspec.structs.replace(setup, guests=[name for name in guests if not setup.is_exact(name)])

    async def _choose(
        self,
        order: Order,
        setup: Setup,
        reading: Reading,
        failures: list[DeviceFailedError],
        attempt: Attempt,
    ) -> Choice:
        """Adds to `failures` those of the plans that it tried."""

        async def prepare(plan: Plan) -> PreparedPlan:
            preparation = self._preparation(order, plan, reading.model_file(), on_trial=True)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(preparation.prepared.retire)
                await preparation.load()
                on_failure.pop_all()
            return preparation.prepared

        chooser = Chooser(
            setup,
            helper=await reading.helper(),
            context=reading.context(setup) if self._cache else None,
            trials=self._trials,
            prepare=prepare,
            deadline=order.deadline,
            in_background=order.setup is not None,
        )
        choice = await chooser.choose(
            order.options.samples,
            model=order.name,
            may_presume=attempt.may_presume,
            is_around_a_failure=attempt.setup is not None,
        )
        failures += chooser.failures
        if not setup.pad:
            return choice
        padding = order.padding or await self._test_padding(order, setup, choice.plan, prepare)
        return msgspec.structs.replace(choice, plan=with_padding(choice.plan, padding))

    async def _test_padding(
        self, order: Order, setup: Setup, plan: Plan, prepare: Callable[[Plan], Awaitable[PreparedPlan]]
    ) -> Padding:
        claim = PaddingClaim(setup.pad, plan, model=order.name, reduced_precision=setup.options.reduced_precision)
        try:
            prepared = await prepare(plan)
        except DeviceFailedError as failure:
            raise PlanFailedError(failure, setup, plan) from None
        try:
            return await claim.test(order.options.samples, functools.partial(self._trials.run, prepared))
        except DeviceLostError as error:
            suspect = min(sorted(plan.devices), key=setup.is_home)
            raise PlanFailedError(DeviceFailedError(error, suspect), setup, plan) from None
        finally:
            prepared.retire()

    def _preparation(
        self, order: Order, plan: Plan, file: HeldFile, *, on_trial: bool = False, begun: StepSet | None = None
    ) -> Preparation:
        prepared = self._sharing.prepared(
            order.name,
            plan,
            order.options,
            ownership=order.ownership,
            steps=[number for number, step in enumerate(plan.steps) if step.device] if on_trial else plan.to_prepare(),
            on_trial=on_trial,
            bars=order.bars,
            begun=begun,
        )
        options = msgspec.structs.replace(order.options.prepare, deadline=order.deadline)
        return Preparation(prepared, file=file, options=options)


def _usable(order: Order, format: Format) -> list[DeviceWorkers]:
    """Devices that are offline are left out, unless they were asked for, or no home engine would then be left."""
    online = [device for device in order.devices if not device.failure_for(order.ownership.programs)]
    homes = [device for device in order.devices if is_home(device.config, device.description, format)]
    if order.options.devices is not None or not online:
        return order.devices
    needed = [] if any(device in online for device in homes) else homes
    return [device for device in order.devices if device in online or device in needed]


def _no_replica(choice: Choice) -> Error:
    """`UnsupportedError` only if another try would end likewise."""
    kind = UnsupportedError if choice.is_lasting and not choice.plan.faults else DeviceLostError
    return kind(f"its check ended thus: {choice.trials[-1].verdict}" if choice.trials else choice.plan.lack)


def _disagreements(name: str, choice: Choice) -> list[str]:
    return [
        f"for {name}, the plan {trial.name!r} {trial.verdict}, "
        + ("but there is no other" if trial.name == choice.plan.name else "and was dropped")
        for trial in choice.trials
        if trial.name in choice.wrong
    ]
