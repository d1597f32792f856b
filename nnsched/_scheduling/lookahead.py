"""Which job a busy worker may hold ready, so that it does not idle while its answer travels and the next job comes.

A held job has not started, and has no cores. It is recalled as soon as anything else should go first.
"""

import math
from collections.abc import Collection

from nnsched._scheduling import admission, batching
from nnsched._scheduling.queue import Queue
from nnsched._scheduling.state import ReadyStep, ScheduledJob
from nnsched._scheduling.workers import Workers


def next_for(job: ScheduledJob, own: Queue, queues: Collection[Queue], workers: Workers, now: float) -> list[ReadyStep]:
    """The members of the job that would follow this one anyway, if that is certain enough."""
    line = own.lines[job.priority]
    if not line.items or job.is_paused or job.is_displaced or job.limit < math.inf or not _is_plain(job):
        return []
    head = line.first()
    if head.execution.request.plan is not job.members[0].execution.request.plan or not _is_free(head):
        return []
    if any(other.is_paused and other.urgency <= head.urgency for other in workers.jobs.values()):
        return []
    members, start = [head], now + max(0.0, job.estimate.safe - job.elapsed(now))
    if head.group is not None:  # a batch that could still grow waits for that
        members = batching.gather(head, own, queues, workers.jobs.values(), can_start=_is_free, now=start)
        if sum(member.size.rows for member in members) < head.needs.max_rows:
            return []
    # One that may turn out to be too late is judged when its turn comes.
    if head.deadline < math.inf or head.execution.deadline < math.inf:
        needed = admission.tails(head.execution)[head.step][1]
        if not job.estimate.safe or not needed or start + needed > head.execution.deadline:
            return []
    return [] if should_give_way(job, members[-1], queues, workers, members) else members


def should_give_way(
    job: ScheduledJob, last: ReadyStep, queues: Collection[Queue], workers: Workers, members: Collection[ReadyStep] = ()
) -> bool:
    """Whether something other than these steps should follow the job, or they should not wait for it.

    `last` is the least urgent of them, and `members` has those that are still queued.
    """
    needs, priority = job.needs, last.priority
    if job.priority != priority or last.execution.urgency != (-priority, last.deadline):
        return True
    for queue in queues:
        if needs.budgets[-1] in queue.budgets:
            first = next((ready for ready in queue.lines[priority] if ready not in members), None)
            if first and (first.rank < last.rank or (first.program != last.program and last.deadline == math.inf)):
                return True
            # Work of a higher priority pauses this worker, unless it needs it.
            if any(line.items and job.worker in workers.holders(line.first()) for line in queue.lines[priority + 1 :]):
                return True
    if needs.width == 1:
        return False
    rivals = (other for other in workers.jobs.values() if needs.budgets[0] in other.needs.budgets)
    taken = sum(other.needs.threads for other in rivals if other is job or other.urgency <= last.urgency)
    return taken + needs.threads <= needs.budgets[0].size


def _is_free(ready: ReadyStep) -> bool:
    """Nobody lends it an urgency."""
    return not ready.execution.consumers


def _is_plain(job: ScheduledJob) -> bool:
    """Its end releases nothing that would go first, and it can be paused."""
    execution, needs = job.members[0].execution, job.needs
    if len(execution.request.plan.steps) > 1 or needs.loops or needs.home is not None or not needs.pausable:
        return False
    return job.may_lead and not any(member.execution.consumers for member in job.members)
