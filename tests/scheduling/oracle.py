"""A plain model of promises 1 and 4, which checks every command that the scheduler gives."""

import dataclasses
import math

from nnsched import (
    DeadlineMissedError,
    DependencyError,
    ExecutionError,
    SupersededError,
)
from nnsched._scheduling.tuning import SLICE, SMALL_PART
from tests.scheduling import named as e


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
    is_confined: bool = False  # a step of it has failed on another variant than the first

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
    """Workers go by the step set that they hold, which is a `Holders`."""

    def __init__(self, min_share, cores):
        self.scheduler, self.min_share, self.now = e.Scheduler(min_share=min_share, cores=cores), min_share, 0.0
        self.live, self.ended, self.jobs, self.workers = {}, {}, {}, {}
        self.doomed, self.paused, self.offline, self.seen = set(), set(), set(), set()
        self.asked, self.displaced, self.held = {}, set(), {}
        self.began, self.longest = {}, 0.0  # when each job did, and the most that any has taken
        self.wanting_since = {}  # by each kind of work that could be given a slice
        self.overtaken_since = {}
        self.has_spread = False
        self.slices = self.orders_checked = 0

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

    def ready(self):
        return [
            (self.urgency(number), live.arrival, number, step)
            for number, live in self.live.items()
            for step, needs in enumerate(live.steps)
            if needs.first and live.is_ready(step)
        ]

    def kind(self, number):
        negated, deadline = self.urgency(number)
        return self.live[number].request.tenant, negated, deadline < math.inf

    def may_be_held_back(self, number):
        """Whether some of its plan that go before it are under way."""
        own = self.live[number]
        others = (each for each, live in self.live.items() if live.request.plan is own.request.plan and live.jobs)
        ahead = sum(
            (self.urgency(each), self.live[each].arrival) < (self.urgency(number), own.arrival) for each in others
        )
        return len(own.steps) > 1 and not own.jobs and ahead > sum(bool(needs.first) for needs in own.steps)

    def send(self, event):
        self.event = event
        for command in self.scheduler.handle(event, self.now):
            self.seen.add(type(command))
            self.perform(command)
        if self.scheduler.next_deadline <= self.now:
            return self.wake()
        ready = self.ready()
        assert not any(self.live[number].steps[step].first.holders in self.offline for *_, number, step in ready)
        for live in self.live.values():
            assert not any(self.is_due_to_steer(live, step) for step in live.request.plan.owners.values())
        for number, live in self.live.items():
            if not (live.fences or live.producers):
                self.wanting_since.setdefault(self.kind(number), self.now)
        self.check_cores(ready)
        self.check_held(ready)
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
                self.asked[command.step_set] = command.count
            case e.VariantFailed():
                assert command.variant is not self.live[command.execution].steps[command.step].first
            case e.AbortJob(is_displaced=True):
                self.displaced.add(command.job)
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
                assert command.cause is not e.Cause.OFFLINE or live.steps[command.step].first.holders in self.offline
                live.forget_progress()
                live.has_started = live.is_stranded = True

    def is_due_to_steer(self, live, step):
        return live.finished.issuperset(live.bodies[step]) if step in live.bodies else live.is_ready(step)

    def wanting(self, job):
        return [number for number in job.executions if number in self.live and job.job in self.live[number].jobs]

    def check_cores(self, ready):
        """They are never oversubscribed, and the first of what could run lacks them only for its equals or betters."""
        running = [job for job in self.jobs.values() if job.worker not in self.paused]
        for budget in {budget for job in running for budget in job.variant.budgets}:
            assert sum(job.variant.threads for job in running if budget in job.variant.budgets) <= budget.size
        assert self.paused <= {job.worker for job in self.jobs.values() if job.variant.pausable}
        before, self.overtaken_since = self.overtaken_since, {}
        if self.doomed or not all(map(self.wanting, self.jobs.values())):
            return  # a job that nobody wants has a priority that is not its own

        # Each as its urgency, its name, and the variants that all have to be free for it to be sure of a start.
        waiting = [
            (min(map(self.urgency, self.wanting(job))), job.job, [job.variant])
            for job in self.jobs.values()
            if job.worker in self.paused
        ]
        idle = {
            holders
            for worker, holders in self.workers.items()
            if worker not in {job.worker for job in self.jobs.values()}
        }
        lacks_a_worker = []
        for urgency, _, number, step in ready:
            variants = [variant for widths in self.live[number].steps[step].devices for variant in widths]
            if not idle.issuperset(variant.holders for variant in variants):
                lacks_a_worker.append(urgency)  # so a job that has its worker may be running on its behalf
            elif not any(self.may_be_held_back(each[2]) for each in ready if each[0] <= urgency):
                waiting.append((urgency, (number, step), variants))

        for urgency, name, variants in waiting:
            if min(lacks_a_worker, default=(1, 0)) <= urgency:
                continue
            self.orders_checked += 1
            jobs = [job for job in running if self.keeps_its_cores(job, urgency)]
            if not all(self.fits(variant, jobs) for variant in variants):
                continue
            # It could have started. One of its priority may be waited for, for a small part of the time that is left.
            peers = [job for job in running if self.keeps_its_cores(job, (urgency[0], math.inf))]
            deadlines = [each[0][1] for each in waiting if each[0][0] == urgency[0] and each[0][1] < math.inf]
            since = before.get(name, self.now)
            is_patient = self.now <= since + SMALL_PART * (max(deadlines, default=since + 1) - since)
            if (
                is_patient
                and (urgency[1] == math.inf or not all(self.fits(variant, peers) for variant in variants))
                and peers
            ):
                self.overtaken_since[name] = since
            else:
                self.check_slice(running, jobs, variants)

    def keeps_its_cores(self, job, urgency):
        """Beside work with this urgency. On busy cores, a job that has started counts as due when it has to go on."""
        negated, deadline = min(map(self.urgency, self.wanting(job)))
        is_narrow = job.variant.threads < job.variant.budgets[0].size
        return not job.variant.pausable or (negated, deadline - self.longest * is_narrow) <= urgency

    def fits(self, variant, jobs):
        taken = (
            sum(job.variant.threads for job in jobs if budget in job.variant.budgets) for budget in variant.budgets
        )
        return all(each + variant.threads <= budget.size for each, budget in zip(taken, variant.budgets, strict=True))

    def check_slice(self, running, betters, variants):
        """It is out of order, so one kind of work that has wanted cores for a second must be having its slice."""
        assert self.min_share and self.scheduler.next_deadline <= self.now + SLICE + 1e-9
        kinds = {self.kind(self.wanting(job)[0]) for job in running}
        starved = (kind for kind in kinds if self.now - self.wanting_since[kind] >= 1)
        assert any(
            not all(
                self.fits(
                    variant, [job for job in running if job in betters or self.kind(self.wanting(job)[0]) == kind]
                )
                for variant in variants
            )
            for kind in starved
        )
        self.slices += 1

    def check_held(self, ready):
        """Nothing of its priority that is queued for its cores should go before a job that a worker holds."""
        for job in self.held.values():
            for number in self.wanting(job)[:1]:
                urgency, arrival = self.urgency(number), self.live[number].arrival
                for its_urgency, its_arrival, other, step in ready:
                    devices = self.live[other].steps[step].devices
                    is_rival = len(devices) == 1 and devices[0][0].budgets[-1] is job.variant.budgets[-1]
                    assert not (
                        is_rival and its_urgency[0] == urgency[0] and (its_urgency, its_arrival) < (urgency, arrival)
                    )

    def check_start(self, job):
        members, needs = [self.live[number] for number in job.executions], self.live[job.executions[0]].steps[job.step]
        (priority,) = {-self.urgency(number)[0] for number in job.executions}
        assert self.now < min(live.deadline for live in members) == job.deadline
        assert sum(other.worker == job.worker for other in self.jobs.values()) == job.is_held
        assert job.worker not in self.held and self.workers[job.worker] is job.variant.holders
        assert any(job.variant in widths for widths in needs.devices) and len(members) <= needs.max_rows
        assert needs.first.holders not in self.offline
        self.began[job.job] = self.now
        rivals = [each for each in self.ready() if each[0][0] == -priority]
        # Those with deadlines are promised a device each, and so keep their order only if there is no choice.
        own = [each for each in rivals if self.kind(each[2]) == self.kind(job.executions[0]) and each[3] == job.step]
        own = [each for each in own if self.live[each[2]].request.plan is members[0].request.plan]
        if not any(self.live[each[2]].is_confined for each in own) and (
            min(own)[0][1] == math.inf or not self.has_spread
        ):
            assert min(own)[2] == job.executions[0]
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
