"""What the public objects of one runtime share: its connection, and the requests that are under way on it."""

from collections.abc import Iterator
from typing import Protocol

from nnsched._api.execution import ExecutionRecord
from nnsched._api.names import ModelNames
from nnsched._connection import ModelInfo, PlanReport
from nnsched._connection.interface import Connection
from nnsched._errors import ClosedError, Error, duplicate
from nnsched._loop import Loop

NOT_STARTED = "the runtime has not been started; use `async with`, or `await runtime.start()`"


class ModelListener(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def plan_changed(self, plan: PlanReport) -> None: ...
    def closed(self, reason: str) -> None: ...


class Client:
    """Listens to the connection, and passes on what it says to the models and the executions."""

    loop: Loop

    def __init__(self, connection: Connection) -> None:
        self.connection, self.names = connection, ModelNames()
        self.has_started = self.has_opened = False
        self.closed_by: Error | None = None
        self.servers_lost = 0
        self._models: dict[int, ModelListener] = {}
        self.executions: dict[int, ExecutionRecord] = {}  # each takes itself out as it ends

    async def open(self) -> None:
        self.loop, self.has_started = Loop(), True
        await self.connection.open(self)
        self.has_opened = True

    def check_open(self) -> None:
        if self.closed_by is not None:
            raise duplicate(self.closed_by)
        if not self.has_opened:
            raise ClosedError(NOT_STARTED)
        self.loop.check()

    def models(self) -> list[ModelInfo]:
        return [model.info for model in self._models.values()]

    def add_model(self, model: ModelListener) -> None:
        self._models[model.info.number] = model

    def close_model(self, number: int, reason: str) -> None:
        model = self._models[number]
        model.closed(reason)
        self.names.give_back(model.info.name)
        self.connection.close_model(number, reason)
        self._models.pop(number, None)

    def producer(self, execution: int | None, consumer: ModelInfo) -> ExecutionRecord | None:
        """That execution, if the runtime has it under way, and could hand its end to a request to that model."""
        record = None if execution is None else self.executions.get(execution)
        is_open = self.connection.is_open
        return record if record and is_open(record.model.number) and is_open(consumer.number) else None

    def executions_of(self, model: int) -> Iterator[ExecutionRecord]:
        """Those that are under way, the latest first."""
        return (each for each in reversed(self.executions.values()) if each.model.number == model)

    def plan_changed(self, model: int, plan: PlanReport) -> None:
        listener = self._models.get(model)
        if listener:
            listener.plan_changed(plan)

    def load_changed(self, model: int, is_loaded: bool) -> None:
        """Nothing to do: `CompiledModel.loaded` asks the connection each time."""

    def server_lost(self) -> None:
        self.servers_lost += 1

    def connection_closed(self, error: Error) -> None:
        self.closed_by = error
        for model in self._models.values():
            model.closed(str(error))
        for record in reversed(list(self.executions.values())):
            record.ended(duplicate(error))
        self._models.clear()
