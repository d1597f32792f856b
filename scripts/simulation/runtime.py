"""Stands between the real scheduler and a simulated machine, as the dispatcher and the workers do on a real one."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence

from nnsched import ExecutionError, Priority
from nnsched._dispatch.backlog import Backlog, side_by_side
from nnsched._scheduling import events
from nnsched._scheduling.plan import Budget, ScheduledPlan, StepNeeds
from nnsched._scheduling.scheduler import Scheduler
from simulation.machine import LOOK, RESULT, WORKER_START, Machine, Request, Run
from simulation.workloads import Traffic

_STRIDE = 0.005  # of an errand, between looks at whether it is paused


class SimulatedRuntime:
    """Every model has default settings, unless all are for `throughput`."""

    def __init__(self, machine: Machine, traffic: Sequence[Traffic], *, throughput: bool = False) -> None:
        self._machine, self._scheduler = machine, Scheduler(min_share=0.05, cores=machine.cores)
        self._numbers, self._alarm = itertools.count(), math.inf
        self._cpu, self._card = (Budget(machine.cores),), (Budget(1),)
        self._requests: dict[int, Request] = {}
        self._workers: dict[int, list[int]] = {}  # by step set
        self._most_workers: dict[int, int] = {}
        self._jobs: dict[int, collections.deque[tuple[int, Run]]] = collections.defaultdict(collections.deque)
        self._paused: set[int] = set()
        self._aborted: set[int] = set()
        self._plans_of: dict[int, ScheduledPlan] = {}
        threads = -(-machine.cores // 8) if throughput else machine.cores
        self._plans = {each: self._plan(each, threads) for each in traffic}
        self._twins: dict[Traffic, ScheduledPlan | None] = {}
        self._backlogs = {each: Backlog(0.0) for each in traffic if not (throughput or machine.accelerators)}

    def _plan(self, traffic: Traffic, threads: int) -> ScheduledPlan:
        number, width = next(self._numbers), min(self._machine.cores // threads, 8)
        if self._machine.accelerators:
            needs = StepNeeds("gpu", self._card, step_set=number, home=0, pausable=True)
            self._workers[number], self._most_workers[number] = [-1], 1
        else:
            needs = StepNeeds("cpu", self._cpu, threads=threads, step_set=number, width=width, pausable=True)
            self._workers[number], self._most_workers[number] = [next(self._numbers)], 3 * width
        self._announce(number)
        return ScheduledPlan(traffic.model, (needs,))

    def submit(self, request: Request) -> None:
        traffic, plan = request.traffic, self._plans[request.traffic]
        if self._count(traffic, 1) and (twin := self._twins.get(traffic)):
            plan = twin if traffic.kind.timeout >= 1.5 * traffic.kind.on_cores(twin.steps[0].threads) else plan
        self._requests[request.number], self._plans_of[request.number] = request, plan
        self._tell(events.Submitted(request.number, plan, Priority(traffic.priority), request.deadline))

    def _count(self, traffic: Traffic, change: int) -> bool:
        """Whether a queue persists, for which the model gets a narrow twin."""
        if (backlog := self._backlogs.get(traffic)) is None:
            return False
        cores, twin, timeout = self._machine.cores, self._twins.get(traffic), traffic.kind.timeout
        backlog.requests, backlog.seconds = backlog.requests + change, traffic.kind.on_cores(cores)
        alike = {
            each: its for each, its in self._backlogs.items() if (each.kind.timeout < math.inf) == (timeout < math.inf)
        }
        backlog.update(alike, twin.steps[0].width if twin else 2, self._machine.now)
        if backlog.persists and traffic not in self._twins and backlog.seconds >= 0.001:
            width = side_by_side(backlog.usual_jobs, cores)
            while width > 1 and timeout < 1.5 * width * backlog.seconds:
                width = side_by_side(width - 1, cores)
            if width > 1:
                self._twins[traffic] = None
                self._errand(lambda: self._twins.update({traffic: self._plan(traffic, cores // width)}), can_wait=False)
        return backlog.persists

    def _tell(self, event: events.Event) -> None:
        for command in self._scheduler.handle(event, self._machine.now):
            self._perform(command)
        if self._scheduler.next_deadline < self._alarm:
            self._alarm = self._scheduler.next_deadline
            self._machine.at(self._alarm, self._ring, self._alarm)

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self._alarm = math.inf
            self._machine.on_loop(LOOK, self._tell, events.TimePassed())

    def _perform(self, command: events.Command) -> None:
        machine = self._machine
        match command:
            case events.StartJob(since=None):
                kind, needs = self._requests[command.executions[0]].traffic.kind, self._plans_of[command.executions[0]]
                cores = needs.steps[0].threads if needs.steps[0].is_on_cpu else 0
                run = machine.job(kind, cores, functools.partial(self._job_ended, command.worker))
                self._jobs[command.worker].append((command.job, run))
                self._go_on(command.worker)
            case events.EndExecution():
                del self._plans_of[command.execution]
                self._count((request := self._requests.pop(command.execution)).traffic, -1)
                machine.finish(request, succeeded=command.error is None)
            case events.Pause():
                self._paused.add(command.process)
                if jobs := self._jobs[command.process]:
                    machine.pause(jobs[0][1])
            case events.Resume():
                self._paused.remove(command.process)
                self._go_on(command.process)
            case events.AbortJob() | events.RecallJob():
                for number, run in self._jobs[command.worker]:
                    if number == command.job:
                        self._aborted.add(number)
                        machine.abort(run)
            case events.NeedWorker() if len(self._workers[command.step_set]) < self._most_workers[command.step_set]:
                self._errand(functools.partial(self._add_worker, command.step_set), can_wait=command.can_wait)

    def _go_on(self, worker: int) -> None:
        if (jobs := self._jobs[worker]) and worker not in self._paused and jobs[0][1].since is None:
            self._machine.resume(jobs[0][1])

    def _job_ended(self, worker: int) -> None:
        number, _ = self._jobs[worker].popleft()
        error = ExecutionError("aborted") if number in self._aborted else None
        self._machine.on_loop(RESULT, self._tell, events.JobEnded(number, error, end=self._machine.now))
        self._go_on(worker)

    def _add_worker(self, step_set: int) -> None:
        self._workers[step_set].append(next(self._numbers))
        self._announce(step_set)

    def _announce(self, step_set: int) -> None:
        workers = tuple(self._workers[step_set])
        self._tell(events.WorkersChanged(step_set, workers, can_grow=len(workers) < self._most_workers[step_set]))

    def _errand(self, then, seconds: float = WORKER_START, *, can_wait: bool) -> None:
        machine, number = self._machine, next(self._numbers)

        def work(left: float) -> None:
            if number not in self._paused:
                machine.take_a_core(_STRIDE)
                left -= _STRIDE
            if left > 0:
                machine.at(machine.now + _STRIDE, work, left)
            else:
                machine.on_loop(LOOK, self._tell, events.ErrandEnded(number))
                machine.on_loop(LOOK, then)

        machine.on_loop(LOOK, self._tell, events.ErrandStarted(number, number, can_wait))
        machine.at(machine.now + _STRIDE, work, seconds)
