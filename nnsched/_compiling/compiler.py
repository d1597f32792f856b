"""The compiles of one model: its first, and those that it may yet need for fallbacks, replicas and checks."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from nnsched._cache import Cache
from nnsched._compiling import retries
from nnsched._compiling.builder import Builder
from nnsched._compiling.device_resources import DeviceResources
from nnsched._compiling.order import Compiled, Order
from nnsched._compiling.source import Source
from nnsched._dispatch.fallback import Fallback, Fallbacks
from nnsched._dispatch.plan import PreparedPlan
from nnsched._dispatch.probation import Reconsider, Reconsidered
from nnsched._dispatch.replicas import Replica, Spread
from nnsched._errors import (
    DeviceLostError,
    UnsupportedError,
)
from nnsched._loop import in_thread
from nnsched._observing.observer import Observer
from nnsched._os.descriptors import Memfd
from nnsched._os.shelf import Shelf
from nnsched._planning.plan import Bars, Plan
from nnsched._planning.setup import Setup
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.ownership import Ownership


class LaterCompiles(NamedTuple):
    """The compiles that a model may yet need.

    There is a `reconsider` if requests are to be the evidence for some device. They all read the `source`, whose files
    may be on the `shelf`.
    """

    fallbacks: Fallbacks
    reconsider: Reconsider | None
    spread: Spread
    source: Source
    shelf: Shelf


class Compiler:
    def __init__(
        self,
        builder: Builder,
        *,
        cache: Cache | None,
        resources: DeviceResources,
        observer: Observer,
        are_devices_listed: bool,
    ) -> None:
        self._build, self._cache, self._resources, self._observer = builder.build, cache, resources, observer
        self._are_devices_listed = are_devices_listed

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
    ) -> tuple[Compiled, LaterCompiles]:
        async with ownership.owner.compiles:
            source = await in_thread(Source, model, self._cache)
            first = Order(
                name=model.name,
                source=source,
                other_sources=other_sources,
                ownership=ownership,
                shelf=Shelf(self._cache.scratch if self._cache else functools.partial(Memfd, "shelf")),
                devices=devices,
                are_devices_named=self._are_devices_listed or options.devices is not None,
                options=options,
                placement=placement,
                deadline=deadline,
            )
            with self._resources.least_used_first(devices) as ordered:
                compiled = await self._build(dataclasses.replace(first, devices=ordered), None)
        # All later compiles start from this order. It lets go of the samples, which may be large.
        options = dataclasses.replace(options, samples=[])
        again = dataclasses.replace(
            first,
            options=options,
            placement=None,
            deadline=math.inf,
            digest=compiled.digest,
            padding=compiled.choice.plan.padding,
            snapshot=compiled.snapshot,
        )
        setup = retries.for_fallbacks(compiled.setup, compiled.choice)
        build = functools.partial(self._build_fallback, again, setup)
        has_choice = len(compiled.choice.plan.devices.union(filter(setup.is_candidate, setup.devices))) > 1
        reconsider = functools.partial(self._reconsider, dataclasses.replace(again, setup=compiled.setup))
        replicas = options.replicas
        if any(step.keeps_state for step in compiled.choice.plan.steps):
            is_on_cpu = all(each.device.is_cpu for each in compiled.prepared.step_sets.values())
            has_choice = False  # a fallback would start from a blank state
            # On a CPU, its further instances are workers of one device, rather than replicas on others.
            replicas = 1 if is_on_cpu else (replicas or 1)
        fallbacks = Fallbacks(build, self._observer, ownership, has_choice=has_choice)
        spread = Spread(setup, replicas, functools.partial(self._build_replica, again, setup))
        return compiled, LaterCompiles(
            fallbacks, reconsider if compiled.choice.awaits_evidence else None, spread, source, first.shelf
        )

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
        failure = next(each for each in order.devices if each.name == device).failure_for(order.ownership.programs)
        if failure:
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
