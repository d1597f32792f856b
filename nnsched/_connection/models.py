"""A runtime's open models. A server's programs that compile the same one in the same way share it."""

import dataclasses
import itertools
from collections.abc import Callable

import anyio

from nnsched._compiling.compiler import Compiler
from nnsched._compiling.samples import outline
from nnsched._compiling.sharing import Sharing
from nnsched._dispatch.backlog import Backlogs
from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.model import OpenModel
from nnsched._loop import Tasks
from nnsched._observing.observer import Observer
from nnsched._planning import tokens
from nnsched._planning.plan import Plan
from nnsched._planning.report import PlanReport
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.memory import MemoryGauge

OnChange = Callable[[int, PlanReport], None]
_Key = tuple[bytes, bytes]  # digests of the model, and of how it was compiled


@dataclasses.dataclass(frozen=True, eq=False)
class Opened:
    """`users` has the number that it goes by for each, with what is to hear of changes to its plan."""

    model: OpenModel
    plan: Plan
    cautions: list[str]
    digest: bytes
    users: dict[int, OnChange]


class OpenModels:
    def __init__(
        self,
        *,
        compiler: Compiler,
        sharing: Sharing,
        gauge: MemoryGauge,
        dispatcher: Dispatcher,
        observer: Observer,
        tasks: Tasks,
    ) -> None:
        self._compiler, self._sharing, self._gauge = compiler, sharing, gauge
        self._dispatcher, self._observer, self._tasks = dispatcher, observer, tasks
        self._backlogs, self._numbers = Backlogs(), itertools.count()
        self._open: dict[Opened, _Key | None] = {}
        self._compiling: dict[_Key, anyio.Event] = {}

    async def compile(
        self,
        model: ModelData,
        options: CompileOptions,
        *,
        devices: list[DeviceWorkers],
        placement: AskPlacement | None,
        deadline: float,
        variant: object = None,
    ) -> Opened:
        """With a `variant`, which stands for the placement, it may be one that is open. `use` it at once."""
        key = None
        if variant is not None:
            settings = dataclasses.replace(options, samples=list(map(outline, options.samples)))
            key = await self._compiler.identify(model), tokens.digest(settings, variant)
            while key in self._compiling:
                await self._compiling[key].wait()
            if same := next((each for each, its in self._open.items() if its == key), None):
                return same
            self._compiling[key] = anyio.Event()
        try:
            compiled, fallbacks, reconsider = await self._compiler.compile(
                model, options, devices=devices, placement=placement, deadline=deadline
            )
        finally:
            if key:
                self._compiling.pop(key).set()

        users: dict[int, OnChange] = {}

        def tell_users(report: PlanReport) -> None:
            for number, on_change in users.items():
                on_change(number, report)

        opening = OpenModel(
            compiled.plans,
            compiled.report,
            fallbacks=fallbacks,
            reconsider=reconsider,
            build_twin=self._sharing.twin_builder(compiled.plans, options, self._gauge),
            backlogs=self._backlogs,
            dispatcher=self._dispatcher,
            observer=self._observer,
            tasks=self._tasks,
            on_change=tell_users,
        )
        opened = Opened(opening, compiled.choice.plans[0], compiled.cautions, compiled.digest, users)
        self._open[opened] = key and (compiled.digest, key[1])  # the file may have changed since it was identified
        return opened

    def use(self, opened: Opened, on_change: OnChange) -> int:
        opened.users[number := next(self._numbers)] = on_change
        return number

    def release(self, opened: Opened, number: int) -> None:
        del opened.users[number]
        if opened.users:
            opened.model.drop_spare_memory()  # which may be that user's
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
