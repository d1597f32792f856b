"""When a step would end on each device, and which device is promised the time for it.

Each device makes an `Offer`, behind the jobs that are running and the promises that go first. While the devices have
time to spare, the soonest offer wins. When they are busy, the cheapest that is in time wins, at a price that rises with
the device's load.
"""

import math

import msgspec

from nnsched._scheduling import widths as width_choice
from nnsched._scheduling.budget import Budget, room_for
from nnsched._scheduling.job import Fate
from nnsched._scheduling.plan import Variant, Widths
from nnsched._scheduling.promises import MICROSECONDS
from nnsched._scheduling.state import Promise, ScheduledExecution, Urgency
from nnsched._scheduling.tuning import BUSY, GAIN_TO_MOVE, LATELY, PRICE_STEEPNESS, ROOM, SMALL_PART

_FREE = -math.inf  # as a price


class Offer(msgspec.Struct, frozen=True, gc=False):
    """What one device could do for one step. Times are in seconds from now."""

    needed: float  # until the whole execution ends, `wait` included; a request is refused by this
    wait: float  # until the step would start
    step: int
    widths: Widths
    variant: Variant
    safe: float  # like `needed`, but with room for all that usually goes wrong
    work: float  # in core-seconds
    timeout: float  # all the time that the request was given, as the next of its kind will be
    load: float  # of the device, at the request's priority and above


def after(execution: ScheduledExecution, step: int) -> tuple[float, float]:
    """The least and the safe time from the end of a step to the end of the execution, if nothing waits."""
    if execution.tails is None:
        assert execution.size is not None
        steps, profile = execution.route.plan.steps, execution.size.profile
        tails = execution.tails = [(0.0, 0.0)] * len(steps)
        # The longest path to the end. A step's successors come after it, so theirs are known by then.
        for each in reversed(range(len(steps) - 1)):
            least = safe = 0.0
            for later in steps[each].successors:
                least_after, safe_after = tails[later]
                least = max(least, least_after + profile[later].least)
                safe = max(safe, safe_after + profile[later].safe)
            tails[each] = least, safe
    return execution.tails[step]


def time_alone(execution: ScheduledExecution) -> float:
    """The least that an execution takes on an idle machine, or 0 if that is unknown."""
    if execution.size is None:
        return 0.0
    least = 0.0
    for step in execution.route.plan.entries:
        least = max(least, execution.size.profile[step].least + after(execution, step)[0])
    return least


def wait_for(variant: Variant, urgency: Urgency, now: float, *, freed: float = 0.0) -> float:
    """The seconds until a step would have its threads, behind what is running and what is promised before it.

    `freed` is core-seconds among those promises that are about to be taken back.
    """
    budget = variant.budgets[0]
    negated_priority, deadline = urgency
    priority = -negated_priority
    equals = budget.promised[priority]
    ahead = equals.due_by(deadline) - freed if equals.timed else 0.0
    for higher in budget.promised[priority + 1 :]:
        ahead += higher.ready / MICROSECONDS

    cores = budget.free
    if cores < variant.threads and budget.is_cpu:
        last_of_its_urgency = negated_priority, deadline, math.inf, 0, 0
        cores = room_for(variant.budgets, last_of_its_urgency)
    if cores >= variant.threads and ahead <= 0:
        return 0.0

    # Once the first jobs have ended, cores come free at a steady rate. A job that outlasts the deadline frees none.
    start, cores = 0.0, budget.free
    for rest, threads, _ in sorted(running_before(variant, urgency, now)):
        if cores < variant.threads:
            start = rest
        elif rest >= deadline - now:
            break
        cores += threads
    return start + max(0.0, ahead) / max(1, cores)


def running_before(variant: Variant, urgency: Urgency, now: float) -> list[tuple[float, int, str]]:
    """For each job on the variant's cores: the seconds until it would make way, its threads, and its model's name."""
    budget, found = variant.budgets[0], []
    for _, _, pausable_threads, job in budget.running:
        # Off the CPU, jobs of one priority share a worker, and so cannot pause each other.
        shares_worker = not budget.is_cpu and job.urgency[0] == urgency[0] and job.worker in variant.holders.workers
        goes_first = (job.urgency[0], job.due) <= urgency
        rest = 0.0
        if (goes_first or not pausable_threads or shares_worker) and job.fate is Fate.WANTED:
            rest = max(0.0, job.estimate.typical - job.spent - (now - job.changed))
        found.append((rest, job.variant.threads, job.name))
    return found


def best_offer(execution: ScheduledExecution, step: int, now: float, *, freed: Promise | None = None) -> Offer:
    """That of the device which is to run the step. `freed` is a promise that would be taken back for it."""
    needs = execution.route.plan.steps[step]
    first = needs.devices[0]
    is_tied = execution.has_failed or (execution.has_buffers and first[0].home is not None)
    if len(needs.devices) == 1 or is_tied:
        return _offer(execution, step, first, now, freed)

    assert execution.size is not None
    times = execution.size.profile[step]
    devices = list(filter(needs.can_promise, needs.devices))
    priority = -execution.urgency[0]
    if first[0].budgets[0].load.latest[priority] >= BUSY:  # only then is another look at a replica worth the risk
        for widths in devices[1:]:
            times.doubt(widths, now)
    offers = [_offer(execution, step, widths, now, freed) for widths in devices]
    usual = usual_device(execution, step)

    # Bulk work has no deadline, and so is in no load. But if it waits for all these devices, their time is not free.
    busiest = max([offer.load for offer in offers])
    bulk_waited_at = min([offer.variant.budgets[0].load.worth_at for offer in offers])
    has_bulk_work = busiest >= SMALL_PART and now - bulk_waited_at < LATELY
    if not has_bulk_work and busiest < BUSY:
        return min(offers, key=lambda offer: offer.needed * (1 if offer.variant.device == usual else GAIN_TO_MOVE))

    # Prices are logarithms. A device that has not been measured is free, so that it gets tried.
    prices = []
    busy_from = 1 - SMALL_PART if has_bulk_work else BUSY
    for offer in offers:
        budget, cost = offer.variant.budgets[0], offer.work
        if has_bulk_work:  # a second costs what the bulk work would have got done in it
            cost = offer.work / budget.size * budget.load.worth
        if execution.devices is not None and offer.variant.device != usual:  # a stream is loath to move
            cost *= GAIN_TO_MOVE
        if times.is_measured(offer.widths) and cost:
            prices.append(math.log(cost) + PRICE_STEEPNESS * max(0.0, offer.load - busy_from))
        else:
            prices.append(_FREE)
    least_price = min([price for price in prices if price > _FREE], default=0.0)
    time_left = execution.urgency[1] - now

    def preference(priced: tuple[float, Offer]) -> tuple[bool, bool, float, float]:
        price, offer = priced
        is_dear = price - least_price >= math.log(GAIN_TO_MOVE)
        is_safe = offer.safe <= time_left
        # An overloaded device is kept for the work that gains most by it, however much time this would have there.
        is_barred = is_dear and offer.load > 1
        # Where prices are close, or the deadline is at risk, the sooner end decides.
        price_decides = is_safe and (is_dear or price == _FREE)
        return is_barred, not is_safe, price if price_decides else least_price, offer.needed

    return min(zip(prices, offers, strict=True), key=preference)[1]


def usual_device(execution: ScheduledExecution, step: int) -> str:
    """Where the step's stream last ran, or else where it was compiled. It leaves that device only for a clear gain."""
    first = execution.route.plan.steps[step].devices[0][0].device
    return (execution.devices or {}).get(step, first)


def _offer(execution: ScheduledExecution, step: int, widths: Widths, now: float, freed: Promise | None) -> Offer:
    assert execution.size is not None
    times = execution.size.profile[step]
    negated_priority, deadline = execution.urgency
    least_after, safe_after = after(execution, step) if len(execution.waits) > 1 else (0.0, 0.0)
    timeout = deadline - execution.submitted + execution.request.held_up
    variant = widths[width_choice.narrowest_in_time(times, widths, deadline - now - safe_after)]
    estimate, budget = times[variant], variant.budgets[0]
    load, _, tighter_load = budget.load.read(-negated_priority, timeout, now)
    budget.load.latest[-negated_priority] = load

    freed_work = 0.0
    if freed is not None and freed.widths is widths and freed.urgency <= execution.urgency:
        freed_work = freed.work / MICROSECONDS
    wait = wait_for(variant, execution.urgency, now, freed=freed_work)
    if wait > 0 and budget.load.is_overloaded(-negated_priority, timeout, now):
        # Requests with shorter timeouts will go on arriving meanwhile, and will go first.
        wait /= max(SMALL_PART, 1 - tighter_load)
        # Admit only what is safe: a long shot would take the place of a safe request that is about to come.
        needed = wait + (estimate.safe + safe_after) * (1 + SMALL_PART)
    else:
        fastest = widths[times.widest.get(widths[0], 0)]
        needed = wait + times[fastest].least + least_after
    return Offer(
        needed=needed,
        wait=wait,
        step=step,
        widths=widths,
        variant=variant,
        safe=wait + (estimate.safe + safe_after) * ROOM,
        work=_work(execution, step, widths, variant),
        timeout=timeout,
        load=load,
    )


def _work(execution: ScheduledExecution, step: int, widths: Widths, variant: Variant) -> float:
    """The core-seconds that the step is likely to take. If it can be batched, that is its part of a full batch."""
    size, most_rows = execution.size, execution.route.plan.steps[step].max_rows
    assert size is not None
    times = size.profile[step]
    if not times[variant].is_measured:
        variant = widths[-1]
    work = (times[variant].typical or times[variant].safe) * variant.threads
    if size.rows < most_rows and size.row_shapes is not None:
        measured_in_batches = size.cells * size.bucket.per_cell[step, variant.device].typical
        return measured_in_batches or size.rows * work / most_rows
    return work


def note_demand(execution: ScheduledExecution, offer: Offer, now: float) -> None:
    """Add the step to its device's load. Refused work counts too, or an overload would never show."""
    for budget in offer.variant.budgets:
        budget.load.add(-execution.urgency[0], offer.timeout, offer.work / budget.size, now)


def promise(execution: ScheduledExecution, step: int, widths: Widths, work: float, *, is_ready: bool) -> Promise:
    """Set aside so many core-seconds for the step, in place of any promise that it has had."""
    old = execution.promises.get(step)
    if old is not None:
        old.book(-1)
    new = execution.promises[step] = Promise(widths, execution.urgency, round(work * MICROSECONDS), is_ready)
    new.book(1)
    return new


def renew_promise(execution: ScheduledExecution, step: int, now: float) -> Promise:
    """Promise a ready step the device that is best now, whether or not that is in time."""
    if execution.urgency[1] == math.inf:
        widths = execution.route.plan.steps[step].devices[0]
        return promise(execution, step, widths, _work(execution, step, widths, widths[-1]), is_ready=True)
    offer = best_offer(execution, step, now, freed=execution.promises.get(step))
    if step not in execution.promises:
        note_demand(execution, offer, now)
    return promise(execution, step, offer.widths, offer.work, is_ready=True)


def least_slack(budget: Budget, urgency: Urgency, now: float, *, enough: float) -> float:
    """For how long the cores could go elsewhere, with all that goes before `urgency` at its priority still in time.

    The answer is at most `enough`.
    """
    priority, start = -urgency[0], now
    for rank, _, _, job in budget.running:
        if rank[:2] < urgency and rank[1] < math.inf:
            start += max(0.0, job.estimate.typical - job.elapsed(now)) * job.variant.threads / budget.size
    for promises in budget.promised[priority + 1 :]:
        start += promises.timed / MICROSECONDS / budget.size
    return budget.promised[priority].least_slack(start, budget.size, before=urgency[1], enough=enough)


def turns_away(execution: ScheduledExecution, now: float) -> bool:
    """Whether to refuse an execution that the estimates say is too slow, rather than let it through.

    While all requests of a size are refused, nothing could correct the estimate. So one is let through each
    second, or every eight timeouts if that is longer.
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
