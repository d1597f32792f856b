"""Where a request's time went."""

import msgspec


class StepTiming(msgspec.Struct, frozen=True, gc=False):
    """When a step ran, as its worker saw it, on `time.monotonic()`. `hardware` is seconds, if its driver tells."""

    device: str
    start: float
    end: float
    hardware: float | None = None


class Timing(msgspec.Struct, frozen=True):
    """Seconds from `submit` to the end, and where they went. `steps` has each run of a step, in the plan's order.

    `loading` is for how long it waited for its model to be loaded, and for room to load it.
    """

    total: float
    fenced: float
    steps: tuple[StepTiming, ...]
    loading: float = 0.0

    @property
    def on_device(self) -> float:
        """The time during which at least one step ran."""
        if len(self.steps) == 1:
            return self.steps[0].end - self.steps[0].start
        busy, until = 0.0, 0.0
        for start, end in sorted((step.start, step.end) for step in self.steps):
            busy += max(0.0, end - max(start, until))
            until = max(until, end)
        return busy

    @property
    def queued(self) -> float:
        """The rest: waiting for a device, and travelling to and from it."""
        return max(0.0, self.total - self.fenced - self.loading - self.on_device)
