"""Which waiting steps to run as one job. Nothing ever waits for a batch to fill."""

import math

from nnsched._scheduling import admission
from nnsched._scheduling.flows import ReadyStep
from nnsched._scheduling.plan import Variant


def gather(head: ReadyStep, variant: Variant, now: float) -> list[ReadyStep]:
    """`head`, and as many of its kind as can join it at no cost to a deadline."""
    members, rows, flow = [], 0, head.flow
    for ready in flow.like(head):
        rows += ready.size.rows
        if rows > flow.needs.max_rows:
            break
        members.append(ready)
    ends = list(map(_latest_end, members))
    if len(members) == 1 or min(ends) == math.inf:
        return members

    # The others are judged as if the members had left the queue. A batch overtakes those that go before its last.
    budget, promises = variant.budgets[0], [member.execution.promises[head.step] for member in members]
    for promise in promises:
        promise.book(-1)
    slack = admission.least_slack(budget, members[-1].execution.urgency, now, enough=math.inf)
    best, rows, per_row, limit = 1, 0, math.inf, math.inf
    for count, member in enumerate(members, start=1):
        rows, limit = rows + member.size.rows, min(limit, ends[count - 1])
        # A size that has not been timed takes no longer for each row than a smaller one.
        if safe := flow.route.estimates.profile(head.size.bucket, rows)[head.step][variant].safe:
            per_row = safe / rows
        if now + per_row * rows > limit:
            continue
        is_affordable = per_row * rows * variant.threads / budget.size <= slack
        if is_affordable or not budget.promised[flow.priority].due_by(member.execution.urgency[1]):
            best = count
    for promise in promises:
        promise.book(1)
    return members[:best]


def _latest_end(ready: ReadyStep) -> float:
    """For this step, if the later ones are to be safe. A deadline that was lent to it counts too."""
    execution = ready.execution
    deadline = min(execution.urgency[1], execution.deadline)
    return deadline if deadline == math.inf else deadline - admission.after(execution, ready.step)[1]
