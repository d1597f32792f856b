"""A model's config.pbtxt is Triton's. Types and shapes that it leaves out are taken from the model, where a scalar
has the shape `[1]`. These fields take effect:

| Field | Gives |
|---|---|
| `max_batch_size`, with `dynamic_batching` or `sequence_batching` | Batches, if the model allows them |
| `priority_levels`, `default_priority_level`, `optimization.priority` | Priorities |
| `default_queue_policy`, `priority_queue_policy` | Timeouts. The first also gives `max_queue_size`. |
| `version_policy`, `default_model_filename` | Which files are loaded. The default is the latest version. |
| `backend`, `platform` | The kind of file. For a whole model, its format or driver: `openvino`, `pytorch`. |
| `input`, `output` | Shapes, `reshape` and labels. Only the outputs that are listed are computed. |
| `sequence_batching` | `state`, `control_input`, and how long a sequence may be idle; the default is 60 s |
| `parameters` | Any option of `compile` but `name` and `placement`; and `share_state` |

A parameter is always a `string_value`. Write `keep_loaded`, `reduced_precision` and `share_state` as `true` or `false`,
`priority` as a word, `devices`, `outputs` and `overridable` as names with commas between them, `shapes` and `pad` as
JSON, and `sample` as a file in the model's folder. `timeout` bounds the compile, and not the requests.

Nothing waits for a batch to fill. A whole model is batched only if its config asks. Nothing can check such a model,
so that is your word that its rows are independent. An input that has a default in the model's file can be given if it
is listed, and left out if it is `optional`. A control of 32 bits gets the low bits of the sequence's id.

Fields that say only where or how fast a model runs are ignored, and the log says so once. They are `instance_group`,
`model_warmup`, `response_cache`, the metrics' settings, batching's delays, preferred sizes and strategies, other
`parameters`, and the rest of `optimization`. So a model is computed in its file's precision and fully optimised,
whatever `execution_accelerators` and `graph.level` say.

A model is not loaded if:

- It is for the Python back end, an ensemble, or any other back end that is not the engine of its file.
- Its config contradicts its folder's name, or the model's names, types or shapes. A config may fix a free axis, but
  not free a fixed one. `max_batch_size` needs a free first axis in every input and output.
- It keeps state inside its engine, unless `share_state` says that all clients and sequences may have that one state.
- It has an input or a listed output that is no tensor. For scikit-learn's ZipMap, export with `zipmap=False`, or list
  only the label as an output.
- It sets any other field, since that could change answers: `batch_input`, `batch_output`, `allow_ragged_batch`,
  `is_shape_tensor`, `is_non_linear_format_io`, `iterative_sequence`, `decoupled`, `cc_model_filenames`, `runtime`,
  `op_library_filename` or repository agents.
"""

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
    may_share_state: bool = False

    @property
    def has_timeouts(self) -> bool:
        """Whether it gives requests one, even if they name none."""
        policies = _queue_policies(self.config)
        return any(each.default_timeout_microseconds and each.timeout_action != each.DELAY for each in policies)


def read(paths: list[Path], recognise: Recogniser) -> Configured:
    """`paths` are the entries of the folder of models that have one name. It blocks."""
    if len(paths) > 1:
        raise InvalidModelError(f"{' and '.join(path.name for path in paths)} would have one name; rename one")
    path, config = paths[0], model_config_pb2.ModelConfig()
    try:
        if not path.is_dir():
            return Configured(config, {1: layout.version_of(path, recognise)}, _WITH_NO_CONFIG, {}, {}, [])
        has_config = (path / "config.pbtxt").exists()
        if has_config:
            text_format.Parse(_text(path, "config.pbtxt"), config)
        ignored = _ignored(config)
        files = layout.files(path, config, recognise)
        _check_numbers(config)
        # Only a newline ends a label. `splitlines` knows of more, and would shift all that follow.
        labelled = (each for each in config.output if each.label_filename)
        labels = {each.name: _text(path, each.label_filename).split("\n") for each in labelled}
        initial = {
            state.input_name: inside(path / "initial_state", each.data_file).read_bytes()
            for state in config.sequence_batching.state
            for each in state.initial_state[:1]
            if each.data_file
        }
        options = _options(path, config) if has_config else _WITH_NO_CONFIG
        shares = "share_state" in config.parameters and _parameter(config, "share_state", path)
        return Configured(config, files, options, labels, initial, ignored, may_share_state=shares)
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
        # Padding is a claim about the model that has to be tested, so a model that then cannot batch is refused.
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
        options[name] = _parameter(config, name, folder)
    return options


def _parameter(config: Any, name: str, folder: Path) -> Any:
    text = config.parameters[name].string_value.strip()
    if name == "sample":
        return read_arrays(inside(folder, text))
    if name in ("reduced_precision", "keep_loaded", "share_state"):
        if text.lower() not in ("true", "false", "1", "0"):
            raise InvalidModelError(f"the parameter {name} is {text!r}; expected true or false")
        return text.lower() in ("true", "1")
    # A priority stays a word: as a number it would be `Priority`'s, whose order is the opposite of Triton's.
    if name in ("cache_token", "signature", "priority", "preference"):
        return text
    if name in _LISTS and not text.startswith("["):
        return [each.strip() for each in text.split(",")]
    try:
        return json.loads(text)
    except ValueError:
        raise InvalidModelError(f"the parameter {name} is {text!r}; expected {_json_for(name)}") from None


def _json_for(option: str) -> str:
    if option in _LISTS:
        return 'names with commas between them, or JSON such as ["a", "b"]'
    examples = {"pad": 'JSON such as {"input_ids": 0, "scores": -Infinity}', "shapes": 'JSON such as {"x": [null, 3]}'}
    return examples.get(option, "a number")


def _ignored(config: Any) -> list[str]:
    unknown = sorted(set(config.parameters) - _OPTIONS - {"share_state", "metadata"})  # the last is for clients
    found = [*settings.ignored_in(config), *(f"parameters.{name}" for name in unknown)]
    if any(each.timeout_action == each.DELAY for each in _queue_policies(config)):
        found.append("timeouts whose action is DELAY")
    return found


def _queue_policies(config: Any) -> list[Any]:
    return [config.dynamic_batching.default_queue_policy, *config.dynamic_batching.priority_queue_policy.values()]
