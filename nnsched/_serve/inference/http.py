"""The protocol's routes over HTTP, and who may use them."""

import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import msgspec
from aiohttp import web

from nnsched import Error, InvalidRequestError
from nnsched._serve.front import Address
from nnsched._serve.inference import http_bodies, http_messages, turns
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.exchange import MOST_ENVELOPE, RefusedError, Status, status_of, text_of
from nnsched._serve.inference.listening import Listener, Watched
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.transfers import SMALL

_SECONDS_IDLE, _SECONDS_TO_FINISH = 75, 30


class _Control(msgspec.Struct):
    """The bodies of all the calls but inference."""

    ready: bool = False
    parameters: dict[str, msgspec.Raw] | None = None
    key: str = ""
    offset: int = 0
    byte_size: int = 0


@contextlib.asynccontextmanager
async def serving(service: Service, address: Address) -> AsyncIterator[Address]:
    """Gives the address, with the port that it got."""
    runner = web.AppRunner(
        _Routes(service, address).application(),
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=SMALL,
        shutdown_timeout=_SECONDS_TO_FINISH,
    )
    await runner.setup()
    server = runner.server
    assert server is not None
    listener = Listener(service.options, lambda _: server(), alpn="http/1.1", seconds_idle=_SECONDS_IDLE)
    try:
        async with listener.accepting(address) as bound:
            yield bound
    finally:
        await runner.cleanup()
        await listener.flush()


class _Routes:
    def __init__(self, service: Service, address: Address) -> None:
        self._service, self._repository = service, service.repository
        self._checks_host = address.is_local and not address.path and service.options.token is None
        self._own_names = {"", "localhost", address.host, socket.gethostname().lower()}

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard])
        get, post = application.router.add_get, application.router.add_post
        get("/v2/models/stats", self._statistics)
        named = "models/{model:[^/]+}"  # aiohttp's own pattern takes no braces
        for model in f"/v2/{named}", f"/v2/{named}/versions/{{version}}":
            post(f"{model}/infer", self._infer)
            get(model, self._metadata)
            get(f"{model}/ready", self._model_ready)
            get(f"{model}/config", self._config)
            get(f"{model}/stats", self._statistics)
        get("/v2", self._server_metadata)
        get("/v2/health/{what:live|ready}", self._health, name="health")
        get("/metrics", self._metrics)
        post("/v2/repository/index", self._index)
        post(f"/v2/repository/{named}/{{action:load|unload}}", self._load_or_unload)
        for memory in "/v2/{kind:system|cuda}sharedmemory", "/v2/{kind:system|cuda}sharedmemory/region/{region}":
            get(f"{memory}/status", self._regions)
            post(memory + "/{action:register|unregister}", self._change_regions)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        connection = _connection_of(request)
        turns.client.set(connection.client)
        with connection:
            try:
                self._check_not_a_page(request)
                if request.match_info.route.name != "health":  # an orchestrator's probes have no token
                    self._service.check_token(request.headers.get("Authorization", ""))
                if request.match_info.handler != self._infer:
                    await turns.for_long_work()
                return await handler(request)
            except web.HTTPException as error:
                response = _json({"error": f"{error.reason}: {request.method} {request.raw_path:.200}"}, error.status)
            except Error as error:
                response = _json({"error": text_of(error)}, status_of(error).value)
                if response.status == Status.UNAUTHENTICATED.value:
                    response.headers["WWW-Authenticate"] = "Bearer"
            await turns.for_short_work()
            return response

    def _check_not_a_page(self, request: web.Request) -> None:
        """A browser sends a page's requests to any address, and a page can have its own name lead to this machine."""
        if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
            raise RefusedError(Status.PERMISSION_DENIED, "web pages may not call this server")
        host = request.headers.get("Host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._checks_host and name not in self._own_names:
            try:
                ipaddress.ip_address(name)
            except ValueError:
                message = f"Host is {host!r:.200}; with no token, expected localhost or an address"
                raise RefusedError(Status.PERMISSION_DENIED, message) from None

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        service, connection = self._service, _connection_of(request)
        if not self._repository.hurry(request.match_info["model"], to_run=True):
            self._repository.served(request.match_info["model"])  # before its body is read
        turns.urgency.set(connection.urgency)
        with service.answers.stock.claim(connection) as room:
            with service.bodies.stock.claim(connection) as claim:
                body = await http_bodies.read(request, service.bodies, claim, service.options.body_limit)
                inference = await http_messages.read_inference(request, body, service, claim)
                answer = await service.inferences.run(await service.inferences.admit(inference, room))
                del body
                inference.inputs.clear()  # its client may be slow to read
            parts, headers = await http_messages.written(inference, answer)
            return await http_bodies.send(request, parts, headers, answers=service.answers, claim=room)

    async def _health(self, request: web.Request) -> web.Response:
        is_so = request.match_info["what"] == "live" or self._repository.is_ready
        return _json({request.match_info["what"]: is_so}, 200 if is_so else 503)

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return _json(_plain(self._service.server_metadata()))

    async def _model_ready(self, request: web.Request) -> web.Response:
        self._repository.hurry(request.match_info["model"])
        return _json({"name": self._repository.served(*_named(request)).name, "ready": True})

    async def _metadata(self, request: web.Request) -> web.Response:
        return _json(_plain(await self._service.model_metadata(*_named(request))))

    async def _config(self, request: web.Request) -> web.Response:
        return _json(_plain((await self._repository.checked(*_named(request))).config))

    async def _statistics(self, request: web.Request) -> web.Response:
        return _json(_plain(self._service.model_statistics(*_named(request))))

    async def _metrics(self, request: web.Request) -> web.Response:
        text = await self._service.metrics.text()
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _index(self, request: web.Request) -> web.Response:
        return _json(_plain(await self._service.index(only_ready=(await self._control(request)).ready))["models"])

    async def _load_or_unload(self, request: web.Request) -> web.Response:
        name, parameters = request.match_info["model"], (await self._control(request)).parameters or {}
        is_load = request.match_info["action"] == "load"
        await (self._service.load(name, parameters) if is_load else self._service.unload(name))
        return _json({})

    async def _regions(self, request: web.Request) -> web.Response:
        is_system = request.match_info["kind"] == "system"
        return _json(self._service.shared_memory.status(request.match_info.get("region", "")) if is_system else [])

    async def _change_regions(self, request: web.Request) -> web.Response:
        route, memory, connection = request.match_info, self._service.shared_memory, _connection_of(request)
        if route["action"] == "unregister":
            if route["kind"] == "system":
                memory.unregister(route.get("region", ""), connection)
        elif route["kind"] == "system":
            given = await self._control(request)
            memory.register(
                route.get("region", ""),
                key=given.key,
                offset=given.offset,
                byte_size=given.byte_size,
                connection=connection,
            )
        else:
            raise InvalidRequestError("this server takes no CUDA shared memory")
        return _json({})

    async def _control(self, request: web.Request) -> _Control:
        with self._service.bodies.stock.claim(_connection_of(request)) as claim:
            body = await http_bodies.read(request, self._service.bodies, claim, MOST_ENVELOPE)
            return http_messages.decoded(body, _Control)


def _connection_of(request: web.Request) -> Connection:
    if request.transport is None:
        raise ConnectionResetError("its client has left")
    return cast(Watched, request.transport.get_protocol()).connection


def _named(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("model", ""), request.match_info.get("version", "")


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")


def _plain(message: Any) -> dict[str, Any]:
    """As Triton gives it. protobuf's own JSON leaves out zeros, and has large numbers as strings."""

    def one(field: Any, value: Any) -> Any:
        if field.enum_type and value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        return _plain(value) if field.message_type else value

    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            fields[field.name] = {str(key): one(inner, each) for key, each in value.items()}
        elif field.is_repeated:
            fields[field.name] = [one(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = one(field, value)
    return fields
