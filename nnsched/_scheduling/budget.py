"""Cores that jobs compete for: who has them, who waits for them, and how much of their time has been promised."""

import bisect
import collections
import math
import operator
from typing import TYPE_CHECKING, TypeAlias, Union

from nnsched._heap import Heap
from nnsched._options import Priority
from nnsched._scheduling.promises import Load, Promises

if TYPE_CHECKING:
    from nnsched._scheduling.accounts import Account, Level
    from nnsched._scheduling.flows import Claim
    from nnsched._scheduling.job import ScheduledJob
    from nnsched._scheduling.plan import Variant

# The order of all work that wants cores. The lowest goes first. Its parts are the account's precedence (the negated
# priority, or `STARVED`), the deadline, the account's turn, the execution's arrival, and the step.
Rank = tuple[int, float, float, int, int]
Line: TypeAlias = Heap[Union["Claim", "ScheduledJob"]]
_SPANS_KEPT = 256
_pausable_threads = operator.itemgetter(2)
_threads_of = operator.attrgetter("variant.threads")


class Budget:
    """`size` cores, of which `free` have no running job. A device that is not a CPU has a budget of one.

    The budget of a device that is confined to some cores lies within that of all the cores. A variant lists its budgets
    from the innermost to the outermost, and work waits in the outermost one's lines.
    """

    def __init__(self, size: int, *, is_cpu: bool = False) -> None:
        self.size = self.free = size
        self.is_cpu = is_cpu
        # Jobs in order of rank, each with its number to break ties, and the threads that pausing it would free.
        self.running: list[tuple[Rank, int, int, ScheduledJob]] = []
        self.promised = [Promises() for _ in Priority]
        self.load = Load()

        # The rest is used only on an outermost budget.
        # What waits, by its innermost budget and its threads. If the first in a line does not fit, none behind it does.
        self.lines: dict[tuple[Budget, int], Line] = collections.defaultdict(Heap)
        self.levels: dict[tuple[int, bool], Level] = {}  # by priority, and whether they have deadlines
        self.to_rerank: dict[Account, None] = {}  # the accounts whose work is to be ranked again
        # For `blame`: the model, the variant, the start and the end of each recent stretch for which a job ran.
        self.history: collections.deque[tuple[str, Variant, float, float]] = collections.deque(maxlen=_SPANS_KEPT)


def room_for(budgets: tuple[Budget, ...], rank: Rank) -> int:
    """The threads that work of this rank could have now, if all that is less urgent were paused."""
    room = budgets[0].size
    for budget in budgets:
        if budget.free < room:
            less_urgent = budget.running[bisect.bisect_left(budget.running, (rank, math.inf)) :]
            room = min(room, budget.free + sum(map(_pausable_threads, less_urgent)))
    return room


def in_the_way(budgets: tuple[Budget, ...], threads: int) -> list["ScheduledJob"]:
    """The least urgent jobs that have to be paused for so many threads."""
    jobs: dict[ScheduledJob, None] = {}
    for budget in budgets:
        lacking = threads - budget.free - sum(map(_threads_of, jobs))  # those of an inner budget are in this one too
        for _, _, pausable, job in reversed(budget.running):
            if lacking <= 0:
                break
            if pausable and job not in jobs:
                jobs[job] = None
                lacking -= pausable
    return list(jobs)
