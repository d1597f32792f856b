"""One version of a model, as its clients see it."""

import collections
import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from tritonclient.grpc import model_config_pb2

from nnsched import CompiledModel, InvalidModelError, InvalidRequestError, Priority, UnsupportedError
from nnsched._api import arguments
from nnsched._api.model import submitter_of
from nnsched._serve.inference import ports
from nnsched._serve.inference.classification import classified
from nnsched._serve.inference.config import Configured, priority_of
from nnsched._serve.inference.exchange import Inference, Output, Terms, parameter
from nnsched._serve.inference.sequence_inputs import SequenceInputs

_YEAR = 365 * 24 * 3600.0


class Served:
    """It raises where the config contradicts the model, so each that exists can be called."""

    def __init__(self, name: str, version: int, model: CompiledModel, configured: Configured) -> None:
        if any(step.keeps_state for step in model.plan.steps) and not configured.may_share_state:
            raise UnsupportedError(
                "it keeps state inside its engine, so one client's inputs would change another's answers; export it "
                "with that state as inputs and outputs, or set the parameter share_state in config.pbtxt to allow that"
            )
        self.name, self.version, self.model = name, str(version), model
        given, self._labels = configured.config, configured.labels
        self._most_rows: int = given.max_batch_size
        self.most_in_a_batch: int = max((step.max_batch for step in model.plan.steps), default=1)
        self.most_queued: float = math.inf
        self._shortest_wait = math.inf
        if "max_queued" in configured.options:
            self.most_queued = arguments.count("max_queued", configured.options["max_queued"])
        self._priority = arguments.choice("priority", configured.options.get("priority", Priority.MEDIUM), Priority)
        self.sequence_inputs = SequenceInputs(model, configured, shown_outputs={each.name for each in given.output})
        self.needs_sequence: bool = given.HasField("sequence_batching")
        _check_names("input", [*(each.name for each in given.input), *self.sequence_inputs.names], model.inputs)
        _check_names("output", [each.name for each in given.output], model.outputs)
        self.inputs, self._optional = self._inputs(given)
        self.outputs = self._outputs(given)
        self._absent = {name: None for name in self._optional if model.inputs[name].kind == "optional"}
        self.config = self._completed(given, given.platform or configured.files[version].platform)
        # Where a config gives no shapes, Triton takes a free first axis that all tensors have for a batch.
        shapes = [port.own_shape or () for port in (*self.inputs.values(), *self.outputs.values())]
        has_dims = any(each.dims for each in (*given.input, *given.output))
        self._has_rows = self._most_rows > 0 or (not has_dims and all(shape[:1] == (-1,) for shape in shapes))

    @property
    def takes_sequences(self) -> bool:
        return self.needs_sequence or self.sequence_inputs.has_variables

    def terms(self, request: Inference) -> Terms:
        level, batching = parameter(request.parameters, "priority", 0), self.config.dynamic_batching
        if batching.priority_levels and level > batching.priority_levels:
            level = 0
        wait = _microseconds_in_queue(batching, level, parameter(request.parameters, "timeout", 0))
        if _seconds(wait) < self._shortest_wait:  # the front keeps this limit, so the runtime would not know of it
            self._shortest_wait = _seconds(wait)
            submitter_of(self.model).expect_timeout(self._shortest_wait)
        return _terms(request, priority_of(level, self.config) if level else self._priority, wait)

    def inputs_for(self, request: Inference) -> tuple[dict[str, NDArray[Any] | None], int]:
        """As the model takes them, and how many rows they count as."""
        unknown = [name for name in request.inputs if name not in self.inputs]
        if unknown:
            raise InvalidRequestError(f"{self.name} has no input {unknown[0]!r}; it has {list(self.inputs)}")
        lacking = self.inputs.keys() - request.inputs.keys() - self._optional
        if lacking:
            raise InvalidRequestError(f"the request lacks the input {min(lacking)!r} of {self.name}")
        inputs = {name: self.inputs[name].for_model(array) for name, array in request.inputs.items()}
        rows = {len(array) if self._most_rows and array.ndim else 1 for array in inputs.values()}
        most = 1 if self.needs_sequence else max(1, self._most_rows)
        if len(rows) > 1 or max(rows, default=1) > most:
            raise InvalidRequestError(f"the inputs have {sorted(rows)} rows; {self.name} takes up to {most}")
        return self._absent | inputs | self.sequence_inputs.controls_for(request), max(rows, default=1)

    def wanted(self, request: Inference) -> dict[str, int]:
        """The outputs, each with the count of its classes, or 0 for itself."""
        wanted = {name: parameter(its, "classification", 0) for name, its in request.outputs.items()}
        for name, classes in wanted.items():
            if name not in self.outputs:
                raise InvalidRequestError(f"{self.name} has no output {name!r}; it has {list(self.outputs)}")
            if classes and self.outputs[name].datatype == "BYTES":
                raise InvalidRequestError(f"output {name!r} of {self.name} is strings, so it has no classes")
        return wanted or dict.fromkeys(self.outputs, 0)

    def output(self, name: str, array: NDArray[Any], classes: int) -> Output:
        array = self.outputs[name].for_client(array)
        if not classes:
            return Output(name, self.outputs[name].datatype, array)
        return Output(name, "BYTES", classified(array, classes, self._labels.get(name, []), has_rows=self._has_rows))

    def _inputs(self, given: Any) -> tuple[dict[str, ports.Port], set[str]]:
        """With the names of those that a request may leave out."""
        info, entries = submitter_of(self.model).info, {each.name: each for each in given.input}
        inputs, optional = {}, set()
        for name in (name for name in self.model.inputs if name not in self.sequence_inputs.names):
            subject, tensor = f"input {name!r} of {self.name}", info.header.optionals.get(name, info.inputs[name])
            may_lack = name in info.defaults or name in info.header.optionals
            entry = entries.get(name, model_config_pb2.ModelInput(optional=may_lack))
            inputs[name] = ports.port_for(tensor, entry, has_batch=self._most_rows > 0, subject=subject)
            if entry.optional:
                if not may_lack:
                    raise InvalidModelError(f"config.pbtxt makes {subject} optional, but it has no default")
                optional.add(name)
        return inputs, optional

    def _outputs(self, given: Any) -> dict[str, ports.Port]:
        entries, outputs = {each.name: each for each in given.output}, {}
        for name in entries or [name for name in self.model.outputs if name not in self.sequence_inputs.kept_outputs]:
            entry, subject = entries.get(name, model_config_pb2.ModelOutput()), f"output {name!r} of {self.name}"
            try:
                info = self.model.outputs[name]
                outputs[name] = ports.port_for(info, entry, has_batch=self._most_rows > 0, subject=subject)
            except UnsupportedError as error:
                advice = "list only the other outputs in config.pbtxt, or export it as a tensor (zipmap=False)"
                raise UnsupportedError(f"{error}; {advice}") from None
        return outputs

    def _completed(self, given: Any, platform: str) -> Any:
        config = model_config_pb2.ModelConfig()
        config.CopyFrom(given)
        config.name, config.platform = self.name, platform
        batch_axes = 1 if self._most_rows else 0  # a config's shapes leave it out
        for entries, its_ports in (config.input, self.inputs), (config.output, self.outputs):
            for name, port in its_ports.items():
                entry = next((each for each in entries if each.name == name), None) or entries.add(name=name)
                entry.data_type = ports.type_number(port.datatype)
                entry.dims[:] = (-1,) if port.shape is None else port.shape[batch_axes:]
        for entry in config.input:
            entry.optional = entry.name in self._optional
        if self.model.metadata and "metadata" not in config.parameters:  # where Ultralytics looks for it
            config.parameters["metadata"].string_value = repr(dict(self.model.metadata))
        return config


def own_terms(request: Inference) -> Terms:
    """For as long as its model's config is not known."""
    return _terms(request, Priority.MEDIUM, parameter(request.parameters, "timeout", 0))


def _terms(request: Inference, priority: Priority, microseconds_in_queue: int) -> Terms:
    life = min(request.deadline - request.received, _seconds(parameter(request.parameters, "deadline_us", 0)))
    start_by, deadline = (
        request.received + each if each < _YEAR else math.inf for each in (_seconds(microseconds_in_queue), life)
    )
    return Terms(priority, start_by, deadline)


def _check_names(kind: str, names: list[str], own: Mapping[str, object]) -> None:
    for name, count in collections.Counter(names).items():
        if name not in own:
            raise InvalidModelError(f"config.pbtxt has the {kind} {name!r}; the model has {list(own)}")
        if count > 1:
            raise InvalidModelError(f"config.pbtxt has the {kind} {name!r} twice")


def _seconds(microseconds: int) -> float:
    return microseconds / 1e6 if 0 < microseconds < 1 << 64 else math.inf


def _microseconds_in_queue(batching: Any, level: int, asked: int) -> int:
    """0 for no limit."""
    policy = batching.priority_queue_policy.get(level or batching.default_priority_level)
    if policy is None:
        if not batching.HasField("default_queue_policy"):
            return asked
        policy = batching.default_queue_policy
    if policy.timeout_action == policy.DELAY:
        return 0
    limits = policy.default_timeout_microseconds, asked if policy.allow_timeout_override else 0
    return min(filter(None, limits), default=0)
