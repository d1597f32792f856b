"""A connection to a server, whose calls travel as messages. Tensors stay where they are, in shared memory."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import anyio

from nnsched._connection.core import CLOSED
from nnsched._connection.remote.executions import RemoteStream
from nnsched._connection.remote.joined import JoinedServer, News
from nnsched._connection.remote.joining import Joining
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
from nnsched._os import machine
from nnsched._planning.report import PlanReport
from nnsched._protocol import to_server
from nnsched._protocol.client import (
    AskPlacement,
    ClientListener,
    CompileOptions,
    Content,
    DeviceInfo,
    DeviceValue,
    ExecutionListener,
    Home,
    ModelData,
    ModelInfo,
    Request,
    Role,
    StreamHandle,
)
from nnsched._protocol.messages import Failure
from nnsched._terms import Terms
from nnsched._wire import dtype_name

_SECONDS_TO_PART = 5  # a server kills a job that will not stop
_SECONDS_A_TICK, _TICKS_BETWEEN_TRIMS = 0.25, 8


class RemoteConnection:
    """The program's own memory holds its inputs. Results lie in memory that the server keeps for it alone.

    `rejoins` and `user` are those of `Joining`.
    """

    def __init__(self, path: object, logger: Any, *, rejoins: bool = True, user: int | None = None) -> None:
        self.joining = Joining(path, self, rejoins=rejoins, user=user)
        self.allocator = Allocator(machine.usable_memory() // 2)
        self._logger = logger
        self._watchers: list[Callable[[Span], None]] = []
        self._reopening: set[tuple[JoinedServer, int]] = set()  # the models that requests wait for
        self._blocked_after = math.inf  # with no tick by then, the event loop has been blocked

    async def open(self, listener: ClientListener) -> None:
        self._listener, self._loop, self._log = listener, Loop(), Log(self._logger)
        self._models = RemoteModels(self, keeps_files=self.joining.rejoins)
        self._waiting = WaitingRequests(lambda work: self._tasks.start(work))
        self._scope, self._stopped = anyio.CancelScope(), anyio.Event()
        self._loop.start_detached(self._serve)
        await self.joining.found()

    async def aclose(self) -> None:
        if self._stopped.is_set():
            return
        self._loop.check()
        server = self.joining.server
        self.joining.close(ClosedError(CLOSED))
        with anyio.CancelScope(shield=True):
            if server:
                server.link.send(to_server.Goodbye())
                with anyio.move_on_after(_SECONDS_TO_PART):
                    await self._stopped.wait()
            self._scope.cancel()
            await self._stopped.wait()

    def devices(self) -> dict[str, DeviceInfo]:
        answer = self._ask("devices")
        if answer:
            return answer.devices
        known = self.joining.latest.last.devices if self.joining.latest else {}
        if self.joining.closed_by:
            return known
        return {name: dataclasses.replace(each, status="offline", pids=()) for name, each in known.items()}

    async def compile(
        self, model: ModelData, options: CompileOptions, placement: AskPlacement | None, deadline: float
    ) -> ModelInfo:
        self._hear_of_a_restart()
        return await self._models.compile(
            await self.joining.found(), model, options, placement=placement, deadline=deadline
        )

    def close_model(self, model: int, reason: str) -> None:
        theirs = self._models.close(model)
        if theirs is None:
            self._waiting.end_all(ClosedError(reason), model)
        elif self.joining.server:
            self.joining.server.link.send(to_server.CloseModel(theirs, reason))

    def expect_timeout(self, model: int, seconds: float) -> None:
        if model in self._models.on_server:
            self._tell(to_server.ExpectTimeout(self._models.on_server[model], seconds))

    def is_loaded(self, model: int) -> bool:
        return self._models.is_loaded(model)

    def is_open(self, model: int) -> bool:
        return model in self._models.on_server

    def submit(self, model: int, request: Request, listener: ExecutionListener) -> None:
        # Reading the server's news could end a request's producers, which this one expects to find under way.
        if request.submitted > self._blocked_after and not request.producers:
            self._hear_of_a_restart()
        theirs = self._models.on_server.get(model)
        if self.joining.server and theirs is not None:
            self.joining.server.executions.submit(theirs, request, listener)
            return
        if self.joining.closed_by:  # just now, which has ended the request
            return
        if isinstance(request.stream, RemoteStream):
            request.stream.check_not_lost()
        self._waiting.add(model, self._models.name_of(model), request, listener)
        if self.joining.server:
            self._reopen_soon(self.joining.server, model)
        else:
            self.joining.look_now()

    def open_stream(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> StreamHandle:
        return RemoteStream(carry, initial)

    def settle(self, stream: StreamHandle, execution: int, *, is_accepted: bool) -> None:
        assert isinstance(stream, RemoteStream)
        if self.joining.server:
            self.joining.server.executions.settle(stream, execution, is_accepted=is_accepted)

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        if execution in self._waiting:
            self._waiting.fence_signalled(execution, inputs)
        elif self.joining.server:
            self.joining.server.executions.fence_signalled(execution, inputs)

    def stop(self, execution: int, error: Error) -> None:
        if execution in self._waiting:
            self._waiting.end(execution, error)
        elif self.joining.server:
            self.joining.server.executions.stop(execution, error)

    def catch_up(self) -> None:
        with contextlib.suppress(Error):
            self._ask("devices")

    async def caught_up(self) -> None:
        if self.joining.server:
            with contextlib.suppress(Error):
                await self.joining.server.call(to_server.Ping())

    def count_unsent(self, model: int, request: Terms, error: Error) -> None:
        theirs = self._models.on_server.get(model)
        if self.joining.server and theirs is not None:
            failure = Failure(type(error).__name__, str(error))
            request = Terms(request.submitted, request.priority, request.deadline, request.label)
            self.joining.server.link.post(to_server.Unsent(theirs, request, failure, getattr(error, "behind", {})))

    async def place_buffer(self, roles: Collection[Role], capacity: ValueInfo) -> Home | None:
        server = await self.joining.found()
        for model, _, _ in roles:
            await self._models.reopen(server, model)
        # The server refuses a number that is none of its own, as for a model that has been closed meanwhile.
        theirs = [(self._models.on_server.get(model, -1), is_output, name) for model, is_output, name in roles]
        home: Home | None = await server.call(
            to_server.PlaceBuffer(theirs, dtype_name(capacity.dtype), capacity.fixed_shape)
        )
        return home

    async def upload(self, home: Home, capacity: ValueInfo, value: Value | Inline) -> DeviceValue | None:
        if self.joining.server is None and not self.joining.closed_by:
            return None
        server = await self.joining.found()
        request = to_server.Upload(home, capacity.fixed_shape or (), server.link.loans.lend(value))
        uploaded: DeviceValue | None = await server.call(request)
        return uploaded

    async def download(self, value: DeviceValue) -> Value:
        server = await self.joining.found()
        downloaded: Value = await server.call(to_server.Download(server.link.loans.lend(value)))
        return downloaded

    def is_lost(self, value: DeviceValue) -> bool:
        return False  # the server says so when it is used

    def stats(self) -> dict[str, Any]:
        assert self.joining.latest is not None
        answer = self._ask("stats") or self.joining.latest.last
        return completed_stats(answer.data, self.allocator, self._models.names().values())

    def status(self) -> dict[str, Any]:
        """Of the whole server."""
        answer = self._ask("status")
        if answer is None:
            raise duplicate(
                self.joining.closed_by or ClosedError(f"the server at {self.joining.path} has gone", transient=True)
            )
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

    def _hear_of_a_restart(self) -> None:
        """The server may have gone while the loop was blocked. The next request would then be sent to it, and fail."""
        self._note_tick()
        if self.joining.server:
            self.joining.server.catch_up()

    def _note_tick(self) -> None:
        self._blocked_after = time.monotonic() + 2 * _SECONDS_A_TICK

    def _tell(self, message: to_server.FromProgram) -> None:
        if self.joining.server:
            self.joining.server.link.send(message)

    def _ask(self, about: to_server.Topic) -> to_server.Answer | None:
        server = self.joining.server
        if server is None:
            return None
        self.allocator.check_process()
        return server.ask(about)

    # From the server.

    def joined(self, server: JoinedServer, memory_limit: int, *, is_first: bool) -> None:
        self._note_tick()
        if memory_limit != self.allocator.usage()["limit"]:
            self._renew_allocator(memory_limit)
        if self._watchers:
            self._tell(to_server.Trace(True))
        if not is_first:
            self._tasks.start(functools.partial(self._reopen_all, server))
            for model in self._waiting.models():
                self._reopen_soon(server, model)
            self._log.write("info", "server_rejoined", socket=str(self.joining.path))

    def told(self, news: News) -> None:
        match news:
            case to_server.PlanChanged():
                model = self._models.known_to_server_as(news.model)
                if model is not None:
                    self._listener.plan_changed(model, news.plan)
            case to_server.LoadChanged():
                self._models.load_changed(news)
            case to_server.Logged():
                self._log.write(news.level, news.event, **news.fields)
            case to_server.Traced():
                for watcher in self._watchers:
                    watcher(Span(*news.span))

    def lost(self, server: JoinedServer, error: Error) -> None:
        self._models.server_lost()
        # The server's workers may outlive it for a moment, so no memory that they knew of is used again.
        self._renew_allocator(self.allocator.usage()["limit"])
        self._listener.server_lost()
        self._waiting.end_all(error)
        server.executions.end_all(error)
        self._log.write("warning", "server_lost", reason=str(error))

    def not_found(self, error: Error) -> None:
        self._waiting.end_all(error)

    def closed(self, error: Error) -> None:
        self._models.close_all()
        self._listener.connection_closed(error)
        self._waiting.end_all(error)

    def model_reopened(self, model: int, plan: PlanReport) -> None:
        self._listener.plan_changed(model, plan)
        for request, listener in self._waiting.take(model):
            try:
                self.submit(model, request, listener)
            except Error as error:
                listener.ended(error.with_traceback(None))

    # In its own tasks.

    async def _serve(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as group:
                    self._tasks = Tasks(group)
                    group.start_soon(self._keep_house)
                    await self.joining.run(self._loop)
                    group.cancel_scope.cancel()
        except Exception as error:
            failure = ClosedError(f"the connection to the server at {self.joining.path} has failed: {describe(error)}")
            failure.__cause__ = error
            self.joining.close(failure)
        finally:
            try:
                self.joining.close(ClosedError(CLOSED))
                with anyio.CancelScope(shield=True):
                    await in_thread(self.allocator.close)
            finally:
                self._stopped.set()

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
            if server is self.joining.server:
                await self._models.reopen(server, model)
        except Error as error:
            if server is self.joining.server:  # or those who wait are waiting for the next
                self._waiting.end_all(error, model)

    async def _keep_house(self) -> None:
        for tick in itertools.count(1):
            await anyio.sleep(_SECONDS_A_TICK)
            self._note_tick()
            if self.joining.server:
                self.joining.server.executions.expire()
            if tick % _TICKS_BETWEEN_TRIMS == 0 and self.allocator.usage()["spare"]:
                await in_thread(self.allocator.trim)

    def _renew_allocator(self, limit: int) -> None:
        old, self.allocator = self.allocator, self.allocator.successor(limit)
        self._tasks.start(functools.partial(in_thread, old.retire))
