"""What the options of a session or a run ask for. Whatever is not known here keeps the session plain."""

import functools
import json
import os
import weakref
from collections.abc import Iterable
from typing import Any

import onnxruntime

from nnsched._ort.errors import UnsupportedError

# These change no result: they are for threads, memory, logs and the reading of the file.
_HARMLESS = (
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "execution_mode", "execution_order"),
    *("inter_op_num_threads", "intra_op_num_threads", "use_per_session_threads", "profile_file_prefix"),
    *("log_severity_level", "log_verbosity_level", "logid", "terminate"),
)
# And these entries, by the start of their names.
_HARMLESS_ENTRIES = (
    *("session.intra_op", "session.inter_op", "session.force_spinning_stop", "session.dynamic_block_base"),
    *("session.use_env_allocators", "session.use_device_allocator_for_initializers"),
    *("session.load_model_format", "session.use_ort_model_bytes", "memory.enable_memory_arena_shrinkage"),
)
_DISABLED = "optimization.disable_specified_optimizers"

Call = tuple[str, list[Any]]  # a method's name, and those of its arguments that are text or numbers
# Options have no getters for their methods, so calls are noted as they are made. What was made earlier is absent.
_calls: dict[int, list[Call]] = {}  # by id, as a subclass may have no hash
is_seeded = False


def start_noting_calls() -> None:
    for kind in onnxruntime.SessionOptions, onnxruntime.RunOptions:
        for name, member in list(vars(kind).items()):
            if name == "__init__" or (callable(member) and not name.startswith(("_", "get_", "has_"))):
                _note_calls(kind, name)
    set_seed = onnxruntime.set_seed

    @functools.wraps(set_seed)
    def noting_seed(*arguments: Any, **options: Any) -> None:
        global is_seeded
        set_seed(*arguments, **options)
        is_seeded = True

    onnxruntime.set_seed = onnxruntime.capi._pybind_state.set_seed = noting_seed


def _note_calls(kind: type, name: str) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def noting(self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        if name == "__init__":
            _begin(self, [])
        elif id(self) in _calls:
            _calls[id(self)].append((name, [_simple(each) for each in (*arguments, *options.values())]))
        return result

    setattr(kind, name, noting)


def _simple(argument: Any) -> str | int | None:
    if isinstance(argument, str | bytes):
        return os.fsdecode(argument)
    return int(argument) if hasattr(argument, "__index__") else None


def note_copy(original: Any, copy: Any) -> None:
    """`get_session_options` gives a copy, which a program may use for its next session."""
    if id(original) in _calls:
        _begin(copy, list(_calls[id(original)]))


def _begin(options: Any, calls: list[Call]) -> None:
    _calls[id(options)] = calls
    weakref.finalize(options, _calls.pop, id(options), None).atexit = False


def terms_of(options: Any, disabled_optimizers: Iterable[str]) -> str:
    """All that could change a session's results, as ONNX Runtime's driver reads it."""
    from nnsched import driver

    terms: dict[str, Any] = {"options": {}, "libraries": libraries_of(options)}
    terms |= {"sizes_by_name": [], "sizes_by_denotation": [], "environment": driver._engine_variables(os.environ)}
    for name, value in _changed_attributes(options).items():
        terms["options"][name] = getattr(value, "name", value)  # of a member of an enumeration
    for name, arguments in _calls_on(options):
        if name == "add_session_config_entry":
            if not arguments[0].startswith(_HARMLESS_ENTRIES):
                terms["options"][arguments[0]] = arguments[1]
        elif name.startswith("add_free_dimension_override_by_"):
            terms[f"sizes_by_{name.rpartition('_')[2]}"].append(arguments)
        elif name != "register_custom_ops_library":
            raise UnsupportedError(f"a worker cannot honour SessionOptions.{name}")
    disabled = sorted(disabled_optimizers)
    if disabled:
        terms["options"][_DISABLED] = ";".join(disabled)  # in the engine too, the argument replaces the entry
    try:
        driver._check_session_options(terms["options"])
    except driver.UnsupportedError as error:
        raise UnsupportedError(str(error)) from None
    return json.dumps(terms, sort_keys=True)


def libraries_of(options: Any) -> list[str]:
    calls = _calls_on(options)
    return [os.path.realpath(arguments[0]) for name, arguments in calls if name == "register_custom_ops_library"]


def check_run_options(options: Any) -> None:
    for name in _changed_attributes(options):
        raise UnsupportedError(f"a worker cannot honour RunOptions.{name}")
    for name, arguments in _calls_on(options):
        if name != "add_run_config_entry" or not arguments[0].startswith(_HARMLESS_ENTRIES):
            raise UnsupportedError(f"a worker cannot honour RunOptions.{name}")


def _calls_on(options: Any) -> list[Call]:
    if id(options) not in _calls:
        raise UnsupportedError(f"its {type(options).__name__} were made before nnsched.ort was imported")
    return _calls[id(options)]


def _changed_attributes(options: Any) -> dict[str, Any]:
    kind = onnxruntime.RunOptions if isinstance(options, onnxruntime.RunOptions) else onnxruntime.SessionOptions
    return {name: getattr(options, name) for name, usual in _usual(kind).items() if getattr(options, name) != usual}


@functools.cache
def _usual(kind: type) -> dict[str, Any]:
    names = [name for name, member in vars(kind).items() if isinstance(member, property) and name not in _HARMLESS]
    return {name: getattr(kind(), name) for name in names}
