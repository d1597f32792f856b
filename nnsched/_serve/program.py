"""One connected program, from its welcome until all that it held is freed. Whatever goes wrong with it stays here."""

import contextlib
import functools
import socket
from collections.abc import Callable
from typing import Any, Literal

import anyio

from nnsched._connection import PlanReport
from nnsched._connection.core import CLOSED, Core
from nnsched._connection.local import LocalConnection
from nnsched._errors import Error, describe
from nnsched._loop import Loop, Tasks, in_thread
from nnsched._memory.allocator import Allocator
from nnsched._observing.log import Log
from nnsched._observing.observer import Span
from nnsched._os.descriptors import Descriptor
from nnsched._os.sockets import Peer
from nnsched._protocol import to_server
from nnsched._protocol.link import Link
from nnsched._serve.calls import ProgramCalls
from nnsched._serve.checks import check_text
from nnsched._serve.executions import LARGEST_MESSAGE, ProgramExecutions
from nnsched._serve.limits import Limits
from nnsched._serve.reading import BEHIND, READ_SIZE, ProgramReader

_SECONDS_TO_PART = 3  # more than an aborted job may run on


class Program:
    """`status` gives the whole server's. `fault` says why it was dropped, if it was."""

    def __init__(
        self,
        end: socket.socket,
        peer: Peer,
        core: Core,
        *,
        number: int,
        limits: Limits,
        status: Callable[["Program"], dict[str, Any]],
    ) -> None:
        self.name, self.peer = "", peer
        self.fault: str | None = None
        self._limits, self._status = limits, status
        self.connection = LocalConnection(core, program=number, allocator=Allocator(limits.memory))
        self._link = Link(
            end, to_server.FromProgram, self._deliver, Loop(), read_size=READ_SIZE, largest=LARGEST_MESSAGE
        )
        self.executions = ProgramExecutions(self._link, self.connection, program=number, limits=limits)
        self._tracing, self._parting, self._reason = contextlib.ExitStack(), anyio.Event(), CLOSED
        self.info, self.warning = (functools.partial(self._log, level) for level in ("info", "warning"))

    async def serve(self) -> None:
        self.connection.join(self, Log(self, at_once=True))
        try:
            with contextlib.ExitStack() as closing:
                ours, theirs = socket.socketpair()
                self._reader = ProgramReader(self._link, ours, self._answer)
                closing.callback(self._reader.questions.close)
                self._link.send(
                    to_server.Welcome(self._limits.memory, self._statistics()), [Descriptor(theirs.detach())]
                )
                await self._converse()
        except Exception as error:
            self.fault = describe(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
            self._link.send(to_server.Farewell(f"it could not follow this program: {self.fault}", may_return=False))
        finally:
            self._link.close()
            await self._leave()
            self._link.loans.close()  # with the receipts of what has just ended
            with anyio.CancelScope(shield=True):
                await in_thread(self.connection.allocator.close)

    def dismiss(self, reason: str) -> None:
        if not self._parting.is_set():
            self._reason = self.executions.refusal = reason
            self._parting.set()

    def load_changed(self, model: int, is_loaded: bool) -> None:
        self._link.send(to_server.LoadChanged(model, is_loaded))

    def plan_changed(self, model: int, plan: PlanReport) -> None:
        self._link.send(to_server.PlanChanged(model, plan))

    def connection_closed(self, error: Error) -> None:
        self.dismiss(str(error))

    async def _converse(self) -> None:
        async with anyio.create_task_group() as tasks:

            async def read() -> None:
                await self._reader.read_messages()
                tasks.cancel_scope.cancel()

            self._calls = ProgramCalls(
                self._link, self.connection, self.executions, tasks=Tasks(tasks), limits=self._limits
            )
            for work in read, self._link.write, self._reader.answer_questions, self._reader.questions.write:
                tasks.start_soon(work)
            await self._parting.wait()
            self._calls.abandon_all()
            await self._part()
            tasks.cancel_scope.cancel()

    async def _part(self) -> None:
        """Once it has the farewell, the program may take its memory for its own again."""
        await self._leave()
        self._link.loans.end_lending()
        with anyio.move_on_after(_SECONDS_TO_PART):
            while self._link.loans.has_borrowed:
                await anyio.sleep(0.005)
        self._link.send(to_server.Farewell(self._reason, may_return=True, last=self._statistics()))
        with anyio.move_on_after(_SECONDS_TO_PART):
            while self._link.end.unsent_bytes:
                await anyio.sleep(0.005)

    def _statistics(self) -> to_server.Answer:
        return to_server.Answer(0, self.connection.stats(), self.connection.devices())

    async def _leave(self) -> None:
        await self.executions.end_most(self._reason)
        self.connection.leave(self._reason)
        self.executions.models.clear()
        self._tracing.close()

    def _deliver(self, message: to_server.FromProgram) -> None:
        if self._parting.is_set():
            return
        match message:
            case to_server.Submit():
                self.executions.submit(message)
            case to_server.Settle():
                self.executions.settle(message)
            case to_server.Signal():
                self.executions.signal(message)
            case to_server.Stop():
                self.executions.stop(message)
            case to_server.Unsent():
                self.executions.count_unsent(message)
            case to_server.OpenStream():
                self.executions.open_stream(message)
            case to_server.ExpectTimeout():
                self.connection.expect_timeout(message.model, message.seconds)
            case to_server.CloseModel():
                check_text(message.reason)
                self.executions.models.pop(message.model, None)
                self.connection.close_model(message.model, message.reason)
            case to_server.Call():
                self._calls.start(message)
            case to_server.Abandon():
                self._calls.abandon(message.call)
            case to_server.Trace():
                self._tracing.close()
                if message.is_on:
                    self._tracing.enter_context(self.connection.watching(self._trace))
            case to_server.Hello():
                check_text(message.name)
                self.name = message.name
            case to_server.Goodbye():
                self.dismiss(CLOSED)

    def _answer(self, question: to_server.Question) -> to_server.Answer:
        data = self.connection.stats() if question.about == "stats" else {}
        data = self._status(self) if question.about == "status" else data
        return to_server.Answer(question.number, data, self.connection.devices())

    def _log(self, level: Literal["info", "warning"], event: str, /, **fields: object) -> None:
        if self._link.end.unsent_bytes < BEHIND:
            self._link.post(to_server.Logged(level, event, fields))

    def _trace(self, span: Span) -> None:
        if self._link.end.unsent_bytes < BEHIND:
            self._link.post(to_server.Traced((span.group, span.row, span.name, span.start, span.end, span.fields)))
