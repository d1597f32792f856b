"""While a model has a queue, its jobs run narrow and side by side, in workers that come and go."""

import asyncio
import os
import signal

import numpy as np
import pytest

import nnsched
from nnsched._os import machine
from nnsched._supervision.worker_group import WorkerGroup
from tests.graphs import assert_matches, parse, plain_run

WEIGHTS = np.random.default_rng(0).standard_normal((384, 384), np.float32) / 20
PRODUCTS = parse(
    "(float[N, 384] x) => (float[N, 384] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }", w=WEIGHTS
)
pytestmark = pytest.mark.skipif(machine.usable_cores() < 2, reason="one core cannot be divided")


class Crowded:
    def __init__(self, runtime, model):
        self.runtime, self.model = runtime, model
        self.inputs = [{"x": np.random.default_rng(seed).standard_normal((1024, 384), np.float32)} for seed in range(8)]
        self.expected = [plain_run(PRODUCTS, each) for each in self.inputs]

    @property
    def pids(self):
        return set(self.runtime.devices["onnxruntime"].pids)

    async def burst(self, meanwhile=lambda: None):
        """Whether two jobs overlapped."""
        executions = [self.model.submit(each) for each in self.inputs]
        meanwhile()
        results = await asyncio.gather(*executions)
        for result, expected in zip(results, self.expected, strict=True):
            assert_matches(result, expected)
        steps = sorted((result.timing.steps[0].start, result.timing.steps[0].end) for result in results)
        return any(later[0] < earlier[1] for earlier, later in zip(steps, steps[1:], strict=False))  # noqa: RUF007

    async def until_side_by_side(self):
        while not await self.burst():
            pass


@pytest.fixture
async def crowded():
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        crowded = Crowded(runtime, await runtime.compile(PRODUCTS))
        await crowded.model.run(crowded.inputs[0])
        yield crowded


async def test_a_queue_is_served_side_by_side_and_then_its_workers_go(crowded):
    before = crowded.pids
    await crowded.until_side_by_side()
    assert len(crowded.pids - before) >= 2
    while crowded.pids != before:
        crowded.runtime._client.connection._core._tidy()
        await asyncio.sleep(0)
    assert crowded.model.plan.steps[0].threads == machine.usable_cores()


async def test_requests_survive_the_loss_of_all_narrow_workers(crowded):
    before = crowded.pids
    await crowded.until_side_by_side()
    await crowded.burst(lambda: [os.kill(pid, signal.SIGKILL) for pid in crowded.pids - before])
    assert crowded.model.plan.failures == ()


async def test_with_no_memory_for_more_workers_the_queue_is_served_wide(crowded):
    crowded.runtime._client.connection._core.residency.limits[None] = 0
    before = crowded.pids
    assert [await crowded.burst() for _ in range(5)] == [False] * 5
    assert crowded.pids == before


async def test_a_model_that_closes_while_a_narrow_worker_loads_leaves_none(crowded, monkeypatch):
    loading, add_workers = asyncio.Event(), WorkerGroup.add_workers

    def announce(*arguments, **options):
        add_workers(*arguments, **options)
        loading.set()

    async def keep_busy():
        while True:
            await crowded.burst()

    monkeypatch.setattr(WorkerGroup, "add_workers", announce)
    busy = asyncio.create_task(keep_busy())
    await loading.wait()
    await crowded.model.aclose()
    with pytest.raises(nnsched.ClosedError):
        await busy
    other_model = await crowded.runtime.compile(PRODUCTS)  # by when that worker would have come
    await other_model.aclose()
    assert crowded.pids == set()
