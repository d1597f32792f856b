"""Plans for tests of the scheduler, and a bench that plays the workers' part."""

import collections
import itertools
import math

from nnsched import ExecutionError, Priority
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.plan import Holders, ScheduledPlan, StepNeeds, Variant
from nnsched._scheduling.state import Tenant
from tests.scheduling import named as e

OWN = ("a", "b", "c")


class Model(ScheduledPlan):
    def __init__(self, name, steps, **options):
        super().__init__(tuple(steps), **options)
        self.name, self.tenants = name, {}

    def tenant(self, program):
        return self.tenants.setdefault(program, Tenant(program))


class Bench:
    """Executions go by name here, and step sets by their device's.

    `a`, `b` and `c` are hardware of their own. Every other device shares the cores.
    """

    def __init__(self, min_share=0, cores=2):
        self.scheduler, self.now = e.Scheduler(min_share=min_share, cores=cores), 0.0
        self.cores = Budget(cores, is_cpu=True)
        self.budgets = collections.defaultdict(lambda: self.cores, {name: Budget(1) for name in OWN})
        self.holders, self.held = {}, {}
        self.jobs, self.paused, self.ends, self.started, self.log = {}, set(), {}, [], []
        self._fresh, self._workers = (f"#{number}" for number in itertools.count()), itertools.count(1000)
        for device, workers in {"a": (0,), "b": (1,), "cpu": (2, 3, 4, 5), "other": (6, 7, 8, 9)}.items():
            self.workers(device, *workers)

    def workers(self, step_set, *workers, **options):
        return self.send(e.WorkersChanged(self.holders.setdefault(step_set, Holders(step_set)), workers, **options))

    def variant(self, device, threads=1, step_set=None):
        holders = self.holders.setdefault(step_set or device, Holders(step_set or device))
        budget = self.budgets[device]
        return Variant(device, (budget,), holders, threads if budget.is_cpu else 1, pausable=budget.is_cpu)

    def stage(self, device, waits=0, successors=(), *, threads=2, **options):
        """With one width."""
        variant = self.variant(device, threads)
        return StepNeeds(variant, [(variant,)], waits, successors, **options)

    def chain(self, *devices, model="m", **options):
        last = len(devices) - 1
        return Model(
            model, (self.stage(name, int(n > 0), (n + 1,) * (n < last), **options) for n, name in enumerate(devices))
        )

    def flexible(self, name, widths=(2, 1), *, loaded=True, leans_narrow=False, **options):
        """One step on the cores.

        Each width has the step set "name/threads" and, if `loaded`, all the workers it needs.
        """
        variants = tuple(self.variant("cpu", threads, f"{name}/{threads}") for threads in widths)
        first = variants[-1 if leans_narrow else 0]
        for each in variants:
            count = 2 * self.cores.size // each.threads if loaded else each is first
            self.workers(each.holders.step_set, *itertools.islice(self._workers, count), can_grow=True)
        return Model(name, [StepNeeds(first, [variants], **options)], leans_narrow=leans_narrow)

    def replicate(self, model, device, *, step=0):
        return self.send(e.ReplicaChanged(model, device, {step: (self.variant(device),)}))

    def send(self, event):
        commands = self.scheduler.handle(event, self.now)
        self.log += commands
        for command in commands:
            match command:
                case e.StartJob(is_held=False):
                    self.jobs[command.job] = command
                    self.started.append(command.executions)
                case e.StartJob():
                    self.held[command.worker] = command.job
                case e.Pause():
                    self.paused.add(command.process)
                case e.Resume():
                    self.paused.remove(command.process)
                case e.EndExecution():
                    self.ends[command.execution] = command.error
        return commands

    def submit(self, key, model, /, priority=Priority.MEDIUM, *, timeout=math.inf, program=0, name=None, **options):
        tenant, deadline = model.tenant(program), self.now + timeout
        return self.send(e.Submitted(key, model, tenant, name or model.name, priority, deadline, **options))

    def wait(self, seconds):
        self.now += seconds
        return self.send(e.TimePassed())

    def job_of(self, name):
        (job,) = (job for job in self.jobs.values() if name in job.executions)
        return job

    def finish(self, name, after=0.0, error=None, **times):
        self.now += after
        job = self.job_of(name)
        following = self.held.pop(job.worker, None)
        commands = self.send(e.JobEnded(self.jobs.pop(job.job).job, error, **times))
        if following not in (None, *self.jobs):
            commands += self.send(e.JobEnded(following, ExecutionError("it was not run")))
        return commands

    def teach(self, model, *times, **options):
        """Run one request for each of these times, which every step takes."""
        for seconds in times:
            self.submit(name := next(self._fresh), model, **options)
            while name not in self.ends:
                self.finish(name, seconds)

    @property
    def running(self):
        return {name for job in self.jobs.values() if job.worker not in self.paused for name in job.executions}
