"""Keeps count of which models hold up each execution that has a deadline, so that a miss can say."""

import collections
import math
from collections.abc import Collection, Iterable

from nnsched._scheduling.plan import Budget, are_rivals
from nnsched._scheduling.state import ReadyStep, ScheduledExecution, ScheduledJob

_Totals = dict[tuple[str, tuple[Budget, ...]], float]  # seconds, by the model and where it ran


class Blame:
    """Time is added to running totals, which a step notes as it joins a queue. So a long queue costs nothing more."""

    def __init__(self) -> None:
        self._totals: _Totals = {}
        self._noted: dict[ReadyStep, _Totals] = {}

    def step_queued(self, ready: ReadyStep) -> None:
        if ready.execution.deadline < math.inf:
            self._noted[ready] = self._totals.copy()

    def step_dequeued(self, ready: ReadyStep) -> None:
        if ready in self._noted:
            if self._totals:
                ready.execution.blame(self._since_queued(ready))
            del self._noted[ready]
            if not self._noted:
                self._totals = {}

    def pass_time(self, seconds: float, jobs: Collection[ScheduledJob]) -> None:
        """Jobs that ran side by side divide the time by their threads."""
        running = [job for job in jobs if not job.is_paused]
        ran: _Totals = {}
        for job in running:
            threads = sum(each.needs.threads for each in running if are_rivals(each.needs.budgets, job.needs.budgets))
            key = job.name, job.needs.budgets
            ran[key] = ran.get(key, 0.0) + seconds * job.needs.threads / threads
        for key, part in ran.items() if self._noted else ():
            self._totals[key] = self._totals.get(key, 0.0) + part
        for job in jobs:
            paused, held = job.members if job.is_paused else [], job.next.members if job.next else []
            for ready in paused + held:
                if ready.execution.deadline < math.inf:
                    ready.execution.blame(_by_model(ran.items(), ready))

    def so_far(self, execution: ScheduledExecution, now: float) -> dict[str, float]:
        """Seconds, by model. Its wait for those producers that have not ended is theirs in equal parts."""
        behind = collections.defaultdict(float, execution.behind)
        unexplained = now - execution.submitted - sum(behind.values())
        for producer in execution.producers:
            behind[producer.name] += unexplained / len(execution.producers)
        for ready in execution.queued.values():
            for model, seconds in self._since_queued(ready) if ready in self._noted else ():
                behind[model] += seconds
        return behind

    def _since_queued(self, ready: ReadyStep) -> list[tuple[str, float]]:
        noted = self._noted[ready]
        return _by_model(((key, total - noted.get(key, 0.0)) for key, total in self._totals.items()), ready)


def _by_model(
    times: Iterable[tuple[tuple[str, tuple[Budget, ...]], float]], ready: ReadyStep
) -> list[tuple[str, float]]:
    own = ready.needs.budgets
    return [(model, seconds) for (model, budgets), seconds in times if seconds > 0 and are_rivals(budgets, own)]
