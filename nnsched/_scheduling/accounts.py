"""The one account of time. It says whose turn it is among equals, who is starved, and how many want the cores.

Counting requests would favour the program with the longest ones, and order of arrival the one that has queued the most.
So among work with no deadline, the account that has had the least time goes first.
"""

import math
from typing import TYPE_CHECKING

from nnsched._options import Priority
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.tuning import LATELY, OFTEN, SLICE, SMALL_PART

if TYPE_CHECKING:
    from nnsched._scheduling.flows import Claim
    from nnsched._scheduling.job import ScheduledJob
    from nnsched._scheduling.starvation import StarvationGuard

# A running job keeps its cores until its account is this far ahead. Turns lag by up to a slice, so it has to be more.
LEAD = 2 * SLICE
STARVED = -len(Priority)  # in a rank, before every priority


def is_urgent(priority: int, is_timed: bool) -> bool:
    """Whether compiles keep out of the way of such work."""
    return priority == Priority.HIGH or (priority == Priority.MEDIUM and is_timed)


class Level:
    """The accounts of one priority on one budget: those with deadlines, or those without."""

    def __init__(self, budget: Budget, priority: int, *, is_timed: bool) -> None:
        self.budget, self.priority, self.is_timed = budget, priority, is_timed
        self.is_urgent = is_urgent(priority, is_timed)
        self.accounts: dict[Account, None] = {}  # that have work
        self.programs: dict[int, int] = {}  # how many of those each has
        self.clock = 0.0  # the most time that any has had
        self.waiting = self.running = self.present = 0  # the sums of its accounts'
        self.usually_present = self.since = 0.0
        self.caught_up = -math.inf


class Account:
    """Of one model in one program, at one level.

    A job is *present* while it waits, or runs on a part of the cores. One that runs on all of them is not, since
    nothing is gained by leaving room beside it.
    """

    def __init__(
        self, level: Level, guard: "StarvationGuard", program: int, *, is_compiling: bool, weight: float = 1.0
    ) -> None:
        """Its time pays off its debt at the rate of `weight`."""
        self.level, self.guard, self._program = level, guard, program
        self.is_compiling, self.weight = is_compiling, weight
        self.last_looked_at = -math.inf  # for a slice
        self.claims: dict[Claim, None] = {}
        self.jobs: dict[ScheduledJob, None] = {}
        self.waiting = self.running = 0  # jobs
        self.usual_jobs = 0.0  # of both kinds, as far as there are cores for them
        self.precedence, self.turn = -level.priority, 0.0  # its two parts of a rank
        self.debt = 0.0  # the seconds of its least share that it has wanted, and not had
        self._time, self._threads, self._present = 0.0, 0, 0
        self._usually_present, self._since = 0.0, -math.inf

    def change(self, now: float, waiting: int = 0, running: int = 0, threads: int = 0) -> None:
        """So many more jobs wait, and so many more run, each on these threads.

        With none, it is just brought up to date.
        """
        level, seconds = self.level, now - self._since
        was_active = self.waiting or self.running
        if seconds > 0:
            self._since, fading = now, math.expm1(-seconds / LATELY)
            self._usually_present += (self._usually_present - self._present) * fading
            level.usually_present += (level.usually_present - level.present) * math.expm1((level.since - now) / LATELY)
            level.since = now
            jobs = min(self.waiting + self.running, level.budget.size)
            self.usual_jobs += (self.usual_jobs - jobs) * fading
            if was_active:
                self._charge(seconds)
        if was_active and self._time - self.turn >= SLICE and len(level.accounts) > 1:
            level.budget.to_rerank[self] = None
        present = waiting + running * (threads < level.budget.size)
        self.waiting, self.running = self.waiting + waiting, self.running + running
        self._threads, self._present = self._threads + running * threads, self._present + present
        level.waiting, level.running = level.waiting + waiting, level.running + running
        level.present += present
        if self.waiting or self.running:
            if not was_active:
                self._wake(now, idle=seconds)
        elif was_active:
            del level.accounts[self], self.guard.accounts[self]
            if self.guard.favoured is self and self.guard.slice_ends == math.inf:  # which waits for a job to start
                self.guard.end_slice(now)
            level.programs[self._program] -= 1
            if not level.programs[self._program]:
                del level.programs[self._program]

    def take_turn(self) -> None:
        self.turn = self._time

    def _charge(self, seconds: float) -> None:
        level, share = self.level, self.guard.share
        paid = self.weight if self.running else 0.0
        self.debt = max(0.0, min(self.debt + (share - paid) * seconds, 2 * share * LATELY))
        if self.running and not level.is_timed:
            # A program's time counts once for each of its models, so that having many gains it nothing.
            used = seconds * self._threads / level.budget.size * level.programs[self._program]
            self._time = max(self._time, level.clock - LATELY) + used
            level.clock = max(level.clock, self._time)

    def _wake(self, now: float, *, idle: float) -> None:
        level = self.level
        level.accounts[self] = self.guard.accounts[self] = None
        level.programs[self._program] = level.programs.get(self._program, 0) + 1
        if idle > LATELY:
            self.debt = 0.0
        if level.is_timed:
            return
        if len(level.accounts) > 1 and now - level.caught_up >= SLICE:
            level.caught_up = now
            for account in level.accounts:
                account.change(now)
        # Time that was not asked for is not saved up, beyond what puts a light stream before a saturating one.
        if idle >= SLICE:
            self._time = max(self._time, level.clock - 2 * LEAD)
        self.turn = self._time

    def rivals(self, now: float) -> int:
        """How many jobs of other accounts, as urgent as its own, want a part of the cores now or usually do."""
        own = self.level
        # Deadlines that ask for little keep their threads beside work that has none, which hardly notices.
        is_light = own.is_timed and own.budget.load.latest[own.priority] < SMALL_PART
        now_there = own.running - self.running - self.waiting  # its equals count however wide they run
        usual = -self._usually_present * math.exp((self._since - now) / LATELY)
        usual += self._present * math.expm1((self._since - now) / LATELY)
        for level in own.budget.levels.values():
            if level.priority > own.priority or (level.priority == own.priority and (level.is_timed or not is_light)):
                now_there += level.waiting
                usual += level.present + (level.usually_present - level.present) * math.exp(
                    (level.since - now) / LATELY
                )
        return max(now_there, int(usual + 1 - OFTEN))
