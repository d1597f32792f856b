"""The memory that one step set takes, and what it is expected to take before that can be measured."""

from collections.abc import Sequence

from nnsched._scheduling.eviction import Sizes
from nnsched._supervision.device import DeviceWorkers

_EMPTY_WORKER = 1 << 22  # bytes of its own, with an engine that has loaded next to nothing


class Footprint:
    """Weights that are mapped take memory only once a job has touched them, and an engine's arena grows with its jobs.

    So a worker is expected to grow as large as it did the last time that it was loaded, or else to hold its weights.
    """

    def __init__(self, device: DeviceWorkers) -> None:
        self._is_cpu, self._card = device.is_cpu, device.card
        self._weights = self.on_card = self._when_loaded = 0  # the first is 0 if they are not in the machine's memory
        self._workers: Sequence[int] = ()
        self._peak = self._earlier_peak = 0  # of one worker that has run a job
        self._expected = self._in_files = 0

    @property
    def lacks_peak(self) -> bool:
        return not self._peak

    def expect(self, weights: int, *, in_files: int, copies: int = 1) -> None:
        """Of a load from other files than before, for which the engine may hold so many copies of the weights."""
        self._in_files = in_files if self._is_cpu else 0
        self._weights, self.on_card = weights if self._is_cpu else 0, self.on_card or weights
        self._when_loaded = self._peak = self._earlier_peak = 0
        self._expected = _EMPTY_WORKER + self._weights * copies

    def note_loaded(self, resident: int, *, on_card: int | None) -> None:
        self.on_card = self.on_card if on_card is None else on_card
        # What the load has read is what the engine packs. Its files have those weights twice, and jobs read the others.
        packed = max(0, resident - 2 * _EMPTY_WORKER)
        unread = max(0, self._in_files - 2 * packed)
        self._when_loaded, self._expected = resident, max(resident + unread, _EMPTY_WORKER + self._weights)

    def note_workers(self, sizes: Sequence[int], *, has_worked: bool) -> None:
        self._workers = sizes
        if has_worked:
            self._peak = max(self._peak, *sizes)

    def note_unloaded(self) -> None:
        self._workers, self._peak, self._earlier_peak = (), 0, self._peak or self._earlier_peak

    def of(self, workers: int) -> Sizes:
        """With so many, of which some may be on their way."""
        each = max(self._peak or self._earlier_peak or self._expected, self._weights)
        # A peak may be from when there was only one, with the weights to itself. So it does not count for each.
        host = max(sum(self._workers), each if workers else 0) + each * max(0, workers - max(1, len(self._workers)))
        return {None: host} if self._card is None else {None: host, self._card: self.on_card * workers}

    def least(self) -> Sizes:
        """Without which it could not run at all."""
        host = max(self._when_loaded, self._weights)
        return {None: host} if self._card is None else {None: host, self._card: self.on_card}
