"""Which workers are free, and what to do for a step whose workers are all taken."""

import itertools
import math
import operator

from nnsched._options import Priority
from nnsched._scheduling import events
from nnsched._scheduling.accounts import LEAD, STARVED, Account
from nnsched._scheduling.flows import Claim, ReadyStep, Tie
from nnsched._scheduling.job import Fate, ScheduledJob
from nnsched._scheduling.plan import Holders, Variant
from nnsched._scheduling.tuning import BUSY, LATELY, SLICE
from nnsched._scheduling.widths import workers_worth_having

_least_wanted = operator.attrgetter("urgency", "account.turn", "started")


class Workers:
    def __init__(self, commands: list[events.Command]) -> None:
        self.jobs: dict[int, ScheduledJob] = {}  # by worker
        self.holding: dict[int, list[Holders]] = {}  # by worker: the holders that it is among
        self.last_user: dict[int, Account] = {}
        self._commands = commands

    def update(self, change: events.WorkersChanged) -> None:
        holders, before = change.holders, set(change.holders.workers)
        for worker in before.difference(change.workers):
            self.holding[worker].remove(holders)
            if not self.holding[worker]:
                del self.holding[worker]
                self.last_user.pop(worker, None)
        for worker in set(change.workers) - before:
            self.holding.setdefault(worker, []).append(holders)
        holders.workers, holders.home, holders.failure = change.workers, change.home, change.failure
        holders.can_grow, holders.is_asked = change.can_grow, False

    def remove(self, worker: int) -> list[Holders]:
        """Forget a worker, and give the holders that have lost it."""
        self.last_user.pop(worker, None)
        losers = self.holding.pop(worker, [])
        for holders in losers:
            holders.workers = tuple(other for other in holders.workers if other != worker)
            holders.home = None if holders.home == worker else holders.home
        return losers

    def free_for(self, claim: Claim, variant: Variant) -> int | None:
        """The best worker of this variant that has no job, and that the claim may use."""
        workers = _usable(claim, variant) if claim.flow.tie else variant.holders.workers
        if claim.account.precedence == STARVED and variant.pausable:
            # It keeps its worker when its slice ends, so it must not take one that more urgent work is using.
            workers = tuple(worker for worker in workers if not self._serves_more_urgent_work(worker, claim.account))
        return next(itertools.filterfalse(self.jobs.__contains__, workers), None)

    def _serves_more_urgent_work(self, worker: int, account: Account) -> bool:
        user, own = self.last_user.get(worker), account.level
        if user is None or not (user.waiting or user.running):
            return False
        return (user.level.priority, user.level.is_timed) > (own.priority, own.is_timed)

    def note_missed(self, claim: Claim, head: ReadyStep, variant: Variant, *, instead: Variant, now: float) -> None:
        """A job runs at another width for want of a worker. Starting one costs a few slices, so wait until it pays."""
        holders = variant.holders
        seconds = head.times[variant].typical or claim.flow.route.plan.latest.get(head.step, 0)
        holders.missed = holders.missed * math.exp((holders.missed_at - now) / LATELY) + seconds
        holders.missed_at = now
        # With only a wide worker, a request waits for any job that goes first, even beside a free core. That can cost
        # it its deadline, however short its own job is, and by then it is too late to load a narrow one.
        if claim.flow.is_timed and instead.threads > variant.threads and holders.can_grow and not holders.workers:
            self.ask_for_later(claim, holders)
        elif holders.missed >= LEAD:
            self._grow(claim, variant, seconds, room=0)  # it is about to take the cores that more would load on

    def make_way(self, claim: Claim, head: ReadyStep, variant: Variant, room: int, now: float) -> ScheduledJob | None:
        """Act for a step that has its cores, but no free worker. Gives the job whose worker it waits for, if any.

        This asks for more workers, if the step would then start sooner. Loading one takes a while. So meanwhile a less
        urgent job is aborted to free its worker, if that job is of a lower priority or has the time to run again.
        """
        urgency, budget, workers = head.execution.urgency, claim.budgets[0], _usable(claim, variant)
        if not workers or claim.account.precedence == STARVED:
            if variant.holders.can_grow or (variant is claim.flow.needs.first and _lacks_workers(claim)):
                self._grow(claim, variant, head.times[variant].typical, room=room, is_essential=True)
            workers = tuple(itertools.chain.from_iterable(_usable(claim, each) for each in claim.widths))
        jobs = list(filter(None, map(self.jobs.get, workers)))
        if not jobs or claim.account.precedence == STARVED:
            return None
        last = max(jobs, key=_least_wanted)
        if claim.flow.tie is Tie.HOME_WORKER or not variant.holders.can_grow:
            return last
        # Other hardware has a worker for each priority, and no more.
        if last.urgency[0] > urgency[0] or (budget.is_cpu and last.urgency > urgency):
            self.ask(claim, variant.holders)
            has_time = last.urgency[1] - urgency[1] > 2 * max(last.estimate.safe, last.elapsed(now))
            # One at a time: the worker that is being freed already will do.
            may_displace = last.fate is Fate.WANTED and Fate.DISPLACED not in [job.fate for job in jobs]
            if may_displace and last.variant.may_repeat and (last.urgency[0] > urgency[0] or has_time):
                last.fate = Fate.DISPLACED
                self._commands.append(events.AbortJob(last, is_displaced=True))
        elif budget.is_cpu:  # its equals have the workers, and more would let them run side by side
            elapsed = max(last.elapsed(now), jobs[0].elapsed(now))
            seconds = max(head.times[variant].typical, last.estimate.typical, elapsed if elapsed >= SLICE else 0.0)
            if seconds:
                self._grow(claim, variant, seconds, room=room)
        return last

    def _grow(self, claim: Claim, variant: Variant, seconds: float, *, room: int, is_essential: bool = False) -> None:
        """Ask for as many workers as jobs of so many `seconds` could use at once; for one at least, if `is_essential`.

        That may be twice as many as have cores: programs that take turns each hold a paused job's worker, and more
        urgent requests need some too.
        """
        have, at_once = len(variant.holders.workers), claim.budgets[0].size // variant.threads
        most = min(workers_worth_having(seconds) if seconds else 1, 2 * at_once)
        count = min(most - have, claim.flow.jobs, max(1, room // variant.threads))
        if is_essential or (count > 0 and variant.holders.can_grow):
            self.ask(claim, variant.holders, count=max(1, count))

    def ask_for_later(self, claim: Claim, holders: Holders) -> None:
        """For a worker that no request waits for. It loads between urgent jobs, unless those leave too few gaps."""
        has_gaps = claim.budgets[0].load.latest[claim.flow.priority] < BUSY
        self.ask(claim, holders, can_wait=has_gaps)

    def ask(self, claim: Claim, holders: Holders, *, count: int = 1, can_wait: bool = False) -> None:
        if not holders.is_asked:
            holders.is_asked, level = True, claim.account.level
            can_wait = can_wait or not level.is_urgent
            self._commands.append(events.NeedWorker(holders.step_set, Priority(level.priority), can_wait, count))


def _lacks_workers(claim: Claim) -> bool:
    """Whether it has none at any width. After a reload, the first width need not be the one that has any."""
    return not any([_usable(claim, each) for each in claim.widths])


def _usable(claim: Claim, variant: Variant) -> tuple[int, ...]:
    """The variant's workers that this claim may use, best first."""
    if claim.flow.tie is not Tie.HOME_WORKER:
        return variant.holders.workers
    return () if variant.holders.home is None else (variant.holders.home,)
