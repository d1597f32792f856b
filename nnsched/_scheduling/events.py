"""The scheduler's interface: the events that it is told, and then the commands that it answers with.

Processes are numbers here.
"""

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from nnsched._errors import Error
from nnsched._options import Priority
from nnsched._scheduling.plan import Holders, ScheduledPlan, Variant, Widths
from nnsched._scheduling.state import ScheduledExecution

if TYPE_CHECKING:
    from nnsched._scheduling.job import ScheduledJob

# Commands give back the objects of whoever drives the scheduler, which are of its own subclasses.
Execution = TypeVar("Execution", bound=ScheduledExecution)
Job = TypeVar("Job", bound="ScheduledJob")


# Events.


class Submitted(msgspec.Struct):
    """A new execution. It waits for its `producers`, none of which had ended when this was sent."""

    execution: ScheduledExecution
    producers: Sequence[ScheduledExecution] = ()
    follows: ScheduledExecution | None = None  # the one ahead of it in a stream, which has to end, but may fail
    replaces: ScheduledExecution | None = None  # the one that it supersedes, unless that has started


class Rerouted(msgspec.Struct, frozen=True):
    """An execution that is stranded, or has not started, is to run from the start on this plan."""

    execution: ScheduledExecution
    plan: ScheduledPlan


class Steered(msgspec.Struct, frozen=True):
    """The answer to `Steer`: the body to run, or None if the step is done."""

    execution: ScheduledExecution
    step: int
    body: int | None


class FenceSignalled(msgspec.Struct, frozen=True):
    """One of the execution's `fences` is done."""

    execution: ScheduledExecution


class Stopped(msgspec.Struct, frozen=True):
    """The execution is to end with this error: it was cancelled, or a fence failed."""

    execution: ScheduledExecution
    error: Error


class Closed(msgspec.Struct, frozen=True):
    """These executions, in order of arrival, all end with `ClosedError`."""

    executions: Sequence[ScheduledExecution]
    reason: str


class JobEnded(msgspec.Struct, frozen=True):
    """The worker has let go of the job's memory. `start` and `end` are by its own clock, as the news may be old."""

    job: "ScheduledJob"
    error: Error | None = None
    start: float = -math.inf
    end: float = math.inf


class Spared(msgspec.Struct, frozen=True):
    """The answer to a `KillWorker` that was not done: the job gets as long again."""

    job: "ScheduledJob"


class WorkersChanged(msgspec.Struct, frozen=True):
    """The `workers` that one worker group has now, best first. `home` is the one that has its device buffers.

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

    Meanwhile the process runs even if its job is paused. But if the errand `can_wait`, it is paused for urgent jobs.
    The event comes again for an errand that can wait no longer.
    """

    errand: int
    process: int
    can_wait: bool


class ErrandEnded(msgspec.Struct, frozen=True):
    errand: int


class TimePassed(msgspec.Struct, frozen=True):
    """Every answer that the workers have given has been passed on, so one that is missing is really overdue."""


# Commands.


class StartJob(msgspec.Struct, Generic[Job], frozen=True):
    """Send a job to its worker. One that `is_held` waits there, behind the job that is running.

    Unless it is recalled first, the command comes again once a held job has begun, with that moment as `since`.
    """

    job: Job
    is_held: bool = False
    since: float | None = None


class Pause(msgspec.Struct, frozen=True):
    process: int


class Resume(msgspec.Struct, frozen=True):
    process: int


class AbortJob(msgspec.Struct, Generic[Job], frozen=True):
    """Nobody wants the result, or it `is_displaced` and will run again. The worker is busy until the job ends."""

    job: Job
    is_displaced: bool = False


class RecallJob(msgspec.Struct, Generic[Job], frozen=True):
    """A held job is not to run, and whatever it gives is not wanted. Its executions are queued again."""

    job: Job


class NeedWorker(msgspec.Struct, frozen=True):
    """A step of this priority has its cores, but no worker. It could use `count` more.

    `step_set` is that of its `Holders`. If it `can_wait`, the new worker is to keep out of the way of urgent jobs while
    it loads. The command is not repeated before `WorkersChanged` has answered it.
    """

    step_set: int
    priority: Priority
    can_wait: bool = False
    count: int = 1


class NeedReplica(msgspec.Struct, Generic[Execution], frozen=True):
    """Work like this execution's step keeps waiting: so many `jobs` now. It is repeated for as long as that goes on."""

    execution: Execution
    step: int
    jobs: int
    is_urgent: bool


class VariantFailed(msgspec.Struct, Generic[Execution], frozen=True):
    """A job has lost its device or its worker, on a variant that is not the first. Its steps run again on the first."""

    execution: Execution
    step: int
    variant: Variant
    error: Error


class KillWorker(msgspec.Struct, Generic[Job], frozen=True):
    """An aborted job will not stop. Its worker stays busy until `WorkerLost`, unless the job is `Spared`."""

    job: Job


class Steer(msgspec.Struct, Generic[Execution], frozen=True):
    """A step that has bodies has its values, or one of its bodies has ended."""

    execution: Execution
    step: int


class Cause(enum.Enum):
    """Why an execution is stranded."""

    FAULT = enum.auto()  # the device failed at the step
    WORKER_LOST = enum.auto()
    OFFLINE = enum.auto()  # so the step did not run
    REJECTED = enum.auto()  # the step is a guest, whose engine refused the data


class Stranded(msgspec.Struct, Generic[Execution], frozen=True):
    """A device has failed this step. The execution waits, until its deadline, to be `Rerouted` or `Stopped`."""

    execution: Execution
    step: int
    error: Error
    cause: Cause


class EndExecution(msgspec.Struct, Generic[Execution], frozen=True):
    """Given exactly once for each execution. `fenced` is how long it waited for fences and producers.

    `cut_short` has the steps that were under way, each with its device and the moment of its start.
    """

    execution: Execution
    error: Error | None
    fenced: float
    cut_short: tuple[tuple[int, str, float], ...] = ()


_OfExecutions = FenceSignalled | Steered | Rerouted | Stopped | Closed
_OfProcesses = Spared | WorkersChanged | ReplicaChanged | WorkerLost | ErrandStarted | ErrandEnded
RareEvent = _OfExecutions | _OfProcesses | TimePassed
Event = Submitted | JobEnded | RareEvent
_ForJobs = StartJob[Any] | Pause | Resume | AbortJob[Any] | RecallJob[Any] | KillWorker[Any]
Command = _ForJobs | NeedWorker | NeedReplica[Any] | VariantFailed[Any] | Steer[Any] | Stranded[Any] | EndExecution[Any]
