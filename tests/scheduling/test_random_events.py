"""Drives the scheduler with random events, and checks promises 1 and 4 against a plain model of them."""

import functools
import itertools
import math
import random
import typing

import msgspec
import pytest

from nnsched import (
    DeadlineMissedError,
    DependencyError,
    DeviceLostError,
    ExecutionCancelledError,
    ExecutionError,
    Priority,
    SupersededError,
)
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.plan import Holders, StepNeeds, Variant
from tests.scheduling import named as e
from tests.scheduling.oracle import Live, Oracle
from tests.scheduling.routes import Model

CORES = 1, 2, 16, 64


class World(Oracle):
    """Two CPU devices, of which one has only half the cores; a GPU; and two devices that cannot be paused."""

    def __init__(self, seed):
        super().__init__(min_share=(0, 0.05, 0.05, 0, 0.3)[seed % 5], cores=(cores := CORES[seed // 4 % 4]))
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.is_plain = seed % 4 == 3  # most requests are of the kind that a worker may hold ready
        every = Budget(cores, is_cpu=True)
        self.budgets = {"cpu": (every,), "half": (Budget(max(1, cores // 2), is_cpu=True), every)}
        self.budgets |= {name: (Budget(1),) for name in ("gpu", "a", "b")}
        self.step_sets = {}  # by number: the device, and its holders
        self.plans = [self.make_plan() for _ in range(1 + seed // 16 % 2 if self.is_plain else 5)]

    def make_widths(self, device):
        budgets, widths = self.budgets[device], []
        is_whole = self.is_plain and self.random.random() < 0.7
        for threads in (
            [budgets[0].size]
            if is_whole
            else sorted(set(self.random.choices([budgets[0].size, max(1, budgets[0].size // 4), 1], k=2)), reverse=True)
        ):
            holders = Holders(next(self.numbers))
            self.step_sets[holders.step_set] = device, holders
            widths.append(Variant(device, budgets, holders, threads, pausable=device not in ("a", "b")))
            self.add_workers(holders, self.random.choice([1, 1, 4]) if budgets[0].is_cpu else 1)
        return tuple(widths)

    def announce(self, holders):
        workers = tuple(worker for worker, its in self.workers.items() if its is holders and worker not in self.doomed)
        failure = DeviceLostError() if holders in self.offline else None
        can_grow = self.step_sets[holders.step_set][0] not in ("a", "b") and len(workers) < 8
        self.asked.pop(holders.step_set, None)
        self.send(e.WorkersChanged(holders, workers, can_grow=can_grow or not workers, failure=failure))

    def add_workers(self, holders, count):
        self.workers |= dict.fromkeys(itertools.islice(self.numbers, count), holders)
        self.announce(holders)

    def grant_worker(self):
        if self.asked:
            step_set = self.random.choice(sorted(self.asked))
            self.add_workers(self.step_sets[step_set][1], min(4, self.asked[step_set]))

    def dismiss_worker(self):
        busy = self.doomed | {job.worker for job in self.jobs.values()}
        if idle := sorted(self.workers.keys() - busy):
            self.announce(self.workers.pop(self.random.choice(idle)))

    def make_step(self, **options):
        widths = self.make_widths(self.random.choice(["cpu"] if self.is_plain else ["cpu", *self.budgets]))
        return StepNeeds(self.random.choice(widths), [widths], **options)

    def make_plan(self):
        pick = self.random
        max_rows, needs, steps, outer = pick.choice([1, 3]), [], [], []
        for _ in range(1 if self.is_plain else pick.randint(1, 4)):
            bodies = []
            for _ in range(pick.choice([0, 0, 0, 0, 1, 2])):
                bodies.append(body := tuple(range(len(steps), len(steps) + pick.randint(1, 2))))
                needs += [{earlier for earlier in body if earlier < step and pick.random() < 0.5} for step in body]
                steps += [self.make_step(max_rows=max_rows, nested=True) for _ in body]
            needs.append({earlier for earlier in outer if pick.random() < 0.5})
            outer.append(len(steps))
            steps.append(StepNeeds(bodies=tuple(bodies)) if bodies else self.make_step(max_rows=max_rows))
        for step, before in enumerate(needs):
            steps[step].waits = len(before)
            steps[step].successors = tuple(later for later, its in enumerate(needs) if step in its)
        plan = Model(
            f"m{next(self.numbers)}", steps, leans_narrow=pick.random() < 0.3, padded=[[(0, 1)]] * (len(steps) == 1)
        )
        plan.may_spread = not self.is_plain
        return plan, needs

    def change_replica(self):
        plan, device = self.random.choice(self.plans)[0], self.random.choice(["cpu", "gpu", "a", "b"])
        own = self.budgets[device][-1]
        steps = [step for step, needs in enumerate(plan.steps) if needs.first and needs.first.budgets[-1] is not own]
        if not self.is_plain:
            self.has_spread, steps = True, steps * (self.random.random() < 0.8)
            self.send(e.ReplicaChanged(plan, device, {step: self.make_widths(device) for step in steps}))

    def submit(self):
        pick = self.random
        plan, needs = pick.choice(self.plans)
        producers = tuple(
            pick.sample(sorted(self.live), min(len(self.live), pick.choice([0] * (2 + 10 * self.is_plain) + [1, 2])))
        )
        replaces = pick.choice(sorted(self.live)) if self.live and pick.random() < 0.15 else None
        request = e.Submitted(
            execution=(number := next(self.numbers)),
            plan=plan,
            tenant=plan.tenant(pick.choice([0] * (2 + 30 * self.is_plain) + [1])),
            name=plan.name,
            priority=pick.choice(list(Priority)),
            deadline=self.now + pick.choice([math.inf] * (2 + 6 * self.is_plain) + [0, 2, 5, 20]),
            after_fence=pick.choice([math.inf] * (2 + 6 * self.is_plain) + [0, 3]),
            producers=producers,
            fences=pick.choice([0, 0, 0, 1, 2]),
            replaces=replaces,
            shapes=((1, 1 + 90 * (number % 3) if plan.padded else 1),),
            rescuable=pick.random() < 0.7,
        )
        self.live[number] = Live(request, needs, number, request.deadline, request.fences, set(producers))
        self.note_release(self.live[number])
        is_replaceable = replaces is not None and not self.live[replaces].has_started
        self.send(request)
        if is_replaceable and number in self.live:
            assert replaces in self.ended

    def reroute(self):
        """A stranded execution, or one that has not started."""
        if movable := [number for number, live in self.live.items() if live.is_stranded or not live.has_started]:
            live = self.live[number := self.random.choice(movable)]
            plan, live.needs = self.random.choice(self.plans)
            live.request = msgspec.structs.replace(live.request, plan=plan)
            live.forget_progress()
            live.is_stranded = False
            self.send(e.Rerouted(number, plan))

    def steer(self):
        if asking := [(number, step) for number, live in self.live.items() for step in sorted(live.asking)]:
            number, step = self.random.choice(asking)
            live = self.live[number]
            live.asking.remove(step)
            if (body := self.random.choice([None, None, *range(len(live.steps[step].bodies))])) is None:
                live.finished.add(step)
            else:
                live.bodies[step] = live.steps[step].bodies[body]
                live.started.difference_update(live.bodies[step])
                live.finished.difference_update(live.bodies[step])
            self.send(e.Steered(number, step, body))

    def switch_device(self):
        if self.offline:
            self.announce(self.offline.pop())
        else:
            self.offline.add(holders := self.random.choice(list(self.step_sets.values()))[1])
            self.announce(holders)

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
            if job.job in self.displaced and self.random.random() < 0.7:
                error = ExecutionError()
            self.note_end(job, error)
            self.go_on(job.worker)
            self.send(e.JobEnded(job.job, error))

    def go_on(self, worker):
        if job := self.held.pop(worker, None):
            self.jobs[job.job] = job

    def note_end(self, job, error):
        self.longest = max(self.longest, self.now - self.began[job.job])
        for live in filter(None, map(self.live.get, job.executions)):
            if job.job not in live.jobs:
                continue
            if not error:
                live.finished.add(job.step)
            elif (
                len(job.executions) > 1
                or isinstance(error, ExecutionError)
                or job.variant is not live.steps[job.step].first
            ):
                live.started.remove(job.step)
            live.is_confined |= isinstance(error, DeviceLostError)

    def cancel(self):
        if known := [*self.live, *list(self.ended)[-2:]]:
            self.send(e.Stopped(number := self.random.choice(known), ExecutionCancelledError()))
            assert number in self.ended

    def replace_worker(self):
        if not self.workers:
            return
        holders = self.workers.pop(worker := self.random.choice(sorted(self.doomed or self.workers)))
        self.doomed.discard(worker)
        self.paused.discard(worker)
        if worker in self.held:
            self.recall(self.held.pop(worker))
        for job in [job for job in self.jobs.values() if job.worker == worker]:
            self.note_end(self.jobs.pop(job.job), DeviceLostError())
        self.send(e.WorkerLost(worker, DeviceLostError()))
        self.announce(holders)


@functools.cache
def play(seed):
    world = World(seed)
    weights = {
        world.submit: 10,
        world.signal: 4,
        world.end_job: 3 if world.is_plain else 6 + seed % 3 * 6,
        world.steer: 6,
        world.reroute: 2,
        world.cancel: 1,
        world.wake: 1,
        world.replace_worker: 0.3,
        world.switch_device: 0.5,
        world.grant_worker: 4,
        world.dismiss_worker: 1,
        world.change_replica: seed % 3 * 0.3,
    }
    for action in world.random.choices(list(weights), weights.values(), k=500):
        world.now += world.random.choice([0, 0, 0, 0.125, 0.25])
        action()
        if world.doomed and world.random.random() < 0.3:
            world.replace_worker()
    while world.doomed:
        world.replace_worker()
    if world.offline:
        world.switch_device()
    for _ in range(5000):
        if not (world.live or world.jobs):
            break
        world.now += 0.001
        world.wake()
        world.grant_worker()
        world.reroute()
        world.steer()
        world.signal()
        world.end_job(errors=0)
    assert not world.live and not world.paused
    assert {type(error) for error in world.ended.values()} >= {type(None), DeadlineMissedError}
    return world


@pytest.mark.parametrize("seed", range(80))
def test_every_execution_ends_once_in_time_and_in_order(seed):
    play(seed)


def test_the_events_reach_every_command_and_outcome():
    worlds = list(map(play, range(80)))
    assert {kind.__name__ for world in worlds for kind in world.seen} == {
        each.__name__ for each in typing.get_args(e.Command)
    }
    assert {type(error) for world in worlds for error in world.ended.values()} >= {SupersededError, DependencyError}
    assert sum(world.orders_checked for world in worlds) > 10_000
    assert any(world.slices for world in worlds if world.min_share == 0.05)
