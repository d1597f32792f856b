"""What an execution gives back."""

from collections.abc import Iterator, Mapping
from typing import Any

from nnsched._timing import Timing


class Result(Mapping[str, Any]):
    """A request's outputs by name, in the model's order. Those that a state carries are left out.

    The arrays are yours: you may write to them, nnsched never changes them, and they outlive the runtime. From `run`,
    an output of over 4 kB lies in shared memory, and counts towards `memory_limit` until its last view has gone.

    While you hold an `Execution`, other requests may still read its outputs. So its result is a copy, or past 1 MB a
    private mapping that copies only the pages that you write. To pass an output on with no copy, give
    `execution[name]`.

    Attributes:
        timing: Where the request's time went.
    """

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
