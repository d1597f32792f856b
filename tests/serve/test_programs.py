"""Several programs on one server: what they share, and what they keep from each other."""

import asyncio
import gc
import json
import os
import pathlib

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, Fence, Gate, InvalidModelError, ResourceExhaustedError
from nnsched._api.settings import checked_settings
from nnsched._memory.pool import segment_at
from tests.graphs import CHAIN, NEG, RELU, RELU_OF_X, X, alternating, layout, parse
from tests.logs import Log
from tests.misses import miss_of
from tests.serving import ThreadedServer


@pytest.fixture(scope="module")
def server():
    gate = Gate()
    gate.open()
    devices = ["onnxruntime", Device("simulated", name="held", ops=["Relu"], hold=gate)]
    with ThreadedServer(checked_settings(devices)) as server:
        server.gate = gate
        yield server


@pytest.fixture
async def two(server):
    logs = Log(), Log()
    async with (
        nnsched.Runtime.connect(server.path, logger=logs[0]) as one,
        nnsched.Runtime.connect(server.path, logger=logs[1]) as other,
    ):
        one.log, other.log = logs
        yield one, other
        server.gate.open()


def workers(runtime):
    return set(runtime.devices["onnxruntime"].pids)


async def test_the_same_model_with_the_same_options_has_one_worker_until_its_last_user_goes(two, tmp_path):
    (one, other), before = two, workers(two[0])
    onnx.save(NEG, tmp_path / "neg.onnx")
    first, second = await asyncio.gather(one.compile(NEG, name="a"), other.compile(tmp_path / "neg.onnx", name="b"))
    (shared,) = workers(one) - before
    unlike = await other.compile(NEG, preference="throughput")
    assert len(workers(one) - before) > 1
    waiting = first.submit(X, wait_for=[Fence()]), second.submit(X, wait_for=[fence := Fence()])
    await first.aclose()
    fence.signal()
    assert (await waiting[1])["y"].tolist() == [1, -2, 3, -4] and shared in workers(one)
    with pytest.raises(ClosedError, match="a is closed"):
        await waiting[0]
    await second.aclose()
    await unlike.aclose()
    assert shared not in workers(other)


async def test_models_that_differ_only_in_placement_are_not_shared(two):
    models = [
        await runtime.compile(CHAIN, placement=alternating(first, "onnxruntime"))
        for runtime, first in zip(two, ["held", "onnxruntime"], strict=True)
    ]
    assert [layout(model)[0][0] for model in models] == ["held", "onnxruntime"]


async def test_each_has_its_own_memory_names_labels_and_counts(two, tmp_path):
    gather = parse("(float[N] x, int64[K] i) => (float[K] y) { y = Gather(x, i) }")
    models = [await runtime.compile(gather, name=name) for runtime, name in zip(two, "ab", strict=True)]
    files = set(), set()
    with two[0].trace(tmp_path / "a.json"):
        for _ in range(5):
            for model, own in zip(models, files, strict=True):
                result = await model.run({**X, "i": [1] * 2000}, label=f"secret of {model.name}")
                own.add(segment_at(result["y"].ctypes.data).identity)
        with pytest.raises(nnsched.ExecutionError, match="^step 0 of b failed"):
            await models[1].run({**X, "i": [9]}, label="secret of b")
    assert files[0].isdisjoint(files[1])
    assert [runtime.stats()["requests"]["submitted"] for runtime in two] == [5, 6]
    assert [len(runtime.log.of("request_failed", label="secret of b")) for runtime in two] == [0, 1]
    trace, status = (tmp_path / "a.json").read_text(), json.dumps(two[0]._client.connection.status())
    assert "secret of a" in trace and '"b"' in trace and '"b"' in status and "secret of b" not in trace + status


async def test_priority_holds_across_programs_and_a_miss_names_the_culprit(two, server):
    bulk, camera = [
        await runtime.compile(RELU, name=name, devices=["held"]) for runtime, name in zip(two, "bc", strict=True)
    ]
    server.gate.shut()
    low = [bulk.submit(X, priority="low") for _ in range(3)]
    two[0].stats()  # so the server has them
    assert list((await miss_of(lambda seconds: camera.run(X, timeout=seconds))).behind) == ["b"]
    high = camera.submit(X, priority="high")
    two[1].stats()
    server.gate.open()
    starts = [result.timing.steps[0].start for result in await asyncio.gather(low[0], high, *low[1:])]
    assert starts == sorted(starts)


@pytest.mark.parametrize("fails", [False, True])
async def test_a_producer_that_ends_while_its_consumer_is_on_the_way(two, fails):
    model = await two[0].compile(NEG)
    producer = model.submit(X, timeout=0 if fails else None)
    link = two[0]._client.connection.joining.server.link
    while not link.end.is_readable():  # without letting the loop read it
        os.sched_yield()
    consumer = model.submit({"x": producer["y"]})
    if not fails:
        assert (await consumer)["y"].tolist() == X["x"].tolist()
        return
    with pytest.raises(nnsched.DependencyError) as failure:
        await consumer
    assert isinstance(failure.value.__cause__, DeadlineMissedError)


async def test_results_outlive_the_connection_and_memory_returns_with_them(server):
    x = np.arange(1 << 20, dtype=np.float32)
    async with nnsched.Runtime.connect(server.path) as runtime:
        model = await runtime.compile(NEG)
        kept = (await model.run({"x": x}))["y"]
        for _ in range(20):
            await model.run({"x": x + 1})
        assert runtime.stats()["memory"]["in_use"] == x.nbytes
    del model
    gc.collect()
    assert np.array_equal(kept, -x)


async def test_a_file_that_shrinks_under_the_server_harms_only_its_request(two, tmp_path):
    counted = parse("(float[N] x, int64 n) => (float[N] y) { c = Cast<to = 1>(n)  y = Mul(x, c) }")
    models = [await runtime.compile(counted) for runtime in two]
    (path := tmp_path / "pool").write_bytes(bytes(4096))
    count = nnsched.MemoryPool.from_file(path).array((), np.int64)
    assert not (await models[0].run({**X, "n": count}))["y"].any()
    execution = models[0].submit({**X, "n": count}, wait_for=[fence := Fence()])
    two[0].stats()
    os.truncate(path, 0)
    fence.signal()
    with pytest.raises(nnsched.Error):
        await execution
    assert (await models[1].run({**X, "n": 2}))["y"].tolist() == [-2, 4, -6, 8]


@pytest.mark.parametrize("is_one_file", [False, True])
async def test_external_data_is_opened_by_the_program(two, tmp_path, is_one_file):
    for runtime, value in zip([*two, two[0]], [1, 2, 2], strict=True):
        weights = {name: np.full(1024, value, np.float32) for name in "vw"}
        proto = parse("(float[1024] x) => (float[1024] y) { a = Add(x, v)  y = Add(a, w) }", **weights)
        (folder := pathlib.Path(tmp_path, f"{value} {id(runtime)}")).mkdir()
        options = {"all_tensors_to_one_file": is_one_file, "location": "w", "size_threshold": 0}
        onnx.save(proto, folder / "model.onnx", save_as_external_data=True, **options)
        runtime.model = await runtime.compile(folder / "model.onnx")
        assert set((await runtime.model.run({"x": np.zeros(1024, "f")}))["y"]) == {2 * value}
    with pytest.raises(InvalidModelError, match="pass the model's path"):
        await runtime.compile((folder / "model.onnx").read_bytes())
    (folder / "w").unlink()
    with pytest.raises(InvalidModelError, match="cannot read the external file '.*/w'"):
        await runtime.compile(folder / "model.onnx")


async def test_the_owners_limits_hold_for_each_program():
    with ThreadedServer(memory=1 << 20, models=1, requests=2) as server:
        async with nnsched.Runtime.connect(server.path) as one, nnsched.Runtime.connect(server.path) as other:
            model = await one.compile(RELU)
            with pytest.raises(ResourceExhaustedError, match="allows a program 1 open models"):
                await one.compile(NEG)
            with pytest.raises(ResourceExhaustedError, match="memory_limit of 1048576"):
                await model.run({"x": nnsched.MemoryPool(1 << 21).array(1 << 19, "f")})
            *_, third = [model.submit(X, wait_for=[Fence()]) for _ in range(3)]
            with pytest.raises(ResourceExhaustedError, match="allows a program 2 requests"):
                await third
            assert (await (await other.compile(RELU)).run(X))["y"].tolist() == RELU_OF_X
