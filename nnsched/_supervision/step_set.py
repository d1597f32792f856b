"""The steps that one plan has on one device: the files that they are loaded from, and their workers at each width."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import anyio
import msgspec

from nnsched._errors import Error, ResourceExhaustedError
from nnsched._loop import in_thread
from nnsched._options import Priority
from nnsched._os.descriptors import Descriptor
from nnsched._os.held import HeldFile, descriptors
from nnsched._protocol import to_worker
from nnsched._scheduling.eviction import Sizes
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.footprint import Footprint
from nnsched._supervision.lane import Lane
from nnsched._supervision.memory import MemoryGauge
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.preparer import Preparer
from nnsched._supervision.worker import Worker
from nnsched._supervision.worker_group import WorkerGroup

# For how many seconds without a job a further worker stays: while the others have none either, and while they have.
_STAYS_IF_IDLE, _STAYS_IF_BUSY = 10, 60
# One that is slow to load stays for so many times that, within a limit, or bursts would spend the cores on loading.
_STAYS_FOR_LOADS, _STAYS_AT_MOST = 20, 120
# Of its weights, which an engine holds while it compiles a graph, and while it also saves that.
_COPIES_TO_COMPILE, _COPIES_TO_SAVE = 2, 3


class Room(Protocol):
    """The memory that all workers share."""

    gauge: MemoryGauge

    def enter(self, step_set: "StepSet") -> None: ...
    def leave(self, step_set: "StepSet") -> None: ...

    async def make(self, step_set: "StepSet", name: str) -> None:
        """For a compile's worker."""

    def ask(self, group: WorkerGroup) -> None:
        """Its step set is asleep, and a request's turn has come."""

    def workers_that_fit(self, step_set: "StepSet", most: int) -> int: ...


class StepSet:
    """While its model is not loaded it `is_asleep`, and has all that it takes to start workers again."""

    request: to_worker.Prepare | None = None  # from when it has loaded, until it is closed
    files: Sequence[HeldFile] = ()
    is_asleep = False
    has_room = False  # for one worker, even before that is on its way
    instances = 1  # the workers that it cannot do without
    devices_in_plan = 1  # which all get the same model file

    def __init__(self, device: DeviceWorkers, ownership: Ownership, *, priority: Priority, room: Room) -> None:
        self.device, self.ownership, self.priority, self.room = device, ownership, priority, room
        self.preparer, self.footprint = Preparer(device, ownership), Footprint(device)
        self.first = WorkerGroup(self, {}, is_first=True)
        self.groups = [self.first]
        self.has_settled = anyio.Event()  # since it last woke, some worker is ready or none can be
        room.enter(self)

    def at_width(self, threads: Mapping[int, int]) -> WorkerGroup:
        self.groups.append(group := WorkerGroup(self, threads, is_first=False))
        return group

    @property
    def number(self) -> int:
        return self.first.number

    @property
    def failure(self) -> Error | None:
        return self.first.failure

    @property
    def workers(self) -> list[Worker]:
        return [worker for group in self.groups for worker in group.workers]

    @property
    def count(self) -> int:
        """Of its workers, with those that are on their way."""
        return sum(group.count for group in self.groups)

    @property
    def has_job(self) -> bool:
        return any(worker.process.has_job for worker in self.workers)

    @property
    def is_restarting(self) -> bool:
        return self.first.home is not None and self.has_settled.is_set() and not self.first.workers

    @property
    def is_alone(self) -> bool:
        """In its home."""
        return self.first.home is not None and len(self.first.home.users) == 1

    @property
    def can_change_workers(self) -> bool:
        """Whether a second worker could take over from the first, cheaply and unnoticed."""
        return self.device.is_cpu and self.first.most_workers > 1 and self.is_alone

    @property
    def is_damaged(self) -> bool:
        """Whether another program has written to its files, so that it has to be compiled again."""
        return any(file.is_damaged for file in self.files)

    # Its compile.

    async def save(self, request: to_worker.Prepare, files: Sequence[Descriptor]) -> None:
        """Compile into cache files. On the CPU that gets a worker of its own, which takes the leftovers with it."""
        await self._make_room(request, files, copies=_COPIES_TO_SAVE)
        user, lane = object(), self._home
        if self.device.is_cpu:
            lane = self.device.any_lane(user, self.ownership, self.priority)
        try:
            await self.preparer.prepare_first(lane, request, files)
        finally:
            self.device.leave(user, lane)

    async def load_source(self, request: to_worker.Prepare, file: Descriptor) -> None:
        """Ahead of `load`, in the same worker."""
        await self._make_room(request, [file], copies=_COPIES_TO_COMPILE)
        await self.preparer.prepare(self._home, request, [file], can_wait=self.ownership.can_wait)

    async def load(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        self.keep(await self.load_first(request, held), request, held)

    async def load_first(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> Worker:
        self.first.stop_keeping(self._home)  # it may be loaded anew, as another device has failed at its part
        await self._make_room(request, descriptors(held), copies=_COPIES_TO_COMPILE if request.has_model_file else 1)
        return await self.preparer.prepare_first(self._home, request, descriptors(held))

    def keep(self, worker: Worker, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        """Later workers get only what has succeeded in the first: a crash would repeat for ever."""
        self._take_files(request, held)
        self.device.add_step_set(self)
        self.first.adopt(self._home, worker)
        for group in self.groups[1:]:
            group.announce()
        self.footprint.note_loaded(self.resident_bytes(), on_card=self.preparer.device_memory)

    async def load_instances(self) -> None:
        """All that it may have, for good. One at a time, as a constructor may fetch files that the next then finds."""
        first, self.instances = self.first, self.first.most_workers
        while first.count < self.instances:
            await self.room.make(self, first.request.name)
            if (lane := first.further_lane(self.priority)) is None:
                raise ResourceExhaustedError(f"device {self.device.name!r} allows only {first.count} instances")
            try:
                first.adopt(lane, await self.preparer.prepare_first(lane, first.request, descriptors(self.files)))
            except BaseException:
                self.device.leave(first, lane)
                raise
            first.least_workers = first.count  # at once, or it would be ended to make room for the next

    def move_to(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        """The same steps, from other files."""
        if self.request:
            self._take_files(request, held)
            self._expect(request, descriptors(held))
            for group in self.groups:
                group.replace_workers()

    @property
    def _home(self) -> Lane:
        assert self.first.home is not None
        return self.first.home

    def _take_files(self, request: to_worker.Prepare, held: Sequence[HeldFile]) -> None:
        replace = msgspec.structs.replace
        self.request, self.files = replace(request, options=replace(request.options, deadline=math.inf)), held

    async def _make_room(self, request: to_worker.Prepare, files: Sequence[Descriptor], *, copies: int) -> None:
        self._expect(request, files, copies=copies)
        await self.room.make(self, request.name)

    def _expect(self, request: to_worker.Prepare, files: Sequence[Descriptor], *, copies: int = 1) -> None:
        """An engine's own files may have the weights twice: as they came, and as it packs them."""
        size = sum(file.size for file in files) + sum(len(each) for each in request.contents if isinstance(each, bytes))
        if request.has_model_file:
            size //= self.devices_in_plan
        self.footprint.expect(size if request.has_model_file else size // 2, in_files=size, copies=copies)

    # Its memory.

    def claim(self, further: int = 0) -> Sizes:
        """What it takes or soon will, with so many more workers."""
        # On a card, a worker that is being drained still has its copy.
        count = sum(len(group.lanes) for group in self.groups) if self.device.card else self.count
        return self.footprint.of(max(count, int(self.has_room)) + further)

    def least(self) -> Sizes:
        return {where: size * self.instances for where, size in self.footprint.least().items()}

    def resident_bytes(self) -> int:
        return sum(self._shares())

    def measure(self) -> None:
        if not self.is_asleep:
            self.footprint.note_workers(self._shares(), has_worked=any(each.has_worked for each in self.workers))

    def shed(self) -> None:
        """The further workers that have no job."""
        if self.count > 1:
            for group in self.groups:
                group.dismiss_idle_workers(0)
            self.measure()

    def _shares(self) -> list[int]:
        """A worker that models share counts for each in equal parts."""
        held = (pair for group in self.groups for pair in list(group.held.items()))
        return [self.room.gauge.of(worker.process.pid) // max(1, len(lane.users)) for lane, worker in held]

    # Unloading and loading.

    def fall_asleep(self) -> None:
        """Its workers get no more jobs. Once they have none, call `let_go`."""
        self.is_asleep = True
        for group in self.groups:
            group.drain()
        self.device.take_stock()

    async def let_go(self) -> None:
        lanes = [lane for group in self.groups for lane in group.lanes if len(lane.users) == 1]
        workers = [worker for lane in lanes if (worker := lane.worker.running)]
        if self.footprint.lacks_peak and (pids := [each.process.pid for each in workers if each.has_worked]):
            await in_thread(self.room.gauge.measure_anew, pids)
            self.footprint.note_workers(list(map(self.room.gauge.of, pids)), has_worked=True)
        for group in self.groups:
            group.leave_drained(at_once=True)
        for worker in workers:
            if worker.is_doomed:
                await worker.process.gone.wait()
        self.has_room = False
        self.footprint.note_unloaded()

    def wake(self, group: WorkerGroup, *, can_wait: bool) -> None:
        """With one worker, of that width."""
        if self.is_asleep and self.request:
            self.is_asleep, self.has_room, self.has_settled = False, True, anyio.Event()
            group.start_one(can_wait=can_wait)
            for other in self.groups:  # any that has asked may ask again
                other.announce()

    def tidy(self) -> None:
        """To be called once a second."""
        idle = min((worker.process.seconds_idle for worker in self.workers), default=0)
        least = min(_STAYS_FOR_LOADS * self.preparer.latest_seconds, _STAYS_AT_MOST)
        for group in () if self.is_asleep else self.groups:
            is_brief = not group.is_first or (self.device.is_cpu and idle >= _STAYS_IF_IDLE)
            group.tidy(max(least, _STAYS_IF_IDLE if is_brief else _STAYS_IF_BUSY))

    def close(self) -> None:
        self.device.remove_step_set(self)
        self.request, self.files, self.preparer.streams, self.has_room = None, (), (), False
        for group in self.groups:
            group.drain()
            group.leave_drained(at_once=True)
        self.has_settled.set()
        self.room.leave(self)
