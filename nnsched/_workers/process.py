"""One child process: talks to it, pauses it, and notices when it has died or hung."""

import collections
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import anyio

from nnsched._errors import DeviceLostError, Error
from nnsched._workers import messages
from nnsched._workers.channel import CallerEnd, HasDescriptor

Expected = TypeVar("Expected", bound=messages.Message)
# In checks of its pulse: how long a child may owe an answer and do nothing, and how long others may keep it stopped.
_PATIENCE, _FROZEN = 30, 3


def describe_end(status: int) -> str:
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


class Call:
    """A request that is on its way."""

    def __init__(self, process: "Process") -> None:
        self.process = process
        self._answered = anyio.Event()
        self._answer: messages.Reply | Error = messages.Ok()

    def answer(self, answer: messages.Reply | Error) -> None:
        self._answer = answer
        self._answered.set()

    async def failed_step(self) -> int | None:
        await self._answered.wait()
        return self._answer.step if isinstance(self._answer, messages.Failure) else None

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
        self.jobs = CallerEnd(jobs, messages.Report)
        self.gone = anyio.Event()
        self.doomed = False  # it has been killed, and may not be gone yet
        self.has_job = False
        self.was_asked = False  # it died with a request unanswered
        self.patience = _PATIENCE
        self._paused = self._hushed = self._stopped = False
        self._clock, self._still, self._frozen = 0.0, 0, 0
        self._verdict: str | None = None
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

    def kill(self, why: str | None = None) -> None:
        # Not SIGTERM: a child holds nothing worth saving, and a stopped one would not act on it.
        self._child.kill()
        self._verdict = self._verdict if self.doomed else why
        self.doomed = True

    def cpu_seconds(self) -> float:
        with contextlib.suppress(OSError):
            return time.clock_gettime(~self.pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives
        return self._clock

    def check_pulse(self) -> None:
        """By counting checks rather than seconds, so that it is no fault of the child's if the caller was suspended."""
        clock, self._clock = self._clock, self.cpu_seconds()
        expected = not self._stopped and (self.has_job or self.is_busy())
        self._still = self._still + 1 if expected and clock == self._clock else 0
        self._frozen = self._frozen + 1 if not self._stopped and clock == self._clock and self._is_frozen() else 0
        if self._frozen >= _FROZEN:
            self.kill("was stopped by another process")
        elif self._still >= self.patience:
            self.kill(f"hung, and used no processor time for {self.patience} s")

    def _is_frozen(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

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
            self.jobs.receive(on_job_reply)  # what it said last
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
        how = self._verdict or describe_end(status)
        said = self._last_words.decode(errors="replace").strip().rpartition("\n")[2]
        self.obituary = f"{self._title} {how}{f'; its last output: {said}' if said else ''}"
        self.control.close()
        self.jobs.close()
        self._output.close()
        os.close(self._pidfd)
        self.gone.set()
        self.was_asked = self.is_busy()
        while self._calls:
            self._calls.popleft().answer(DeviceLostError(self.obituary))
