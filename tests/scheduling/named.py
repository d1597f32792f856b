"""The scheduler with names for its executions and numbers for its jobs, so that its commands are easy to compare."""

import math

import msgspec

from nnsched import Priority
from nnsched._scheduling import events, scheduler
from nnsched._scheduling.events import *  # noqa: F403
from nnsched._scheduling.state import ScheduledExecution
from nnsched._terms import Terms


class Submitted(msgspec.Struct, frozen=True):
    execution: object
    plan: object
    tenant: object
    name: str
    priority: Priority = Priority.MEDIUM
    deadline: float = math.inf
    after_fence: float = math.inf
    producers: tuple = ()
    follows: object = None
    fences: int = 0
    replaces: object = None
    shapes: tuple | None = ()
    loop_timeout: float = math.inf
    rescuable: bool = False
    has_buffers: bool = False
    held_up: float = 0.0
    devices: dict | None = None
    is_deadline_fixed: bool = False


class StartJob(msgspec.Struct, frozen=True):
    job: int
    worker: int
    executions: list
    step: int
    variant: object
    deadline: float
    rows: list | None = None
    is_held: bool = False
    since: float | None = None


AbortJob = msgspec.defstruct("AbortJob", ["job", "worker", ("is_displaced", bool, False)])
RecallJob = msgspec.defstruct("RecallJob", ["job", "worker"])
KillWorker = msgspec.defstruct("KillWorker", ["worker", "job"])


class Scheduler:
    def __init__(self, **options):
        self.real = scheduler.Scheduler(**options)
        self.executions, self._names, self._jobs = {}, {}, {}

    def __getattr__(self, name):
        return getattr(self.real, name)

    def handle(self, event, now):
        return [self._named(command) for command in self.real.handle(self._real(event, now), now)]

    def _real(self, event, now):
        if isinstance(event, Submitted):
            return self._submitted(event, now)
        if hasattr(event, "execution"):
            return msgspec.structs.replace(event, execution=self.executions[event.execution])
        if hasattr(event, "executions"):
            return msgspec.structs.replace(event, executions=[self.executions[name] for name in event.executions])
        return msgspec.structs.replace(event, job=self._jobs[event.job]) if hasattr(event, "job") else event

    def _submitted(self, event, now):
        given, known = msgspec.structs.asdict(event), self.executions
        terms = Terms(now, **{name: given[name] for name in Terms.__struct_fields__ if name in given})
        others = {name: given[name] for name in ("name", "shapes", "fences", "rescuable", "has_buffers", "devices")}
        execution = known[event.execution] = ScheduledExecution(terms, event.tenant.route(event.plan), **others)
        self._names[execution] = event.execution
        producers = [known[name] for name in event.producers]
        return events.Submitted(execution, producers, known.get(event.follows), known.get(event.replaces))

    def _named(self, command):
        match command:
            case events.StartJob(job, is_held, since):
                self._jobs[job.number] = job
                names = [self._names[member.execution] for member in job.members]
                deadline = min(member.execution.deadline for member in job.members)
                rows = [member.size.rows for member in job.members] if names[1:] else None
                return StartJob(job.number, job.worker, names, job.step, job.variant, deadline, rows, is_held, since)
            case events.AbortJob(job, is_displaced):
                return AbortJob(job.number, job.worker, is_displaced)
            case events.RecallJob(job):
                return RecallJob(job.number, job.worker)
            case events.KillWorker(job):
                return KillWorker(job.worker, job.number)
        if hasattr(command, "execution"):
            return msgspec.structs.replace(command, execution=self._names[command.execution])
        return command
