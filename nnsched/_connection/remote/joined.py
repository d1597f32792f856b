"""One server as a program knows it, from the greeting until it has gone."""

import contextlib
import dataclasses
import itertools
import math
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import anyio

from nnsched._connection.remote.dialling import Questions
from nnsched._connection.remote.executions import RemoteExecutions
from nnsched._errors import ClosedError, Error, describe, duplicate
from nnsched._loop import Loop
from nnsched._os import sockets
from nnsched._os.descriptors import HasDescriptor
from nnsched._protocol import to_server
from nnsched._protocol.link import Link

_SECONDS_TO_CONNECT = 30  # a server listens while it starts

News = to_server.PlanChanged | to_server.LoadChanged | to_server.Logged | to_server.Traced


class ServerListener(Protocol):
    def welcomed(self, server: "JoinedServer", welcome: to_server.Welcome) -> None: ...
    def told(self, news: News) -> None: ...

    def parted(self, server: "JoinedServer", error: Error) -> None:
        """Exactly once, even if there was no welcome."""


class JoinedServer:
    """The attributes below exist from its welcome on. `last` is its latest word on statistics and devices."""

    user: int
    link: Link
    executions: RemoteExecutions
    last: to_server.Answer

    def __init__(self, name: str, listener: ServerListener, loop: Loop) -> None:
        self._name, self._listener, self._loop = name, listener, loop
        self._questions: Questions | None = None
        self._calls: dict[int, Callable[[Any], None]] = {}
        self._numbers = itertools.count()
        self._refusal: Error | None = None  # why it takes no more calls
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + _SECONDS_TO_CONNECT)
        self._has_parted = False

    async def attend(self, dial: Callable[[], Awaitable[socket.socket]]) -> None:
        """Returns when the server has gone, or could not be reached."""
        try:
            with self._scope:
                await self._converse(await dial())
            is_silent = self._scope.cancelled_caught
            self._part(self._absence(f"has not answered in {_SECONDS_TO_CONNECT} s" if is_silent else "has gone"))
        except Error as error:
            self._part(duplicate(error))
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            failure = ClosedError(f"the connection to {self._name} has failed: {describe(cause)}")
            failure.__cause__ = cause
            self._part(failure)
        finally:
            if self._questions:
                self._questions.close()

    def end_calls(self, error: Error) -> None:
        """Those under way, and any later ones."""
        self._refusal = self._refusal or error
        while self._calls:
            self._calls.popitem()[1](duplicate(error))

    def ask(self, about: to_server.Topic) -> to_server.Answer | None:
        """On any thread. None if the server has gone."""
        assert self._questions is not None
        is_on_loop = self._loop.is_current()
        if is_on_loop:
            self.link.flush()
        answer = self._questions.ask(about)
        if answer and about == "stats":
            self.last = answer
        if is_on_loop:
            self.catch_up()
        return answer

    def catch_up(self) -> None:
        """Deliver now what has arrived, which may be the news of its end."""
        if not self.link.catch_up():
            self._part(self._absence("has gone"))

    async def call(self, what: to_server.Work, files: Sequence[HasDescriptor] = ()) -> Any:
        if self._refusal:
            raise duplicate(self._refusal)
        number, outcomes, answered = next(self._numbers), list[Any](), anyio.Event()

        def answer(outcome: Any) -> None:
            outcomes.append(outcome)
            answered.set()

        self.link.send(to_server.Call(number, what), files)
        self._calls[number] = answer
        try:
            await answered.wait()
        except anyio.get_cancelled_exc_class():
            if self._calls.pop(number, None):
                self.link.send(to_server.Abandon(number))
            else:
                self._discard(outcomes.pop())
            raise
        if isinstance(outcomes[0], Error):
            raise outcomes.pop()
        if self._refusal:  # it has gone since it answered, and what it gave with it
            raise duplicate(self._refusal)
        return outcomes[0]

    async def _converse(self, end: socket.socket) -> None:
        self.user = sockets.peer_of(end).user
        self.link = Link(end, to_server.FromServer, self._deliver, self._loop)
        self.executions = RemoteExecutions(self.link)
        with contextlib.closing(self.link):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.link.write)
                await self.link.read()
                tasks.cancel_scope.cancel()

    def _deliver(self, message: to_server.FromServer) -> None:
        match message:
            case to_server.Succeeded() | to_server.Failed():
                self.executions.ended(message)
            case to_server.Started():
                self.executions.started(message.execution)
            case to_server.Reply():
                self._calls.pop(message.call, self._discard)(self._unwrapped(message.outcome))
            case to_server.Welcome():
                self._scope.deadline, self.last = math.inf, message.first
                self._questions = Questions(self.link.take_files(1)[0].detach())
                self.link.send(to_server.Hello(_own_name()))
                self._listener.welcomed(self, message)
            case to_server.Farewell():
                if message.last:
                    self.last = message.last
                text = f"{self._name} has closed the connection: {message.reason}"
                self._part(ClosedError(text, transient=message.may_return))
            case _:
                self._listener.told(message)

    def _unwrapped(self, outcome: to_server.Outcome) -> Any:
        match outcome:
            case to_server.Compiled(info, defaults, digest):
                info = dataclasses.replace(info, defaults=self.link.loans.borrow_all(defaults))
                return to_server.Compiled(info, {}, digest)
            case to_server.Placed(home):
                return home
            case to_server.Moved(value):
                return value and self.link.loans.borrow(value)
            case to_server.Refused(fault):
                return fault.error()
        return outcome

    def _discard(self, outcome: Any) -> None:
        if isinstance(outcome, to_server.Compiled):
            self.link.send(to_server.CloseModel(outcome.info.number, "its compile was given up"))

    def _absence(self, what: str) -> Error:
        return ClosedError(f"{self._name} {what}", transient=True)

    def _part(self, error: Error) -> None:
        if not self._has_parted:
            self._has_parted = True
            self._scope.cancel()
            self.end_calls(error)
            self._listener.parted(self, error)


def _own_name() -> str:
    script = sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else ""
    parts = [part for part in script.split(os.sep) if part not in ("", "__main__.py")] or ["python"]
    return os.fsencode(parts[-1]).decode(errors="replace")
