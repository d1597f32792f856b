"""One child process: talks to it, pauses it, and notices when it has died or hung."""

import collections
import itertools
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import anyio

from nnsched._errors import DeviceLostError, Error, describe, duplicate
from nnsched._os import process as linux
from nnsched._os.descriptors import Descriptor, HasDescriptor
from nnsched._protocol import messages, to_parent
from nnsched._protocol.async_end import AsyncEnd

Expected = TypeVar("Expected", bound=messages.Message)
# In checks of its pulse, which come once a second.
_PATIENCE = 30  # for how long a child may owe an answer, and use no processor time
_FROZEN = 3  # for how long another program may keep it stopped
_OUTPUT_KEPT = 400  # bytes
_SECONDS_TO_REAP = 2.0


def describe_end(status: int | None) -> str:
    if status is None:
        return "died with the process that it was forked from"
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


class Call:
    """A request that is on its way."""

    def __init__(self, process: "Process") -> None:
        self.process = process
        self.files: list[Descriptor] = []  # those that came with the answer
        self.is_work = True  # or else its answer only says that the child has come so far
        self._answered = anyio.Event()
        self._answer: messages.Message | Error = messages.Ok()

    @property
    def is_answered(self) -> bool:
        return self._answered.is_set()

    def answer(self, answer: messages.Message | Error, files: Sequence[Descriptor] = ()) -> None:
        self._answer, self.files = answer, list(files)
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
            raise duplicate(answer)
        assert isinstance(answer, expected)
        return answer


class Process:
    """A child, as the event loop sees it. When `gone` is set, it can touch no memory any more."""

    _ids = itertools.count()

    def __init__(
        self,
        title: str,
        *,
        pid: int,
        pidfd: int,
        control: AsyncEnd,
        jobs: AsyncEnd,
        output: socket.socket,
        on_job_message: Callable[[Any], None],
        reap: Callable[[], Awaitable[int | None]],
        goes_last: bool = False,
    ) -> None:
        """`reap` gives its exit status. One that `goes_last` is left a moment to reap the others, at the close."""
        self.id, self.pid = next(self._ids), pid
        self.gone = anyio.Event()
        self.is_doomed = False  # it has been killed, and may not be gone yet
        self.is_paused = False
        self.jobs_unanswered = 0
        self.seconds_idle = 0  # since its last job, in checks of its pulse
        self.died_while_asked = False
        self.exit_reason = f"{title} was stopped"
        self._title, self._pidfd, self._reap, self._goes_last = title, pidfd, reap, goes_last
        self._control, self._jobs, self._output = control, jobs, output
        self._on_job_message = on_job_message
        self._calls: collections.deque[Call] = collections.deque()
        self.patience: float = _PATIENCE
        self._clock = 0.0
        self._checks_idle = self._checks_frozen = 0
        self._why_killed: str | None = None
        self._last_output = b""

    @property
    def has_job(self) -> bool:
        return self.jobs_unanswered > 0

    @property
    def left_job_unread(self) -> bool:
        return self._jobs.unread

    @property
    def is_busy(self) -> bool:
        """Whether a call for some work is unanswered."""
        return any(call.is_work for call in self._calls)

    def call(self, request: object, files: Sequence[HasDescriptor] = ()) -> Call:
        """A child answers its calls in order."""
        call = Call(self)
        if self.gone.is_set():
            call.answer(DeviceLostError(self.exit_reason))
        else:
            self._control.send(request, files)
            self._calls.append(call)
        return call

    def tell(self, request: messages.Message) -> None:
        """On the control channel, with no answer."""
        self._control.send(request)

    def start_job(self, request: messages.Message) -> None:
        self._jobs.send(request)
        self.jobs_unanswered += 1
        self.seconds_idle = 0

    def tell_between_jobs(self, request: messages.Message, files: Sequence[HasDescriptor] = ()) -> None:
        self._jobs.send(request, files)

    def read_job_messages(self) -> None:
        """Deliver those that are waiting. The event loop may have been blocked, which is no fault of the child's."""
        if not self.gone.is_set():
            self._jobs.receive(self._take_job_message)

    def files_of_job_message(self) -> list[Descriptor]:
        """The descriptors that came with the message that is being delivered."""
        return self._jobs.take_descriptors()

    def kill(self, why: str | None = None) -> None:
        if not self.is_doomed:
            linux.kill(self._pidfd)
            self.is_doomed, self._why_killed = True, why

    def set_paused(self, paused: bool) -> None:
        """By signal, because a nice value cannot be taken back without privileges."""
        self.is_paused = paused
        if not self.is_doomed:
            linux.set_stopped(self._pidfd, paused)

    def cpu_seconds(self) -> float:
        """Where the kernel does not tell, it counts as always at work, so that a long job is not taken for a hang."""
        seconds = linux.cpu_seconds(self.pid)
        return time.monotonic() if seconds is None else seconds

    def set_patience(self, checks: float = _PATIENCE) -> None:
        self.patience, self._checks_idle = checks, 0

    def check_pulse(self) -> None:
        """Kill the child if it has hung. Checks are counted, not seconds, in case the caller itself was suspended."""
        self.seconds_idle = 0 if self.has_job else self.seconds_idle + 1
        before, self._clock = self._clock, self.cpu_seconds()
        is_still = self._clock == before and not self.is_paused
        self._checks_idle = self._checks_idle + 1 if is_still and (self.has_job or self.is_busy) else 0
        self._checks_frozen = self._checks_frozen + 1 if is_still and linux.is_stopped(self.pid) else 0
        if self._checks_frozen >= _FROZEN:
            self.kill("was stopped by another process")
        elif self._checks_idle >= self.patience:
            self.kill(f"hung, and used no processor time for {self.patience} s")

    async def serve(self) -> None:
        """The child's task. However it ends, the child is dead by then, and every call has been answered."""
        status = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, self._control, self._take_answer)
                tasks.start_soon(self._read, self._jobs, self._take_job_message)
                tasks.start_soon(self._control.write)
                tasks.start_soon(self._jobs.write)
                tasks.start_soon(self._keep_last_output)
                await anyio.wait_readable(self._pidfd)
                tasks.cancel_scope.cancel()
            self.read_job_messages()  # what it said last
            self.kill()
            status = await self._reap()
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await self._end()
            finally:
                self.kill()
                self._clean_up(status)

    async def _end(self) -> None:
        if self._goes_last and not self.is_doomed:
            self._control.close()
            self.set_paused(False)
            with anyio.move_on_after(_SECONDS_TO_REAP):
                await anyio.wait_readable(self._pidfd)
        self.kill()
        await anyio.wait_readable(self._pidfd)

    async def _read(self, channel: AsyncEnd, deliver: Callable[[Any], None]) -> None:
        await channel.read(deliver)
        self.kill()

    def _take_answer(self, answer: messages.Message) -> None:
        if self._calls:
            has_files = isinstance(answer, to_parent.Forked)
            self._calls.popleft().answer(answer, self._control.take_descriptors() if has_files else ())
        else:
            self.kill("was killed, as it answered what nobody had asked")

    def _take_job_message(self, message: messages.Message) -> None:
        self.jobs_unanswered -= 1
        try:
            self._on_job_message(message)
        except Exception as error:  # its loss settles whatever the message left open
            self.kill(f"was killed, as nnsched failed on its answer: {describe(error)}")

    async def _keep_last_output(self) -> None:
        while self._read_output():
            await anyio.wait_readable(self._output)

    def _read_output(self) -> bool:
        """Whether more may come."""
        try:
            data = self._output.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True
        self._last_output = (self._last_output + data)[-_OUTPUT_KEPT:]
        return bool(data)

    def _clean_up(self, status: int | None) -> None:
        self._read_output()
        self.exit_reason = f"{self._title} {self._why_killed or describe_end(status)}"
        last_line = self._last_output.decode(errors="replace").strip().rpartition("\n")[2]
        if last_line:
            self.exit_reason += f"; its last output: {last_line}"
        self._control.close()
        self._jobs.close()
        self._output.close()
        os.close(self._pidfd)
        self.gone.set()
        self.died_while_asked = self.is_busy
        while self._calls:
            self._calls.popleft().answer(DeviceLostError(self.exit_reason))


class Errands(Protocol):
    def errand(self, process: Process, *, can_wait: bool = True) -> AbstractContextManager[None]:
        """Around a process's work that is no job. If that `can_wait`, the process is paused for urgent jobs."""
