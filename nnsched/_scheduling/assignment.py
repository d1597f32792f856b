"""Which steps start, how wide and on which workers, and which jobs are paused to make way for them.

After an event, the first of what waits for a budget gets its threads if they are free or held by less urgent jobs. That
repeats until nothing more fits. Nothing else is looked at, so the cost does not grow with what runs or waits.
"""

import bisect
import math
from typing import NamedTuple

from nnsched._scheduling import admission, back_pressure, batching, events, spreading
from nnsched._scheduling import widths as width_choice
from nnsched._scheduling.accounts import LEAD, STARVED
from nnsched._scheduling.books import Books
from nnsched._scheduling.budget import Budget, Line, Rank, in_the_way, room_for
from nnsched._scheduling.flows import Claim, ReadyStep
from nnsched._scheduling.job import PAUSED, RUNNING, ScheduledJob
from nnsched._scheduling.plan import Variant
from nnsched._scheduling.state import ScheduledExecution
from nnsched._scheduling.tuning import OFTEN, ROOM, SLICE, SMALL_PART


class Late(NamedTuple):
    """A step whose turn has come too late, and the seconds that its execution would need."""

    head: ReadyStep
    claim: Claim
    needed: float


class Assigner:
    def __init__(self, books: Books, commands: list[events.Command]) -> None:
        self.next_look = math.inf  # when what waits is to be looked at again, if nothing else happens
        self.looping: list[ScheduledJob] = []  # those with loops that it has started, for the scheduler to take
        self._books, self._workers, self._commands = books, books.workers, commands
        self._last_look = -math.inf

    def look_again(self, now: float) -> None:
        """Brings the accounts up to date.

        It is the only work that grows with their number, and is done once a slice.
        """
        books, is_due = self._books, now - self._last_look >= SLICE * (1 - SMALL_PART)
        self.next_look, self._last_look = math.inf, now if is_due else self._last_look
        for floor in books.floors.values():
            if floor.slice_ends <= now:
                floor.end_slice(now)
            for account in floor.accounts if is_due else ():
                account.change(now)
                if account.waiting and (asked := spreading.note_waiting(account, now)):
                    self._commands.append(asked)
            if is_due:
                floor.begin_slice(now)
            self.next_look = min(self.next_look, floor.slice_ends)
            books.changed |= floor.budgets
        books.wake(books.deferred)

    def look_within_a_slice(self, now: float) -> None:
        due = self._last_look + SLICE
        self.next_look = min(self.next_look, due if due > now else now + SLICE)

    def serve_at_once(self, execution: ScheduledExecution, now: float) -> bool:
        """For one of a single step, that has just come. If it would be the first to be served, it need not queue."""
        flow = self._books.flow_for(execution, 0, execution.route.plan.steps[0].devices[0][0].device, now)
        claim, head = flow.claims[0], ReadyStep(execution, flow, now, solo=False)
        account, budget = claim.account, claim.budgets[-1]
        if account.waiting or len(flow.claims) > 1 or head.group is not None or claim.flow.needs.is_offline:
            return False
        # Its turn among those with no deadline is settled only as it joins them.
        if budget.moved or (account.level.accounts and not flow.is_timed):
            return False
        rank = account.precedence, execution.urgency[1], account.turn, execution.arrival, 0
        for line in budget.lines.values():
            if line.items and line.entries[0][0] < rank:
                return False
        room = claim.budgets[0].size if budget.free == budget.size else room_for(claim.budgets, rank)
        if room >= claim.widths[-1].threads:
            self._serve(claim, head, rank, room, now)
        return bool(execution.jobs)

    def deal(self, now: float) -> Late | None:
        """If it gives a late step, deal with that, and call it again."""
        books = self._books
        while books.changed:
            budget = next(iter(books.changed))
            blocked: list[Line] = []
            while True:
                if budget.moved:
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
                elif isinstance(
                    outcome := self._serve(claimant, claimant.flow.queue.entries[0][2], rank, room, now), Late
                ):
                    return outcome
                elif not outcome:
                    blocked.append(first)
            del books.changed[budget]
            if blocked or books.deferred:
                self.look_within_a_slice(now)
        return None

    def _take_turns(self, budget: Budget) -> None:
        while budget.moved:
            account = budget.moved.popitem()[0]
            account.take_turn()
            for claim in account.claims:
                self._books.line_up(claim)
            for job in account.jobs:
                self._books.rerank(job)

    def _serve(self, claim: Claim, head: ReadyStep, rank: Rank, room: int, now: float) -> bool | Late:
        """It could have so many threads.

        Start its head, or have it wait elsewhere. False if it is to stay in its line.
        """
        flow, widths = claim.flow, claim.widths
        execution, times = head.execution, head.times
        if execution.deadline <= now:
            return Late(head, claim, math.inf)
        if execution.route.under_way and back_pressure.holds_back(execution):
            execution.route.held_back[claim] = None
            return self.defer(claim)

        # The seconds in which the step has to end, and those in which it should.
        spare = seconds = math.inf
        if execution.urgency[1] < math.inf or execution.deadline < math.inf:
            least_after, safe_after = admission.after(execution, head.step) if flow.needs.successors else (0.0, 0.0)
            spare = execution.deadline - now - safe_after
            # By all the time that it was given. To widen each job that has had to queue would only lengthen the queue.
            since = head.since if flow.needs.waits or flow.needs.nested else execution.released or 0.0
            seconds = min(execution.urgency[1], execution.deadline) - since - safe_after
        if len(flow.claims) > 1 and (claim.away or flow.bound is None):
            limit = spreading.time_to_beat(claim, head, now)
            if not spreading.is_worth_starting(claim, head, min(limit, spare / ROOM if claim.away else spare)):
                return self.defer(claim)
            seconds = min(seconds, limit * ROOM)
            if flow.bound is None and flow.jobs > 1:
                spreading.note_worth(claim, head, now)

        place = unhurried = width_choice.wanted(claim, head, now) if len(widths) > 1 else 0
        if place and seconds < math.inf:
            place = min(place, width_choice.narrowest_in_time(times, widths, seconds))
        if spare < math.inf and not claim.away:
            # A long shot is worth a try, and so are more threads, but not if that would make the next request late.
            is_contested = claim.budgets[0].load.latest[flow.priority] > 1 or claim.account.level.waiting > 1
            while not is_contested and place > times.widest.get(widths[0], 0) and times[widths[place]].safe > spare:
                place -= 1
            estimate = times[widths[place]]
            needed = estimate.safe + safe_after if is_contested else estimate.least + least_after
            if needed > execution.deadline - now and not execution.is_let_through:
                return Late(head, claim, needed)

        variant = widths[place]
        if variant.threads > room:
            narrower = next(each for each in widths[place:] if each.threads <= room)
            if not self._is_sooner(narrower, variant, head, rank, now) or times[narrower].safe > spare:
                self._books.line_up(claim, variant.threads)
                self._books.deferred[claim] = None
                return True
            variant = narrower
        elif (
            len(widths) > 1
            and (other := width_choice.to_try(times, widths, place, seconds, is_forced=place < unhurried))
            and other.threads <= room
        ):
            if self._workers.free_for(claim, other) is not None:
                variant = other
            elif not other.holders.workers:
                has_gaps = claim.budgets[0].load.latest[flow.priority] < 1 - OFTEN
                self._workers.ask(claim, other.holders, can_wait=has_gaps)

        worker = self._workers.free_for(claim, variant)
        if worker is None:
            wanted, (variant, worker) = variant, self._stand_in(claim, head, variant, room, spare)
            if worker is None:
                return self._wait_for_a_worker(claim, head, wanted, rank, room, now)
            self._workers.note_missed(claim, head, wanted, now)
        if variant.threads > variant.budgets[0].free or len(variant.budgets) > 1:
            jobs = in_the_way(variant.budgets, variant.threads)
            until = _patience(head, variant, rank, jobs, now)
            if until > now:
                self.next_look = min(self.next_look, until)
                return False
            self._pause(jobs, now)
            for job in jobs:
                if job.variant.threads > 1 and job.rank[:2] == rank[:2]:
                    self._prepare_narrower(job, now)
        self._start(claim, head, variant, worker, now)
        return True

    def defer(self, claim: Claim) -> bool:
        self._books.step_aside(claim)
        self._books.deferred[claim] = None
        return True

    def _is_sooner(self, narrower: Variant, wanted: Variant, head: ReadyStep, rank: Rank, now: float) -> bool:
        """Whether to take the threads that there are, rather than wait for the next job that is in the way."""
        budget = next(each for each in wanted.budgets if each.running)
        job = budget.running[max(0, bisect.bisect_left(budget.running, (rank, math.inf)) - 1)][3]
        wait = abs(job.estimate.typical - job.elapsed(now)) + now - head.since
        return head.times[narrower].typical <= wait + head.times[wanted].typical

    def _stand_in(
        self, claim: Claim, head: ReadyStep, wanted: Variant, room: int, spare: float
    ) -> tuple[Variant, int | None]:
        """The nearest width that has a free worker, and would be in time. It never waits for one to be prepared."""
        place = claim.widths.index(wanted)
        for distance in range(1, len(claim.widths)):
            for variant in (*claim.widths[place + distance :][:1], *claim.widths[: max(0, place - distance + 1)][-1:]):
                is_in_time = head.times[variant].safe <= max(spare, head.times[wanted].safe)
                if (
                    variant.threads <= room
                    and is_in_time
                    and (worker := self._workers.free_for(claim, variant)) is not None
                ):
                    return variant, worker
        return wanted, None

    def _wait_for_a_worker(
        self, claim: Claim, head: ReadyStep, wanted: Variant, rank: Rank, room: int, now: float
    ) -> bool:
        books, free = self._books, self._workers.free_for
        job = self._workers.make_way(claim, head, wanted, room, now)
        self.defer(claim)
        for variant in reversed(claim.widths):
            variant.holders.waiting[claim] = None
            if not claim.line and variant.threads > room and free(claim, variant) is not None:
                books.line_up(claim, variant.threads)
        # A paused job runs on behalf of those that wait for its worker, or it might never end.
        if job and job.rank > rank:
            claim.hurried, job.loans = job, (job.loans or {}) | {claim: rank}
            books.rerank(job)
        return True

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
            self.looping.append(job)
        self._commands.append(job.start_command(None))
        if claim.account.precedence == STARVED and not variant.pausable:
            claim.account.floor.end_slice(now, still_to_run=job.estimate.typical or SLICE)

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
