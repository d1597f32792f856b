"""A user's function in its worker: loads it, calls it, and turns whatever goes wrong in it into an error."""

import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from nnsched import _code, _wire, driver
from nnsched._arrays import conform
from nnsched._errors import ExecutionError, InvalidModelError
from nnsched._graph import FunctionFile

from . import signals
from .surroundings import Surroundings

# The files whose frames would only hide the user's.
_MACHINERY = (
    os.path.dirname(__file__) + os.sep,
    _code.__file__,
    pkgutil.__file__,
    importlib.__file__,
    "<frozen importlib",
)
_LONGEST_SUMMARY, _LONGEST_TRACEBACK = 1000, 30_000  # characters


class LoadedFunction(driver.LoadedModel):
    keeps_state = survives_errors = True

    def __init__(self, model: driver.WholeModel, options: driver.PrepareOptions, *, shares_its_process: bool) -> None:
        file: FunctionFile = _wire.decoder(FunctionFile).decode(model.mapped())
        if file.python != sys.implementation.cache_tag:  # another's bytecode would crash this one
            raise driver.UnsupportedError(
                f"its program runs on {file.python}, and the server on {sys.implementation.cache_tag}; "
                "a function needs the same version of Python in both"
            )
        self.inputs, self.outputs, self.threads = file.inputs, file.outputs, min(file.threads, options.threads)
        self._input_names = [info.name for info in self.inputs]
        self._output_names = {info.name for info in self.outputs}
        self._pid = os.getpid()
        signals.install()
        self._surroundings = Surroundings(
            file.folder, model.streams, threads=self.threads, takes_turns=shares_its_process
        )
        with signals.interrupted_at(options.deadline):  # on an exclusive device, the others wait for this
            self._target = self._run(functools.partial(_callable, file.code), InvalidModelError)
        self._check_parameters()

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        call = functools.partial(self._target, **dict(zip(self._input_names, inputs, strict=True)))
        given = self._run(call, ExecutionError)
        if type(given) is not dict and not isinstance(given, Mapping):
            raise ExecutionError(f"it returned a {type(given).__name__}; expected a dict of {self._expected()}")
        if given.keys() != self._output_names:
            raise ExecutionError(f"it returned the outputs {list(given)}; expected {self._expected()}")
        return [_as_declared(given[info.name], info) for info in self.outputs]

    def abort(self) -> None:
        signals.interrupt()

    def _expected(self) -> list[str]:
        return [info.name for info in self.outputs]

    def _run(self, code: Callable[[], Any], kind: type[Exception]) -> Any:
        """Every exception is the code's own, even one of nnsched's: it says nothing of this device or this worker."""
        with self._surroundings:
            try:
                result = signals.interruptibly(code)
            except BaseException as error:
                if os.getpid() != self._pid:
                    self._end_forked_child(error)
                raise _reported(error, kind) from None
            if os.getpid() != self._pid:
                self._end_forked_child(SystemExit())
        return result

    def _end_forked_child(self, error: BaseException) -> NoReturn:
        """As a program would end. If it came back here, two processes would answer for the worker."""
        try:
            if not isinstance(error, SystemExit):
                traceback.print_exception(error)
            self._surroundings.flush()
        finally:
            status = (error.code or 0) if isinstance(error, SystemExit) else 1
            os._exit(status if isinstance(status, int) else 1)

    def _check_parameters(self) -> None:
        try:
            signature = inspect.signature(self._target, follow_wrapped=False)
        except (TypeError, ValueError):  # compiled code may not tell
            return
        try:
            signature.bind(**dict.fromkeys(self._input_names))
        except TypeError as error:
            raise InvalidModelError(f"it cannot take the inputs {self._input_names}: {error}") from None


def _callable(code: bytes) -> Callable[..., Any]:
    target, args = _code.loads(code)
    made = target(*args) if isinstance(target, type) else target
    if not callable(made):
        raise TypeError(f"{type(made).__name__!r} object is not callable")
    return functools.partial(made, *args) if args and made is target else made


def _as_declared(value: Any, info: driver.ValueInfo) -> Any:
    """By the rules for a request's inputs."""
    subject = f"output {info.name!r}"
    try:
        if not info.is_numeric:
            return conform.as_packable(value, info, subject)
        array = conform.as_array(_on_the_cpu(value), info.dtype, subject)
        conform.check_shape(array.shape, info, subject)
        return array if array.dtype == info.dtype else conform.converted(array, info.dtype, subject)
    except driver.InvalidRequestError as error:
        raise ExecutionError(str(error)) from None


def _on_the_cpu(value: Any) -> Any:
    """numpy cannot read a PyTorch tensor that is on a GPU, has a gradient, or is of bfloat16."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _reported(error: BaseException, kind: type[Exception]) -> Exception:
    """The traceback goes as a note, which keeps its lines."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_MACHINERY)]
    summary = type(error).__name__
    with contextlib.suppress(Exception):  # its `__str__` is the user's code too
        summary += f": {error}" if str(error) else ""
    reported = kind(_sendable(summary[:_LONGEST_SUMMARY]))
    if report.stack:
        lines = (line[:_LONGEST_SUMMARY] for line in "".join(report.format()).splitlines())
        reported.add_note(_sendable("\n".join(lines)[-_LONGEST_TRACEBACK:]))
    return reported


def _sendable(text: str) -> str:
    """The odd bytes of a file's name are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
