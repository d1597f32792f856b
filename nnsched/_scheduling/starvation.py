"""Keeps every account from starving: one that is starved goes before all others, for a slice of time.

An account that has work is owed `min_share` of the time that passes, and whatever time it gets pays that off. It is
starved when it is owed a second's worth. So the moments between another model's requests do not pass for its share.

A slice lasts 2 to 20 ms, takes at most an eighth of the slack of any request that it overtakes, and ends when a new
deadline arrives. Compiles count as one account, which gets its slices even while requests are being refused. A device
that cannot be paused has no slices: there, starved work gets a whole job, if no deadline has come for ten seconds.
"""

import math

from nnsched._scheduling import admission
from nnsched._scheduling.accounts import STARVED, Account
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.job import ScheduledJob
from nnsched._scheduling.state import Urgency
from nnsched._scheduling.tuning import LATELY, ROUND_TRIP, SLICE, SMALL_PART


class StarvationGuard:
    """Guards the accounts on all the cores, or on one other device. Those that starve there divide the share."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.budgets: dict[Budget, None] = {}
        self.accounts: dict[Account, None] = {}  # that have work
        self.favoured: Account | None = None  # whose slice it is
        self.slice_ends = math.inf
        self._slice_began = self._next_slice = -math.inf

    def begin_slice(self, now: float) -> None:
        """Give a starved account its slice, if one is due. The accounts must be up to date."""
        if not self.share or self.favoured or now < self._next_slice:
            return
        starved = [each for each in self.accounts if not each.running and each.debt >= self.share * LATELY]
        if not starved:
            return
        account = min(starved, key=lambda each: each.last_looked_at)
        account.last_looked_at = now
        length = self._length_for(account, now)
        # To resume a job costs about a round trip, which has to be a small part of what it gets.
        if length * SMALL_PART >= ROUND_TRIP:
            self.favoured, self._slice_began, self.slice_ends = account, now, now + length
            account.precedence = STARVED
            account.level.budget.to_rerank[account] = None

    def end_slice(self, now: float, *, still_to_run: float = 0.0) -> None:
        """`still_to_run` is the seconds of a job that it has started, and that cannot be paused."""
        account = self.favoured
        assert account is not None
        self.favoured, self.slice_ends = None, math.inf
        account.precedence = -account.level.priority
        account.level.budget.to_rerank[account] = None
        # The next is due when this one has come to be `share` of the time. Up to one late slice is made up for.
        due = max(self._next_slice, self._slice_began - SLICE / self.share)
        self._next_slice = due + (now - self._slice_began + still_to_run) * account.weight / self.share

    def deadline_came(self, now: float) -> None:
        """End the slice, since its length was chosen without that request in mind."""
        if self.favoured and not self._ignores_deadlines(self.favoured, now):
            self.end_slice(now)

    def _ignores_deadlines(self, account: Account, now: float) -> bool:
        """Under overload there is never any slack, and a compile would hang."""
        return account.is_compiling and any([now - budget.load.refused_at < LATELY for budget in self.budgets])

    def _length_for(self, account: Account, now: float) -> float:
        claims = list(account.claims)
        if claims and not claims[0].widths[0].pausable:
            # It lasts until a job has started, which could make any request late that comes after it.
            return math.inf if claims[0].budgets[0].load.shortest_timeout(0, now) == math.inf else 0.0
        if self._ignores_deadlines(account, now):
            return SLICE
        deadlines = [claim.flow.queue.first().execution.urgency[1] for claim in claims]
        deadlines += [job.urgency[1] for job in account.jobs]
        urgency = -account.level.priority, min(deadlines, default=math.inf)
        slack = min([_least_slack(budget, urgency, now) for budget in self.budgets], default=math.inf)
        return min(SLICE, slack * SMALL_PART)


def _least_slack(budget: Budget, urgency: Urgency, now: float) -> float:
    """The least slack among the deadlines that go before this urgency. It is 0 if the time of one is unknown."""
    least = SLICE / SMALL_PART
    for priority in range(-urgency[0], len(budget.promised)):
        before = -priority, urgency[1] if priority == -urgency[0] else math.inf
        least = admission.least_slack(budget, before, now, enough=least)
    # The promises treat the cores as one. But a job cannot be spread over more of them than it has threads.
    running = [job for _, _, _, job in budget.running]
    next_in_line = [line.first() for line in budget.lines.values() if line.items]
    for first in *running, *next_in_line:
        if isinstance(first, ScheduledJob):
            heads, safe, elapsed = first.members[:1], first.estimate.safe, first.elapsed(now)
        else:
            heads = [first.flow.queue.first()]
            safe, elapsed = heads[0].times.safe, 0.0
        for head in heads:
            execution = head.execution
            if head.is_wanted and execution.urgency < urgency and execution.urgency[1] < math.inf:
                needed = safe or 2 * head.flow.route.plan.latest.get(head.step, math.inf)
                needed = max(0.0, needed - elapsed) + admission.after(execution, head.step)[1]
                least = min(least, min(execution.urgency[1], execution.deadline) - now - needed)
    return max(0.0, least)
