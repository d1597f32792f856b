"""Every error that nnsched raises."""

import copy
import errno
from collections.abc import Mapping
from typing import Literal

from nnsched._text import printable_lines
from nnsched._timing import Timing

Phase = Literal["compile", "refused", "fenced", "queued", "running"]


class Error(Exception):
    """The base of every nnsched error. Your tests can build any of them.

    Control characters in a message are spelt out, so that a name from a file cannot drive a terminal.
    """

    def __str__(self) -> str:
        return printable_lines(super().__str__().split("\n"))  # it may quote a name from a file


class InvalidModelError(Error, ValueError):
    """The model breaks a rule. It is also a `ValueError`."""


class InvalidRequestError(Error, ValueError):
    """The arguments of a call break a rule. It is also a `ValueError`."""


class UnsupportedError(Error):
    """No allowed device can run an operation, a driver is not installed, or nnsched cannot run on this system."""


class DeadlineMissedError(Error, TimeoutError):
    """The deadline has passed, or could not have been met. It is also a `TimeoutError`.

    The message says where the request was, what was in its way, and whether your event loop was blocked.

    Attributes:
        phase: Where the request was. "fenced" is waiting for a fence or a pending input. "queued" is waiting for a
            device, between steps too. "running" is on a device. "refused" is given up early, as it could not have been
            in time. "compile" is for the `timeout` of a compile.
        transient: Whether trying again could help. It is false where even an idle machine would miss this `timeout`.
            For a `deadline` it is always true.
        timing: Where its time went.
        behind: Maps each model's name to the seconds for which it held this request up, or for a refusal would have,
            with the longest first. The model's own other requests count under its name, and a pending input under its
            producer's.
    """

    def __init__(
        self,
        message: str = "",
        *,
        phase: Phase = "running",
        transient: bool = True,
        timing: Timing | None = None,
        behind: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(message)
        self.phase = phase
        self.transient = transient
        self.timing = timing or Timing(0.0, 0.0, ())
        self.behind = dict(behind or {})

    def __reduce__(self) -> tuple[object, ...]:
        # OSError, the base of TimeoutError, is only sure to keep `args`.
        return type(self), self.args, self.__dict__


class ResourceExhaustedError(Error):
    """A queue or memory is full, or a model does not fit in `model_memory`.

    Attributes:
        transient: Whether trying again could help. It is false if the request could never fit.
    """

    def __init__(self, message: str = "", *, transient: bool = True) -> None:
        super().__init__(message)
        self.transient = transient


class OutputTooSmallError(Error):
    """A target in `into` cannot hold its output.

    Attributes:
        shapes: The shape of every output that `into` names.
    """

    def __init__(self, message: str = "", *, shapes: Mapping[str, tuple[int, ...]] | None = None) -> None:
        super().__init__(message)
        self.shapes = dict(shapes or {})


class DependencyError(Error):
    """A fence or an execution that this request waited for has failed. That error is the `__cause__`.

    If that was a missed deadline, this is a `DeadlineMissedError` too.
    """

    _origin: str | None = None


class DependencyMissedError(DependencyError, DeadlineMissedError):
    """An earlier execution has missed its deadline. So the chain is late, whichever part of it is awaited."""

    def __init__(self, message: str = "", *, transient: bool = True, behind: Mapping[str, float] | None = None) -> None:
        super().__init__(message, phase="fenced", transient=transient, behind=behind)


class ExecutionError(Error):
    """The engine rejected this request's data, or a `Function` raised an exception."""


class DeviceLostError(Error):
    """The device failed, and no other could take over."""


class StateLostError(DeviceLostError):
    """A state was lost with the server that held it. Its requests get this `DeviceLostError` until it is reset."""


class ExecutionCancelledError(Error):
    """The execution was cancelled."""


class SupersededError(ExecutionCancelledError):
    """A newer request with the same `supersede` key took this one's place. It is an `ExecutionCancelledError`."""


class ClosedError(Error):
    """The runtime or the model is closed, or the server is not there.

    Attributes:
        transient: Whether the server is only away, so that the same call will work when one is back.
    """

    def __init__(self, message: str = "", *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class WrongLoopError(Error, RuntimeError):
    """A runtime was used away from its event loop, or in a forked child. It is also a `RuntimeError`."""


class FilesWantedError(Exception):
    """A model came to a server without these external files, for which its program is to be asked. No user sees it."""

    def __init__(self, locations: list[str]) -> None:
        self.locations = locations


def refusal(text: str, error: BaseException, default: type[Error]) -> Error:
    """For a system call that failed: `default`, unless the cause is a lack of descriptors or memory."""
    lacking = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return (ResourceExhaustedError if lacking else default)(f"{text}: {getattr(error, 'strerror', None) or error}")


def describe(error: BaseException) -> str:
    """One line on a failure in an engine, a parser or a driver. Its notes follow, such as a function's traceback."""
    text = "\n".join([" ".join(str(error).split()), *map(str, getattr(error, "__notes__", ()))])
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def dependency_error(subject: str, cause: BaseException | None) -> DependencyError:
    # Quoting only the origin keeps the message short at the end of a long chain.
    origin = getattr(cause, "_origin", None) or f"{type(cause).__name__}: {cause}"
    message = f"something that {subject} waited for has failed: {origin}"
    error = DependencyError(message)
    if isinstance(cause, DeadlineMissedError):
        error = DependencyMissedError(message, transient=cause.transient, behind=cause.behind)
    error.__cause__, error._origin = cause, origin  # noqa: SLF001
    return error


def duplicate(error: Error) -> Error:
    """A copy to raise in its place. Raising gives an error a traceback, which keeps every frame in it alive."""
    twin = copy.copy(error)
    twin.__cause__ = error.__cause__
    return twin


def labelled(error: Error, label: str | None) -> Error:
    if label is None:
        return error
    twin = duplicate(error)
    twin.args = (f"{error} [label {label!r}]",)
    return twin


def internal_error(subject: str, cause: BaseException) -> Error:
    """For a fault in nnsched itself, which is to end one request rather than all."""
    if isinstance(cause, Error):
        return cause.with_traceback(None)  # whose frames would hold the request's memory
    error = Error(f"nnsched failed on {subject}: {describe(cause)}")
    error.__cause__ = cause
    return error
