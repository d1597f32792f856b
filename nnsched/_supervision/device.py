"""One device as the event loop sees it: which of its workers is to hold which steps, and whether it is well.

On the CPU a process is cheap, so each model gets its own. Elsewhere it is dear, and models share.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Protocol

import msgspec

from nnsched._errors import DeviceLostError, Error
from nnsched._loop import Loop, Tasks
from nnsched._options import Priority
from nnsched._os.descriptors import HasDescriptor
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import questions
from nnsched._protocol.client import DeviceInfo
from nnsched._supervision.lane import Lane, WorkerListener
from nnsched._supervision.process import Process
from nnsched._supervision.spawner import Spawner
from nnsched._supervision.worker import Worker
from nnsched.driver import Description

# Each worker takes four of the caller's descriptors. Past so many models on one device, they share workers.
MOST_OWN_WORKERS = 32
# With those for second jobs, trials and compiles.
_MOST_WORKERS = 64
_LANES_BY_PRIORITY = 2, 0, 1
_TRIAL_LANE = -1
_SECONDS_A_DEAR_WORKER_STAYS = 3  # long enough for the next of several compiles to find it


class DeviceFailedError(Error):
    """A device could not do its part of a compile. `steps` are those that it failed at; with none, it is of no use.

    It `is_refusal` if its engine has said that it cannot load them, rather than having died or run out of memory.
    """

    def __init__(self, cause: Error, device: str, steps: Sequence[int] = (), *, is_refusal: bool = False) -> None:
        super().__init__(str(cause))
        self.cause, self.device, self.steps, self.is_refusal = cause, device, steps, is_refusal


class Tenant(Protocol):
    """Steps that have been prepared on the device, and are to stay so."""

    @property
    def workers(self) -> list[Worker]: ...
    @property
    def failure(self) -> Error | None: ...
    @property
    def is_damaged(self) -> bool: ...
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
        self.is_cpu = description.type == "cpu"
        # A GPU takes its processes in turns, which serves urgent work far better than its streams' priorities do.
        # Other hardware may serve only one process, and stopping that would not stop its work.
        self.is_pausable = description.type in ("cpu", "gpu") and not description.exclusive
        self.is_asked_in_a_worker = description.type == "gpu" or description.exclusive
        self._ending: Process | None = None  # the last that had an exclusive device open
        self._lanes: dict[int, Lane] = {}
        self._seconds_unused: dict[Lane, int] = {}
        self._tenants: dict[Tenant, None] = {}
        self._has_worked = False

    @property
    def workers(self) -> list[Worker]:
        lanes = (lane for lane in list(self._lanes.values()) if lane.number != _TRIAL_LANE)
        return [worker for lane in lanes if (worker := lane.worker.running)]

    def info(self) -> DeviceInfo:
        is_restarting = not all(tenant.workers for tenant in list(self._tenants))
        # To a program that picks a model for each format, an .ort file is one more ONNX model.
        formats = tuple(each for each in self.description.formats if each != "ort")
        description = msgspec.structs.replace(self.description, formats=formats)
        return DeviceInfo(
            driver=self.config.driver,
            status="offline" if self.failure else "restarting" if is_restarting else "available",
            pids=tuple(worker.process.pid for worker in self.workers),
            **msgspec.structs.asdict(description),
        )

    def close(self, error: Error) -> None:
        self.failure = error

    def has_worked(self, lost: Worker) -> bool:
        """Whether any job has succeeded, in this worker or another."""
        self._has_worked |= any(worker.has_worked for worker in (lost, *self.workers))
        return self._has_worked

    async def consult(self, files: Sequence[HasDescriptor]) -> questions.Answer:
        """Where trials run, so that a driver that crashes over a model takes no other with it, if it can be helped."""
        lane = self.first_lane(user := object(), Priority.MEDIUM, on_trial=True)

        async def ask() -> questions.Answer:
            process = (await lane.ready(can_wait=True)).process
            with self.listener.errand(process):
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

    def first_lane(self, user: object, priority: Priority, *, on_trial: bool) -> Lane:
        """For steps that no worker holds yet."""
        if not self.is_cpu:
            number = _LANES_BY_PRIORITY[priority] if self.is_pausable else 0
            return self._join(user, _TRIAL_LANE if on_trial and not self.description.exclusive else number)
        homes = [lane for lane in self._lanes.values() if lane.is_home]
        if on_trial or len(homes) < MOST_OWN_WORKERS:
            lane = self.further_lane(user, priority, ())
            lane.is_home |= not on_trial
            return lane
        return self._join(user, min(homes, key=lambda lane: (len(lane.users), lane.number)).number)

    def further_lane(self, user: object, priority: Priority, taken: Collection[Lane]) -> Lane:
        """One that is not `taken`. On a GPU there is one for each priority."""
        if not self.is_cpu:
            numbers = _LANES_BY_PRIORITY[priority], *_LANES_BY_PRIORITY
            return self._join(user, next(number for number in numbers if self._lanes.get(number) not in taken))
        if len(self._lanes) < _MOST_WORKERS:
            return self._join(user, next(number for number in itertools.count() if number not in self._lanes))
        others = (lane for lane in self._lanes.values() if lane not in taken)
        return self._join(user, min(others, key=lambda lane: len(lane.users)).number)

    def lane(self, number: int) -> Lane | None:
        return self._lanes.get(number)

    def leave(self, user: object, lane: Lane) -> None:
        lane.users.discard(user)
        worker = lane.worker.running
        if not lane.users and (self.is_cpu or (lane.is_busy and not (worker and worker.buffers))):
            self._close(lane)

    def _join(self, user: object, number: int) -> Lane:
        if number not in self._lanes:
            self._lanes[number] = Lane(number, self, after=self._ending)
        self._lanes[number].users.add(user)
        return self._lanes[number]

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
        before, self.failure = self.failure, None
        if not any(tenant.workers for tenant in self._tenants):
            self.failure = next((each.failure for each in self._tenants if each.failure and not each.is_damaged), None)
        if self.failure and not before:
            self.listener.device_offline(self.name, self.failure)
        elif before and not self.failure:
            self.listener.device_online(self.name)

    def tidy(self) -> None:
        """To be called once a second. It ends the workers that are no longer needed."""
        for tenant in list(self._tenants):
            tenant.tidy()
        for worker in self.workers:
            worker.trim_if_idle()
        before, self._seconds_unused = self._seconds_unused, {}
        for lane in list(self._lanes.values()):
            if not lane.users and not (lane.worker.running and lane.worker.running.buffers):
                self._seconds_unused[lane] = before.get(lane, 0) + 1
                if self._seconds_unused[lane] >= _SECONDS_A_DEAR_WORKER_STAYS:
                    self._close(lane)
