"""The steps that one plan has on one device at one width, and the workers that hold them."""

import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence

import anyio
import msgspec

from nnsched._errors import DeviceLostError, Error, ResourceExhaustedError, duplicate
from nnsched._graph import Interface
from nnsched._loop import LateScope
from nnsched._options import Priority
from nnsched._os import machine
from nnsched._os.descriptors import Descriptor
from nnsched._os.held import HeldFile, descriptors
from nnsched._protocol import messages, to_worker
from nnsched._scheduling.events import WorkersChanged
from nnsched._scheduling.plan import Holders
from nnsched._supervision.backoff import RestartBackoff
from nnsched._supervision.device import DeviceFailedError, DeviceWorkers
from nnsched._supervision.lane import Lane
from nnsched._supervision.memory import MemoryGauge
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.worker import Worker

# For how many seconds without a job a further worker stays: while the others have none either, and while they have.
_STAYS_IF_IDLE, _STAYS_IF_BUSY = 10, 60
# One that is slow to load stays for so many times that, within a limit, or bursts would spend the cores on loading.
_STAYS_FOR_LOADS, _STAYS_AT_MOST = 20, 120
_SECONDS_BEFORE_GROWING_AGAIN = 10
_MOST_MEMORY = 1 / 4  # of the machine's, for the workers of one model that run side by side


class StepSet:
    """One worker holds them, in the `home` lane, and is replaced if it dies. More are added when the scheduler asks.

    One that comes from `at_width` has no home, and no worker until it is asked for one. Workers know each by its
    `number`.
    """

    _numbers = itertools.count()
    request: to_worker.Prepare
    files: Sequence[HeldFile] = ()
    home: Lane | None = None
    least_workers = 1  # of one that has a home
    # Of a whole model.
    interface: Interface | None = None
    streams: Sequence[Descriptor] = ()
    seconds_to_load = 0.0
    fruitless_stops = 0  # how often a job has been stopped in a worker that had yet to finish one

    def __init__(
        self, device: DeviceWorkers, ownership: Ownership, *, priority: Priority, most_workers: int, gauge: MemoryGauge
    ) -> None:
        self.number, self.device, self.ownership = next(self._numbers), device, ownership
        self.holders = Holders(self.number)
        self.failure: Error | None = None  # why no worker is to be expected soon
        self._priority, self.most_workers, self._gauge = priority, most_workers, gauge
        self._held: dict[Lane, Worker] = {}
        self._keepers: dict[Lane, LateScope] = {}
        self._replaces: dict[Lane, Lane] = {}  # by the lane whose worker is on its way
        self._draining: set[Lane] = set()  # they have been replaced, and get no more jobs
        self._backoff = RestartBackoff()
        self._wanted = anyio.Event()
        self._seconds_until_it_may_grow = 0
        self._is_loaded = False
        self._family = [self]  # of all widths, with the one that has a home first
        self._threads: Mapping[int, int] = {}  # by step, if they are not the plan's

    @property
    def can_change_workers(self) -> bool:
        """Whether a second worker could take over from the first, cheaply and unnoticed."""
        return self.device.is_cpu and self.most_workers > 1 and self.is_alone

    @property
    def is_alone(self) -> bool:
        """In its home."""
        return self.home is not None and len(self.home.users) == 1

    def find_home(self, *, on_trial: bool) -> None:
        self.home = self.device.first_lane(self, self.ownership, self._priority, on_trial=on_trial)

    def at_width(self, threads: Mapping[int, int], *, most_workers: int) -> "StepSet":
        """These steps, each on so many threads, from the same files. It is loaded and closed with this one."""
        other = StepSet(
            self.device, self.ownership, priority=self._priority, most_workers=most_workers, gauge=self._gauge
        )
        self._family.append(other)
        other._family, other._threads = self._family, threads
        return other

    @property
    def has_job(self) -> bool:
        return any(worker.process.has_job for each in self._family for worker in each.workers)

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in list(self._held.values()) if not worker.is_doomed]

    @property
    def is_damaged(self) -> bool:
        """Whether another program has written to its files, so that it has to be compiled again."""
        return any(file.is_damaged for file in self.files)

    def resident_bytes(self) -> int:
        """At all widths. A worker that models share counts for each in equal parts."""
        held = (pair for each in self._family for pair in each._held.items())  # noqa: SLF001
        return sum(self._gauge.of(worker.process.pid) // len(lane.users) for lane, worker in held)

    async def save(self, request: to_worker.Prepare, files: Sequence[Descriptor]) -> None:
        """Compile into cache files. On the CPU that gets a worker of its own, which takes the leftovers with it."""
        assert self.home is not None
        user, lane = object(), self.home
        if self.device.is_cpu:
            lane = self.device.any_lane(user, self.ownership, self._priority)
        try:
            await self._prepare_first(lane, request, files)
        finally:
            self.device.leave(user, lane)

    async def load_source(self, request: to_worker.Prepare, file: Descriptor) -> None:
        """Ahead of `load`, in the same worker."""
        assert self.home is not None
        await self._prepare(self.home, request, [file], can_wait=self.ownership.can_wait)

    async def load(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        self.keep(await self.load_first(request, held), request, held)

    async def load_first(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> Worker:
        assert self.home is not None
        if self.home in self._keepers:  # it is loaded anew, as another device has failed at its part
            self._keepers.pop(self.home).cancel()
        return await self._prepare_first(self.home, request, descriptors(held))

    def keep(self, worker: Worker, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        """Later workers get only what has succeeded in the first: a crash would repeat for ever."""
        assert self.home is not None
        request = msgspec.structs.replace(request, options=msgspec.structs.replace(request.options, deadline=math.inf))
        self._held[self.home] = worker
        self.device.add_tenant(self)
        for each in self._family:
            each.take_files(request, held)
        self._start_keeping(self.home)

    async def load_instances(self) -> None:
        """Up to `least_workers`. One at a time, as a constructor may fetch files that the next then finds."""
        while len(self._keepers) < self.least_workers:
            lane = self.device.further_lane(self, self.ownership, self._priority, taken=self._lanes)
            if lane is None:
                raise ResourceExhaustedError(f"device {self.device.name!r} allows only {len(self._keepers)} instances")
            self._keepers[lane] = LateScope()  # so that `close` finds it
            self._held[lane] = await self._prepare_first(lane, self.request, descriptors(self.files))
            self._start_keeping(lane)
            self._announce()

    def move_to(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        """The same steps, from other files. Each worker serves until a new one has loaded those."""
        for each in self._family if self._is_loaded else ():
            each.take_files(request, held)
            each.replace_workers()

    def replace_workers(self) -> None:
        for old in [lane for lane in self._keepers if len(lane.users) == 1]:
            if new := self.device.further_lane(self, self.ownership, self._priority, taken=self._lanes):
                self._replaces[new] = old
                self._start_keeping(new, can_wait=True)

    def _take_over(self, lane: Lane) -> None:
        old = self._replaces.pop(lane, None)
        if old is None or old not in self._keepers:
            return
        if old is self.home:
            self.home, lane.is_home, old.is_home = lane, True, False
        self._keepers.pop(old).cancel()
        self._held.pop(old, None)
        self._draining.add(old)
        self._leave_drained()

    def _leave_drained(self) -> None:
        for lane in list(self._draining):
            worker = lane.worker.running
            if worker is None or (worker.process.seconds_idle and not worker.process.has_job):
                self._leave(lane)

    def take_files(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        replace = msgspec.structs.replace
        steps = {
            number: replace(step, threads=self._threads.get(number, step.threads))
            for number, step in request.steps.items()
        }
        self.request, self.files, self._is_loaded = replace(request, model=self.number, steps=steps), held, True
        self._announce()

    def add_workers(self, count: int, priority: Priority, *, can_wait: bool) -> None:
        """Jobs of this priority have their cores, and no worker. Those that are on their way count."""
        self._wanted.set()
        coming = len(self._keepers) - len(self.workers)
        count = min(count - coming, self.most_workers - len(self._keepers)) if self._can_grow() else 0
        if count > 0 and not (count := min(count, self._workers_that_fit())):
            self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN
        for _ in range(count):
            if lane := self.device.further_lane(self, self.ownership, priority, taken=self._lanes):
                self._start_keeping(lane, can_wait=can_wait)
            else:
                self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN
        if self._is_loaded and len(self._keepers) == len(self.workers):
            self._announce()

    def _workers_that_fit(self) -> int:
        """One for each priority always does."""
        workers = [worker for each in self._family for worker in each.workers]
        size = max((self._gauge.of(worker.process.pid) for worker in workers), default=0)
        room = int(machine.usable_memory() * _MOST_MEMORY // max(1, size)) - len(workers)
        return max(0, room, max(len(Priority), self.least_workers) - len(self._keepers) if self.home else 0)

    def close(self) -> None:
        if self.home:
            self.device.remove_tenant(self)
            for other in self._family[1:]:
                other.close()
        self.failure, self.files, self.streams, self._is_loaded = None, (), (), False
        for lane in {*filter(None, [self.home]), *self._lanes}:
            self._leave(lane)
        self._announce()

    def tidy(self) -> None:
        """To be called once a second, for the one that has a home."""
        if len(self._keepers) < self.least_workers:
            self.add_workers(self.least_workers, self._priority, can_wait=True)
        idle = min((worker.process.seconds_idle for each in self._family for worker in each.workers), default=0)
        for each in self._family:
            is_brief = each is not self or (self.device.is_cpu and idle >= _STAYS_IF_IDLE)
            each.dismiss_idle_workers(_STAYS_IF_IDLE if is_brief else _STAYS_IF_BUSY)

    def dismiss_idle_workers(self, seconds: float) -> None:
        seconds = max(seconds, min(_STAYS_FOR_LOADS * self.seconds_to_load, _STAYS_AT_MOST))
        self._leave_drained()
        if self._seconds_until_it_may_grow:
            self._seconds_until_it_may_grow -= 1
            self._announce()
        for lane, worker in list(self._held.items()):
            is_last = self.home is not None and len(self._held) <= self.least_workers
            if (
                lane is not self.home
                and not is_last
                and worker.process.seconds_idle >= seconds
                and not worker.process.has_job
            ):
                self._leave(lane)
                self._announce()

    async def _prepare_first(self, lane: Lane, request: to_worker.Prepare, files: Sequence[Descriptor]) -> Worker:
        can_wait = self.ownership.can_wait
        if failure := self.device.failure_for(self.ownership.programs):
            raise DeviceFailedError(duplicate(failure), self.device.name, list(request.steps))
        try:
            return await self._prepare(lane, request, files, can_wait=can_wait)
        except DeviceFailedError:
            # A worker may be killed for reasons of its own, so the model is blamed only the second time.
            if lane.worker.running:
                raise
        return await self._prepare(lane, request, files, can_wait=can_wait)

    async def _prepare(
        self, lane: Lane, request: to_worker.Prepare, files: Sequence[Descriptor], *, can_wait: bool
    ) -> Worker:
        step = None
        try:
            worker = await lane.ready(can_wait=can_wait)
            await anyio.lowlevel.checkpoint_if_cancelled()
            with self.device.listener.errand(worker.process, can_wait=can_wait):
                start, call = time.monotonic(), worker.prepare(request, [*files, *self.streams])
                step = await call.failed_step()
                if request.whole:
                    self._check((await call.result(to_worker.Loaded)).interface)
                    self.seconds_to_load = time.monotonic() - start
                else:
                    await call.result(messages.Ok)
        except (DeviceLostError, ResourceExhaustedError) as error:
            if step is None and isinstance(error, ResourceExhaustedError):  # no other device would fare better
                raise
            steps = list(request.steps) if step is None else [step]
            is_refusal = step is not None and isinstance(error, DeviceLostError)
            raise DeviceFailedError(error, self.device.name, steps, is_refusal=is_refusal) from None
        return worker

    def _check(self, interface: Interface) -> None:
        first = self._family[0].interface = self._family[0].interface or interface
        if (first.inputs, first.outputs) != (interface.inputs, interface.outputs):
            raise DeviceLostError(f"device {self.device.name!r} has loaded it again, with other inputs or outputs")

    def _start_keeping(self, lane: Lane, *, can_wait: bool = False) -> None:
        scope = self._keepers[lane] = LateScope()
        self.device.tasks.start(functools.partial(self._keep, lane, scope, can_wait=can_wait))

    async def _keep(self, lane: Lane, scope: LateScope, *, can_wait: bool) -> None:
        # A cancellation takes effect only at the next real wait, which may be after a message has been sent.
        with scope.open():
            while not scope.cancel_called:
                try:
                    error = await self._hold_until_lost(lane, can_wait=can_wait)
                except Error as failure:
                    error = failure.cause if isinstance(failure, DeviceFailedError) else failure
                    self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN if self._held else 0
                    self._backoff.failed_to_start()
                if scope.cancel_called:
                    return
                if not self.home:  # its loss may be for want of memory, and another width can do its work
                    self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN
                elif self.device.is_cpu and self.home not in self._held:
                    self.home = next(iter(self._held), self.home)
                    self.home.is_home = True
                if lane is not self.home:
                    self._leave(lane)
                    self._announce()
                    return
                # Requests with device buffers can run nowhere else, and are not to wait for ever.
                for further in list(self._held) if self._backoff.is_hopeless else ():
                    self._leave(further)
                self.failure = error if (self._backoff.is_hopeless or self.is_damaged) and not self._held else None
                self._wanted, can_wait = anyio.Event(), False
                self.device.take_stock()
                self._announce()
                await anyio.sleep(self._backoff.seconds)
                if scope.cancel_called:
                    return
                # Where models share the worker, one that a request waits for goes first. The others take turns.
                turn = 0 if len(lane.users) == 1 else 1 + list(lane.users).index(self)
                with anyio.move_on_after(turn):
                    await self._wanted.wait()

    async def _hold_until_lost(self, lane: Lane, *, can_wait: bool) -> Error:
        if lane not in self._held:
            worker = await self._prepare(lane, self.request, descriptors(self.files), can_wait=can_wait)
            await anyio.lowlevel.checkpoint_if_cancelled()
            self._held[lane], self.failure = worker, None
            self._take_over(lane)
            self.device.take_stock()
            self._announce()
        worker, since = self._held[lane], time.monotonic()
        process = worker.process
        await process.gone.wait()
        self._held.pop(lane, None)
        # A request can crash a device that is sound. Other hardware is known to be so only once it has run some other.
        is_sound = self.device.has_worked(worker) or self.device.is_cpu
        was_running = process.has_job and not process.left_job_unread
        provoked = process.died_while_asked or (was_running and is_sound)
        self._backoff.died(time.monotonic() - since, has_worked=worker.has_worked, provoked=provoked)
        return DeviceLostError(process.exit_reason)

    def _leave(self, lane: Lane) -> None:
        if scope := self._keepers.pop(lane, None):
            scope.cancel()
        self._held.pop(lane, None)
        self._replaces.pop(lane, None)
        self._draining.discard(lane)
        if worker := lane.worker.running:
            worker.process.tell(to_worker.Release(self.number))
            worker.sizes_run = {step: sizes for step, sizes in worker.sizes_run.items() if step[0] != self.number}
        self.device.leave(self, lane)

    @property
    def _lanes(self) -> set[Lane]:
        return {*self._keepers, *self._draining}

    def _can_grow(self) -> bool:
        return self._is_loaded and len(self._keepers) < self.most_workers and not self._seconds_until_it_may_grow

    def _announce(self) -> None:
        ids = {lane: worker.process.id for lane, worker in self._held.items() if not worker.is_doomed}
        failure, name = self.failure, self.device.name
        if failure:
            what = f"device {name!r} is offline" if self.device.failure else f"no worker of {name!r} can start for it"
            failure = type(failure)(f"{what}: {failure}")
        change = WorkersChanged(
            self.holders,
            workers=tuple(ids[lane] for lane in sorted(ids, key=lambda lane: lane is not self.home)),
            home=ids.get(self.home) if self.home else None,
            can_grow=self._can_grow() or self._keepers.keys() > self._held.keys(),
            failure=failure,
        )
        self.device.listener.workers_changed(self, change)
