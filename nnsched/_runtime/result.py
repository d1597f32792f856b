"""What an execution gives back."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec


class StepTiming(msgspec.Struct, frozen=True, gc=False):
    """When a step ran, as its worker saw it, on `time.monotonic()`. `hardware` is seconds, if its driver tells."""

    device: str
    start: float
    end: float
    hardware: float | None = None


class Timing(msgspec.Struct, frozen=True):
    """Seconds from `submit` to the end, and where they went. `steps` has each run of a step, in the plan's order."""

    total: float
    fenced: float
    steps: tuple[StepTiming, ...]

    @property
    def on_device(self) -> float:
        """The time during which at least one step ran."""
        busy, until = 0.0, 0.0
        for start, end in sorted((step.start, step.end) for step in self.steps):
            busy += max(0.0, end - max(start, until))
            until = max(until, end)
        return busy

    @property
    def queued(self) -> float:
        """The rest: waiting for a device, and travelling to and from it."""
        return max(0.0, self.total - self.fenced - self.on_device)


class Result(Mapping[str, Any]):
    """The outputs by name, in the model's order, and the `timing`."""

    def __init__(self, outputs: dict[str, Any], timing: Timing) -> None:
        self._outputs = outputs
        self.timing = timing

    def __getitem__(self, name: str) -> Any:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Result({self._outputs!r})"
