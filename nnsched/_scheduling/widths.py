"""How many threads a job gets. A variant goes by its place among a device's widths, so a higher place is narrower.

A model starts out at its widest. Once it has worked for a second, three requests that have the time are run at half
that width, and so on until that costs too much. Jobs of under half a millisecond run one at a time, since the event
loop could not feed more.
"""

import sys

from nnsched._scheduling.accounts import STARVED, Account
from nnsched._scheduling.estimates import Times
from nnsched._scheduling.flows import Claim, ReadyStep
from nnsched._scheduling.plan import Variant, Widths
from nnsched._scheduling.tuning import LATELY, OFTEN, ROOM, ROUND_TRIP, SAMPLES, SMALL_PART

_RUNS_OF_A_TRY = 3  # the first in a new worker is slow, and an estimate needs two


def narrowest_in_time(times: Times, widths: Widths, seconds: float) -> int:
    """The narrowest width that has `ROOM` in so many seconds. If none has, the widest that pays."""
    widest, place = times.widest.get(widths[0], 0), len(widths) - 1
    while place > widest and times[widths[place]].safe * ROOM > seconds:
        place -= 1
    return place


def workers_worth_having(seconds: float) -> int:
    """How many workers the event loop can keep busy with jobs of so many seconds, where 0 means unknown."""
    return max(1, int(seconds / ROUND_TRIP)) if seconds else sys.maxsize


def wanted(claim: Claim, head: ReadyStep, now: float) -> int:
    """The width that the head would get if it had no deadline: as wide as pays, and keeps no equal waiting."""
    widths, account, flow = claim.widths, claim.account, claim.flow
    times, last, size = head.times, len(widths) - 1, claim.budgets[0].size
    if flow.route.plan.leans_narrow or not last:  # one that is tied to its first variant has no other
        return last
    if head.group is not None:
        times = flow.times_in_a_batch(head)
    # A job cannot shrink once it has started, so those that are likely to come meanwhile count too.
    # The head is not among the account's waiting jobs if it has only just come, or waits for another device.
    waiting = account.waiting + 1 if claim.is_standby else max(1, account.waiting)
    own = max(account.running + waiting, int(account.usual_jobs + 1 - OFTEN))
    place = widest = times.widest.get(widths[0], 0)
    if own > 1 and _is_catching_up(account, queued=waiting * times[widths[widest]].typical):
        own = 1
    elif own > 1:
        own = min(own, workers_worth_having(times[widths[-1]].typical))
    jobs = own if account.precedence == STARVED else own + account.rivals(now)
    # Admission keeps a queue of deadlines short, so their number does not show how many are coming. Their load does.
    load = claim.budgets[0].load.latest[flow.priority] if account.level.is_timed else 0.0
    least_work = times[widths[-1]].typical
    while place < last:
        threads = widths[place].threads
        # A wide job takes more core-seconds than a narrow one. The load has to fit even if every job were this wide.
        fits_the_load = load * threads * times[widths[place]].typical <= (1 - SMALL_PART) * least_work
        if threads * jobs <= size and fits_the_load:
            break
        place += 1
    # Narrow jobs gain only side by side, and there may be no memory for their workers.
    while place > widest and not _can_run_at_once(widths[place], own):
        place -= 1
    return place


def _is_catching_up(account: Account, *, queued: float) -> bool:
    """Whether its jobs come one at a time, as a camera's do, so that the `queued` seconds of them are only a hiccup.

    Wide jobs drain that queue. Narrow ones would need new workers, whose loads and slow first runs would lengthen it.
    """
    if account.level.is_timed or not queued:  # the load decides, or nothing has been measured
        return False
    return account.usual_jobs + queued / LATELY < (1 + OFTEN) * account.usually_active


def _can_run_at_once(variant: Variant, jobs: int) -> bool:
    holders = variant.holders
    return holders.can_grow or len(holders.workers) >= min(jobs, variant.budgets[0].size // variant.threads)


def to_try(times: Times, widths: Widths, place: int, seconds: float, *, is_forced: bool) -> Variant | None:
    """A neighbouring width to run this job at instead, if one is due to be measured and would end in `seconds`.

    It is for when jobs have had a core for `LATELY` since the last try. The width `is_forced` if the job would have
    been narrower but for its deadline.
    """
    if times.runs < SAMPLES or not (is_forced or place == times.widest.get(widths[0])):
        return None
    narrower = widths[place + 1 : place + 2]  # each of these has one variant, or none
    wider = () if is_forced else widths[:place][-1:]
    for neighbour in *narrower, *wider:
        at_worst = times[widths[place]].safe * max(1, widths[place].threads / neighbour.threads)
        has_workers = neighbour.holders.workers or neighbour.holders.can_grow
        if times[neighbour].runs < _RUNS_OF_A_TRY and at_worst <= seconds and has_workers:
            return neighbour
    times.runs, times.core_seconds = 0, 0.0  # this round of tries is over
    # A width that is avoided may only have seemed slow, at a time when others had some of the cores.
    if not is_forced:
        return next((each for each in reversed(widths[:place]) if each.holders.workers), None)
    in_proportion = times[widths[place]].safe * widths[place].threads / narrower[0].threads
    if times[narrower[0]].safe > in_proportion:
        times.forget(narrower)
    return None
