"""The options by which a caller reaches ONNX Runtime's own settings."""

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime as ort

from nnsched import driver

THREADS = "the scheduler deals out the cores; give the Device cores=, or the model a preference="
_FILES = "nnsched saves and maps compiled models itself; see cache_dir="
# By the start of their names.
_OWNED = {
    **dict.fromkeys(["intra_op_", "inter_op_", "execution_mode", "use_per_session_threads"], THREADS),
    **dict.fromkeys(["session.intra_op", "session.inter_op", "session.force_spinning_stop"], THREADS),
    **dict.fromkeys(["optimized_model_", "session.optimized_model_", "session.model_external_"], _FILES),
    **dict.fromkeys(["session.save_", "session.load_model_format", "session.use_ort_model_bytes"], _FILES),
    "session.use_external_initializer_": _FILES,
}
_GRAPH_CAPTURE = re.compile(r"(cuda|hip)_graph|graph_?capture", re.IGNORECASE)


def refuse_graph_capture(option: str, name: object, value: object) -> None:
    if _GRAPH_CAPTURE.search(str(name)) and str(value).lower() not in ("0", "false"):
        raise driver.InvalidRequestError(
            f"{option} may not turn on {name!r}: a captured graph reads the memory of its first request, "
            "so every later one would get that answer again"
        )


class OwnSettings:
    """`session_options` has attributes of its SessionOptions, and configuration entries, whose names have a dot."""

    def __init__(
        self, custom_ops: Sequence[str] | str, session_options: Mapping[str, Any] | None, *, defaults: Mapping[str, Any]
    ) -> None:
        libraries = [custom_ops] if isinstance(custom_ops, str) else custom_ops
        if not isinstance(libraries, Sequence) or not all(isinstance(path, str) for path in libraries):
            raise driver.InvalidRequestError(f"option custom_ops is {custom_ops!r}; expected paths of libraries")
        if not isinstance(session_options, Mapping | None):
            raise driver.InvalidRequestError(f"option session_options is {session_options!r}; expected a mapping")
        self._libraries = [os.path.abspath(os.path.expanduser(path)) for path in libraries]
        self._options, self._defaults = dict(session_options or {}), defaults
        self._first = self.make()  # which checks them, and keeps the libraries loaded

    @property
    def version(self) -> str:
        """It changes with the libraries, since a cached model may hold constants that they computed."""
        looks = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, self._libraries)]
        return f"{ort.__version__}+{zlib.crc32(repr(looks).encode()):08x}" if looks else str(ort.__version__)

    def make(self) -> Any:
        return self._make(self._options, self._libraries)

    def make_like(self, session: str) -> Any:
        """Those of a program's own session, in place of the device's."""
        terms = json.loads(session)
        driver._check_session_options(terms["options"])  # noqa: SLF001  (they may come from any program)
        unlike = terms["environment"].items() ^ driver._engine_variables(os.environ).items()  # noqa: SLF001
        if unlike:
            raise driver.UnsupportedError(f"{min(unlike)[0]} is not the same for the program and its workers")
        lacking = set(terms["libraries"]).difference(map(os.path.realpath, self._libraries))
        if lacking:
            raise driver.UnsupportedError(f"the device lacks the custom_ops {min(lacking)!r}")
        settings = self._make(terms["options"], terms["libraries"])
        for name, size in terms["sizes_by_name"]:
            settings.add_free_dimension_override_by_name(name, size)
        for denotation, size in terms["sizes_by_denotation"]:
            settings.add_free_dimension_override_by_denotation(denotation, size)
        return settings

    def _make(self, options: Mapping[str, Any], libraries: Sequence[str]) -> Any:
        settings = ort.SessionOptions()
        for name, value in {**self._defaults, **options}.items():
            _set(settings, str(name), value)
        for path in libraries:
            try:
                settings.register_custom_ops_library(path)
            except Exception as error:  # its errors share no other base
                raise driver.UnsupportedError(f"ONNX Runtime cannot load the custom_ops {path!r}: {error}") from None
        return settings


def _set(settings: Any, name: str, value: Any) -> None:
    reason = next((reason for start, reason in _OWNED.items() if name.startswith(start)), None)
    if reason:
        raise driver.InvalidRequestError(f"session_options may not have {name!r}: {reason}")
    refuse_graph_capture("session_options", name, value)
    known = [each for each, member in vars(ort.SessionOptions).items() if isinstance(member, property)]
    if "." not in name and name not in known:
        allowed = ", ".join(each for each in known if not each.startswith(tuple(_OWNED)))
        raise driver.InvalidRequestError(
            f"session_options has {name!r}; expected one of {allowed}, or an entry such as 'session.disable_prepacking'"
        )
    try:
        if "." in name:
            settings.add_session_config_entry(name, str(int(value) if isinstance(value, bool) else value))
        elif hasattr(getattr(settings, name), "__members__"):  # an enumeration, given by name or by number
            members = getattr(settings, name).__members__
            setattr(settings, name, (members | {int(each): each for each in members.values()})[value])
        else:
            setattr(settings, name, value)
    except (KeyError, RuntimeError, TypeError):
        raise driver.InvalidRequestError(f"session_options gives {name!r} {value!r}, which it cannot be") from None
