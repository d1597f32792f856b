"""Drives the scheduler with random events, and checks promises 1 and 4 against a plain model of them."""

import dataclasses
import itertools
import math
import random

import pytest

from nnsched import DeadlineMissedError, DependencyError, DeviceLostError, ExecutionCancelledError, Priority
from nnsched._scheduling import events as e
from nnsched._scheduling.scheduler import Scheduler

DEVICES = ("a", "b", "c")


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
        self.live, self.ended, self.jobs, self.workers = {}, {}, {}, {}
        self.doomed = set()
        for device in (*DEVICES, "a"):
            self.add_worker(device)

    def add_worker(self, device):
        self.workers[worker := next(self.numbers)] = device
        self.send(e.WorkerReady(worker, device))

    def submit(self):
        pick = self.random
        needs = [{earlier for earlier in range(step) if pick.random() < 0.5} for step in range(pick.randint(1, 4))]
        successors = tuple(tuple(s for s, before in enumerate(needs) if step in before) for step in range(len(needs)))
        route = e.Route("m", tuple(pick.choices(DEVICES, k=len(needs))), tuple(map(len, needs)), successors)
        producers = pick.sample(sorted(self.live), min(len(self.live), pick.choice([0, 0, 1, 2])))
        deadline = self.now + pick.choice([math.inf, math.inf, 0, 2, 5, 20])
        after_fence, fences = pick.choice([math.inf, math.inf, 0, 3]), pick.choice([0, 0, 0, 1, 2])
        number = next(self.numbers)
        request = e.Submitted(
            number, route, pick.choice(list(Priority)), deadline, after_fence, tuple(producers), fences
        )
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
        if self.jobs:
            job = self.jobs.pop(self.random.choice(sorted(self.jobs)))
            error = DeviceLostError() if self.random.random() < errors else None
            if job.execution in self.live and not error:
                self.live[job.execution].finished.add(job.step)
            self.send(e.JobEnded(job.job, error))

    def cancel(self):
        if known := [*self.live, *list(self.ended)[-2:]]:
            self.send(e.Stopped(number := self.random.choice(known), ExecutionCancelledError()))
            assert number in self.ended

    def replace_worker(self):
        device = self.workers.pop(worker := self.random.choice(sorted(self.doomed or self.workers)))
        self.doomed.discard(worker)
        self.jobs = {number: job for number, job in self.jobs.items() if job.worker != worker}
        self.send(e.WorkerLost(worker, DeviceLostError()))
        self.add_worker(device)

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
            if live.request.route.devices[step] == device and step not in live.started and needs <= live.finished
        ]

    def send(self, event):
        for command in self.scheduler.handle(event, self.now):
            match command:
                case e.EndExecution():
                    self.check_end(command)
                case e.KillWorker():
                    assert all(
                        job.execution in self.ended for job in self.jobs.values() if job.worker == command.worker
                    )
                    self.doomed.add(command.worker)
                case e.StartJob():
                    self.check_start(command)
        busy = self.doomed | {job.worker for job in self.jobs.values()}
        assert not any(self.ready(device) for worker, device in self.workers.items() if worker not in busy)
        assert not any(live.failed_producer for live in self.live.values())
        earliest = min((live.deadline for live in self.live.values()), default=math.inf)
        assert self.now < self.scheduler.next_deadline <= earliest

    def check_start(self, job):
        live = self.live[job.execution]
        assert self.now < live.deadline == job.deadline
        assert all(other.worker != job.worker for other in self.jobs.values())
        assert min(self.ready(self.workers[job.worker]))[1:] == (job.execution, job.step)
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
            assert self.now >= live.deadline
        if isinstance(end.error, DependencyError):
            assert live.failed_producer
        for consumer in self.live.values():
            if end.execution in consumer.producers:
                consumer.producers.remove(end.execution)
                consumer.failed_producer |= end.error is not None
                self.note_release(consumer)


@pytest.mark.parametrize("seed", range(60))
def test_every_execution_ends_once_in_time_and_in_order(seed):
    world = World(seed)
    actions = [world.submit, world.signal, world.end_job, world.cancel, world.replace_worker, world.wake]
    for action in world.random.choices(actions, [10, 4, 6 + seed % 3 * 6, 1, 0.3, 1], k=400):
        world.now += world.random.choice([0, 0, 0, 0.25, 0.5])
        action()
        if world.doomed and world.random.random() < 0.3:
            world.replace_worker()
    while world.doomed:
        world.replace_worker()
    for _ in range(2000):
        world.signal()
        world.end_job(errors=0)
    assert not world.live
    assert {type(error) for error in world.ended.values()} >= {type(None), DeadlineMissedError, DependencyError}
