"""Refuses an execution that cannot make its deadline: as it arrives, and again as its fences release it.

A step that has become too late by the time of its turn is found in choice.py.
"""

import math

from nnsched._errors import Error
from nnsched._scheduling import admission, blame, events, misses, spreading
from nnsched._scheduling.alarms import Alarms
from nnsched._scheduling.books import Books
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.state import ScheduledExecution


class Refusals:
    def __init__(self, books: Books, alarms: Alarms, commands: list[events.Command]) -> None:
        self._books, self._alarms, self._commands = books, alarms, commands

    def check(
        self,
        execution: ScheduledExecution,
        offers: list[admission.Offer],
        now: float,
        replaced: ScheduledExecution | None = None,
    ) -> Error | None:
        """The error with which to refuse the execution, if any.

        Unless it is fenced, the best offer for each of its steps is appended to `offers`, for the caller to promise.
        The time that was promised to the execution that it has `replaced` counts as free.
        """
        request = execution.request
        is_free = not execution.fences and not execution.producers
        if is_free and now + request.after_fence < execution.deadline:
            execution.deadline = now + request.after_fence
            execution.urgency = min(execution.urgency, (-request.priority, execution.deadline))
            self._alarms.set(execution)
        if execution.deadline <= now:
            miss = misses.past_due if request.deadline <= now else misses.expiry
            return miss(execution, blame.so_far(execution, now))
        left = min(execution.deadline - now, request.after_fence)
        if left == math.inf:
            return None

        plan = execution.route.plan
        needed = 0.0
        worst: admission.Offer | None = None  # the offer that `needed` comes from
        if is_free and execution.urgency[1] < math.inf:
            for step in plan.certain:
                freed = replaced.promises.get(step) if replaced else None
                offer = admission.best_offer(execution, step, now, freed=freed)
                offers.append(offer)
                if offer.needed > needed:
                    needed, worst = offer.needed, offer
        # An offer that is in time shows that the execution fits on an idle machine, so that need not be worked out.
        alone = admission.time_alone(execution) if needed > left or not offers else 0.0
        needed = max(needed, alone)
        if plan.load_takes and is_free:
            with_load = plan.load_takes - max(0.0, now - plan.load_began) + admission.time_alone(execution)
            if with_load > needed:  # then no other model is to blame
                needed, worst = with_load, None
        if alone <= left:  # a request that could never run is no load on the device
            for offer in offers:
                admission.note_demand(execution, offer, now)

        if needed <= left or not admission.turns_away(execution, now):
            for offer in offers:
                guard = self._books.guard_of(offer.variant.budgets[0])
                if guard.favoured:
                    guard.deadline_came(now)
                    self._books.changed |= guard.budgets
            return None
        behind = blame.so_far(execution, now)
        if worst and worst.wait:
            self.note_crowding(execution, worst.step, worst.variant.budgets, now)
            for model, seconds in blame.ahead_of(execution, worst, now).items():
                behind[model] += seconds
        return misses.too_slow(execution, needed, left, behind)

    def note_crowding(self, execution: ScheduledExecution, step: int, budgets: tuple[Budget, ...], now: float) -> None:
        """An execution is about to end for want of time on these budgets. That counts as a sign of overload."""
        if execution.alone:
            return
        for budget in budgets:
            budget.load.refused_at = now
        need = spreading.note_pressure(execution, step, now)
        if need:
            self._commands.append(need)
