"""A program's open models, with all that it takes to open the very same ones on another server."""

import dataclasses
import itertools
import math
import time
from typing import Protocol

import anyio
import msgspec

from nnsched._connection.remote.joined import JoinedServer
from nnsched._connection.remote.model_files import OpenFiles
from nnsched._errors import ClosedError, Error, InvalidModelError, duplicate
from nnsched._loop import in_thread
from nnsched._planning.report import PlanReport
from nnsched._protocol import to_server
from nnsched._protocol.client import AskPlacement, CompileOptions, ModelData, ModelInfo
from nnsched._supervision.backoff import RestartBackoff

_REOPENED_AT_ONCE = 4  # each takes descriptors while it lasts


class ModelListener(Protocol):
    def model_reopened(self, model: int, plan: PlanReport) -> None: ...


@dataclasses.dataclass(eq=False)
class _Model:
    """`files` is None if it is never to be opened again. `failure` is the answer until the moment `next_try`."""

    request: to_server.Compile
    files: OpenFiles | None
    digest: bytes
    reopening: anyio.Lock = dataclasses.field(default_factory=anyio.Lock)
    backoff: RestartBackoff = dataclasses.field(default_factory=RestartBackoff)
    failure: Error | None = None
    next_try: float = 0.0


class RemoteModels:
    """They go by numbers of the program's own. `on_server` has the server's, for those that are open there."""

    def __init__(self, listener: ModelListener, *, keeps_files: bool) -> None:
        self.on_server: dict[int, int] = {}
        self._unloaded: set[int] = set()  # by the server's numbers
        self._listener, self._keeps_files = listener, keeps_files
        self._models: dict[int, _Model] = {}
        self._numbers, self._turns = itertools.count(), anyio.Semaphore(_REOPENED_AT_ONCE)

    def names(self) -> dict[int, str]:
        return {number: model.request.name for number, model in list(self._models.items())}

    def name_of(self, number: int) -> str:
        return self._models[number].request.name

    def known_to_server_as(self, theirs: int) -> int | None:
        return next((number for number, each in self.on_server.items() if each == theirs), None)

    def is_loaded(self, number: int) -> bool:
        theirs = self.on_server.get(number)
        return theirs is not None and theirs not in self._unloaded

    def load_changed(self, news: to_server.LoadChanged) -> None:
        if news.is_loaded:
            self._unloaded.discard(news.model)
        else:
            self._unloaded.add(news.model)

    async def compile(
        self,
        server: JoinedServer,
        model: ModelData,
        options: CompileOptions,
        *,
        placement: AskPlacement | None,
        deadline: float,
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
                must_batch=options.must_batch,
                pad=options.pad,
                replicas=options.replicas,
                token=options.token,
                deadline=deadline,
                pins=pins,
                keep=options.keep,
                streams=len(files.streams),
            )
            match await server.call(request, await in_thread(files.descriptors)):
                case to_server.WantsFiles(locations):
                    await in_thread(files.add, locations)
                case to_server.WantsPins(operations, devices) if placement:
                    pins = await placement(operations, devices)
                case to_server.Compiled(info, _, digest):
                    number, again = next(self._numbers), msgspec.structs.replace(request, deadline=math.inf)
                    self._models[number] = _Model(again, files if self._keeps_files else None, digest)
                    self.on_server[number] = info.number
                    return dataclasses.replace(info, number=number)

    async def reopen(self, server: JoinedServer, number: int) -> None:
        """Unless it is open there, or has been closed. After a failure it only raises that again, for a while."""
        model = self._models.get(number)
        if model is None:
            return
        async with model.reopening:
            if number in self.on_server or number not in self._models:
                return
            if model.failure and time.monotonic() < model.next_try:
                raise duplicate(model.failure)
            try:
                async with self._turns:
                    info = await _compile_again(server, model)
            except ClosedError:  # which says nothing of the model
                raise
            except Error as error:
                model.backoff.failed_to_start()
                model.failure, model.next_try = duplicate(error), time.monotonic() + model.backoff.seconds
                raise
            if number in self._models:
                self.on_server[number] = info.number
                self._listener.model_reopened(number, info.plan)
            else:
                server.link.send(to_server.CloseModel(info.number, f"{info.name} is closed"))

    def close(self, number: int) -> int | None:
        """Gives the server's number for it, if it is open there."""
        self._models.pop(number, None)
        self._unloaded.discard(self.on_server.get(number, -1))
        return self.on_server.pop(number, None)

    def close_all(self) -> None:
        self._models.clear()
        self.on_server.clear()

    def server_lost(self) -> None:
        self.on_server.clear()
        self._unloaded.clear()
        for model in self._models.values():
            model.failure, model.backoff = None, RestartBackoff()


async def _compile_again(server: JoinedServer, model: _Model) -> ModelInfo:
    assert model.files is not None
    subject = f"{model.request.name} cannot be opened on the new server"
    try:
        outcome = await server.call(model.request, await in_thread(model.files.descriptors))
    except ClosedError:
        raise
    except Error as error:
        failure = duplicate(error)
        failure.args = (f"{subject}: {error}",)
        raise failure from None
    if isinstance(outcome, to_server.Compiled):
        if outcome.digest == model.digest:
            return outcome.info
        server.link.send(to_server.CloseModel(outcome.info.number, "it is another model"))
    raise InvalidModelError(f"{subject}: its file has been overwritten since it was compiled; compile it again")
