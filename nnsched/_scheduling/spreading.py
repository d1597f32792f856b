"""Steps that several devices could run: when an idle one takes a waiting step, and when to ask for one more.

Work with no deadline is promised no device. Each device that comes free takes the head of its flow, unless the others
would get through the queue sooner. An idle device takes over steps with deadlines in the same way, by a standby claim.
"""

import math

from nnsched._scheduling import admission
from nnsched._scheduling.accounts import Account, is_urgent
from nnsched._scheduling.events import NeedReplica
from nnsched._scheduling.flows import Claim, ReadyStep
from nnsched._scheduling.plan import Variant, has_workers
from nnsched._scheduling.state import ScheduledExecution
from nnsched._scheduling.tuning import GAIN_TO_MOVE, LATELY, REMEMBERED, ROOM, ROUND_TRIP, SLICE, SMALL_PART


def time_to_beat(claim: Claim, head: ReadyStep, now: float) -> float:
    """The seconds within which this device has to run the head, for that to be better than leaving it to the others."""
    flow, execution = claim.flow, head.execution
    if claim.is_standby and head.since == now:  # its own device has just been chosen, and has yet to be asked
        return -math.inf
    usual = admission.usual_device(execution, head.step)
    # Of the other devices: when the first would end the head, their jobs a second, and the jobs that they have to do.
    soonest, rate, backlog = math.inf, 0.0, float(flow.jobs)
    for other in flow.claims:
        variant = _fastest(other, head)
        if other is claim or other.is_standby or not has_workers(other.widths):
            continue
        if head.times[variant].typical > _longest_that_deadlines_allow(other, head, now):
            continue
        seconds = max(ROUND_TRIP, head.times[variant].typical) * (1 if variant.device == usual else GAIN_TO_MOVE)
        wait = admission.wait_for(variant, execution.urgency, now)
        soonest = min(soonest, wait + seconds)
        its_rate = _jobs_a_second(other, head) / max(1, len(other.account.level.accounts))
        rate += its_rate
        backlog += wait * its_rate
    if not rate:  # no other device can run it
        return math.inf if claim.is_standby else _longest_that_deadlines_allow(claim, head, now)
    # Whatever the estimates say, a queue that has stalled has use for any device.
    limit = max(soonest, backlog / rate) + now - flow.last_start
    if claim.is_standby:  # what it takes over was in time where it was
        return limit / ROOM
    # So has one that goes on being fed, and never drains.
    limit = max(limit, flow.last_arrival - flow.busy_since) / (1 if claim.widths[0].device == usual else GAIN_TO_MOVE)
    return min(limit, _longest_that_deadlines_allow(claim, head, now))


def is_worth_starting(claim: Claim, head: ReadyStep, limit: float) -> bool:
    return max(ROUND_TRIP, head.times[_fastest(claim, head)].typical) <= limit


def note_worth(claim: Claim, head: ReadyStep, now: float) -> None:
    """Price each device's time by what it would do for this work, which has no deadline and waits for them all.

    `admission.best_offer` reads those prices.
    """
    rates = [_jobs_a_second(each, head) for each in claim.flow.claims]
    for each, rate in zip(claim.flow.claims, rates, strict=True):
        each.budgets[0].load.worth, each.budgets[0].load.worth_at = rate / sum(rates), now


def _fastest(claim: Claim, head: ReadyStep) -> Variant:
    return claim.widths[head.times.widest.get(claim.widths[0], 0)]


def _jobs_a_second(claim: Claim, head: ReadyStep) -> float:
    narrowest = claim.widths[-1]
    return claim.budgets[0].size / narrowest.threads / max(ROUND_TRIP, head.times[narrowest].typical)


def _longest_that_deadlines_allow(claim: Claim, head: ReadyStep, now: float) -> float:
    """The longest job that this device should take.

    Off the CPU, nothing of a job's own priority can pause it. So it keeps away from a device where it would break the
    deadlines that usually come there, if it has anywhere else to go.
    """
    budget = claim.budgets[0]
    if budget.is_cpu:
        return math.inf
    own = budget.load.shortest_timeout(claim.flow.priority, now)
    if claim.widths[0].pausable and own == budget.load.shortest_timeout(claim.flow.priority + 1, now):
        return math.inf  # those deadlines are of a higher priority, and will pause it
    has_elsewhere = any(
        each.budgets[0].is_cpu or each.budgets[0].load.shortest_timeout(claim.flow.priority, now) > own
        for each in claim.flow.claims
        if has_workers(each.widths)
    )
    return own / ROOM if has_elsewhere else math.inf


def note_waiting(account: Account, now: float) -> NeedReplica[ScheduledExecution] | None:
    """Count a slice of waiting towards a replica. Call it once a slice, while the account has work that waits."""
    head: ReadyStep | None
    if account.claims:
        head = next(iter(account.claims)).flow.queue.first()
    else:  # what waits is a paused job
        head = next((job.members[0] for job in account.jobs if job.members and job.promise), None)
    if head is None or not head.is_wanted:
        return None
    # If it waits only for its own quick jobs, it is the event loop that holds it up.
    if 0 < head.times.safe < 2 * ROUND_TRIP and len(account.guard.accounts) == 1:
        return None
    jobs = max(1, head.flow.jobs)
    # A short burst, however large, is not worth a compile.
    return note_pressure(head.execution, head.step, now, waited=SLICE * min(jobs, 1 / SMALL_PART), jobs=jobs)


def note_pressure(
    execution: ScheduledExecution, step: int, now: float, *, waited: float = LATELY, jobs: int = 1
) -> NeedReplica[ScheduledExecution] | None:
    """Ask for a replica after a second of waiting within about the last ten. One late request counts as that much."""
    route = execution.route
    if not route.plan.may_spread or now < route.pressure_at:
        return None
    route.pressure = route.pressure * math.exp((route.pressure_at - now) / REMEMBERED) + waited
    route.pressure_at = now
    if route.pressure < LATELY:
        return None
    route.pressure, route.pressure_at = 0.0, now + LATELY * SMALL_PART  # nothing counts until then
    return NeedReplica(execution, step, jobs, is_urgent(-execution.urgency[0], execution.urgency[1] < math.inf))
