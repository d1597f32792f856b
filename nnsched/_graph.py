"""A model as the planner and the runtime see it, whatever its format."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from nnsched._options import Level
from nnsched._text import printable

Shape = tuple[int, ...]
Kind = Literal["tensor", "sequence", "map", "optional"]
Format = Literal["onnx", "tflite", "ort"]
FORMAT_NAMES = {"onnx": "ONNX", "tflite": "TFLite", "ort": "ORT-format"}
CONTROL_FLOW = "control flow"


class WholeFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A format that only its driver can read. `name` is a short word for it, and `title` is for messages.

    It `runs_code` unless nothing in such a file can make its loader run code of the file's choosing. A server takes one
    that does from its socket's programs only with `--allow-code`.

    `companions` are the suffixes of the files that belong to it: with ".bin", model.xml comes with model.bin.
    """

    name: str
    title: str
    runs_code: bool = True
    companions: tuple[str, ...] = ()


FUNCTION = WholeFormat(name="python", title="a Python function")


class ValueInfo(msgspec.Struct, frozen=True, gc=False):
    """What is known of an input or an output.

    Attributes:
        name: Its name in the model.
        dtype: The type of its elements. Strings have `object`.
        shape: For each axis a size, a symbolic name, or None. It is None if the number of axes is unknown.
        kind: "tensor", "sequence", "map" or "optional".
        scale: For a quantised tensor of a TFLite model, whose values stand for `scale * (value - zero_point)`. It is a
            tuple if each channel has its own.
        zero_point: See `scale`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    kind: Kind = "tensor"
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None

    @property
    def is_numeric(self) -> bool:
        """Whether this is a tensor of numbers or booleans."""
        return self.kind == "tensor" and self.dtype.kind != "O"

    @property
    def fixed_shape(self) -> Shape | None:
        """The shape, if every dimension is a known size."""
        sizes = tuple(size for size in self.shape or () if isinstance(size, int))
        return sizes if sizes == self.shape else None


class FunctionFile(msgspec.Struct, frozen=True, kw_only=True):
    """What a model of the format `FUNCTION` holds. It is between nnsched and its own driver, and may change.

    `python` names the program's interpreter, and `folder` is its working folder. `code` has the target and its `args`.
    """

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    threads: int
    python: str
    folder: bytes
    code: bytes


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What those who stand in for ONNX Runtime or for Triton need to know of a model's file."""

    optionals: dict[str, ValueInfo] = {}  # what its optional inputs and outputs hold
    files: tuple[str, ...] = ()  # of its external data
    whole: WholeFormat | None = None  # its format, if only a driver can read that
    is_random: bool = False  # known only for a model that runs in one piece
    is_as_written: bool = False  # its engine would make of the file itself just what it makes of one step of it all


class Interface(msgspec.Struct, frozen=True, kw_only=True):
    """What a driver reports of a whole model that it has loaded. See `LoadedModel`."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    metadata: dict[str, str]
    keeps_state: bool
    threads: Annotated[int, msgspec.Meta(gt=0)] | None


class Operation(msgspec.Struct, frozen=True, gc=False):
    """One operation. `index` is its position in its graph; `domain` is empty for a standard one.

    In TFLite, `type` is a name such as "CONV_2D", and the domain of every custom operation is "custom".
    """

    index: int
    name: str
    type: str
    domain: str

    def __str__(self) -> str:
        qualified = f"{self.domain}.{self.type}" if self.domain else self.type
        return f"{printable(qualified)} (operation {self.index}{f', {self.name!r}' if self.name else ''})"


class Node(msgspec.Struct, frozen=True, gc=False):
    """An operation and its wiring. `inputs` leaves out weights, and includes what its bodies capture."""

    operation: Operation
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    role: Literal["compute", "reshape", "random", "quantise", "dequantise"] = "compute"
    implicit: bool = False  # added to copy an input or a weight to an output; not in the model file
    is_seeded: bool = False  # it draws from a sequence that starts afresh wherever it is loaded


class Graph(msgspec.Struct, frozen=True):
    """The nodes that the outputs need, producers first. `outputs` maps each output's name to its value."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: Mapping[str, str]


class Body(msgspec.Struct, frozen=True):
    """A subgraph, by the name of its attribute. `inputs` leaves out what it captures."""

    name: str
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[str, ...]


class Control(msgspec.Struct, frozen=True):
    """An If, with the branch for true first, or a Loop. The name of an omitted input or output is empty."""

    operation: Operation
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    bodies: tuple[Body, ...]


class LoadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a caller has asked of a model's inputs and outputs. See `Runtime.compile`.

    A model that is read `verbatim` goes to ONNX Runtime as it was written. One that was made from a Python object comes
    with its `format`, and needs no recognising.
    """

    signature: str | None = None
    outputs: tuple[str, ...] | None = None
    shapes: dict[str, tuple[int | None, ...]] = {}
    overridable: tuple[str, ...] = ()
    verbatim: bool = False
    format: WholeFormat | None = None


class Validation(msgspec.Struct, frozen=True):
    """What a model needs of a driver. `nnsched.validate` returns it. Print it for a summary.

    Attributes:
        level: The lowest `Level` that could run all of it.
        opsets: The lowest version of each domain that keeps its meaning, with "" for standard ONNX.
        reasons: Lines that say what forces the level and each version.
        notes: The rules that it breaks, but that its engine does not mind.
    """

    level: Level
    opsets: dict[str, int]
    reasons: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in self.opsets.items())
        notes = (f"note: {note}" for note in self.notes)
        return "\n  ".join(
            map(printable, [f"level {self.level.name}; opsets: {opsets or 'none'}", *self.reasons, *notes])
        )


def format_shape(shape: tuple[int | str | None, ...] | None) -> str:
    if shape is None:
        return "any shape"
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"
