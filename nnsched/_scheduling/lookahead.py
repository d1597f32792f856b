"""Has a busy worker hold its next job ready, so that it does not idle while its answer travels and that job comes.

A held job has not started, and has no cores. It is recalled as soon as anything else should go first. It is only for
jobs that run one at a time: those that run side by side keep the cores busy without it, and would start out of order.
The running job that one is held behind is its *leader*.
"""

import math

from nnsched._scheduling import batching, events, widths
from nnsched._scheduling.books import Books
from nnsched._scheduling.flows import Flow
from nnsched._scheduling.job import HELD, PAUSED, RUNNING, Fate, ScheduledJob
from nnsched._scheduling.tuning import ROUND_TRIP, SLICE, SMALL_PART


class Lookahead:
    def __init__(self, books: Books, commands: list[events.Command]) -> None:
        self.leaders: dict[ScheduledJob, ScheduledJob] = {}  # by the jobs that are held behind them
        self._books, self._commands = books, commands

    def hold_next(self, flow: Flow, now: float) -> None:
        """Have the worker of the flow's one running job hold the flow's head, if that would run there next anyway."""
        if len(flow.claims) > 1 or len(flow.claims[0].account.jobs) != 1:
            return
        claim, head = flow.claims[0], flow.queue.first()
        (leader,) = claim.account.jobs
        if leader.flow is not flow or leader.state is not RUNNING or not _can_lead(leader):
            return
        if leader.worker not in leader.variant.holders.workers:  # it is to go once it has no job
            return
        wanted = claim.widths[widths.wanted(claim, head, now)] if len(claim.widths) > 1 else leader.variant
        if wanted is not leader.variant and wanted.holders.workers:
            return
        members = [head]
        start = now + max(0.0, leader.estimate.safe - leader.elapsed(now))
        if head.group is not None:  # a batch that could still grow waits for that
            if flow.rows_like(head) < flow.needs.max_rows:
                return
            members = batching.gather(head, leader.variant, start)
            if sum([member.size.rows for member in members]) < flow.needs.max_rows:
                return
        # One that may turn out to be too late is judged when its turn comes.
        needed = head.times[leader.variant].safe or math.inf
        if head.execution.deadline < math.inf and start + needed * (1 + SMALL_PART) > head.execution.deadline:
            return
        if any([member.execution.is_awaited for member in members]) or _is_contested(leader, now):
            return
        if wanted is not leader.variant:
            self._books.workers.note_missed(claim, head, wanted, instead=leader.variant, now=now)
        job = leader.next = self._books.add_job(members, claim, leader.variant, leader.worker, HELD, now)
        self.leaders[job] = leader
        self._commands.append(events.StartJob(job, is_held=True))

    def recall_outranked(self, now: float) -> bool:
        """Recall each held job that should no longer run next. Says whether there were any."""
        before = len(self._commands)
        for leader in list(self.leaders.values()):
            assert leader.next is not None
            if leader.next.is_wanted() and _should_recall(leader, leader.next, now):
                self._commands.append(events.RecallJob(leader.next))
                self._books.abort(self._take_back(leader.next, now), now)
        return len(self._commands) > before

    def forget(self, leader: ScheduledJob, now: float) -> None:
        """The leader's worker does not have the job that it was to hold, so queue that one's steps again."""
        held = leader.next
        assert held is not None
        leader.next, leader.may_lead = None, False
        del self.leaders[held]
        self._books.end_job(self._take_back(held, now), now)

    def begin_next(self, ended: ScheduledJob, when: float, now: float, *, is_paused: bool) -> ScheduledJob:
        """Note that a worker has gone on to its held job at the moment `when`, and give that job."""
        job = ended.next
        assert job is not None
        del self.leaders[job]
        if ended.fate is Fate.KILLED:
            job.fate, job.kill_after = Fate.KILLED, 0.0
        self._books.change(job, PAUSED if is_paused else RUNNING, now)
        job.started = job.changed = now if is_paused else when
        for member in job.members:
            member.execution.has_started |= member.is_wanted
        return job

    def _take_back(self, held: ScheduledJob, now: float) -> ScheduledJob:
        """Queue a held job's steps again, as having waited all along."""
        members, held.members = held.members, []
        for member in members:
            if member.is_wanted:
                member.execution.jobs.remove(held)
                self._books.enqueue(member.execution, member.step, now, solo=member.solo)
                member.execution.queued[member.step].since = member.since
        return held


def _can_lead(job: ScheduledJob) -> bool:
    """Whether a job may be held behind this one.

    Its end must release no later step, which would go first. And a recall can come too late, so the job that is held
    has to be one that can be paused, and can run twice.
    """
    variant = job.variant
    is_one_step = len(job.flow.route.plan.steps) == 1 and not job.flow.needs.loops
    return job.may_lead and is_one_step and variant.budgets[0].is_cpu and variant.pausable and variant.may_repeat


def _leaves_idle(leader: ScheduledJob, now: float) -> bool:
    """Whether other cores, or another device, might do better for the next job than to wait for this one."""
    free = leader.budgets[0].free
    for variant in leader.widths:
        taken = 1 if variant is leader.variant else 0
        if variant.threads <= free and len(variant.holders.workers) > taken:
            return True
    is_quick = leader.elapsed(now) < SLICE and widths.workers_worth_having(leader.estimate.typical or ROUND_TRIP) == 1
    return not is_quick and (leader.flow.route.plan.may_spread or free > 0)


def _is_contested(leader: ScheduledJob, now: float) -> bool:
    """Whether anything but the head of the leader's own flow might be the one to run after it."""
    account, level = leader.account, leader.account.level
    if leader.fate is not Fate.WANTED or leader.borrowed_ranks or _leaves_idle(leader, now):
        return True
    timed = level.budget.levels.get((level.priority, True), level)
    if len(level.accounts) > 1 or len(account.claims) > 1 or (timed is not level and timed.waiting):
        return True
    return any([member.execution.is_awaited for member in leader.members])


def _should_recall(leader: ScheduledJob, held: ScheduledJob, now: float) -> bool:
    # A batch that has lost a member would be refused whole, once that one's deadline had passed.
    for member in held.members:
        if not member.is_wanted or member.execution.is_awaited:
            return True
    queue = held.flow.queue
    if queue.items and queue.entries[0][0] < (held.members[-1].execution.urgency[1], held.arrival):
        return True
    account = leader.account
    has_other_work = len(account.jobs) > 2 or any([claim.flow is not held.flow for claim in account.claims])
    return has_other_work or len(held.flow.claims) > 1 or account is not held.account or _is_contested(leader, now)
