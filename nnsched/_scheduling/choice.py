"""What becomes of a step whose turn has come on some device: it gets a width and a worker, waits, or is too late."""

import bisect
import enum
import math

import msgspec

from nnsched._scheduling import admission, back_pressure, spreading, widths
from nnsched._scheduling.books import Books
from nnsched._scheduling.budget import Rank
from nnsched._scheduling.flows import Claim, ReadyStep
from nnsched._scheduling.plan import Variant
from nnsched._scheduling.tuning import FIRST_RUN, LATELY, ROOM, SMALL_PART


class Late(msgspec.Struct, frozen=True):
    """The head cannot end in time: its execution would take `needed` more seconds."""

    head: ReadyStep
    claim: Claim
    needed: float


class Wait(enum.Enum):
    IN_LINE = enum.auto()  # for a job that is about to end, and so it holds up those behind it
    DEFERRED = enum.auto()  # for something else, and so it has left its line


class Chooser:
    def __init__(self, books: Books) -> None:
        self._books, self._workers = books, books.workers

    def choose(
        self, claim: Claim, head: ReadyStep, rank: Rank, room: int, now: float
    ) -> tuple[Variant, int] | Late | Wait:
        """The variant and the worker on which the head is to start, with at most `room` threads; or why it is not."""
        flow, execution = claim.flow, head.execution
        if execution.deadline <= now:
            return Late(head, claim, math.inf)
        if execution.route.under_way and back_pressure.holds_back(execution):
            execution.route.held_back[claim] = None
            self._books.defer(claim)
            return Wait.DEFERRED

        # The step has to end within `spare`. Its width goes by all the time that it was given, since to widen each job
        # that has had to queue would only lengthen the queue.
        least_after, safe_after = admission.after(execution, head.step) if flow.needs.successors else (0.0, 0.0)
        is_entry = not flow.needs.waits and not flow.needs.nested
        since = (execution.released or 0.0) if is_entry else head.since
        spare = execution.deadline - now - safe_after
        given = min(execution.urgency[1], execution.deadline) - since - safe_after

        # Where this device has not promised the step, another may do better for it.
        if len(flow.claims) > 1 and (claim.is_standby or flow.bound is None):
            limit = spreading.time_to_beat(claim, head, now)
            safely_within = spare / ROOM if claim.is_standby else spare
            if not spreading.is_worth_starting(claim, head, min(limit, safely_within)):
                self._books.defer(claim)
                return Wait.DEFERRED
            given = min(given, limit * ROOM)
            if flow.bound is None and flow.jobs > 1:
                spreading.note_worth(claim, head, now)

        # A long shot is worth a try, and so are more threads, but not if that would make the next request late.
        is_contested = claim.budgets[0].load.latest[flow.priority] > 1 or claim.account.level.waiting > 1
        variant = claim.widths[0]
        if len(claim.widths) > 1:
            variant = self._width(
                claim, head, given=given, spare=math.inf if is_contested else spare, room=room, now=now
            )
        needed = head.times[variant].safe + safe_after if is_contested else head.times[variant].least + least_after
        if needed > execution.deadline - now and not (execution.is_let_through or claim.is_standby):
            return Late(head, claim, needed)

        if variant.threads > room:  # either wait for those threads, or make do with fewer
            narrower = next(each for each in claim.widths if each.threads <= room)
            if not _is_sooner(narrower, variant, head, rank, now) or head.times[narrower].safe > spare:
                self._books.defer(claim, variant.threads)
                return Wait.DEFERRED
            variant = narrower

        worker = self._workers.free_for(claim, variant)
        if worker is not None:
            return variant, worker
        stand_in = self._stand_in(claim, head, variant, room=room, spare=spare)
        if stand_in:
            self._workers.note_missed(claim, head, variant, instead=stand_in[0], now=now)
            return stand_in
        self._wait_for_a_worker(claim, head, variant, rank=rank, room=room, now=now)
        return Wait.DEFERRED

    def _width(self, claim: Claim, head: ReadyStep, *, given: float, spare: float, room: int, now: float) -> Variant:
        """The width that the head would like, widened for its deadline; or now and then another, to measure that."""
        variants, times = claim.widths, head.times
        place = unhurried = widths.wanted(claim, head, now)
        if place and given < math.inf:
            # It has only the time that is left by the requests that will pause it. But when they cannot all be served,
            # more threads would only serve fewer.
            load, priority = claim.budgets[0].load, claim.flow.priority
            if load.latest[priority] <= 1:
                _, higher, tighter = load.read(priority, given, now)
                given *= max(SMALL_PART, 1 - (higher + tighter))
            place = min(place, widths.narrowest_in_time(times, variants, given))
            while place > times.widest.get(variants[0], 0) and self._at_first(head, variants[place]) > given:
                place -= 1
        while place > times.widest.get(variants[0], 0) and times[variants[place]].safe > spare:
            place -= 1
        if times.core_seconds < LATELY:  # it is too soon to try another
            return variants[place]
        other = widths.to_try(times, variants, place, min(given, spare), is_forced=place < unhurried)
        if other is None or other.threads > room or self._at_first(head, other) > min(given, spare):
            return variants[place]
        if self._workers.free_for(claim, other) is not None:
            return other
        if not other.holders.workers:
            self._workers.ask_for_later(claim, other.holders)
        return variants[place]

    def _at_first(self, head: ReadyStep, variant: Variant) -> float:
        """The seconds to allow for the head, bearing in mind that this width may have no worker that has run a job."""
        is_warm = not self._workers.last_user.keys().isdisjoint(variant.holders.workers)
        return head.times[variant].safe * (1 if is_warm else FIRST_RUN)

    def _stand_in(
        self, claim: Claim, head: ReadyStep, wanted: Variant, *, room: int, spare: float
    ) -> tuple[Variant, int] | None:
        """The nearest width that has a free worker, and would be in time. Of two as near, the narrower."""
        variants, place = claim.widths, claim.widths.index(wanted)
        for distance in range(1, len(variants)):
            for other in place + distance, place - distance:
                if not 0 <= other < len(variants) or variants[other].threads > room:
                    continue
                worker = self._workers.free_for(claim, variants[other])
                if worker is not None and head.times[variants[other]].safe <= max(spare, head.times[wanted].safe):
                    return variants[other], worker
        return None

    def _wait_for_a_worker(
        self, claim: Claim, head: ReadyStep, wanted: Variant, *, rank: Rank, room: int, now: float
    ) -> None:
        """Defer the claim until a worker is free, or until a wider variant that has a free one gets its cores."""
        job = self._workers.make_way(claim, head, wanted, room, now)
        threads = 0
        for variant in claim.widths:
            variant.holders.waiting[claim] = None
            if variant.threads > room and self._workers.free_for(claim, variant) is not None:
                threads = variant.threads
        self._books.defer(claim, threads)
        # A paused job runs on behalf of those that wait for its worker, or it might never end.
        if job and job.rank > rank:
            claim.boosted_job = job
            job.borrowed_ranks = (job.borrowed_ranks or {}) | {claim: rank}
            self._books.rerank(job)


def _is_sooner(narrower: Variant, wanted: Variant, head: ReadyStep, rank: Rank, now: float) -> bool:
    """Whether to take the threads that there are, rather than wait for the next job that is in the way."""
    budget = next(each for each in wanted.budgets if each.running)
    going_first = bisect.bisect_left(budget.running, (rank, math.inf))
    _, _, _, job = budget.running[max(0, going_first - 1)]
    # A job that is overdue is expected to run on for as long again. The wait so far counts too, so that it has an end.
    wait = abs(job.estimate.typical - job.elapsed(now)) + now - head.since
    return head.times[narrower].typical <= wait + head.times[wanted].typical
