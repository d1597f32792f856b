"""Which steps start, and which jobs are paused to make way for them.

After an event, the first of what waits for a budget gets its threads if they are free or held by less urgent jobs. That
repeats until nothing more fits. Nothing else is looked at, so the cost does not grow with what runs or waits.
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
        self._chooser, self._last_look = Chooser(books), -math.inf

    def look_again(self, now: float) -> None:
        """Brings the accounts up to date.

        It is the only work that grows with their number, and is done once a slice.
        """
        books, is_due = self._books, now - self._last_look >= SLICE * (1 - SMALL_PART)
        self.next_look, self._last_look = math.inf, now if is_due else self._last_look
        for guard in books.guards.values():
            if guard.slice_ends <= now:
                guard.end_slice(now)
            for account in guard.accounts if is_due else ():
                account.change(now)
                if account.waiting and (asked := spreading.note_waiting(account, now)):
                    self._commands.append(asked)
            if is_due:
                guard.begin_slice(now)
            self.next_look = min(self.next_look, guard.slice_ends)
            books.changed |= guard.budgets
        books.wake(books.deferred)

    def look_within_a_slice(self, now: float) -> None:
        due = self._last_look + SLICE
        self.next_look = min(self.next_look, due if due > now else now + SLICE)

    def serve_at_once(self, execution: ScheduledExecution, now: float) -> bool:
        """For one of a single step, that has just come. If it would be the first to be served, it need not queue."""
        first = execution.route.plan.steps[0].first
        assert first is not None
        flow = self._books.flow_for(execution, 0, first.device, now)
        claim = flow.claims[0]
        account, budget = claim.account, claim.budgets[-1]
        if account.waiting or len(flow.claims) > 1 or first.holders.failure:
            return False
        head = ReadyStep(execution, flow, now, solo=False)
        if head.group is not None and flow.groups_like(head):  # some that have no deadline could join it
            return False
        # Its turn among those with no deadline is settled only as it joins them.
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
        """If it gives a late step, deal with that, and call it again."""
        books = self._books
        while books.changed:
            budget = next(iter(books.changed))
            blocked: list[Line] = []
            while True:
                if budget.to_rerank:
                    self._take_turns(budget)
                    blocked.clear()
                first: Line | None = None
                for (_, its_threads), line in budget.lines.items():
                    if line.items and (first is None or line.entries[0] < first.entries[0]) and line not in blocked:
                        first, threads = line, its_threads
                if first is None:
                    break
                rank, _, claimant = first.entries[0]
                budgets = claimant.budgets
                room = budgets[0].size if budgets[-1].free == budgets[-1].size else room_for(budgets, rank)
                if room < threads:
                    blocked.append(first)
                elif isinstance(claimant, ScheduledJob):
                    if claimant.variant.threads > budgets[0].free or len(budgets) > 1:
                        self._pause(in_the_way(budgets, claimant.variant.threads), now)
                    books.change(claimant, RUNNING, now)
                else:
                    outcome = self._serve(claimant, claimant.flow.queue.entries[0][2], rank, room, now)
                    if isinstance(outcome, Late):
                        return outcome
                    if outcome is Wait.IN_LINE:
                        blocked.append(first)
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
        """It could have so many threads. Gives None if it has started."""
        choice = self._chooser.choose(claim, head, rank, room, now)
        if not isinstance(choice, tuple):
            return choice
        variant, worker = choice
        if variant.threads > variant.budgets[0].free or len(variant.budgets) > 1:
            jobs = in_the_way(variant.budgets, variant.threads)
            until = _patience(head, variant, rank, jobs, now)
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
        """An equal has paused it. It cannot shrink, but the next of its kind is not to find itself in the same way."""
        for claim in job.flow.claims if job.members else ():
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
        if claim.account.precedence == STARVED and not variant.pausable:
            claim.account.guard.end_slice(now, still_to_run=job.estimate.typical or SLICE)

    def move_elsewhere(self, late: Late, now: float) -> bool:
        """Whether another device could still have it in time."""
        head, execution = late.head, late.head.execution
        if len(late.claim.flow.claims) == 1 or late.claim.flow.bound is None or head.since == now:
            return False
        offer = admission.best_offer(execution, head.step, now, freed=execution.promises[head.step])
        if offer.widths is late.claim.widths or offer.needed >= execution.deadline - now:
            return False
        admission.promise(execution, head.step, offer.widths, offer.work, is_ready=True)
        self._books.requeue(head, now)
        return True


def _patience(head: ReadyStep, variant: Variant, rank: Rank, jobs: list[ScheduledJob], now: float) -> float:
    """Until when the head waits for the jobs of its own priority that are in its way, rather than pausing them.

    A pause costs two signals and cold caches. But any wait spends slack that a request yet to come may need, so only a
    small part of it is spent: on a job that should end by then, or whose deadline is no further from its own than that.
    """
    (negated, deadline), slack = head.execution.urgency, LEAD
    if deadline < math.inf:
        slack = deadline - head.since - head.times[variant].safe - admission.after(head.execution, head.step)[1]
    last_end, last_deadline = -math.inf, -math.inf
    for job in jobs:
        if job.rank[0] != rank[0]:
            return -math.inf
        if not job.urgency[1] - deadline <= slack * SMALL_PART:
            is_known = job.estimate.safe and head.times.safe
            last_end = max(last_end, now + job.estimate.safe - job.elapsed(now) if is_known else math.inf)
        last_deadline = max(last_deadline, job.urgency[1])
    until = head.since + slack * SMALL_PART
    if deadline < last_deadline and max(now, last_end) < until:
        of_all = admission.least_slack(variant.budgets[0], (negated, last_deadline), now, enough=slack)
        until = min(until, head.since + (of_all + now - head.since) * SMALL_PART)
    return until if last_end <= until and last_deadline > -math.inf else -math.inf
