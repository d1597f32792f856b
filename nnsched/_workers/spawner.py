"""Starts child processes, and makes sure that they end."""

import concurrent.futures
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup

from nnsched._errors import ResourceExhaustedError
from nnsched._workers.process import Process

Role = Literal["finder", "helper", "worker"]
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # numpy would start a thread for each core in every child, and they spin.
    "OPENBLAS_NUM_THREADS": "1",
}


def start_child(role: Role, control: int, jobs: int, output: int) -> subprocess.Popen[bytes]:
    """The kernel kills it when the *thread* that calls this ends, which covers SIGKILL of the caller."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "nnsched._workers.main", role, str(os.getpid()), str(control), str(jobs)],
        # The child finds nnsched and the drivers wherever the caller did.
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=(control, jobs),
        process_group=0,  # out of reach of the terminal's Ctrl-C and `fg`
    )


class Spawner:
    """Starts children from one thread that lasts until `close`."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "nnsched-spawner")
        self._limiter = anyio.CapacityLimiter(1)
        self._children: list[subprocess.Popen[bytes]] = []
        self._processes: list[Process] = []

    async def spawn(self, role: Role, title: str, on_job_reply: Callable[[Any], None] = lambda reply: None) -> Process:
        """`title` names the child in errors. It runs until it is killed, or the task group is cancelled."""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            try:
                near, far = [], []
                for one, other in (socket.socketpair() for _ in ("control", "jobs", "output")):
                    near.append(ours.enter_context(one))
                    far.append(theirs.enter_context(other).fileno())
                started = self._thread.submit(self._start, role, *far)
                child = await anyio.to_thread.run_sync(started.result, limiter=self._limiter)
                theirs.close()  # which leaves a descriptor for the next line
                pidfd = os.pidfd_open(child.pid)
            except OSError as error:
                raise ResourceExhaustedError(f"cannot start {title}: {error}") from None
            ours.pop_all()
        process = Process(title, child, pidfd, *near)
        self._tasks.start_soon(process.serve, on_job_reply)
        self._processes.append(process)
        return process

    def check_pulses(self) -> None:
        """To be called once a second."""
        self._processes = [process for process in self._processes if not process.doomed]
        for process in self._processes:
            process.check_pulse()

    def _start(self, role: Role, control: int, jobs: int, output: int) -> subprocess.Popen[bytes]:
        child = start_child(role, control, jobs, output)
        self._children = [*(other for other in self._children if other.returncode is None), child]
        return child

    def close(self) -> None:
        self._thread.shutdown()
        # Any left were still starting when the event loop was torn down.
        for child in self._children:
            child.kill()
            child.wait()
