"""An async, multi-device scheduling runtime for neural networks."""

import sys as _sys
from importlib import import_module as _import

__version__ = "0.2.0"  # a literal, so that setuptools can read it without importing the package

if _sys.platform != "linux":
    raise ImportError(
        f"nnsched runs only on Linux, whose memfd, pidfd and eventfd it is built on; this is {_sys.platform}"
    )


def _is_imported_by_a_program() -> bool:
    """Rather than on the way to a module of its own: by the script `nnsched`, by `python -m`, or by `exec`'s hook."""
    frame = _sys._getframe(2)  # noqa: SLF001
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    is_own = frame.f_code.co_filename.endswith(("/bin/nnsched", "/_ort/site/sitecustomize.py"))
    return not is_own and frame.f_globals.get("__name__") != "runpy"


# These take a quarter of a second. A program spends that now, as its first use of a name is often on an event loop.
# `nnsched exec` and the children need few of them or none, and get each when they ask for it.
if _is_imported_by_a_program():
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


def _import_late(name: str) -> object:
    """A module that imports a large library, or a name that was left out above. The cheapest modules come first."""
    if name in ("dask", "ort"):
        return _import(f"nnsched.{name}")
    if name in __all__:
        api = "blocking", "buffer", "defaults", "device", "execution", "fence", "function", "gate", "model", "result"
        api_modules = (f"_api.{each}" for each in (*api, "runtime", "source", "state"))
        for module in "_options", "_errors", "_memory.pool", *api_modules:
            if found := getattr(_import(f"nnsched.{module}"), name, None):
                return globals().setdefault(name, found)
    raise AttributeError(f"module 'nnsched' has no attribute {name!r}")


# Not by `def`, or a type checker would accept any misspelt name.
globals().update(__getattr__=_import_late, __dir__=lambda: sorted({*globals(), *__all__}))
