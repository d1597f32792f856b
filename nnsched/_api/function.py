"""Python code as a model."""

import copy
import functools
import inspect
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnsched import _code, _wire
from nnsched._api import arguments
from nnsched._errors import InvalidModelError, InvalidRequestError, describe
from nnsched._graph import FunctionFile, ValueInfo
from nnsched._os.descriptors import Descriptor

Declared = Mapping[str, tuple[DTypeLike, Sequence[int | None]]]


class Function:
    """Python code as a model, for `Runtime.compile`. It runs in a worker process, and is scheduled like any other.

    The code takes the inputs by keyword, and returns a mapping of the outputs. Inputs are arrays, which it may change
    or keep; one of over 1 MB is copied only then. Text is an array of `str` objects. Outputs are converted as a
    request's inputs are, so lists, numbers and PyTorch's tensors will do. Any exception, even `SystemExit`, ends the
    request with `ExecutionError`.

    Args:
        target: A function, a class whose instances are callable, or "module:name" for one that only the worker is to
            import. It may not be asynchronous or a generator. One instance of a class serves every request.
        inputs: Maps each input's name to `(dtype, shape)`. Use `str` for text, and None for an axis of any size.
        outputs: The same for the outputs. There must be at least one.
        args: Given to a class once, to make its instance; or to a function in every call, before the inputs. They are
            pickled, as are the globals that the code uses.
        threads: The number of cores that a call takes, up to those of the device.

    **Batches.** Calls are joined only if it is compiled with `max_batch`, by which you promise that rows are
    independent. If a joined call fails, its requests are called again one by one.

    **Instances.** No other program shares an instance. It is made anew after a crash, or a restart of the server; while
    that fails, requests get the error that a compile would. Its `__del__` and `atexit` handlers are not run.

    **The worker.** It has the environment variables that the runtime, or the server, started with. What a call prints
    has been written by the time of its result. Processes that the code starts are not paused or counted, and are killed
    with the worker unless they have left its process group.

    **Pauses.** Like any signal, a pause can cut short a raw `os.write` or `socket.send`; `print`, buffered files and
    `sendall` lose nothing. The clock runs on during a pause, so the code's own timeouts may expire.
    """

    def __init__(
        self,
        target: Callable[..., Any] | str,
        *,
        inputs: Declared,
        outputs: Declared,
        args: Iterable[Any] = (),
        threads: int = 1,
    ) -> None:
        if not isinstance(target, str):
            _check_target(target)
        if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
            raise InvalidRequestError(f"args is a {type(args).__name__}; expected a list or a tuple of arguments")
        self._target, self._name = _code.named(target) if isinstance(target, str) else target, _name_of(target)
        self._args, self._threads = tuple(args), arguments.count("threads", threads)
        self._inputs, self._outputs = _values("input", inputs), _values("output", outputs)
        if not self._outputs:
            raise InvalidRequestError("outputs is empty; expected at least one, even if nobody reads it")

    def __repr__(self) -> str:
        return f"Function({self._name})"


def function_name(function: Function) -> str:
    return function._name


def function_target(function: Function) -> tuple[Any, tuple[Any, ...]]:
    """With its arguments, for a caller that is to run it itself."""
    return copy.copy(function._target), function._args  # a copy of a name is what that names


def _name_of(target: object) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    name = target.rpartition(":")[2] if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return str(name).strip("<>")


def function_file(function: Function, name: str) -> bytes:
    """It may block."""
    try:
        return _wire.encode(
            FunctionFile(
                inputs=function._inputs,
                outputs=function._outputs,
                threads=function._threads,
                python=sys.implementation.cache_tag,
                folder=os.fsencode(os.getcwd()),
                code=_code.dumps((function._target, function._args)),
            )
        )
    except Exception as error:
        raise InvalidModelError(
            f"{name} cannot be sent to a worker: {describe(error)}. Its `args`, and the globals that it uses, have to "
            "be pickled; make such an object in the `__init__` of a class instead"
        ) from error


def program_streams() -> tuple[Descriptor, ...]:
    """Standard output and error. What goes to one that has been closed is dropped."""

    def duplicate(fd: int) -> int:
        try:
            if os.get_inheritable(fd):  # otherwise the number has gone to some file that Python opened since
                return os.dup(fd)
        except OSError:
            pass
        return os.open(os.devnull, os.O_WRONLY)

    return tuple(Descriptor(duplicate(fd)) for fd in (1, 2))


def _check_target(target: object) -> None:
    kind = target if isinstance(target, type) else type(target)
    call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    if call is None:
        found = "a class with no `__call__`" if kind is target else f"a {kind.__name__}"
        raise InvalidRequestError(f"target is {found}; expected a function, or a class whose instances are callable")
    checks = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(check(each) for check in checks for each in (target, call)):
        raise InvalidRequestError("target is asynchronous or a generator; expected one that returns its outputs")


def _values(role: str, declared: object) -> tuple[ValueInfo, ...]:
    if not isinstance(declared, Mapping):
        raise InvalidRequestError(f"{role}s is a {type(declared).__name__}; expected a mapping: name → (dtype, shape)")
    return tuple(_value(name, given, f"{role} {name!r}") for name, given in declared.items())


def _value(name: object, given: object, subject: str) -> ValueInfo:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidRequestError(f"{subject} is misnamed; expected one line of text")
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InvalidRequestError(f"{subject} is {given!r}; expected (dtype, shape), such as ('float32', (None, 3))")
    dtype, shape = given
    if not isinstance(shape, tuple | list) or not all(map(_is_size, shape)):
        raise InvalidRequestError(f"{subject} has the shape {shape!r}; expected a tuple of sizes, with None for any")
    return ValueInfo(name, _dtype(dtype, subject), tuple(None if size is None else int(size) for size in shape))


def _is_size(size: object) -> bool:
    return size is None or (isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) >= 0)


def _dtype(given: Any, subject: str) -> np.dtype[Any]:
    wrong = InvalidRequestError(f"{subject} has the dtype {given!r}; expected a type of number, bool or str")
    try:
        dtype = _wire.dtype_named(given) if isinstance(given, str) else np.dtype(given)
    except (AttributeError, SyntaxError, TypeError, ValueError):
        raise wrong from None
    if (
        dtype.kind in "UT"
        or given is object
        or given == "object"
        or (isinstance(given, np.dtype) and dtype.kind == "O")
    ):
        return np.dtype(object)  # as a model's `inputs` have it for text
    if given is None or not dtype.isnative or not re.match("bool|u?int|b?float|complex", dtype.name):
        raise wrong
    return dtype
