"""Checks what a driver returns. A breach is a `DeviceLostError`, and its caller says whose driver it was."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from nnsched import _wire
from nnsched._errors import DeviceLostError
from nnsched._graph import FORMAT_NAMES, FUNCTION, Interface, Shape, ValueInfo, WholeFormat, format_shape
from nnsched.driver import Description, LoadedModel, PreparedStep

_DOMAIN = re.compile(r"[\w-]+([.:]+[\w-]+)*", re.ASCII)
_WORD = re.compile(r"\w[\w.-]*", re.ASCII)
_SUFFIX = re.compile(r"(\.[\w-]+)+", re.ASCII)


def breach(text: str) -> DeviceLostError:
    return DeviceLostError(f"its driver {text}")


def description(given: object) -> Description:
    if not isinstance(given, Description):
        raise breach(f"described it with a {type(given).__name__}; expected a Description")
    try:
        checked: Description = _wire.decoder(Description).decode(_wire.encode(given))
    except (msgspec.ValidationError, TypeError) as error:
        raise breach(f"gave a bad description: {error}") from None
    able = checked.capabilities
    for figures in filter(None, (able, able.reduced_precision, able.control_flow, *able.by_type.values())):
        if not (0 < figures.time < math.inf and 0 < figures.power < math.inf):
            raise breach(f"declared the capabilities {figures}; time and power must be positive and finite")
    for name in able.by_type:
        if not _is_type_name(name):
            raise breach(f"declared capabilities for {name!r}; expected a type's name, such as 'float16'")
    for name in checked.extensions:
        if not _DOMAIN.fullmatch(name) or name == "ai.onnx" or checked.extensions.count(name) > 1:
            raise breach(f"declared the extension {name!r}; expected other domains, such as 'com.example', once each")
    if checked.type == "cpu" and (checked.exclusive or checked.hardware):
        raise breach("declared `exclusive` or `hardware` for a CPU, which is shared by its cores")
    if checked.memory is not None and (checked.type == "cpu" or checked.memory < 1):
        raise breach(f"declared the memory {checked.memory}; expected bytes, and only for a device that is not a CPU")
    if not checked.formats:
        raise breach("declared no format")
    if "ai.onnx" in checked.opsets or min(checked.opsets.values(), default=1) < 1:
        raise breach(f"declared the opsets {checked.opsets}; expected versions from 1, with '' for standard ONNX")
    if checked.tolerance is not None and not 0 < checked.tolerance < 1:  # from 1, zeros would be right
        raise breach(f"declared the tolerance {checked.tolerance}; expected None, or more than 0 and less than 1")
    _whole_formats([each for each in checked.formats if isinstance(each, WholeFormat)])
    return checked


def _whole_formats(formats: list[WholeFormat]) -> None:
    names = [each.name for each in formats]
    for format in formats:
        name, companions = format.name, format.companions
        if not _WORD.fullmatch(name) or names.count(name) > 1 or not format.title.strip():
            raise breach(f"declared the format {name!r}; expected a word for its name, once, and a title")
        if name.lower() in FORMAT_NAMES or (name == FUNCTION.name and format != FUNCTION):
            raise breach(f"declared a format of its own as {name!r}, which is one of nnsched's; choose another name")
        if not all(map(_SUFFIX.fullmatch, companions)) or len(set(companions)) < len(companions):
            raise breach(f"gave {name!r} the companions {companions}; expected suffixes, such as '.bin', once each")


def _is_type_name(name: str) -> bool:
    try:
        return _wire.dtype_named(name).name == name
    except (AttributeError, TypeError, ValueError):
        return False


def answers(given: Any, count: int) -> list[bool]:
    listed = _listed(given, count, "answers on support")
    for answer in listed:
        if not isinstance(answer, bool | np.bool_):
            raise breach(f"answered {answer!r} on support; expected True or False")
    return list(map(bool, listed))


def differences(given: Any, count: int) -> list[str | None]:
    listed = _listed(given, count, "answers on exactness")
    for answer in listed:
        if not isinstance(answer, str | None):
            raise breach(f"answered {answer!r} on exactness; expected a few words, or None")
    return [str(answer) if answer else None for answer in listed]


def prepared_step(given: PreparedStep) -> PreparedStep:
    if not hasattr(given, "execute"):
        raise breach(f"prepared a {type(given).__name__}; expected a PreparedStep")
    return given


def interface(given: LoadedModel) -> Interface:
    if not all(hasattr(given, name) for name in ("execute", "inputs", "outputs")):
        raise breach(f"loaded a {type(given).__name__}; expected a LoadedModel, with its `inputs` and `outputs` set")

    def tensors(infos: Sequence[ValueInfo]) -> tuple[ValueInfo, ...]:
        checked = tuple(msgspec.structs.replace(info, dtype=np.dtype(info.dtype)) for info in infos)
        for info in checked:
            if [each.name for each in checked].count(info.name) > 1:
                raise ValueError(f"there are two named {info.name!r}")
            if info.kind != "tensor" or info.dtype.kind in "SUMm" or info.dtype.fields:
                raise ValueError(f"{info.name!r} is no tensor of numbers, or of strings with the dtype object")
            if any(isinstance(size, int) and size < 0 for size in info.shape or ()):
                raise ValueError(f"{info.name!r} has the shape {info.shape}; a free axis is None")
        return checked

    try:
        found = Interface(
            inputs=tensors(given.inputs),
            outputs=tensors(given.outputs),
            metadata=dict(getattr(given, "metadata", {})),
            keeps_state=bool(getattr(given, "keeps_state", False)),
            threads=getattr(given, "threads", None),
        )
        checked: Interface = _wire.decoder(Interface).decode(_wire.encode(found))
    except (AttributeError, TypeError, ValueError) as error:
        raise breach(f"loaded a model with bad inputs or outputs: {error}") from None
    return checked


def results(given: Any, count: int) -> list[Any]:
    return given[:] if type(given) is list and len(given) == count else _listed(given, count, "outputs")


def _listed(given: Any, count: int, what: str) -> list[Any]:
    if isinstance(given, dict | str) or not hasattr(given, "__iter__"):
        raise breach(f"returned a {type(given).__name__}; expected a list of {count} {what}")
    listed = list(given)
    if len(listed) != count:
        raise breach(f"returned {len(listed)} {what}; expected {count}")
    return listed


def file_counts(given: Any) -> tuple[int, int]:
    model, data = _listed(given, 2, "counts of cache files")
    if not all(isinstance(count, int) and 0 <= count <= 32 for count in (model, data)):
        raise breach(f"asked for {given} cache files; expected two counts from 0 to 32")
    return model, data


def shape(given: Shape, info: ValueInfo) -> None:
    expected = given if info.shape is None else info.shape
    wrong = (isinstance(wanted, int) and size != wanted for size, wanted in zip(given, expected, strict=True))
    if len(given) != len(expected) or any(wrong):
        raise breach(f"returned the shape {given} for {info.name!r}; expected {format_shape(info.shape)}")


def not_numeric(given: Any, info: ValueInfo) -> None:
    """Strings, a sequence, a map or an optional."""
    kinds: dict[str, Any] = {"tensor": np.ndarray, "sequence": list | tuple, "map": dict, "optional": object}
    if not isinstance(given, kinds[info.kind]):
        raise breach(f"returned a {type(given).__name__} for {info.name!r}; expected a {info.kind}")
    if info.kind == "tensor":
        shape(given.shape, info)
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for item in (item for item in items if isinstance(item, np.ndarray)):
        is_text = info.dtype.kind == "O"
        if not (all(isinstance(each, str) for each in item.flat) if is_text else item.dtype == info.dtype):
            raise breach(f"returned {item.dtype} in {info.name!r}; expected {'strings' if is_text else info.dtype}")


def memory(given: object) -> int | None:
    if given is not None and not (isinstance(given, numbers.Integral) and int(given) >= 0):
        raise breach(f"reported that a step holds {given!r} of memory; expected bytes, or None")
    return None if given is None else int(given)


def timing(given: object, elapsed: float) -> float | None:
    if given is None:
        return None
    # Hardware has a clock of its own.
    if not isinstance(given, numbers.Real) or not 0 <= float(given) <= 1.05 * elapsed + 0.001:
        raise breach(f"reported a timing of {given!r} for a run that took {elapsed:.6f} seconds")
    return float(given)
