"""The protocol's calls over gRPC, and gRPC's own health service."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from google.protobuf import wrappers_pb2
from tritonclient.grpc import service_pb2 as pb

from nnsched import Error
from nnsched._observing.log import report_fault
from nnsched._serve.front import Address
from nnsched._serve.inference import http2, rpc_messages, turns
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.exchange import RefusedError, Status, status_of, text_of
from nnsched._serve.inference.listening import Listener
from nnsched._serve.inference.rpc_answers import Answers
from nnsched._serve.inference.rpc_call import Call
from nnsched._serve.inference.rpc_stream import Stream
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim, Stock
from nnsched._serve.inference.transfers import Parts

_MOST_CALLS, _MOST_IN_STREAMS, _SECONDS_TO_FINISH = 4096, 3072, 30
_MOST_UNPLACED = 1 << 28  # bytes
_INFERENCE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_PREFIX, _HEALTH = f"/{_INFERENCE.full_name}/", "/grpc.health.v1.Health/"
# An orchestrator's probes have no token.
_PROBES = {f"{_PREFIX}ServerLive", f"{_PREFIX}ServerReady", f"{_HEALTH}Check", f"{_HEALTH}Watch"}


@contextlib.asynccontextmanager
async def serving(service: Service, address: Address) -> AsyncIterator[Address]:
    """Gives the address, with the port that it got."""
    sessions: set[http2.Session] = set()
    speaker = functools.partial(
        http2.Session, serve=_Routes(service).serve, sessions=sessions, unplaced=Stock(_MOST_UNPLACED)
    )
    listener = Listener(service.options, speaker, alpn="h2", seconds_idle=math.inf)
    try:
        async with listener.accepting(address) as bound:
            yield bound
    finally:
        for session in sessions:
            session.go_away()
        tasks = [stream.task for session in sessions for stream in session.streams.values()]
        if tasks:
            await asyncio.wait(tasks, timeout=_SECONDS_TO_FINISH)
        await listener.flush()


class _Routes:
    """A call's message is read only once it is allowed and has room."""

    def __init__(self, service: Service) -> None:
        self._service, self._answers = service, Answers(service)
        self._calls, self._streamed = Stock(_MOST_CALLS), Stock(_MOST_IN_STREAMS)
        self._methods: dict[str, Callable[[Call], Awaitable[None]]] = {
            _PREFIX + method.name: functools.partial(
                self._simple, getattr(pb, method.input_type.name), getattr(self._answers, method.name)
            )
            for method in _INFERENCE.methods
            if hasattr(self._answers, method.name)
        }
        self._methods |= {
            f"{_PREFIX}ModelInfer": self._infer,
            f"{_PREFIX}ModelStreamInfer": self._stream,
            f"{_HEALTH}Check": functools.partial(self._simple, wrappers_pb2.StringValue, self._answers.health),
            f"{_HEALTH}Watch": self._watch,
        }

    async def serve(self, stream: http2.Stream) -> None:
        call, connection = Call(stream), stream.connection
        turns.client.set(connection.client)
        if not call.is_grpc:
            call.refuse_as_http()
        elif call.header_bytes > http2.MOST_HEADER_BYTES:
            call.end(Status.RESOURCE_EXHAUSTED, f"the call's metadata has over {http2.MOST_HEADER_BYTES} bytes")
        elif not self._calls.has_room(connection, 1):
            call.end(Status.UNAVAILABLE, "this client has too many calls under way")
        else:
            with connection, self._calls.claim(connection, 1):
                await self._answer(call, call.header(b":path"))

    async def _answer(self, call: Call, path: str) -> None:
        try:
            if path not in _PROBES:
                self._service.check_token(call.header(b"authorization"))
            if path not in self._methods:
                raise RefusedError(Status.UNIMPLEMENTED, "this server has no such method")
            await self._methods[path](call)
            return
        except Error as error:
            status, text = status_of(error), text_of(error)
        except Exception as error:
            report_fault(f"nnsched failed on {path}", error)
            status, text = Status.INTERNAL, "the server has failed on this call; its log says why"
        await turns.for_short_work()
        call.end(status, text)

    async def _simple(self, kind: Any, answer: Callable[[Any, Connection], Awaitable[Any]], call: Call) -> None:
        service = self._service
        with service.bodies.stock.claim(call.connection) as body:
            request = rpc_messages.parsed(await call.read(service.bodies, body, service.options.body_limit), kind)
            await turns.for_long_work()
            response = await answer(request, call.connection)
        with service.answers.stock.claim(call.connection) as room:
            await self._send(call, [response.SerializeToString()], room)

    async def _infer(self, call: Call) -> None:
        service = self._service
        turns.urgency.set(call.connection.urgency)
        with service.answers.stock.claim(call.connection) as room:
            with service.bodies.stock.claim(call.connection) as body:
                message, raw = await rpc_messages.request_in(
                    await call.read(service.bodies, body, service.options.body_limit)
                )
                request = await rpc_messages.inference_of(message, raw, service, body, deadline=call.deadline)
                del message, raw
                answer = await service.inferences.run(await service.inferences.admit(request, room))
                request.inputs.clear()  # its client may be slow to read
            await self._send(call, rpc_messages.written(pb.ModelInferResponse(), request, answer), room)

    async def _send(self, call: Call, parts: Parts, room: Claim) -> None:
        answers = self._service.answers
        answers.hold(room, max(room.amount, sum(map(len, parts))))
        with answers.waiting_for_client(room):
            await call.write(parts, is_last=True)

    async def _stream(self, call: Call) -> None:
        await Stream(self._service, call, self._streamed).serve()
        call.end()

    async def _watch(self, call: Call) -> None:
        told = None
        while True:
            is_last = self._service.repository.phase == "stopping"
            health = await self._answers.health(None, call.connection)
            if health != told:
                await call.write([health.SerializeToString()])
                told = health
            if is_last:
                call.end()
                return
            await asyncio.sleep(1)
