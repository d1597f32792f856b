"""How many threads a job gets. A variant goes by its place among a device's widths, so a higher place is narrower."""

import sys

from nnsched._scheduling.accounts import STARVED
from nnsched._scheduling.estimates import Times
from nnsched._scheduling.flows import Claim, ReadyStep
from nnsched._scheduling.plan import Variant, Widths
from nnsched._scheduling.tuning import OFTEN, ROOM, ROUND_TRIP, SAMPLES, SMALL_PART

_RUNS_OF_A_TRY = 3  # the first in a new worker is slow, and an estimate needs two


def narrowest_in_time(times: Times, widths: Widths, seconds: float) -> int:
    """If none has room in so many seconds, the widest that pays."""
    widest, place = times.widest.get(widths[0], 0), len(widths) - 1
    while place > widest and times[widths[place]].safe * ROOM > seconds:
        place -= 1
    return place


def workers_worth_having(seconds: float) -> int:
    """For jobs of this length, which is 0 if it is unknown."""
    return max(1, int(seconds / ROUND_TRIP)) if seconds else sys.maxsize


def wanted(claim: Claim, head: ReadyStep, now: float) -> int:
    """If it had no deadline. It is as wide as pays, if that keeps no equal waiting."""
    widths, account, flow = claim.widths, claim.account, claim.flow
    times, last, size = head.times, len(widths) - 1, claim.budgets[0].size
    if flow.route.plan.leans_narrow or not last:  # one that is tied to its first variant has no other
        return last
    if head.group is not None:
        times = flow.times_in_a_batch(head)
    # A job cannot shrink once it has started, so those that are likely to come meanwhile count too.
    own = max(account.running + (claim.is_standby + account.waiting or 1), int(account.usual_jobs + 1 - OFTEN))
    if own > 1:
        own = min(own, workers_worth_having(times[widths[-1]].typical))
    jobs = own if account.precedence == STARVED else own + account.rivals(now)
    place = widest = times.widest.get(widths[0], 0)
    # Admission keeps a queue of deadlines short, so their number does not show how many are coming. Their load does.
    load, least_work = claim.budgets[0].load.latest[flow.priority] * account.level.is_timed, times[widths[-1]].typical
    while place < last:
        threads = widths[place].threads
        if threads * jobs <= size and load * threads * times[widths[place]].typical <= (1 - SMALL_PART) * least_work:
            break
        place += 1
    # Narrow jobs gain only side by side, and there may be no memory for their workers.
    while place > widest and not _can_run_at_once(widths[place], own):
        place -= 1
    return place


def _can_run_at_once(variant: Variant, jobs: int) -> bool:
    holders = variant.holders
    return holders.can_grow or len(holders.workers) >= min(jobs, variant.budgets[0].size // variant.threads)


def to_try(times: Times, widths: Widths, place: int, seconds: float, *, is_forced: bool) -> Variant | None:
    """A neighbour of the width that a job has been given. Only so are the widths measured.

    It is for when jobs have had a core for `LATELY` since the last try. The width `is_forced` if the job would have
    been narrower but for its deadline.
    """
    if times.runs < SAMPLES or not (is_forced or place == times.widest.get(widths[0])):
        return None
    narrower, wider = widths[place + 1 : place + 2], () if is_forced else widths[:place][-1:]
    for neighbour in *narrower, *wider:
        at_worst = times[widths[place]].safe * max(1, widths[place].threads / neighbour.threads)
        has_workers = neighbour.holders.workers or neighbour.holders.can_grow
        if times[neighbour].runs < _RUNS_OF_A_TRY and at_worst <= seconds and has_workers:
            return neighbour
    times.runs, times.core_seconds = 0, 0.0
    # One that is avoided may only have seemed slow, at a time when others had some of the cores.
    if is_forced and times[narrower[0]].safe > times[widths[place]].safe * widths[place].threads / narrower[0].threads:
        times.forget(narrower)
    return next((each for each in reversed(widths[:place]) if each.holders.workers and not is_forced), None)
