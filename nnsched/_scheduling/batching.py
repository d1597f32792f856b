"""Which waiting steps to run as one job. Nothing ever waits for a batch to fill."""

import bisect
import heapq
import math
from collections.abc import Iterator

from nnsched._scheduling import admission
from nnsched._scheduling.flows import Group, ReadyStep
from nnsched._scheduling.lengths import Lengths, cheapest_group
from nnsched._scheduling.plan import Variant

# The grades on each side of the head's that are looked at, which bounds the cost of a choice.
_NEIGHBOURS = 16
# In cells, for a job whose overhead has not been measured.
_LIKELY_OVERHEAD = 128


def gather(head: ReadyStep, variant: Variant, now: float) -> list[ReadyStep]:
    """`head`, and as many of its kind as can join it at no cost to a deadline."""
    members, rows, flow = [], 0, head.flow
    if len(groups := flow.groups_like(head)) < 2 and len(flow.queue.items) < 2:
        return [head]
    for ready in _companions(head, groups, variant):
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
    best, size, limit, estimates = 1, head.size, ends[0], flow.route.estimates
    for count, member in enumerate(members[1:], start=2):
        size, limit = estimates.joined([size, member.size]), min(limit, ends[count - 1])
        seconds = size.bucket.safe_for(size.cells, head.step, variant)
        if now + seconds > limit:
            continue
        is_affordable = seconds * variant.threads / budget.size <= slack
        if is_affordable or not budget.promised[flow.priority].due_by(member.execution.urgency[1]):
            best = count
    for promise in promises:
        promise.book(1)
    return members[:best]


def _companions(head: ReadyStep, groups: list[Group], variant: Variant) -> Iterator[ReadyStep]:
    """Those that are worth joining it, most urgent first. It is itself the first, so no length is passed over."""
    grades = _grades_to_join(head, groups, variant) if head.size.lengths else [()]
    for group in groups:
        heaps = [group[grade] for grade in grades if grade in group]
        yield from heaps[0] if len(heaps) == 1 else heapq.merge(*heaps, key=_rank)


def _rank(ready: ReadyStep) -> tuple[float, int]:
    return ready.execution.urgency[1], ready.execution.arrival


def _grades_to_join(head: ReadyStep, groups: list[Group], variant: Variant) -> list[Lengths]:
    own, near = (math.prod(head.size.grade), head.size.grade), set[tuple[int, Lengths]]()
    for group in groups:
        place = bisect.bisect_left(group.order, own)
        near.update(group.order[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS + 1])
    order = sorted(near)
    waiting = [(grade, sum([group[grade].rows for group in groups if grade in group])) for _, grade in order]
    # A request that is left out may yet share its job with one that is still to come. So that job counts by half.
    overhead = (head.flow.route.estimates.overheads[variant].cells or max(_LIKELY_OVERHEAD, own[0])) / 2
    places = cheapest_group(waiting, order.index(own), max_rows=head.flow.needs.max_rows, overhead=overhead)
    return [waiting[place][0] for place in places]


def _latest_end(ready: ReadyStep) -> float:
    """For this step, if the later ones are to be safe. A deadline that was lent to it counts too."""
    execution = ready.execution
    deadline = min(execution.urgency[1], execution.deadline)
    return deadline if deadline == math.inf else deadline - admission.after(execution, ready.step)[1]
