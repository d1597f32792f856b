"""A plan as the scheduler sees it: its steps, and the ways in which each can be run."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnsched._errors import Error
from nnsched._scheduling.budget import Budget

if TYPE_CHECKING:
    from nnsched._scheduling.flows import Claim
    from nnsched._scheduling.state import Route


@dataclasses.dataclass(eq=False, slots=True)
class Holders:
    """The workers that hold a variant's steps, as `WorkersChanged` last gave them. Only the scheduler changes it."""

    step_set: int  # the number by which those workers know the steps, which is their `WorkerGroup`'s
    workers: tuple[int, ...] = ()
    home: int | None = None
    can_grow: bool = False
    failure: Error | None = None
    is_asked: bool = False  # `NeedWorker` has been given, and not yet answered
    waiting: dict["Claim", None] = dataclasses.field(default_factory=dict)  # for a free worker
    missed: float = 0.0  # the seconds of recent jobs that ran at another width for want of a worker here
    missed_at: float = 0.0


@dataclasses.dataclass(eq=False, slots=True)
class Variant:
    """One way to run a step: on this device, at this width."""

    device: str
    budgets: tuple[Budget, ...]  # a job takes its threads from each: the device's own, then those that include that
    holders: Holders
    threads: int = 1
    home: int | None = None  # the lane that has its device buffers, if it can have any
    pausable: bool = False
    is_guest: bool = False  # not the format's own engine, so another is asked if it rejects a request's data
    may_repeat: bool = True  # or else a job that has started is its request's only try
    declared_time: float = 1.0  # what its driver says of the device's speed
    runs: int = 0
    last_run: float = 0.0


Widths = tuple[Variant, ...]  # those of one step on one device, widest first


def has_workers(widths: Widths) -> bool:
    return any([variant.holders.workers for variant in widths])


@dataclasses.dataclass(eq=False, slots=True)
class StepNeeds:
    """`first` is the variant that was compiled. `devices` has the widths on its device, and then those on each replica.

    A step with `bodies` needs no device. It runs the steps of one body or another, as often as it is steered to. Those
    are `nested`, come before it, and do not have it among their `successors`.
    """

    first: Variant | None = None
    devices: list[Widths] = dataclasses.field(default_factory=list)
    waits: int = 0  # for how many other steps
    successors: tuple[int, ...] = ()
    max_rows: int = 1
    bodies: tuple[tuple[int, ...], ...] = ()
    nested: bool = False
    loops: bool = False

    def can_promise(self, widths: Widths) -> bool:
        """A replica may have gone, or lost its workers. Those of the first device are always replaced."""
        return widths is self.devices[0] or (widths in self.devices and has_workers(widths))

    @property
    def is_offline(self) -> bool:
        return self.first is not None and self.first.holders.failure is not None


class ScheduledPlan:
    """Its steps come each after those that it waits for.

    One that `leans_narrow` takes more threads only to be in time. The requests of a batch may differ along the `padded`
    axes. Each of those is a list of places in a request's shapes: the index of a shape, and a position in it.
    """

    def __init__(
        self,
        steps: tuple[StepNeeds, ...],
        *,
        leans_narrow: bool = False,
        padded: Sequence[Sequence[tuple[int, int]]] = (),
    ) -> None:
        self.steps, self.leans_narrow, self.padded = steps, leans_narrow, padded
        self.may_spread = False  # whether `NeedReplica` is of any use
        self.is_retired = False
        self.routes: weakref.WeakSet[Route] = weakref.WeakSet()
        # While its model is not loaded: the least that a load has been measured to take, and when this one began.
        self.load_takes, self.load_began = 0.0, math.inf
        self.loaded_at = -math.inf  # infinity while it is not
        self.waits = [needs.waits for needs in steps]
        # The steps that are ready as soon as an execution is released.
        self.entries = [step for step, needs in enumerate(steps) if not needs.waits and not needs.nested]
        # For each nested step, the step whose body it is in.
        self.owners = {inner: step for step, needs in enumerate(steps) for body in needs.bodies for inner in body}
        # The steps that every execution runs on a device.
        self.certain = [step for step, needs in enumerate(steps) if not needs.nested and not needs.bodies]
        self.length = len(steps) - len(self.owners)  # how many have to finish for an execution to end
        self.latest: dict[int, float] = {}  # the seconds of each step's last job, whatever its size
        self.total = 0.0  # the seconds of all the jobs that have finished
