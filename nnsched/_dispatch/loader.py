"""Unloads one model, and loads it again. Its plans, its estimates and its callers notice nothing but the time."""

import contextlib
import enum
import functools
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import Any, Protocol

import anyio

from nnsched._dispatch.dispatcher import Dispatcher
from nnsched._dispatch.execution import Rescuer
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import ClosedError, Error, duplicate
from nnsched._loop import in_thread
from nnsched._observing.observer import Observer
from nnsched._options import Keep
from nnsched._os.descriptors import Descriptor
from nnsched._os.held import descriptors
from nnsched._os.shelf import Shelf, are_put_away
from nnsched._scheduling import eviction
from nnsched._supervision.step_set import StepSet
from nnsched._supervision.worker_group import WorkerGroup

_SECONDS_BETWEEN_LOOKS = 0.002  # at jobs that have yet to end


class State(enum.Enum):
    LOADED = enum.auto()
    UNLOADING = enum.auto()
    UNLOADED = enum.auto()
    LOADING = enum.auto()


class Kept(enum.StrEnum):
    """Why a model stays loaded. The first three *pin* it: it does not even make room for another."""

    ASKED = "keep_loaded"
    STATE = "state"
    BUFFER = "device buffer"
    IN_USE = "in use"
    DEADLINES = "deadlines"
    UNUSED = "not used yet"


class Unloaded(enum.StrEnum):
    """Why."""

    IDLE = "idle"
    ROOM = "memory"
    ON_DEMAND = "not needed yet"


class LoadableModel(Rescuer, Protocol):
    name: str
    plan: PreparedPlan

    def all_plans(self) -> list[PreparedPlan]: ...
    def drop_spare_plans(self) -> None: ...
    def start(self, work: Callable[[], Awaitable[None]]) -> None: ...


class Users(Protocol):
    """The programs that have a model open."""

    @property
    def keep(self) -> Keep: ...
    def __iter__(self) -> Iterator[int]: ...
    def source_files(self) -> list[Descriptor]: ...
    def load_changed(self, is_loaded: bool) -> None: ...


class Loader:
    def __init__(
        self,
        model: LoadableModel,
        step_sets: Collection[StepSet],
        *,
        users: Users,
        shelf: Shelf,
        dispatcher: Dispatcher,
        observer: Observer,
        on_change: Callable[[], None],
    ) -> None:
        """`step_sets` has all that the model has at any time."""
        self.model, self.usage, self.step_sets, self.state = model, model.usage, step_sets, State.LOADED
        self.asked: dict[StepSet, WorkerGroup] = {}  # the width at which the scheduler wants each
        self.has_had_buffer = False
        self.can_wait = False  # whether its load keeps out of the way of urgent jobs
        self._users, self._shelf, self._dispatcher, self._on_change = users, shelf, dispatcher, on_change
        self._work_when_loaded, self._is_shelving = 0.0, False
        self._observer, self._changed = observer, anyio.Event()
        self._failure: Error | None = None
        self.usage.first_load = max(each.preparer.first_seconds for each in step_sets) if step_sets else 0.0

    @property
    def is_loaded(self) -> bool:
        return self.state in (State.LOADED, State.UNLOADING)

    @property
    def is_compiling(self) -> bool:
        """A fallback, a replica or a check."""
        return self._shelf.users > 0

    @property
    def is_tight(self) -> bool:
        # Off the CPU, its loads so far may have found a worker there, which will be gone when the device is idle.
        start = max((each.device.seconds_to_start for each in self.step_sets if not each.device.is_cpu), default=0.0)
        return self.usage.is_tight(start + self.model.plan.seconds_a_run)

    def pinned(self) -> Kept | None:
        if self._users.keep is Keep.ALWAYS:
            return Kept.ASKED
        if any(step.keeps_state or step.is_seeded for step in self.model.plan.plan.steps):
            return Kept.STATE
        if self.has_had_buffer and any(worker.buffers for each in self.step_sets for worker in each.workers):
            return Kept.BUFFER
        return None

    def kept(self) -> Kept | None:
        """Why idleness does not unload it."""
        if pinned := self.pinned():
            return pinned
        if self.is_compiling or any(each.users for each in self.model.all_plans()) or self._has_jobs():
            return Kept.IN_USE
        if self.is_tight:
            return Kept.DEADLINES
        return Kept.UNUSED if self.usage.unused else None

    def report(self, now: float) -> dict[str, Any]:
        kept = self.kept() if self.state is State.LOADED else None
        return self.usage.report(now, is_loaded=self.is_loaded, kept=kept and kept.value)

    def head(self) -> eviction.Place | None:
        return eviction.first_place(each.scheduled for each in self.model.all_plans() if each.users)

    def as_loaded(self) -> eviction.Loaded:
        usage = self.usage
        return eviction.Loaded(
            sizes=total(each.claim() for each in self.step_sets),
            head=self.head(),
            priority=usage.priority,
            is_tight=self.is_tight,
            rate=usage.rate,
            reload=usage.reload,
            loaded_at=usage.loaded_at,
            last_use=max(usage.last, usage.loaded_at),
            has_served=self._work() != self._work_when_loaded,
        )

    def to_wake(self) -> list[StepSet]:
        """Those of its other plans wake only if a request asks for them."""
        serving = self.model.plan
        usual = [step_set for each in (serving, *serving.replicas.values()) for step_set in each.step_sets.values()]
        return list(dict.fromkeys([*usual, *(each for each in self.asked if each in self.step_sets)]))

    def load(self, *, can_wait: bool) -> None:
        """It has been given the room."""
        began, waking = time.monotonic(), self.to_wake()
        self.state, self._failure, self.can_wait = State.LOADING, None, can_wait
        for step_set in waking:
            step_set.has_room = True
        for prepared in self.model.all_plans():
            prepared.scheduled.load_began = began

        async def load() -> None:
            if are_put_away(files := self._step_files()):
                try:
                    await in_thread(self._shelf.take_out, files)
                except Error as error:
                    self.state = State.UNLOADED
                    self.fail(error)
                    return
            for step_set in (woken := self.to_wake()):
                step_set.wake(self.asked.pop(step_set, step_set.first), can_wait=self.can_wait)
            for step_set in woken:
                await step_set.has_settled.wait()
            self._work_when_loaded = self._work()
            self.usage.note_loaded(began, time.monotonic(), has_failed=any(each.failure for each in woken))
            self._become(State.LOADED)
            for step_set, group in list(self.asked.items()):
                step_set.wake(self.asked.pop(step_set, group), can_wait=self.can_wait)
            self._observer.model_loaded(self._users, self.model.name, start=began, end=self.usage.loaded_at)

        self.model.start(load)

    def hurry(self) -> None:
        """A more urgent request has come since its load began."""
        self.can_wait = False
        for lane in {lane for each in self.step_sets for group in each.groups for lane in group.lanes}:
            lane.hurry()

    def unload(self, reason: Unloaded) -> None:
        """Any job that it has is left to end."""
        self.state = State.UNLOADING
        self.usage.note_unloading(time.monotonic())

        async def unload() -> None:
            self.model.drop_spare_plans()
            self._tell_scheduler(self.usage.least_reload)
            # A job that fails meanwhile may have a fallback compiled, which stays.
            step_sets = [each for each in self.step_sets if each.request and not each.is_asleep]
            for step_set in step_sets:
                step_set.fall_asleep()
            while self._has_jobs():
                await anyio.sleep(_SECONDS_BETWEEN_LOOKS)
            for step_set in step_sets:
                await step_set.let_go()
            self._become(State.UNLOADED)
            self._observer.model_unloaded(self._users, self.model.name, reason=reason.value)

        self.model.start(unload)

    def fail(self, error: Error) -> None:
        """It cannot be loaded for the requests that it has now."""
        self._failure, self.asked = error, {}
        self._dispatcher.stop_all(self.model, error)
        for step_set in list(self.step_sets):
            step_set.has_room = False
            for group in step_set.groups:  # so that the scheduler asks again for the next
                group.announce()
        self._become(State.UNLOADED)

    async def until_changed(self) -> None:
        await self._changed.wait()
        if self._failure:
            raise duplicate(self._failure)

    def close(self) -> None:
        self._failure = ClosedError(f"{self.model.name} is closed")
        self._changed.set()

    def shelve(self) -> None:
        """If it is unloaded, and holds more descriptors than it need."""
        if not self._needs_no_files() or self._is_shelving:
            return
        if files := self._shelf.surplus(self._step_files(), self._users.source_files()):
            self._is_shelving = True
            self.model.start(functools.partial(self._shelve, files))

    async def _shelve(self, files: list[Descriptor]) -> None:
        with contextlib.suppress(OSError, Error):  # then it keeps its descriptors, and does not try again
            await in_thread(self._shelf.copy, files)
            for file in files if self._needs_no_files() else ():
                file.close()
            self._is_shelving = False

    def _needs_no_files(self) -> bool:
        return self.state is State.UNLOADED and not self.is_compiling and all(each.is_asleep for each in self.step_sets)

    def _become(self, state: State) -> None:
        self.state = state
        self._tell_scheduler(0.0 if state is State.LOADED else self.usage.least_reload)
        self._users.load_changed(self.is_loaded)
        changed, self._changed = self._changed, anyio.Event()
        changed.set()
        self._on_change()

    def _tell_scheduler(self, load_takes: float) -> None:
        for prepared in self.model.all_plans():
            prepared.scheduled.load_takes, prepared.scheduled.load_began = load_takes, math.inf
            prepared.scheduled.loaded_at = self.usage.loaded_at if self.state is State.LOADED else math.inf

    def _step_files(self) -> list[Descriptor]:
        return descriptors(file for step_set in self.step_sets for file in step_set.files)

    def _has_jobs(self) -> bool:
        return self._dispatcher.jobs.has_jobs({group.number for each in self.step_sets for group in each.groups})

    def _work(self) -> float:
        return sum(each.scheduled.total for each in self.model.all_plans())


def total(all_sizes: Iterable[eviction.Sizes]) -> dict[str | None, int]:
    sums: dict[str | None, int] = {}
    for sizes in all_sizes:
        for where, size in sizes.items():
            sums[where] = sums.get(where, 0) + size
    return sums
