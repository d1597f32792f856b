"""An async, multi-device scheduling runtime for neural networks. Start with `Runtime`."""

import sys as _sys
import typing as _typing
from importlib import import_module as _import

__version__ = "0.2.0"  # a literal, so that setuptools can read it without importing the package

if _sys.platform != "linux":
    raise ImportError(
        f"nnsched runs only on Linux, whose memfd, pidfd and eventfd it is built on; this is {_sys.platform}"
    )


def _is_imported_by_a_program() -> bool:
    """False where Python is only passing through this file, on its way to one of nnsched's own entry points.

    Python runs a package's `__init__` before any module in it, and does not say which module is wanted. So an entry
    point has no chance to ask for a light import, and the code that imports is the only sign. A wrong answer costs
    time, and changes no name.
    """
    importer = _sys._getframe(2)  # noqa: SLF001
    while importer.f_back and importer.f_code.co_filename.startswith("<frozen importlib"):
        importer = importer.f_back
    is_python_m = importer.f_globals.get("__name__") == "runpy"  # `python -m nnsched`, or a child process
    is_command = importer.f_code.co_filename.endswith("/bin/nnsched")
    is_hook_of_exec = importer.f_code.co_filename.endswith("/_ort/site/sitecustomize.py")
    return not (is_python_m or is_command or is_hook_of_exec)


# These imports take a quarter of a second. A program spends that now, since its first use of a name is often on an
# event loop, which must not block. `nnsched exec` and the children need few of the names or none, and must start fast.
if _is_imported_by_a_program():
    # The first child process starts on another core meanwhile.
    _import("nnsched._supervision.root").start_spare()
    from nnsched._api.blocking import BlockingRuntime
    from nnsched._api.buffer import DeviceBuffer
    from nnsched._api.defaults import defaults
    from nnsched._api.device import Device
    from nnsched._api.execution import Execution
    from nnsched._api.fence import Fence
    from nnsched._api.function import Function
    from nnsched._api.gate import Gate
    from nnsched._api.model import CompiledModel
    from nnsched._api.result import Result
    from nnsched._api.runtime import Runtime
    from nnsched._api.source import validate
    from nnsched._api.state import State
    from nnsched._errors import (
        ClosedError,
        DeadlineMissedError,
        DependencyError,
        DeviceLostError,
        Error,
        ExecutionCancelledError,
        ExecutionError,
        InvalidModelError,
        InvalidRequestError,
        OutputTooSmallError,
        ResourceExhaustedError,
        StateLostError,
        SupersededError,
        UnsupportedError,
        WrongLoopError,
    )
    from nnsched._memory.pool import MemoryPool
    from nnsched._options import Level, Preference, Priority


__all__ = [
    "BlockingRuntime",
    "ClosedError",
    "CompiledModel",
    "DeadlineMissedError",
    "DependencyError",
    "Device",
    "DeviceBuffer",
    "DeviceLostError",
    "Error",
    "Execution",
    "ExecutionCancelledError",
    "ExecutionError",
    "Fence",
    "Function",
    "Gate",
    "InvalidModelError",
    "InvalidRequestError",
    "Level",
    "MemoryPool",
    "OutputTooSmallError",
    "Preference",
    "Priority",
    "ResourceExhaustedError",
    "Result",
    "Runtime",
    "State",
    "StateLostError",
    "SupersededError",
    "UnsupportedError",
    "WrongLoopError",
    "defaults",
    "validate",
]

# The cheapest first, so that a function in a worker can name an error without importing a whole runtime.
_MODULES_OF_THE_NAMES = (
    "nnsched._options",
    "nnsched._errors",
    "nnsched._memory.pool",
    "nnsched._api.result",
    "nnsched._api.gate",
    "nnsched._api.fence",
    "nnsched._api.defaults",
    "nnsched._api.function",
    "nnsched._api.device",
    "nnsched._api.source",
    "nnsched._api.execution",
    "nnsched._api.buffer",
    "nnsched._api.state",
    "nnsched._api.model",
    "nnsched._api.runtime",
    "nnsched._api.blocking",
)


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a module that needs a large library, or a name that was left out above, at its first use."""
        if name in ("dask", "ort"):
            return _import(f"nnsched.{name}")
        if name in __all__:
            for module in map(_import, _MODULES_OF_THE_NAMES):
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'nnsched' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
