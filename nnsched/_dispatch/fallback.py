"""The other plans of one model, which are made when a device has failed it, and kept for the next time.

Each goes by its *bars*: the operations that it has to keep off certain devices. The plan with no bars here is the one
with no guests, which is made when a guest first rejects a request.
"""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import anyio

from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import Error
from nnsched._observing.observer import Observer
from nnsched._planning.plan import Bars, Plan
from nnsched._planning.report import PlanReport
from nnsched._supervision.ownership import Ownership

_PLANS_KEPT = 4
_SECONDS_BEFORE_PLANNING_AGAIN = 10.0


class Fallback(NamedTuple):
    prepared: PreparedPlan
    report: PlanReport


# Gives a plan like the one given, but that keeps to the bars; or with no plan, one that has no guests.
Build = Callable[[Plan | None, Bars], Awaitable[Fallback]]


class Fallbacks:
    def __init__(self, build: Build, observer: Observer, ownership: Ownership, *, has_choice: bool) -> None:
        """`has_choice` is false if there is only one device."""
        self._build: Build | None = build
        self._observer, self._ownership, self._has_choice = observer, ownership, has_choice
        self._made: dict[Bars, Fallback] = {}
        self._making: dict[Bars, anyio.Event] = {}
        self._failed_at: dict[Bars, float] = {}

    @property
    def plans(self) -> list[PreparedPlan]:
        return [each.prepared for each in self._made.values()]

    async def avoiding(self, failed: PreparedPlan, steps: Iterable[int], in_use: PreparedPlan) -> Fallback | None:
        """A plan that keeps these steps' operations off their devices. Others may go for it, but not that `in_use`."""
        return await self._keeping_to(failed.bars | failed.plan.places(steps), failed, in_use)

    async def at_home(self, rejecting: PreparedPlan, in_use: PreparedPlan) -> Fallback | None:
        """A plan that has no guests, and so runs only on the format's own engine."""
        return await self._keeping_to(frozenset(), rejecting, in_use)

    async def _keeping_to(self, bars: Bars, failed: PreparedPlan, in_use: PreparedPlan) -> Fallback | None:
        made = self._made.get(bars)
        if made and made.prepared.is_damaged and made.prepared is not in_use:
            self._made.pop(bars).prepared.retire()
        making = self._making.get(bars)
        if making:
            await making.wait()
        elif self._build and self._has_choice and bars not in self._made and not self._has_failed_lately(bars):
            self._retire_the_oldest(in_use)
            self._making[bars] = anyio.Event()
            try:
                self._made[bars] = await self._build(failed.plan if bars else None, bars)
            except Error as error:
                self._failed_at[bars] = time.monotonic()
                self._observer.write(
                    self._ownership.programs, "warning", "no_fallback", model=failed.name, reason=str(error)
                )
            finally:
                self._making.pop(bars).set()
        return self._made.get(bars)

    async def again(self, damaged: PreparedPlan) -> PreparedPlan:
        """The same plan, compiled anew. The others may be damaged too, so they go."""
        assert self._build is not None
        fresh = await self._build(damaged.plan, damaged.bars)
        self.retire_all()
        return fresh.prepared

    def close(self) -> None:
        self.retire_all()
        self._build = None  # it holds the model's files

    def retire_all(self, *, but: PreparedPlan | None = None) -> None:
        for bars, each in list(self._made.items()):
            if each.prepared is not but:
                self._made.pop(bars).prepared.retire()

    def _has_failed_lately(self, bars: Bars) -> bool:
        since = time.monotonic() - _SECONDS_BEFORE_PLANNING_AGAIN
        self._failed_at = {each: when for each, when in self._failed_at.items() if when > since}
        return bars in self._failed_at

    def _retire_the_oldest(self, in_use: PreparedPlan) -> None:
        """So that there is room for one more."""
        for bars, each in list(self._made.items())[: -(_PLANS_KEPT - 1)]:
            if each.prepared is not in_use:
                del self._made[bars]
                each.prepared.retire()
