"""ONNX Runtime's OpenVINO provider, which `scripts/test-openvino-provider` installs."""

import os

import numpy as np
import onnxruntime
import pytest

import nnsched
from tests.graphs import X, layout, parse
from tests.rigging import against_home, rig

PROVIDER = "OpenVINOExecutionProvider"
if PROVIDER not in onnxruntime.get_available_providers():
    pytest.skip("it needs the package onnxruntime-openvino", allow_module_level=True)


@pytest.fixture(scope="module")
async def both():
    async with nnsched.Runtime(
        [nnsched.Device("onnxruntime", name="side", provider=PROVIDER), "onnxruntime"]
    ) as runtime:
        yield runtime


async def test_it_is_not_the_home_engine_and_gets_no_integers(both, monkeypatch):
    rig(monkeypatch, against_home)
    proto = parse("(int64[2] n, float[4] x) => (int64[2] m, float[4] y) { m = Mul(n, n)  y = Tanh(x) }")
    assert [device for device, _ in layout(await both.compile(proto))] == ["onnxruntime"]
    model = await both.compile(proto, sample=X | {"n": [1, 2]})
    assert sorted(layout(model)) == [("onnxruntime", ["Mul"]), ("side", ["Tanh"])]
    assert (await model.run(X | {"n": [3, 100_000]}))["m"].tolist() == [9, 10**10]


async def test_on_the_cpu_it_keeps_to_its_threads(both):
    assert both.devices["side"].type == "cpu"
    others, square = both.devices["side"].pids, parse("(float[900, 900] x) => (float[900, 900] y) { y = MatMul(x, x) }")
    model = await both.compile(square, devices=["side"], preference="throughput")
    (worker,) = set(both.devices["side"].pids) - set(others)
    for _ in range(20):
        await model.run({"x": np.ones((900, 900), np.float32)})
    ticks = []
    for thread in os.listdir(f"/proc/{worker}/task"):
        with open(f"/proc/{worker}/task/{thread}/stat") as file:
            ticks.append(int(file.read().rpartition(")")[2].split()[11]))
    assert sum(each > max(ticks) / 2 for each in ticks) <= model.plan.steps[0].threads
