"""What becomes of a whole model's job that runs on when nobody wants its result.

A new worker would have to load the model, which can take many seconds, and would lack any state. So a job that is
merely late is left to finish. One that keeps state is not even interrupted until then, as that might leave half of an
update behind.
"""

import math

from nnsched._dispatch.job import Job
from nnsched._supervision.preparer import Preparer

_LATE = 2  # times its usual length
_MOST_DOUBLINGS = 9


class Overrun:
    def __init__(self, job: Job, preparer: Preparer) -> None:
        self._preparer = preparer
        # A first run may be far longer than the rest. Were it always stopped, it would be the first for ever.
        self._patience = 1 if job.host.has_worked else 2 ** min(preparer.fruitless_stops, _MOST_DOUBLINGS)
        usual = max(job.estimate.safe, job.flow.route.plan.latest.get(job.step, 0.0))
        self._is_late_until = max(_LATE * usual, self._patience)
        self._killed_at = math.inf
        if job.variant.may_repeat:
            job.host.abort(job.number, is_displaced=False)

    def is_spared(self, job: Job, now: float) -> bool:
        """Whether to let the job run on. It is asked once a second of running, when the worker is due to be killed."""
        seconds = job.elapsed(now)
        if seconds >= self._is_late_until and self._killed_at == math.inf:
            # Nobody knows whether it will stop. Waiting for as long as a reload takes at worst doubles the cost.
            self._killed_at = seconds + self._patience * self._preparer.latest_seconds
            if not job.host.has_worked:
                self._preparer.fruitless_stops += 1
            job.host.abort(job.number, is_displaced=False)
            return True
        return seconds < self._killed_at
