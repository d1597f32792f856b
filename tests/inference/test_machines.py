"""Three servers: behind nginx, behind gRPC's own balancing, and as Dask's workers see one."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import types
from pathlib import Path

import dask.array
import dask.bag
import distributed
import numpy as np
import onnx
import pytest

import nnsched
import nnsched.dask
import real_models
import servers
from nnsched._api.blocking import status_of_server
from tests import vendor_driver
from tests.graphs import RELU, X, parse, plain_run, plain_session
from tests.inference.clients import Client, write_model
from tests.inference.test_clients import metric

SILERO = """sequence_batching { state { input_name: "state" output_name: "stateN" dims: [2, 1, 128] } }"""
UNEVEN = """parameters { key: "devices" value { string_value: "simulated" } }
    parameters { key: "keep_loaded" value { string_value: "true" } }
    dynamic_batching { default_queue_policy { max_queue_size: 1 } }"""
needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")


def tokens(number, rows=1):
    ids = np.random.default_rng(number).integers(1000, 20000, (rows, 8))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@pytest.fixture(scope="module")
def start_three(tmp_path_factory):
    """In network namespaces, where this user may make them. Only the last is quick at the model `uneven`."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "minilm.onnx").symlink_to(real_models.minilm())
    (folder / "vad").mkdir()
    (folder / "vad/model.onnx").symlink_to(real_models.silero_vad())
    (folder / "vad/config.pbtxt").write_text(SILERO)
    write_model(folder / "uneven", RELU, UNEVEN)
    with contextlib.ExitStack() as stack:
        is_apart, started = servers.has_namespaces(), {}
        places = [stack.enter_context(servers.namespace(n)) if is_apart else ("127.0.0.1", []) for n in range(3)]

        def start():
            """Only those that are not running."""
            for number, ((host, prefix), latency) in enumerate(zip(places, [3, 3, 0], strict=True)):
                if number not in started or started[number].poll() is not None:
                    devices = ["onnxruntime", json.dumps({"driver": "simulated", "ops": ["Relu"], "delay": latency})]
                    server = servers.inference_server(folder, "--no-token", host=host, prefix=prefix, devices=devices)
                    started[number] = stack.enter_context(server)
            return list(started.values())

        yield start


@pytest.fixture
def three(start_three):
    return start_three()


@pytest.fixture
async def balanced(three):
    """A client for each way to reach all three."""
    policy = (Path(__file__).parents[2] / "docs/examples/grpc-service-config.json").read_text()
    every = types.SimpleNamespace(grpc=f"ipv4:{','.join(each.grpc for each in three)}")
    with contextlib.ExitStack() as stack:
        clients = {"grpc": Client("grpc asyncio", every, channel_args=[("grpc.service_config", policy)])}
        if shutil.which("nginx"):
            every.http = stack.enter_context(servers.nginx([each.http for each in three]))
            clients["nginx"] = Client("http asyncio", every)
        yield clients
        for client in clients.values():
            await client("close")


async def successes(server, model):
    found = await (client := Client("http asyncio", server))("get_inference_statistics", model)
    await client("close")
    return found["model_stats"][0]["inference_stats"]


@needs_nginx
async def test_a_sequence_stays_on_its_server(three, balanced):
    plain, numbers = plain_session(real_models.silero_vad()), np.random.default_rng(0)

    async def listen(key):
        state = np.zeros((2, 1, 128), np.float32)
        for turn in range(5):
            given = {"input": numbers.standard_normal((1, 576), np.float32) / 9, "sr": np.array(16000)}
            flags = {"sequence_id": key, "sequence_start": turn == 0, "sequence_end": turn == 4}
            result = await balanced["nginx"].infer("vad", given, headers={"Sequence-Id": str(key)}, **flags)
            expected, state = plain.run(None, given | {"state": state})
            np.testing.assert_allclose(result.as_numpy("output"), expected, rtol=1e-3, atol=1e-4)

    await asyncio.gather(*map(listen, range(1, 41)))
    assert all([(await successes(server, "vad"))["success"]["count"] for server in three])


@pytest.mark.parametrize("way", ["grpc", pytest.param("nginx", marks=needs_nginx)])
async def test_a_refused_request_goes_to_a_server_that_has_room(three, balanced, way):
    direct = [Client("grpc asyncio", server) for server in three[:2]]
    filling = [asyncio.create_task(client.infer("uneven", X)) for client in direct for _ in range(2)]
    while [await metric_of(server) for server in three[:2]] != [2, 2]:
        pass
    before = (await successes(three[2], "uneven"))["success"]["count"]
    for _ in range(9):
        await balanced[way].infer("uneven", X)
    assert (await successes(three[2], "uneven"))["success"]["count"] == before + 9
    for call in filling:
        call.cancel()
    await asyncio.gather(*filling, *(client("close") for client in direct), return_exceptions=True)
    while any([await metric_of(server) for server in three[:2]]):
        pass


async def metric_of(server):
    return await metric(server, 'nv_inference_pending_request_count{model="uneven",version="1"}')


async def test_no_request_is_lost_or_wrong_when_a_server_is_killed(three, balanced):
    plain, done = plain_session(real_models.minilm()), []
    expected = [plain_run(plain, tokens(number))["last_hidden_state"] for number in range(8)]

    async def caller(client, number):
        for _ in range(30):
            result = await client.infer("minilm", tokens(number))
            np.testing.assert_allclose(result.as_numpy("last_hidden_state"), expected[number], rtol=1e-3, atol=1e-4)
            done.append(number)
            if len(done) == 100:
                assert (await successes(three[0], "minilm"))["success"]["count"]
                three[0].kill()

    await asyncio.gather(*(caller(client, number) for client in balanced.values() for number in range(8)))
    assert three[0].wait() == -signal.SIGKILL


def embed(numbers, marker):
    if 21 in numbers and not os.path.exists(marker):
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {name: np.concatenate([tokens(number)[name] for number in numbers]) for name in tokens(0)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_server", [True, False])
def test_every_row_comes_back_once_though_a_dask_worker_is_killed(tmp_path, has_server):
    on_loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    on_loopback |= {"worker_dashboard_address": "127.0.0.1:0", "local_directory": tmp_path, "silence_logs": 50}
    with (
        servers.server_process() as server,
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **on_loopback) as cluster,
        distributed.Client(cluster) as client,
        nnsched.BlockingRuntime.connect(server.path) as watching,
    ):
        client.register_plugin(nnsched.dask.Plugin(server.path if has_server else "/absent", devices=["onnxruntime"]))
        corpus, marker = dask.bag.from_sequence(range(48), npartitions=12), str(tmp_path / "killed")
        parts = nnsched.dask.map_partitions(
            real_models.minilm(),
            corpus,
            before=lambda numbers: embed(numbers, marker),
            after=lambda outputs: outputs["last_hidden_state"][:, 0],
        )
        rows = np.concatenate(dask.compute(*parts))
        (again,) = dask.compute(*nnsched.dask.map_partitions(RELU.SerializeToString(), [X]))
        was_killed = os.path.exists(marker)
        used = sum(each["completed"] for each in status_of_server(watching)["programs"])
    expected = plain_run(real_models.minilm(), embed(range(48), marker))["last_hidden_state"][:, 0]
    np.testing.assert_allclose(rows, expected, rtol=1e-3, atol=1e-4, strict=True)
    assert was_killed and bool(used) == has_server and again["y"].tolist() == [0, 2, 0, 4]


@pytest.mark.parametrize("chunks", [(2, 4, 3), (2, 2, 3), (3, 1, 2), (5, 4, 1)])
def test_an_array_gives_whole_rows_however_it_is_chunked(chunks):
    rows = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
    array = dask.array.from_array(rows, chunks=chunks)
    sums = parse("(float[N, A, B] x) => (float[N] y) { y = ReduceSum<keepdims = 0>(x, axes) }", axes=[1, 2])
    (plugin := nnsched.dask.Plugin("/absent", devices=["onnxruntime"])).setup(None)
    try:
        parts = nnsched.dask.map_partitions(sums.SerializeToString(), array, before=lambda x: {"x": x})
        results = dask.compute(*parts, scheduler="synchronous")
    finally:
        plugin.teardown(None)
    assert np.concatenate([each["y"] for each in results]).tolist() == rows.sum((1, 2)).tolist()
    if chunks[1:] != (4, 3):
        with pytest.raises(nnsched.InvalidRequestError, match="is a grid of"):
            nnsched.dask.map_partitions(b"", array.to_delayed())


def save_with_external_weights(path, factor):
    model = parse("(float[N] x) => (float[N] y) { y = Mul(x, weights) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([factor]), "weights"))
    onnx.save(model, path, save_as_external_data=True, location="m.weights", size_threshold=0)


@pytest.mark.parametrize("write", [save_with_external_weights, vendor_driver.save])
def test_dask_takes_up_weights_that_are_replaced_by_themselves(tmp_path, write):
    (tmp_path / "new").mkdir()
    write(tmp_path / "m.model", 2)
    write(tmp_path / "new/m.model", 3)
    (plugin := nnsched.dask.Plugin("/absent", devices=["onnxruntime", vendor_driver.Vendor])).setup(None)
    try:
        model = nnsched.dask.Model(tmp_path / "m.model")
        assert model({"x": [1]})["y"].tolist() == [2]
        assert model._compiled() is model._compiled()
        (tmp_path / "new/m.weights").replace(tmp_path / "m.weights")
        assert model({"x": [1]})["y"].tolist() == [3]
    finally:
        plugin.teardown(None)


def test_a_function_is_a_model_for_dask_too():
    numbers = {"x": ("float32", (None,))}
    negate = nnsched.Function(lambda x: {"x": -x}, inputs=numbers, outputs=numbers)
    (plugin := nnsched.dask.Plugin("/absent", devices=["python"])).setup(None)
    try:
        results = dask.compute(*nnsched.dask.map_partitions(negate, [{"x": [1]}, {"x": [2]}]), scheduler="synchronous")
    finally:
        plugin.teardown(None)
    assert [each["x"].tolist() for each in results] == [[-1], [-2]]
