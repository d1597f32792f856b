"""The part of the memory limit that is kept for more urgent requests."""

from nnsched._options import Priority

# Bounds on a reserve, as parts of what the more urgent ranks have left.
_LEAST_FOR_THE_TOP = 1 / 4
_LEAST = 1 / 8
_MOST = 1 / 2
_RANKS = 2 * len(Priority)


def rank_of(priority: Priority, *, has_deadline: bool) -> int:
    """Higher is more urgent. As in the scheduler, priority comes first, and then having a deadline."""
    return 2 * priority + has_deadline


class Reserves:
    """Keeps bulk work from taking all the memory, and leaving none for a camera.

    Each rank that has been seen reserves twice the most that it has ever held, and lower ranks may not use that. A
    model's default priority counts as seen from its compile, and MEDIUM always does.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen = [rank_of(Priority.MEDIUM, has_deadline=False)]  # from the highest down
        self._held, self._peaks = [0] * _RANKS, [0] * _RANKS

    @property
    def ranks(self) -> list[int]:
        return list(self._seen)

    def expect(self, rank: int) -> None:
        if rank not in self._seen:
            self._seen = sorted([*self._seen, rank], reverse=True)

    def shortfall(self, rank: int, size: int, in_use: int) -> int | None:
        """If so many more bytes would eat into a reserve, the most that this rank may have."""
        ceiling, least = self._limit, _LEAST_FOR_THE_TOP
        is_short = False
        for higher in self._seen:
            if higher <= rank:
                break
            ceiling -= int(min(max(2 * self._peaks[higher], least * ceiling), _MOST * ceiling))
            in_use -= self._held[higher]  # that lies inside its reserve
            least = _LEAST
            is_short |= in_use + size > ceiling
        return ceiling if is_short else None

    def count(self, rank: int, size: int) -> None:
        """Bytes that it has taken, or given back if negative."""
        held = self._held[rank] = self._held[rank] + size
        if held > self._peaks[rank]:
            self._peaks[rank] = held
