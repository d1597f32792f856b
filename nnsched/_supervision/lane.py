"""A place for one worker of a device. A worker that dies is replaced when its lane is next asked for one."""

import time
from collections.abc import Collection
from typing import Any, Protocol

from nnsched._errors import ClosedError, Error
from nnsched._loop import Loop, Tasks
from nnsched._os.descriptors import HasDescriptor
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import to_worker
from nnsched._scheduling.events import WorkersChanged
from nnsched._supervision.on_demand import OnDemand
from nnsched._supervision.ownership import Owner, Ownership
from nnsched._supervision.process import Errands, Process
from nnsched._supervision.spawner import Spawner
from nnsched._supervision.worker import Worker
from nnsched.driver import Description, Level

# The seconds for which a CPU worker may owe an answer and use no processor time. Other hardware gets longer, since it
# may well work while its worker sleeps.
_CPU_PATIENCE = 10


class WorkerListener(Errands, Protocol):
    def hurry(self, process: Process) -> None: ...
    def worker_ready(self, worker: Worker) -> None: ...
    def worker_lost(self, worker: Worker, programs: Collection[Owner], *, expected: bool) -> None: ...
    def workers_changed(self, group: Any, change: WorkersChanged) -> None: ...
    def device_offline(self, device: str, error: Error, programs: Collection[Owner]) -> None: ...
    def device_online(self, device: str, programs: Collection[Owner]) -> None: ...
    def job_replied(self, reply: to_worker.JobReply) -> None: ...


class LaneDevice(Protocol):
    config: DeviceConfig
    files: list[HasDescriptor]
    description: Description
    listener: WorkerListener
    loop: Loop
    spawner: Spawner
    tasks: Tasks
    seconds_to_start: float


class Lane:
    """`users` are those who have steps in its worker, or are about to. With no `owner`, it is for all programs."""

    def __init__(self, number: int, device: LaneDevice, *, owner: Owner | None, after: Process | None) -> None:
        """Its worker starts only `after` that process has gone."""
        self.number, self.owner, self._device = number, owner, device
        self.users: dict[object, Ownership] = {}
        self.is_home = False  # to some model, rather than there for a second job, a trial or a compile
        self.worker = OnDemand(self._start, device.tasks)
        self._process = after
        self._is_closed = self.can_wait = False

    @property
    def is_busy(self) -> bool:
        """Whether its worker is starting or preparing."""
        return self._process is not None and self._process.is_busy

    async def ready(self, *, can_wait: bool) -> Worker:
        """If it `can_wait`, a worker that has to be started keeps out of the way of urgent jobs."""
        self.can_wait = can_wait
        return await self.worker.get()

    def hurry(self) -> None:
        """The load that is under way here can wait no longer."""
        self.can_wait = False
        if self._process:
            self._device.listener.hurry(self._process)

    def close(self) -> Process | None:
        """Gives the process that is now ending."""
        self._is_closed = True
        if self._process:
            self._process.kill()
        return self._process

    async def _start(self) -> Worker:
        device, config = self._device, self._device.config
        if self._process:  # some devices let only one process open them
            await self._process.gone.wait()
        start = time.monotonic()
        process = self._process = await device.spawner.spawn_worker(
            config, f"the worker of {config.name!r}", device.listener.job_replied, device.listener
        )
        try:
            if self._is_closed:
                raise ClosedError("nothing needs this worker any more")
            with device.listener.errand(process, can_wait=self.can_wait):
                await process.call(config, device.files).result(to_worker.Described)
        except Error:
            process.kill()
            raise
        if device.description.type == "cpu":
            process.set_patience(_CPU_PATIENCE)
        device.seconds_to_start = time.monotonic() - start
        can_abort = device.description.level >= Level.L4
        worker = Worker(process, device=config.name, lane=self.number, can_abort=can_abort, loop=device.loop)
        device.listener.worker_ready(worker)

        async def report_its_end() -> None:
            try:
                await process.gone.wait()
            finally:
                worker.forget_segments()
            programs = {program for ownership in self.users.values() for program in ownership.programs}
            device.listener.worker_lost(worker, programs, expected=self._is_closed)

        device.tasks.start(report_its_end)
        return worker
