"""Running work is pushed aside, on real processes. A job that cannot end by itself shows what does not wait for it."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest

import nnsched
import real_models
from nnsched import Device, Fence, Gate, Preference, Priority
from nnsched._os.machine import usable_cores
from tests.graphs import NEG, X, assert_matches, parse, plain_run
from tests.misses import miss_of

LOOP = parse(
    """(float[1] x, int64 n) => (float[1] y) {
    y = Loop(n, yes, x) <body = l(int64 i, bool go, float[1] v) => (bool on, float[1] w) {
        on = Identity(go)  w = Neg(v) }> }""",
    yes=True,
)
ENDLESS, BRIEF = {"x": [1], "n": 2**62}, {"x": [1], "n": 3}


def stopped(pids):
    """Waits until one of them has been stopped, and gives it."""
    while True:
        for pid in pids:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T":
                return pid


async def test_three_priorities_of_one_compiled_model(runtime):
    model = await runtime.compile(LOOP, devices=["onnxruntime"])
    model.submit(ENDLESS, priority=Priority.LOW)
    medium = model.submit(ENDLESS)
    assert (await model.run(BRIEF, priority=Priority.HIGH))["y"] == -1
    medium.cancel()
    assert (await model.run(BRIEF))["y"] == -1
    await model.aclose()


@pytest.mark.parametrize("of_one_model", [False, True])
async def test_a_deadline_is_all_that_it_takes(runtime, of_one_model):
    bulk, other = [await runtime.compile(LOOP, devices=["onnxruntime"]) for _ in range(2)]
    bulk.submit(ENDLESS), other.submit(ENDLESS, timeout=3000)
    assert (await (other if of_one_model else bulk).run(BRIEF, timeout=60))["y"] == -1
    await bulk.aclose()
    await other.aclose()


async def test_a_compile_does_not_wait_for_a_starved_worker(runtime):
    model, hog = [await runtime.compile(LOOP, devices=["onnxruntime"]) for _ in range(2)]
    model.submit(ENDLESS, priority=Priority.LOW), hog.submit(ENDLESS)
    other = await runtime.compile(NEG, devices=["onnxruntime"], priority=Priority.HIGH)
    assert (await other.run(X))["y"][0] == 1
    stopped(runtime.devices["onnxruntime"].pids)
    await model.aclose()
    await hog.aclose()


async def test_a_paused_producer_finishes_for_an_urgent_consumer_on_another_device():
    started, gate = Fence(), Gate()
    slow = Device("scripted", act="stall, then write", started=started, hold=gate)
    double = parse("(float[4] x) => (float[4] y) { y = com.example.Double(x) }", domains=', "com.example": 1')
    async with nnsched.Runtime([slow, "onnxruntime"]) as runtime:
        producer, hog, consumer = [await runtime.compile(model) for model in (double, LOOP, NEG)]
        low = producer.submit(X, priority=Priority.LOW)
        await started.wait()
        hog.submit(ENDLESS), hog.submit(ENDLESS)
        stopped(runtime.devices["scripted"].pids)
        gate.open()
        assert (await consumer.run({"x": low["y"]}, priority=Priority.HIGH))["y"].tolist() == [2, -4, 6, -8]
        devices = runtime.stats()["devices"]
    assert (devices["scripted"]["jobs"], devices["onnxruntime"]["preemptions"]) == (1, 1)


async def test_a_real_model_goes_on_where_it_stopped(runtime):
    path, ids = real_models.minilm(), np.random.default_rng(0).integers(1000, 20000, (8, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    model, urgent = await runtime.compile(path, priority=Priority.LOW), await runtime.compile(NEG)
    before = runtime.stats()["devices"]["onnxruntime"]
    background = model.submit(inputs)
    for _ in range(20):
        await urgent.run(X)
    assert_matches(await background, plain_run(path, inputs))
    after = runtime.stats()["devices"]["onnxruntime"]
    assert after["jobs"] - before["jobs"] == 21
    assert after["preemptions"] > before["preemptions"]
    await model.aclose()


@pytest.mark.skipif(not 2 <= usable_cores() <= 8, reason="needs a core for each job")
async def test_throughput_runs_narrow_jobs_side_by_side_and_latency_one_wide_job(runtime):
    wide, narrow = [
        await runtime.compile(LOOP, devices=["onnxruntime"], preference=each)
        for each in (Preference.LATENCY, Preference.THROUGHPUT)
    ]
    assert [model.plan.steps[0].threads for model in (wide, narrow)] == [usable_cores(), 1]
    for _ in range(usable_cores() - 1):
        narrow.submit(ENDLESS)
    assert (await narrow.run(BRIEF))["y"] == -1
    narrow.submit(ENDLESS)  # or a narrow worker for the other model might be ready in time to take the last core
    missed = await miss_of(lambda seconds: wide.run(BRIEF, priority=Priority.LOW, timeout=seconds), 0.05)
    assert missed.phase == "queued"
    await narrow.aclose()


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
async def test_parallel_branches_on_two_engines_divide_the_cores(runtime):
    proto = parse("(float[N] x) => (float[N] y) { a = Relu(x)  b = Neg(x)  y = Add(a, b) }")
    model = await runtime.compile(proto, placement=lambda op: "openvino" if op.type == "Neg" else "onnxruntime")
    assert [step.threads for step in model.plan.steps] == [usable_cores() // 2] * 2 + [usable_cores()]


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
async def test_devices_on_different_cores_leave_each_other_alone():
    one, other, *_ = os.sched_getaffinity(0)
    devices = [Device("onnxruntime", name="left", cores=[one]), Device("onnxruntime", name="right", cores=[other])]
    async with nnsched.Runtime(devices) as runtime:
        left, right = await asyncio.gather(*(runtime.compile(LOOP, devices=[name]) for name in runtime.devices))
        left.submit(ENDLESS, priority=Priority.HIGH)
        assert (await right.run(BRIEF, priority=Priority.LOW))["y"] == -1


async def test_nothing_starves_behind_a_job_that_never_ends(runtime):
    hog = await runtime.compile(LOOP, devices=["onnxruntime"], priority="high")
    hog.submit(ENDLESS)
    assert (await hog.run(BRIEF, priority="low"))["y"] == -1
    newcomer = await runtime.compile(parse("(float[4] x) => (float[4] y) { y = Sign(x) }"), devices=["onnxruntime"])
    assert (await newcomer.run(X))["y"].tolist() == [-1, 1, -1, 1]
    await hog.aclose()


@pytest.mark.parametrize("share", [-0.1, 5, "5%", None, True, float("nan")])
def test_min_share_is_a_fraction(share):
    with pytest.raises(nnsched.InvalidRequestError, match="expected a number from 0 to 1"):
        nnsched.Runtime(min_share=share)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
async def test_a_further_worker_starts_when_it_is_another_jobs_end_that_calls_for_it(runtime):
    narrow = await runtime.compile(LOOP, devices=["onnxruntime"], preference="throughput")
    first = narrow.submit(BRIEF)
    narrow.submit(ENDLESS, wait_for=[first.fence])
    assert (await narrow.run(BRIEF, wait_for=[first.fence]))["y"] == -1
    await narrow.aclose()
