"""What a model's config.pbtxt asks for, with the files that it names."""

import contextlib
import dataclasses
import inspect
import json
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import nnsched
from nnsched import InvalidModelError, Priority
from nnsched._arrays.examples import read_arrays
from nnsched._options import BatchIfAllowed
from nnsched._serve.inference import layout, settings
from nnsched._serve.inference.layout import inside
from nnsched._serve.inference.recogniser import Recogniser

_OPTIONS = set(inspect.signature(nnsched.Runtime.compile).parameters) - {"self", "model", "name", "placement"}
_LISTS = "devices", "outputs", "overridable"
_WITH_NO_CONFIG = {"max_batch": BatchIfAllowed(16)}


@dataclasses.dataclass(frozen=True)
class Configured:
    """`config` is Triton's message. `files` is by version, and `options` are those of the compile."""

    config: Any
    files: dict[int, layout.Version]
    options: dict[str, Any]
    labels: dict[str, list[str]]
    initial_data: dict[str, bytes]  # by the input of a state
    ignored: list[str]

    @property
    def has_timeouts(self) -> bool:
        """Whether it gives requests one, even if they name none."""
        policies = _queue_policies(self.config)
        return any(each.default_timeout_microseconds and each.timeout_action != each.DELAY for each in policies)


def read(paths: list[Path], recognise: Recogniser) -> Configured:
    """It blocks."""
    if len(paths) > 1:
        raise InvalidModelError(f"{' and '.join(path.name for path in paths)} would have one name; rename one")
    (path,), config = paths, model_config_pb2.ModelConfig()
    try:
        if not path.is_dir():
            return Configured(config, {1: layout.version_of(path, recognise)}, _WITH_NO_CONFIG, {}, {}, [])
        if has_config := (path / "config.pbtxt").exists():
            text_format.Parse(_text(path, "config.pbtxt"), config)
        ignored = _ignored(config)
        files = layout.files(path, config, recognise)
        _check_numbers(config)
        # Only a newline ends a label. `splitlines` knows of more, and would shift all that follow.
        labels = {each.name: _text(path, name).split("\n") for each in config.output if (name := each.label_filename)}
        initial = {
            state.input_name: inside(path / "initial_state", each.data_file).read_bytes()
            for state in config.sequence_batching.state
            for each in state.initial_state[:1]
            if each.data_file
        }
        options = _options(path, config) if has_config else _WITH_NO_CONFIG
        return Configured(config, files, options, labels, initial, ignored)
    except text_format.ParseError as error:
        raise InvalidModelError(f"config.pbtxt, at {error}") from None
    except OSError as error:
        raise InvalidModelError(f"cannot read {Path(error.filename or path).name}: {error.strerror}") from None


def priority_of(level: int, config: Any) -> Priority:
    """1 is the highest, and the last of three or more the lowest."""
    lowest = max(3, config.dynamic_batching.priority_levels)
    return Priority.HIGH if level == 1 else Priority.LOW if level >= lowest else Priority.MEDIUM


def _check_numbers(config: Any) -> None:
    if config.max_batch_size < 0:
        raise InvalidModelError(f"config.pbtxt has a max_batch_size of {config.max_batch_size}; expected 0 or more")
    batching = config.dynamic_batching
    highest = max([batching.default_priority_level, *batching.priority_queue_policy])
    if batching.priority_levels and highest > batching.priority_levels:
        raise InvalidModelError(f"config.pbtxt names the priority {highest}, but has {batching.priority_levels} levels")


def _text(folder: Path, name: str) -> str:
    try:
        return inside(folder, name).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidModelError(f"{name} is not UTF-8; save it as that") from None


def _options(folder: Path, config: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    batching, optimization = config.dynamic_batching, config.optimization
    if config.max_batch_size > 1 and (config.HasField("dynamic_batching") or config.HasField("sequence_batching")):
        options["max_batch"] = (
            config.max_batch_size if "pad" in config.parameters else BatchIfAllowed(config.max_batch_size)
        )
    if batching.default_queue_policy.max_queue_size:
        options["max_queued"] = batching.default_queue_policy.max_queue_size
    if optimization.priority:
        options["priority"] = Priority.HIGH if optimization.priority == optimization.PRIORITY_MAX else Priority.LOW
    if batching.default_priority_level:
        options["priority"] = priority_of(batching.default_priority_level, config)
    if config.output:
        states = config.sequence_batching.state
        names = *(each.name for each in config.output), *(each.output_name for each in states)
        options["outputs"] = list(dict.fromkeys(names))
    for name in _OPTIONS & set(config.parameters):
        options[name] = _option(name, config.parameters[name].string_value.strip(), folder)
    return options


def _option(name: str, text: str, folder: Path) -> Any:
    if name == "sample":
        return read_arrays(inside(folder, text))
    if name in ("reduced_precision", "keep_loaded"):
        if text.lower() not in ("true", "false", "1", "0"):
            raise InvalidModelError(f"the parameter {name} is {text!r}; expected true or false")
        return text.lower() in ("true", "1")
    with contextlib.suppress(ValueError):
        if name not in ("cache_token", "signature") and (name not in _LISTS or text.startswith("[")):
            return json.loads(text)
    return [each.strip() for each in text.split(",")] if name in _LISTS else text


def _ignored(config: Any) -> list[str]:
    unknown = sorted(set(config.parameters) - _OPTIONS - {"metadata"})  # which is for clients
    found = [*settings.ignored_in(config), *(f"parameters.{name}" for name in unknown)]
    if any(each.timeout_action == each.DELAY for each in _queue_policies(config)):
        found.append("timeouts whose action is DELAY")
    return found


def _queue_policies(config: Any) -> list[Any]:
    return [config.dynamic_batching.default_queue_policy, *config.dynamic_batching.priority_queue_policy.values()]
