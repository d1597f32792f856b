"""Starts the one child that is not forked, the *root*.

It takes as long to start as nnsched takes to import, so `import nnsched` starts a *spare* one for the first runtime to
take. That is why this module imports only the standard library. A spare ends if no runtime has taken it within five
seconds, or if the program forks or connects to a server. It is not used if the program has changed its environment,
folder, cores, limits or user meanwhile.
"""

import concurrent.futures
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from typing import Literal

_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # numpy would start a thread for each core. They spin, and a process that has threads cannot be forked.
    "OPENBLAS_NUM_THREADS": "1",
    "OPENBLAS_THREAD_TIMEOUT": "4",  # for a function that is given more, or they would spin for 0.1 s after each call
    "NNSCHED_EXEC": "",  # a worker's sessions are the engine's own, even under `nnsched exec`
}
_SECONDS_A_SPARE_WAITS = 5
_INHERITED_STATUS = rb"(?m)^(?:Umask|[UG]id|Groups|NSsid|Cap|NoNewPrivs|Seccomp|Cpus_allowed|Mems_allowed).*$"


def has_interpreter() -> bool:
    return not getattr(sys, "frozen", False) and "__compiled__" not in globals() and bool(sys.executable)


def start_child(kind: Literal["helper", "parent"], control: int, jobs: int, output: int) -> subprocess.Popen[bytes]:
    """The kernel kills it when the *thread* that calls this ends, which covers SIGKILL of the caller."""
    command = [sys.executable, "-P", "-m", "nnsched._children.main", kind, str(os.getpid()), str(control), str(jobs)]
    # So the child has it blocked from its first instruction, until it has a handler.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return subprocess.Popen(
            command,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(control, jobs),
            process_group=0,  # out of reach of the terminal's Ctrl-C and `fg`
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment() -> dict[str, str]:
    # The child finds nnsched and the drivers wherever the caller did.
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # Some libraries, such as onnxruntime-extensions, set this on import. Models would then be parsed in pure Python.
    environment.pop("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", None)
    return environment


class Root:
    """`ends` are the caller's, of its control channel, its job channel and its output.

    It dies with the thread that starts it, so that one lives as long as it does. The thread is a daemon, since Python
    ends the threads of a pool, and waits for any others, once the main thread returns.
    """

    def __init__(self, *, is_spare: bool = False) -> None:
        self.started: concurrent.futures.Future[subprocess.Popen[bytes]] = concurrent.futures.Future()
        self._is_settled = threading.Event()  # a runtime has taken it, or none will
        if not is_spare:
            self._is_settled.set()
        with contextlib.ExitStack() as opened:
            pairs = [[opened.enter_context(end) for end in socket.socketpair()] for _ in ("control", "jobs", "output")]
            self.ends, far = [near for near, _ in pairs], [far for _, far in pairs]
            self._thread = threading.Thread(target=self._outlive, args=[far], name="nnsched-spawner", daemon=True)
            self._thread.start()
            opened.pop_all()

    def keep(self) -> None:
        self._is_settled.set()

    def end(self) -> int | None:
        """With all that it has forked. Gives its exit status, if it had started."""
        if self.started.exception():
            return None
        child = self.started.result()
        if child.returncode is None:  # so its number is still its own
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        return child.wait()

    def discard(self) -> None:
        """For one whose `ends` nothing has taken over."""
        self.end()
        for end in self.ends:
            end.close()
        self._is_settled.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _outlive(self, far: list[socket.socket]) -> None:
        try:
            with far[0], far[1], far[2]:
                child = start_child("parent", *(end.fileno() for end in far))
        except Exception as error:
            self.started.set_exception(error)
            return
        self.started.set_result(child)
        if not self._is_settled.wait(_SECONDS_A_SPARE_WAITS):
            dismiss_spare()
        if child.returncode is None:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # its status is left for `end`


_spare: list[tuple[Root, object]] = []  # at most one, with its circumstances; whichever thread pops it owns it


def start_spare() -> None:
    """Not where it could only take the caller's core. If it fails, the runtime that tries again will say why."""
    with contextlib.suppress(OSError, RuntimeError):
        if not _spare and has_interpreter() and len(os.sched_getaffinity(0)) > 1:
            circumstances = _circumstances()
            spare = Root(is_spare=True)
            _spare.append((spare, circumstances))
            if spare.started.exception():
                dismiss_spare()


def take() -> Root:
    """The spare one, if it is as one that started now would be. Otherwise a new one."""
    with contextlib.suppress(IndexError):
        spare, circumstances = _spare.pop()
        with contextlib.suppress(OSError):
            if circumstances == _circumstances() and spare.started.result().poll() is None:
                spare.keep()
                return spare
        spare.discard()
    return Root()


def dismiss_spare() -> None:
    with contextlib.suppress(IndexError):
        _spare.pop()[0].discard()


def _circumstances() -> object:
    """What a child inherits. A program may give up cores or privileges between its imports and its first runtime."""

    def read(name: str) -> bytes:
        with open(f"/proc/thread-self/{name}", "rb") as file:
            return file.read()

    links = ["cwd", "root", *(f"ns/{name}" for name in os.listdir("/proc/thread-self/ns"))]
    return (
        sys.executable,
        _environment(),
        re.findall(_INHERITED_STATUS, read("status")),
        [read(name) for name in ("limits", "cgroup")],
        [os.readlink(f"/proc/thread-self/{name}") for name in links],
        (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
    )


# A forked child could not use it, and from Python 3.12 a fork warns of the thread.
os.register_at_fork(before=dismiss_spare)
