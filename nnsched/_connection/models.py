"""A runtime's open models. A server's programs that compile the same one in the same way share it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import anyio

from nnsched._compiling.compiler import Compiler
from nnsched._compiling.samples import outline
from nnsched._compiling.source import Source
from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.loader import Loader, Unloaded
from nnsched._dispatch.model import OpenModel
from nnsched._dispatch.residency import Residency
from nnsched._graph import FUNCTION
from nnsched._loop import Tasks
from nnsched._observing.observer import Observer
from nnsched._options import Keep
from nnsched._os.descriptors import Descriptor
from nnsched._planning import tokens
from nnsched._planning.plan import Plan
from nnsched._planning.report import PlanReport
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData
from nnsched._supervision.device import DeviceWorkers, admit_program
from nnsched._supervision.ownership import Owner, Ownership

OnChange = Callable[[int, PlanReport], None]
_Key = tuple[bytes, bytes]  # digests of the model, and of how it was compiled


class User(NamedTuple):
    """`on_change` is to hear of changes to the model's plan, and `on_load` of each load and unload."""

    program: Owner
    keep: Keep
    on_change: OnChange
    on_load: Callable[[int, bool], None]


class Users(dict[int, User]):
    """By the number that a model goes by for each. `sources` has the files that all but the first came with."""

    first_source: Source

    def __init__(self) -> None:
        self.sources: dict[int, Source] = {}

    @property
    def keep(self) -> Keep:
        wishes = {user.keep for user in self.values()}
        return next((each for each in Keep if each in wishes), Keep.ON_DEMAND)

    def source_files(self) -> list[Descriptor]:
        return [file for source in (self.first_source, *self.sources.values()) for file in source.descriptors]

    def plan_changed(self, report: PlanReport) -> None:
        for number, user in self.items():
            user.on_change(number, report)

    def load_changed(self, is_loaded: bool) -> None:
        for number, user in self.items():
            user.on_load(number, is_loaded)


@dataclasses.dataclass(frozen=True, eq=False)
class Opened:
    model: OpenModel
    loader: Loader
    plan: Plan
    cautions: list[str]
    digest: bytes
    other_files: tuple[str, ...]
    ownership: Ownership
    users: Users


class OpenModels:
    def __init__(
        self, *, compiler: Compiler, dispatcher: Dispatcher, observer: Observer, tasks: Tasks, residency: Residency
    ) -> None:
        self._residency = residency
        self._compiler, self._dispatcher, self._observer, self._tasks = compiler, dispatcher, observer, tasks
        self._numbers = itertools.count()
        self._open: dict[Opened, _Key | None] = {}  # with None for one that cannot be shared
        self._compiling: dict[_Key, anyio.Event] = {}

    async def compile(
        self,
        model: ModelData,
        options: CompileOptions,
        *,
        user: User,
        devices: list[DeviceWorkers],
        placement: AskPlacement | None,
        deadline: float,
        variant: object = None,
    ) -> tuple[Opened, int]:
        """Gives the model, and the number that it goes by for this `user`.

        With a `variant`, it may be a model that is open already. The variant stands for what `placement` will answer,
        since a callback cannot be compared.
        """
        key, number = None, next(self._numbers)
        if variant is not None and not (model.options.format and model.options.format.name == FUNCTION.name):
            settings = dataclasses.replace(  # without what programs that share a model may differ in
                options, samples=list(map(outline, options.samples)), may_run_code=True, keep=Keep.WHILE_USED
            )
            source, digest = await self._compiler.identify(model)
            key = digest, tokens.digest(settings, variant)
            while key in self._compiling:
                await self._compiling[key].wait()
            for same in (each for each, its in self._open.items() if its == key):
                runs_code = same.plan.header.whole is not None and same.plan.header.whole.runs_code
                if (options.may_run_code or not runs_code) and admit_program(user.program, same.ownership, devices):
                    await self._join(same, number, user, source)
                    return same, number
            self._compiling[key] = anyio.Event()
        try:
            opened = await self._open_anew(
                model, options, user=user, number=number, devices=devices, placement=placement, deadline=deadline
            )
        finally:
            if key:
                self._compiling.pop(key).set()
        if key is None or any(step.keeps_state for step in opened.plan.steps):
            self._open[opened] = None
        else:
            self._open[opened] = opened.digest, key[1]  # the file may have changed since it was identified
        return opened, number

    async def _join(self, opened: Opened, number: int, user: User, source: Source) -> None:
        """Its program finds it as it would after a compile of its own."""
        opened.users[number], opened.users.sources[number] = user, source
        if user.keep is Keep.ON_DEMAND:
            user.on_load(number, opened.loader.is_loaded)
            return
        opened.model.usage.unused.add(number)
        try:
            await self._residency.until_loaded(opened.ownership)
        except BaseException:
            self.release(opened, number)
            raise

    async def _open_anew(
        self,
        model: ModelData,
        options: CompileOptions,
        *,
        user: User,
        number: int,
        devices: list[DeviceWorkers],
        placement: AskPlacement | None,
        deadline: float,
    ) -> Opened:
        ownership, users = Ownership(user.program), Users()
        compiled, later = await self._compiler.compile(
            model,
            options,
            devices=devices,
            placement=placement,
            deadline=deadline,
            ownership=ownership,
            other_sources=users.sources.values(),
        )
        users.first_source = later.source
        opening = OpenModel(
            compiled.prepared,
            compiled.report,
            ownership=ownership,
            fallbacks=later.fallbacks,
            reconsider=later.reconsider,
            spread=later.spread,
            dispatcher=self._dispatcher,
            observer=self._observer,
            tasks=self._tasks,
            residency=self._residency,
            on_change=users.plan_changed,
        )
        try:
            await opening.replicas.fill(options.samples)
            opening.replicas.check_count()
            loader = Loader(
                opening,
                self._residency.step_sets_of(ownership),
                users=users,
                shelf=later.shelf,
                dispatcher=self._dispatcher,
                observer=self._observer,
                on_change=self._residency.poke,
            )
            users[number], opening.usage.priority = user, options.prepare.priority
            self._residency.add(ownership, loader)
        except BaseException:
            opening.close()
            raise
        if user.keep is not Keep.ON_DEMAND:
            opening.usage.unused.add(number)
        elif not loader.pinned():
            loader.unload(Unloaded.ON_DEMAND)
        return Opened(
            model=opening,
            loader=loader,
            plan=compiled.choice.plan,
            cautions=compiled.cautions,
            digest=compiled.digest,
            other_files=compiled.other_files,
            ownership=ownership,
            users=users,
        )

    def release(self, opened: Opened, number: int) -> None:
        del opened.users[number]
        opened.model.usage.unused.discard(number)
        opened.users.sources.pop(number, None)
        if opened.users:
            opened.ownership.programs = {user.program for user in opened.users.values()}
        elif opened in self._open:
            del self._open[opened]
            opened.model.close()

    def tidy(self) -> None:
        """To be called once a second."""
        for opened in self._open:
            opened.model.tidy()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[0].model.close()
