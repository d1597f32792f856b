"""Which steps run, on which workers, and which jobs are paused to make way for them.

Cores are dealt out afresh after every event: by priority, then by deadline, then by the programs' `Shares`, then to
jobs that have started, and then by arrival. A job that is dealt none is paused. Nothing of this is remembered, so a
change of urgency in either direction needs no code of its own.
"""

import heapq
import itertools
import math
from collections.abc import Container, Iterator, Mapping

from nnsched._options import Priority
from nnsched._scheduling import admission, batching, lookahead, patience
from nnsched._scheduling.back_pressure import BackPressure
from nnsched._scheduling.blame import Blame
from nnsched._scheduling.grants import Grants, Late
from nnsched._scheduling.heap import Heap
from nnsched._scheduling.plan import StepNeeds
from nnsched._scheduling.queue import Line, Queue
from nnsched._scheduling.shares import LEAD, Shares, Work
from nnsched._scheduling.state import GRACE, Flow, ReadyStep, ScheduledExecution, ScheduledJob, Urgency
from nnsched._scheduling.workers import Workers

Favoured = Mapping[Flow, StepNeeds | None]  # see `Starvation`
# Lower goes first: the negated priority, the deadline, the program's turn, and what breaks ties.
_Rank = tuple[int, float, float, int, int]
_STARVED: Urgency = -len(Priority), 0.0
_RUNNING, _PAUSED = -2, -1  # before every arrival


class Assigner:
    """It holds the queues and the jobs. The scheduler turns what it returns into commands."""

    def __init__(self) -> None:
        self.queues: dict[tuple[int, int], Queue] = {}  # by step set and program, while they have any waiting
        self.jobs: dict[int, ScheduledJob] = {}
        self.waiting = [0 for _ in Priority]
        self.aborted: Heap[ScheduledJob] = Heap()  # those that are running, by the end of their grace
        self.workers, self.blame, self.back_pressure = Workers(), Blame(), BackPressure()
        self.shares = Shares()
        self.held: dict[int, ScheduledJob] = {}  # by their own numbers: the jobs that each is held behind
        self.next_change = math.inf  # when the cores are to be dealt again, if nothing else happens
        self._numbers = itertools.count()

    def enqueue(self, execution: ScheduledExecution, step: int, *, solo: bool = False) -> None:
        ready = execution.queued[step] = ReadyStep(execution, step, solo=solo)
        if (queue := self.queues.get(key := (ready.needs.step_set, ready.program))) is None:
            queue = self.queues[key] = Queue(execution.name, ready.needs.budgets)
        queue.add(ready)
        self.blame.step_queued(ready)
        self.waiting[ready.priority] += 1

    def dequeue(self, ready: ReadyStep) -> None:
        del ready.execution.queued[ready.step]
        self.blame.step_dequeued(ready)
        (queue := self.queues[key := (ready.needs.step_set, ready.program)]).remove(ready)
        if queue.is_empty():
            del self.queues[key]
        self.waiting[ready.priority] -= 1

    def rerank(self, executions: list[ScheduledExecution]) -> None:
        """Their urgency has changed."""
        for execution in executions:
            for ready in list(execution.queued.values()):
                self.dequeue(ready)
                self.enqueue(execution, ready.step, solo=ready.solo)
        if executions:
            for job in self.jobs.values():
                job.update_urgency()

    def withdraw(self, execution: ScheduledExecution, now: float) -> list[ScheduledJob]:
        """It has ended, so take it out of the queues. Gives the jobs that ran only for it, and are to be aborted."""
        unwanted = []
        self.back_pressure.discard(execution)
        for ready in list(execution.queued.values()):
            self.dequeue(ready)
        for job in execution.jobs:
            if job.is_wanted():
                job.update_urgency()
                continue
            unwanted.append(job)
            job.limit = job.elapsed(now) + GRACE
            if not job.is_paused:
                self.aborted.put(job, now + GRACE)
        return unwanted

    def first_waiting_for(self, step_sets: Container[int]) -> ReadyStep | None:
        lines = (line for (number, _), queue in self.queues.items() if number in step_sets for line in queue.lines)
        return next((line.first() for line in lines if line.items), None)

    def remove_worker(self, worker: int) -> ScheduledJob | None:
        """Its job, if it had one, is still to be ended."""
        self.workers.remove(worker)
        return self.workers.jobs.get(worker)

    def end_job(self, job: ScheduledJob) -> None:
        del self.jobs[job.number]
        if job.limit < math.inf:
            self.aborted.discard(job)
        del self.workers.jobs[job.worker]
        if job.killed:
            self.workers.remove(job.worker)
        for member in job.members:
            member.execution.jobs.remove(job)

    def take_overdue(self, now: float) -> list[ScheduledJob]:
        """The aborted jobs whose grace is over. Their workers are to be killed."""
        overdue = []
        while self.aborted.lowest(math.inf) <= now:
            self.aborted.discard(job := self.aborted.first())
            job.killed = True
            overdue.append(job)
        return overdue

    def spare(self, number: int, now: float) -> None:
        if job := self.jobs.get(number):
            job.killed, job.limit = False, job.elapsed(now) + GRACE
            if not job.is_paused:
                self.aborted.put(job, now + GRACE)

    def start_alone(self, execution: ScheduledExecution, now: float) -> ScheduledJob | None:
        """On an idle machine there is nothing to decide, and the queue is a good part of a small request's time."""
        if len(entries := execution.request.plan.entries) > 1 or execution.request.plan.owners:
            return None
        ready = ReadyStep(execution, entries[0], solo=True)
        holders = self.workers.holders(ready)
        return self._start([ready], holders[0], now) if holders else None

    def is_unopposed(self) -> bool:
        """Whether nothing waits for a job."""
        return not (self.held or self.is_contested())

    def is_contested(self) -> bool:
        """Whether `assign` could change anything."""
        if any(self.waiting) or len(self.jobs) > 1 or self.next_change < math.inf:
            return True
        return bool(self.jobs) and next(iter(self.jobs.values())).is_paused

    def assign(self, favoured: Favoured, now: float) -> tuple[list[ScheduledJob], Late | None]:
        """Gives the jobs that it has started. If it also gives a late execution, end that, and call it again.

        The `favoured` flows go before all others.
        """
        started: list[ScheduledJob] = []
        self._deal(grants := Grants(), favoured, started, now)
        if grants.late:
            return started, grants.late
        for job in self.jobs.values():
            should_run = job in grants.granted
            if job.killed or should_run != job.is_paused:
                continue
            job.set_paused(not should_run, now)
            if not should_run:
                self.aborted.discard(job)
            elif job.limit < math.inf:
                self.aborted.put(job, now + job.limit - job.spent)
        if self.queues:
            started += filter(None, (self._hold_next(job, now) for job in self.jobs.values() if job.next is None))
        return started, None

    def recall_outranked(self) -> list[ScheduledJob]:
        """The held jobs that are not to run after all. Their workers are to be told."""
        return [self.recall(job, tell=True) for job in list(self.held.values()) if self._should_recall(job)]

    def recall(self, before: ScheduledJob, *, tell: bool) -> ScheduledJob:
        """Queue again what is held behind this job. Unless the worker is to be told, it does not have it."""
        held = before.next
        assert held is not None
        members, held.members = held.members, []
        for member in members:
            member.execution.jobs.remove(held)
            if member.execution.live:
                self.enqueue(member.execution, member.step, solo=member.solo)
        if tell:
            held.limit = GRACE
        else:
            del self.held[held.number]
            before.next, before.may_lead = None, False
        return held

    def begin_next(self, ended: ScheduledJob, when: float) -> ScheduledJob | None:
        """The job that its worker has gone on to."""
        if job := ended.next:
            del self.held[job.number]
            job.begin(when)
            job.killed = ended.killed
            self.jobs[job.number] = self.workers.jobs[job.worker] = job
            if job.limit < math.inf and not job.killed:
                self.aborted.put(job, when + job.limit)
            for member in job.members:
                member.execution.has_started = True
        return job

    def _should_recall(self, before: ScheduledJob) -> bool:
        assert before.next is not None
        if not (live := [member for member in before.next.members if member.execution.live]):
            return False
        # A batch that has lost a member would be refused whole, once that one's deadline had passed.
        if len(live) < len(before.next.members) or before.limit < math.inf:
            return True
        if any(member.execution.consumers for member in (*before.members, *live)):
            return True
        return lookahead.should_give_way(before, live[-1], self.queues.values(), self.workers)

    def _hold_next(self, before: ScheduledJob, now: float) -> ScheduledJob | None:
        queue = self.queues.get((before.needs.step_set, before.program))
        if not queue or not (members := lookahead.next_for(before, queue, self.queues.values(), self.workers, now)):
            return None
        job = before.next = ScheduledJob(next(self._numbers), before.worker, members, now)
        self.held[job.number] = before
        job.hold(now)
        for member in members:
            self.dequeue(member)
            member.execution.jobs.append(job)
        job.crowded = bool(queue.lines[job.priority].items)
        return job

    def _deal(self, grants: Grants, favoured: Favoured, started: list[ScheduledJob], now: float) -> None:
        """It stops at the first execution that is too late, whose end may change the urgency of others."""
        is_shared = self.shares.is_needed and self.shares.is_contested(self.work())
        self.next_change = now + LEAD / 2 if is_shared else math.inf
        claims: list[tuple[_Rank, int, ScheduledJob | Line]] = []
        for job in self.jobs.values():
            if job.needs.pausable:
                claims.append((self._rank(job, now), len(claims), job))
            else:
                grants.grant(job)
        for flow, kept_free in favoured.items():
            started += self._deal_to_starved(flow, grants, now)
            if kept_free and not any(job.flow == flow for job in grants.granted) and grants.claim(kept_free, _STARVED):
                grants.take(kept_free)
        for line in self._lines():
            claims.append((self._rank_of_first(line), len(claims), line))
        heapq.heapify(claims)
        while claims:
            _, place, claimant = heapq.heappop(claims)
            if isinstance(claimant, ScheduledJob):
                if claimant not in grants.granted and grants.claim(claimant.needs, claimant.urgency):
                    grants.grant(claimant)
            elif new := self._deal_to(claimant.first(), grants, now):
                started.append(new)
                if claimant.items:
                    heapq.heappush(claims, (self._rank_of_first(claimant), place, claimant))
            elif grants.late:
                return

    def _deal_to_starved(self, flow: Flow, grants: Grants, now: float) -> list[ScheduledJob]:
        for job in self.jobs.values():
            if job.flow == flow and job not in grants.granted and grants.claim(job.needs, _STARVED):
                grants.grant(job)
        started = []
        for line in self._lines():
            while (ready := line.first_of(flow)) and grants.claim(ready.needs, _STARVED):
                if self.back_pressure.holds_back(ready.execution):
                    break
                firsts = [each.first() for each in self._lines()]
                firsts += [job.members[0] for job in self.jobs.values() if job.members]
                rivals = [each for each in firsts if each.urgency <= ready.urgency and each.flow != flow]
                worker = self.workers.spare_for(ready, grants.granted, rivals if flow.is_pausable else [])
                if worker is None:
                    break
                started.append(job := self._start_from_queue(ready, worker, now))
                grants.grant(job)
        return started

    def _lines(self) -> list[Line]:
        return [line for queue in self.queues.values() for line in queue.lines if line.items]

    def work(self) -> Iterator[Work]:
        """The jobs, and the first step of each line."""
        yield from self.jobs.values()
        yield from map(Line.first, self._lines())

    def flows(self) -> set[Flow]:
        """Those that have work to do."""
        return {job.flow for job in self.jobs.values()}.union(*(line.flows() for line in self._lines()))

    def _rank(self, job: ScheduledJob, now: float) -> _Rank:
        if job.is_paused:
            return -job.priority, job.deadline, self.shares.turn(job), _PAUSED, job.number
        if (until := patience.spared_until(job, self.queues.values(), self.jobs.values(), now)) > now:
            self.next_change = min(self.next_change, until)
            return -job.priority, -math.inf, 0.0, _RUNNING, job.number
        return -job.priority, job.deadline, self.shares.turn(job) - LEAD, _RUNNING, job.number

    def _rank_of_first(self, line: Line) -> _Rank:
        deadline, arrival, step = (first := line.first()).rank
        return -line.priority, deadline, self.shares.turn(first), arrival, step

    def _deal_to(self, ready: ReadyStep, grants: Grants, now: float) -> ScheduledJob | None:
        """Start it, if there are cores and a worker for it, and it is not too late."""
        if self.back_pressure.holds_back(ready.execution) or not grants.claim(ready.needs, ready.urgency):
            return None
        if ready.execution.deadline < math.inf:
            budgets = ready.needs.budgets
            rivals = sum(each.lines[ready.priority].timed for each in self.queues.values() if each.budgets == budgets)
            if needed := admission.time_if_too_late(ready, now, contested=rivals > 1):
                grants.late = Late(ready.execution, needed)
                return None
        if (worker := self.workers.free_for(ready, grants.granted)) is None:
            self.workers.make_way(ready, grants.granted, now)
            self._hurry_a_holder(ready, grants)
            return None
        grants.grant(job := self._start_from_queue(ready, worker, now))
        return job

    def _hurry_a_holder(self, ready: ReadyStep, grants: Grants) -> None:
        """Every worker that could take this step has a job. A paused one runs on its behalf, or might never end."""
        holders = filter(None, map(self.workers.jobs.get, self.workers.holders(ready)))
        if paused := [job for job in holders if job not in grants.granted]:
            job = max(paused, key=lambda job: (job.is_displaced, not job.is_paused, job.priority))
            if grants.claim(job.needs, ready.urgency):
                grants.grant(job)

    def _start_from_queue(self, head: ReadyStep, worker: int, now: float) -> ScheduledJob:
        members, queue = [head], self.queues[head.needs.step_set, head.program]
        if head.group is not None:
            members = batching.gather(head, queue, self.queues.values(), self.jobs.values(), now=now)
        for member in members:
            self.dequeue(member)
        job = self._start(members, worker, now)
        job.crowded = bool(queue.lines[head.priority].items)
        return job

    def _start(self, members: list[ReadyStep], worker: int, now: float) -> ScheduledJob:
        job = ScheduledJob(next(self._numbers), worker, members, now)
        self.jobs[job.number] = self.workers.jobs[worker] = job
        for member in members:
            member.execution.jobs.append(job)
            member.execution.has_started = True
            if len(job.plan.steps) > 1:
                self.back_pressure.add(member.execution)
        return job
