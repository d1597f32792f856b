"""An amount that may be spent in a burst, and that comes back at a steady rate."""

import time


class Allowance:
    def __init__(self, most: float, *, per_second: float) -> None:
        self._most, self._per_second = most, per_second
        self._left, self._as_of = most, time.monotonic()

    def spend(self, amount: float) -> float:
        """Gives the seconds until it is out of debt again."""
        self._refill()
        self._left -= amount
        return max(0.0, -self._left / self._per_second)

    def spend_if_left(self, amount: float) -> bool:
        self._refill()
        if self._left < amount:
            return False
        self._left -= amount
        return True

    def _refill(self) -> None:
        before, self._as_of = self._as_of, time.monotonic()
        self._left = min(self._most, self._left + (self._as_of - before) * self._per_second)
