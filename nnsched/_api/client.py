"""What the public objects of one runtime share: its connection, and the requests that are under way on it."""

from typing import Protocol

from nnsched._api.execution import ExecutionRecord
from nnsched._api.names import ModelNames
from nnsched._connection import ModelInfo, PlanReport, Request, Success
from nnsched._connection.interface import Connection
from nnsched._errors import ClosedError, Error, duplicate, internal_error
from nnsched._loop import Loop

NOT_STARTED = "the runtime has not been started; use `async with`, or `await runtime.start()`"


class ModelListener(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def execution_started(self, execution: int) -> None: ...
    def plan_changed(self, plan: PlanReport) -> None: ...
    def closed(self, reason: str) -> None: ...


class Client:
    """It hears what the connection says, and passes that on to the models and the executions."""

    loop: Loop

    def __init__(self, connection: Connection) -> None:
        self.connection, self.names = connection, ModelNames()
        self.has_started = self.has_opened = False
        self.closed_by: Error | None = None
        self.servers_lost = 0
        self._models: dict[int, ModelListener] = {}
        self._executions: dict[int, ExecutionRecord] = {}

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
        (model := self._models[number]).closed(reason)
        self.names.give_back(model.info.name)
        self.connection.close_model(number, reason)
        self._models.pop(number, None)

    def producer(self, execution: int | None, consumer: ModelInfo) -> ExecutionRecord | None:
        """That execution, if the runtime has it under way, and could hand its end to a request to that model."""
        record = None if execution is None else self._executions.get(execution)
        is_open = self.connection.is_open
        return record if record and is_open(record.model.number) and is_open(consumer.number) else None

    def execution_of(self, model: int) -> ExecutionRecord | None:
        """The latest that is under way."""
        return next((each for each in reversed(self._executions.values()) if each.model.number == model), None)

    def submit(self, record: ExecutionRecord, request: Request) -> None:
        self._executions[record.number] = record
        try:
            self.connection.submit(record.model.number, request)
        except Exception as error:
            self.execution_ended(record.number, failure := internal_error(f"a request to {record.model.name}", error))
            self.connection.stop(record.number, failure)

    def execution_started(self, execution: int) -> None:
        if (record := self._executions.get(execution)) and (model := self._models.get(record.model.number)):
            model.execution_started(execution)

    def execution_ended(self, execution: int, outcome: Success | Error) -> None:
        self.execution_started(execution)  # if it had not, it leaves its queue now
        if record := self._executions.pop(execution, None):
            record.end(outcome)

    def plan_changed(self, model: int, plan: PlanReport) -> None:
        if listener := self._models.get(model):
            listener.plan_changed(plan)

    def server_lost(self) -> None:
        self.servers_lost += 1

    def connection_closed(self, error: Error) -> None:
        self.closed_by = error
        for model in self._models.values():
            model.closed(str(error))
        for execution in reversed(list(self._executions)):
            self.execution_ended(execution, duplicate(error))
        self._models.clear()
