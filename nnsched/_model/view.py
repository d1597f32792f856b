"""What the planner may ask of a model, whatever its format. Nodes go by their position in `graph`."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnsched._graph import Control, Format, Graph, Header, Operation, Shape, ValueInfo, format_shape
from nnsched._model import arithmetic
from nnsched._options import Hazard, Level
from nnsched.driver import PreparedStep, StepModel

AskTypes = Callable[[StepModel, Level], Sequence[np.dtype[Any]]]
AtHome = Callable[[StepModel], PreparedStep]  # prepares it on its format's home engine, or raises
_BASIC_TYPES = {"float32", "int32", "int64", "uint8"}
# In multiplications. Operations that only pass over memory manage far fewer elements a second than a matrix product.
WORK_PER_ELEMENT = 8


class Need(NamedTuple):
    """Why a driver must be of some level. `feature` is one of a few phrases. `detail` names the value."""

    level: Level
    feature: str
    detail: str = ""


NOTHING = Need(Level.L1, "fixed shapes and basic types")


def needs_of_value(info: ValueInfo) -> Iterator[Need]:
    if not info.is_numeric:
        yield Need(Level.L5, "strings" if info.kind == "tensor" else f"{info.kind}s", repr(info.name))
        return
    if info.fixed_shape is None:
        yield Need(Level.L3, "shapes that are not fixed", f"{info.name!r} has {format_shape(info.shape)}")
    if info.dtype.name not in _BASIC_TYPES:
        yield Need(Level.L3, f"the type {info.dtype}", repr(info.name))


@dataclasses.dataclass(frozen=True)
class Opened:
    """`models` has the graph of each of `control.bodies`. `constants` are the operation's inputs that are weights."""

    control: Control
    models: Sequence["View"]
    constants: dict[str, NDArray[Any]]


class Cutter(abc.ABC):
    """Cuts some of a model's nodes out as a model of their own, in the same format."""

    @abc.abstractmethod
    def can_cut_at(self, names: Sequence[str]) -> bool:
        """Whether the types of these values are known."""

    @abc.abstractmethod
    def cut(self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> StepModel:
        """The nodes at `positions`, with the weights that they read and no others. Raises `UnsupportedError`."""

    @abc.abstractmethod
    def likeness(self, position: int) -> Hashable:
        """Equal for operations that an engine will judge alike."""

    def opsets_of(self, position: int) -> dict[str, int]:
        """Those that a step with this node needs."""
        return {}


class View(abc.ABC):
    format: ClassVar[Format]
    is_whole = False  # whether it is one operation, whatever is inside
    graph: Graph
    metadata: dict[str, str]
    header = Header()
    notes: Mapping[int, str] = {}  # by node: a rule that it breaks, which the home engine does not mind
    # As in a plan.
    variables: Mapping[str, str] = {}
    defaults: Mapping[str, NDArray[Any]] = {}
    overridable: tuple[str, ...] = ()

    @abc.abstractmethod
    def inputs(self) -> tuple[ValueInfo, ...]: ...

    @abc.abstractmethod
    def outputs(self) -> tuple[ValueInfo, ...]: ...

    @abc.abstractmethod
    def cutter(self, weights: memoryview, ceiling: int | None = None) -> Cutter:
        """`weights` is the model file, and `ceiling` the newest standard opset that the steps' device knows."""

    @abc.abstractmethod
    def listed(self, position: int) -> list[Operation]:
        """All that a driver would find in a node."""

    @abc.abstractmethod
    def needs(self, position: int) -> list[Need]:
        """Those of a node, through all that is inside it."""

    def highest_need(self, position: int) -> Need:
        return max(self.needs(position), key=lambda need: need.level, default=NOTHING)

    def lowest_opsets(self) -> dict[str, tuple[int, str]]:
        """For each domain, the lowest version that keeps the model's meaning, and the operation that forces it."""
        return {}

    @abc.abstractmethod
    def estimate_work(self, shapes: Mapping[str, Shape]) -> list[float]:
        """For each node, in multiplications, with inputs of these shapes. A size that stays unknown counts as 1."""

    @abc.abstractmethod
    def kind_of_work(self, position: int) -> str:
        """What a device's declared figures go by: `CONTROL_FLOW`, or the type of the first input."""

    @abc.abstractmethod
    def has_loop(self, positions: Iterable[int]) -> bool: ...

    @abc.abstractmethod
    def primitives(self) -> Sequence[arithmetic.Primitive]:
        """Those of all nodes, producers first. The values of `graph` go by their names."""

    def leaves_state(self, positions: Iterable[int]) -> bool:
        """Whether running these would change what the engine gives the next time."""
        return False

    def hazards(self, position: int) -> frozenset[Hazard]:
        return self._hazards.get(position, frozenset())

    @functools.cached_property
    def tolerances(self) -> dict[str, float]:
        """By name, the outputs that may be further from the home engine's than usual, and by how much."""
        return arithmetic.find_tolerances(self.primitives(), self.graph.outputs)

    @functools.cached_property
    def _hazards(self) -> dict[int, frozenset[Hazard]]:
        return arithmetic.find_hazards(self.primitives(), self.graph.inputs)

    @abc.abstractmethod
    def values_by_rows(self, *, reduced_precision: bool) -> set[str]:
        """The values whose first axis is the batch. Raises unless all inputs and outputs are among them."""

    def learn_types(self, weights: memoryview, ask: AskTypes) -> None:  # noqa: B027
        """Fill in the types that the file leaves open, by asking the engines."""

    def can_open(self, position: int) -> bool:
        """Whether the runtime could steer this node itself."""
        return False

    def open(self, position: int, weights: memoryview) -> Opened:
        """For a node that it `can_open`. Raises `UnsupportedError` if a type is unknown."""
        raise NotImplementedError
