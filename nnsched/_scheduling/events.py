"""What the scheduler is told, and what it answers. Executions, jobs and workers are numbers here."""

import math
from collections.abc import Callable, Mapping

import msgspec

from nnsched._errors import Error
from nnsched._options import Priority
from nnsched._scheduling.estimates import Shapes
from nnsched._scheduling.route import Route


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
    shapes: Shapes | Callable[[], Shapes] = ()  # of its inputs, or what gives them once its producers have succeeded
    loop_timeout: float = math.inf
    rescuable: bool = False  # if a device fails it, it is `Stranded` rather than ended
    has_buffers: bool = False  # so each step runs in its `home` lane


class Rerouted(msgspec.Struct, frozen=True):
    """An execution that is stranded, or has not started, is to run from the start on this route."""

    execution: int
    route: Route
    writes: Mapping[int, list[Region]] = {}


class Steered(msgspec.Struct, frozen=True):
    """The answer to `Steer`: the body to run, or None if the step is done."""

    execution: int
    step: int
    body: int | None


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
    lane: int = 0


class WorkerLost(msgspec.Struct, frozen=True):
    """The process is gone. Its job, if it had one, ends with this error, or is queued again if it was `unread`."""

    worker: int
    error: Error
    unread: bool = False


class DeviceOffline(msgspec.Struct, frozen=True):
    """Nothing is to wait for the device until it is `DeviceOnline`."""

    device: str
    error: Error


class DeviceOnline(msgspec.Struct, frozen=True):
    device: str


class TimePassed(msgspec.Struct, frozen=True):
    pass


class StartJob(msgspec.Struct, frozen=True):
    """With several executions, it is a batch, and `rows` has a count for each."""

    job: int
    worker: int
    executions: list[int]
    step: int
    deadline: float
    rows: list[int] | None = None
    urgent: bool = False  # compiles should keep out of its way


class PauseJob(msgspec.Struct, frozen=True):
    job: int
    worker: int


class ResumeJob(msgspec.Struct, frozen=True):
    """Also given for a job that ended as it was paused, so that its worker can take the next."""

    job: int
    worker: int


class AbortJob(msgspec.Struct, frozen=True):
    """Nobody wants the result. The worker stays busy until `JobEnded` or `WorkerLost`."""

    job: int
    worker: int


class KillWorker(msgspec.Struct, frozen=True):
    """Its aborted job will not stop. The worker stays busy until `WorkerLost`."""

    worker: int


class Steer(msgspec.Struct, frozen=True):
    """A step that has bodies has its values, or one of its bodies has ended."""

    execution: int
    step: int


class Stranded(msgspec.Struct, frozen=True):
    """A device has failed this step. The execution waits, until its deadline, to be `Rerouted` or `Stopped`."""

    execution: int
    step: int
    error: Error
    ran: bool  # if not, the device was offline


class EndExecution(msgspec.Struct, frozen=True):
    """Given exactly once for each execution. `fenced` is how long it waited for fences and producers."""

    execution: int
    error: Error | None
    fenced: float


_Supply = WorkerReady | WorkerLost | DeviceOffline | DeviceOnline
Event = Submitted | FenceSignalled | Steered | Rerouted | Stopped | Closed | JobEnded | TimePassed | _Supply
Command = StartJob | PauseJob | ResumeJob | AbortJob | KillWorker | Steer | Stranded | EndExecution
