"""A process that others are forked from. It imports what they need and runs none of it, so it has one thread.

A fork takes a few milliseconds where an import takes hundreds, and all children share the pages of what was imported.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from nnsched import _wire
from nnsched._children.adapter import driver_class
from nnsched._errors import ResourceExhaustedError
from nnsched._os import process as linux
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import messages, to_parent, to_worker
from nnsched._protocol.channel import BlockingEnd
from nnsched.driver import _entry_points

# Gets the kind of child, its parent, and its two channels.
Become = Callable[[to_parent.ChildKind, int, int, int], NoReturn]


def serve(control_fd: int, jobs_fd: int, become: Become) -> None:
    control = BlockingEnd(control_fd, to_parent.Request)
    # Once for all the children. msgspec keeps what it works out about each class.
    _entry_points(tuple(sys.path))
    _wire.decoder(to_worker.Request)
    _wire.decoder(to_worker.JobRequest)
    for request in control:
        with contextlib.ExitStack() as opened:
            descriptors: list[int] = []
            try:
                match request:
                    case to_parent.Preload():
                        reply: to_parent.Reply = messages.Found(_preload(request.device))
                    case to_parent.Fork():
                        pid, descriptors = _fork(request.kind, opened, (control_fd, jobs_fd), become)
                        reply = to_parent.Forked(pid)
                    case to_parent.Reap():
                        reply = to_parent.Reaped(_reap(request.pid))
            except OSError as error:
                reply = messages.Failure.of(error, ResourceExhaustedError)
            with contextlib.suppress(ConnectionError):  # the runtime is closing
                control.send(reply, descriptors)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _preload(device: DeviceConfig) -> bool:
    try:
        driver_class(device).preload()
    except Exception:  # a worker will try again, and say what is wrong
        return False
    return linux.has_one_thread()


def _fork(
    kind: to_parent.ChildKind, opened: contextlib.ExitStack, own: tuple[int, ...], become: Become
) -> tuple[int, list[int]]:
    """Gives the child's number, and the descriptors for the runtime."""
    pairs = [[opened.enter_context(end) for end in socket.socketpair()] for _ in ("control", "jobs", "output")]
    # Without this, the child's first collection would write to every object, and so copy all the pages.
    gc.freeze()
    parent = os.getpid()
    pid = os.fork()
    if pid:
        pidfd = linux.open_pidfd(pid)
        opened.callback(os.close, pidfd)
        return pid, [*(near.fileno() for near, _ in pairs), pidfd]

    control, jobs, output = (far.detach() for _, far in pairs)
    opened.close()
    for stream in 1, 2:
        os.dup2(output, stream)
    for fd in (*own, output):
        os.close(fd)
    numbers = sys.modules.get("numpy.random")
    if numbers:
        numbers.seed()  # or all children would draw the same numbers
    become(kind, parent, control, jobs)


def _reap(pid: int) -> int:
    if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:  # it raises if that is no child
        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
