"""A connection to a server, whose calls travel as messages. Tensors stay where they are, in shared memory.

It outlives its server. While there is none, it looks for another now and then, and whenever a caller needs one.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import anyio

from nnsched._connection.core import CLOSED
from nnsched._connection.remote.dialling import NoServerError, dial
from nnsched._connection.remote.executions import RemoteStream
from nnsched._connection.remote.joined import JoinedServer, News
from nnsched._connection.remote.models import RemoteModels
from nnsched._connection.remote.statistics import completed_stats
from nnsched._connection.remote.waiting import WaitingRequests
from nnsched._errors import ClosedError, Error, describe, duplicate
from nnsched._graph import ValueInfo
from nnsched._loop import Loop, Tasks, in_thread
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Inline, Value
from nnsched._observing.log import Log
from nnsched._observing.observer import Span
from nnsched._observing.trace import recording
from nnsched._os import machine, sockets
from nnsched._planning.report import PlanReport
from nnsched._protocol import to_server
from nnsched._protocol.client import (
    AskPlacement,
    ClientListener,
    CompileOptions,
    Content,
    DeviceInfo,
    DeviceValue,
    Home,
    ModelData,
    ModelInfo,
    Request,
    RequestInfo,
    Role,
    StreamHandle,
)
from nnsched._protocol.messages import Failure
from nnsched._wire import dtype_name

_SECONDS_TO_PART = 5  # a server kills a job that will not stop
_SECONDS_A_TICK, _TICKS_BETWEEN_TRIMS = 0.25, 8
_SECONDS_BETWEEN_LOOKS, _SECONDS_AFTER_A_REFUSAL = 0.5, 5.0


class RemoteConnection:
    """The program's own memory holds its inputs. Results lie in memory that the server keeps for it alone.

    Unless it `rejoins`, it closes when its server goes. With a `user`, only that user's server will do, or root's.
    """

    def __init__(self, path: object, logger: Any, *, rejoins: bool = True, user: int | None = None) -> None:
        self._named = sockets.named_path(path)
        self.path = self._named or sockets.default_path()
        self.allocator = Allocator(machine.usable_memory() // 2)
        self.server: JoinedServer | None = None  # while it has one
        self._latest: JoinedServer | None = None  # that, or the one that has gone
        self._logger, self._rejoins, self._trusted_user = logger, rejoins, user
        self._watchers: list[Callable[[Span], None]] = []
        self._reopening: set[tuple[JoinedServer, int]] = set()  # the models that requests wait for
        self._why_away: Error = ClosedError(CLOSED)
        self._closed_by: Error | None = None

    @property
    def user(self) -> int | None:
        """That of its latest server."""
        return self._latest.user if self._latest else None

    async def open(self, listener: ClientListener) -> None:
        self._listener, self._loop, self._log = listener, Loop(), Log(self._logger)
        self._models = RemoteModels(self, keeps_files=self._rejoins)
        self._waiting = WaitingRequests(listener, lambda work: self._tasks.start(work))
        self._scope, self._stopped = anyio.CancelScope(), anyio.Event()
        self._wanted, self._tried = anyio.Event(), anyio.Event()
        self._loop.start_detached(self._serve)
        await self._joined()

    async def aclose(self) -> None:
        if self._stopped.is_set():
            return
        self._loop.check()
        server = self.server
        self._shut(ClosedError(CLOSED))
        with anyio.CancelScope(shield=True):
            if server:
                server.link.send(to_server.Goodbye())
                with anyio.move_on_after(_SECONDS_TO_PART):
                    await self._stopped.wait()
            self._scope.cancel()
            await self._stopped.wait()

    def devices(self) -> dict[str, DeviceInfo]:
        if answer := self._ask("devices"):
            return answer.devices
        known = self._latest.last.devices if self._latest else {}
        if self._closed_by:
            return known
        return {name: dataclasses.replace(each, status="offline", pids=()) for name, each in known.items()}

    async def compile(
        self, model: ModelData, options: CompileOptions, placement: AskPlacement | None, deadline: float
    ) -> ModelInfo:
        return await self._models.compile(await self._joined(), model, options, placement=placement, deadline=deadline)

    def close_model(self, model: int, reason: str) -> None:
        if (theirs := self._models.close(model)) is None:
            self._waiting.end_all(ClosedError(reason), model)
        elif self.server:
            self.server.link.send(to_server.CloseModel(theirs, reason))

    def is_open(self, model: int) -> bool:
        return model in self._models.on_server

    def submit(self, model: int, request: Request) -> None:
        if self.server and (theirs := self._models.on_server.get(model)) is not None:
            self.server.executions.submit(theirs, request)
            return
        if isinstance(request.stream, RemoteStream):
            request.stream.check_not_lost()
        self._waiting.add(model, self._models.name_of(model), request)
        if self.server:
            self._reopen_soon(self.server, model)
        else:
            self._wanted.set()

    def open_stream(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> StreamHandle:
        return RemoteStream(carry, initial)

    def settle(self, stream: StreamHandle, execution: int, *, is_accepted: bool) -> None:
        assert isinstance(stream, RemoteStream)
        if self.server:
            self.server.executions.settle(stream, execution, is_accepted=is_accepted)

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        if execution in self._waiting:
            self._waiting.fence_signalled(execution, inputs)
        elif self.server:
            self.server.executions.fence_signalled(execution, inputs)

    def stop(self, execution: int, error: Error) -> None:
        if execution in self._waiting:
            self._waiting.end(execution, error)
        elif self.server:
            self.server.executions.stop(execution, error)

    def catch_up(self) -> None:
        with contextlib.suppress(Error):
            self._ask("devices")

    def count_unsent(self, model: int, request: RequestInfo, error: Error) -> None:
        if self.server and (theirs := self._models.on_server.get(model)) is not None:
            failure = Failure(type(error).__name__, str(error))
            self.server.link.post(to_server.Unsent(theirs, request, failure, getattr(error, "behind", {})))

    async def place_buffer(self, roles: Collection[Role], capacity: ValueInfo) -> Home | None:
        server = await self._joined()
        for model, _, _ in roles:
            await self._models.reopen(server, model)
        # The server refuses a number that is none of its own, as for a model that has been closed meanwhile.
        theirs = [(self._models.on_server.get(model, -1), is_output, name) for model, is_output, name in roles]
        home: Home | None = await server.call(
            to_server.PlaceBuffer(theirs, dtype_name(capacity.dtype), capacity.fixed_shape)
        )
        return home

    async def upload(self, home: Home, capacity: ValueInfo, value: Value | Inline) -> DeviceValue | None:
        if self.server is None and not self._closed_by:
            return None
        server = await self._joined()
        request = to_server.Upload(home, capacity.fixed_shape or (), server.link.loans.lend(value))
        uploaded: DeviceValue | None = await server.call(request)
        return uploaded

    async def download(self, value: DeviceValue) -> Value:
        server = await self._joined()
        downloaded: Value = await server.call(to_server.Download(server.link.loans.lend(value)))
        return downloaded

    def is_lost(self, value: DeviceValue) -> bool:
        return False  # the server says so when it is used

    def stats(self) -> dict[str, Any]:
        assert self._latest is not None
        answer = self._ask("stats") or self._latest.last
        return completed_stats(answer.data, self.allocator, self._models.names().values())

    def status(self) -> dict[str, Any]:
        """Of the whole server."""
        if (answer := self._ask("status")) is None:
            raise duplicate(self._closed_by or ClosedError(f"the server at {self.path} has gone", transient=True))
        return answer.data

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        return recording(self._watching, path)

    @contextlib.contextmanager
    def _watching(self, watcher: Callable[[Span], None]) -> Iterator[None]:
        self._watchers.append(watcher)
        self._tell(to_server.Trace(True))
        try:
            yield
        finally:
            self._tell(to_server.Trace(len(self._watchers) > 1))
            self.catch_up()
            self._watchers.remove(watcher)

    def _tell(self, message: to_server.FromProgram) -> None:
        if self.server:
            self.server.link.send(message)

    def _ask(self, about: to_server.Topic) -> to_server.Answer | None:
        if (server := self.server) is None:
            return None
        self.allocator.check_process()
        return server.ask(about)

    # From the server.

    def welcomed(self, server: JoinedServer, welcome: to_server.Welcome) -> None:
        if self._closed_by:
            return
        is_first, self.server, self._latest = self._latest is None, server, server
        if self._trusted_user is None:
            self._trusted_user = server.user
        if welcome.memory_limit != self.allocator.usage()["limit"]:
            self._renew_allocator(welcome.memory_limit)
        if self._watchers:
            self._tell(to_server.Trace(True))
        self._end_try()
        if not is_first:
            self._tasks.start(functools.partial(self._reopen_all, server))
            for model in self._waiting.models():
                self._reopen_soon(server, model)
            self._log.write("info", "server_rejoined", socket=str(self.path))

    def told(self, news: News) -> None:
        match news:
            case to_server.PlanChanged():
                if (model := self._models.known_to_server_as(news.model)) is not None:
                    self._listener.plan_changed(model, news.plan)
            case to_server.Logged():
                self._log.write(news.level, news.event, **news.fields)
            case to_server.Traced():
                for watcher in self._watchers:
                    watcher(Span(*news.span))

    def parted(self, server: JoinedServer, error: Error) -> None:
        had_joined, is_transient = server is self.server, isinstance(error, ClosedError) and error.transient
        if self._closed_by or self._latest is None:
            self._shut(error)
        elif had_joined and not (self._rejoins and is_transient):
            final = ClosedError(str(error))
            final.__cause__ = error.__cause__
            self._shut(final)
        elif had_joined:
            self.server = None
            self._models.server_lost()
            # The server's workers may outlive it for a moment, so no memory that they knew of is used again.
            self._renew_allocator(self.allocator.usage()["limit"])
            self._waiting.end_all(error)
            self._listener.server_lost(error)
            self._log.write("warning", "server_lost", reason=str(error))
        else:
            self._why_away = error if isinstance(error, ClosedError) else ClosedError(str(error))
            self._end_try()
            self._waiting.end_all(self._why_away)

    def model_reopened(self, model: int, plan: PlanReport) -> None:
        self._listener.plan_changed(model, plan)
        for request in self._waiting.take(model):
            try:
                self.submit(model, request)
            except Error as error:
                self._listener.execution_ended(request.execution, error.with_traceback(None))

    # Finding a server, and keeping one.

    async def _joined(self) -> JoinedServer:
        """If there is none, after one look for it."""
        if self.server is None and not self._closed_by:
            self._wanted.set()
            await self._tried.wait()
        if self.server is None:
            raise duplicate(self._closed_by or self._why_away)
        return self.server

    def _end_try(self) -> None:
        self._tried.set()
        self._wanted, self._tried = anyio.Event(), anyio.Event()

    async def _serve(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as group:
                    self._tasks = Tasks(group)
                    group.start_soon(self._keep_house)
                    await self._attend_each_server()
                    group.cancel_scope.cancel()
        except Exception as error:
            failure = ClosedError(f"the connection to the server at {self.path} has failed: {describe(error)}")
            failure.__cause__ = error
            self._shut(failure)
        finally:
            try:
                self._shut(ClosedError(CLOSED))
                with anyio.CancelScope(shield=True):
                    await in_thread(self.allocator.close)
            finally:
                self._stopped.set()

    async def _attend_each_server(self) -> None:
        while not self._closed_by:
            dialling = functools.partial(dial, self.path, is_named=self._named is not None, user=self._trusted_user)
            server = JoinedServer(f"the server at {self.path}", self, self._listener, self._loop)
            await server.attend(dialling)
            is_refused = server is not self._latest and not isinstance(self._why_away, NoServerError)
            if not self._closed_by:
                with anyio.move_on_after(_SECONDS_AFTER_A_REFUSAL if is_refused else _SECONDS_BETWEEN_LOOKS):
                    await self._wanted.wait()

    async def _reopen_all(self, server: JoinedServer) -> None:
        """One at a time, which leaves room for those that requests wait for."""
        for model in self._models.names():
            await self._reopen(server, model)

    def _reopen_soon(self, server: JoinedServer, model: int) -> None:
        async def reopen() -> None:
            await self._reopen(server, model)
            self._reopening.remove((server, model))

        if (server, model) not in self._reopening:
            self._reopening.add((server, model))
            self._tasks.start(reopen)

    async def _reopen(self, server: JoinedServer, model: int) -> None:
        try:
            if server is self.server:
                await self._models.reopen(server, model)
        except Error as error:
            if server is self.server:  # or those who wait are waiting for the next
                self._waiting.end_all(error, model)

    async def _keep_house(self) -> None:
        for tick in itertools.count(1):
            await anyio.sleep(_SECONDS_A_TICK)
            if self.server:
                self.server.executions.expire()
            if tick % _TICKS_BETWEEN_TRIMS == 0 and self.allocator.usage()["spare"]:
                await in_thread(self.allocator.trim)

    def _renew_allocator(self, limit: int) -> None:
        old, self.allocator = self.allocator, Allocator(limit)
        self._tasks.start(functools.partial(in_thread, old.retire))

    def _shut(self, error: Error) -> None:
        if self._closed_by is None:
            self._closed_by, server, self.server = error, self.server, None
            if server:
                server.end_calls(error)
            self._models.close_all()
            self._waiting.end_all(error)
            self._end_try()
            self._listener.connection_closed(error)
