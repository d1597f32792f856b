"""One call of ModelStreamInfer."""

import asyncio
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb

from nnsched import Error
from nnsched._serve.inference import rpc_messages, turns
from nnsched._serve.inference.exchange import text_of
from nnsched._serve.inference.inferences import Admitted
from nnsched._serve.inference.rpc_relay import Relay
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim, Stock


class Stream:
    """Its requests run together, and are answered in their order. One that fails leaves the stream open.

    They take their room in that order too, or an answer could hold what an earlier request is waiting for.
    """

    def __init__(self, service: Service, context: Any, relay: Relay, places: Stock) -> None:
        self._service, self._context, self._places = service, context, places
        self._relay, self._connection = relay, relay.connection
        self._ends_on_error = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        self._claims: set[Claim] = set()

    async def serve(self) -> None:
        """With Triton's header `triton_grpc_error`, it raises the first error instead."""
        try:
            async with asyncio.TaskGroup() as tasks:
                before: asyncio.Task[None] | None = None
                while (data := await self._context.read()) is not grpc.aio.EOF:
                    stocks = self._places, self._service.bodies.stock, self._service.answers.stock
                    place, body, room = claims = [stock.claim(self._connection) for stock in stocks]
                    self._claims.update(claims)
                    with self._relay.holding(len(data)):
                        await place.grow_to(1)
                        await turns.for_short_work()
                    response = pb.ModelStreamInferResponse()
                    admitted = await self._admit(data, body, room, response)
                    before = tasks.create_task(self._answer(admitted, response, claims, before))
                    del data, admitted, response  # an idle stream holds nothing
        except* (Error, grpc.aio.InternalError) as group:
            raise group.exceptions[0] from None
        finally:
            for claim in self._claims:
                claim.release()

    async def _admit(self, data: bytes, body: Claim, room: Claim, response: Any) -> Admitted | Error:
        try:
            data = await rpc_messages.placed(data, self._service, self._relay, body)
            message = await rpc_messages.parsed(data, pb.ModelInferRequest)
            response.infer_response.model_name, response.infer_response.id = message.model_name, message.id
            request = await rpc_messages.inference_of(message, self._service, body, self._context.time_remaining())
            return await self._service.inferences.admit(request, room)
        except Error as error:
            return error.with_traceback(None)

    async def _answer(
        self, admitted: Admitted | Error, response: Any, claims: list[Claim], before: asyncio.Task[None] | None
    ) -> None:
        _, body, room = claims
        failure = admitted if isinstance(admitted, Error) else None
        if isinstance(admitted, Admitted):
            try:
                rpc_messages.fill(
                    response.infer_response, admitted.request, await self._service.inferences.run(admitted)
                )
            except Error as error:
                failure = error.with_traceback(None)
        del admitted
        body.release()
        if failure:
            response.error_message = text_of(failure)
        response.infer_response.parameters["triton_final_response"].bool_param = True
        data = response.SerializeToString()
        del response
        self._service.answers.hold(room, rpc_messages.COPIES_OF_AN_ANSWER * len(data))
        if before:
            await before
        if failure and self._ends_on_error:
            raise failure
        await turns.for_short_work()
        with self._service.answers.waiting_for_client(room):
            await self._context.write(data)
        for claim in claims:
            claim.release()
            self._claims.remove(claim)
