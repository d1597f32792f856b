"""Which models held up an execution, in seconds.

It is worked out only for a miss, from each budget's recent history.
"""

import collections
import itertools
import math

from nnsched._scheduling import admission
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.job import RUNNING
from nnsched._scheduling.state import ScheduledExecution

_ACCOUNTS_LOOKED_AT = 32


def so_far(execution: ScheduledExecution, now: float) -> dict[str, float]:
    """The seconds for which each model has held the execution up. Producers that have not ended share their part."""
    behind = collections.defaultdict(float, execution.waits_for_producers or {})
    unexplained = now - execution.submitted - sum(behind.values())
    for producer in execution.producers:
        behind[producer.name] += unexplained / len(execution.producers)
    waits = list(execution.waits_for_cores or ())
    for step, ready in execution.queued.items():
        waits.append((ready.since, now, execution.promises[step].widths[0].budgets))
    waits += [(job.changed, now, job.variant.budgets) for job in execution.jobs if job.state is not RUNNING]
    loaded_at = execution.route.plan.loaded_at  # until then, free cores would have been of no use to it
    for start, end, budgets in waits:
        if end > loaded_at:
            for model, seconds in _during(max(start, loaded_at), end, budgets, now).items():
                behind[model] += seconds
    return behind


def _during(start: float, end: float, budgets: tuple[Budget, ...], now: float) -> dict[str, float]:
    """Which models had these cores from `start` to `end`. Jobs that ran side by side share by their threads."""
    history = budgets[-1].history
    running = ((job.name, job.variant, job.changed, now) for *_, job in budgets[-1].running)
    work: dict[str, float] = {}  # core-seconds
    covered = 0.0
    for model, variant, its_start, its_end in itertools.chain(running, reversed(history)):
        if its_end <= start:
            break
        seconds = min(end, its_end) - max(start, its_start)
        shares_cores = variant.budgets[0] in budgets or budgets[0] in variant.budgets
        if seconds > 0 and shares_cores:
            work[model] = work.get(model, 0.0) + seconds * variant.threads
            covered += seconds
    else:
        if len(history) == history.maxlen:  # what has been forgotten is taken to be like the rest
            covered = math.inf
    return _divided(min(covered, end - start), work)


def ahead_of(execution: ScheduledExecution, offer: admission.Offer, now: float) -> dict[str, float]:
    """For a refusal: the seconds for which each model would have held the execution up."""
    work: dict[str, float] = collections.defaultdict(float)
    for rest, threads, model in admission.running_before(offer.variant, execution.urgency, now):
        work[model] += min(rest, offer.wait) * threads
    levels = [level for level in offer.variant.budgets[-1].levels.values() if level.priority >= -execution.urgency[0]]
    for account in itertools.islice((each for level in levels for each in level.accounts), _ACCOUNTS_LOOKED_AT):
        for claim in account.claims:
            head = claim.flow.queue.first()
            if head.execution.urgency <= execution.urgency:
                work[head.execution.name] += claim.flow.jobs * head.times[claim.widths[-1]].typical
    return _divided(offer.wait, work)


def _divided(seconds: float, work: dict[str, float]) -> dict[str, float]:
    total = sum(work.values())
    return {model: seconds * part / total for model, part in work.items() if part > 0}
