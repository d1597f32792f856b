"""nnsched's errors, as classes that code which was written for ONNX Runtime catches. The rest are its own."""

from onnxruntime.capi import onnxruntime_pybind11_state as engine

from nnsched import _errors


class UnsupportedError(_errors.UnsupportedError, engine.NotImplemented, engine.Fail):
    """Only a session of ONNX Runtime's own can do exactly what was asked."""


class DeadlineMissedError(_errors.DeadlineMissedError, engine.Fail):
    pass


class DeviceLostError(_errors.DeviceLostError, engine.Fail):
    pass


def as_a_fail(error: _errors.DeadlineMissedError | _errors.DeviceLostError) -> _errors.Error:
    """The same error, of a class that is also the engine's `Fail`."""
    kind = DeadlineMissedError if isinstance(error, _errors.DeadlineMissedError) else DeviceLostError
    both: _errors.Error = kind(*error.args)
    vars(both).update(vars(error))
    return both


def terminated() -> Exception:
    error: Exception = engine.Fail("[ONNXRuntimeError] : 1 : FAIL : Exiting due to terminate flag being set to true.")
    return error


def invalid_argument(text: str) -> Exception:
    error: Exception = engine.InvalidArgument(f"[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : {text}")
    return error


def is_of_hosting(error: Exception) -> bool:
    """Whether hosting has caused it. The program's own errors, as from a signal handler, must get through."""
    is_the_systems = isinstance(error, OSError) and error.errno is not None
    is_the_engines = type(error).__module__.startswith("onnxruntime") or type(error) is RuntimeError
    is_ours = isinstance(error, _errors.Error | ImportError | MemoryError | UnicodeError | Warning)
    return is_ours or is_the_systems or is_the_engines
