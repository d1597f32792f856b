"""What the scheduler is told, and what it answers. Executions, jobs and workers are numbers here."""

import math
from collections.abc import Mapping

import msgspec

from nnsched._errors import Error
from nnsched._options import Priority


class Route(msgspec.Struct, frozen=True):
    """A plan as the scheduler sees it. Each tuple has an entry for each step."""

    model: str
    devices: tuple[str, ...]
    waits: tuple[int, ...]  # for how many other steps
    successors: tuple[tuple[int, ...], ...]


class Region(msgspec.Struct, frozen=True):
    """Bytes of the caller's memory that a step writes."""

    file: tuple[int, int]
    start: int
    end: int

    def overlaps(self, other: "Region") -> bool:
        return self.file == other.file and self.start < other.end and other.start < self.end


class Submitted(msgspec.Struct, frozen=True):
    """`producers` are executions that have not ended. `fences` counts the other things that it waits for."""

    execution: int
    route: Route
    priority: Priority = Priority.MEDIUM
    deadline: float = math.inf
    after_fence: float = math.inf
    producers: tuple[int, ...] = ()
    fences: int = 0
    writes: Mapping[int, list[Region]] = {}  # by step
    replaces: int | None = None  # an execution that has not started


class FenceSignalled(msgspec.Struct, frozen=True):
    execution: int


class Stopped(msgspec.Struct, frozen=True):
    """The execution is to end with this error: it was cancelled, or a fence failed."""

    execution: int
    error: Error


class Closed(msgspec.Struct, frozen=True):
    """These executions, in order of arrival, all end with `ClosedError`."""

    executions: tuple[int, ...]
    reason: str


class JobEnded(msgspec.Struct, frozen=True):
    """The worker has let go of the job's memory."""

    job: int
    error: Error | None = None


class WorkerReady(msgspec.Struct, frozen=True):
    worker: int
    device: str


class WorkerLost(msgspec.Struct, frozen=True):
    """The process is gone. Its job, if it had one, ends with this error."""

    worker: int
    error: Error


class DeviceOffline(msgspec.Struct, frozen=True):
    """The device has no worker, and will get none."""

    device: str
    reason: str


class TimePassed(msgspec.Struct, frozen=True):
    pass


class StartJob(msgspec.Struct, frozen=True):
    job: int
    worker: int
    execution: int
    step: int
    deadline: float


class AbortJob(msgspec.Struct, frozen=True):
    """Nobody wants the result. The worker stays busy until `JobEnded` or `WorkerLost`."""

    job: int
    worker: int


class KillWorker(msgspec.Struct, frozen=True):
    """Its aborted job will not stop. The worker stays busy until `WorkerLost`."""

    worker: int


class EndExecution(msgspec.Struct, frozen=True):
    """Given exactly once for each execution. `fenced` is how long it waited for fences and producers."""

    execution: int
    error: Error | None
    fenced: float


Event = Submitted | FenceSignalled | Stopped | Closed | JobEnded | WorkerReady | WorkerLost | DeviceOffline | TimePassed
Command = StartJob | AbortJob | KillWorker | EndExecution
