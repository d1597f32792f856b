"""What the scheduler is told, and what it answers. Executions, jobs and processes are numbers here."""

import enum
import math

import msgspec

from nnsched._errors import Error
from nnsched._options import Priority
from nnsched._scheduling.estimates import Shapes
from nnsched._scheduling.plan import Holders, ScheduledPlan, Variant, Widths
from nnsched._scheduling.state import Tenant


class Submitted(msgspec.Struct, frozen=True):
    """`producers` are executions that have not ended. `fences` counts the other things that it waits for."""

    execution: int
    plan: ScheduledPlan
    tenant: Tenant
    name: str  # what its program calls the model
    priority: Priority = Priority.MEDIUM
    deadline: float = math.inf
    after_fence: float = math.inf
    producers: tuple[int, ...] = ()
    follows: int | None = None  # one that is ahead of it in a stream, and borrows its urgency, but may well fail
    fences: int = 0
    replaces: int | None = None  # an execution that has not started
    shapes: Shapes | None = ()  # of its inputs; if None, `Sized` gives them later
    loop_timeout: float = math.inf
    rescuable: bool = False  # if a device fails it, it is `Stranded` rather than ended
    has_buffers: bool = False  # so each step runs in its `home` worker
    held_up: float = 0.0  # the seconds of its time that others had used before it came here
    devices: dict[int, str] | None = None  # by step, where its stream last ran; the scheduler keeps it so
    is_deadline_fixed: bool = False  # it was given as a moment, rather than as a timeout


class Sized(msgspec.Struct, frozen=True):
    """The shapes of a fenced execution's inputs. It comes before the event that releases the execution."""

    execution: int
    shapes: Shapes


class Rerouted(msgspec.Struct, frozen=True):
    """An execution that is stranded, or has not started, is to run from the start on this plan."""

    execution: int
    plan: ScheduledPlan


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
    """The worker has let go of the job's memory. `start` and `end` are by its own clock, as the news may be old."""

    job: int
    error: Error | None = None
    start: float = -math.inf
    end: float = math.inf


class Spared(msgspec.Struct, frozen=True):
    """The answer to a `KillWorker` that was not done: the job gets as long again."""

    job: int


class WorkersChanged(msgspec.Struct, frozen=True):
    """The `workers` that hold a step set now, best first. `home` is the one that has its device buffers.

    If it `can_grow`, `NeedWorker` would bring another. With a `failure`, nothing is to wait for one.
    """

    holders: Holders
    workers: tuple[int, ...] = ()
    home: int | None = None
    can_grow: bool = False
    failure: Error | None = None


class ReplicaChanged(msgspec.Struct, frozen=True):
    """The steps of a plan that a further device has now, each with its widths there. With none, it has gone."""

    plan: ScheduledPlan
    device: str
    steps: dict[int, Widths]


class WorkerLost(msgspec.Struct, frozen=True):
    """The process is gone. Its job, if it had one, ends with this error, or is queued again if it was `unread`."""

    worker: int
    error: Error
    unread: bool = False


class ErrandStarted(msgspec.Struct, frozen=True):
    """A process has work that is no job: it is starting, compiling, or copying a buffer.

    It is not paused for its job's sake meanwhile. If the errand `can_wait`, it is paused for urgent jobs.
    """

    errand: int
    process: int
    can_wait: bool


class ErrandEnded(msgspec.Struct, frozen=True):
    errand: int


class TimePassed(msgspec.Struct, frozen=True):
    """Every answer that the workers have given has been passed on, so one that is missing is really overdue."""


class StartJob(msgspec.Struct, frozen=True):
    """With several executions, it is a batch, and `rows` has a count for each.

    One that `is_held` waits in its worker for the job before it. It comes again, with the time `since` when it has run,
    unless it is recalled first.
    """

    job: int
    worker: int
    executions: list[int]
    step: int
    variant: Variant
    deadline: float
    rows: list[int] | None = None
    is_held: bool = False
    since: float | None = None


class Pause(msgspec.Struct, frozen=True):
    process: int


class Resume(msgspec.Struct, frozen=True):
    process: int


class AbortJob(msgspec.Struct, frozen=True):
    """Nobody wants the result, or it `is_displaced` and will run again. The worker is busy until the job ends."""

    job: int
    worker: int
    is_displaced: bool = False


class RecallJob(msgspec.Struct, frozen=True):
    """A held job is not to run, and whatever it gives is not wanted. Its executions are queued again."""

    job: int
    worker: int


class NeedWorker(msgspec.Struct, frozen=True):
    """A step of this priority has its cores, and no worker; `count` more would be used.

    It is not repeated before `WorkersChanged`.

    If it `can_wait`, the new worker is to keep out of the way of urgent jobs while it loads.
    """

    step_set: int
    priority: Priority
    can_wait: bool = False
    count: int = 1


class NeedReplica(msgspec.Struct, frozen=True):
    """Work like this execution's step keeps waiting: so many `jobs` now. It is repeated for as long as that goes on."""

    execution: int
    step: int
    jobs: int
    is_urgent: bool


class VariantFailed(msgspec.Struct, frozen=True):
    """A job has lost its device or its worker, on a variant that is not the first. Its steps run again on the first."""

    execution: int
    step: int
    variant: Variant
    error: Error


class KillWorker(msgspec.Struct, frozen=True):
    """Its aborted job will not stop. The worker stays busy until `WorkerLost`, unless the job is `Spared`."""

    worker: int
    job: int


class Steer(msgspec.Struct, frozen=True):
    """A step that has bodies has its values, or one of its bodies has ended."""

    execution: int
    step: int


class Cause(enum.Enum):
    """Why an execution is stranded."""

    FAULT = enum.auto()  # the device failed at the step
    WORKER_LOST = enum.auto()
    OFFLINE = enum.auto()  # so the step did not run
    REJECTED = enum.auto()  # the step is a guest, whose engine refused the data


class Stranded(msgspec.Struct, frozen=True):
    """A device has failed this step. The execution waits, until its deadline, to be `Rerouted` or `Stopped`."""

    execution: int
    step: int
    error: Error
    cause: Cause


class EndExecution(msgspec.Struct, frozen=True):
    """Given exactly once for each execution. `fenced` is how long it waited for fences and producers.

    `cut_short` has the steps that were under way, each with its device and the moment of its start.
    """

    execution: int
    error: Error | None
    fenced: float
    cut_short: tuple[tuple[int, str, float], ...] = ()


_OfExecutions = Submitted | Sized | FenceSignalled | Steered | Rerouted | Stopped | Closed
_OfProcesses = JobEnded | Spared | WorkersChanged | ReplicaChanged | WorkerLost | ErrandStarted | ErrandEnded
Event = _OfExecutions | _OfProcesses | TimePassed
_ForJobs = StartJob | Pause | Resume | AbortJob | RecallJob | KillWorker
Command = _ForJobs | NeedWorker | NeedReplica | VariantFailed | Steer | Stranded | EndExecution
