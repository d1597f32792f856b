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
from nnsched._dispatch.model import OpenModel
from nnsched._graph import FUNCTION
from nnsched._loop import Tasks
from nnsched._observing.observer import Observer
from nnsched._planning import tokens
from nnsched._planning.plan import Plan
from nnsched._planning.report import PlanReport
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData
from nnsched._supervision.device import DeviceWorkers, admit_program
from nnsched._supervision.ownership import Owner, Ownership

OnChange = Callable[[int, PlanReport], None]
_Key = tuple[bytes, bytes]  # digests of the model, and of how it was compiled


class User(NamedTuple):
    """`on_change` is to hear of changes to the model's plan."""

    program: Owner
    on_change: OnChange


@dataclasses.dataclass(frozen=True, eq=False)
class Opened:
    """`users` is by the number that it goes by for each. `sources` has the files that all but the first came with."""

    model: OpenModel
    plan: Plan
    cautions: list[str]
    digest: bytes
    ownership: Ownership
    users: dict[int, User]
    sources: dict[int, Source]


class OpenModels:
    def __init__(self, *, compiler: Compiler, dispatcher: Dispatcher, observer: Observer, tasks: Tasks) -> None:
        self._compiler, self._dispatcher, self._observer, self._tasks = compiler, dispatcher, observer, tasks
        self._numbers = itertools.count()
        self._open: dict[Opened, _Key | None] = {}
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
        """Also gives its number. With a `variant`, which stands for the placement, it may be one that is open."""
        key, number = None, next(self._numbers)
        if variant is not None and not (model.options.format and model.options.format.name == FUNCTION.name):
            settings = dataclasses.replace(options, samples=list(map(outline, options.samples)), may_run_code=True)
            source, digest = await self._compiler.identify(model)
            key = digest, tokens.digest(settings, variant)
            while key in self._compiling:
                await self._compiling[key].wait()
            for same in (each for each, its in self._open.items() if its == key):
                runs_code = same.plan.header.whole is not None and same.plan.header.whole.runs_code
                if (options.may_run_code or not runs_code) and admit_program(user.program, same.ownership, devices):
                    same.users[number], same.sources[number] = user, source
                    return same, number
            self._compiling[key] = anyio.Event()
        try:
            opened = await self._open_anew(
                model, options, user=user, devices=devices, placement=placement, deadline=deadline
            )
        finally:
            if key:
                self._compiling.pop(key).set()
        opened.users[number] = user
        if any(step.keeps_state for step in opened.plan.steps):
            key = None
        self._open[opened] = key and (opened.digest, key[1])  # the file may have changed since it was identified
        return opened, number

    async def _open_anew(
        self,
        model: ModelData,
        options: CompileOptions,
        *,
        user: User,
        devices: list[DeviceWorkers],
        placement: AskPlacement | None,
        deadline: float,
    ) -> Opened:
        ownership, users, sources = Ownership(user.program), dict[int, User](), dict[int, Source]()
        compiled, later = await self._compiler.compile(
            model,
            options,
            devices=devices,
            placement=placement,
            deadline=deadline,
            ownership=ownership,
            other_sources=sources.values(),
        )

        def tell_users(report: PlanReport) -> None:
            for its_number, each in users.items():
                each.on_change(its_number, report)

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
            on_change=tell_users,
        )
        try:
            await opening.replicas.fill(options.samples)
            opening.replicas.check_count()
        except BaseException:
            opening.close()
            raise
        return Opened(opening, compiled.choice.plan, compiled.cautions, compiled.digest, ownership, users, sources)

    def release(self, opened: Opened, number: int) -> None:
        del opened.users[number]
        opened.sources.pop(number, None)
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
