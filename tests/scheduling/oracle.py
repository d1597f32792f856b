"""A plain model of promises 1 and 4, which checks every command that the scheduler gives."""

import dataclasses
import math

from nnsched import (
    DeadlineMissedError,
    DependencyError,
    ExecutionError,
    SupersededError,
)
from nnsched._scheduling import events as e
from nnsched._scheduling.scheduler import Scheduler
from tests.scheduling.routes import CORES, OWN

DEVICES = ("a", "b", "cpu", "other")


@dataclasses.dataclass
class Live:
    request: e.Submitted
    needs: list[set[int]]
    arrival: int
    deadline: float
    fences: int
    producers: set[int]
    started: set[int] = dataclasses.field(default_factory=set)
    finished: set[int] = dataclasses.field(default_factory=set)
    bodies: dict[int, tuple] = dataclasses.field(default_factory=dict)  # the one that each steered step is in
    asking: set[int] = dataclasses.field(default_factory=set)  # steps that wait to be steered
    jobs: set[int] = dataclasses.field(default_factory=set)  # of this attempt
    released: float = math.inf
    has_started: bool = False
    is_stranded: bool = False
    failed_producer: bool = False

    @property
    def steps(self):
        return self.request.plan.steps

    def is_ready(self, step):
        is_open = not self.steps[step].nested or any(step in body for body in self.bodies.values())
        is_free = not (self.fences or self.producers or self.is_stranded)
        return is_free and is_open and step not in self.started and self.needs[step] <= self.finished

    def forget_progress(self):
        self.started, self.finished, self.bodies, self.asking, self.jobs = set(), set(), {}, set(), set()


class Oracle:
    def __init__(self, min_share):
        """With a share for starved work, the order of urgency is not checked."""
        self.scheduler, self.is_strict, self.now = Scheduler(min_share=min_share), not min_share, 0.0
        self.live, self.ended, self.jobs, self.workers, self.steps = {}, {}, {}, {}, {}
        self.doomed, self.paused, self.offline, self.seen = set(), set(), set(), set()
        self.asked, self.displaced, self.held = set(), set(), {}

    def recall(self, job):
        for live in filter(None, map(self.live.get, job.executions)):
            if job.job in live.jobs:
                live.jobs.remove(job.job)
                live.started.remove(job.step)

    def wake(self):
        self.send(e.TimePassed())

    def note_release(self, live):
        if not live.fences and not live.producers and not live.failed_producer:
            live.released = self.now
            live.deadline = min(live.deadline, self.now + live.request.after_fence)

    def urgency(self, number):
        live = self.live[number]
        lent = (self.urgency(other) for other, consumer in self.live.items() if number in consumer.producers)
        return min([(-live.request.priority, live.deadline), *lent])

    def ready(self, device):
        return [
            (self.urgency(number), live.arrival, number, step)
            for number, live in self.live.items()
            for step, needs in enumerate(live.steps)
            if needs.device == device and live.is_ready(step)
        ]

    def is_held_back(self, device):
        """Whether the first of some priority is to wait for those of its plan that are under way."""
        ready = sorted(self.ready(device))
        for urgency, arrival, number, _ in {each[0][0]: each for each in reversed(ready)}.values():
            plan = self.live[number].request.plan
            others = [
                (self.urgency(other), live.arrival)
                for other, live in self.live.items()
                if live.request.plan is plan and live.jobs
            ]
            ahead = sum(other < (urgency, arrival) for other in others)
            if len(plan.steps) > 1 and not self.live[number].jobs and ahead >= plan.capacity:
                return True
        return False

    def send(self, event):
        self.event = event
        for command in self.scheduler.handle(event, self.now):
            self.seen.add(type(command))
            self.perform(command)
        if self.scheduler.next_deadline <= self.now and not isinstance(event, e.TimePassed):
            return self.wake()
        busy = self.doomed | {job.worker for job in self.jobs.values()}
        idle = {device for worker, device in self.workers.items() if worker not in busy}
        idle = {device for device in idle if not self.is_held_back(device)}
        assert not any(self.ready(device) for device in idle if device in OWN)
        assert not any(map(self.ready, self.offline))
        for live in self.live.values():
            assert not any(self.is_due_to_steer(live, step) for step in live.request.plan.owners.values())
        self.check_cores(idle)
        self.check_held()
        assert not any(live.failed_producer for live in self.live.values())
        earliest = min((live.deadline for live in self.live.values()), default=math.inf)
        assert self.now < self.scheduler.next_deadline <= earliest

    def perform(self, command):
        match command:
            case e.EndExecution():
                self.check_end(command)
            case e.KillWorker():
                (job,) = (job for job in self.jobs.values() if job.worker == command.worker)
                assert not self.wanting(job)
                self.doomed.add(command.worker)
            case e.NeedWorker():
                assert command.step_set not in self.asked
                self.asked.add(command.step_set)
            case e.AbortJob(is_displaced=True):
                self.displaced.add(command.job)
                assert self.workers[command.worker] in self.asked
            case e.RecallJob():
                self.recall(self.held[command.worker])
            case e.StartJob(since=None):
                self.check_start(command)
            case e.StartJob():
                assert self.jobs[command.job].executions == command.executions
                for number in self.wanting(command):
                    self.live[number].has_started = True
            case e.Pause():
                self.paused.add(command.process)
            case e.Resume():
                self.paused.remove(command.process)
            case e.Steer():
                live, step = self.live[command.execution], command.step
                assert self.is_due_to_steer(live, step)
                live.has_started = True
                live.bodies.pop(step, None)
                live.started.add(step)
                live.asking.add(step)
            case e.Stranded():
                live = self.live[command.execution]
                assert live.request.rescuable and not live.is_stranded
                assert command.cause is not e.Cause.OFFLINE or live.steps[command.step].device in self.offline
                live.forget_progress()
                live.has_started = live.is_stranded = True

    def is_due_to_steer(self, live, step):
        return live.finished.issuperset(live.bodies[step]) if step in live.bodies else live.is_ready(step)

    def wanting(self, job):
        return [number for number in job.executions if number in self.live and job.job in self.live[number].jobs]

    def check_cores(self, idle):
        """They are never oversubscribed, and whatever could run lacks them only because of its equals or betters."""
        jobs = [job for job in self.jobs.values() if self.steps[job.job].pausable and job.worker not in self.doomed]
        running = [job for job in jobs if job.worker not in self.paused]
        assert sum(self.steps[job.job].threads for job in running) <= CORES[0].size
        assert self.paused <= {job.worker for job in jobs} | self.doomed
        # A job that nobody wants has a priority that is not its own.
        if not self.is_strict or self.doomed or any(not self.wanting(job) for job in jobs):
            return

        def urgency(job):
            return min(map(self.urgency, self.wanting(job)))

        def goes_before(job, other):
            """For up to half its time, a deadline may wait for a later one of its priority."""
            own = self.urgency(other)
            is_patient = own[0] == urgency(job)[0] and self.now < (self.live[other].released + own[1]) / 2
            return urgency(job) <= own or is_patient

        wanting = [(self.wanting(job), self.steps[job.job].threads) for job in jobs if job not in running]
        for device in set(DEVICES) - set(OWN):
            for (negated, _), _, number, step in self.ready(device):
                wanted = self.live[number].request.plan.steps[step]
                alike = [job for job in jobs if self.workers[job.worker] == device and urgency(job)[0] == negated]
                if device not in idle or sum(goes_before(job, number) for job in alike) >= wanted.width:
                    return  # a job that holds a worker may be running on its behalf
                wanting.append(([number], wanted.threads))
        if wanting:
            first = min(min(map(self.urgency, numbers)) for numbers, _ in wanting)
            assert any(
                threads + sum(self.steps[job.job].threads for job in running if goes_before(job, number)) > 2
                for numbers, threads in wanting
                for number in numbers
                if self.urgency(number) == first
            )

    def check_held(self):
        """Nothing that is queued should go before a job that a worker holds."""
        for job in self.held.values():
            for number in self.wanting(job):
                urgency, arrival = self.urgency(number), self.live[number].arrival
                queued = (each for device in set(DEVICES) - set(OWN) for each in self.ready(device))
                assert not any(each[0][0] == urgency[0] and each[:2] < (urgency, arrival) for each in queued)

    def check_start(self, job):
        members = [self.live[number] for number in job.executions]
        device = self.workers[job.worker]
        self.steps[job.job] = members[0].request.plan.steps[job.step]
        (priority,) = {-self.urgency(number)[0] for number in job.executions}
        assert self.now < min(live.deadline for live in members) == job.deadline
        assert sum(other.worker == job.worker for other in self.jobs.values()) == job.is_held
        assert job.worker not in self.held
        assert device == self.steps[job.job].device and len(members) <= self.steps[job.job].max_rows
        # On shared cores, a job may fill a gap that is too small for one of a higher priority.
        is_one_line = device in OWN and self.is_strict and not self.is_held_back(device)
        rivals = [each for each in self.ready(device) if is_one_line or each[0][0] == -priority]
        assert min(rivals)[2:] == (job.executions[0], job.step) or not self.is_strict
        assert device not in self.offline
        for number, live in zip(job.executions, members, strict=True):
            assert (number, job.step) in [each[2:] for each in rivals]
            live.started.add(job.step)
            live.jobs.add(job.job)
            live.has_started |= not job.is_held
        if job.is_held:
            self.held[job.worker] = job
        else:
            self.jobs[job.job] = job

    def check_end(self, end):
        assert end.execution not in self.ended
        live = self.live.pop(end.execution)
        self.ended[end.execution] = end.error
        if end.error is None:
            assert all(step in live.finished for step, needs in enumerate(live.steps) if not needs.nested)
            assert self.now < live.deadline
        if type(end.error) is DeadlineMissedError:
            assert live.deadline < math.inf or live.request.after_fence < math.inf
            assert self.now >= live.deadline or end.error.phase == "refused"
        if isinstance(end.error, SupersededError):
            assert self.event.replaces == end.execution and not live.has_started
            self.live[self.event.execution].arrival = live.arrival
        assert not isinstance(end.error, ExecutionError)
        if isinstance(end.error, DependencyError):
            assert live.failed_producer
        for consumer in self.live.values():
            if end.execution in consumer.producers:
                consumer.producers.remove(end.execution)
                consumer.failed_producer |= end.error is not None
                self.note_release(consumer)
