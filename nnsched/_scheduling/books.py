"""Keeps budgets, lines, accounts and promises in step as work waits, runs, is paused and ends.

It decides nothing. It notes what has changed, and `Scheduler._settle` then has the deciding parts look at that.
"""

import bisect
import itertools
import math

from nnsched._heap import Heap
from nnsched._scheduling import admission, back_pressure, events
from nnsched._scheduling.accounts import LEAD, Account, Level
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.flows import UNTIED, Claim, Flow, Kind, ReadyStep, Tie
from nnsched._scheduling.job import (
    ENDED,
    HELD,
    KILLED,
    PAUSED,
    READY,
    RUNNING,
    TRANSITIONS,
    WANTED,
    Fate,
    ScheduledJob,
    State,
)
from nnsched._scheduling.plan import Variant
from nnsched._scheduling.promises import MICROSECONDS
from nnsched._scheduling.starvation import StarvationGuard
from nnsched._scheduling.state import Promise, ScheduledExecution, Tenant
from nnsched._scheduling.tuning import BUSY, GRACE
from nnsched._scheduling.workers import Workers


class Books:
    def __init__(self, commands: list[events.Command], *, min_share: float, job_type: type[ScheduledJob]) -> None:
        self.workers = Workers(commands)
        self.aborted: Heap[ScheduledJob] = Heap()  # aborted jobs that are running, by when they are to be killed
        # The CPU's budgets have one guard together, under None. Each other budget has its own.
        self.guards: dict[Budget | None, StarvationGuard] = {None: StarvationGuard(min_share)}
        self.deferred: dict[Claim, None] = {}  # claims that are to be lined up again within a slice
        self.busy_cores = 0
        self.urgent_jobs = 0  # that are running
        self._job_type, self._numbers = job_type, itertools.count()

        # What has changed during this event.
        self.changed: dict[Budget, None] = {}  # whose cores are to be assigned again
        self.workers_to_signal: dict[int, None] = {}  # whose jobs have been paused or resumed
        self.flows_to_look_ahead: list[Flow] = []  # that have gained a step, or lost a job
        self.offline: list[tuple[ScheduledExecution, int]] = []  # ready steps whose device has failed
        self.looping: list[ScheduledJob] = []  # jobs that have started, and whose loops are to be timed

    def guard_of(self, budget: Budget) -> StarvationGuard:
        key = None if budget.is_cpu else budget
        if key not in self.guards:
            self.guards[key] = StarvationGuard(self.guards[None].share)
        return self.guards[key]

    def account_of(self, tenant: Tenant, budget: Budget, priority: int, is_timed: bool) -> Account:
        level = budget.levels.setdefault((priority, is_timed), Level(budget, priority, is_timed=is_timed))
        if level not in tenant.accounts:
            guard = self.guard_of(budget)
            guard.budgets[budget] = None
            tenant.accounts[level] = Account(level, guard, tenant.program, is_compiling=tenant.is_compiling)
        return tenant.accounts[level]

    # Steps that wait.

    def flow_for(self, execution: ScheduledExecution, step: int, device: str | None, now: float) -> Flow:
        """The flow in which this step is to wait. `device` is the one that has promised it the time."""
        route = execution.route
        needs = route.plan.steps[step]
        negated_priority, deadline = execution.urgency
        is_timed = deadline < math.inf
        tie = UNTIED
        if execution.has_buffers and needs.devices[0][0].home is not None:
            tie = Tie.HOME_WORKER
        elif execution.has_failed:
            tie = Tie.FIRST_VARIANT
        bound = device if is_timed and tie is UNTIED else None
        kind = step, -negated_priority, is_timed, tie, bound  # a plain tuple is equal to a `Kind`, and quicker to make
        flow = route.flows.get(kind)
        if flow is None:
            flow = route.flows[kind] = Flow(route, Kind(*kind))
        if flow.devices is not needs.devices:  # it is new, or a replica has come or gone
            self.renew_claims(flow, now)
        return flow

    def enqueue(self, execution: ScheduledExecution, step: int, now: float, *, solo: bool = False) -> None:
        needs, promise = execution.route.plan.steps[step], execution.promises.get(step)
        # An execution that has failed may run only on its first device. And a promise that was made before the step
        # was ready may no longer be on the best one.
        is_misplaced = promise and execution.has_failed and promise.widths is not needs.devices[0]
        if promise is None or not promise.is_ready or is_misplaced or not needs.can_promise(promise.widths):
            promise = admission.renew_promise(execution, step, now)
        flow = self.flow_for(execution, step, promise.widths[0].device, now)
        ready = execution.queued[step] = ReadyStep(execution, flow, now, solo=solo)
        if flow.add(ready, now):
            self._line_up_flow(flow)
        self.flows_to_look_ahead.append(flow)
        if needs.is_offline:
            self.offline.append((execution, step))

    def dequeue(self, ready: ReadyStep, now: float) -> None:
        """The step keeps its promise. The caller has to line its flow up again, as the head may have changed."""
        execution = ready.execution
        del execution.queued[ready.step]
        ready.flow.remove(ready, now)
        if now > ready.since:
            execution.note_wait(ready.since, now, execution.promises[ready.step].widths[0].budgets)

    def requeue(self, ready: ReadyStep, now: float) -> None:
        """Move a step whose urgency or promise has changed to the flow where it belongs."""
        self.dequeue(ready, now)
        self.enqueue(ready.execution, ready.step, now, solo=ready.solo)
        self._line_up_flow(ready.flow)

    def renew_claims(self, flow: Flow, now: float) -> None:
        for claim in flow.claims:
            self.step_aside(claim)
            self.deferred.pop(claim, None)
            claim.widths = ()  # so that it is never lined up again
        flow.renew_claims(self.account_of, now)
        if flow.jobs:
            self._line_up_flow(flow)

    def _line_up_flow(self, flow: Flow) -> None:
        for claim in flow.claims:
            self.line_up(claim)

    def line_up(self, claim: Claim, threads: int = 0) -> None:
        """Put a claim in line for so many threads, by default the fewest that it can use, with its head's rank."""
        if claim.line or claim.boosted_job:
            self.step_aside(claim)
        flow, account, budget = claim.flow, claim.account, claim.budgets[-1]
        if flow.jobs and claim.widths:
            (deadline, arrival), _, _ = flow.queue.entries[0]
            turn = account.turn
            if claim.is_standby:  # it comes after all the device's own work of that priority
                deadline = turn = math.inf
            claim.line = budget.lines[claim.budgets[0], threads or claim.widths[-1].threads]
            claim.line.put(claim, (account.precedence, deadline, turn, arrival, flow.step))
        self.changed[budget] = None

    def step_aside(self, claim: Claim) -> None:
        """Take a claim out of its line, and take back the rank that it has lent to a job."""
        if claim.line:
            claim.line.discard(claim)
            claim.line = None
        job = claim.boosted_job
        if job:
            assert job.borrowed_ranks is not None
            claim.boosted_job = None
            del job.borrowed_ranks[claim]
            self.rerank(job)

    def defer(self, claim: Claim, threads: int = 0) -> None:
        """Set a claim aside, for a slice at most. With `threads`, it waits in the line for that many meanwhile."""
        if threads:
            self.line_up(claim, threads)
        else:
            self.step_aside(claim)
        self.deferred[claim] = None

    def wake(self, waiting: dict[Claim, None]) -> None:
        while waiting:
            self.line_up(waiting.popitem()[0])

    # Jobs.

    def add_job(
        self, members: list[ReadyStep], claim: Claim, variant: Variant, worker: int, state: State, now: float
    ) -> ScheduledJob:
        flow = claim.flow
        job = self._job_type(next(self._numbers), members, claim, variant, worker, now)
        claim.account.jobs[job] = None
        self.workers.last_user[worker] = claim.account
        variant.runs += 1
        variant.last_run = flow.last_start = now
        self.change(job, state, now)
        was_queued = flow.jobs > 0  # not if it came by `serve_at_once`
        for member in members:
            execution = member.execution
            if was_queued:
                self.dequeue(member, now)
                execution.promises.pop(job.step).book(-1)
            execution.jobs.append(job)
            execution.has_started |= state is RUNNING
            if len(execution.waits) > 1:
                back_pressure.enter(execution)
            if execution.devices is not None:
                execution.devices[job.step] = variant.device
        if was_queued:
            self._line_up_flow(flow)
            if members[-1].flow is not flow:  # a batch with deadlines has taken along steps that have none
                self._line_up_flow(members[-1].flow)
        return job

    def change(self, job: ScheduledJob, state: State, now: float) -> None:
        """The one way in which a job's state changes."""
        was, since, variant, budgets = job.state, job.changed, job.variant, job.budgets
        assert state in TRANSITIONS[was]
        job.state, job.changed = state, now
        # By how much that changes the counts of running and of paused jobs: 1, 0 or -1.
        running = (state is RUNNING) - (was is RUNNING)
        waiting = (state is PAUSED) - (was is PAUSED)
        job.account.change(now, waiting, running, variant.threads)
        if was is RUNNING:
            job.spent += now - since
            self._leave_cores(job)
            budgets[-1].history.append((job.name, variant, since, now))
        elif job.promise:
            self._stop_waiting(job, since, now)
        if running:
            if budgets[0].is_cpu:
                self.busy_cores += running * variant.threads
            if job.is_urgent:
                self.urgent_jobs += running
            for budget in budgets:
                budget.free -= running * variant.threads
        if state is not ENDED and state is not READY:
            self._enter(job)
        if waiting:
            self.workers_to_signal[job.worker] = None
        if job.fate is not WANTED:
            self._watch(job, now)
        # With no other job on its cores or waiting for them, there is nobody to give them to.
        if state is not RUNNING and (job.account.guard.accounts or budgets[-1].to_rerank):
            self.changed[budgets[-1]] = None

    def _enter(self, job: ScheduledJob) -> None:
        """Give a job its place in its new state: a rank unless it is held, and a promise unless it is running."""
        variant, budget = job.variant, job.budgets[0]
        negated_priority, job.due = job.urgency
        rest = max(0.0, job.estimate.typical - job.spent)
        if variant.threads < budget.size and budget.load.latest[-negated_priority] > BUSY:
            # On busy cores, earlier deadlines hardly let up, and a job that has started cannot catch up on more
            # threads. Ranked by its deadline, it would be resumed too late. So it is due when it has to go on.
            job.due -= rest
        if job.state is not HELD:
            self.workers.jobs[job.worker] = job
            self._take_rank(job)
        if job.state is not RUNNING:
            work = round(rest * variant.threads * MICROSECONDS)
            job.promise = Promise(job.widths, (negated_priority, job.due), work)
            job.promise.book(1)

    def rerank(self, job: ScheduledJob) -> None:
        if job.state is RUNNING:
            self._leave_cores(job)
        if job.state is RUNNING or job.state is PAUSED:
            self._take_rank(job)
            self.changed[job.variant.budgets[-1]] = None

    def _take_rank(self, job: ScheduledJob) -> None:
        account, variant, is_running = job.account, job.variant, job.state is RUNNING
        lead = LEAD if is_running else 0.0  # or two equals would pause each other at every look
        job.rank = account.precedence, job.due, account.turn - lead, job.arrival, job.step
        if job.borrowed_ranks:
            for precedence, deadline, turn, arrival, step in job.borrowed_ranks.values():
                job.rank = min(job.rank, (precedence, deadline, turn - lead, arrival, step))
        if is_running:
            pausable_threads = variant.threads if variant.pausable else 0
            for budget in variant.budgets:
                bisect.insort(budget.running, (job.rank, job.number, pausable_threads, job))
        else:
            variant.budgets[-1].lines[variant.budgets[0], variant.threads].put(job, job.rank)

    def _leave_cores(self, job: ScheduledJob) -> None:
        for budget in job.variant.budgets:
            del budget.running[bisect.bisect_left(budget.running, (job.rank, job.number))]

    def _stop_waiting(self, job: ScheduledJob, since: float, now: float) -> None:
        assert job.promise is not None
        job.promise.book(-1)
        job.promise = None
        budgets = job.variant.budgets
        budgets[-1].lines[budgets[0], job.variant.threads].discard(job)
        for member in job.members:
            member.execution.note_wait(since, now, budgets)

    def end_job(self, job: ScheduledJob, now: float) -> None:
        was_held = job.state is HELD
        self.change(job, ENDED, now)
        del job.account.jobs[job]
        if job.flow.jobs:
            self.flows_to_look_ahead.append(job.flow)
        for member in job.members:
            if member.is_wanted:
                member.execution.jobs.remove(job)
        if was_held:
            return
        del self.workers.jobs[job.worker]
        # A worker that is being killed may still have answered. It is not to get another job.
        is_killed = job.fate is KILLED
        affected = self.workers.remove(job.worker) if is_killed else self.workers.holding.get(job.worker, ())
        for holders in affected:
            if holders.waiting:
                self.wake(holders.waiting)

    def abort(self, job: ScheduledJob, now: float) -> None:
        """Give a job `GRACE` more seconds of running before its worker is killed. A spared job gets them again."""
        job.aborted_after = min(job.aborted_after, job.elapsed(now))
        job.fate = Fate.ABORTED
        job.kill_after = job.elapsed(now) + GRACE
        self._watch(job, now)

    def _watch(self, job: ScheduledJob, now: float) -> None:
        """An aborted job's time runs out only while it runs, since a paused one cannot stop."""
        if job.state is RUNNING and job.fate is Fate.ABORTED:
            self.aborted.put(job, now + job.kill_after - job.elapsed(now))
        else:
            self.aborted.discard(job)

    # Executions.

    def update_urgency(self, execution: ScheduledExecution, now: float) -> None:
        for step, promise in list(execution.promises.items()):
            admission.promise(execution, step, promise.widths, promise.work / MICROSECONDS, is_ready=promise.is_ready)
        if execution.place:
            self.leave_route(execution)
            back_pressure.enter(execution)
        for ready in list(execution.queued.values()):
            self.requeue(ready, now)
        for job in execution.jobs:
            self._follow_members(job, now)

    def _follow_members(self, job: ScheduledJob, now: float) -> None:
        """Give a job the urgency of the most urgent execution that still wants it."""
        urgency = min([member.execution.urgency for member in job.members if member.is_wanted])
        state = job.state
        if urgency != job.urgency and state is not HELD:
            # By way of `READY`, so that it leaves one account's counts before it enters the other's.
            self.change(job, READY, now)
            account = self.account_of(job.flow.route.tenant, job.budgets[-1], -urgency[0], urgency[1] < math.inf)
            job.take_urgency(urgency, account)
            self.change(job, state, now)

    def leave_route(self, execution: ScheduledExecution) -> None:
        back_pressure.leave(execution)
        self.wake(execution.route.held_back)

    def withdraw(self, execution: ScheduledExecution, now: float) -> list[ScheduledJob]:
        """Take an execution out of every queue and job. Gives the jobs that ran only for it, to be aborted."""
        if execution.place:
            self.leave_route(execution)
        for ready in list(execution.queued.values()):
            self.dequeue(ready, now)
            self._line_up_flow(ready.flow)
        while execution.promises:
            _, promise = execution.promises.popitem()
            promise.book(-1)
        jobs, execution.jobs = execution.jobs, []
        unwanted = []
        for job in jobs:
            for member in job.members:
                if member.execution is execution:
                    member.is_wanted = False
            if job.is_wanted():
                self._follow_members(job, now)
            else:
                self.abort(job, now)
                unwanted.append(job)
        return unwanted
