"""What passes between the public objects and the runtime behind a connection: plain data, and numbers for things."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import msgspec

from nnsched._errors import Error
from nnsched._graph import Header, LoadOptions, Operation, Shape, ValueInfo
from nnsched._memory.values import Inline, Value
from nnsched._options import Keep, Level
from nnsched._os.descriptors import Descriptor, HasDescriptor
from nnsched._planning.padding import Filler
from nnsched._planning.report import PlanReport
from nnsched._planning.setup import DeviceConfig
from nnsched._terms import Terms
from nnsched._text import printable
from nnsched._timing import Timing
from nnsched.driver import Capabilities, PrepareOptions

# Unique in the process, so that a fence of one runtime's execution is never taken for another's.
execution_numbers = itertools.count()

Home = tuple[str, int]  # a device and one of its lanes, whose worker can hold device buffers
Role = tuple[int, bool, str]  # of a device buffer: a model's number, whether it is an output, and its name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`devices` has each with the descriptors among its options, or is None for all that the drivers find."""

    devices: Sequence[tuple[DeviceConfig, Sequence[HasDescriptor]]] | None
    cache_folder: bytes | None
    cache_limit: int
    memory_limit: int
    min_share: float
    model_memory: int
    unload_after: float


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """A snapshot of one device, from `Runtime.devices`.

    The fields that are not listed here are what its driver declares. See `nnsched.driver.Description`.

    Attributes:
        driver: The name of its driver.
        formats: The names of the formats that it takes.
        status: "available"; "restarting" after a fault; or "offline" after it has failed repeatedly, or while the
            server is away.
        pids: Its workers' processes. There are none while no model is loaded on it, and they change once the cache has
            been written after a compile.
    """

    driver: str
    version: str
    type: str
    level: Level
    capabilities: Capabilities
    extensions: tuple[str, ...]
    opsets: dict[str, int]
    formats: tuple[str, ...]
    status: Literal["available", "restarting", "offline"]
    pids: tuple[int, ...]
    cautions: tuple[str, ...] = ()
    hardware: str | None = None
    exclusive: bool = False
    tolerance: float | None = None
    memory: int | None = None


def companion_location(suffix: str) -> str:
    """It stands for the file that is named as the model is, but for that suffix. No ONNX model may name such a path."""
    return f"/{suffix}"


def path_of(location: str, model: str) -> str | None:
    """Where the model at that path has one of its other files. None if that would be outside its folder."""
    if re.fullmatch(r"/\.[^/]+", location):
        return os.path.splitext(model)[0] + location[1:]
    path = os.path.normpath(location)
    is_outside = os.path.isabs(path) or path.split(os.sep)[0] == os.pardir
    return None if is_outside else os.path.join(os.path.dirname(model), path)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """As another program has opened them. `external` is by location, or None if no more can be asked for."""

    model: Descriptor
    external: Mapping[str, Descriptor] | None


@dataclasses.dataclass(frozen=True)
class ModelData:
    """A model's path, its bytes or its files. A function also has the `streams` that it is to print to."""

    name: str
    content: str | bytes | bytearray | memoryview | ModelFiles
    options: LoadOptions
    streams: tuple[Descriptor, ...] = ()

    @property
    def where(self) -> str:
        """For errors."""
        if not isinstance(self.content, str):
            return self.name
        path = printable(os.fsencode(self.content).decode(errors="replace"))
        return path if self.name in path else f"{self.name} ({path})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """`devices` is None for all that are online."""

    devices: list[str] | None
    prepare: PrepareOptions
    max_batch: int
    must_batch: bool
    pad: dict[str, Filler]
    replicas: int | None
    samples: list[Mapping[str, Any]]
    token: bytes | None
    may_run_code: bool = True
    keep: Keep = Keep.WHILE_USED


# Gets a model's operations and the names of the allowed devices. Gives a device for some of the operations' indices.
AskPlacement = Callable[[list[Operation], list[str]], Awaitable[dict[int, str]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model that has been compiled. `cautions` is what its user should be warned of.

    `inferred` has the outputs again, as they will be rather than as they were declared. `variables` are neither among
    `inputs` nor `outputs`, but are passed like them. See `Plan` for those, and for the fields after them.
    """

    number: int
    name: str
    inputs: dict[str, ValueInfo]
    outputs: dict[str, ValueInfo]
    inferred: dict[str, ValueInfo]
    metadata: dict[str, str]
    header: Header
    plan: PlanReport
    cautions: list[str]
    variables: dict[str, str]
    defaults: Mapping[str, Any]  # each is a `Content`
    overridable: tuple[str, ...]
    has_unreachable_state: bool
    other_files: tuple[str, ...]  # the locations of its weights, for `path_of`


class DeviceValue:
    """Stands for a value in a device's own memory, which is freed with the last reference to this."""

    shape: Shape = ()


Content = Value | Inline | DeviceValue


class StreamHandle:
    """Stands for the values that a state carries, which are freed with the last reference to this."""


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """Where the caller wants an output: an array of its own, which it fills itself, or a device buffer."""

    shape: Shape | None  # None takes any size
    is_flat: bool = True  # a result may fill its first elements, rather than its leading corner
    home: Home | None = None  # if it is a buffer in a device's own memory

    def fits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        if self.is_flat:
            return math.prod(shape) <= math.prod(self.shape)
        return len(shape) == len(self.shape) and all(size <= most for size, most in zip(shape, self.shape, strict=True))


class Request(Terms):
    """One checked request. The runtime takes `inputs` over."""

    execution: int = 0
    inputs: dict[str, Content] = msgspec.field(default_factory=dict)
    producers: tuple[int, ...] = ()  # executions that it waits for, which have not ended
    pending: Mapping[str, tuple[int, str]] | None = None  # by input: one of those, and the name of its output
    fences: int = 0  # how many other things it waits for
    targets: Mapping[str, Target] | None = None
    replaces: int | None = None
    stream: StreamHandle | None = None  # it gives the other inputs, and keeps the outputs that feed them


class Success(msgspec.Struct, frozen=True):
    """`outputs` is by name, in no particular order."""

    outputs: Mapping[str, Content]
    timing: Timing


class ExecutionListener(Protocol):
    """Whoever submitted one request. It may be called from within `submit`."""

    def started(self) -> None:
        """It has left its model's queue. One that ends there gets no such call."""

    def ended(self, outcome: Success | Error) -> None:
        """Exactly once, and before any execution that waits for this one starts."""


class Listener(Protocol):
    """What a connection tells the public objects of all else."""

    def plan_changed(self, model: int, plan: PlanReport) -> None: ...
    def load_changed(self, model: int, is_loaded: bool) -> None: ...

    def connection_closed(self, error: Error) -> None:
        """Nothing more will be heard. Whatever has not ended is to end with this."""


class ClientListener(Listener, Protocol):
    """One whose runtime may be a server's."""

    def server_lost(self) -> None:
        """Its executions are about to end. The models stay open."""
