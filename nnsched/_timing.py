"""Where a request's time went."""

import msgspec


class StepTiming(msgspec.Struct, frozen=True, gc=False):
    """When one step of a request ran, as its worker saw it.

    Attributes:
        device: The name of the device that ran it.
        start: The moment at which it started, on `time.monotonic()`.
        end: The moment at which it ended. Any pauses lie between the two.
        hardware: The seconds that the hardware itself took, if the driver reports them.
    """

    device: str
    start: float
    end: float
    hardware: float | None = None


class Timing(msgspec.Struct, frozen=True):
    """Where a request's time went, in seconds. It is the `timing` of a `Result` or of a `DeadlineMissedError`.

    Attributes:
        total: From the call to the end.
        fenced: Waiting for fences and pending inputs.
        steps: Each run of a step, in the plan's order.
        loading: Waiting for the model to be loaded, and for memory to load it in.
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
