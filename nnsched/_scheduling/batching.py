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
    """`head`, and as many waiting steps as can join it without making any request late."""
    flow = head.flow
    groups = flow.groups_like(head)
    if len(groups) < 2 and len(flow.queue.items) < 2:
        return [head]
    members, rows = [], 0
    for ready in _companions(head, groups, variant):
        rows += ready.size.rows
        if rows > flow.needs.max_rows:
            break
        members.append(ready)
    ends = list(map(_latest_end, members))
    if len(members) == 1 or min(ends) == math.inf:
        return members

    # A batch overtakes all that goes before its last member. The members' own promises are taken back meanwhile, so
    # that the slack is that of the others alone.
    budget = variant.budgets[0]
    promises = [member.execution.promises[head.step] for member in members]
    for promise in promises:
        promise.book(-1)
    slack = admission.least_slack(budget, members[-1].execution.urgency, now, enough=math.inf)
    best, size, latest_end = 1, head.size, ends[0]
    for count, member in enumerate(members[1:], start=2):
        size = flow.route.estimates.joined([size, member.size])
        latest_end = min(latest_end, ends[count - 1])
        seconds = size.bucket.safe_for(size.cells, head.step, variant)
        if now + seconds > latest_end:
            continue  # a larger batch may yet fit, if its time has been measured and this one's is a guess
        is_affordable = seconds * variant.threads / budget.size <= slack
        if is_affordable or not budget.promised[flow.priority].due_by(member.execution.urgency[1]):
            best = count
    for promise in promises:
        promise.book(1)
    return members[:best]


def _companions(head: ReadyStep, groups: list[Group], variant: Variant) -> Iterator[ReadyStep]:
    """The steps that are worth joining the head, most urgent first. The head leads, so no length waits for company."""
    grades = _grades_to_join(head, groups, variant) if head.size.lengths else [()]
    for group in groups:
        heaps = [group[grade] for grade in grades if grade in group]
        yield from heaps[0] if len(heaps) == 1 else heapq.merge(*heaps, key=_rank)


def _rank(ready: ReadyStep) -> tuple[float, int]:
    return ready.execution.urgency[1], ready.execution.arrival


def _grades_to_join(head: ReadyStep, groups: list[Group], variant: Variant) -> list[Lengths]:
    """The grades of length that are cheapest to run in one job with the head's."""
    own_area = math.prod(head.size.grade)
    own = own_area, head.size.grade
    near: set[tuple[int, Lengths]] = set()
    for group in groups:
        place = bisect.bisect_left(group.order, own)
        near.update(group.order[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS + 1])
    order = sorted(near)
    waiting = [(grade, sum([group[grade].rows for group in groups if grade in group])) for _, grade in order]
    # A request that is left out may yet share its job with one that is still to come. So that job counts by half.
    measured = head.flow.route.estimates.overheads[variant].cells
    overhead = (measured or max(_LIKELY_OVERHEAD, own_area)) / 2
    places = cheapest_group(waiting, order.index(own), max_rows=head.flow.needs.max_rows, overhead=overhead)
    return [waiting[place][0] for place in places]


def _latest_end(ready: ReadyStep) -> float:
    """By when this step has to end, for the later ones to be safe. A deadline that was lent to it counts too."""
    execution = ready.execution
    deadline = min(execution.urgency[1], execution.deadline)
    return deadline if deadline == math.inf else deadline - admission.after(execution, ready.step)[1]
