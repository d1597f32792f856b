"""Starts child processes, talks to them, and makes sure that they end."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import anyio
from anyio.abc import TaskGroup

from nnsched._errors import DeviceLostError, Error, ResourceExhaustedError
from nnsched._workers import messages
from nnsched._workers.channel import CallerEnd, HasDescriptor

Role = Literal["finder", "helper", "worker"]
Expected = TypeVar("Expected", bound=messages.Message)
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # numpy would start a thread for each core in every child, and they spin.
    "OPENBLAS_NUM_THREADS": "1",
}


class Spawner:
    """Starts children from one thread that lasts until `close`.

    The kernel kills a child when the *thread* that started it ends, which covers SIGKILL of the caller.
    """

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "nnsched-spawner")
        self._limiter = anyio.CapacityLimiter(1)
        self._children: list[subprocess.Popen[bytes]] = []

    async def spawn(
        self, role: Role, title: str, on_job_reply: Callable[[Any], None] = lambda reply: None
    ) -> "Process":
        """`title` names the child in errors. It runs until it is killed, or the task group is cancelled."""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            try:
                pairs = [socket.socketpair() for _ in ("control", "jobs", "output")]
                near = [ours.enter_context(pair[0]) for pair in pairs]
                far = [theirs.enter_context(pair[1]).fileno() for pair in pairs]
                started = self._thread.submit(self._start, role, *far)
                child = await anyio.to_thread.run_sync(started.result, limiter=self._limiter)
                pidfd = os.pidfd_open(child.pid)
            except OSError as error:
                raise ResourceExhaustedError(f"cannot start {title}: {error}") from None
            ours.pop_all()
        process = Process(title, child, pidfd, *near)
        self._tasks.start_soon(process.serve, on_job_reply)
        return process

    def _start(self, role: Role, control: int, jobs: int, output: int) -> subprocess.Popen[bytes]:
        arguments = [role, str(os.getpid()), str(control), str(jobs)]
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "nnsched._workers.main", *arguments],
            # The child finds nnsched and the drivers wherever the caller did.
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(control, jobs),
            process_group=0,  # out of reach of the terminal's Ctrl-C and `fg`
        )
        self._children = [*(other for other in self._children if other.returncode is None), child]
        return child

    def close(self) -> None:
        self._thread.shutdown()
        # Any left were still starting when the event loop was torn down.
        for child in self._children:
            child.kill()
            child.wait()


class Call:
    """A request that is on its way."""

    def __init__(self, process: "Process") -> None:
        self.process = process
        self._answered = anyio.Event()
        self._answer: messages.Reply | Error = messages.Ok()

    def answer(self, answer: messages.Reply | Error) -> None:
        self._answer = answer
        self._answered.set()

    async def result(self, expected: type[Expected]) -> Expected:
        await self._answered.wait()
        answer = self._answer
        if isinstance(answer, messages.Failure):
            raise answer.error()
        if isinstance(answer, Error):
            raise answer
        assert isinstance(answer, expected)
        return answer


class Process:
    """A child, as the event loop sees it. When `gone` is set, it can touch no memory any more."""

    _ids = itertools.count()

    def __init__(
        self,
        title: str,
        child: subprocess.Popen[bytes],
        pidfd: int,
        control: socket.socket,
        jobs: socket.socket,
        output: socket.socket,
    ) -> None:
        self.id = next(self._ids)
        self.pid = child.pid
        self.control = CallerEnd(control, messages.Reply)
        self.jobs = CallerEnd(jobs, messages.JobReply)
        self.gone = anyio.Event()
        self.doomed = False  # it has been killed, and may not be gone yet
        self._paused = self._hushed = self._stopped = False
        self.obituary = f"{title} was stopped"
        self._title = title
        self._child = child
        self._pidfd = pidfd
        self._output = output
        self._last_words = b""
        self._calls: collections.deque[Call] = collections.deque()

    def call(self, request: messages.Request, files: Sequence[HasDescriptor] = ()) -> Call:
        """A child answers its requests in order."""
        call = Call(self)
        if self.gone.is_set():
            call.answer(DeviceLostError(self.obituary))
        else:
            self.control.send(request, files)
            self._calls.append(call)
        return call

    def is_busy(self) -> bool:
        """Whether a request is unanswered."""
        return bool(self._calls)

    def kill(self) -> None:
        # Not SIGTERM: a child holds nothing worth saving, and a stopped one would not act on it.
        self._child.kill()
        self.doomed = True

    def pause(self, paused: bool) -> None:
        """For the sake of its job's betters."""
        self._paused = paused
        self._stop_or_continue()

    def hush(self, hushed: bool) -> None:
        """To keep its start or a compile out of the way of urgent work."""
        self._hushed = hushed
        self._stop_or_continue()

    def _stop_or_continue(self) -> None:
        # By signal, because a nice value cannot be taken back without privileges.
        if (stop := self._paused or self._hushed) != self._stopped and not self.doomed:
            self._stopped = stop
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGSTOP if stop else signal.SIGCONT)

    async def serve(self, on_job_reply: Callable[[Any], None]) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, self.control, lambda reply: self._calls.popleft().answer(reply))
                tasks.start_soon(self._read, self.jobs, on_job_reply)
                tasks.start_soon(self.control.write)
                tasks.start_soon(self.jobs.write)
                tasks.start_soon(self._keep_last_words)
                await anyio.wait_readable(self._pidfd)
                tasks.cancel_scope.cancel()
        finally:
            self.kill()
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.wait_readable(self._pidfd)
            finally:
                self._bury()

    async def _read(self, channel: CallerEnd, deliver: Callable[[Any], None]) -> None:
        await channel.read(deliver)
        self.kill()

    async def _keep_last_words(self) -> None:
        while self._read_output():
            await anyio.wait_readable(self._output)

    def _read_output(self) -> bool:
        """Whether more may come."""
        try:
            data = self._output.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True
        self._last_words = (self._last_words + data)[-400:]
        return bool(data)

    def _bury(self) -> None:
        status = self._child.wait()
        self._read_output()
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        said = self._last_words.decode(errors="replace").strip().rpartition("\n")[2]
        self.obituary = f"{self._title} {how}{f'; its last output: {said}' if said else ''}"
        self.control.close()
        self.jobs.close()
        self._output.close()
        os.close(self._pidfd)
        self.gone.set()
        while self._calls:
            self._calls.popleft().answer(DeviceLostError(self.obituary))
