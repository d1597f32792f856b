"""A plan: the steps that a model has been cut into, and where each runs."""

import enum
from collections.abc import Iterable

import msgspec

from nnsched._graph import Control, Format, Header, Operation, Shape, ValueInfo, WholeFormat
from nnsched._planning.padding import Padding

Bars = frozenset[tuple[str, int, str]]  # operations, by subgraph and index, each with a device to keep off


class Reason(enum.Enum):
    """Why an operation is on its device, where no other device's lack explains it."""

    PINNED = "placement"
    DECLARED = "best declared device"
    MEASURED = "fastest measured"
    KEPT = "as before"
    REPLICA = "replica"


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """One with `control` has no device, since the runtime steers it. It comes just after the steps of its `bodies`."""

    device: str
    operations: tuple[Operation, ...]
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    subgraph: str = ""
    loops: bool = False
    is_single_use: bool = False  # a run leaves state in the engine, so it is prepared again after each
    is_at_home: bool = False  # its engine says what is right, even about a shape that was inferred otherwise
    is_seeded: bool = False  # it draws random numbers from a sequence, which its worker keeps
    keeps_state: bool = False  # or has side effects, so no run of it may be repeated
    may_build: bool = False  # its engine may do its compiling in the first run of each size

    # Where its graph lies in the model file, and how it is to be prepared.
    offset: int = 0
    length: int = 0
    format: Format | WholeFormat = "onnx"
    threads: int = 1
    has_one_width: bool = False
    batches: bool = False  # all its values have the batch as their first axis
    padding: Padding | None = None  # for the requests of a batch
    token: bytes | None = None
    files: tuple[int, int] = (0, 0)  # how many its driver caches it in

    reasons: tuple[Reason, ...] = ()
    obstacles: tuple[str, ...] = ()  # what kept its operations off a better device
    inexact: tuple[tuple[Operation, str], ...] = ()  # those that its device computes otherwise, each with what differs
    is_guest: bool = False  # the home engine could run it, and so has the last word on a request's data
    masks: tuple[str, ...] = ()  # of a guest: the inputs that other steps give, which may rightly hold minus infinity

    control: Control | None = None
    bodies: tuple[tuple[int, ...], ...] = ()  # the steps directly in each
    constants: dict[str, tuple[bytes, str, Shape]] = {}  # inputs of `control`: their bytes, dtype and shape


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """`steps` has each after those that it reads from. A step goes by its position there.

    `name` is only for people: two plans for one model may have the same.
    """

    name: str
    steps: list[Step] = []
    inputs: tuple[ValueInfo, ...] = ()
    outputs: tuple[ValueInfo, ...] = ()
    output_values: dict[str, str] = {}  # the value that each output is
    metadata: dict[str, str] = {}
    header: Header = Header()
    variables: dict[str, str] = {}  # the model's own state, made an input, with the output that has its next value
    defaults: dict[str, tuple[bytes, str, Shape]] = {}  # for those, and for the inputs that a request may leave out
    overridable: tuple[str, ...] = ()  # the file's inputs that have a default, and were made constants
    padding: Padding | None = None  # as the compile has tested it
    movable: bool = False  # some operation is not pinned
    tolerances: dict[str, float] = {}  # by output, where engines may differ by more than usual
    is_presumed: bool = False  # its one device was not asked whether it supports the model
    faults: dict[str, str] = {}  # why some devices could not say what they support
    lack: str = ""  # for a replica: why the first step that has not moved to its device could not

    @property
    def devices(self) -> set[str]:
        return {step.device for step in self.steps if step.device}

    @property
    def guests(self) -> set[str]:
        """The devices that have to agree with the home engine."""
        return {step.device for step in self.steps if step.is_guest}

    def to_prepare(self) -> list[int]:
        """The steps that devices run; of a replica, only those that have moved."""
        moved = [number for number, step in enumerate(self.steps) if Reason.REPLICA in step.reasons]
        return moved or [number for number, step in enumerate(self.steps) if step.device]

    def is_cut_like(self, other: "Plan") -> bool:
        def edges(plan: Plan) -> list[object]:
            return [
                (step.bodies, step.batches, [info.name for info in (*step.inputs, *step.outputs)])
                for step in plan.steps
            ]

        return edges(self) == edges(other)

    def padded_axes(self) -> list[list[tuple[int, int]]]:
        """Those along which the requests of a batch may differ. A place of one is an input's index and a position."""
        indices = {info.name: index for index, info in enumerate(self.inputs)}
        axes = [axis for step in self.steps if step.padding for axis in step.padding.axes]
        return [[(indices[name], position) for name, position in axis.inputs] for axis in axes]

    def steps_on(self, device: str) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.device == device]

    def producers(self) -> dict[str, int]:
        """The step that gives each value."""
        return {info.name: number for number, step in enumerate(self.steps) for info in step.outputs}

    def inferred_outputs(self) -> dict[str, ValueInfo]:
        """As the steps will give them. Exporters declare sizes that hold only for the example that they traced."""
        infos = {info.name: info for step in self.steps for info in step.outputs}
        return {name: msgspec.structs.replace(infos[value], name=name) for name, value in self.output_values.items()}

    def predecessors(self) -> list[tuple[int, ...]]:
        """What a body captures is there before it starts, so only the steps of one graph wait for each other."""
        producers, found = self.producers(), []
        for step in self.steps:
            earlier = {producers[info.name] for info in step.inputs if info.name in producers}
            found.append(tuple(sorted(number for number in earlier if self.steps[number].subgraph == step.subgraph)))
        return found

    def places(self, numbers: Iterable[int] | None = None) -> Bars:
        """Where each operation of these steps runs, or of all."""
        steps = self.steps if numbers is None else [self.steps[number] for number in numbers]
        return frozenset(
            (step.subgraph, operation.index, step.device)
            for step in steps
            if step.device
            for operation in step.operations
        )


class Trial(msgspec.Struct, frozen=True):
    """How one plan fared when it was measured."""

    name: str
    seconds: float | None
    verdict: str


class WrongPlan(msgspec.Struct, frozen=True, kw_only=True):
    """A plan that disagreed with the home engine. It `is_dropped` unless there was no other."""

    name: str
    devices: list[str]
    complaint: str
    is_dropped: bool

    def caution(self, model: str) -> str:
        outcome = "and was dropped" if self.is_dropped else "but there is no other"
        return f"for {model}, the plan {self.name!r} {self.complaint}, {outcome}"


class Choice(msgspec.Struct, frozen=True, kw_only=True):
    """The plan that a model is to run on, and why."""

    plan: Plan
    basis: str
    trials: list[Trial] = []
    wrong: list[WrongPlan] = []
    is_lasting: bool = True  # it may be cached
    awaits_evidence: bool = False  # a request may yet show that another device agrees with the home engine
