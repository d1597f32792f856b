"""Whether an execution can still make its deadline."""

from collections.abc import Collection

from nnsched._scheduling.queue import Queue
from nnsched._scheduling.route import Stage
from nnsched._scheduling.state import Execution, Job

# While all requests of a size are refused, nothing could correct the estimate. So one is let through now and then:
# no oftener than this, and seldom enough to waste at most a fifth of the time.
_TRIAL_INTERVAL = 0.5
_ALLOWANCES_BETWEEN_TRIALS = 4


def tails(execution: Execution) -> list[tuple[float, float]]:
    """For each step, the least and the safe time from its start to the end of the execution, if nothing waits."""
    if execution.tails is None:
        assert execution.size is not None
        stages, estimates = execution.request.route.stages, execution.size.profile.steps
        found = execution.tails = [(0.0, 0.0)] * len(stages)
        for step in reversed(range(len(stages))):
            least = safe = 0.0
            for later in stages[step].successors:
                least, safe = max(least, found[later][0]), max(safe, found[later][1])
            found[step] = least + estimates[step].least, safe + estimates[step].safe
    return execution.tails


def time_alone(execution: Execution) -> float:
    """The least that it takes on an idle machine, or 0 if that is unknown."""
    return max(tails(execution)[step][0] for step in execution.request.route.entries) if execution.size else 0.0


def time_in_company(
    execution: Execution, replaced: Execution | None, queues: Collection[Queue], jobs: Collection[Job], now: float
) -> float:
    """What it would take behind all that goes before it, except the execution whose place it takes."""
    assert execution.size is not None
    longest, ahead = 0.0, {}
    # While requests are being turned away, a long shot would take the place of a safe one that is about to come.
    cautious = now - execution.size.profile.refused_at < 2 * execution.allowance()
    for step in execution.request.route.certain:
        stage = execution.request.route.stages[step]
        if (budget := stage.budgets[0]) not in ahead:
            ahead[budget] = _work_ahead(execution, stage, queues, jobs, now)
            if replaced and replaced.urgency <= execution.urgency:
                ahead[budget] -= sum(each.work for each in replaced.queued.values() if budget in each.stage.budgets)
        own = execution.size.profile.steps[step].least
        # On a part of the cores it may run beside the last of that work, rather than after it.
        wait = (ahead[budget] - own * (budget.size - stage.threads)) / budget.size
        least, safe = tails(execution)[step]
        longest = max(longest, least if wait <= 0 else wait + (safe if cautious else least))
    return longest


def _work_ahead(
    execution: Execution, stage: Stage, queues: Collection[Queue], jobs: Collection[Job], now: float
) -> float:
    """In core-seconds."""
    budget, priority, work = stage.budgets[0], -execution.urgency[0], 0.0
    for queue in queues:
        if budget in queue.budgets:
            work += queue.lines[priority].work_due_by(execution.urgency[1])
            work += sum(line.work for line in queue.lines[priority + 1 :])
    for job in jobs:
        if budget in job.stage.budgets and (job.priority >= priority or not job.stage.pausable) and job.is_wanted():
            rest = max(0.0, job.estimate.typical - job.elapsed(now))
            work += min(rest, execution.deadline - now) * job.stage.threads
    return work


def is_due_a_trial(execution: Execution, now: float) -> bool:
    """For one that the estimates would refuse: whether to run it all the same."""
    assert execution.size is not None
    profile = execution.size.profile
    if profile.refusing_since is None:
        profile.refusing_since = now
    if now - profile.refusing_since < max(_TRIAL_INTERVAL, _ALLOWANCES_BETWEEN_TRIALS * execution.allowance()):
        return False
    profile.refusing_since = None
    return True
