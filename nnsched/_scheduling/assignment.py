"""Which steps start, and which jobs are paused to make way for them.

After an event, the best-ranked claim or paused job gets its threads, if they are free or held by worse-ranked jobs.
That repeats until nothing more fits. Only the first of each line is looked at, so the cost does not grow with the
amount of work.
"""

import math

from nnsched._scheduling import admission, batching, events, spreading
from nnsched._scheduling import widths as width_choice
from nnsched._scheduling.accounts import LEAD, STARVED
from nnsched._scheduling.books import Books
from nnsched._scheduling.budget import Budget, Line, Rank, in_the_way, room_for
from nnsched._scheduling.choice import Chooser, Late, Wait
from nnsched._scheduling.flows import Claim, ReadyStep
from nnsched._scheduling.job import PAUSED, RUNNING, ScheduledJob
from nnsched._scheduling.plan import Variant
from nnsched._scheduling.state import ScheduledExecution
from nnsched._scheduling.tuning import SLICE, SMALL_PART


class Assigner:
    def __init__(self, books: Books, commands: list[events.Command]) -> None:
        self.next_look = math.inf  # when what waits is to be looked at again, if nothing else happens
        self._books, self._workers, self._commands = books, books.workers, commands
        self._chooser = Chooser(books)
        self._last_look = -math.inf

    def look_again(self, now: float) -> None:
        """Do what falls due with time alone: end and begin slices, and put deferred claims back in line.

        Bringing every account up to date is the only work that grows with their number, so that is done once a slice.
        """
        books = self._books
        is_new_slice = now - self._last_look >= SLICE * (1 - SMALL_PART)
        self.next_look = math.inf
        if is_new_slice:
            self._last_look = now
        for guard in books.guards.values():
            if guard.slice_ends <= now:
                guard.end_slice(now)
            if is_new_slice:
                for account in guard.accounts:
                    account.change(now)
                    need = spreading.note_waiting(account, now) if account.waiting else None
                    if need:
                        self._commands.append(need)
                guard.begin_slice(now)
            self.next_look = min(self.next_look, guard.slice_ends)
            books.changed |= guard.budgets
        books.wake(books.deferred)

    def look_within_a_slice(self, now: float) -> None:
        due = self._last_look + SLICE
        self.next_look = min(self.next_look, due if due > now else now + SLICE)

    def serve_at_once(self, execution: ScheduledExecution, now: float) -> bool:
        """Start a new execution of one step without queueing it, if it would be first anyway. Says whether it did.

        This is the usual case, and saves the cost of a promise and of a place in a line.
        """
        first = execution.route.plan.steps[0].first
        assert first is not None
        flow = self._books.flow_for(execution, 0, first.device, now)
        claim = flow.claims[0]
        account, budget = claim.account, claim.budgets[-1]
        if account.waiting or len(flow.claims) > 1 or first.holders.failure:
            return False
        head = ReadyStep(execution, flow, now, solo=False)
        if head.group is not None and flow.groups_like(head):  # waiting steps with no deadline could join it
            return False
        # Ranks may be out of date; and an account's turn among those with no deadline is settled only as it joins them.
        if budget.to_rerank or (account.level.accounts and not flow.is_timed):
            return False
        rank = account.precedence, execution.urgency[1], account.turn, execution.arrival, 0
        for line in budget.lines.values():
            if line.items and line.entries[0][0] < rank:
                return False
        room = claim.budgets[0].size if budget.free == budget.size else room_for(claim.budgets, rank)
        if room >= claim.widths[-1].threads:
            self._serve(claim, head, rank, room, now)
        return bool(execution.jobs)

    def assign(self, now: float) -> Late | None:
        """Give out the cores of every budget where something has changed.

        It stops at a step that is too late to start. The caller is to end or move that one, and call again.
        """
        books = self._books
        while books.changed:
            budget = next(iter(books.changed))
            blocked: list[Line] = []  # those whose first cannot start now
            while True:
                if budget.to_rerank:
                    self._take_turns(budget)
                    blocked.clear()
                best: Line | None = None
                for (_, its_threads), line in budget.lines.items():
                    if line.items and (best is None or line.entries[0] < best.entries[0]) and line not in blocked:
                        best, threads = line, its_threads
                if best is None:
                    break
                rank, _, waiter = best.entries[0]
                budgets = waiter.budgets
                is_idle = budgets[-1].free == budgets[-1].size
                room = budgets[0].size if is_idle else room_for(budgets, rank)
                if room < threads:
                    blocked.append(best)
                elif isinstance(waiter, ScheduledJob):
                    # With nested budgets, free cores in the inner one say nothing of the outer.
                    if waiter.variant.threads > budgets[0].free or len(budgets) > 1:
                        self._pause(in_the_way(budgets, waiter.variant.threads), now)
                    books.change(waiter, RUNNING, now)
                else:
                    _, _, head = waiter.flow.queue.entries[0]
                    outcome = self._serve(waiter, head, rank, room, now)
                    if isinstance(outcome, Late):
                        return outcome
                    if outcome is Wait.IN_LINE:
                        blocked.append(best)
            del books.changed[budget]
            if blocked or books.deferred:
                self.look_within_a_slice(now)
        return None

    def _take_turns(self, budget: Budget) -> None:
        while budget.to_rerank:
            account = budget.to_rerank.popitem()[0]
            account.take_turn()
            for claim in account.claims:
                self._books.line_up(claim)
            for job in account.jobs:
                self._books.rerank(job)

    def _serve(self, claim: Claim, head: ReadyStep, rank: Rank, room: int, now: float) -> Late | Wait | None:
        """Start a step whose turn has come, on at most `room` threads. Gives None if it has, and otherwise why not."""
        choice = self._chooser.choose(claim, head, rank, room, now)
        if not isinstance(choice, tuple):
            return choice
        variant, worker = choice
        if variant.threads > variant.budgets[0].free or len(variant.budgets) > 1:
            jobs = in_the_way(variant.budgets, variant.threads)
            until = _waits_until(head, variant, rank=rank, jobs=jobs, now=now)
            if until > now:
                self.next_look = min(self.next_look, until)
                return Wait.IN_LINE
            self._pause(jobs, now)
            for job in jobs:
                if job.variant.threads > 1 and job.rank[:2] == rank[:2]:
                    self._prepare_narrower(job, now)
        self._start(claim, head, variant, worker, now)
        return None

    def _pause(self, jobs: list[ScheduledJob], now: float) -> None:
        for job in jobs:
            self._books.change(job, PAUSED, now)

    def _prepare_narrower(self, job: ScheduledJob, now: float) -> None:
        """Ask for a narrower worker for the next job like this one, which work of the same urgency has just paused.

        A job cannot shrink once it has started, but the next could run beside that work rather than take turns with it.
        """
        if not job.members:  # it has been recalled
            return
        for claim in job.flow.claims:
            if claim.widths is job.widths and claim.account is job.account:
                holders = claim.widths[width_choice.wanted(claim, job.members[0], now)].holders
                if holders.can_grow and not holders.workers and job.estimate.typical + job.spent >= SLICE:
                    self._workers.ask(claim, holders)

    def _start(self, claim: Claim, head: ReadyStep, variant: Variant, worker: int, now: float) -> None:
        members = [head] if head.group is None else batching.gather(head, variant, now)
        job = self._books.add_job(members, claim, variant, worker, RUNNING, now)
        if claim.flow.needs.loops:
            self._books.looping.append(job)
        self._commands.append(events.StartJob(job))
        if claim.account.precedence == STARVED and not variant.pausable:  # its slice is this one whole job
            claim.account.guard.end_slice(now, still_to_run=job.estimate.typical or SLICE)

    def move_elsewhere(self, late: Late, now: float) -> bool:
        """Move a late step to another device, if one could still have it in time. Says whether it did."""
        head, execution, flow = late.head, late.head.execution, late.claim.flow
        has_just_moved = head.since == now  # moving it again could go on for ever
        if len(flow.claims) == 1 or flow.bound is None or has_just_moved:
            return False
        offer = admission.best_offer(execution, head.step, now, freed=execution.promises[head.step])
        if offer.widths is late.claim.widths or offer.needed >= execution.deadline - now:
            return False
        admission.promise(execution, head.step, offer.widths, offer.work, is_ready=True)
        self._books.requeue(head, now)
        return True


def _waits_until(head: ReadyStep, variant: Variant, *, rank: Rank, jobs: list[ScheduledJob], now: float) -> float:
    """Until when the head waits for the `jobs` that are in its way, rather than pausing them. It may be in the past.

    A pause costs two signals and cold caches. But any wait spends slack that a request yet to come may need. So only a
    small part of the slack is spent, and only on jobs of the same priority that should end within that time, or whose
    deadlines are no further than that from the head's.
    """
    negated_priority, deadline = head.execution.urgency
    slack = LEAD
    if deadline < math.inf:
        _, safe_after = admission.after(head.execution, head.step)
        slack = deadline - head.since - head.times[variant].safe - safe_after
    last_end = last_deadline = -math.inf
    for job in jobs:
        if job.rank[0] != rank[0]:
            return -math.inf
        # If neither has a deadline, the difference is NaN, and so they are not close.
        has_close_deadline = job.urgency[1] - deadline <= slack * SMALL_PART
        if not has_close_deadline:
            is_known = job.estimate.safe and head.times.safe
            end = now + job.estimate.safe - job.elapsed(now) if is_known else math.inf
            last_end = max(last_end, end)
        last_deadline = max(last_deadline, job.urgency[1])
    until = head.since + slack * SMALL_PART
    if deadline < last_deadline and max(now, last_end) < until:
        # All that is queued behind the head would wait too, so the tightest of those sets the limit.
        least_slack = admission.least_slack(variant.budgets[0], (negated_priority, last_deadline), now, enough=slack)
        until = min(until, head.since + (least_slack + now - head.since) * SMALL_PART)
    return until if jobs and last_end <= until else -math.inf
