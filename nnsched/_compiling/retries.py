"""What a compile tries next, when an attempt has failed. It runs nothing."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from nnsched._errors import Error, InvalidModelError, UnsupportedError
from nnsched._planning.plan import Bars, Choice, Plan
from nnsched._planning.setup import Inexact, Setup
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.helper import HelperLostError

_MOST_MOVES = 6


class Trust(enum.IntEnum):
    """How much an attempt takes from the cache."""

    NOTHING = 0
    STEPS = 1
    PLAN = 2


class Attempt(NamedTuple):
    """With no `setup`, it is by what the caller asked for, and plans may be measured.

    If it `may_presume`, the home engine is given the whole model without being asked.
    """

    setup: Setup | None
    trust: Trust = Trust.PLAN
    may_presume: bool = False


class StaleError(Error):
    """The cache had a plan but not all of its steps, or a step that its driver cannot use."""


class PlanFailedError(Error):
    """`plan` is None if the device failed before there was a plan."""

    def __init__(self, failure: DeviceFailedError, setup: Setup, plan: Plan | None) -> None:
        super().__init__(str(failure))
        self.failure, self.setup, self.plan = failure, setup, plan


class Retries:
    """Each step that fails moves to the next best device. Failing that, the whole model tries each device in turn."""

    def __init__(self, setup: Setup | None) -> None:
        self.attempt = Attempt(setup, may_presume=setup is None)
        self.failures: list[DeviceFailedError] = []
        self._given = setup
        # The devices on which it is no use to try the whole model.
        self._useless = {device for *_, device in setup.barred} if setup else set()
        self._first_error: Error | None = None
        self._has_home_declined = False
        self._untried: list[str] | None = None  # the devices for the whole model, once it has come to that

    def after(self, error: Error) -> None:
        """Move on to the next `attempt`, or raise the error that the compile ends with."""
        if isinstance(error, StaleError | HelperLostError):
            # The helper may have been killed for reasons of its own, or for what the cache holds.
            if self.attempt.trust is Trust.NOTHING:
                raise InvalidModelError(str(error)) from None
            self.attempt = self.attempt._replace(trust=Trust(self.attempt.trust - 1))
        elif self._given and self._given.moved_to:  # a replica is that device's, or nobody's
            raise error.failure.cause if isinstance(error, PlanFailedError) else error
        elif isinstance(error, PlanFailedError) and error.plan and error.plan.is_presumed and self.attempt.may_presume:
            # The home engine was given the model unasked. So no device has failed: ask them all, and plan again.
            self.attempt = Attempt(None, min(self.attempt.trust, Trust.STEPS))
        elif isinstance(error, PlanFailedError):
            self.failures.append(error.failure)
            self._given, self._first_error = self._given or error.setup, self._first_error or error.failure.cause
            moved = self._moved(error) if self._untried is None else None
            self.attempt = Attempt(moved or self._whole())
        elif isinstance(error, UnsupportedError) and self.attempt.setup is not None:
            self._first_error = self._first_error or error
            self.attempt = Attempt(self._whole())
        else:
            raise error

    def _moved(self, error: PlanFailedError) -> Setup | None:
        """A setup that keeps the failed steps off their device, or None if it is time to stop moving steps."""
        plan, device = error.plan, error.failure.device
        bars = plan.places(error.failure.steps) if plan else frozenset()
        if plan is None or not bars or len(plan.steps) == 1:
            self._useless.add(device)
        if plan and bars:
            setup = avoiding(error.setup, plan, bars)
            if error.failure.is_refusal and setup.is_home(device):
                self._has_home_declined = True
                setup = msgspec.structs.replace(
                    setup, declined=[*setup.declined, *sorted((subgraph, index) for subgraph, index, _ in bars)]
                )
        else:
            setup = _confined(error.setup, [name for name in error.setup.devices if name != device])
        return setup if setup.devices and len(self.failures) < _MOST_MOVES else None

    def _whole(self) -> Setup:
        """A setup with only the next untried device. When there is none, it raises the compile's first error."""
        given = self._given
        assert given is not None and self._first_error is not None
        if self._has_home_declined:  # then it has no answer that another could differ from
            given = msgspec.structs.replace(given, inexact=Inexact.FREELY, guests=[])
        if self._untried is None:
            self._untried = [name for name in given.devices if name not in self._useless and given.is_candidate(name)]
            self._untried.sort(key=lambda name: given.devices[name].description.capabilities.time)
        if not self._untried:
            raise self._first_error from None
        return msgspec.structs.replace(_confined(given, [self._untried.pop(0)]), barred=[], kept=[], pins={})


def for_fallbacks(setup: Setup, choice: Choice) -> Setup:
    """Under live traffic nobody reads the plan, so a fallback takes no new risk with results."""
    if setup.inexact is Inexact.FREELY:
        return setup
    wrong = {device for plan in choice.wrong for device in plan.devices}
    return msgspec.structs.replace(setup.without_guests(wrong - choice.plan.guests), inexact=Inexact.AS_BEFORE)


def at_home(setup: Setup) -> Setup:
    """For the plan that has the last word on a request which a guest has rejected."""
    return msgspec.structs.replace(setup.without_guests(), inexact=Inexact.AT_NEED)


def avoiding(setup: Setup, plan: Plan, bars: Bars) -> Setup:
    """For a plan that keeps to the bars, and is otherwise like `plan`."""
    kept = [(subgraph, index, device) for subgraph, index, device in sorted(plan.places()) if device in setup.devices]
    return msgspec.structs.replace(setup, barred=sorted(bars.union(setup.barred)), kept=kept)


def _confined(setup: Setup, names: Iterable[str]) -> Setup:
    devices = {name: setup.devices[name] for name in names}
    pins = {index: name for index, name in setup.pins.items() if name in devices}
    kept = [(subgraph, index, device) for subgraph, index, device in setup.kept if device in devices]
    guests = [name for name in setup.guests if name in devices]
    return msgspec.structs.replace(setup, devices=devices, pins=pins, kept=kept, guests=guests)
