"""Which requests the manual's configurations send to a second server. The servers are stand-ins that keep count."""

import asyncio
import contextlib
import re
import shutil
import socket
from pathlib import Path

import grpc
import httpx
import pytest

import servers

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}


def site_with_times_divided_by(factor):
    """nginx.conf. The time to connect stays, and a timeout that it leaves out gets nginx's own 60 s, divided too."""
    site = (EXAMPLES / "nginx.conf").read_text()
    for name in "proxy_send_timeout", "proxy_read_timeout":
        if not re.search(rf"(?m)^ *{name} ", site):
            site = site.replace("server {", f"server {{ {name} 60s;")

    def divided(found):
        return f"{found[1]} {int(found[2]) * MILLISECONDS[found[3]] // factor}ms;"

    return re.sub(r"(proxy_(?:send|read|next_upstream)_timeout) (\d+)(\w+);", divided, site)


class StandIns:
    """HTTP servers that answer each request with the next of `statuses`. For None, they read its head and no more."""

    def __init__(self, *statuses):
        self.statuses, self.requests, self._writers = statuses, 0, []

    @contextlib.asynccontextmanager
    async def listening(self, count):
        started = [await asyncio.start_server(self._serve, "127.0.0.1", 0) for _ in range(count)]
        try:
            yield [f"127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in started]
        finally:
            for each in *started, *self._writers:
                each.close()

    async def _serve(self, reader, writer):
        self._writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        status = self.statuses[min(self.requests, len(self.statuses) - 1)]
        self.requests += 1
        if status:
            writer.write(f"HTTP/1.1 {status} -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())


async def status_through_nginx(addresses, *, site=None, **request):
    with servers.nginx(addresses, site) as address:
        async with httpx.AsyncClient(timeout=60) as client:
            return (await client.post(f"http://{address}/v2/models/m/infer", **request)).status_code


@needs_nginx
@pytest.mark.parametrize(
    ("statuses", "given"),
    [
        pytest.param([None], {}, id="no answer"),
        pytest.param([None], {"content": bytes(32 << 20)}, id="an upload that is held back"),
        pytest.param([503, None], {}, id="after a refusal"),
        pytest.param([None], {"headers": {"Sequence-Id": "7"}}, id="in a sequence"),
    ],
)
async def test_nginx_does_not_repeat_a_slow_request(statuses, given):
    stand_ins = StandIns(*statuses)
    async with stand_ins.listening(3) as addresses:
        status = await status_through_nginx(addresses, site=site_with_times_divided_by(2000), **given)
    assert (status, stand_ins.requests) == (504, len(statuses))


@needs_nginx
async def test_nginx_passes_over_a_server_that_is_down_and_one_that_never_accepts():
    stand_ins = StandIns(200)
    with socket.socket() as down, socket.create_server(("127.0.0.1", 0), backlog=0) as silent:
        down.bind(("127.0.0.1", 0))
        dead = [f"127.0.0.1:{each.getsockname()[1]}" for each in (silent, down)]
        # With its backlog full, the kernel drops what nginx sends, as a machine that is switched off would.
        with socket.create_connection(silent.getsockname()):
            async with stand_ins.listening(1) as alive:
                status = await status_through_nginx(dead + alive)
    assert (status, stand_ins.requests) == (200, 1)


async def attempts_over_grpc(code, *, size=1, options=()):
    """How often a call arrives at a server that ends each with this code."""
    arrived = []

    async def infer(request, context):
        arrived.append(len(request))
        await context.abort(code)

    service = "inference.GRPCInferenceService"
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    options = [("grpc.service_config", (EXAMPLES / "grpc-service-config.json").read_text()), *options]
    try:
        async with grpc.aio.insecure_channel(f"ipv4:127.0.0.1:{port}", options) as channel:
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                await channel.unary_unary(f"/{service}/ModelInfer")(bytes(size))
    finally:
        await server.stop(None)
    assert raised.value.code() is code
    return len(arrived)


@pytest.mark.parametrize(("code", "attempts"), [("UNAVAILABLE", 5), ("DEADLINE_EXCEEDED", 1), ("INTERNAL", 1)])
async def test_grpc_repeats_only_what_another_server_might_do(code, attempts):
    assert await attempts_over_grpc(grpc.StatusCode[code]) == attempts


async def test_grpc_repeats_a_large_request_only_with_the_option_that_the_manual_names():
    refused, picture = grpc.StatusCode.UNAVAILABLE, 1 << 20
    assert await attempts_over_grpc(refused, size=picture) == 1
    assert await attempts_over_grpc(refused, size=picture, options=[("grpc.per_rpc_retry_buffer_size", 64 << 20)]) == 5
