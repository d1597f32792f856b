"""Keeps the books as work waits, runs, is paused and ends: budgets, lines, accounts and promises.

It decides nothing.
"""

import bisect
import itertools
import math

from nnsched._heap import Heap
from nnsched._scheduling import admission, back_pressure, events
from nnsched._scheduling.accounts import LEAD, Account, Level
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.flows import UNTIED, Claim, Flow, Kind, ReadyStep, Tie
from nnsched._scheduling.job import ENDED, HELD, PAUSED, READY, RUNNING, TRANSITIONS, Fate, ScheduledJob, State
from nnsched._scheduling.plan import Variant
from nnsched._scheduling.promises import MICROSECONDS
from nnsched._scheduling.starvation import StarvationGuard
from nnsched._scheduling.state import Promise, ScheduledExecution, Tenant
from nnsched._scheduling.tuning import GRACE, OFTEN
from nnsched._scheduling.workers import Workers


class Books:
    def __init__(self, commands: list[events.Command], *, min_share: float, job_type: type[ScheduledJob]) -> None:
        self.workers = Workers(commands)
        self.aborted: Heap[ScheduledJob] = Heap()  # those that are running, by the end of their grace
        self.guards: dict[Budget | None, StarvationGuard] = {
            None: StarvationGuard(min_share)
        }  # all the cores have one together
        self.deferred: dict[Claim, None] = {}  # those that are to be looked at again within a slice
        self.busy_cores = self.urgent_jobs = 0
        # For the next dealing: where something has changed, and the workers whose jobs have been paused or resumed.
        self.changed: dict[Budget, None] = {}
        self.workers_to_signal: dict[int, None] = {}
        self.flows_to_look_ahead: list[Flow] = []  # that have gained a step, or lost a job
        self.offline: list[tuple[ScheduledExecution, int]] = []  # steps that are ready, and whose device has failed
        self.looping: list[ScheduledJob] = []  # that have started, and whose loops are to be timed
        self._job_type, self._numbers = job_type, itertools.count()

    def guard_of(self, budget: Budget) -> StarvationGuard:
        key = None if budget.is_cpu else budget
        return self.guards.get(key) or self.guards.setdefault(key, StarvationGuard(self.guards[None].share))

    def account_of(self, tenant: Tenant, budget: Budget, priority: int, is_timed: bool) -> Account:
        level = budget.levels.setdefault((priority, is_timed), Level(budget, priority, is_timed=is_timed))
        if level not in tenant.accounts:
            guard = self.guard_of(budget)
            guard.budgets[budget] = None
            tenant.accounts[level] = Account(level, guard, tenant.program, is_compiling=tenant.is_compiling)
        return tenant.accounts[level]

    # Steps that wait.

    def flow_for(self, execution: ScheduledExecution, step: int, device: str | None, now: float) -> Flow:
        """`device` is the one that has promised it the time."""
        route, (negated, deadline) = execution.route, execution.urgency
        needs, tie = route.plan.steps[step], Tie.FIRST_VARIANT if execution.has_failed else UNTIED
        if execution.has_buffers and needs.devices[0][0].home is not None:
            tie = Tie.HOME_WORKER
        kind = step, -negated, deadline < math.inf, tie, device if deadline < math.inf and tie is UNTIED else None
        flow = route.flows.get(kind) or route.flows.setdefault(kind, Flow(route, Kind(*kind)))
        if flow.devices is not needs.devices:
            self.renew_claims(flow, now)
        return flow

    def enqueue(self, execution: ScheduledExecution, step: int, now: float, *, solo: bool = False) -> None:
        needs, promise = execution.route.plan.steps[step], execution.promises.get(step)
        # A device that was chosen some time ago may no longer be the best.
        is_astray = promise and execution.has_failed and promise.widths is not needs.devices[0]
        if promise is None or not promise.is_ready or is_astray or not needs.can_promise(promise.widths):
            promise = admission.renew_promise(execution, step, now)
        flow = self.flow_for(execution, step, promise.widths[0].device, now)
        ready = execution.queued[step] = ReadyStep(execution, flow, now, solo=solo)
        if flow.add(ready, now):
            self._line_up_flow(flow)
        self.flows_to_look_ahead.append(flow)
        if needs.is_offline:
            self.offline.append((execution, step))

    def dequeue(self, ready: ReadyStep, now: float) -> None:
        """It keeps its promise. Its flow's claims are still to be lined up again."""
        execution = ready.execution
        del execution.queued[ready.step]
        ready.flow.remove(ready, now)
        if now > ready.since:
            execution.note_wait(ready.since, now, execution.promises[ready.step].widths[0].budgets)

    def requeue(self, ready: ReadyStep, now: float) -> None:
        """Its urgency or its promise has changed."""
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
        """Its head may have changed."""
        for claim in flow.claims:
            self.line_up(claim)

    def line_up(self, claim: Claim, threads: int = 0) -> None:
        """With the rank of its flow's head, if any: for so many threads, or by default the fewest that it can use."""
        if claim.line or claim.boosted_job:
            self.step_aside(claim)
        flow, account, budget = claim.flow, claim.account, claim.budgets[-1]
        if flow.jobs and claim.widths:
            (deadline, arrival), _, _ = flow.queue.entries[0]
            order = (math.inf, math.inf) if claim.is_standby else (deadline, account.turn)
            claim.line = budget.lines[claim.budgets[0], threads or claim.widths[-1].threads]
            claim.line.put(claim, (account.precedence, *order, arrival, flow.step))
        self.changed[budget] = None

    def step_aside(self, claim: Claim) -> None:
        if claim.line:
            claim.line.discard(claim)
            claim.line = None
        if job := claim.boosted_job:
            assert job.borrowed_ranks is not None
            claim.boosted_job = None
            del job.borrowed_ranks[claim]
            self.rerank(job)

    def defer(self, claim: Claim, threads: int = 0) -> None:
        """Out of its line, or into that for more threads, until something changes for it or a slice has passed."""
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
        job, flow = self._job_type(next(self._numbers), members, claim, variant, worker, now), claim.flow
        claim.account.jobs[job], self.workers.last_user[worker] = None, claim.account
        variant.runs, variant.last_run, flow.last_start = variant.runs + 1, now, now
        self.change(job, state, now)
        was_queued = flow.jobs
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
        for each in {flow, members[-1].flow} if was_queued else ():
            self._line_up_flow(each)
        return job

    def change(self, job: ScheduledJob, state: State, now: float) -> None:
        """The one way in which a job's state changes."""
        was, since, variant, budgets = job.state, job.changed, job.variant, job.budgets
        assert state in TRANSITIONS[was]
        job.state, job.changed = state, now
        running, waiting = (state is RUNNING) - (was is RUNNING), (state is PAUSED) - (was is PAUSED)
        job.account.change(now, waiting, running, variant.threads)
        if was is RUNNING:
            job.spent += now - since
            self._leave_cores(job)
            budgets[-1].history.append((job.name, variant, since, now))
        elif job.promise:
            self._stop_waiting(job, since, now)
        if running:
            self.busy_cores += running * variant.threads * budgets[0].is_cpu
            self.urgent_jobs += running * job.is_urgent
            for budget in budgets:
                budget.free -= running * variant.threads
        if state is not ENDED and state is not READY:
            self._enter(job)
        if waiting:
            self.workers_to_signal[job.worker] = None
        if job.kill_after < math.inf:
            self._watch(job, now)
        # With no other job on its cores or waiting for them, there is nobody to give them to.
        if state is not RUNNING and (job.account.guard.accounts or budgets[-1].to_rerank):
            self.changed[budgets[-1]] = None

    def _enter(self, job: ScheduledJob) -> None:
        (negated, job.due), variant, budget = job.urgency, job.variant, job.budgets[0]
        rest = max(0.0, job.estimate.typical - job.spent)
        if variant.threads < budget.size and budget.load.latest[-negated] > 1 - OFTEN:
            # On busy cores, earlier deadlines hardly let up. A job cannot make up for that on more cores, so by its
            # deadline it would be resumed too late, and all its time would be lost.
            job.due -= rest
        if job.state is not HELD:
            self.workers.jobs[job.worker] = job
            self._take_rank(job)
        if job.state is not RUNNING:
            job.promise = Promise(job.widths, (negated, job.due), round(rest * variant.threads * MICROSECONDS))
            job.promise.book(1)

    def rerank(self, job: ScheduledJob) -> None:
        if job.state is RUNNING:
            self._leave_cores(job)
        if job.state is RUNNING or job.state is PAUSED:
            self._take_rank(job)
            self.changed[job.variant.budgets[-1]] = None

    def _take_rank(self, job: ScheduledJob) -> None:
        account, variant, is_running = job.account, job.variant, job.state is RUNNING
        turn = account.turn - LEAD if is_running else account.turn
        job.rank = account.precedence, job.due, turn, job.arrival, job.step
        for precedence, deadline, turn, arrival, step in job.borrowed_ranks.values() if job.borrowed_ranks else ():
            job.rank = min(job.rank, (precedence, deadline, turn - LEAD if is_running else turn, arrival, step))
        if is_running:
            for budget in variant.budgets:
                bisect.insort(budget.running, (job.rank, job.number, variant.threads * variant.pausable, job))
        else:
            variant.budgets[-1].lines[variant.budgets[0], variant.threads].put(job, job.rank)

    def _leave_cores(self, job: ScheduledJob) -> None:
        for budget in job.variant.budgets:
            del budget.running[bisect.bisect_left(budget.running, (job.rank, job.number))]

    def _stop_waiting(self, job: ScheduledJob, since: float, now: float) -> None:
        assert job.promise is not None
        job.promise.book(-1)
        job.promise, budgets = None, job.variant.budgets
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
        is_killed = job.kill_after < math.inf and job.fate is Fate.KILLED
        for holders in self.workers.remove(job.worker) if is_killed else self.workers.holding.get(job.worker, ()):
            if holders.waiting:
                self.wake(holders.waiting)

    def abort(self, job: ScheduledJob, now: float) -> None:
        """Also for one that has been spared: it gets its grace again."""
        job.aborted_after = min(job.aborted_after, job.elapsed(now))
        job.fate, job.kill_after = Fate.ABORTED, job.elapsed(now) + GRACE
        self._watch(job, now)

    def _watch(self, job: ScheduledJob, now: float) -> None:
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
        """It runs for all who wait for it. With nobody left, it stops with the urgency that it had."""
        urgency = min([member.execution.urgency for member in job.members if member.is_wanted])
        if urgency != job.urgency and (state := job.state) is not HELD:
            self.change(job, READY, now)
            account = self.account_of(job.flow.route.tenant, job.budgets[-1], -urgency[0], urgency[1] < math.inf)
            job.take_urgency(urgency, account)
            self.change(job, state, now)

    def leave_route(self, execution: ScheduledExecution) -> None:
        back_pressure.leave(execution)
        self.wake(execution.route.held_back)

    def withdraw(self, execution: ScheduledExecution, now: float) -> list[ScheduledJob]:
        """It is to run no more. Gives the jobs that ran only for it, and are to be aborted."""
        if execution.place:
            self.leave_route(execution)
        for ready in list(execution.queued.values()):
            self.dequeue(ready, now)
            self._line_up_flow(ready.flow)
        while execution.promises:
            execution.promises.popitem()[1].book(-1)
        unwanted, jobs, execution.jobs = [], execution.jobs, []
        for job in jobs:
            for member in job.members:
                member.is_wanted &= member.execution is not execution
            if job.is_wanted():
                self._follow_members(job, now)
            else:
                self.abort(job, now)
                unwanted.append(job)
        return unwanted
