"""A folder's models are checked in idle time, and loaded when they are needed."""

import asyncio
import dataclasses

import httpx
import pytest

from nnsched._api.blocking import BlockingRuntime, status_of_server
from nnsched._cli.status import _table
from nnsched._serve.inference.exchange import RefusedError, Status
from servers import inference_server, logged
from tests.graphs import NEG, RELU, RELU_OF_X, X, parse
from tests.inference.clients import write_model
from tests.inference.direct import Direct, request
from tests.waiting import until

ABS = parse("(float[N] x) => (float[N] y) { y = Abs(x) }")  # equal models would share their workers
KEEP = 'parameters { key: "keep_loaded" value { string_value: "%s" } }'


@dataclasses.dataclass
class Held:
    """A runtime whose compiles wait for `go`."""

    runtime: object
    go: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    begun: list = dataclasses.field(default_factory=list)

    def __getattr__(self, name):
        return getattr(self.runtime, name)

    async def compile(self, path, **options):
        self.begun.append(options["name"].partition("/")[0])
        await self.go.wait()
        return await self.runtime.compile(path, **options)


def loading_of(direct):
    return direct.repository.runtime.stats()["loading"][direct.repository.served("m").model.name]


@pytest.fixture
async def folder(runtime, tmp_path):
    for name, model in {"a": NEG, "b": ABS, "m": RELU}.items():
        write_model(tmp_path / name, model, "")
    direct = Direct(held := Held(runtime), tmp_path)
    yield direct, held
    direct.repository.stop()
    for entry in direct.repository.entries.values():
        for served in entry.versions.values():
            await served.model.aclose()


async def test_a_request_hurries_its_models_check_past_the_others_and_waits(folder):
    direct, held = folder
    checking = asyncio.create_task(direct.repository.check_all(lambda: False))
    await until(lambda: held.begun)
    asking = asyncio.create_task(direct.infer(X))
    await until(lambda: len(held.begun) == 2)
    index = await direct.service.index(only_ready=False)
    assert held.begun == ["a", "m"] and [each.state for each in index.models] == ["LOADING"] * 3
    assert not direct.repository.is_ready and not asking.done()
    held.go.set()
    assert await asking == {"y": RELU_OF_X}
    await checking
    assert held.begun == ["a", "m", "b"] and direct.repository.is_ready
    await until(lambda: not direct.repository.served("b").model.loaded)
    assert loading_of(direct)["loads"] == 1  # it stayed, for the request that waited


@pytest.mark.parametrize(
    ("limit", "status"), [("deadline_us", Status.DEADLINE_EXCEEDED), ("timeout", Status.UNAVAILABLE)]
)
async def test_a_request_waits_for_a_check_only_as_long_as_it_may_and_the_check_goes_on(folder, limit, status):
    direct, held = folder
    with pytest.raises(RefusedError, match="still loading") as refused:
        await direct.infer(X, **{limit: 1000})
    assert refused.value.status is status
    held.go.set()
    assert (await direct.service.model_metadata("m", "")).versions == ["1"] and held.begun == ["m"]


async def test_a_model_that_a_client_unloads_before_its_check_stays_unloaded(folder):
    direct, held = folder
    await direct.repository.unload("m")
    held.go.set()
    await direct.repository.check_all(lambda: False)
    with pytest.raises(RefusedError, match="not loaded: unloaded"):
        await direct.infer(X)
    assert held.begun == ["a", "b"] and direct.repository.is_ready


async def test_a_load_that_is_given_up_leaves_the_model_to_be_checked(folder):
    direct, held = folder
    loading = asyncio.create_task(direct.repository.load("m"))
    await until(lambda: held.begun)
    loading.cancel()
    held.go.set()
    assert await direct.infer(X) == {"y": RELU_OF_X}


async def test_a_timeout_that_leaves_no_time_for_a_load_keeps_the_model(direct):
    await direct.load(RELU)
    await direct.infer(X)
    await until(lambda: loading_of(direct)["kept"] is None)
    direct.repository.served("m").terms(request(timeout=1))
    await until(lambda: loading_of(direct)["kept"] == "deadlines")


def test_a_server_unloads_what_is_idle_and_says_so(tmp_path):
    timed = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 1000 } }"
    for name, model, config in ("idle", RELU, KEEP % "False"), ("kept", NEG, KEEP % "true"), ("timed", ABS, timed):
        write_model(tmp_path / name, model, config)
    options = "--model-memory", "1GiB", "--unload-after", "0.05", "--program-models", "1"
    with inference_server(tmp_path, *options) as server, httpx.Client(base_url=f"http://{server.http}") as http:
        logged(server, "'model_unloaded' model='idle/1' reason='not needed yet'")
        assert http.get("/v2/models/idle/ready").status_code == http.get("/v2/health/ready").status_code == 200
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": X["x"].shape, "data": X["x"].tolist()}]}
        assert http.post("/v2/models/idle/infer", json=body).json()["outputs"][0]["data"] == RELU_OF_X
        logged(server, "'model_loaded' model='idle/1' seconds=")
        logged(server, "'model_unloaded' model='idle/1' reason='idle'")
        metrics = http.get("/metrics").text.splitlines()
        with BlockingRuntime.connect(server.path) as runtime:
            found = status_of_server(runtime)
    assert {
        'nnsched_model_loads_total{model="idle",version="1"} 2.0',
        'nnsched_model_unloads_total{model="idle",version="1"} 2.0',
        'nnsched_model_loaded{model="kept",version="1"} 1.0',
        'nnsched_model_kept{model="kept",reason="keep_loaded",version="1"} 1.0',
        'nnsched_model_kept{model="timed",reason="not used yet",version="1"} 1.0',
        "nnsched_workers_limit_bytes 1.073741824e+09",
    } <= set(metrics)
    assert 0 < found["workers"] < found["model_memory"] == 1 << 30
    assert "of 1074 MB" in (table := _table(found)) and "yes: keep_loaded" in table
