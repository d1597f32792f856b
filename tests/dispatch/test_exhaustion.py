"""Running out of shared memory or descriptors is an error like any other, and passes."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import pytest

import nnsched
from nnsched import ResourceExhaustedError
from nnsched._memory.allocator import Allocator
from nnsched._os.descriptors import create_sealable
from tests.graphs import CHAIN, RELU, alternating, parse

MB = 1 << 20


async def test_the_memory_limit_at_every_stage():
    async with nnsched.Runtime(["simulated", "onnxruntime"], memory_limit=4 * MB) as runtime:
        model = await runtime.compile(CHAIN, placement=alternating("simulated", "onnxruntime"))
        for size, transient in (5 * MB, False), (3 * MB, True), (3 * MB // 2, True):  # input, middle, output
            with pytest.raises(ResourceExhaustedError, match="memory_limit") as caught:
                await model.run({"x": np.ones(size // 4, np.float32)})
            assert caught.value.transient is transient
        spread = await runtime.compile(parse("(int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }"))
        with pytest.raises(ResourceExhaustedError, match="memory_limit"):
            await spread.run({"n": [2 * MB]})
        runs = (model.run({"x": np.full(MB // 16, number, np.float32)}) for number in range(40))
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        assert {type(each) for each in outcomes} <= {nnsched.Result, ResourceExhaustedError}
        del outcomes, caught
        await asyncio.sleep(0)  # until then, the loop holds what has woken this task
        assert (await model.run({"x": np.ones(MB // 4, np.float32)}))["y"].sum() == -MB // 4


def test_pools_shrink_after_two_idle_rounds_and_keep_what_is_in_use():
    allocator = Allocator(256 * MB)
    kept, *burst = (allocator.allocate(size) for size in [1000, *[MB] * 20, *[1000] * 5000])
    for block in kept, *burst:
        np.asarray(block)[:] = 7
    del burst, block

    def resident():
        allocator.trim()
        return os.fstat(kept.segment.fileno()).st_blocks * 512

    assert resident() > 24 * MB
    assert resident() < MB and allocator.usage()["spare"] == 0
    assert (np.asarray(kept) == 7).all()


def test_a_pool_from_another_process_cannot_be_cut_short():
    with open(create_sealable("theirs"), "r+b") as theirs:
        theirs.truncate(MB)
        array = nnsched.MemoryPool.from_fd(theirs.fileno()).array(MB, "uint8")
        with pytest.raises(PermissionError):
            theirs.truncate(0)
    assert not array.any()


SCARCITY = f"""
import asyncio, gc, os, resource, signal, numpy as np, nnsched
from nnsched import ResourceExhaustedError

async def use(runtime):
    model = await runtime.compile({RELU.SerializeToString()!r})
    try:
        fence, frame = nnsched.Fence(), nnsched.MemoryPool(64).array(4, "float32")
        fence.fileno()
        execution = model.submit({{"x": frame}}, wait_for=[fence])
        fence.signal()
        assert (await execution)["y"].tolist() == [0] * 4
    finally:
        await model.aclose()

async def wait(_):
    nnsched.Fence.merge(fence := nnsched.Fence()), fence.fileno()

async def start(_):
    await (await nnsched.Runtime(["simulated"]).start()).aclose()

async def replace(runtime):
    _held = await runtime.compile({CHAIN.SerializeToString()!r})  # as a worker with no model may have ended
    os.kill(runtime.devices["simulated"].pids[0], signal.SIGKILL)
    await use(runtime)

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    async with nnsched.Runtime(["simulated"]) as runtime:
        await runtime.compile({CHAIN.SerializeToString()!r})
        for action in wait, use, start:
            taken = []
            try:
                while True:
                    taken.append(os.dup(0))
            except OSError:
                pass
            for spare in range(40):
                try:
                    await action(runtime)
                    break
                except ResourceExhaustedError:
                    gc.collect()
                    os.close(taken.pop())
            print(action.__name__, 0 < spare < 39)
            for fd in taken:
                os.close(fd)
        await replace(runtime)
asyncio.run(main())
"""


def test_each_count_of_spare_descriptors_gives_a_result_or_our_error():
    finished = subprocess.run([sys.executable, "-W", "error", "-c", SCARCITY], input="", capture_output=True, text=True)
    assert (finished.stdout, finished.stderr) == ("wait True\nuse True\nstart True\n", ""), finished.stderr


@pytest.mark.parametrize(
    ("bulk", "urgent"), [("low", {}), ("medium", {"priority": "high"}), ("medium", {"timeout": 60})]
)
async def test_bulk_work_leaves_memory_for_urgent_work(bulk, urgent):
    async with nnsched.Runtime(["onnxruntime"], memory_limit=32 * MB) as runtime:
        model, inputs, kept = await runtime.compile(RELU), {"x": np.ones(MB // 4, np.float32)}, []
        await model.run({"x": [1]}, **urgent)
        with pytest.raises(ResourceExhaustedError, match="is for more urgent ones"):
            for _ in range(32):
                kept.append(await model.run(inputs, priority=bulk))
        assert len(kept) > 20
        assert (await model.run({"x": np.ones(MB, np.float32)}, **urgent))["y"].sum() == MB


def test_several_kinds_of_bulk_work_together_leave_what_urgent_work_has_needed():
    allocator, blocks = Allocator(64 * MB), []
    low, medium, high = (allocator.for_requests(each, has_deadline=False) for each in nnsched.Priority)
    high.allocate(12 * MB)
    for memory, count in (medium, 20), (low, 20):
        blocks += [memory.allocate(MB) for _ in range(count)]
    for memory in low, medium:
        with pytest.raises(ResourceExhaustedError):
            memory.allocate(MB)
    assert high.allocate(24 * MB).size == 24 * MB


async def test_a_slow_second_step_holds_the_first_back():
    devices = ["onnxruntime", nnsched.Device("simulated", hold=(hold := nnsched.Fence()))]
    async with nnsched.Runtime(devices, memory_limit=16 * MB) as runtime:
        spread = parse("(int64[1] n) => (float y) { a = ConstantOfShape(n)  y = ReduceSum<keepdims=0>(a) }")
        model = await runtime.compile(spread, placement=alternating("onnxruntime", "simulated"), max_queued=4)
        runs = asyncio.gather(*(model.run({"n": [MB // 4]}) for _ in range(50)))
        other = await runtime.compile(RELU, devices=["onnxruntime"])
        for _ in range(50):
            await other.run({"x": [1]})
        assert runtime.stats()["memory"]["peak"] < 4 * MB
        hold.signal()
        assert [each["y"] for each in await runs] == [0] * 50


async def test_queued_results_that_pass_the_limit_cost_no_worker():
    proto = parse("(float[1] x) => (float[25000] y) { y = Expand(x, size) }", size=[25000])
    async with nnsched.Runtime(["onnxruntime"], memory_limit=MB) as runtime:
        model = await runtime.compile(proto)
        ends = await asyncio.gather(*(model.run({"x": [1]}) for _ in range(40)), return_exceptions=True)
        assert {type(each) for each in ends} == {nnsched.Result, ResourceExhaustedError}
        del ends
        await asyncio.sleep(0)
        await model.run({"x": [1]})
        assert runtime.stats()["devices"]["onnxruntime"]["workers_lost"] == 0


async def test_a_size_that_has_only_come_before_takes_no_memory_from_one_that_is_fixed():
    text = "(float[1] x, int64[1] n) => (float[N] a, float[262144] b) { a = Expand(x, n)  b = Expand(x, k) }"
    async with nnsched.Runtime(["onnxruntime"], memory_limit=16 * MB) as runtime:
        model = await runtime.compile(parse(text, k=[262144]))
        for _ in range(3):
            await model.run({"x": [1], "n": [3 * MB]})
            await asyncio.sleep(0)
        own = runtime.empty(7 * MB // 2, "uint8")
        assert (await model.run({"x": [2], "n": [3]}))["a"].tolist() == [2, 2, 2] and own.size


@pytest.mark.parametrize("repeats", [1, 3])
async def test_a_size_that_is_only_guessed_refuses_no_request(repeats):
    proto = parse("(float[1] x, int64[1] size) => (float[N] y) { y = Expand(x, size) }")
    async with nnsched.Runtime(["onnxruntime"], memory_limit=4 * MB) as runtime:
        model = await runtime.compile(proto)
        for _ in range(repeats):
            large = None
            large = await model.run({"x": [1], "size": [3 * MB // 4]})
        assert (await model.run({"x": [2], "size": [3]}))["y"].tolist() == [2, 2, 2] and large
