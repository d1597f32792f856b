"""What one request waits for. The runtime follows its own executions; the rest is watched from here."""

import functools
from collections.abc import Iterable, Mapping

from nnsched._api.client import Client
from nnsched._api.execution import ExecutionRecord, PendingOutput, source_of
from nnsched._api.fence import Fence, unsignalled
from nnsched._api.latch import Latch
from nnsched._arrays import conform
from nnsched._connection import Content, ModelInfo, Request
from nnsched._errors import InvalidRequestError, dependency_error
from nnsched._graph import ValueInfo


class Waits:
    def __init__(
        self, client: Client, model: ModelInfo, *, wait_for: Iterable[Fence], pending: Mapping[str, PendingOutput]
    ) -> None:
        self._client, self._model = client, model
        self._sources = {name: source_of(output) for name, output in pending.items()}
        self._producers: dict[int, None] = {}
        self._others: dict[Latch, list[str]] = {}  # each with the inputs that it gives
        for latch in unsignalled(wait_for if hasattr(wait_for, "__iter__") else [wait_for], "wait_for"):
            producer = client.producer(latch.execution, model)
            if producer:
                self._follow(producer)
            else:
                self._others[latch] = []

    def _follow(self, producer: ExecutionRecord) -> None:
        self._producers[producer.number] = None
        if producer.has_effects:  # they come about here, after the runtime has ended it
            self._others.setdefault(producer.latch, [])

    def add_to(self, request: Request) -> None:
        model, inputs, pending = self._model, request.inputs, {}
        for name, (producer, output) in self._sources.items():
            if self._client.producer(producer.number, model):
                self._follow(producer)
                pending[name] = producer.number, output
            elif output in producer.outputs and _suits(producer.outputs[output], model.inputs[name]):
                inputs[name] = producer.outputs[output]
            else:  # it has failed, or will fail this request, or is not in this runtime's hands
                self._others.setdefault(producer.latch, []).append(name)
        request.producers, request.pending, request.fences = tuple(self._producers), pending, len(self._others)

    def watch(self, record: ExecutionRecord) -> None:
        for latch, names in self._others.items():
            if record.outcome is None:
                sources = {name: self._sources[name] for name in names}
                report = functools.partial(_report, self._client, record, latch, sources)
                callback = functools.partial(self._client.loop.call, report)
                record.when_ended(functools.partial(latch.unsubscribe, callback))
                latch.subscribe(callback)


def _suits(value: Content, info: ValueInfo) -> bool:
    try:
        if info.is_numeric:
            conform.check_shape(value.shape, info, "")
    except InvalidRequestError:
        return False
    return True


def _report(
    client: Client, record: ExecutionRecord, latch: Latch, sources: Mapping[str, tuple[ExecutionRecord, str]]
) -> None:
    if record.outcome is not None:
        return
    if latch.error is None:
        inputs = {name: producer.outputs[output] for name, (producer, output) in sources.items()}
        client.connection.fence_signalled(record.number, inputs)
    else:
        client.connection.stop(record.number, dependency_error(record.model.name, latch.error))
