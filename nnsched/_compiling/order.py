"""What a compile is asked for, and what it gives."""

import dataclasses
from collections.abc import Collection

from nnsched._compiling.snapshot import Snapshot
from nnsched._compiling.source import Source
from nnsched._dispatch.plan import PreparedPlan
from nnsched._os.shelf import Shelf
from nnsched._planning.padding import Padding
from nnsched._planning.plan import Bars, Choice
from nnsched._planning.report import PlanReport
from nnsched._planning.setup import Setup
from nnsched._protocol.client import AskPlacement, CompileOptions
from nnsched._supervision.device import DeviceWorkers
from nnsched._supervision.ownership import Ownership


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    """What one compile is to make.

    The caller's own compile is the first. A *later* one makes a fallback or a replica, or checks a device on a request.
    It has the `digest`, the `padding` and the `snapshot` that the first arrived at, so that it compiles the same model.
    A fallback has `bars` too, and a replica or a check has the `setup` to use.
    """

    name: str
    source: Source
    other_sources: Collection[Source]  # those of the programs that share the model, as of now
    ownership: Ownership
    shelf: Shelf
    devices: list[DeviceWorkers]
    are_devices_named: bool  # by the caller, rather than merely found
    options: CompileOptions
    placement: AskPlacement | None
    deadline: float
    digest: bytes | None = None
    padding: Padding | None = None
    bars: Bars = frozenset()
    setup: Setup | None = None
    snapshot: Snapshot | None = None  # of a whole model

    @property
    def is_first(self) -> bool:
        return self.digest is None

    @property
    def is_in_background(self) -> bool:
        """Whether no caller and no request waits for it, as for a replica or a check."""
        return self.setup is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compiled:
    prepared: PreparedPlan
    report: PlanReport
    choice: Choice
    setup: Setup
    digest: bytes
    cautions: list[str]
    other_files: tuple[str, ...]  # see `ModelInfo`
    snapshot: Snapshot | None = None
