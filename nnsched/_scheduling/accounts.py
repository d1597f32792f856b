"""The time that each tenant has had. That says whose turn it is, who is starved, and how many want the cores.

Among work with no deadline, the account that has had the least time goes first. Counting requests instead would favour
the program with the longest ones, and order of arrival would favour the one that has queued the most.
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
# The precedence of an account during its slice. In a rank, it goes before every priority.
STARVED = -len(Priority)


def is_urgent(priority: int, is_timed: bool) -> bool:
    """Whether compiles and loads keep out of the way of such work. Work `is_timed` if it has a deadline."""
    return priority == Priority.HIGH or (priority == Priority.MEDIUM and is_timed)


class Level:
    """The accounts of one priority on one budget: either those with deadlines, or those without."""

    def __init__(self, budget: Budget, priority: int, *, is_timed: bool) -> None:
        self.budget, self.priority, self.is_timed = budget, priority, is_timed
        self.is_urgent = is_urgent(priority, is_timed)
        self.accounts: dict[Account, None] = {}  # those that have work
        self.programs: dict[int, int] = {}  # how many of those each program has
        self.clock = 0.0  # the most time that any account has had
        self.caught_up = -math.inf  # when all its accounts were last brought up to date
        self.waiting = self.running = self.present = 0  # jobs, summed over its accounts
        self.usually_present = 0.0  # the moving average of `present`, as of `since`
        self.since = 0.0


class Account:
    """The time that one tenant has had at one level.

    A job is *present* while it waits, or runs on a part of the cores. One that runs on all of them is not, since
    nothing is gained by leaving room beside it.
    """

    def __init__(
        self, level: Level, guard: "StarvationGuard", program: int, *, is_compiling: bool, weight: float = 1.0
    ) -> None:
        """Each second for which it runs pays off `weight` seconds of its debt."""
        self.level, self.guard, self._program = level, guard, program
        self.is_compiling, self.weight = is_compiling, weight
        self.claims: dict[Claim, None] = {}  # those that have steps waiting
        self.jobs: dict[ScheduledJob, None] = {}
        self.waiting = self.running = 0  # jobs
        self.usual_jobs = 0.0  # the moving average of both kinds, as far as there are cores for them
        self.usually_active = 0.0  # the part of the time in which it has had any

        # Its two parts of a rank. `turn` follows `_time` only in steps of a slice, as each step ranks its work again.
        self.precedence = -level.priority
        self.turn = 0.0

        self.debt = 0.0  # the seconds of its least share that it has wanted, and not had
        self.last_looked_at = -math.inf  # when it was last considered for a slice

        self._time = 0.0  # that it has had, in seconds of the whole budget
        self._threads = 0  # of its running jobs
        self._present = 0
        self._usually_present = 0.0
        self._since = -math.inf  # when it was last brought up to date

    def change(self, now: float, waiting: int = 0, running: int = 0, threads: int = 0) -> None:
        """Bring it up to date, and then count so many more jobs as `waiting`, and as `running` on `threads` each."""
        level = self.level
        seconds = now - self._since
        was_active = self.waiting or self.running
        if seconds > 0:
            # Each average decays exponentially towards the count that has held meanwhile. `expm1` is negative here.
            self._since = now
            fading = math.expm1(-seconds / LATELY)
            self._usually_present += (self._usually_present - self._present) * fading
            jobs = min(self.waiting + self.running, level.budget.size)
            self.usual_jobs += (self.usual_jobs - jobs) * fading
            self.usually_active += (self.usually_active - (jobs > 0)) * fading
            level.usually_present += (level.usually_present - level.present) * math.expm1((level.since - now) / LATELY)
            level.since = now
            if was_active:
                self._charge(seconds)
        if was_active and self._time - self.turn >= SLICE and len(level.accounts) > 1:
            level.budget.to_rerank[self] = None

        present = waiting + running if threads < level.budget.size else waiting
        self.waiting += waiting
        self.running += running
        self._threads += running * threads
        self._present += present
        level.waiting += waiting
        level.running += running
        level.present += present

        if self.waiting or self.running:
            if not was_active:
                self._wake(now, idle=seconds)
        elif was_active:
            del level.accounts[self]
            del self.guard.accounts[self]
            # A slice with no end lasts until the account starts a job, and it has none left to start.
            if self.guard.favoured is self and self.guard.slice_ends == math.inf:
                self.guard.end_slice(now)
            level.programs[self._program] -= 1
            if not level.programs[self._program]:
                del level.programs[self._program]

    def take_turn(self) -> None:
        """Let its rank catch up with its time. The caller has to rank its claims and jobs again."""
        self.turn = self._time

    def _charge(self, seconds: float) -> None:
        level, share = self.level, self.guard.share
        paid = self.weight if self.running else 0.0
        # The debt is capped, so that long starvation does not buy a long time ahead of urgent work.
        self.debt = max(0.0, min(self.debt + (share - paid) * seconds, 2 * share * LATELY))
        if self.running and not level.is_timed:
            # A program's time counts once for each of its models, so that having many gains it nothing.
            used = seconds * self._threads / level.budget.size * level.programs[self._program]
            self._time = max(self._time, level.clock - LATELY) + used
            level.clock = max(level.clock, self._time)

    def _wake(self, now: float, *, idle: float) -> None:
        """It has work again, after so many `idle` seconds."""
        level = self.level
        level.accounts[self] = None
        self.guard.accounts[self] = None
        level.programs[self._program] = level.programs.get(self._program, 0) + 1
        if idle > LATELY:
            self.debt = 0.0
        if level.is_timed:  # deadlines order those, so they have no turns
            return
        # The level's clock moves only as accounts are charged, and a long job may not have been for a while.
        if len(level.accounts) > 1 and now - level.caught_up >= SLICE:
            level.caught_up = now
            for account in level.accounts:
                account.change(now)
        # Idle time is not saved up, beyond what puts a light stream before one that saturates the cores.
        if idle >= SLICE:
            self._time = max(self._time, level.clock - 2 * LEAD)
        self.turn = self._time

    def rivals(self, now: float) -> int:
        """How many jobs of other accounts, at least as urgent as its own, want a part of the cores now or usually."""
        own = self.level
        # Deadlines that ask for little keep their threads beside work that has none, which hardly notices.
        is_light = own.is_timed and own.budget.load.latest[own.priority] < SMALL_PART
        # The levels' sums include this account, so both counts start with its own part taken off.
        at_present = own.running - self.running - self.waiting  # its equals count however wide they run
        usual = -self._usually_present * math.exp((self._since - now) / LATELY)
        usual += self._present * math.expm1((self._since - now) / LATELY)
        for level in own.budget.levels.values():
            if level.priority > own.priority or (level.priority == own.priority and (level.is_timed or not is_light)):
                at_present += level.waiting
                remaining = math.exp((level.since - now) / LATELY)
                usual += level.present + (level.usually_present - level.present) * remaining
        return max(at_present, int(usual + 1 - OFTEN))  # a fraction of `OFTEN` or more counts as a whole job
