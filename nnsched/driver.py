"""The contract that a driver implements.

A driver is a subclass of `Driver`. It imports nothing from nnsched but this module. Every driver implements
`Driver.describe` and `PreparedStep.execute`. One that runs operations of ONNX or TFLite adds
`Driver.supported_operations` and `Driver.prepare`. One with a format of its own adds `Driver.recognise` and
`Driver.load`. A driver may do both, and the other methods are optional.

**Naming it.** There are three ways to give a driver to `Device`:

- `Device("acme")` finds it in the entry-point group `nnsched.drivers`.
- `Device(AcmeDriver)` takes a class from any module, script, notebook or function. If workers cannot import the class,
  it is pickled with the globals that it uses.
- `Device("acme:AcmeDriver")` has only the workers import it, from `sys.path` or the current folder.

The cache keeps what an installed driver has compiled until its `Description.version` changes. For any other driver, it
also notices changes to its code, and to the files that it has imported by the end of `__init__`.

**Where it runs.** The runtime makes an instance once as it starts, in each worker that runs the device's steps, and in
a helper process that asks what it supports. A GPU or an exclusive device is asked in a worker instead, which saves
opening it again. None of these processes prints to a terminal. The device's options are the keyword arguments of
`__init__`. They must be plain data, except that a `Fence` or a `Gate` arrives as its file descriptor.

**What is checked.** The runtime checks everything that a driver returns: its description, the length of its answers,
the types and shapes of its outputs, and its timings. A breach counts as a fault of the device, and the result is not
used.
"""

import abc
import functools
import importlib.metadata
import math
import mmap
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, ClassVar, Literal, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from nnsched._errors import DeviceLostError, InvalidRequestError, UnsupportedError
from nnsched._graph import FUNCTION, Format, Operation, ValueInfo, WholeFormat
from nnsched._options import Hazard, Level, Preference, Priority

__all__ = [
    "FUNCTION",
    "Buffer",
    "CacheFiles",
    "Capabilities",
    "Description",
    "DeviceLostError",
    "Driver",
    "Hazard",
    "InvalidRequestError",
    "Level",
    "LoadedModel",
    "Model",
    "Operation",
    "Performance",
    "Preference",
    "PrepareOptions",
    "PreparedStep",
    "Priority",
    "StepModel",
    "UnsupportedError",
    "ValueInfo",
    "WholeFormat",
    "WholeModel",
    "find_driver",
]

# What `compile` makes of PyTorch's objects. They are no part of the contract.
TORCH_PROGRAM = WholeFormat(name="pt2", title="a PyTorch exported program")
TORCH_MODULE = WholeFormat(name="torch-module", title="a PyTorch module")

_GROUP = "nnsched.drivers"
# The options of a program's session that a worker applies, by the start of their names. They choose optimisations and
# kernels. Any other might write a file, or outlast the session in its process, as `set_denormal_as_zero` does.
_OF_ARITHMETIC = (
    *("graph_optimization_level", "use_deterministic_compute", "mlas.", "session.x64quantprecision"),
    *("optimization.enable_", "optimization.disable_", "session.disable_aot_function_inlining"),
    *("session.disable_prepacking", "session.disable_quant_qdq", "session.disable_qdq_", "session.qdq"),
    *("session.disable_double_qdq_remover", "session.enable_quant_qdq_cleanup", "session.strict_shape_type_inference"),
)


class Performance(msgspec.Struct, frozen=True, kw_only=True):
    """The time and the power for one kind of work, on the scale of `Capabilities`."""

    time: float = 1.0
    power: float = 1.0


class Capabilities(msgspec.Struct, frozen=True, kw_only=True):
    """How fast and how frugal a device claims to be. The planner goes by this until it has measured something.

    `time` and `power` are relative to ONNX Runtime on the CPU, which has 1 for both. Lower is better. A device whose
    time is 100 or more is a last resort: it gets only what no other device can run.

    Three fields give other figures for some kinds of work: `by_type` for operations by the type of their first input,
    such as "float16"; `reduced_precision` for float32 in a model that allows it; and `control_flow`.

    Set `steady` to false if a trial run would hang or give a misleading time. While such a device is allowed, no plan
    is measured, and the device is checked against the home engine in the background, on a real request.
    """

    time: float = 1.0
    power: float = 1.0
    steady: bool = True
    by_type: dict[str, Performance] = {}
    reduced_precision: Performance | None = None
    control_flow: Performance | None = None

    @property
    def is_last_resort(self) -> bool:
        """Whether its time is 100 or more."""
        return self.time >= 100


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What a device says of itself.

    `version` is part of the cache's keys, so change it whenever compiled steps or their files would change.

    `type` decides which workers the device gets. In a server, each program has its own.

    - "cpu": one or more for each model. They share the core budget, and may be paused by a signal at any moment.
    - "gpu": up to one for each priority. They may be paused too, and take no cores from the budget.
    - "accelerator" and "other": one, and another while plans are measured. They are never paused, and take no cores.

    `level` limits the operations that the driver is shown, and the parts of this contract that the runtime uses. Each
    level adds to the one before:

    - L1: fixed shapes of float32, int32, int64 and uint8.
    - L2: the driver gets `PrepareOptions.preference` and `reduced_precision`.
    - L3: unknown sizes and ranks, other numeric types and bool, per-channel quantisation, other domains, and TFLite's
      sparse weights. The runtime uses `infer_types`, `timing` and cache files.
    - L4: int8 quantised per tensor, and If, Loop and Scan over fixed shapes. The driver gets `priority` and `deadline`,
      and the runtime uses `abort` and `allocate`.
    - L5: control flow over values that change size; strings, sequences, maps and optionals.

    `opsets` has the newest version that it knows of each domain, with "" for standard ONNX. It is shown no operation
    that needs a newer one; the plan then says "too new for" the device. `extensions` names the other operation domains
    that it knows.

    `formats` lists the models that it takes: "onnx", "tflite", "ort" for ONNX Runtime's own, or a `WholeFormat`.
    `cautions` are faults of its installation, which a runtime gives as warnings when it starts.

    `tolerance` is for a device that computes with fewer bits than a model asks for, such as float16 or int8. It is the
    error to expect in an output, as a fraction of that output's largest value. Every operation then counts as inexact,
    so the device gets what an exact one can run only if the caller allows `reduced_precision`, or insists on it.

    The last three fields are only for a device that is not a CPU:

    - `hardware` names its card, by the PCI address if it has one, as in "0000:01:00.0". Devices that give the same name
      take turns, even if their drivers differ.
    - `exclusive` means that only one process at a time can open it. A single worker then does all its work and is
      never paused, and a replacement starts only after that worker has gone.
    - `memory` is how many bytes of its own memory models may take. Idle models are unloaded to stay within that. See
      `PreparedStep.memory`.
    """

    version: str
    type: Literal["cpu", "gpu", "accelerator", "other"] = "cpu"
    level: Level = Level.L1
    capabilities: Capabilities = Capabilities()
    extensions: tuple[str, ...] = ()
    opsets: dict[str, int] = {}
    formats: tuple[Format | WholeFormat, ...] = ("onnx",)
    cautions: tuple[str, ...] = ()
    hardware: str | None = None
    exclusive: bool = False
    tolerance: float | None = None
    memory: int | None = None


class PrepareOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How to compile a step. `threads` is the most that the engine should use.

    After `deadline`, on `time.monotonic()`, nobody waits for the step any more, so a driver may give up.

    `session` is no part of the contract, and may change in any release. With it nnsched gives its own driver for ONNX
    Runtime the options of a program's session. Any other driver gets None.
    """

    threads: int = 1
    preference: Preference = Preference.LATENCY
    priority: Priority = Priority.MEDIUM
    reduced_precision: bool = False
    deadline: float = math.inf
    session: str | None = None


class StepModel(msgspec.Struct, frozen=True, kw_only=True):
    """A piece of a model, complete in itself.

    `graph` is a serialised ONNX model with no local functions. Its large initializers are external data at the
    location `WEIGHTS`, whose bytes are `weights`: a read-only mapping that all workers share. An engine may point
    into it for as long as the driver keeps a reference.

    Where `format` is "tflite", `graph` is a TFLite model with its weights inside, and with no signature. A variable
    tensor is both an input and an output of it. Where `format` is "ort", `graph` is the whole file.
    """

    WEIGHTS: ClassVar[str] = "weights"

    graph: bytes
    weights: memoryview
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    format: Format = "onnx"


class WholeModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model in one of the driver's own formats. `companions` has the paths of its other files, by their suffixes.

    These are copies that never change, and that all workers share. Their paths have no suffix, and hold for as long
    as the loaded model does.

    `shapes` are the sizes that the caller wants some inputs to have, with None for a free axis. A driver may ignore
    them, and the runtime then refuses any that the model cannot take.

    `streams` is no part of the contract: the descriptors of the standard output and error of a function's program.
    """

    format: WholeFormat
    path: str
    companions: dict[str, str] = {}
    shapes: dict[str, tuple[int | None, ...]] = {}
    streams: tuple[int, ...] = ()

    def mapped(self, companion: str | None = None) -> memoryview:
        """The content of the file, or of one companion. It costs no memory of the worker's own until it is written."""
        with open(self.companions[companion] if companion else self.path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if file.peek(1) else bytearray())


class Model(Protocol):
    """The operations that a device is asked about, and two ways to put the question to an engine."""

    @property
    def format(self) -> Format:
        """One of those that the driver declares."""

    @property
    def operations(self) -> Sequence[Operation]:
        """The operations, producers first.

        One with subgraphs is followed by those inside it, and a function's call is replaced by them. In TFLite,
        those that decode its weights come before it. They all have its `index`, and it goes to a device only if all
        are supported.
        """

    @property
    def hazards(self) -> Sequence[frozenset[Hazard]]:
        """For each of `operations`, what engines may differ in. Arithmetic on sizes alone has no hazard."""

    def whole(self) -> StepModel | None:
        """All the operations as one step, or None if the type of a value that enters or leaves it is unknown."""

    def probe(self, accepts: Callable[[StepModel], bool]) -> list[bool]:
        """Ask `accepts` about each operation as a step of its own, once for all those that are alike.

        An operation with a value of unknown type cannot be made a step, and counts as declined.
        """


class PreparedStep(abc.ABC):
    """A step compiled for one device. It runs one request at a time.

    An engine that is interrupted may be left half updated, and then give the next request a wrong result. So after an
    `abort`, or an exception from `execute`, the step is dropped and prepared again. Set `survives_errors` to spare it
    that, if neither leaves a trace.
    """

    survives_errors: bool = False

    @abc.abstractmethod
    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """Run once, and return a value for each output, in the step's order.

        Tensors in `inputs` are contiguous, of the declared type, and must not be written. Sequences are lists, maps
        are dicts, and an empty optional is None.

        `outputs` offers memory, in the shape that each output is expected to have, or None. Fill an offer and
        return that same array to save a copy, or return any other array. For an output without a fixed shape the
        offer is a guess, so use it only if the engine checks it: after an exception the step runs again with none.

        An input or an offer may also be a `Buffer`, if `Driver.allocate` gives any.

        Raise `DeviceLostError` if the device is at fault, and `MemoryError` if the engine cannot allocate. Any other
        exception blames the request's data. A worker that uses no processor time for 10 seconds, or 30 if the device
        is not a CPU, counts as hung: wake up in a long wait.
        """

    def timing(self) -> float | None:
        """Optional, from L3: the seconds that the latest `execute` spent on the hardware itself."""
        return None

    def memory(self) -> int | None:
        """Optional: the bytes of its device's own memory that it holds. With None, the size of its files counts.

        The step must free that memory when its last reference is dropped.
        """
        return None

    def trim(self) -> None:  # noqa: B027
        """Optional: give back the working memory of earlier runs. Called when the worker has been idle for a while."""

    def abort(self) -> None:  # noqa: B027
        """Optional, from L4: make a running `execute` end soon.

        Called from another thread, repeatedly, from just before `execute` starts until just after it ends.
        """


class LoadedModel(PreparedStep):
    """A whole model, ready to run. Set `inputs` and `outputs` to tensors, in the order that `execute` has them.

    Set `keeps_state` if one run can affect the next, or has any other side effect. The model is then loaded only once,
    or as many times as the caller's `replicas`. It is not loaded again after an exception or an `abort`, and a run that
    has started is never repeated.

    Set `threads` if it always uses that many, whatever its options say.

    Loading is slow, so a run whose request has ended is given time to finish before its worker is killed: twice its
    usual length, and then as long as the model took to load.
    """

    inputs: Sequence[ValueInfo]
    outputs: Sequence[ValueInfo]
    metadata: Mapping[str, str] = {}
    keeps_state: bool = False
    threads: int | None = None


class CacheFiles(msgspec.Struct, frozen=True, kw_only=True):
    """Open descriptors of the files that hold one compiled step: its code in `model`, its constants in `data`.

    They are closed after the call. A mapping of one stays valid and unchanged, and all workers share its pages.
    `inputs` and `outputs` are those of the step.
    """

    model: tuple[int, ...] = ()
    data: tuple[int, ...] = ()
    inputs: tuple[ValueInfo, ...] = ()
    outputs: tuple[ValueInfo, ...] = ()


class Buffer(Protocol):
    """Room for a tensor in a device's own memory. `read` and `write` may be called while another is in `execute`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the tensor written last, by `write` or by a step."""

    def read(self) -> NDArray[Any]:
        """Copy the tensor out."""

    def write(self, array: NDArray[Any]) -> None:
        """Copy a tensor in. It has no more elements than were allocated."""


class Driver(abc.ABC):
    """Code that runs steps on one kind of device.

    Open the device and start any threads in `__init__`, not on import: see `preload`. Raise `InvalidRequestError` from
    `__init__` for a bad option.
    """

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        """The real devices to use by default, as name → options. With none, a user must ask for the driver."""
        return {}

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Optional: import what `__init__` and `prepare` would import late. Start no thread, and open no device.

        Workers are forked from a process that has imported the driver and called this, so they start at once and share
        those pages. If that process has more than one thread by then, each worker imports the driver for itself.
        """

    @abc.abstractmethod
    def describe(self) -> Description:
        """Say what this device is. The answer must be the same in every call and every process."""

    def status(self) -> Literal["available", "offline"]:
        """Optional: asked when a worker starts, and after a fault. An offline one is ended, and tried again later."""
        return "available"

    @classmethod
    def recognise(cls, file: BinaryIO) -> WholeFormat | None:
        """Say which of the driver's own formats a file is in, if any. It is not ONNX or TFLite, and may be rubbish.

        Read no more than it takes to tell. Run nothing that is in the file, and open no device. Do not raise, even if
        the file is empty or damaged.
        """
        return None

    def load(self, model: WholeModel, options: PrepareOptions) -> LoadedModel:
        """Load a model of a format that `describe` declares. If this raises, the device holds nothing for it.

        Raise `DeviceLostError` if the device is at fault, `UnsupportedError` if it cannot run this model, and
        `MemoryError` if the engine cannot allocate. Any other exception blames the file.

        It may be called while another thread is in `execute` of another model.
        """
        raise NotImplementedError(f"{type(self).__name__} declares the format {model.format.name!r}, but has no `load`")

    def supported_operations(self, model: Model) -> Sequence[bool]:
        """Say, for each of `model.operations`, whether `prepare` would take it."""
        return [False] * len(model.operations)

    def inexact_operations(self, model: Model) -> Sequence[str | None]:
        """Optional: for each of `model.operations`, how this engine is known to compute it differently, or None.

        The comparison is with the format's home engine: ONNX Runtime on the CPU, or LiteRT. Answer with one of the
        operation's `model.hazards`, or with a few words of your own. The device gets such an operation only if the
        caller insists, or if no other device can run it.
        """
        return [None] * len(model.operations)

    def prepare(self, model: StepModel, options: PrepareOptions) -> PreparedStep:
        """Compile one step. If this raises, the device holds nothing for it.

        It may be called while another thread is in `execute` of another step.
        """
        raise NotImplementedError(f"{type(self).__name__} supports operations, but has no `prepare`")

    def infer_types(self, model: StepModel) -> Sequence[np.dtype[Any]] | None:
        """Optional, from L3: the element types of the results of one operation that ONNX does not define.

        The outputs of `model.graph` have no types, and `model.outputs` is empty. None means "unknown".
        """
        return None

    def cache_files_needed(self) -> tuple[int, int]:
        """Optional, from L3: how many model files and data files hold one compiled step.

        One worker fills them in `prepare_to_cache`. Every worker, in this process and in later ones, then calls
        `prepare_from_cache` with nothing but those files. Map them rather than read them, so that workers share one
        copy.
        """
        return 0, 0

    def prepare_to_cache(self, model: StepModel, options: PrepareOptions, files: CacheFiles) -> None:  # noqa: B027
        """Optional, from L3: compile one step into the empty `files`. If all stay empty, `prepare` is used instead."""

    def prepare_from_cache(self, files: CacheFiles, options: PrepareOptions) -> PreparedStep | None:
        """Optional, from L3: the step that was saved in `files`, or None if they cannot be used.

        The runtime has checked that they are unaltered, and from this device, driver version and hardware.
        """
        return None

    def allocate(self, value: ValueInfo) -> Buffer | None:
        """Optional, from L4: device memory as large as `value`, or None to leave it in shared memory.

        It is freed with its last reference. A CPU device is not asked, since shared memory is its own.
        """
        return None


def installed_drivers() -> list[str]:
    """The names of the installed drivers, whether or not their engines are."""
    return sorted(importlib.metadata.entry_points(group=_GROUP).names)


def find_driver(name: str) -> type[Driver]:
    """Import a driver, and with it its engine. Raises `UnsupportedError` if either is not installed.

    `name` is that of an entry point, or "module:Class".
    """
    return _load_driver(name, lambda: pkgutil.resolve_name(name)) if ":" in name else _import_driver(name)


def _load_driver(name: str, load: Callable[[], object]) -> type[Driver]:
    try:
        loaded = load()
    except (Exception, SystemExit) as error:  # a script that is imported may read its command line, and exit
        raise UnsupportedError(f"driver {name!r} cannot be imported: {type(error).__name__}: {error}") from error
    return _check_driver(loaded, repr(name))


def _check_driver(given: object, title: str) -> type[Driver]:
    if not (isinstance(given, type) and issubclass(given, Driver)):
        advice = "; give its class, and the options by keyword" if isinstance(given, Driver) else ""
        raise InvalidRequestError(f"{title} is neither a driver's name nor a subclass of nnsched.driver.Driver{advice}")
    if given.__abstractmethods__:
        raise InvalidRequestError(f"driver {title} lacks {', '.join(sorted(given.__abstractmethods__))}")
    return given


@functools.cache  # so that each child inherits the answer, which takes reading a file of every package
def _entry_points(path: tuple[str, ...]) -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points(group=_GROUP)


@functools.cache
def _import_driver(name: str) -> type[Driver]:
    entries = _entry_points(tuple(sys.path))
    if name not in entries.names:
        raise UnsupportedError(f"no driver is named {name!r}; installed: {', '.join(installed_drivers())}")
    entry = entries[name]
    try:
        driver: type[Driver] = entry.load()
    except ImportError as error:
        advice = ""
        if entry.dist and name in entry.dist.metadata.get_all("Provides-Extra", []):
            advice = f"; install the extra {name!r} of {entry.dist.name}"
        raise UnsupportedError(f"driver {name!r} cannot load its engine ({error}){advice}") from error
    return driver


def _check_session_options(names: Iterable[str]) -> None:
    """Raises `UnsupportedError` unless a worker may apply all these options of a `PrepareOptions.session`."""
    for name in names:
        if not name.startswith(_OF_ARITHMETIC):
            raise UnsupportedError(f"a worker cannot honour the session's option {name!r}")


def _engine_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those by which ONNX Runtime may choose other kernels."""
    harmless = "ORT_DISABLE_TELEMETRY", "ORT_WEBGPU_", "ORT_LOG", "ORT_INTRA_OP_", "ORT_INTER_OP_", "ORT_LOAD_CONFIG_"
    return {name: value for name, value in environment.items() if name[:4] == "ORT_" and not name.startswith(harmless)}
