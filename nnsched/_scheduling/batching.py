"""Which waiting steps to run as one job. Nothing ever waits for a batch to fill."""

import itertools
import math
from collections.abc import Callable, Collection

from nnsched._scheduling import admission
from nnsched._scheduling.queue import HORIZON, Queue
from nnsched._scheduling.state import ReadyStep, ScheduledJob


def gather(
    head: ReadyStep,
    queue: Queue,
    queues: Collection[Queue],
    jobs: Collection[ScheduledJob],
    *,
    can_start: Callable[[ReadyStep], bool] = lambda ready: True,
    now: float,
) -> list[ReadyStep]:
    """`head`, and as many of its kind as can join it at no cost to a deadline."""
    members, rows = [head], head.size.rows
    for ready in queue.like(head):
        rows += ready.size.rows
        if rows > head.needs.max_rows or not can_start(ready):
            break
        members.append(ready)
    if len(members) == 1 or all(_latest_end(member) == math.inf for member in members):
        return members

    budget = head.needs.budgets[-1]
    # A batch runs with the deadline of its head, so it also overtakes the jobs that the head would pause.
    paused = [job.members[0] for job in jobs if budget in job.needs.budgets and job.is_wanted() and job.needs.pausable]
    passed = _passed_over(members, [other for other in queues if budget in other.budgets], paused)
    best, rows, per_row, limit = 1, 0, math.inf, math.inf
    for count, member in enumerate(members, start=1):
        rows += member.size.rows
        limit = min(limit, _latest_end(member), *(start for other, start in passed if other.rank < member.rank))
        # A size that has not been timed takes no longer for each row than a smaller one.
        if safe := head.size.bucket.profile(rows).steps[head.step].safe:
            per_row = safe / rows
        if now + per_row * rows <= limit:
            best = count
    return members[:best]


def _latest_end(ready: ReadyStep) -> float:
    """For this step, if the later ones are to be safe. A deadline that was lent to it counts too."""
    deadline = min(ready.deadline, ready.execution.deadline)
    if deadline == math.inf:
        return deadline
    tails = admission.tails(ready.execution)
    return deadline - max((tails[later][1] for later in ready.needs.successors), default=0.0)


def _passed_over(
    members: list[ReadyStep], queues: list[Queue], started: list[ReadyStep]
) -> list[tuple[ReadyStep, float]]:
    """The others with a deadline that the batch would overtake, each with the latest moment for the batch to end."""
    head, last = members[0], members[-1]
    others = [ready for ready in started if head.urgency < ready.urgency < last.urgency]
    for queue in queues:
        line = itertools.islice(queue.lines[last.priority], len(members) + HORIZON)
        earlier = itertools.takewhile(lambda ready: ready.rank < last.rank and ready.deadline < math.inf, line)
        others += [ready for ready in earlier if ready not in members]
    passed, before = [], 0.0
    for ready in sorted(others, key=lambda ready: ready.rank):
        passed.append((ready, ready.deadline - before - admission.tails(ready.execution)[ready.step][1]))
        before += ready.work / ready.needs.budgets[0].size
    return passed
