"""Stands between the real scheduler and a simulated machine, as the dispatcher and the workers do on a real one."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence

from nnsched import ExecutionError, Priority
from nnsched._planning.threads import widths_up_to
from nnsched._scheduling import events
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.job import ScheduledJob
from nnsched._scheduling.plan import Holders, ScheduledPlan, StepNeeds, Variant, Widths
from nnsched._scheduling.scheduler import Scheduler
from nnsched._scheduling.state import ScheduledExecution, Tenant
from nnsched._supervision.device import most_workers
from nnsched._terms import Terms
from simulation.costs import LOOK, REPLICA_START, RESULT, WORKER_START
from simulation.machine import Machine, Request, Run
from simulation.workloads import Traffic

_SECONDS_A_WORKER_STAYS = 10
_STRIDE = 0.005  # of an errand, between looks at whether it is paused


class SimulatedRuntime:
    """Every model has default settings, unless all are for `throughput`. The accelerators are GPUs, all alike."""

    def __init__(self, machine: Machine, traffic: Sequence[Traffic], *, throughput: bool = False) -> None:
        self._machine, self._scheduler = machine, Scheduler(min_share=0.05, cores=machine.cores)
        self._numbers, self._alarm, self._throughput = itertools.count(), math.inf, throughput
        self._budgets = {f"gpu{index}": Budget(1) for index in range(machine.accelerators)}
        self._budgets["cpu"] = Budget(machine.cores, is_cpu=True)
        self._gpu_workers = {name: next(self._numbers) for name in self._budgets}
        self._requests: dict[ScheduledExecution, Request] = {}
        self._variants: dict[int, Variant] = {}  # by step set, like the next two
        self._workers: dict[int, list[int]] = collections.defaultdict(list)
        self._coming: collections.Counter[int] = collections.Counter()
        self._jobs: dict[int, collections.deque[tuple[ScheduledJob, Run]]] = collections.defaultdict(collections.deque)
        self._paused: set[int] = set()
        self._aborted: set[ScheduledJob] = set()
        self._tenants = {each: Tenant() for each in traffic}
        self._plans: dict[Traffic, ScheduledPlan] = {}
        self._unused: dict[Traffic, list[str]] = {}  # the devices that each could still be prepared on
        self._spreading: set[Traffic] = set()
        self._last_used: dict[tuple[int, int], float] = {}  # each further worker, by its step set
        self._dismiss_idle_workers()
        for number, each in enumerate(traffic):
            gpus = [f"gpu{(number + index) % machine.accelerators}" for index in range(machine.accelerators)]
            first, *self._unused[each] = *gpus, "cpu"
            widths = self._prepare(first)
            needs = StepNeeds(widths[-1 if throughput else 0], [widths])
            self._plans[each] = ScheduledPlan((needs,), leans_narrow=throughput)
            self._plans[each].may_spread = True

    def _prepare(self, device: str) -> Widths:
        budget, widths = self._budgets[device], []
        for threads in widths_up_to(budget.size):
            holders = Holders(next(self._numbers))
            declared = 1.0 if budget.is_cpu else 0.2
            widths.append(Variant(device, (budget,), holders, threads, pausable=True, declared_time=declared))
            self._variants[holders.step_set] = widths[-1]
            self._announce(holders.step_set)
        first = widths[-1 if self._throughput else 0].holders.step_set
        self._workers[first].append(next(self._numbers) if budget.is_cpu else self._gpu_workers[device])
        self._announce(first)
        return tuple(widths)

    def submit(self, request: Request) -> None:
        traffic, waited = request.traffic, self._machine.now - request.arrival
        terms = Terms(request.arrival, Priority(traffic.priority), request.deadline, held_up=waited)
        execution = ScheduledExecution(terms, self._tenants[traffic].route(self._plans[traffic]), traffic.model)
        self._requests[execution] = request
        self._tell(events.Submitted(execution))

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
            case events.StartJob(job, since=None):
                kind = self._requests[job.members[0].execution].traffic.kind
                cores = job.variant.threads if job.variant.device == "cpu" else 0
                run = machine.job(kind, cores, functools.partial(self._job_ended, job.worker))
                self._jobs[job.worker].append((job, run))
                self._go_on(job.worker)
                if (key := (job.variant.holders.step_set, job.worker)) in self._last_used:
                    self._last_used[key] = machine.now
            case events.EndExecution():
                machine.finish(self._requests.pop(command.execution), succeeded=command.error is None)
            case events.Pause():
                self._paused.add(command.process)
                if jobs := self._jobs[command.process]:
                    machine.pause(jobs[0][1])
            case events.Resume():
                self._paused.remove(command.process)
                self._go_on(command.process)
            case events.AbortJob() | events.RecallJob():
                for job, run in self._jobs[command.job.worker]:
                    if job is command.job:
                        self._aborted.add(job)
                        machine.abort(run)
            case events.NeedWorker():
                for _ in range(command.count - self._coming[command.step_set]):
                    self._coming[command.step_set] += 1
                    self._errand(functools.partial(self._add_worker, command.step_set), can_wait=command.can_wait)
            case events.NeedReplica():
                self._spread(self._requests[command.execution].traffic, command)

    def _spread(self, traffic: Traffic, command: events.NeedReplica) -> None:
        def add(devices: list[str]) -> None:
            self._spreading.remove(traffic)
            for device in devices:
                self._tell(events.ReplicaChanged(self._plans[traffic], device, {0: self._prepare(device)}))

        unused = self._unused[traffic]
        if unused and traffic not in self._spreading:
            count = min(command.jobs, max(1, len(unused) - 1))  # the GPUs together, and then the CPU
            self._spreading.add(traffic)
            self._errand(functools.partial(add, unused[:count]), REPLICA_START, can_wait=not command.is_urgent)
            del unused[:count]

    def _go_on(self, worker: int) -> None:
        if (jobs := self._jobs[worker]) and worker not in self._paused and jobs[0][1].since is None:
            self._machine.resume(jobs[0][1])

    def _job_ended(self, worker: int) -> None:
        job, _ = self._jobs[worker].popleft()
        error = ExecutionError("aborted") if job in self._aborted else None
        self._machine.on_loop(RESULT, self._tell, events.JobEnded(job, error, end=self._machine.now))
        self._go_on(worker)

    def _add_worker(self, step_set: int) -> None:
        self._coming[step_set] -= 1
        users = collections.Counter(worker for workers in self._workers.values() for worker in workers)
        others = users.keys() - {*self._workers[step_set], *self._gpu_workers.values()}
        is_full = len(users) >= most_workers(self._machine.cores) and others
        self._workers[step_set].append(min(others, key=users.get) if is_full else next(self._numbers))
        self._last_used[step_set, self._workers[step_set][-1]] = self._machine.now
        self._announce(step_set)

    def _dismiss_idle_workers(self) -> None:
        for (step_set, worker), used in list(self._last_used.items()):
            if self._machine.now - used > _SECONDS_A_WORKER_STAYS and not self._jobs[worker]:
                del self._last_used[step_set, worker]
                self._workers[step_set].remove(worker)
                self._announce(step_set)
        self._machine.at(self._machine.now + 1, self._dismiss_idle_workers)

    def _announce(self, step_set: int) -> None:
        variant, workers = self._variants[step_set], tuple(self._workers[step_set])
        can_grow = variant.device == "cpu" and len(workers) < len(Priority) * (self._machine.cores // variant.threads)
        self._tell(events.WorkersChanged(variant.holders, workers, can_grow=can_grow))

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
