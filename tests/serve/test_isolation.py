"""One program's models, compiles and files are no danger to another's."""

import asyncio
import os
import signal

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import Device, Fence
from nnsched._api.settings import checked_settings
from nnsched._supervision import backoff, device
from nnsched._supervision.ownership import helpers_at_once
from tests.graphs import CHAIN, CUSTOM, DOUBLE, NEG, RELU, RELU_OF_X, X, parse, where
from tests.logs import Log
from tests.serving import ThreadedServer


@pytest.fixture(scope="module")
def server():
    cards = [Device("simulated", name="gpu", gpu=True), Device("simulated", name="npu")]
    devices = ["onnxruntime", *cards, Device("simulated", name="exclusive", exclusive=True)]
    with ThreadedServer(checked_settings(devices)) as server:
        yield server


def connect(server, **options):
    return nnsched.Runtime.connect(server.path, **options)


def workers_by_model(server, name):
    """With each model as the name that it was first opened under."""
    models = (each.model for each in server.server._core.models._open)
    return {each.name: {worker.process.pid for worker in each.plan.step_sets[name].workers} for each in models}


@pytest.mark.parametrize("name", ["onnxruntime", "gpu", "npu", "exclusive"])
async def test_programs_meet_in_a_worker_only_over_one_model(server, name, monkeypatch):
    monkeypatch.setattr(device, "MOST_OWN_WORKERS", 1)
    async with connect(server) as one, connect(server) as other:
        opened = [(one, RELU, "shared"), (other, RELU, "again"), (one, NEG, "a"), (one, CHAIN, "b"), (other, NEG, "c")]
        models = [await runtime.compile(proto, name=its, devices=[name]) for runtime, proto, its in opened]
        workers = workers_by_model(server, name)
        assert "again" not in workers and workers["a"] == workers["b"]
        if name == "exclusive":
            assert workers == dict.fromkeys(["shared", "a", "b"], workers["a"])
        else:
            assert len(workers["shared"] | workers["a"] | workers["c"]) == 3
        assert [(await model.run(X))["y"][1] for model in models] == [2, 2, -2, -2, -2]


async def test_compiles_that_never_end_hold_up_only_their_own_program():
    reading, writing = os.pipe()
    started = os.eventfd(0)
    stalling = Device("scripted", act="stall when asked", started=Fence.from_fd(started), hold=Fence.from_fd(reading))
    with ThreadedServer(checked_settings([stalling, "onnxruntime"], cache_dir=None)) as server:
        async with connect(server) as one, connect(server) as other:
            endless = [asyncio.ensure_future(one.compile(DOUBLE, cache_token=str(n))) for n in range(9)]
            stalled = 0
            while stalled < helpers_at_once():
                stalled += await asyncio.to_thread(os.eventfd_read, started)
            queued = asyncio.ensure_future(one.compile(RELU))  # which the other is not to wait for
            assert (await (await other.compile(RELU)).run(X))["y"].tolist() == RELU_OF_X
            assert not any(each.done() for each in (*endless, queued))
        await asyncio.gather(*endless, queued, return_exceptions=True)
    for fd in reading, writing, started:
        os.close(fd)


async def test_a_device_is_offline_only_for_the_program_whose_model_gave_up_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(backoff, "_MOST_EARLY_DEATHS", 1)
    monkeypatch.setattr(backoff, "_FIRST_OFFLINE_WAIT", 3600)
    monkeypatch.setattr(backoff, "_LONGEST_WAIT", 3600)
    dying = Device("scripted", act="die at the start", broken=str(tmp_path / "broken"))
    with ThreadedServer(checked_settings([dying])) as server:
        async with connect(server, logger=(log := Log())) as one, connect(server, logger=(others := Log())) as other:
            model = await one.compile(DOUBLE)
            (tmp_path / "broken").touch()
            os.kill(one.devices["scripted"].pids[0], signal.SIGKILL)
            await log.until("device_offline")
            (tmp_path / "broken").unlink()
            assert [runtime.devices["scripted"].status for runtime in (one, other)] == ["offline", "available"]
            assert not others.events
            with pytest.raises(nnsched.DeviceLostError):
                await model.run(X)
            twice = parse(
                "(float[4] x) => (float[4] y) { a = com.example.Double(x)  y = com.example.Double(a) }", domains=CUSTOM
            )
            assert where(await (await other.compile(twice)).run(X)) == ["scripted"]


async def test_a_shared_model_falls_back_when_its_first_program_and_that_ones_file_have_gone(tmp_path):
    ones = np.ones(1 << 17, np.float32)  # so many that the server holds the file, rather than a copy
    proto = parse("(float[N] x) => (float[N] y) { y = Add(x, w) }", w=ones)
    for name in "ab":
        onnx.save(proto, tmp_path / name)
    devices = [Device("simulated", fail="device"), "onnxruntime"]
    with ThreadedServer(checked_settings(devices, cache_dir=None)) as server:
        async with connect(server) as other:
            async with connect(server) as one:
                models = [await runtime.compile(tmp_path / name) for runtime, name in [(one, "a"), (other, "b")]]
                assert len(server.server._core.models._open) == 1 and models[1].plan.steps[0].device == "simulated"
            (tmp_path / "a").write_bytes(RELU.SerializeToString())
            result = await models[1].run({"x": ones})
            assert set(result["y"]) == {2} and where(result) == ["onnxruntime"]


async def test_only_those_with_the_model_open_hear_of_its_lost_worker_and_its_fallback():
    logs = [Log() for _ in range(3)]
    with ThreadedServer(checked_settings([Device("simulated", fail="device"), "onnxruntime"])) as server:
        one, sharing, other = (connect(server, logger=log) for log in logs)
        async with one, sharing, other:
            models = [await runtime.compile(RELU) for runtime in (one, sharing)]
            await other.compile(NEG, devices=["onnxruntime"])
            others = set(other.devices["onnxruntime"].pids)
            assert where(await models[0].run(X)) == ["onnxruntime"]
            os.kill(min(set(one.devices["onnxruntime"].pids) - others), signal.SIGKILL)
            for log in logs[:2]:
                await log.until("fallback")
                await log.until("worker_lost", device="onnxruntime")
    assert server.log.of("fallback") and server.log.of("worker_lost") and not logs[2].events
