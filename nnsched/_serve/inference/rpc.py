"""The protocol's calls over gRPC, and gRPC's own health service."""

import asyncio
import contextlib
import functools
import math
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import wrappers_pb2
from tritonclient.grpc import service_pb2 as pb

from nnsched import Error
from nnsched._serve.front import Address
from nnsched._serve.inference import rpc_messages, turns
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.exchange import RefusedError, Status, status_of, text_of
from nnsched._serve.inference.listening import Listener
from nnsched._serve.inference.rpc_answers import Answers
from nnsched._serve.inference.rpc_relay import Relay, Relays
from nnsched._serve.inference.rpc_stream import Stream
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim, Stock
from nnsched._serve.inference.transfers import SMALL

_MOST_CALLS, _MOST_IN_STREAMS, _MOST_ON_A_CONNECTION, _SECONDS_TO_FINISH = 4096, 3072, 1024, 30
_CALLS_UNHEARD = 1 << 15
_INFERENCE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_Call = Callable[[Any, Relay, contextlib.ExitStack], Awaitable[bytes | None]]


@contextlib.asynccontextmanager
async def serving(service: Service, address: Address) -> AsyncIterator[Address]:
    """Gives the address, with the port that it got."""
    options = {
        "grpc.max_receive_message_length": min(service.options.body_limit, (1 << 31) - 1),
        "grpc.max_concurrent_streams": _MOST_ON_A_CONNECTION,
        # The relays bound the calls that wait for us. Past these, the library would refuse anyone's at random.
        "grpc.server.max_pending_requests": _CALLS_UNHEARD,
        "grpc.server.max_pending_requests_hard_limit": _CALLS_UNHEARD,
        # So a call takes in only this much before we ask for its message, and then all of that message.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": SMALL,
        "grpc.per_message_decompression": 0,  # it would unpack all that have come, at once and with no room for them
    }
    server = grpc.aio.server(options=list(options.items()))
    path = _listen_privately(server, os.path.dirname(os.fsdecode(service.options.socket)))
    # More than the half of the bodies' room that one client may be filling in good faith.
    most_unplaced = service.bodies.stock.capacity * 3 // 4
    relays = Relays(path, most_unplaced=most_unplaced, most_messages=2 * _MOST_ON_A_CONNECTION)
    server.add_generic_rpc_handlers([_Routes(service, relays)])
    await server.start()
    listener = Listener(service.options, functools.partial(Relay, relays), alpn="h2", seconds_idle=math.inf)
    try:
        async with listener.accepting(address) as bound:
            yield bound
    finally:
        await server.stop(_SECONDS_TO_FINISH)
        await listener.flush()


def _listen_privately(server: Any, parent: str) -> str:
    """Gives a path for this process alone. The socket lives on without a name, so none is ever left behind."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        # By a descriptor, since a socket's path has to be short. It stays open, as the library uses it again to stop.
        path = f"/proc/self/fd/{os.open(folder, os.O_PATH)}/socket"
        server.add_insecure_port(f"unix:{path}")
        return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


class _Routes(grpc.GenericRpcHandler):
    """Every call is taken as a stream of bytes, so that its message is read only once it is allowed and has room."""

    def __init__(self, service: Service, relays: Relays) -> None:
        self._service, self._relays = service, relays
        self._calls, self._streamed = Stock(_MOST_CALLS), Stock(_MOST_IN_STREAMS)
        answers, prefix = Answers(service), f"/{_INFERENCE.full_name}/"
        self._handlers = {
            prefix + method.name: self._handler(
                functools.partial(self._simple, getattr(pb, method.input_type.name), getattr(answers, method.name)),
                needs_token=method.name not in ("ServerLive", "ServerReady"),  # an orchestrator's probes have none
            )
            for method in _INFERENCE.methods
            if hasattr(answers, method.name)
        }
        self._handlers[f"{prefix}ModelInfer"] = self._handler(self._infer)
        self._handlers[f"{prefix}ModelStreamInfer"] = self._handler(self._stream, is_stream=True)
        check = functools.partial(self._simple, wrappers_pb2.StringValue, answers.health)
        self._handlers["/grpc.health.v1.Health/Check"] = self._handler(check, needs_token=False)
        watch = functools.partial(self._watch, answers)
        self._handlers["/grpc.health.v1.Health/Watch"] = self._handler(watch, needs_token=False, is_stream=True)
        self._unknown = self._handler(self._unimplemented)

    def service(self, details: Any) -> Any:
        return self._handlers.get(details.method, self._unknown)

    def _handler(self, call: _Call, *, needs_token: bool = True, is_stream: bool = False) -> Any:
        async def guarded(_: object, context: Any) -> bytes | None:
            if (relay := self._relays.relay_for(context)) is None:
                raise asyncio.CancelledError
            connection = relay.connection
            turns.client.set(connection.client)
            has_room = self._calls.has_room(connection, 1)
            if has_room:  # otherwise it goes on counting for a while, which slows its client down
                relay.call_has_begun()
            lasting = contextlib.ExitStack()  # until its answer has left, which is after this returns
            lasting.enter_context(connection)
            lasting.enter_context(self._calls.claim(connection, int(has_room)))
            context.add_done_callback(lambda _: lasting.close())
            try:
                if not has_room:
                    raise RefusedError(Status.UNAVAILABLE, "this client has too many calls under way")
                if needs_token and self._service.options.token is not None:
                    self._service.check_token(dict(context.invocation_metadata()).get("authorization", ""))
                return await call(context, relay, lasting)
            except Error as error:
                code, text = grpc.StatusCode[status_of(error).name], text_of(error)
            if has_room:  # or there would be no bound on those that wait here
                await turns.for_short_work()
            await context.abort(code, text)  # which sends no headers first, so that its client may try another server
            return None

        return (grpc.stream_stream_rpc_method_handler if is_stream else grpc.stream_unary_rpc_method_handler)(guarded)

    async def _read(self, context: Any, relay: Relay, body: Claim, kind: Any) -> Any:
        bodies = self._service.bodies
        await bodies.make_room(body, min(relay.uploads.largest, self._service.options.body_limit))
        with bodies.waiting_for_client(body):
            data = await context.read()
        if data is grpc.aio.EOF:
            raise RefusedError(Status.INVALID_ARGUMENT, "the call has no message")
        return await rpc_messages.parsed(await rpc_messages.placed(data, self._service, relay, body), kind)

    async def _simple(
        self,
        kind: Any,
        answer: Callable[[Any, Connection], Awaitable[Any]],
        context: Any,
        relay: Relay,
        lasting: contextlib.ExitStack,
    ) -> bytes:
        with self._service.bodies.stock.claim(relay.connection) as body:
            request = await self._read(context, relay, body, kind)
            await turns.for_long_work()
            response = await answer(request, relay.connection)
        return self._sent(response, lasting.enter_context(self._service.answers.stock.claim(relay.connection)), lasting)

    async def _infer(self, context: Any, relay: Relay, lasting: contextlib.ExitStack) -> bytes:
        service, response = self._service, pb.ModelInferResponse()
        room = lasting.enter_context(service.answers.stock.claim(relay.connection))
        with service.bodies.stock.claim(relay.connection) as body:
            message = await self._read(context, relay, body, pb.ModelInferRequest)
            request = await rpc_messages.inference_of(message, service, body, context.time_remaining())
            del message
            answer = await service.inferences.run(await service.inferences.admit(request, room))
        rpc_messages.fill(response, request, answer)
        return self._sent(response, room, lasting)

    def _sent(self, response: Any, room: Claim, lasting: contextlib.ExitStack) -> bytes:
        data: bytes = response.SerializeToString()
        self._service.answers.hold(room, rpc_messages.COPIES_OF_AN_ANSWER * len(data))
        lasting.enter_context(self._service.answers.waiting_for_client(room))
        return data

    async def _stream(self, context: Any, relay: Relay, lasting: contextlib.ExitStack) -> None:
        await Stream(self._service, context, relay, self._streamed).serve()

    async def _watch(self, answers: Answers, context: Any, relay: Relay, lasting: contextlib.ExitStack) -> None:
        told = None
        while True:
            is_last = self._service.repository.phase == "stopping"
            if (health := await answers.health(None, relay.connection)) != told:
                await context.write((told := health).SerializeToString())
            if is_last:
                return
            await asyncio.sleep(1)

    async def _unimplemented(self, context: Any, relay: Relay, lasting: contextlib.ExitStack) -> None:
        raise RefusedError(Status.UNIMPLEMENTED, "this server has no such method")
