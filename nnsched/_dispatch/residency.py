"""Keeps all workers within their memory: which models are loaded, and which wait for room.

Their requests wait in the scheduler, like any that have no worker. A model here has the place of the first of them.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterable

import anyio

from nnsched._dispatch.loader import Loader, State, Unloaded, total
from nnsched._errors import ResourceExhaustedError
from nnsched._options import Priority
from nnsched._scheduling import eviction
from nnsched._scheduling.accounts import is_urgent
from nnsched._scheduling.eviction import Place, Sizes, Verdict, Want
from nnsched._scheduling.tuning import LATELY, REMEMBERED
from nnsched._supervision.device import DeviceFailedError, DeviceWorkers
from nnsched._supervision.memory import MemoryGauge
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.step_set import StepSet
from nnsched._supervision.worker_group import WorkerGroup

_SECONDS_BETWEEN_LOOKS = 0.005  # while any waits for room
_SECONDS_FOR_A_GAP = 0.1  # longer than a camera's frame takes; after that, urgent work is taken to leave none
_SECONDS_BETWEEN_IDLE_LOOKS = 0.05  # at the most, for an `unload_after` that is shorter than the usual second


@dataclasses.dataclass(eq=False)
class _Waiter:
    """A model to be loaded, or else a compile's step set. One that does not `insist` takes only room that is free."""

    place: Place
    loader: Loader | None = None
    step_set: StepSet | None = None
    insists: bool = True
    is_granted: anyio.Event = dataclasses.field(default_factory=anyio.Event)


class Residency:
    def __init__(
        self,
        gauge: MemoryGauge,
        devices: Iterable[DeviceWorkers],
        *,
        limit: int,
        unload_after: float,
        cores: int,
        is_writing: Callable[[], bool],
        is_crowded: Callable[[], bool],
    ) -> None:
        """`is_writing` says whether the cache has yet to get files that models hold.

        `is_crowded` says whether an urgent job is running, with no core to spare.
        """
        self._is_crowded, self._crowded_since = is_crowded, math.inf
        self.gauge, self._unload_after, self._cores, self._is_writing = gauge, unload_after, cores, is_writing
        self.limits: dict[str | None, int] = {None: limit}
        self._cards = [device for device in devices if device.card]
        for device in self._cards:
            if memory := device.description.memory:
                self.limits[device.card] = min(memory, self.limits.get(device.card, memory))
        self._step_sets: dict[Ownership, dict[StepSet, None]] = {}
        self._loaders: dict[Ownership, Loader] = {}
        self._waiters: dict[Loader | StepSet, _Waiter] = {}
        self._poked = anyio.Event()

    async def serve(self) -> None:
        idle = max(_SECONDS_BETWEEN_IDLE_LOOKS, self._unload_after / 4) if self._unload_after < 4 else math.inf
        while True:
            with anyio.move_on_after(_SECONDS_BETWEEN_LOOKS if self._waiters else idle) as waiting:
                await self._poked.wait()
            self._poked = anyio.Event()
            self._admit(time.monotonic())
            self._hurry_loads(time.monotonic())
            if waiting.cancelled_caught and idle < math.inf:
                self._unload_idle(time.monotonic())

    def poke(self) -> None:
        self._poked.set()

    def tidy(self) -> None:
        """To be called once a second, when the gauge is up to date."""
        now = time.monotonic()
        for step_set in self._all_step_sets():
            step_set.measure()
        self._unload_idle(now)
        self._shrink(now)
        for loader in self._loaders.values():
            loader.usage.tidy()
            if not self._is_writing() and loader not in self._waiters:
                loader.shelve()

    def in_use(self) -> int:
        return sum(step_set.resident_bytes() for step_set in self._all_step_sets())

    def has_spare(self, size: int) -> bool:
        return not self._waiters and self._free()[None] >= size

    # Models.

    def step_sets_of(self, ownership: Ownership) -> Collection[StepSet]:
        return self._step_sets.setdefault(ownership, {})

    def add(self, ownership: Ownership, loader: Loader) -> None:
        """It has been compiled. Raises `ResourceExhaustedError` if it has turned out too large."""
        for step_set in loader.step_sets:
            step_set.measure()
        if error := self._too_large(loader.model.name, total(each.least() for each in loader.step_sets), loader):
            raise error
        self._loaders[ownership] = loader
        self._shrink(time.monotonic())
        self.poke()

    def remove(self, ownership: Ownership) -> None:
        if loader := self._loaders.pop(ownership, None):
            self._waiters.pop(loader, None)
            loader.close()
        if not self._step_sets.get(ownership):
            self._step_sets.pop(ownership, None)

    def want(self, ownership: Ownership, *, insists: bool) -> None:
        """A request has come for a model that is not loaded."""
        loader = self._loaders.get(ownership)
        if loader and loader.state in (State.UNLOADING, State.UNLOADED):
            if loader not in self._waiters:
                place = Place(-loader.usage.priority, math.inf, time.monotonic())
                self._waiters[loader] = _Waiter(place, loader=loader, insists=False)
            self._waiters[loader].insists |= insists
        if loader and loader.state is not State.LOADED:
            self.poke()

    async def until_loaded(self, ownership: Ownership) -> None:
        while (loader := self._loaders.get(ownership)) and loader.state is not State.LOADED:
            self.want(ownership, insists=True)
            await loader.until_changed()

    # `Room`.

    def enter(self, step_set: StepSet) -> None:
        self._step_sets.setdefault(step_set.ownership, {})[step_set] = None

    def leave(self, step_set: StepSet) -> None:
        its = self._step_sets.get(step_set.ownership, {})
        its.pop(step_set, None)
        if not its and step_set.ownership not in self._loaders:
            self._step_sets.pop(step_set.ownership, None)

    async def make(self, step_set: StepSet, name: str) -> None:
        if error := self._too_large(name, step_set.least(), self._loaders.get(step_set.ownership)):
            raise error if step_set.device.is_cpu else DeviceFailedError(error, step_set.device.name)
        waiter = _Waiter(Place(-step_set.priority, math.inf, time.monotonic()), step_set=step_set)
        if not self._waiters and not _lacking(self._need_of(waiter), self._free()):
            step_set.has_room = True
            return
        self._waiters[step_set] = waiter
        self.poke()
        try:
            await waiter.is_granted.wait()
        finally:
            self._waiters.pop(step_set, None)

    def ask(self, group: WorkerGroup) -> None:
        step_set = group.steps
        if (loader := self._loaders.get(step_set.ownership)) is None:
            return
        if loader.state is State.LOADED:  # it belongs to a plan that was not serving
            step_set.wake(group, can_wait=False)
        else:
            loader.asked.setdefault(step_set, group)
            self.want(step_set.ownership, insists=True)

    def workers_that_fit(self, step_set: StepSet, most: int) -> int:
        """They take only room that is free. For the next time, models that have long been idle give theirs up."""
        if self._waiters:
            return 0
        free, now = self._free(), time.monotonic()
        for count in range(most, 0, -1):
            if not (lacking := _lacking(_less(step_set.claim(count), step_set.claim()), free)):
                return count
        idle = [each for each in self._candidates() if now - each.usage.last >= REMEMBERED and not each.kept()]
        self._unload_for(_background(now), lacking, idle, now)
        return 0

    # Deciding.

    def _admit(self, now: float) -> None:
        for waiter in self._waiters.values():
            if waiter.loader and (head := waiter.loader.head()):
                waiter.place, waiter.insists = head, True
        if self._waits_for_a_gap(now):
            return
        promised: Sizes = {}
        for key, waiter in sorted(self._waiters.items(), key=lambda each: each[1].place):
            if key not in self._waiters or (waiter.loader and waiter.loader.state is not State.UNLOADED):
                continue
            need = self._need_of(waiter)
            if not self._has_room_for(waiter, need, promised, now):
                is_next = now - waiter.place.since >= LATELY  # or smaller models might take its room for ever
                if key in self._waiters and (is_next or self._leaving()):
                    promised = total([promised, need])
            elif waiter.step_set:
                del self._waiters[key]
                waiter.step_set.has_room = True
                waiter.is_granted.set()
            elif waiter.loader and self._may_start(waiter.place):
                del self._waiters[key]
                waiter.loader.load(can_wait=self._can_wait(waiter.place, now))
            else:
                promised = total([promised, need])

    def _waits_for_a_gap(self, now: float) -> bool:
        """Between urgent jobs. A worker's end and a fork take a core for milliseconds, and cannot be paused."""
        if not (self._waiters and self._is_crowded()):
            self._crowded_since = math.inf
            return False
        self._crowded_since = min(self._crowded_since, now)
        is_gap_expected = now - self._crowded_since < _SECONDS_FOR_A_GAP
        return is_gap_expected and all(self._can_wait(each.place, now) for each in self._waiters.values())

    def _has_room_for(self, waiter: _Waiter, need: Sizes, promised: Sizes, now: float) -> bool:
        """If not, it sets about making some."""
        loader = waiter.loader
        if not _lacking(need, _less(self._free(), promised)) and not self._is_too_large(loader):
            return True
        if loader and not waiter.insists:
            del self._waiters[loader]
            return False
        if loader and (error := self._is_too_large(loader)):
            del self._waiters[loader]
            loader.fail(error)
            return False
        self._shed()
        lacking = _lacking(need, total([_less(self._free(), promised), self._leaving()]))
        if not lacking:
            return False
        want = Want(
            place=waiter.place,
            reload=loader.usage.reload if loader else 0.0,
            is_tight=loader is not None and loader.is_tight,
            is_compile=loader is None,
        )
        verdict = self._unload_for(want, lacking, self._candidates(), now)
        # What is left is with compiles that wait too. One of them has to go first, and nothing better is to be had.
        return verdict is Verdict.NO_ROOM and not promised and not self._is_in_flux()

    def _unload_for(self, want: Want, lacking: Sizes, loaders: list[Loader], now: float) -> Verdict:
        chosen = eviction.choose(want, lacking, [each.as_loaded() for each in loaders], now)
        if isinstance(chosen, Verdict):
            return chosen
        for place in chosen:
            loaders[place].unload(Unloaded.ROOM)
        return Verdict.WAIT

    def _unload_idle(self, now: float) -> None:
        for loader in self._candidates():
            if now - max(loader.usage.last, loader.usage.loaded_at) >= self._unload_after and not loader.kept():
                loader.unload(Unloaded.IDLE)

    def _shrink(self, now: float) -> None:
        """Workers may have grown by more than was expected. The model that was used last stays, or none could run."""
        if self._waiters or not _lacking({}, total([self._free(), self._leaving()])):
            return
        self._shed()
        if lacking := _lacking({}, total([self._free(), self._leaving()])):
            others = sorted(self._candidates(), key=lambda each: max(each.usage.last, each.usage.loaded_at))[:-1]
            others = [each for each in others if not each.is_tight]
            most = total(step_set.claim() for each in others for step_set in each.step_sets)
            lacking = {where: min(size, most[where]) for where, size in lacking.items() if most.get(where)}
            self._unload_for(_background(now - REMEMBERED), lacking, others, now)

    def _hurry_loads(self, now: float) -> None:
        for loader in self._loaders.values():
            head = loader.head() if loader.state is State.LOADING and loader.can_wait else None
            if head and not self._can_wait(head, now):
                loader.hurry()

    def _shed(self) -> None:
        for step_set in self._all_step_sets():
            if not step_set.is_asleep:
                step_set.shed()

    def _may_start(self, place: Place) -> bool:
        """Each load takes a core."""
        loading = sum(each.state is State.LOADING for each in self._loaders.values())
        return loading < self._cores or is_urgent(-place.negated_priority, place.deadline < math.inf)

    def _can_wait(self, place: Place, now: float) -> bool:
        """Whether the load is to keep out of the way of urgent jobs."""
        priority, usages = -place.negated_priority, (each.usage for each in self._loaders.values())
        is_outranked = any(each.priority > priority and now - each.last < LATELY for each in usages)
        return is_outranked or not is_urgent(priority, place.deadline < math.inf)

    # Sums.

    def _all_step_sets(self) -> list[StepSet]:
        return [step_set for its in list(self._step_sets.values()) for step_set in list(its)]

    def _candidates(self) -> list[Loader]:
        loaded = (each for each in self._loaders.values() if each.state is State.LOADED)
        return [each for each in loaded if not each.is_compiling and not each.pinned()]

    def _free(self) -> dict[str | None, int]:
        claims = (each.claim() for each in self._all_step_sets() if each.has_room)
        return _less(self.limits, total([*claims, *self._being_freed()]))

    def _leaving(self) -> Sizes:
        unloading = (each for each in self._loaders.values() if each.state is State.UNLOADING)
        return total([*(step_set.claim() for each in unloading for step_set in each.step_sets), *self._being_freed()])

    def _being_freed(self) -> list[Sizes]:
        return [{device.card: size} for device in self._cards if (size := device.bytes_being_freed())]

    def _pinned(self, beside: Loader | None, *, with_tight: bool = False) -> Sizes:
        loaded = (each for each in self._loaders.values() if each.state is State.LOADED and each is not beside)
        staying = (each for each in loaded if each.pinned() or (with_tight and each.is_tight))
        return total(step_set.claim() for each in staying for step_set in each.step_sets)

    def _need_of(self, waiter: _Waiter) -> Sizes:
        """It is no more than could be had. An estimate may be too high, and is no reason to refuse."""
        if waiter.step_set:
            step_set = waiter.step_set
            is_further = step_set.count > 0 or not step_set.has_room
            need = _less(step_set.claim(1), step_set.claim()) if is_further else dict.fromkeys(step_set.claim(), 0)
        else:
            assert waiter.loader is not None
            need = total(each.footprint.of(1) for each in waiter.loader.to_wake())
        most = _less(self.limits, self._pinned(waiter.loader, with_tight=waiter.loader is None))
        return {where: min(size, most[where]) for where, size in need.items()}

    def _is_too_large(self, loader: Loader | None) -> ResourceExhaustedError | None:
        if loader is None:
            return None
        return self._too_large(loader.model.name, total(each.least() for each in loader.to_wake()), loader)

    def _too_large(self, name: str, least: Sizes, loader: Loader | None) -> ResourceExhaustedError | None:
        pinned = self._pinned(loader)
        for where in _lacking(least, _less(self.limits, pinned)).keys() & least.keys():
            whose = "model_memory is" if where is None else f"the memory of {where!r} is"
            beside = (
                f", of which models that cannot be unloaded take {_bytes(pinned[where])}" if where in pinned else ""
            )
            return ResourceExhaustedError(
                f"{name} needs {_bytes(least[where])}, and {whose} {_bytes(self.limits[where])}{beside}"
            )
        return None

    def _is_in_flux(self) -> bool:
        """Whether some memory is with a load or a compile that needs no more to finish."""
        waiting = {waiter.step_set.ownership for waiter in self._waiters.values() if waiter.step_set}
        for ownership, step_sets in self._step_sets.items():
            loader = self._loaders.get(ownership)
            is_compiling = loader is None or loader.is_compiling
            if is_compiling and ownership not in waiting and any(each.has_room for each in step_sets):
                return True
        return any(each.state in (State.LOADING, State.UNLOADING) for each in self._loaders.values())


def _background(since: float) -> Want:
    return Want(place=Place(-Priority.LOW, math.inf, since), reload=0.0, is_compile=True)


def _less(sizes: Sizes, other: Sizes) -> dict[str | None, int]:
    return {where: size - other.get(where, 0) for where, size in sizes.items()}


def _lacking(need: Sizes, free: Sizes) -> dict[str | None, int]:
    """With nothing needed, it is by how much each place is over its limit."""
    places = need or free
    return {where: short for where in places if (short := need.get(where, 0) - free[where]) > 0}


def _bytes(size: int) -> str:
    return f"{size:,} bytes" if size < 10_000_000 else f"{size / 1e6:,.0f} MB"
