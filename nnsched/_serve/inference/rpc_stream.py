"""One call of ModelStreamInfer."""

import asyncio
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from nnsched import Error
from nnsched._serve.inference import rpc_messages, turns
from nnsched._serve.inference.exchange import text_of
from nnsched._serve.inference.inferences import Admitted
from nnsched._serve.inference.rpc_call import Call
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim, Stock


class Stream:
    """Its requests run together, and are answered in their order. One that fails leaves the stream open.

    They take their room in that order too, or an answer could hold what an earlier request is waiting for.
    """

    def __init__(self, service: Service, call: Call, places: Stock) -> None:
        self._service, self._call, self._places = service, call, places
        self._ends_on_error = call.header(b"triton_grpc_error") == "true"
        self._claims: set[Claim] = set()

    async def serve(self) -> None:
        """With Triton's header `triton_grpc_error`, it raises the first error instead."""
        service, connection = self._service, self._call.connection
        try:
            async with asyncio.TaskGroup() as tasks:
                # Set once the latest request is answered. Tasks that awaited each other would be cancelled recursively.
                answered = asyncio.Event()
                answered.set()
                while await self._call.has_message():
                    stocks = self._places, service.bodies.stock, service.answers.stock
                    place, body, room = claims = [stock.claim(connection) for stock in stocks]
                    self._claims.update(claims)
                    await place.grow_to(1)
                    await turns.for_short_work()
                    turns.urgency.set(connection.urgency)
                    response = pb.ModelInferResponse()
                    try:
                        data = await self._call.read(service.bodies, body, service.options.body_limit)
                    except Error:  # the next message cannot be found, so the stream ends
                        await answered.wait()
                        raise
                    admitted = await self._admit(data, body, room, response)
                    before, answered = answered, asyncio.Event()
                    tasks.create_task(self._answer(admitted, response, claims, before=before, answered=answered))
                    del data, admitted, response  # an idle stream holds nothing
        except* Error as group:
            raise group.exceptions[0] from None
        finally:
            for claim in self._claims:
                claim.release()

    async def _admit(self, data: bytes | memoryview, body: Claim, room: Claim, response: Any) -> Admitted | Error:
        service = self._service
        try:
            message, raw = await rpc_messages.request_in(data)
            response.model_name, response.id = message.model_name, message.id
            request = await rpc_messages.inference_of(message, raw, service, body, deadline=self._call.deadline)
            return await service.inferences.admit(request, room)
        except Error as error:
            return error.with_traceback(None)

    async def _answer(
        self,
        admitted: Admitted | Error,
        response: Any,
        claims: list[Claim],
        *,
        before: asyncio.Event,
        answered: asyncio.Event,
    ) -> None:
        _, body, room = claims
        response.parameters["triton_final_response"].bool_param = True
        failure = admitted if isinstance(admitted, Error) else None
        if isinstance(admitted, Admitted):
            try:
                parts = rpc_messages.written(response, admitted.request, await self._service.inferences.run(admitted))
            except Error as error:
                failure = error.with_traceback(None)
        del admitted
        body.release()
        if failure:
            failed = pb.ModelStreamInferResponse(error_message=text_of(failure), infer_response=response)
            parts = [failed.SerializeToString()]
        else:
            parts = rpc_messages.as_field(pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, parts)
        self._service.answers.hold(room, sum(map(len, parts)))
        await before.wait()
        if failure and self._ends_on_error:
            raise failure
        await turns.for_short_work()
        with self._service.answers.waiting_for_client(room):
            await self._call.write(parts)
        for claim in claims:
            claim.release()
            self._claims.remove(claim)
        answered.set()
