"""Where one model's time goes."""

import collections

_SECONDS_IN_A_SHARE = 10


class RecentRate:
    """How fast a total that starts at 0 has grown lately."""

    def __init__(self, now: float) -> None:
        self._marks = collections.deque([(now, 0.0)], maxlen=_SECONDS_IN_A_SHARE)

    def mark(self, now: float, total: float) -> None:
        """To be called once a second."""
        self._marks.append((now, total))

    def until(self, now: float, total: float) -> float:
        since, before = self._marks[0]
        return (total - before) / (now - since) if now > since else 0.0


class TimeUse:
    """Seconds. `of_the_cores` is the running time, weighted by the part of all the cores that each job took."""

    def __init__(self, now: float) -> None:
        self.queued = self.running = self.of_the_cores = 0.0
        self._share = RecentRate(now)

    def mark(self, now: float) -> None:
        """To be called once a second."""
        self._share.mark(now, self.of_the_cores)

    def snapshot(self, now: float) -> dict[str, float]:
        share = self._share.until(now, self.of_the_cores)
        return {"queued": self.queued, "running": self.running, "of_the_cores": self.of_the_cores, "share": share}
