"""Starts child processes, and makes sure that they end.

Only one, the *root*, is started anew. A *parent* for each driver in use is forked from it, and imports the engine.
Workers are forked from those. The kernel kills each process when the one above it ends.
"""

import contextlib
import functools
import socket
from collections.abc import Callable
from typing import Any

from anyio.abc import TaskGroup

from nnsched._errors import DeviceLostError, Error, ResourceExhaustedError, UnsupportedError
from nnsched._loop import Tasks, in_thread
from nnsched._os import process as linux
from nnsched._planning.setup import HOME_ENGINES, DeviceConfig
from nnsched._protocol import messages, questions, to_helper, to_parent, to_worker
from nnsched._protocol.async_end import AsyncEnd
from nnsched._protocol.to_parent import ChildKind
from nnsched._supervision import root
from nnsched._supervision.on_demand import OnDemand
from nnsched._supervision.process import Errands, Process

# What each kind sends on its control channel, and on its job channel.
_MESSAGES: dict[ChildKind, tuple[object, object]] = {
    "finder": (messages.Discovered | to_worker.Described | messages.Failure, messages.Ok),
    "helper": (to_helper.Reply, to_helper.Asking | questions.Consult),
    "parent": (to_parent.Reply, messages.Ok),
    "worker": (to_worker.Reply, to_worker.JobReply),
}
_SECONDS_A_PARENT_STAYS = 3  # after its last child
# Nearly every runtime needs this engine at once, in a finder, a helper and a worker. So they share one import of it.
_USUAL_DRIVER = HOME_ENGINES["onnx"].driver


def check_interpreter() -> None:
    if not root.has_interpreter():
        raise UnsupportedError(
            "nnsched starts its workers with a Python interpreter, and a frozen application (PyInstaller, cx_Freeze, "
            "Nuitka) has none: it would launch itself again; ship a virtual environment instead"
        )


def _ignore(message: object) -> None:
    pass


class Spawner:
    def __init__(self, group: TaskGroup, tasks: Tasks) -> None:
        self._group, self._tasks = group, tasks
        self._starts: list[root.Root] = []  # the latest two
        self._root = OnDemand(self._start_root, tasks)
        self._parents: dict[tuple[str, bytes], OnDemand[Process]] = {}  # by a driver's name and code
        self._seconds_unused: dict[tuple[str, bytes], int] = {}
        self._parent_of: dict[Process, Process | None] = {}

    @property
    def processes(self) -> list[Process]:
        return [process for process in self._parent_of if not process.is_doomed]

    async def spawn_finder(self, driver: str, title: str, errands: Errands) -> Process:
        """`title` names the child in errors. It runs until it is killed, or the task group is cancelled.

        Call these in one of the runtime's own tasks: a child whose caller was cancelled would never be reaped.
        """
        source = self._parent(DeviceConfig(driver, driver, {}), errands) if driver == _USUAL_DRIVER else self._root
        return await self._spawn_from(source, "finder", title, _ignore)

    async def spawn_helper(self, on_job_message: Callable[[Any], None]) -> Process:
        usual = self._parents.get((_USUAL_DRIVER, b""))
        source = usual if usual and usual.running else self._root
        return await self._spawn_from(source, "helper", "the helper process", on_job_message)

    async def spawn_worker(
        self, device: DeviceConfig, title: str, on_job_message: Callable[[Any], None], errands: Errands
    ) -> Process:
        return await self._spawn_from(self._parent(device, errands), "worker", title, on_job_message)

    def _parent(self, device: DeviceConfig, errands: Errands) -> OnDemand[Process]:
        driver = device.driver, device.code
        if driver not in self._parents:
            self._parents[driver] = OnDemand(functools.partial(self._start_parent, device, errands), self._tasks)
        return self._parents[driver]

    async def _spawn_from(
        self, source: OnDemand[Process], kind: ChildKind, title: str, on_job_message: Callable[[Any], None]
    ) -> Process:
        try:
            return await self._fork(await source.get(), kind, title, on_job_message)
        except DeviceLostError:  # the parent may have been killed for reasons of its own
            return await self._fork(await source.get(), kind, title, on_job_message)

    def keep_parent(self, device: DeviceConfig) -> None:
        """For a while longer, though it may have no children."""
        self._seconds_unused.pop((device.driver, device.code), None)

    def tidy(self) -> None:
        """To be called once a second."""
        self._parent_of = {each: parent for each, parent in self._parent_of.items() if not each.gone.is_set()}
        for process in self.processes:
            process.check_pulse()
        in_use = set(self._parent_of.values())
        for driver, source in self._parents.items():
            parent = source.running
            seconds = self._seconds_unused.get(driver, 0) + 1
            if parent is None or parent in in_use or parent.is_busy or parent is self._root.running:
                self._seconds_unused[driver] = 0
            elif seconds < _SECONDS_A_PARENT_STAYS:
                self._seconds_unused[driver] = seconds
            else:
                parent.kill()

    def close(self) -> None:
        # Any that is alive was still starting when the event loop was torn down.
        for start in self._starts:
            start.end()

    async def _start_parent(self, device: DeviceConfig, errands: Errands) -> Process:
        title = f"the process that imports driver {device.driver!r}"
        parent = await self._spawn_from(self._root, "parent", title, _ignore)
        with errands.errand(parent):
            if (await parent.call(to_parent.Preload(device)).result(messages.Found)).found:
                return parent
        # The import has left the process unsafe to fork, so each worker is to import the driver for itself.
        parent.kill()
        return await self._root.get()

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
        check_interpreter()
        with contextlib.ExitStack() as on_failure:
            try:
                linux.check_kernel()
                start = root.take()
                self._starts = [*self._starts[-1:], start]
                for end in start.ends:
                    on_failure.enter_context(end)
                child = start.started.result() if start.started.done() else await in_thread(start.started.result)
                pidfd = linux.open_pidfd(child.pid)
            except OSError as error:
                raise ResourceExhaustedError(f"cannot start {title}: {error}") from None
            on_failure.pop_all()

        async def reap() -> int | None:
            return start.end()

        control, jobs, output = start.ends
        process = Process(
            title,
            pid=child.pid,
            pidfd=pidfd,
            control=AsyncEnd(control, to_parent.Reply, takes_descriptors=True),
            jobs=AsyncEnd(jobs, messages.Ok),
            output=output,
            on_job_message=_ignore,
            reap=reap,
            goes_last=True,
        )
        self._watch(process, None)
        return process

    def _watch(self, process: Process, parent: Process | None) -> None:
        self._parent_of[process] = parent
        self._group.start_soon(process.serve)
