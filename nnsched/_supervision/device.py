"""One device as the event loop sees it: which of its workers is to hold which steps, and whether it is well.

On the CPU a process is cheap, so each model gets its own. Elsewhere it is dear, and models share. Only
models of one owner ever share a worker, unless the device allows no more than one.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Protocol

import msgspec

from nnsched._errors import DeviceLostError, Error, InvalidModelError
from nnsched._loop import Loop, Tasks
from nnsched._options import Priority
from nnsched._os import machine
from nnsched._os.descriptors import HasDescriptor
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import questions, to_worker
from nnsched._protocol.client import DeviceInfo
from nnsched._supervision.lane import Lane, WorkerListener
from nnsched._supervision.ownership import Owner, Ownership
from nnsched._supervision.process import Call, Process
from nnsched._supervision.spawner import Spawner
from nnsched._supervision.worker import Worker
from nnsched.driver import Description

# Each worker takes four of the caller's descriptors. Past so many of an owner's models on one device, they share.
MOST_OWN_WORKERS = 32
# Off the CPU, an owner has at most one lane in each of these slots. Lanes for trials have negative numbers.
_SLOTS_BY_PRIORITY = 2, 0, 1
_TRIAL_SLOT = -1
_SECONDS_A_DEAR_WORKER_STAYS = 3  # long enough for the next of several compiles to find it


def most_workers(cores: int) -> int:
    """Of one owner on one device, with those for trials and compiles. A core may have a running and a paused job."""
    return max(64, MOST_OWN_WORKERS + 2 * cores)


class DeviceFailedError(Error):
    """A device could not do its part of a compile. `steps` are those that it failed at; with none, it is of no use.

    It `is_refusal` if its engine has said that it cannot load them, rather than having died or run out of memory.
    """

    def __init__(self, cause: Error, device: str, steps: Sequence[int] = (), *, is_refusal: bool = False) -> None:
        super().__init__(str(cause))
        self.cause, self.device, self.steps, self.is_refusal = cause, device, steps, is_refusal


class Tenant(Protocol):
    """Steps that have been prepared on the device, and are to stay so."""

    ownership: Ownership

    @property
    def workers(self) -> list[Worker]: ...
    @property
    def failure(self) -> Error | None: ...
    @property
    def is_damaged(self) -> bool: ...
    @property
    def is_restarting(self) -> bool: ...
    def tidy(self) -> None: ...


class DeviceWorkers:
    def __init__(
        self,
        config: DeviceConfig,
        files: Sequence[HasDescriptor],
        description: Description,
        *,
        listener: WorkerListener,
        loop: Loop,
        spawner: Spawner,
        tasks: Tasks,
    ) -> None:
        self.name, self.config, self.files, self.description = config.name, config, list(files), description
        self.listener, self.loop, self.spawner, self.tasks = listener, loop, spawner, tasks
        self.failure: Error | None = None  # why it is offline
        self._offline_for: dict[Owner, Error] = {}  # the programs whose models have given up on it; if empty, all
        self.is_cpu = description.type == "cpu"
        # A GPU takes its processes in turns, which serves urgent work far better than its streams' priorities do.
        # Other hardware may serve only one process, and stopping that would not stop its work.
        self.is_pausable = description.type in ("cpu", "gpu") and not description.exclusive
        # What its own memory goes by, if it has said how much that is.
        self.card = (description.hardware or config.name) if description.memory else None
        self.is_asked_in_a_worker = description.type == "gpu" or description.exclusive
        self._has_one_worker = description.exclusive and not self.is_cpu
        self._most_workers = most_workers(machine.usable_cores())  # which reads files, and every load asks
        self._ending: Process | None = None  # the last that had an exclusive device open
        self._lanes: dict[int, Lane] = {}
        self._seconds_unused: dict[Lane, int] = {}
        self._tenants: dict[Tenant, None] = {}
        self._has_worked = False
        self.seconds_to_start = 0.0  # that its latest worker took
        self._releases: list[tuple[Call, int]] = []  # with the bytes of the card that each frees

    @property
    def workers(self) -> list[Worker]:
        lanes = (lane for lane in list(self._lanes.values()) if lane.number >= 0)
        return [worker for lane in lanes if (worker := lane.worker.running)]

    @property
    def models(self) -> int:
        return len(self._tenants)

    def release(self, worker: Worker, steps: int, *, on_card: int) -> None:
        """Have it free those steps."""
        if self.card is None:
            worker.process.tell(to_worker.Release(steps))
            return
        call = worker.process.call(to_worker.Release(steps, wants_answer=True))
        call.is_work = False
        self._releases.append((call, on_card))

    def bytes_being_freed(self) -> int:
        """Of its card. Another worker that asked for them now could find them still taken."""
        self._releases = [(call, size) for call, size in self._releases if not call.is_answered]
        return sum(size for _, size in self._releases)

    def failure_for(self, programs: Set[Owner]) -> Error | None:
        """It may be only their models that keep workers from starting, so other programs try for themselves."""
        if self.failure and self._offline_for:
            return next((failure for program, failure in self._offline_for.items() if program in programs), None)
        return self.failure

    def info(self, program: Owner) -> DeviceInfo:
        is_restarting = any(each.is_restarting for each in list(self._tenants) if program in each.ownership.programs)
        # To a program that picks a model for each format, an .ort file is one more ONNX model.
        formats = tuple(getattr(each, "name", each) for each in self.description.formats if each != "ort")
        description = msgspec.structs.replace(self.description, formats=formats)
        return DeviceInfo(
            driver=self.config.driver,
            status="offline" if self.failure_for({program}) else "restarting" if is_restarting else "available",
            pids=tuple(worker.process.pid for worker in self.workers),
            **msgspec.structs.asdict(description),
        )

    def close(self, error: Error) -> None:
        self.failure, self._offline_for = error, {}

    def has_worked(self, lost: Worker) -> bool:
        """Whether any job has succeeded, in this worker or another."""
        self._has_worked |= any(worker.has_worked for worker in (lost, *self.workers))
        return self._has_worked

    async def consult(self, files: Sequence[HasDescriptor], ownership: Ownership) -> questions.Answer:
        """Where trials run, so that a driver that crashes over a model takes no other with it, if it can be helped."""
        lane = self.first_lane(user := object(), ownership, Priority.MEDIUM, on_trial=True)

        async def ask() -> questions.Answer:
            process = (await lane.ready(can_wait=ownership.can_wait)).process
            with self.listener.errand(process, can_wait=ownership.can_wait):
                return await process.call(questions.Consult(), files).result(questions.Answer)

        try:
            return await ask()
        except DeviceLostError:
            # A worker may be killed for reasons of its own, so the model is blamed only the second time.
            if lane.worker.running:
                raise
            return await ask()
        finally:
            self.leave(user, lane)

    # Lanes.

    def first_lane(self, user: object, ownership: Ownership, priority: Priority, *, on_trial: bool) -> Lane:
        """For steps that no worker holds yet."""
        if not self.is_cpu:
            slot = _SLOTS_BY_PRIORITY[priority] if self.is_pausable else 0
            lane = self._lane_in(_TRIAL_SLOT if on_trial and not self._has_one_worker else slot, ownership)
            return _join(lane, user, ownership)
        homes = [lane for lane in self._lanes_of(ownership) if lane.is_home]
        if on_trial or len(homes) < MOST_OWN_WORKERS:
            lane = self.any_lane(user, ownership, priority)
            lane.is_home |= not on_trial
            return lane
        return _join(min(homes, key=lambda lane: (len(lane.users), lane.number)), user, ownership)

    def any_lane(self, user: object, ownership: Ownership, priority: Priority) -> Lane:
        lane = self.further_lane(user, ownership, priority, taken=())
        assert lane is not None
        return lane

    def further_lane(
        self, user: object, ownership: Ownership, priority: Priority, *, taken: Collection[Lane]
    ) -> Lane | None:
        """One that is not `taken`, if there can be any. On a GPU there is one for each priority."""
        if not self.is_cpu:
            slots, filled = (_SLOTS_BY_PRIORITY[priority], *_SLOTS_BY_PRIORITY), set(map(_slot_of, taken))
            lane = self._lane_in(next(slot for slot in slots if slot not in filled), ownership)
        elif len(own := self._lanes_of(ownership)) < self._most_workers:
            lane = self._new_lane(itertools.count(), ownership)
        elif others := [lane for lane in own if lane not in taken]:
            lane = min(others, key=lambda lane: len(lane.users))
        else:
            return None
        return _join(lane, user, ownership)

    def lane(self, number: int) -> Lane | None:
        return self._lanes.get(number)

    def leave(self, user: object, lane: Lane) -> None:
        lane.users.pop(user, None)
        worker = lane.worker.running
        if not lane.users and (self.is_cpu or (lane.is_busy and not (worker and worker.buffers))):
            self._close(lane)

    def lanes_holding(self, ownership: Ownership) -> list[Lane]:
        """Those that have an owner."""
        return [lane for lane in self._lanes.values() if lane.owner and ownership in lane.users.values()]

    def close_lanes_of(self, program: Owner) -> None:
        """It has left, so nothing will find those that were kept for its next compile."""
        for lane in list(self._lanes.values()):
            if lane.owner is program and not lane.users:
                self._close(lane)

    def _owner_in(self, ownership: Ownership) -> Owner | None:
        return None if self._has_one_worker else ownership.owner

    def _lanes_of(self, ownership: Ownership) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.owner is self._owner_in(ownership)]

    def _lane_in(self, slot: int, ownership: Ownership) -> Lane:
        for lane in self._lanes_of(ownership):
            if _slot_of(lane) == slot:
                return lane
        return self._new_lane(itertools.count(slot, -1 if slot == _TRIAL_SLOT else len(_SLOTS_BY_PRIORITY)), ownership)

    def _new_lane(self, numbers: Iterable[int], ownership: Ownership) -> Lane:
        number = next(number for number in numbers if number not in self._lanes)
        lane = self._lanes[number] = Lane(number, self, owner=self._owner_in(ownership), after=self._ending)
        return lane

    def _close(self, lane: Lane) -> None:
        if self._lanes.get(lane.number) is lane:
            del self._lanes[lane.number]
            ending = lane.close()
            self._ending = ending if self.description.exclusive else None

    # Tenants.

    def add_tenant(self, tenant: Tenant) -> None:
        self._tenants[tenant] = None
        self.take_stock()

    def remove_tenant(self, tenant: Tenant) -> None:
        self._tenants.pop(tenant, None)
        if not self._tenants:  # nothing would try it again, so the next compile does
            self.failure = None

    def take_stock(self) -> None:
        """The device is offline while some model has given up on it, and it has no worker that holds any."""
        before = self._offline_for if self.failure else {}
        self.failure, self._offline_for = None, {}
        if not any(tenant.workers for tenant in self._tenants):
            for tenant in self._tenants:
                is_its_own_fault = tenant.is_damaged or isinstance(tenant.failure, InvalidModelError)
                if tenant.failure and not is_its_own_fault:
                    self.failure = self.failure or tenant.failure
                    programs = tenant.ownership.programs - self._offline_for.keys()
                    self._offline_for |= dict.fromkeys(programs, tenant.failure)
                    if untold := programs - before.keys():
                        self.listener.device_offline(self.name, tenant.failure, untold)
        if before and not self.failure:
            self.listener.device_online(self.name, before.keys())

    def tidy(self) -> None:
        """To be called once a second. It ends the workers that are no longer needed."""
        for tenant in list(self._tenants):
            tenant.tidy()
        if self._tenants:  # or an unloaded model would have to wait for its engine to be imported
            self.spawner.keep_parent(self.config)
        for worker in self.workers:
            worker.tidy()
        before, self._seconds_unused = self._seconds_unused, {}
        for lane in list(self._lanes.values()):
            if not lane.users and not (lane.worker.running and lane.worker.running.buffers):
                self._seconds_unused[lane] = before.get(lane, 0) + 1
                if self._seconds_unused[lane] >= _SECONDS_A_DEAR_WORKER_STAYS:
                    self._close(lane)


def admit_program(program: Owner, ownership: Ownership, devices: Iterable[DeviceWorkers]) -> bool:
    """Lets it share a model, unless that would put it in a worker with some other model of another program."""
    if not ownership.is_shared and program is not ownership.owner:
        lanes = [lane for device in devices for lane in device.lanes_holding(ownership)]
        if any(each is not ownership for lane in lanes for each in lane.users.values()):
            return False
        ownership.owner, ownership.is_shared = Owner(), True
        for lane in lanes:
            lane.owner = ownership.owner
    ownership.programs.add(program)
    return True


def _join(lane: Lane, user: object, ownership: Ownership) -> Lane:
    lane.users[user] = ownership
    return lane


def _slot_of(lane: Lane) -> int:
    return _TRIAL_SLOT if lane.number < 0 else lane.number % len(_SLOTS_BY_PRIORITY)
