"""Checks a model with no runtime. It has a helper process of its own, so that a parser's crash stays there."""

import concurrent.futures
import contextlib
import os
import queue
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from nnsched._compiling.source import Source
from nnsched._errors import InvalidModelError, ResourceExhaustedError
from nnsched._graph import Validation, WholeFormat
from nnsched._options import Level
from nnsched._os.descriptors import Memfd
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import messages, to_helper
from nnsched._protocol.channel import BlockingEnd
from nnsched._protocol.client import ModelData
from nnsched._supervision.process import describe_end
from nnsched._supervision.root import start_child
from nnsched._supervision.spawner import check_interpreter

# Starting it takes far longer than most models do, so it waits this long for the next.
_LINGER = 1.0
_Helper = tuple[subprocess.Popen[bytes], BlockingEnd]
_Task = tuple[Callable[[_Helper], Any], concurrent.futures.Future[Any]]
_Answer = TypeVar("_Answer")


def recognise_model(model: ModelData, devices: Sequence[DeviceConfig]) -> to_helper.Summary:
    """The drivers of these devices are asked about it before the installed ones. This call blocks."""
    source = Source(model)
    return _validator.submit(lambda helper: _load(helper, source, devices)).result()


def check_model(model: ModelData, devices: Sequence[DeviceConfig] = ()) -> Validation:
    """This call blocks."""
    source = Source(model)
    found = model.options.format or _validator.submit(lambda helper: _validate(helper, source, devices)).result()
    if isinstance(found, Validation):
        return found
    source.whole_files(found)
    reasons = [f"it is {found.title}, which only its driver can read; nothing in it has been checked"]
    return Validation(Level.L1, {}, (*reasons, "loading it runs code") if found.runs_code else tuple(reasons))


class _Validator:
    """A thread that lives as long as its helper does."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._is_running = False

    def submit(self, ask: Callable[[_Helper], _Answer]) -> concurrent.futures.Future[_Answer]:
        future: concurrent.futures.Future[_Answer] = concurrent.futures.Future()
        with self._lock:
            self._tasks.put((ask, future))
            if not self._is_running:
                threading.Thread(target=self._serve, name="nnsched-validator", daemon=True).start()
                self._is_running = True
        return future

    def _next(self) -> _Task | None:
        with contextlib.suppress(queue.Empty):
            return self._tasks.get(timeout=_LINGER)
        with self._lock:
            self._is_running = not self._tasks.empty()
            return self._tasks.get() if self._is_running else None

    def _serve(self) -> None:
        with contextlib.ExitStack() as running:
            helper = None
            while task := self._next():
                ask, future = task
                try:
                    helper = helper or running.enter_context(_helper())
                    future.set_result(ask(helper))
                except Exception as error:
                    if helper and helper[0].poll() is not None:
                        running.close()
                        helper = None
                    future.set_exception(error)
                del task, ask, future


@contextlib.contextmanager
def _helper() -> Iterator[_Helper]:
    check_interpreter()
    try:
        ours, theirs = socket.socketpair()
        with ours, theirs, socket.socket(socket.AF_UNIX) as unused:
            child = start_child("helper", theirs.fileno(), unused.fileno(), subprocess.DEVNULL)
            channel = BlockingEnd(ours.detach(), to_helper.Reply)
    except OSError as error:
        raise ResourceExhaustedError(f"cannot start the helper process: {error}") from None
    with child, contextlib.closing(channel):
        try:
            yield child, channel
        finally:
            child.kill()


def _load(helper: _Helper, source: Source, devices: Sequence[DeviceConfig]) -> to_helper.Summary:
    request, files = source.request(Memfd("model"), devices)
    reply = _call(helper, source, request, [file.fileno() for file in files])
    assert isinstance(reply, to_helper.Loaded)
    return reply.summary


def _validate(helper: _Helper, source: Source, devices: Sequence[DeviceConfig]) -> Validation | WholeFormat:
    format = _load(helper, source, devices).format
    if isinstance(format, WholeFormat):
        return format
    reply = _call(helper, source, to_helper.Validate(), [])
    assert isinstance(reply, to_helper.Validated)
    return reply.validation


def _call(helper: _Helper, source: Source, request: to_helper.Request, descriptors: list[int]) -> to_helper.Reply:
    child, channel = helper
    try:
        channel.send(request, descriptors)
        reply: to_helper.Reply = next(iter(channel))
    except (OSError, StopIteration):
        end = describe_end(child.wait())
        raise InvalidModelError(f"{source.where}: while working on it, the helper process {end}") from None
    if isinstance(reply, messages.Failure):
        error = reply.error()
        raise type(error)(f"{source.where}: {error}")
    return reply


_validator = _Validator()
os.register_at_fork(after_in_child=_validator.reset)
