"""How badly the workers in one lane have fared, and so how long to wait before starting another.

The wait doubles from 50 ms. After five early deaths the lane is *hopeless*: requests stop waiting for it, and the wait
doubles from 2 s, up to a minute.
"""

_MOST_EARLY_DEATHS = 5
_LONG_LIFE = 10.0  # seconds, after which a death is not early
_FIRST_WAIT, _FIRST_OFFLINE_WAIT, _LONGEST_WAIT = 0.05, 2.0, 60.0


class RestartBackoff:
    def __init__(self) -> None:
        self._early_deaths = 0

    def failed_to_start(self) -> None:
        self._early_deaths += 1

    def died(self, age: float, *, has_worked: bool, provoked: bool) -> None:
        """`provoked` says that a request or a compile may be to blame."""
        if has_worked or age > _LONG_LIFE:
            self._early_deaths = 0
        elif not provoked:
            self._early_deaths += 1
        else:  # or a request that crashes the first worker after a bad spell would take the device offline again
            self._early_deaths = min(self._early_deaths, _MOST_EARLY_DEATHS - 1)

    @property
    def is_hopeless(self) -> bool:
        return self._early_deaths >= _MOST_EARLY_DEATHS

    @property
    def seconds(self) -> float:
        if self.is_hopeless:
            doublings = min(self._early_deaths - _MOST_EARLY_DEATHS, 16)  # bounded, or the power would overflow
            return min(_FIRST_OFFLINE_WAIT * 2.0**doublings, _LONGEST_WAIT)
        return _FIRST_WAIT * (2.0**self._early_deaths - 1)
