"""Starts child processes, and makes sure that they end.

Only one, the *root*, is started anew. Helpers are forked from it, and so is a *parent* for each driver in use, which
imports the engine. Workers are forked from those. The kernel kills each process when the one above it ends.
"""

import concurrent.futures
import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from anyio.abc import TaskGroup

from nnsched._errors import DeviceLostError, Error, ResourceExhaustedError, UnsupportedError
from nnsched._loop import Tasks, in_thread
from nnsched._os import process as linux
from nnsched._protocol import messages, questions, to_helper, to_parent, to_worker
from nnsched._protocol.async_end import AsyncEnd
from nnsched._protocol.to_parent import ChildKind
from nnsched._supervision.on_demand import OnDemand
from nnsched._supervision.process import Errands, Process

# What each kind sends on its control channel, and on its job channel.
_MESSAGES: dict[ChildKind, tuple[object, object]] = {
    "finder": (messages.Discovered | to_worker.Described | messages.Failure, messages.Ok),
    "helper": (to_helper.Reply, to_helper.Asking | questions.Consult),
    "parent": (to_parent.Reply, messages.Ok),
    "worker": (to_worker.Reply, to_worker.JobReply),
}
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # numpy would start a thread for each core. They spin, and a process that has threads cannot be forked.
    "OPENBLAS_NUM_THREADS": "1",
    "NNSCHED_EXEC": "",  # a worker's sessions are the engine's own, even under `nnsched exec`
}
_SECONDS_A_PARENT_STAYS = 3  # after its last worker


def start_child(kind: ChildKind, control: int, jobs: int, output: int) -> subprocess.Popen[bytes]:
    """The kernel kills it when the *thread* that calls this ends, which covers SIGKILL of the caller."""
    if getattr(sys, "frozen", False) or "__compiled__" in globals() or not sys.executable:
        raise UnsupportedError(
            "nnsched starts its workers with a Python interpreter, and a frozen application (PyInstaller, cx_Freeze, "
            "Nuitka) has none: it would launch itself again; ship a virtual environment instead"
        )
    command = [sys.executable, "-P", "-m", "nnsched._children.main", kind, str(os.getpid()), str(control), str(jobs)]
    # The child finds nnsched and the drivers wherever the caller did.
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # Some libraries, such as onnxruntime-extensions, set this on import. Models would then be parsed in pure Python.
    environment.pop("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", None)
    with linux.sigterm_blocked():
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(control, jobs),
            process_group=0,  # out of reach of the terminal's Ctrl-C and `fg`
        )


def _ignore(message: object) -> None:
    pass


class Spawner:
    def __init__(self, group: TaskGroup, tasks: Tasks) -> None:
        self._group, self._tasks = group, tasks
        self._starts: list[concurrent.futures.Future[subprocess.Popen[bytes]]] = []
        self._root = OnDemand(self._start_root, tasks)
        self._parents: dict[str, OnDemand[Process]] = {}  # by driver
        self._seconds_unused: dict[str, int] = {}
        self._parent_of: dict[Process, Process | None] = {}

    @property
    def processes(self) -> list[Process]:
        return [process for process in self._parent_of if not process.is_doomed]

    async def spawn(self, kind: ChildKind, title: str, on_job_message: Callable[[Any], None] = _ignore) -> Process:
        """`title` names the child in errors. It runs until it is killed, or the task group is cancelled.

        Call this in one of the runtime's own tasks: a child whose caller was cancelled would never be reaped.
        """
        return await self._spawn_from(self._root, kind, title, on_job_message)

    async def spawn_worker(
        self, driver: str, title: str, on_job_message: Callable[[Any], None], errands: Errands
    ) -> Process:
        if driver not in self._parents:
            self._parents[driver] = OnDemand(functools.partial(self._start_parent, driver, errands), self._tasks)
        return await self._spawn_from(self._parents[driver], "worker", title, on_job_message)

    async def _spawn_from(
        self, source: OnDemand[Process], kind: ChildKind, title: str, on_job_message: Callable[[Any], None]
    ) -> Process:
        try:
            return await self._fork(await source.get(), kind, title, on_job_message)
        except DeviceLostError:  # the parent may have been killed for reasons of its own
            return await self._fork(await source.get(), kind, title, on_job_message)

    def tidy(self) -> None:
        """To be called once a second."""
        self._parent_of = {each: parent for each, parent in self._parent_of.items() if not each.gone.is_set()}
        for process in self.processes:
            process.check_pulse()
        in_use = set(self._parent_of.values())
        for driver, source in self._parents.items():
            parent = source.running
            if parent is None or parent in in_use or parent.is_busy or parent is self._root.running:
                self._seconds_unused[driver] = 0
            elif (seconds := self._seconds_unused.get(driver, 0) + 1) < _SECONDS_A_PARENT_STAYS:
                self._seconds_unused[driver] = seconds
            else:
                parent.kill()

    def close(self) -> None:
        # Any that is alive was still starting when the event loop was torn down.
        for start in self._starts:
            if not start.exception():
                _end_root(start.result())

    async def _start_parent(self, driver: str, errands: Errands) -> Process:
        parent = await self.spawn("parent", f"the process that imports driver {driver!r}")
        with errands.errand(parent):
            if (await parent.call(to_parent.Preload(driver)).result(messages.Found)).found:
                return parent
        parent.kill()
        return await self._root.get()  # so each worker imports the driver for itself

    async def _fork(
        self, parent: Process, kind: ChildKind, title: str, on_job_message: Callable[[Any], None]
    ) -> Process:
        call = parent.call(to_parent.Fork(kind))
        try:
            pid = (await call.result(to_parent.Forked)).pid
        except Error as error:
            raise type(error)(f"cannot start {title}: {error}") from None
        if len(call.files) < 4:  # the kernel drops those that this process has no room for
            call.files.clear()
            parent.call(to_parent.Reap(pid))
            raise ResourceExhaustedError(f"cannot start {title}: too many open files")
        *ends, pidfd = (file.detach() for file in call.files)
        control, jobs, output = (socket.socket(fileno=fd) for fd in ends)
        process = Process(
            title,
            pid=pid,
            pidfd=pidfd,
            control=AsyncEnd(control, _MESSAGES[kind][0], takes_descriptors=kind == "parent"),
            jobs=AsyncEnd(jobs, _MESSAGES[kind][1], takes_descriptors=kind == "helper"),
            output=output,
            on_job_message=on_job_message,
            reap=functools.partial(self._reap, parent, pid),
        )
        self._watch(process, parent)
        return process

    async def _reap(self, parent: Process, pid: int) -> int | None:
        """The root adopts the children of a parent that has died."""
        for each in filter(None, (parent, self._root.running)):
            with contextlib.suppress(Error):
                return (await each.call(to_parent.Reap(pid)).result(to_parent.Reaped)).status
        return None

    async def _start_root(self) -> Process:
        title = "the process that starts the others"
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            try:
                linux.check_kernel()
                near, far = [], []
                for one, other in (socket.socketpair() for _ in ("control", "jobs", "output")):
                    near.append(ours.enter_context(one))
                    far.append(theirs.enter_context(other).fileno())
                self._starts = [*self._starts[-1:], start := _start_on_own_thread(*far)]
                child = await in_thread(start.result)
                theirs.close()  # which leaves a descriptor for the next line
                pidfd = linux.open_pidfd(child.pid)
            except OSError as error:
                raise ResourceExhaustedError(f"cannot start {title}: {error}") from None
            ours.pop_all()

        async def reap() -> int:
            return _end_root(child)

        root = Process(
            title,
            pid=child.pid,
            pidfd=pidfd,
            control=AsyncEnd(near[0], to_parent.Reply, takes_descriptors=True),
            jobs=AsyncEnd(near[1], messages.Ok),
            output=near[2],
            on_job_message=_ignore,
            reap=reap,
            goes_last=True,
        )
        self._watch(root, None)
        return root

    def _watch(self, process: Process, parent: Process | None) -> None:
        self._parent_of[process] = parent
        self._group.start_soon(process.serve)


def _start_on_own_thread(control: int, jobs: int, output: int) -> concurrent.futures.Future[subprocess.Popen[bytes]]:
    """The root dies with the thread that starts it, so that one lives as long as the root does.

    It is a daemon, since Python ends the threads of a pool, and waits for any others, once the main thread returns.
    """
    start: concurrent.futures.Future[subprocess.Popen[bytes]] = concurrent.futures.Future()

    def start_and_outlive() -> None:
        try:
            child = start_child("parent", control, jobs, output)
        except Exception as error:
            start.set_exception(error)
        else:
            start.set_result(child)
            linux.wait_without_reaping(child.pid)

    threading.Thread(target=start_and_outlive, name="nnsched-spawner", daemon=True).start()
    return start


def _end_root(child: subprocess.Popen[bytes]) -> int:
    if child.returncode is None:
        linux.kill_group(child.pid)
    return child.wait()
