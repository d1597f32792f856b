"""A model, and its placement, as the caller gives them."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import anyio
import msgspec

from nnsched._api import arguments, torch_objects
from nnsched._api.function import Function, function_file, function_name, program_streams
from nnsched._connection import ModelData, check_model
from nnsched._errors import InvalidModelError, InvalidRequestError
from nnsched._graph import FUNCTION, LoadOptions, Operation, Validation
from nnsched._text import printable

# Or an onnx.ModelProto, or PyTorch's Module or ExportedProgram, which are not imported.
ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Function | Any
Placement = Callable[[Operation], str | None]


class SessionModel(NamedTuple):
    """The model of a program's own session, which is to run as it was written. `options` are that session's."""

    model: ModelLike
    options: str


_LONGEST_TURN = 0.002  # seconds for which a placement may keep the event loop, as a model can have many operations


def validate(model: ModelLike, *, signature: str | None = None) -> Validation:
    """Check a model without running it, and return what it needs of a driver. This call blocks, and needs no runtime.

    Args:
        model: As for `Runtime.compile`.
        signature: Which of a TFLite model's signatures to check.

    Raises:
        InvalidModelError: The model breaks a rule. The message names the fault and the rule.
    """
    return check_model(model_data(model, model_name(model), arguments.load_options(signature)))


def model_name(model: ModelLike) -> str:
    if isinstance(model, str | os.PathLike):
        return printable(os.fsencode(os.path.basename(os.path.normpath(model))).decode(errors="replace"))
    if isinstance(model, bytes | bytearray | memoryview):
        return "the model"
    if isinstance(model, Function):
        return printable(function_name(model))
    if torch_objects.format_of(model):
        return printable(type(model).__name__)
    if type(model).__name__ == "ModelProto":
        return f"model {model.graph.name!r}"
    advice = "; wrap it, as in nnsched.Function(it, inputs=..., outputs=...)" if callable(model) else ""
    raise InvalidRequestError(
        "a model is a path, bytes, an onnx.ModelProto, a Function, or a PyTorch module or exported program, "
        f"not a {type(model).__name__}{advice}"
    )


def model_data(model: ModelLike, name: str, options: LoadOptions, samples: Sequence[Any] | None = None) -> ModelData:
    """The model in the form that a connection takes. It may block. `samples` is None if it is only to be validated."""
    if isinstance(model, str | os.PathLike):
        return ModelData(name, os.fsdecode(model), options)
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelData(name, model, options)
    if isinstance(model, Function):
        options = msgspec.structs.replace(options, format=FUNCTION)
        return ModelData(name, function_file(model, name), options, program_streams())
    format = torch_objects.format_of(model)
    if format:
        return ModelData(
            name, torch_objects.saved(model, name, samples), msgspec.structs.replace(options, format=format)
        )
    try:
        return ModelData(name, model.SerializeToString(), options)
    except Exception as error:
        raise InvalidModelError(f"{name}: {error}; save it with external data, and pass the path") from None


async def ask_placement(placement: Placement, operations: list[Operation], devices: list[str]) -> dict[int, str]:
    pins = {}
    turn_ends = time.monotonic() + _LONGEST_TURN
    for operation in operations:
        device = placement(operation)
        if device is not None:
            if not isinstance(device, str) or device not in devices:
                raise InvalidRequestError(f"placement puts {operation} on {device!r}; expected one of {devices}")
            pins[operation.index] = str(device)
        if time.monotonic() > turn_ends:
            await anyio.lowlevel.checkpoint()
            turn_ends = time.monotonic() + _LONGEST_TURN
    return pins
