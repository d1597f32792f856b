"""Triton's unmodified clients against one server."""

import asyncio
import contextlib
import os
import queue
import re
import signal

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc

import nnsched
from tests.graphs import RELU_OF_X, X
from tests.inference.clients import MODULES, VALUES, Client, inputs_for

ONE = {"x": np.array(1, np.float32)}


@pytest.fixture(params=MODULES)
async def client(request, server):
    yield (client := Client(request.param, server))
    await client("close")


def one(number):
    return {"x": np.int64([[number]])}


async def test_health_and_metadata(client):
    assert await client("is_server_live") and not await client("is_server_ready")  # since one model has failed
    assert [await client("is_model_ready", name) for name in ("relu", "broken", "absent")] == [True, False, False]
    assert "binary_tensor_data" in (await client("get_server_metadata"))["extensions"]
    found = await client("get_model_metadata", "rows", "1")
    (x,), (y,) = found["inputs"], found["outputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"])), y["name"]) == ("x", "FP32", [-1, 3], "y")
    config = await client("get_model_config", "relu")
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_FP32"
    index = await client("get_model_repository_index")
    listed = {each["name"]: each for each in (index if client.is_http else index["models"])}
    assert listed["relu"]["state"] == "READY" and "HTML" in listed["broken"]["reason"]
    await client("unregister_cuda_shared_memory"), await client("unregister_system_shared_memory")


async def test_every_datatype(client):
    arrays = {f"a_{kind}": array for kind, array in VALUES.items()}
    results = [await client.infer("types", arrays, request_id="mine", parameters={"unknown": 1})]
    if client.is_http:
        plain = [kind for kind in VALUES if kind != "float16"]  # the client has no JSON for that
        inputs = inputs_for(client.module, {f"a_{kind}": VALUES[kind] for kind in plain}, binary_data=False)
        inputs += inputs_for(client.module, {"a_float16": VALUES["float16"]})
        outputs = [client.module.InferRequestedOutput(f"b_{kind}", binary_data=False) for kind in VALUES]
        results.append(await client("infer", "types", inputs, outputs=outputs))
    for result in results:
        for kind, array in VALUES.items():
            given = [each.decode() if isinstance(each, bytes) else each for each in result.as_numpy(f"b_{kind}")]
            assert given == list(array)
    response = results[0].get_response() if client.is_http else results[0].get_response(as_json=True)
    assert response["id"] == "mine" and response["parameters"].keys() == {"total_us", "queued_us", "on_device_us"}


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
async def test_compression(client, coding):
    names = (
        ["request_compression_algorithm", "response_compression_algorithm"]
        if client.is_http
        else ["compression_algorithm"]
    )
    x = np.arange(-9e4, 9e4, dtype=np.float32)
    assert np.array_equal(
        (await client.infer("relu", {"x": x}, **dict.fromkeys(names, coding))).as_numpy("y"), x.clip(0)
    )
    too_large = client.infer("relu", {"x": np.zeros(1 << 22, np.float32)}, **dict.fromkeys(names, coding))
    assert (await client.refusal(too_large))[0] == 413


async def test_classification_and_statistics(client):
    async def counts():
        (found,) = (await client("get_inference_statistics", "rows"))["model_stats"]
        return np.int64([found.get("inference_count", 0), found["inference_stats"]["success"].get("count", 0)])

    before, wanted = await counts(), [client.module.InferRequestedOutput("y", class_count=2)]
    result = await client.infer("rows", {"x": np.float32([[1, 3, 2], [0.5, -1, -2]])}, outputs=wanted)
    assert [[each.decode() for each in row] for row in result.as_numpy("y")] == [
        ["3.000000:1:dög", "2.000000:2:bird"],
        ["0.500000:0:cat", "0.000000:1:dög"],
    ]
    assert list(await counts() - before) == [2, 1]


@pytest.mark.parametrize(
    ("model", "arrays", "options", "status", "message"),
    [
        ("absent", X, {}, 404, "no model 'absent'"),
        ("relu", X, {"model_version": "2"}, 404, "no version '2'"),
        ("broken", X, {}, 404, "HTML"),
        ("relu", {"x": np.ones(2)}, {}, 400, "is FP64; expected FP32"),
        ("relu", {"z": X["x"]}, {}, 400, "no input 'z'"),
        ("rows", {"x": np.ones((9, 3), "f")}, {}, 400, "takes up to 8"),
        ("rows", {"x": np.ones((1, 4), "f")}, {}, 400, r"expected \[-1, 3\]"),
        ("sum", one(1), {}, 400, "needs the parameter sequence_id"),
        ("sum", one(1), {"sequence_id": 404}, 400, "no sequence 404"),
        ("endless", ONE, {"parameters": {"deadline_us": 30_000}}, 504, "deadline|takes at least"),
    ],
)
async def test_refusals(client, model, arrays, options, status, message):
    code, text = await client.refusal(client.infer(model, arrays, **options))
    assert code == status and re.search(message, text)


async def test_sequences_do_not_mix(client):
    async def step(key, number, **flags):
        return (await client.infer("sum", one(number), sequence_id=key, **flags)).as_numpy("y").item()

    assert [await step(key, 1, sequence_start=True) for key in (7, "7")] == [1001, 1001]
    assert [await step(7, 2), await step("7", 3), await step(7, 4, sequence_end=True)] == [12, 13, 124]
    assert (await client.refusal(step(7, 5)))[0] == 400 and await step("7", 5, sequence_end=True) == 135


def test_a_stream_keeps_the_order_and_survives_a_failure(server):
    answers = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").item()))
        client.async_stream_infer("absent", inputs_for(tritonclient.grpc, X))
        for number in range(1, 10):
            flags = {"sequence_start": number == 1, "sequence_end": number == 9}
            client.async_stream_infer("sum", inputs_for(tritonclient.grpc, one(number)), sequence_id=9, **flags)
        failure, *values = (answers.get() for _ in range(10))
    assert "no model 'absent'" in str(failure) and values[1:] == [int("123456789"[:end]) for end in range(2, 10)]


def test_too_much_metadata_fails_only_its_call(server):
    answers = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").tolist()))
        with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*metadata has over 16384 bytes"):
            client.is_server_live(headers={"large": "a" * 40_000})
        client.async_stream_infer("relu", inputs_for(tritonclient.grpc, X))
        assert answers.get() == RELU_OF_X


async def test_a_stream_answers_in_order_though_its_first_request_ends_last(server):
    async def requests():
        for number, model in enumerate(["slow", "absent", "relu", "rows", "relu"]):
            yield {"model_name": model, "inputs": inputs_for(tritonclient.grpc, X), "request_id": str(number)}

    async with tritonclient.grpc.aio.InferenceServerClient(server.grpc) as client:
        answers = [result and result.get_response().id async for result, _ in client.stream_infer(requests())]
        assert answers == ["0", None, "2", None, "4"]
        ending = client.stream_infer(requests(), headers={"triton_grpc_error": "true"})
        assert (await anext(ending))[0].get_response().id == "0"
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await anext(ending)


async def test_a_stream_under_asyncio(server):
    async def requests():
        for _ in range(3):
            yield {"model_name": "relu", "inputs": inputs_for(tritonclient.grpc, X)}

    async with tritonclient.grpc.aio.InferenceServerClient(server.grpc) as client:
        results = [result.as_numpy("y").tolist() async for result, _ in client.stream_infer(requests())]
    assert results == [RELU_OF_X] * 3


async def metric(server, pattern):
    # There is no TLS here, and loading the certificates for it would take much longer than the call.
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        found = re.search(f"(?m)^{pattern} (.*)", (await http.get(f"http://{server.http}/metrics")).text)
    return float(found[1]) if found else 0


@contextlib.contextmanager
def held_up(server, device):
    """For a moment: the server kills a worker that stays stopped for seconds."""
    with nnsched.BlockingRuntime.connect(server.path) as runtime:
        workers = runtime.devices[device].pids

    def tell_them(number):
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):  # a spare one may go at any time
                os.kill(pid, number)

    tell_them(signal.SIGSTOP)
    try:
        yield
    finally:
        tell_them(signal.SIGCONT)


@pytest.mark.parametrize("kind", ["http asyncio", "grpc asyncio"])
async def test_a_full_queue_is_for_elsewhere_and_priorities_pass_it(server, kind):
    client, calls, order = Client(kind, server), [], []

    async def infer(name, **options):
        await client.infer("slow", X, **options)
        order.append(name)

    async def send(name, **options):
        calls.append(asyncio.create_task(infer(name, **options)))
        while await metric(server, 'nv_inference_pending_request_count{model="slow",version="1"}') < len(calls):
            pass

    with held_up(server, "slow"):  # or the first might end before the last has come
        await send("running")
        await send("queued")
        assert (await client.refusal(infer("refused")))[0] == 503
        await send("low", priority=3)
        await send("high", priority=1)
    await asyncio.gather(*calls)
    assert order == ["running", "high", "queued", "low"]
    await client("close")


@pytest.mark.parametrize("kind", ["http asyncio", "grpc asyncio"])
async def test_a_client_that_leaves_cancels_its_request(server, kind):
    client, pending = Client(kind, server), 'nv_inference_pending_request_count{model="endless",version="1"}'
    call = asyncio.create_task(client.infer("endless", ONE))
    while not await metric(server, pending):
        pass
    call.cancel()
    while await metric(server, pending):
        pass
    assert await metric(server, 'nv_inference_request_failure{model="endless",reason="CANCELED",version="1"}')
    await client("close")


async def test_a_grpc_deadline_is_the_requests_own_and_misses_are_counted_by_cause(server):
    client = Client("grpc asyncio", server)
    for _ in range(4):  # so it knows how long they take
        await client.infer("slow", X)
    for _ in range(10):  # on a busy machine the client may give up before the answer comes
        code, text = await client.refusal(client.infer("slow", X, client_timeout=0.2))
        if "it takes at least" in text:
            break
    assert code == 504 and "it takes at least" in text
    assert await metric(server, 'nnsched_deadline_missed_total{behind="",model="slow",phase="refused",version="1"}')
    assert await metric(server, 'nv_inference_request_success{model="slow",version="1"}') >= 4
    await client("close")
