"""One device as the event loop sees it: which of its workers is to hold which steps, and whether it is well.

On the CPU a process is cheap, so each model gets its own, until there are `MOST_OWN_WORKERS`. Elsewhere a process is
dear: on a GPU, models of one priority share a worker, and on other hardware all do. A compile has one
more process on a GPU, for its trials, which ends three seconds later.

Only models of one owner ever share a worker, and a function is its own owner. The exception is an exclusive device,
which allows just one process. There, all programs' models and functions share its memory, its imported modules and its
crashes, and each can read the others' inputs and results.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Literal, Protocol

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

# Past so many of an owner's models on one device, they share workers. Each worker takes four of the caller's
# descriptors, and each model two or three, so this keeps hundreds of models within the usual limit of 1,024.
MOST_OWN_WORKERS = 32
# Off the CPU, an owner has at most one lane in each slot. A lane's slot is its number modulo three, and medium priority
# has the first. Lanes for trials have negative numbers.
_SLOTS_BY_PRIORITY = 2, 0, 1
_TRIAL_SLOT = -1
_SECONDS_A_DEAR_WORKER_STAYS = 3  # long enough for the next of several compiles to find it


def most_workers(cores: int) -> int:
    """How many one owner may have on a device, trials included. Each core may have a running and a paused job."""
    return max(64, MOST_OWN_WORKERS + 2 * cores)


class DeviceFailedError(Error):
    """A device could not do its part of a compile. `steps` are those that it failed at; with none, it is of no use.

    It `is_refusal` if its engine has said that it cannot load them, rather than having died or run out of memory.
    """

    def __init__(self, cause: Error, device: str, steps: Sequence[int] = (), *, is_refusal: bool = False) -> None:
        super().__init__(str(cause))
        self.cause, self.device, self.steps, self.is_refusal = cause, device, steps, is_refusal


class KeptSteps(Protocol):
    """What a device needs to know of a `StepSet`: steps that have been prepared on it, and are to stay so."""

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
        self._most_workers = most_workers(machine.usable_cores())  # once, since that reads files
        self._ending: Process | None = None  # the last that had an exclusive device open
        self._lanes: dict[int, Lane] = {}
        self._seconds_unused: dict[Lane, int] = {}
        self._step_sets: dict[KeptSteps, None] = {}
        self._has_worked = False
        self.seconds_to_start = 0.0  # that its latest worker took
        self._releases: list[tuple[Call, int]] = []  # with the bytes of the card that each frees

    @property
    def workers(self) -> list[Worker]:
        running = [lane.worker.running for lane in list(self._lanes.values()) if lane.number >= 0]
        return [worker for worker in running if worker]

    @property
    def models(self) -> int:
        return len(self._step_sets)

    def release(self, worker: Worker, steps: int, *, on_card: int) -> None:
        """Have a worker free the steps with this number. Their bytes `on_card` count as taken until it has answered."""
        if self.card is None:
            worker.process.tell(to_worker.Release(steps))
            return
        call = worker.process.call(to_worker.Release(steps, wants_answer=True))
        call.is_work = False
        self._releases.append((call, on_card))

    def bytes_being_freed(self) -> int:
        """The bytes of its card that workers have been told to free. Another worker could still find them taken."""
        self._releases = [(call, size) for call, size in self._releases if not call.is_answered]
        return sum(size for _, size in self._releases)

    def failure_for(self, programs: Set[Owner]) -> Error | None:
        """Why it is offline for these programs. One program's models may be to blame, so others try for themselves."""
        if self.failure and self._offline_for:
            return next((failure for program, failure in self._offline_for.items() if program in programs), None)
        return self.failure

    def info(self, program: Owner) -> DeviceInfo:
        is_restarting = any(each.is_restarting for each in list(self._step_sets) if program in each.ownership.programs)
        # To a program that picks a model for each format, an .ort file is one more ONNX model.
        formats = tuple(getattr(each, "name", each) for each in self.description.formats if each != "ort")
        description = msgspec.structs.replace(self.description, formats=formats)
        status: Literal["available", "restarting", "offline"] = "restarting" if is_restarting else "available"
        if self.failure_for({program}):
            status = "offline"
        return DeviceInfo(
            driver=self.config.driver,
            status=status,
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
        """Put a helper's question to the driver, in the lane for trials, where a crash takes no other model with it."""
        user = object()
        lane = self.first_lane(user, ownership, Priority.MEDIUM, on_trial=True)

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
            if not on_trial:
                lane.is_home = True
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
            return _join(lane, user, ownership)
        own = self._lanes_of(ownership)
        if len(own) < self._most_workers:
            return _join(self._new_lane(itertools.count(), ownership), user, ownership)
        others = [lane for lane in own if lane not in taken]
        if not others:
            return None
        return _join(min(others, key=lambda lane: len(lane.users)), user, ownership)

    def lane(self, number: int) -> Lane | None:
        return self._lanes.get(number)

    def leave(self, user: object, lane: Lane) -> None:
        lane.users.pop(user, None)
        worker = lane.worker.running
        # A dear worker is left to `tidy`, so that the next compile can find it; but not if it is busy with work that
        # nobody wants any more.
        if not lane.users and (self.is_cpu or (lane.is_busy and not (worker and worker.buffers))):
            self._close(lane)

    def lanes_holding(self, ownership: Ownership) -> list[Lane]:
        """The lanes that hold this model, other than one that is for all programs."""
        return [lane for lane in self._lanes.values() if lane.owner and ownership in lane.users.values()]

    def close_lanes_of(self, program: Owner) -> None:
        """A program has left, so nothing will use the lanes that were kept for its next compile."""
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
        stride = -1 if slot == _TRIAL_SLOT else len(_SLOTS_BY_PRIORITY)
        return self._new_lane(itertools.count(slot, stride), ownership)

    def _new_lane(self, numbers: Iterable[int], ownership: Ownership) -> Lane:
        number = next(number for number in numbers if number not in self._lanes)
        lane = self._lanes[number] = Lane(number, self, owner=self._owner_in(ownership), after=self._ending)
        return lane

    def _close(self, lane: Lane) -> None:
        if self._lanes.get(lane.number) is lane:
            del self._lanes[lane.number]
            ending = lane.close()
            self._ending = ending if self.description.exclusive else None

    # Step sets.

    def add_step_set(self, step_set: KeptSteps) -> None:
        self._step_sets[step_set] = None
        self.take_stock()

    def remove_step_set(self, step_set: KeptSteps) -> None:
        self._step_sets.pop(step_set, None)
        if not self._step_sets:  # nothing would try it again, so the next compile does
            self.failure = None

    def take_stock(self) -> None:
        """The device is offline while some model has given up on it, and it has no worker that holds any."""
        before = self._offline_for if self.failure else {}
        self.failure, self._offline_for = None, {}
        if not any(step_set.workers for step_set in self._step_sets):
            for step_set in self._step_sets:
                is_its_own_fault = step_set.is_damaged or isinstance(step_set.failure, InvalidModelError)
                if step_set.failure and not is_its_own_fault:
                    self.failure = self.failure or step_set.failure
                    programs = step_set.ownership.programs - self._offline_for.keys()
                    self._offline_for |= dict.fromkeys(programs, step_set.failure)
                    untold = programs - before.keys()
                    if untold:
                        self.listener.device_offline(self.name, step_set.failure, untold)
        if before and not self.failure:
            self.listener.device_online(self.name, before.keys())

    def tidy(self) -> None:
        """To be called once a second. It ends the workers that are no longer needed."""
        for step_set in list(self._step_sets):
            step_set.tidy()
        if self._step_sets:  # or an unloaded model would have to wait for its engine to be imported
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
    """Let a program share a model, unless its worker also holds some other model. Says whether it may."""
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
