"""What processes a runtime has, and that their memory comes back."""

import asyncio
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnsched
import processes
import real_models
from nnsched import Device, Fence, Priority, ResourceExhaustedError
from nnsched._supervision import device, memory
from tests.compiling.test_cache import INPUTS, large
from tests.dispatch.test_preemption import BRIEF, ENDLESS, LOOP
from tests.graphs import DOUBLE, NEG, RELU, RELU_OF_X, X, assert_matches, parse, plain_run
from tests.logs import Log

MB = 1 << 20
WIDE = parse(
    """(float[1, 3, H, W] x) => (float[1, 32, 1, 1] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Relu(a)  c = Conv(b, v)  y = GlobalMaxPool(c) }""",
    w=np.ones((32, 3, 3, 3), np.float32),
    v=np.ones((32, 32, 1, 1), np.float32),
)


async def idle_until(runtime, condition, seconds=30):
    """Each round stands for a second."""
    for _ in range(seconds):
        if condition():
            return
        runtime._client.connection._core._tidy()
        await asyncio.sleep(0.05)
    async with asyncio.timeout(20):  # what those rounds have begun takes real time
        while not condition():
            await asyncio.sleep(0.05)


def pids(runtime, name="onnxruntime"):
    return runtime.devices[name].pids


@pytest.mark.usefixtures("usual_timers")
async def test_nothing_runs_that_is_not_needed():
    others = processes.children()
    async with nnsched.Runtime() as runtime:
        (root,) = processes.children() - others
        await idle_until(runtime, lambda: not processes.descendants(root))
        assert {"onnxruntime", "openvino", "litert", "reference"} <= runtime.devices.keys()
        assert all(info.version and (info.status, info.pids) == ("available", ()) for info in runtime.devices.values())
        model = await runtime.compile(RELU)
        for priority in Priority:
            await model.run(X, priority=priority)
        assert [len(info.pids) for info in runtime.devices.values() if info.pids] == [1]
        await idle_until(runtime, lambda: len(processes.descendants(root)) == 2)
        await model.aclose()
        await idle_until(runtime, lambda: not processes.descendants(root))


@pytest.mark.usefixtures("usual_timers")
async def test_a_second_worker_comes_for_a_second_priority_shares_the_weights_and_goes(tmp_path):
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    async with nnsched.Runtime(["onnxruntime"], cache_dir=tmp_path) as runtime:
        model = await runtime.compile(path := real_models.minilm())
        low, high = model.submit(inputs, priority=Priority.LOW), model.submit(inputs, priority=Priority.HIGH)
        assert_matches(await high, expected := plain_run(path, inputs))
        assert_matches(await low, expected)
        assert (await high).timing.steps[0].end < (await low).timing.steps[0].end
        await idle_until(runtime, lambda: len(pids(runtime)) == 2)
        # Its repacked weights are 40 MB, and no worker has a copy of its own.
        await idle_until(runtime, lambda: len(pids(runtime)) == 1 and private(*pids(runtime)) < 35 * MB)
        assert_matches(await model.run(inputs), expected)


def private(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:")) << 10


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
async def test_an_idle_worker_gives_back_its_peak_and_stats_show_it(engine):
    large = {"x": np.random.default_rng(0).random((1, 3, 1000, 1000), np.float32)}
    async with nnsched.Runtime([engine]) as runtime:
        model = await runtime.compile(WIDE)

        def used():
            return runtime.stats()["memory"]["models"]["model 'test'"]

        await model.run({"x": large["x"][..., :8, :8]})
        before = used()
        for _ in range(2):
            assert_matches(await model.run(large), plain_run(WIDE, large))
            assert used() > before + 100 * MB
            assert used() == pytest.approx(processes.memory(*pids(runtime, engine)), rel=0.2)
            assert runtime.stats()["memory"]["resident"] > used()
            await idle_until(runtime, lambda: used() < before + 40 * MB)


def test_a_process_that_is_measured_while_it_unmaps_memory_is_not_undercounted_later(monkeypatch):
    gauge, real = memory.MemoryGauge(), memory.linux.resident_bytes
    with monkeypatch.context() as unmapping:  # the kernel's quick count still has the pages
        unmapping.setattr(memory.linux, "resident_bytes", lambda pid: real(pid) + 1000 * MB)
        gauge.measure([])
    assert gauge.of(os.getpid()) == pytest.approx(processes.memory(), rel=0.2)


async def test_a_dropped_model_finishes_its_requests_and_is_freed():
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        execution = (await runtime.compile(RELU)).submit(X, wait_for=[go := Fence()])
        await asyncio.sleep(0)
        assert len(pids(runtime)) == 1
        go.signal()
        assert (await execution)["y"].tolist() == RELU_OF_X
        await idle_until(runtime, lambda: not pids(runtime) and not runtime.stats()["models"])


async def test_a_kill_costs_only_its_own_model_even_if_no_worker_can_start(tmp_path, monkeypatch):
    monkeypatch.setattr("nnsched._supervision.backoff._FIRST_WAIT", 0)
    faulty = Device("scripted", act="die at the start", broken=(broken := tmp_path / "broken"))
    async with nnsched.Runtime([faulty], logger=(log := Log())) as runtime:
        unlucky = await runtime.compile(DOUBLE)
        (victim,), lucky = pids(runtime, "scripted"), await runtime.compile(DOUBLE)
        broken.touch()
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(nnsched.DeviceLostError, match="no worker of 'scripted' can start"):
            await unlucky.run(X)
        assert len(pids(runtime, "scripted")) == 1 and not log.of("device_offline")
        broken.unlink()
        assert (await lucky.run(X))["y"].tolist() == [-2, 4, -6, 8]


@pytest.mark.parametrize("depth", [1, 2])
async def test_the_processes_that_workers_are_forked_from_are_replaced_too(depth):
    others = processes.children()
    async with nnsched.Runtime(["onnxruntime"], logger=(log := Log())) as runtime:
        model = await runtime.compile(RELU)
        (victim,) = processes.children() - others
        if depth == 2:
            (victim,) = filter(processes.children, processes.children(victim))
        os.kill(victim, signal.SIGKILL)
        await log.until("worker_lost")
        assert (await model.run(X))["y"].tolist() == RELU_OF_X


async def test_models_that_share_a_worker_keep_their_priorities_and_survive_its_loss(monkeypatch):
    monkeypatch.setattr(device, "MOST_OWN_WORKERS", 1)
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        background, relu, neg = [await runtime.compile(each) for each in (LOOP, RELU, NEG)]
        (worker,) = pids(runtime)
        os.kill(worker, signal.SIGKILL)
        assert (await neg.run(X))["y"][0] == 1 and (await background.run(BRIEF))["y"] == -1
        background.submit(ENDLESS, priority=Priority.LOW)
        assert (await relu.run(X))["y"].tolist() == RELU_OF_X


HUNDREDS = """
import asyncio, numpy as np, nnsched
from tests.graphs import parse

async def main():
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        protos = [parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.float32(n)) for n in range(400)]
        models = await asyncio.gather(*map(runtime.compile, protos))
        workers = len(runtime.devices["onnxruntime"].pids)
        results = await asyncio.gather(*(model.run({"x": np.zeros(4, np.float32)}) for model in models))
        print([result["y"][0] for result in results] == list(range(400)), workers)
        print({step.threads for model in models for step in model.plan.steps})
asyncio.run(main())
"""


def test_hundreds_of_models_within_the_usual_limit_of_descriptors(tmp_path):
    finished = subprocess.run(
        [sys.executable, "-c", HUNDREDS],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)),
    )
    assert (finished.stdout, finished.stderr) == (f"True {device.MOST_OWN_WORKERS}\n{{1}}\n", "")


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
async def test_an_engine_that_cannot_allocate(runtime, engine):
    proto = parse("(float[1, 1] x, int64[2] n) => (float[A, B] y) { a = Expand(x, n)  y = Neg(a) }")
    others, model = pids(runtime, engine), await runtime.compile(proto, devices=[engine])
    (worker,) = set(pids(runtime, engine)) - set(others)
    resource.prlimit(worker, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    with pytest.raises(ResourceExhaustedError):
        await model.run({"x": [[1]], "n": [1 << 15, 1 << 15]})
    assert (await model.run({"x": [[1]], "n": [1, 2]}))["y"].tolist() == [[-1, -1]]


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
async def test_workers_of_one_parent_draw_different_random_numbers(runtime, engine):
    proto = parse("(float[N] x) => (float[N] y) { y = RandomNormalLike(x) }")
    one, other = [await (await runtime.compile(proto, devices=[engine])).run(X) for _ in range(2)]
    assert one["y"].tolist() != other["y"].tolist()


async def test_a_driver_whose_import_starts_a_thread_is_not_forked():
    async with nnsched.Runtime(["threaded"]) as runtime:
        assert (await (await runtime.compile(DOUBLE)).run(X))["y"].tolist() == [-2, 4, -6, 8]


async def test_closing_a_model_that_has_just_asked_for_a_worker_spares_those_that_share_it():
    async with nnsched.Runtime([Device("simulated", gpu=True)], logger=(log := Log())) as runtime:
        neighbour = await runtime.compile(RELU, priority=Priority.HIGH)
        closing = await runtime.compile(large(), priority=Priority.LOW)
        for priority in Priority.LOW, Priority.HIGH:
            closing.submit(INPUTS, priority=priority)
        await closing.aclose()
        await idle_until(runtime, lambda: len(pids(runtime, "simulated")) == 1)
        assert (await neighbour.run(X))["y"].tolist() == RELU_OF_X and not log.of("worker_lost")
