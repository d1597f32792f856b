"""Makes one prepared plan of a model: it recalls a plan or chooses one, and tries again if a device fails it."""

import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from nnsched import _wire
from nnsched._compiling.choosing import Chooser
from nnsched._compiling.device_resources import DeviceResources
from nnsched._compiling.head_start import HeadStart
from nnsched._compiling.order import Compiled, Order
from nnsched._compiling.padding import PaddingClaim, with_padding
from nnsched._compiling.preparation import Preparation
from nnsched._compiling.reading import Reading, recall_choice
from nnsched._compiling.retries import Attempt, PlanFailedError, Retries, Trust
from nnsched._compiling.setting_up import set_up
from nnsched._compiling.snapshot import take_snapshot
from nnsched._compiling.source import first_intact
from nnsched._compiling.trial import Trials
from nnsched._compiling.whole import load_whole, naming
from nnsched._compiling.writer import CacheWriter, Unwritten
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import (
    DeviceLostError,
    Error,
    InvalidModelError,
    UnsupportedError,
)
from nnsched._graph import WholeFormat
from nnsched._loop import Tasks, in_thread
from nnsched._observing.observer import Observer
from nnsched._options import Keep
from nnsched._os.held import HeldFile, descriptors
from nnsched._os.shelf import are_put_away
from nnsched._planning import whole
from nnsched._planning.padding import Padding
from nnsched._planning.plan import Choice, Plan, Reason
from nnsched._planning.report import report_on
from nnsched._planning.setup import Setup
from nnsched._planning.threads import threads_for_whole
from nnsched._protocol import to_helper
from nnsched._protocol.client import companion_location
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.helper import Helper, Helpers
from nnsched._supervision.step_set import StepSet

_COPIES_UNTIL_SAVED = 6  # in the worker that serves, in the model file, and in the worker that saves


class Builder:
    def __init__(
        self,
        *,
        writer: CacheWriter | None,
        helpers: Helpers,
        resources: DeviceResources,
        trials: Trials,
        observer: Observer,
        tasks: Tasks,
    ) -> None:
        """With no `writer`, there is no cache."""
        self._writer, self._cache = writer, writer.cache if writer else None
        self._helpers, self._resources = helpers, resources
        self._trials, self._observer, self._tasks = trials, observer, tasks

    async def build(self, order: Order, setup: Setup | None) -> Compiled:
        # An idle model's files may be put on the shelf to free their descriptors. They stay off it while it has users.
        order.shelf.users += 1
        try:
            files = [file for each in (order.source, *order.other_sources) for file in each.descriptors]
            files += descriptors(order.snapshot.files) if order.snapshot else []
            if are_put_away(files):
                await in_thread(order.shelf.take_out, files)
            return await self._build(order, setup)
        finally:
            order.shelf.users -= 1

    async def _build(self, order: Order, setup: Setup | None) -> Compiled:
        has_sound_copy = order.snapshot is not None and not order.snapshot.is_damaged
        if order.digest and order.other_sources and not has_sound_copy:
            # This program's file may have been written over, while another that shares the model still has it.
            sources = [order.source, *order.other_sources]
            source = await in_thread(first_intact, sources, order.digest, abandon_on_cancel=True)
            order = dataclasses.replace(order, source=source)
        retrying = Retries(setup)
        while True:
            try:
                with contextlib.closing(HeadStart(order.source, self._tasks)) as head_start:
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
            is_urgent = not order.is_first
            turn = self._helpers.turn(order.source.where, order.devices, order.ownership, is_urgent=is_urgent)
            helper = await helping.enter_async_context(turn)
            if attempt.may_presume and not is_urgent:
                await self._begin_if_foreseeable(order, head_start)
            return helper

        async with contextlib.AsyncExitStack() as helping:
            reading = Reading(order.source, order.digest, take_helper, self._resources.devices.values())
            if not order.snapshot:
                await reading.begin()
            setup = attempt.setup or order.setup or await set_up(order, reading.summary, self._resources)
            if isinstance(setup.format, WholeFormat):
                head_start.close()
                await helping.aclose()
                return await self._attempt_whole(order, setup, setup.format, earlier)
            if writer:
                key = await in_thread(reading.plan_key, setup)
            if writer and attempt.trust is Trust.PLAN:
                await writer.hurry(key)
                recalled = await in_thread(recall_choice, writer.cache, key)
            if recalled:
                choice, file = recalled
            else:
                try:
                    choice = await self._choose(order, setup, reading, failures, attempt)
                except DeviceFailedError as failure:
                    raise PlanFailedError(failure, setup, None) from None
                file = reading.model_file()

        plan = choice.plan
        if setup.moved_to and not any(Reason.REPLICA in step.reasons for step in plan.steps):
            raise _no_replica(choice)
        if recalled:  # its compiled form loads sooner
            head_start.close()
        with contextlib.ExitStack() as on_failure:
            preparation = self._preparation(order, plan, file, begun=await head_start.take(plan))
            on_failure.callback(preparation.prepared.retire)
            failures += [DeviceFailedError(DeviceLostError(why), name) for name, why in plan.faults.items()]
            # A plan that avoids a failed device is not cached, since that device may be well again next time.
            to_keep = choice if not recalled and choice.is_lasting and not failures else None
            try:
                await self._prepare(order, preparation, attempt, key=key, to_keep=to_keep)
            except DeviceFailedError as failure:
                raise PlanFailedError(failure, setup, plan) from None
            on_failure.pop_all()

        reasons = self._log_failures(order, setup, plan, [*earlier, *failures])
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
            cautions=[] if recalled else [each.caution(order.name) for each in choice.wrong],
            other_files=tuple(reading.summary.external),
        )

    async def _attempt_whole(
        self, order: Order, setup: Setup, format: WholeFormat, earlier: Sequence[DeviceFailedError]
    ) -> Compiled:
        with naming(order.source.where):
            whole.check_options(format, order.source.options, is_padded=bool(order.options.pad))
        snapshot = order.snapshot
        if snapshot is None or snapshot.is_damaged:
            snapshot = await in_thread(take_snapshot, order.source, format, self._cache, abandon_on_cancel=True)
        if order.digest not in (None, snapshot.digest):
            raise InvalidModelError(f"{order.source.where} has changed since it was compiled")
        prepared = await load_whole(order, setup, snapshot, self._resources)
        choice = Choice(plan=prepared.plan, basis=f"whole, as it is {format.title}")
        reasons = self._log_failures(order, setup, prepared.plan, earlier)
        return Compiled(
            prepared=prepared,
            report=report_on(choice, max_batch=order.options.max_batch, cached=(), remembered=False, failures=reasons),
            choice=choice,
            setup=setup,
            digest=snapshot.digest,
            cautions=[],
            other_files=tuple(map(companion_location, format.companions)),
            snapshot=snapshot,
        )

    def _log_failures(self, order: Order, setup: Setup, plan: Plan, failures: Sequence[DeviceFailedError]) -> list[str]:
        """Also returns their reasons, each once."""
        reasons = {str(failure): failure.device for failure in failures}
        if not setup.moved_to:  # a replica is no fallback
            for reason, device in reasons.items():
                self._observer.fell_back(
                    order.ownership.programs, order.name, device=device, to=plan.devices, reason=reason
                )
        self._observer.log.flush()
        return list(reasons)

    def _may_serve_at_once(self, order: Order, size: int) -> bool:
        """Whether there is memory to serve before the cache is written, which takes several copies of the weights."""
        if order.options.keep is Keep.ON_DEMAND:
            return False
        return self._resources.residency.has_spare(_COPIES_UNTIL_SAVED * size)

    async def _begin_if_foreseeable(self, order: Order, head_start: HeadStart) -> None:
        if order.placement or order.options.samples or not order.source.is_worth_loading_as_it_is:
            return
        if self._writer and not self._may_serve_at_once(order, order.source.file.size):
            return
        try:
            setup = await set_up(order, to_helper.Summary("onnx", [], []), self._resources)
        except UnsupportedError:  # it may be of another format
            return
        device = setup.favourite()
        if device:
            threads = threads_for_whole(setup.devices[device].cores, setup.options.preference)
            step_set = self._resources.place(device, order.options, ownership=order.ownership, on_trial=False)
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
        serves_at_once = order.is_first and self._may_serve_at_once(order, files.model_file.size)
        if serves_at_once and choice and files.unsaved and preparation.can_save_later():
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
            in_background=order.is_in_background,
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
            # The error does not say which device it was. Any other is likelier than the home engine.
            suspect = min(sorted(plan.devices), key=setup.is_home)
            raise PlanFailedError(DeviceFailedError(error, suspect), setup, plan) from None
        finally:
            prepared.retire()

    def _preparation(
        self, order: Order, plan: Plan, file: HeldFile, *, on_trial: bool = False, begun: StepSet | None = None
    ) -> Preparation:
        prepared = self._resources.prepared(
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


def _no_replica(choice: Choice) -> Error:
    """Why no step could move to the device. It is `UnsupportedError` only if another try would end the same way."""
    kind = UnsupportedError if choice.is_lasting and not choice.plan.faults else DeviceLostError
    return kind(f"its check ended thus: {choice.trials[-1].verdict}" if choice.trials else choice.plan.lack)
