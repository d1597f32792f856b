"""A scrape of /metrics holds up no request."""

import asyncio
import threading

import pytest

from nnsched import Runtime
from nnsched._connection.remote.joined import JoinedServer
from nnsched._serve.inference import turns
from tests.graphs import RELU, RELU_OF_X, X
from tests.inference.direct import Direct
from tests.serving import ThreadedServer
from tests.waiting import until


@pytest.fixture
async def direct(tmp_path):
    with ThreadedServer() as server:
        async with Runtime.connect(server.path) as runtime:
            direct = Direct(runtime, tmp_path)
            await direct.load(RELU)
            yield direct


async def test_requests_go_on_while_scrapes_wait_for_the_server(direct, monkeypatch):
    ask, asked, may_answer = JoinedServer.ask, [], threading.Event()

    def held_up(server, about):
        assert threading.current_thread() is not threading.main_thread(), "it would block the loop"
        asked.append(about)
        may_answer.wait(60)
        return ask(server, about)

    monkeypatch.setattr(JoinedServer, "ask", held_up)
    turns.client.set(direct.connection.client)
    impatient, *scrapes = (asyncio.create_task(direct.service.metrics.text()) for _ in range(3))
    await until(lambda: asked or impatient.done())
    impatient.cancel()
    assert await direct.infer(X) == {"y": RELU_OF_X}
    await direct.repository.unload("m")
    may_answer.set()
    for text in await asyncio.gather(*scrapes):
        assert b'nv_inference_request_success{model="m",version="1"} 1.0' in text
        assert b'nnsched_model_loads_total{model="m",version="1"} 1.0' in text
    assert asked == ["stats"]
