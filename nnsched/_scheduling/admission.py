"""Whether an execution can still make its deadline, and on which devices it is promised the time for that."""

import math

import msgspec

from nnsched._scheduling import widths as width_choice
from nnsched._scheduling.budget import Budget, room_for
from nnsched._scheduling.job import Fate
from nnsched._scheduling.plan import Variant, Widths
from nnsched._scheduling.promises import MICROSECONDS
from nnsched._scheduling.state import Promise, ScheduledExecution, Urgency
from nnsched._scheduling.tuning import GAIN_TO_MOVE, LATELY, OFTEN, PRICE_STEEPNESS, ROOM, SMALL_PART


class Offer(msgspec.Struct, frozen=True, gc=False):
    """What one device could do for one step. It is `needed` from now to the end of the execution, `wait` included."""

    needed: float
    wait: float
    step: int
    widths: Widths
    variant: Variant
    safe: float  # with room for all that usually goes wrong
    work: float  # in core-seconds
    timeout: float  # all the time that it was given, as the next of its kind will be
    load: float


def after(execution: ScheduledExecution, step: int) -> tuple[float, float]:
    """The least and the safe time from the end of a step to the end of the execution, if nothing waits."""
    if execution.tails is None:
        assert execution.size is not None
        steps, profile = execution.route.plan.steps, execution.size.profile
        tails = execution.tails = [(0.0, 0.0)] * len(steps)
        for each in reversed(range(len(steps) - 1)):
            for later in steps[each].successors:
                least, safe = tails[later][0] + profile[later].least, tails[later][1] + profile[later].safe
                tails[each] = max(tails[each][0], least), max(tails[each][1], safe)
    return execution.tails[step]


def time_alone(execution: ScheduledExecution) -> float:
    """The least that it takes on an idle machine, or 0 if that is unknown."""
    least = 0.0
    for step in execution.route.plan.entries if execution.size else ():
        assert execution.size is not None
        least = max(least, execution.size.profile[step].least + after(execution, step)[0])
    return least


def wait_for(variant: Variant, urgency: Urgency, now: float, *, freed: float = 0.0) -> float:
    """Until it would have its threads, behind what is running and all that has been promised before it.

    So many core-seconds of those promises are about to be `freed`.
    """
    budget, (negated, deadline) = variant.budgets[0], urgency
    ahead = budget.promised[-negated].due_by(deadline) - freed if budget.promised[-negated].timed else 0.0
    for promises in budget.promised[1 - negated :]:
        ahead += promises.ready / MICROSECONDS
    cores = budget.free
    if cores < variant.threads and budget.is_cpu:
        cores = room_for(variant.budgets, (negated, deadline, math.inf, 0, 0))
    if cores >= variant.threads and ahead <= 0:
        return 0.0
    # Once the first jobs have ended, cores come free at a steady rate. A job that outlasts the deadline frees none.
    start, cores = 0.0, budget.free
    for rest, threads, _ in sorted(running_before(variant, urgency, now)):
        if cores >= variant.threads and rest >= deadline - now:
            break
        start, cores = rest if cores < variant.threads else start, cores + threads
    return start + max(0.0, ahead) / max(1, cores)


def running_before(variant: Variant, urgency: Urgency, now: float) -> list[tuple[float, int, str]]:
    """For each job on its cores: the seconds until that would make way, its threads, and its model."""
    found, is_cpu = [], variant.budgets[0].is_cpu
    for _, _, pausable, job in variant.budgets[0].running:
        # Off the CPU, jobs of one priority share a worker, and so cannot pause each other.
        shares_worker = not is_cpu and job.urgency[0] == urgency[0] and job.worker in variant.holders.workers
        stays = ((job.urgency[0], job.due) <= urgency or not pausable or shares_worker) and job.fate is Fate.WANTED
        rest = job.estimate.typical - job.spent - (now - job.changed) if stays else 0.0
        found.append((max(0.0, rest), job.variant.threads, job.name))
    return found


def best_offer(execution: ScheduledExecution, step: int, now: float, *, freed: Promise | None = None) -> Offer:
    """From the device where the step would end in time and cost the others least; or else the soonest."""
    needs = execution.route.plan.steps[step]
    if (
        len(needs.devices) == 1
        or execution.has_failed
        or (execution.has_buffers and needs.devices[0][0].home is not None)
    ):
        return _offer(execution, step, needs.devices[0], now, freed)
    devices = list(filter(needs.can_promise, needs.devices))
    assert execution.size is not None
    times = execution.size.profile[step]
    for widths in devices[1:] if devices[0][0].budgets[0].load.latest[-execution.urgency[0]] >= 1 - OFTEN else ():
        times.doubt(widths, now)
    offers = [_offer(execution, step, widths, now, freed) for widths in devices]
    usual, busiest = usual_device(execution, step), max([offer.load for offer in offers])
    loads = [offer.variant.budgets[0].load for offer in offers]
    is_crowded = busiest >= SMALL_PART and now - min([load.worth_at for load in loads]) < LATELY
    if not is_crowded and busiest < 1 - OFTEN:  # it costs nobody anything
        return min(offers, key=lambda offer: offer.needed * (1 if offer.variant.device == usual else GAIN_TO_MOVE))
    prices, busy = [], 1 - SMALL_PART if is_crowded else 1 - OFTEN
    for offer, load in zip(offers, loads, strict=True):
        # Beside work with no deadlines, a second costs what that would have got done in it.
        price = offer.work / offer.variant.budgets[0].size * load.worth if is_crowded else offer.work
        price *= 1 if offer.variant.device == usual or execution.devices is None else GAIN_TO_MOVE
        is_known = times.is_measured(offer.widths)
        prices.append(
            math.log(price) + PRICE_STEEPNESS * max(0.0, offer.load - busy) if is_known and price else -math.inf
        )
    least, left = min([price for price in prices if price > -math.inf], default=0.0), execution.urgency[1] - now

    def standing(priced: tuple[float, Offer]) -> tuple[bool, bool, float, float]:
        price, offer = priced
        is_dear, is_safe = price - least >= math.log(GAIN_TO_MOVE), offer.safe <= left
        # An overloaded device is kept for the work that gains most by it, however much time this would have there.
        is_out = is_dear and offer.load > 1
        return is_out, not is_safe, price if is_safe and (is_dear or price == -math.inf) else least, offer.needed

    return min(zip(prices, offers, strict=True), key=standing)[1]


def usual_device(execution: ScheduledExecution, step: int) -> str:
    """The one that it leaves only if that pays: where its stream last ran, or else where the model was compiled."""
    first = execution.route.plan.steps[step].devices[0][0].device
    return (execution.devices or {}).get(step, first)


def _offer(execution: ScheduledExecution, step: int, widths: Widths, now: float, freed: Promise | None) -> Offer:
    assert execution.size is not None
    times, (negated, deadline) = execution.size.profile[step], execution.urgency
    least_after, safe_after = after(execution, step) if len(execution.waits) > 1 else (0.0, 0.0)
    timeout = deadline - execution.submitted + execution.request.held_up
    variant = widths[width_choice.narrowest_in_time(times, widths, deadline - now - safe_after)]
    estimate = times[variant]
    load, tighter = variant.budgets[0].load.read(-negated, timeout, now)
    is_freed = freed is not None and freed.widths is widths and freed.urgency <= execution.urgency
    wait = wait_for(variant, execution.urgency, now, freed=freed.work / MICROSECONDS if freed and is_freed else 0.0)
    if wait > 0 and variant.budgets[0].load.is_overloaded(-negated, timeout, now):
        # Requests with shorter timeouts will go on arriving meanwhile, and will go first. And a long shot would take
        # the place of a safe one that is about to come.
        wait /= max(SMALL_PART, 1 - tighter)
        needed = wait + (estimate.safe + safe_after) * (1 + SMALL_PART)
    else:
        needed = wait + times[widths[times.widest.get(widths[0], 0)]].least + least_after
    return Offer(
        needed,
        wait,
        step,
        widths,
        variant,
        wait + (estimate.safe + safe_after) * ROOM,
        _work(execution, step, widths, variant),
        timeout,
        load,
    )


def _work(execution: ScheduledExecution, step: int, widths: Widths, variant: Variant) -> float:
    size, most_rows = execution.size, execution.route.plan.steps[step].max_rows
    assert size is not None
    times = size.profile[step]
    variant = variant if times[variant].is_measured else widths[-1]
    work = (times[variant].typical or times[variant].safe) * variant.threads
    if size.rows < most_rows and size.row_shapes is not None:
        return size.cells * size.bucket.per_cell[step, variant.device].typical or size.rows * work / most_rows
    return work


def note_demand(execution: ScheduledExecution, offer: Offer, now: float) -> None:
    for budget in offer.variant.budgets:
        budget.load.add(-execution.urgency[0], offer.timeout, offer.work / budget.size, now)


def promise(execution: ScheduledExecution, step: int, widths: Widths, work: float, *, is_ready: bool) -> Promise:
    """In place of any that the step has had."""
    if old := execution.promises.get(step):
        old.book(-1)
    new = execution.promises[step] = Promise(widths, execution.urgency, round(work * MICROSECONDS), is_ready)
    new.book(1)
    return new


def renew_promise(execution: ScheduledExecution, step: int, now: float) -> Promise:
    """For one that is ready: by what is known now, and whether or not that is in time."""
    if execution.urgency[1] == math.inf:
        widths = execution.route.plan.steps[step].devices[0]
        return promise(execution, step, widths, _work(execution, step, widths, widths[-1]), is_ready=True)
    offer = best_offer(execution, step, now, freed=execution.promises.get(step))
    if step not in execution.promises:
        note_demand(execution, offer, now)
    return promise(execution, step, offer.widths, offer.work, is_ready=True)


def least_slack(budget: Budget, urgency: Urgency, now: float, *, enough: float) -> float:
    """For how long the cores could be taken from what has been promised at this priority, and is due before that."""
    priority, start = -urgency[0], now
    for rank, _, _, job in budget.running:
        if rank[:2] < urgency and rank[1] < math.inf:
            start += max(0.0, job.estimate.typical - job.elapsed(now)) * job.variant.threads / budget.size
    for promises in budget.promised[priority + 1 :]:
        start += promises.timed / MICROSECONDS / budget.size
    return budget.promised[priority].least_slack(start, budget.size, before=urgency[1], enough=enough)


def turns_away(execution: ScheduledExecution, now: float) -> bool:
    """For one that the estimates would refuse: whether to do so, or to let it through.

    While all requests of a size are refused, nothing could correct the estimate. So one is let through now and then.
    """
    assert execution.size is not None
    profile = execution.size.profile
    if execution.is_let_through:
        return False
    if profile.refusing_since is None:
        profile.refusing_since = now
    if now - profile.refusing_since < max(LATELY, execution.allowance() / SMALL_PART):
        return True
    profile.refusing_since, execution.is_let_through = None, True
    return False
