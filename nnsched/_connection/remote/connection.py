"""A connection to a server, whose calls travel as messages. Tensors stay where they are, in shared memory."""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import anyio

from nnsched._connection.core import CLOSED
from nnsched._connection.remote.dialling import Questions, dial
from nnsched._connection.remote.executions import RemoteExecutions
from nnsched._connection.remote.model_files import OpenFiles
from nnsched._errors import ClosedError, Error, describe, duplicate
from nnsched._graph import ValueInfo
from nnsched._loop import Loop, in_thread
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Inline, Value
from nnsched._observing.log import Log
from nnsched._observing.observer import Span
from nnsched._observing.trace import recording
from nnsched._os import machine, sockets
from nnsched._os.descriptors import HasDescriptor
from nnsched._protocol import to_server
from nnsched._protocol.client import (
    AskPlacement,
    CompileOptions,
    Content,
    DeviceInfo,
    DeviceValue,
    Home,
    Listener,
    ModelData,
    ModelInfo,
    Request,
    RequestInfo,
    Role,
    StreamHandle,
)
from nnsched._protocol.link import Link
from nnsched._protocol.messages import Failure
from nnsched._wire import dtype_name

_SECONDS_TO_CONNECT, _SECONDS_TO_PART = 30, 5  # a server listens while it starts, and kills a job that will not stop
_SECONDS_A_TICK, _TICKS_BETWEEN_TRIMS = 0.25, 8


class RemoteConnection:
    """The program's own memory holds its inputs. Results lie in memory that the server keeps for it alone."""

    def __init__(self, path: object, logger: Any, *, user: int | None = None) -> None:
        self.user = user  # of the server
        self._named = sockets.named_path(path)
        self.path = self._named or sockets.default_path()
        self.allocator = Allocator(machine.usable_memory() // 2)
        self._logger = logger
        self._questions: Questions | None = None
        self._last = to_server.Answer(0, {}, {})  # all that there is to tell once the server has gone
        self._calls: dict[int, Callable[[Any], None]] = {}
        self._numbers = itertools.count()
        self._watchers: list[Callable[[Span], None]] = []
        self._closed_by: Error | None = None

    async def open(self, listener: Listener) -> None:
        self._listener, self._loop, self._log = listener, Loop(), Log(self._logger)
        self._scope, self._settled, self._stopped = anyio.CancelScope(), anyio.Event(), anyio.Event()
        self._loop.start_detached(self._serve)
        with anyio.move_on_after(_SECONDS_TO_CONNECT):
            await self._settled.wait()
        if not self._settled.is_set():
            raise ClosedError(f"the server at {self.path} has not answered in {_SECONDS_TO_CONNECT} s")
        if self._closed_by:
            raise duplicate(self._closed_by)
        self.stats()

    async def aclose(self) -> None:
        if self._stopped.is_set():
            return
        self._loop.check()
        self._shut(ClosedError(CLOSED))
        with anyio.CancelScope(shield=True):
            if self._questions:
                self._link.send(to_server.Goodbye())
                with anyio.move_on_after(_SECONDS_TO_PART):
                    await self._stopped.wait()
            self._scope.cancel()
            await self._stopped.wait()

    def devices(self) -> dict[str, DeviceInfo]:
        return (self._ask("devices") or self._last).devices

    async def compile(
        self, model: ModelData, options: CompileOptions, placement: AskPlacement | None, deadline: float
    ) -> ModelInfo:
        files = await in_thread(OpenFiles, model, options.samples)
        pins: dict[int, str] | None = None if placement else {}
        while True:
            request = to_server.Compile(
                name=model.name,
                loading=model.options,
                external=files.external,
                devices=options.devices and list(map(str, options.devices)),
                prepare=options.prepare,
                max_batch=options.max_batch,
                token=options.token,
                deadline=deadline,
                pins=pins,
            )
            match await self._call(request, files.descriptors):
                case to_server.WantsFiles(locations):
                    await in_thread(files.add, locations)
                case to_server.WantsPins(operations, devices) if placement:
                    pins = await placement(operations, devices)
                case ModelInfo() as info:
                    return info

    def close_model(self, model: int, reason: str) -> None:
        self._link.send(to_server.CloseModel(model, reason))

    def submit(self, model: int, request: Request) -> None:
        self._executions.submit(model, request)

    def open_stream(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> StreamHandle:
        return self._executions.open_stream(carry, initial)

    def settle(self, stream: StreamHandle, execution: int, *, is_accepted: bool) -> None:
        self._executions.settle(stream, execution, is_accepted=is_accepted)

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        self._executions.fence_signalled(execution, inputs)

    def stop(self, execution: int, error: Error) -> None:
        self._executions.stop(execution, error)

    def catch_up(self) -> None:
        with contextlib.suppress(Error):
            self._ask("devices")

    def count_unsent(self, model: int, request: RequestInfo, error: Error) -> None:
        failure = Failure(type(error).__name__, str(error))
        self._link.post(to_server.Unsent(model, request, failure, getattr(error, "behind", {})))

    async def place_buffer(self, roles: Collection[Role], capacity: ValueInfo) -> Home | None:
        home: Home | None = await self._call(
            to_server.PlaceBuffer(list(roles), dtype_name(capacity.dtype), capacity.fixed_shape)
        )
        return home

    async def upload(self, home: Home, capacity: ValueInfo, value: Value | Inline) -> DeviceValue | None:
        request = to_server.Upload(home, capacity.fixed_shape or (), self._link.loans.lend(value))
        uploaded: DeviceValue | None = await self._call(request)
        return uploaded

    async def download(self, value: DeviceValue) -> Value:
        downloaded: Value = await self._call(to_server.Download(self._link.loans.lend(value)))
        return downloaded

    def is_lost(self, value: DeviceValue) -> bool:
        return False  # the server says so when it is used

    def stats(self) -> dict[str, Any]:
        self._last = self._ask("stats") or self._last
        stats, own = self._last.data, self.allocator.usage()
        memory = stats["memory"] | {key: stats["memory"][key] + own[key] for key in ("in_use", "spare", "peak")}
        return stats | {"memory": memory}

    def status(self) -> dict[str, Any]:
        """Of the whole server."""
        if (answer := self._ask("status")) is None:
            raise duplicate(self._closed_by or self._gone())
        return answer.data

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        return recording(self._watching, path)

    @contextlib.contextmanager
    def _watching(self, watcher: Callable[[Span], None]) -> Iterator[None]:
        self._watchers.append(watcher)
        self._link.send(to_server.Trace(True))
        try:
            yield
        finally:
            self._link.send(to_server.Trace(len(self._watchers) > 1))
            self.catch_up()
            self._watchers.remove(watcher)

    def _ask(self, about: Literal["devices", "stats", "status"]) -> to_server.Answer | None:
        if self._questions is None or self._closed_by:
            return None
        if is_on_loop := self._loop.is_current():
            self._link.flush()
        else:
            self.allocator.check_process()
        answer = self._questions.ask(about)
        if is_on_loop:
            self._link.catch_up()
        return answer

    async def _call(self, what: Any, files: Sequence[HasDescriptor] = ()) -> Any:
        if self._closed_by:
            raise duplicate(self._closed_by)
        number, outcomes, answered = next(self._numbers), list[Any](), anyio.Event()

        def answer(outcome: Any) -> None:
            outcomes.append(outcome)
            answered.set()

        self._link.send(to_server.Call(number, what), files)
        self._calls[number] = answer
        try:
            await answered.wait()
        except anyio.get_cancelled_exc_class():
            if self._calls.pop(number, None):
                self._link.send(to_server.Abandon(number))
            else:
                self._discard(outcomes.pop())
            raise
        if isinstance(outcomes[0], Error):
            raise outcomes.pop()
        return outcomes[0]

    def _discard(self, outcome: Any) -> None:
        if isinstance(outcome, ModelInfo):
            self.close_model(outcome.number, "its compile was given up")

    def _unwrapped(self, outcome: to_server.Outcome) -> Any:
        match outcome:
            case to_server.Compiled(info, defaults):
                return dataclasses.replace(info, defaults=self._link.loans.borrow_all(defaults))
            case to_server.Placed(home):
                return home
            case to_server.Moved(value):
                return value and self._link.loans.borrow(value)
            case to_server.Refused(fault):
                return fault.error()
        return outcome

    def _deliver(self, message: to_server.FromServer) -> None:
        match message:
            case to_server.Succeeded() | to_server.Failed():
                self._executions.ended(message)
            case to_server.Started():
                self._listener.execution_started(message.execution)
            case to_server.Reply():
                self._calls.pop(message.call, self._discard)(self._unwrapped(message.outcome))
            case to_server.PlanChanged():
                self._listener.plan_changed(message.model, message.plan)
            case to_server.Logged():
                self._log.write(message.level, message.event, **message.fields)
            case to_server.Traced():
                for watcher in self._watchers:
                    watcher(Span(*message.span))
            case to_server.Welcome():
                self._questions = Questions(self._link.take_files(1)[0].detach())
                self.allocator = Allocator(message.memory_limit)
                self._link.send(to_server.Hello(_own_name()))
                self._settled.set()
            case to_server.Farewell():
                self._last = message.last or self._last
                self._shut(ClosedError(f"the server at {self.path} has closed the connection: {message.reason}"))

    async def _serve(self) -> None:
        try:
            with self._scope:
                end = await dial(self.path, is_named=self._named is not None, user=self.user)
                self.user = sockets.peer_of(end).user
                self._link = link = Link(end, to_server.FromServer, self._deliver, self._loop)
                self._executions = RemoteExecutions(link, self._listener)
                with contextlib.closing(link):
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(link.write)
                        tasks.start_soon(self._keep_house)
                        await link.read()
                        tasks.cancel_scope.cancel()
        except Error as error:
            self._shut(error)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            failure = ClosedError(f"the connection to the server at {self.path} has failed: {describe(cause)}")
            failure.__cause__ = cause
            self._shut(failure)
        finally:
            try:
                self._shut(self._gone())
                if self._questions:
                    self._questions.close()
                with anyio.CancelScope(shield=True):
                    await in_thread(self.allocator.close)
            finally:
                self._settled.set()
                self._stopped.set()

    async def _keep_house(self) -> None:
        for tick in itertools.count(1):
            await anyio.sleep(_SECONDS_A_TICK)
            self._executions.expire()
            if tick % _TICKS_BETWEEN_TRIMS == 0 and self.allocator.usage()["spare"]:
                await in_thread(self.allocator.trim)

    def _gone(self) -> Error:
        return ClosedError(f"the server at {self.path} has gone")

    def _shut(self, error: Error) -> None:
        if self._closed_by is None:
            self._closed_by = error
            while self._calls:
                self._calls.popitem()[1](duplicate(error))
            self._listener.connection_closed(error)


def _own_name() -> str:
    script = sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else ""
    parts = [part for part in script.split(os.sep) if part not in ("", "__main__.py")] or ["python"]
    return os.fsencode(parts[-1]).decode(errors="replace")
