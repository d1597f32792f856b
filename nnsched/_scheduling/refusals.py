"""Gives the verdict on an execution as it arrives, and again as its fences release it."""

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
        """If it cannot make its deadline. Otherwise it adds `offers` for its steps, unless it is fenced."""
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
        needed, worst = 0.0, None
        for step in execution.route.plan.certain if is_free and execution.urgency[1] < math.inf else ():
            offer = admission.best_offer(execution, step, now, freed=replaced.promises.get(step) if replaced else None)
            offers.append(offer)
            if offer.needed > needed:
                needed, worst = offer.needed, offer
        alone = admission.time_alone(execution) if needed > left or not offers else 0.0
        needed, plan = max(needed, alone), execution.route.plan
        if plan.load_takes and is_free:
            with_load = plan.load_takes - max(0.0, now - plan.load_began) + admission.time_alone(execution)
            if with_load > needed:  # then no other model is to blame
                needed, worst = with_load, None
        for offer in offers if alone <= left else ():
            admission.note_demand(execution, offer, now)
        is_refused = needed > left and admission.turns_away(execution, now)
        for offer in () if is_refused else offers:
            guard = self._books.guard_of(offer.variant.budgets[0])
            if guard.favoured:
                guard.deadline_came(now)
                self._books.changed |= guard.budgets
        if not is_refused:
            return None
        behind = blame.so_far(execution, now)
        if worst and worst.wait:
            self.note_crowding(execution, worst.step, worst.variant.budgets, now)
            for model, seconds in blame.ahead_of(execution, worst, now).items():
                behind[model] += seconds
        return misses.too_slow(execution, needed, left, behind)

    def note_crowding(self, execution: ScheduledExecution, step: int, budgets: tuple[Budget, ...], now: float) -> None:
        """It is about to end for want of time there."""
        if execution.alone:
            return
        for budget in budgets:
            budget.load.refused_at = now
        if asked := spreading.note_pressure(execution, step, now):
            self._commands.append(asked)
