"""What becomes of each field of Triton's model configuration."""

from collections.abc import Iterator
from typing import Any

from nnsched import UnsupportedError


def _parts(parent: str, names: str) -> set[str]:
    return {parent, *(f"{parent}.{name}" for name in names.split())}


_QUEUE_POLICY = "timeout_action default_timeout_microseconds allow_timeout_override"
# Fields go by their paths. Each part of one that is honoured has an entry of its own.
HONOURED = {
    *("name", "platform", "backend", "max_batch_size", "default_model_filename"),
    *_parts("parameters", "string_value"),
    *_parts("version_policy", "all latest latest.num_versions specific specific.versions"),
    *_parts("input", "name data_type format dims reshape reshape.shape optional"),
    *_parts("output", "name data_type dims reshape reshape.shape label_filename"),
    *_parts("optimization", "priority"),
    *_parts("dynamic_batching", "preserve_ordering priority_levels default_priority_level"),
    *_parts("dynamic_batching.default_queue_policy", f"{_QUEUE_POLICY} max_queue_size"),
    *_parts("dynamic_batching.priority_queue_policy", _QUEUE_POLICY),
    *_parts("sequence_batching", "max_sequence_idle_microseconds"),
    *_parts("sequence_batching.control_input", "name"),
    *_parts(
        "sequence_batching.control_input.control", "kind data_type int32_false_true fp32_false_true bool_false_true"
    ),
    *_parts("sequence_batching.state", "input_name output_name data_type dims"),
    *_parts("sequence_batching.state.initial_state", "name data_type dims zero_data data_file"),
    *("model_operations", "model_transaction_policy", "model_repository_agents"),
}
# These say where, when or how fast the model runs, and not what it computes.
IGNORED = {
    *("instance_group", "model_warmup", "response_cache", "metric_tags", "model_metrics"),
    *(f"optimization.{name}" for name in ("graph", "cuda", "execution_accelerators", "eager_batching")),
    *("optimization.input_pinned_memory", "optimization.output_pinned_memory"),
    "optimization.gather_kernel_buffer_threshold",
    *("dynamic_batching.preferred_batch_size", "dynamic_batching.max_queue_delay_microseconds"),
    "dynamic_batching.priority_queue_policy.max_queue_size",
    *("sequence_batching.direct", "sequence_batching.oldest"),
    *("sequence_batching.state.use_same_buffer_for_input_output", "sequence_batching.state.use_growable_memory"),
}
LACKING = {
    "ensemble_scheduling": "nnsched runs no ensembles; call their models in turn",
    "runtime": "nnsched loads none of Triton's back ends",
    "cc_model_filenames": "nnsched does not choose a file by the GPU; name one as default_model_filename",
    "batch_input": "nnsched makes no inputs that describe a batch",
    "batch_output": "nnsched divides a batch's outputs only by their rows",
    "input.allow_ragged_batch": "nnsched does not flatten and join ragged inputs",
    **dict.fromkeys(["input.is_shape_tensor", "output.is_shape_tensor"], "shape tensors are TensorRT's"),
    **dict.fromkeys(["input.is_non_linear_format_io", "output.is_non_linear_format_io"], "such layouts are TensorRT's"),
    "sequence_batching.iterative_sequence": "nnsched runs a request once",
    "model_transaction_policy.decoupled": "nnsched gives one response for each request",
    "model_operations.op_library_filename": "nnsched takes such libraries only as the custom_ops of a --device",
    "model_repository_agents.agents": "nnsched runs no agents, which could check or change the model's files",
}


def ignored_in(config: Any) -> list[str]:
    """It raises for a field that we lack, and for one that a newer Triton has added, which may change answers."""
    ignored = list(dict.fromkeys(_not_honoured(config, "")))
    lacking = [path for path in ignored if path not in IGNORED]
    if lacking:
        reason = LACKING.get(lacking[0], "nnsched does not know what that means")
        raise UnsupportedError(f"config.pbtxt sets {lacking[0]}, but {reason}")
    return ignored


def _not_honoured(message: Any, prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if path not in HONOURED:
            yield path
        elif field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            for part in value.values() if is_map else value if field.is_repeated else [value]:
                yield from _not_honoured(part, f"{path}.")
