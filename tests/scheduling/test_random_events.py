"""Drives the scheduler with random events, and checks promises 1 and 4 against a plain model of them."""

import dataclasses
import itertools
import math
import random

import pytest

from nnsched import DeadlineMissedError, DependencyError, DeviceLostError, ExecutionCancelledError, Priority
from nnsched._scheduling import events as e
from nnsched._scheduling.route import Route
from nnsched._scheduling.scheduler import Scheduler
from tests.scheduling.routes import CORES, OWN, lanes_of, stage

DEVICES = ("a", "b", "cpu", "other")


@dataclasses.dataclass
class Live:
    request: e.Submitted
    needs: list[set[int]]
    deadline: float
    fences: int
    producers: set[int]
    started: set[int] = dataclasses.field(default_factory=set)
    finished: set[int] = dataclasses.field(default_factory=set)
    failed_producer: bool = False


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scheduler = Scheduler()
        self.now = 0.0
        self.numbers = itertools.count()
        self.live, self.ended, self.jobs, self.workers, self.stages = {}, {}, {}, {}, {}
        self.doomed, self.paused = set(), set()
        self.plans = [self.make_plan() for _ in range(5)]
        for device in DEVICES:
            for lane in lanes_of(device):
                self.add_worker(device, lane)

    def add_worker(self, *place):
        self.workers[worker := next(self.numbers)] = place
        self.send(e.WorkerReady(worker, *place))

    def make_plan(self):
        pick = self.random
        needs = [{earlier for earlier in range(step) if pick.random() < 0.5} for step in range(pick.randint(1, 4))]
        options = {"threads": pick.choice([1, 2]), "max_rows": pick.choice([1, 3])}
        stages = []
        for step, before in enumerate(needs):
            successors = tuple(later for later, its in enumerate(needs) if step in its)
            stages.append(stage(pick.choice(DEVICES), len(before), successors, **options))
        return Route("m", tuple(stages)), needs

    def submit(self):
        pick = self.random
        route, needs = pick.choice(self.plans)
        producers = tuple(pick.sample(sorted(self.live), min(len(self.live), pick.choice([0, 0, 1, 2]))))
        deadline = self.now + pick.choice([math.inf, math.inf, 0, 2, 5, 20])
        after_fence, fences = pick.choice([math.inf, math.inf, 0, 3]), pick.choice([0, 0, 0, 1, 2])
        number, priority = next(self.numbers), pick.choice(list(Priority))
        request = e.Submitted(number, route, priority, deadline, after_fence, producers, fences, shapes=((1,),))
        self.live[number] = Live(request, needs, deadline, fences, set(producers))
        self.note_release(self.live[number])
        self.send(request)

    def signal(self):
        if fenced := [number for number, live in self.live.items() if live.fences]:
            live = self.live[number := self.random.choice(fenced)]
            live.fences -= 1
            self.note_release(live)
            self.send(e.FenceSignalled(number))

    def end_job(self, errors=0.05):
        """One that is running, so that a job paused for ever would be seen."""
        if running := [number for number, job in self.jobs.items() if job.worker not in self.paused]:
            job = self.jobs.pop(self.random.choice(running))
            error = DeviceLostError() if self.random.random() < errors else None
            self.note_end(job, error)
            self.send(e.JobEnded(job.job, error))

    def note_end(self, job, error):
        for live in filter(None, map(self.live.get, job.executions)):
            if not error:
                live.finished.add(job.step)
            elif len(job.executions) > 1:
                live.started.remove(job.step)

    def cancel(self):
        if known := [*self.live, *list(self.ended)[-2:]]:
            self.send(e.Stopped(number := self.random.choice(known), ExecutionCancelledError()))
            assert number in self.ended

    def replace_worker(self):
        place = self.workers.pop(worker := self.random.choice(sorted(self.doomed or self.workers)))
        self.doomed.discard(worker)
        self.paused.discard(worker)
        for job in [job for job in self.jobs.values() if job.worker == worker]:
            self.note_end(self.jobs.pop(job.job), DeviceLostError())
        self.send(e.WorkerLost(worker, DeviceLostError()))
        self.add_worker(*place)

    def wake(self):
        self.send(e.TimePassed())

    def note_release(self, live):
        if not live.fences and not live.producers and not live.failed_producer:
            live.deadline = min(live.deadline, self.now + live.request.after_fence)

    def urgency(self, number):
        live = self.live[number]
        lent = (self.urgency(other) for other, consumer in self.live.items() if number in consumer.producers)
        return min([(-live.request.priority, live.deadline), *lent])

    def ready(self, device):
        return [
            (self.urgency(number), number, step)
            for number, live in self.live.items()
            if not live.fences and not live.producers
            for step, needs in enumerate(live.needs)
            if live.request.route.stages[step].device == device and step not in live.started and needs <= live.finished
        ]

    def send(self, event):
        for command in self.scheduler.handle(event, self.now):
            match command:
                case e.EndExecution():
                    self.check_end(command)
                case e.KillWorker():
                    (job,) = (job for job in self.jobs.values() if job.worker == command.worker)
                    assert self.live.keys().isdisjoint(job.executions)
                    self.doomed.add(command.worker)
                case e.StartJob():
                    self.check_start(command)
                case e.PauseJob():
                    assert self.stages[command.job].pausable and command.job in self.jobs
                    self.paused.add(command.worker)
                case e.ResumeJob():
                    self.paused.remove(command.worker)
        busy = self.doomed | {job.worker for job in self.jobs.values()}
        idle = {place for worker, place in self.workers.items() if worker not in busy}
        assert not any(self.ready(device) for device, _ in idle if device in OWN)
        self.check_cores(idle)
        assert not any(live.failed_producer for live in self.live.values())
        earliest = min((live.deadline for live in self.live.values()), default=math.inf)
        assert self.now < self.scheduler.next_deadline <= earliest

    def check_cores(self, idle):
        """They are never oversubscribed, and whatever could run lacks them only because of its equals or betters."""
        jobs = [job for job in self.jobs.values() if self.stages[job.job].pausable and job.worker not in self.doomed]
        running = [job for job in jobs if job.worker not in self.paused]
        assert sum(self.stages[job.job].threads for job in running) <= CORES[0].size
        if self.doomed or any(self.live.keys().isdisjoint(job.executions) for job in jobs):
            return

        def priority(job):
            return max(-self.urgency(number)[0] for number in job.executions if number in self.live)

        wanting = [(priority(job), self.stages[job.job].threads) for job in jobs if job not in running]
        for device in set(DEVICES) - set(OWN):
            for (negated, _), number, step in self.ready(device):
                wanted = self.live[number].request.route.stages[step]
                if idle.isdisjoint((device, lane) for lane in wanted.lanes[-negated]):
                    return  # a job that holds a worker may be running on its behalf
                wanting.append((-negated, wanted.threads))
        if wanting:
            level, threads = max(wanting)
            assert sum(self.stages[job.job].threads for job in running if priority(job) >= level) + threads > 2

    def check_start(self, job):
        members = [self.live[number] for number in job.executions]
        device, lane = self.workers[job.worker]
        self.stages[job.job] = members[0].request.route.stages[job.step]
        (priority,) = {-self.urgency(number)[0] for number in job.executions}
        assert self.now < min(live.deadline for live in members) == job.deadline
        assert all(other.worker != job.worker for other in self.jobs.values()) and job.worker not in self.paused
        assert lane in self.stages[job.job].lanes[priority] and len(members) <= self.stages[job.job].max_rows
        # On shared cores, a job may fill a gap that is too small for one of a higher priority.
        rivals = [each for each in self.ready(device) if device in OWN or each[0][0] == -priority]
        assert min(rivals)[1:] == (job.executions[0], job.step)
        for number, live in zip(job.executions, members, strict=True):
            assert (number, job.step) in [each[1:] for each in rivals]
            live.started.add(job.step)
        self.jobs[job.job] = job

    def check_end(self, end):
        assert end.execution not in self.ended
        live = self.live.pop(end.execution)
        self.ended[end.execution] = end.error
        if end.error is None:
            assert len(live.finished) == len(live.needs)
            assert self.now < live.deadline
        if isinstance(end.error, DeadlineMissedError):
            assert live.deadline < math.inf or live.request.after_fence < math.inf
            assert self.now >= live.deadline or end.error.phase == "refused"
        if isinstance(end.error, DependencyError):
            assert live.failed_producer
        for consumer in self.live.values():
            if end.execution in consumer.producers:
                consumer.producers.remove(end.execution)
                consumer.failed_producer |= end.error is not None
                self.note_release(consumer)


@pytest.mark.parametrize("seed", range(100))
def test_every_execution_ends_once_in_time_and_in_order(seed):
    world = World(seed)
    actions = [world.submit, world.signal, world.end_job, world.cancel, world.replace_worker, world.wake]
    for action in world.random.choices(actions, [10, 4, 6 + seed % 3 * 6, 1, 0.3, 1], k=400):
        world.now += world.random.choice([0, 0, 0, 0.125, 0.25])
        action()
        if world.doomed and world.random.random() < 0.3:
            world.replace_worker()
    while world.doomed:
        world.replace_worker()
    for _ in range(2000):
        world.signal()
        world.end_job(errors=0)
    assert not world.live and not world.paused
    assert {type(error) for error in world.ended.values()} >= {type(None), DeadlineMissedError, DependencyError}
