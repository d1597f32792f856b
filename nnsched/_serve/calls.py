"""What a program asks for that takes a while: compiles, and device buffers."""

import dataclasses
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import anyio

from nnsched._connection import CompileOptions, ModelData
from nnsched._connection.local import LocalConnection
from nnsched._errors import (
    ClosedError,
    Error,
    FilesWantedError,
    InvalidRequestError,
    ResourceExhaustedError,
    UnsupportedError,
)
from nnsched._graph import Operation, ValueInfo
from nnsched._loop import LateScope, Tasks, in_thread
from nnsched._memory import values
from nnsched._os.descriptors import Descriptor, is_open_for_reading, reading, reopenable
from nnsched._protocol import to_server
from nnsched._protocol.client import ModelFiles
from nnsched._protocol.link import Link
from nnsched._protocol.loans import numeric_dtype
from nnsched._serve.checks import check_not_lost, check_text, dtype_of, require
from nnsched._serve.executions import ProgramExecutions
from nnsched._serve.limits import Limits
from nnsched._supervision.ownership import helpers_at_once
from nnsched.driver import PrepareOptions

_MOST_CALLS, _TRANSFERS_AT_ONCE = 4096, 4


class _PinsWantedError(Exception):
    pass


class ProgramCalls:
    def __init__(
        self, link: Link, connection: LocalConnection, executions: ProgramExecutions, *, tasks: Tasks, limits: Limits
    ) -> None:
        self._link, self._connection, self._executions = link, connection, executions
        self._tasks, self._limits = tasks, limits
        self._scopes: dict[int, LateScope] = {}
        # So few that none waits for a helper. Another program may wait for one that has begun, to share its model.
        self._turns, self._compiles = anyio.Semaphore(helpers_at_once()), 0
        self._transfers = anyio.Semaphore(_TRANSFERS_AT_ONCE)  # each takes a thread, and a copy of its value
        self._files: weakref.WeakSet[Descriptor] = weakref.WeakSet()

    def start(self, call: to_server.Call) -> None:
        require(call.number not in self._scopes and len(self._scopes) < _MOST_CALLS, "it has too many calls under way")
        if isinstance(call.what, to_server.Ping):
            self._link.send(to_server.Reply(call.number, to_server.Pong()))
            return
        # What came with the message is taken now, before any later one.
        brought: Any = None
        what = call.what
        if isinstance(what, to_server.Compile):
            require(len(what.external or ()) <= to_server.MOST_FILES, "a model has too many files")
            require(what.streams in (0, 2), "a function has two streams")
            brought = self._link.take_files(2 + len(what.external or ()) + what.streams)
            if len(self._files) + len(brought) > self._limits.files:
                error = ResourceExhaustedError(f"the server holds {self._limits.files} files of models for a program")
                self._link.send(to_server.Reply(call.number, to_server.Refused(to_server.Fault.of(error))))
                return
            self._files.update(brought)
        elif not isinstance(what, to_server.PlaceBuffer):
            brought = self._link.loans.borrow(what.value)
        scope = self._scopes[call.number] = LateScope()

        async def run() -> None:
            with scope.open():
                try:
                    outcome = await self._work(what, brought)
                except Error as error:
                    outcome = to_server.Refused(to_server.Fault.of(error))
                self._link.send(to_server.Reply(call.number, outcome))
            del self._scopes[call.number]

        self._tasks.start(run)

    def abandon(self, number: int) -> None:
        scope = self._scopes.get(number)
        if scope:
            scope.cancel()

    def abandon_all(self) -> None:
        for scope in self._scopes.values():
            scope.cancel()

    async def _work(self, what: to_server.Work, brought: Any) -> to_server.Outcome:
        if self._executions.refusal:
            raise ClosedError(self._executions.refusal, transient=True)
        if isinstance(what, to_server.Compile):
            return await self._compile_in_turn(what, brought)
        async with self._transfers:
            match what:
                case to_server.PlaceBuffer():
                    return await self._place(what)
                case to_server.Upload():
                    return await self._upload(what, brought)
            return await self._download(brought)

    async def _compile_in_turn(self, message: to_server.Compile, files: list[Descriptor]) -> to_server.Outcome:
        if len(self._executions.models) + self._compiles >= self._limits.models:
            raise ResourceExhaustedError(f"the server allows a program {self._limits.models} open models")
        self._compiles += 1
        try:
            async with self._turns:
                return await self._compile(message, files)
        except FilesWantedError as wanted:
            return to_server.WantsFiles(wanted.locations)
        except _PinsWantedError as wanted:
            return to_server.WantsPins(*wanted.args)
        finally:
            self._compiles -= 1

    async def _compile(self, message: to_server.Compile, files: list[Descriptor]) -> to_server.Outcome:
        check_text(message.name)
        counts = message.max_batch, 1 if message.replicas is None else message.replicas
        require(min(counts) > 0 and not math.isnan(message.deadline), "a compile's options are out of range")
        # Only what was made from a Python object comes with a format. Its `runs_code` is only the program's word.
        if message.loading.format is not None and not self._limits.may_run_code:
            raise UnsupportedError(
                f"{message.name} is Python code, which this server does not run for its programs; "
                "start it with --allow-code, or use a runtime of your own"
            )
        count = len(files) - message.streams
        content, samples = await in_thread(self._read, message.external, files[:count], abandon_on_cancel=True)

        async def placement(operations: list[Operation], devices: list[str]) -> dict[int, str]:
            if message.pins is None:
                raise _PinsWantedError(operations, devices)
            return message.pins

        given = message.prepare
        options = CompileOptions(
            devices=message.devices,
            prepare=PrepareOptions(
                priority=given.priority,
                preference=given.preference,
                reduced_precision=given.reduced_precision,
                session=given.session,
            ),
            max_batch=message.max_batch,
            must_batch=message.must_batch,
            pad=message.pad,
            replicas=message.replicas,
            samples=samples,
            token=message.token,
            keep=message.keep,
            may_run_code=self._limits.may_run_code,
        )
        variant = "unasked" if message.pins is None else sorted(message.pins.items())
        model = ModelData(message.name, content, message.loading, tuple(files[count:]))
        info = await self._connection.compile(model, options, placement, message.deadline, variant)
        self._executions.add_model(info)
        defaults, digest = self._link.loans.lend_all(info.defaults), self._connection.digest(info.number)
        return to_server.Compiled(dataclasses.replace(info, defaults={}), defaults, digest)

    def _read(self, locations: list[str] | None, files: Sequence[Descriptor]) -> tuple[ModelFiles, list[Any]]:
        """It blocks."""
        # The server opens them anew, with its own rights, so they must be what the program could read itself.
        require(all(is_open_for_reading(each.fileno()) for each in files), "a file is not open for reading")
        model, packed, *external = map(reopenable, files)
        if os.fstat(packed.fileno()).st_size > self._limits.memory:
            raise InvalidRequestError(f"the samples take over the {self._limits.memory} bytes that the server allows")
        with reading(packed.fileno()) as file:
            samples = [dict(each) for each in values.unpack(file.read())]
        return ModelFiles(model, None if locations is None else dict(zip(locations, external, strict=True))), samples

    async def _place(self, message: to_server.PlaceBuffer) -> to_server.Outcome:
        if any(model not in self._executions.models for model, _, _ in message.roles):
            raise ClosedError("the model of a role is closed")
        capacity = ValueInfo("", numeric_dtype(message.dtype), message.capacity)
        claim = self._executions.device_memory.claim(capacity)  # as the device is asked for so much, for a moment
        return to_server.Placed(await self._connection.place_buffer(message.roles, capacity) if claim else None)

    async def _upload(self, message: to_server.Upload, value: Any) -> to_server.Outcome:
        capacity = ValueInfo("", numeric_dtype(dtype_of(value)), message.capacity)
        require(math.prod(value.shape) <= math.prod(message.capacity), "a value is larger than its buffer")
        claim = self._executions.device_memory.claim(capacity)
        uploaded = await self._connection.upload(message.home, capacity, value) if claim else None
        if claim and uploaded:
            claim.keep_with(uploaded)
            return to_server.Moved(self._link.loans.lend(uploaded))
        return to_server.Moved(None)

    async def _download(self, value: Any) -> to_server.Outcome:
        check_not_lost(value, "the device buffer")
        return to_server.Moved(self._link.loans.lend(await self._connection.download(value)))
