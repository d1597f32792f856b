"""The values that one stream carries from request to request, and the order in which its requests get them."""

from collections.abc import Mapping
from typing import NamedTuple

from nnsched._protocol.client import Content, StreamHandle


class _Offer(NamedTuple):
    execution: int
    values: Mapping[str, Content]
    jobs: Mapping[str, int]


class Stream(StreamHandle):
    """No value is changed once written. So a request that fails, or starts again on another worker, spoils none.

    One that succeeds only offers its values. It keeps its turn until its caller has said whether it got the result.
    """

    def __init__(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> None:
        self.values, self.carry = initial, carry
        self.jobs: Mapping[str, int] = {}  # by input: the job that has also left it in its device's memory
        self.devices: dict[int, str] = {}  # by step: where it last ran
        self._line: dict[int, None] = {}  # the executions that have not left. Only the first has the values.
        self._offer: _Offer | None = None

    def join(self, execution: int) -> int | None:
        """The execution just ahead of it, if it has to wait for its turn."""
        ahead = next(reversed(self._line), None)
        self._line[execution] = None
        return ahead

    def offer(self, execution: int, outputs: dict[str, Content], jobs: Mapping[str, int]) -> None:
        """The first in line has succeeded. Its carried `outputs` are taken out."""
        self._offer = _Offer(execution, {name: outputs[output] for name, output in self.carry.items()}, jobs)
        for output in self.carry.values():
            outputs.pop(output, None)

    def settle(self, execution: int, *, is_accepted: bool) -> int | None:
        """Take or drop this execution's offer, if it has made one. Gives the execution that may start now, if any."""
        if self._offer is None or self._offer.execution != execution:
            return None
        if is_accepted:
            self.values, self.jobs = self._offer.values, self._offer.jobs
        self._offer = None
        return self.leave(execution)

    def leave(self, execution: int) -> int | None:
        """Take an execution out of the line. Gives the one that may start now, if any."""
        was_first = next(iter(self._line)) == execution
        del self._line[execution]
        return next(iter(self._line), None) if was_first else None
