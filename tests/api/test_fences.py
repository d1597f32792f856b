import asyncio
import functools
import os
import select
import subprocess
import sys
import threading

import numpy as np
import pytest

from nnsched import DependencyError, ExecutionCancelledError, Fence, InvalidRequestError, MemoryPool, Priority
from tests.graphs import NEG, RELU_OF_X, X, parse
from tests.serving import OwnServer

pytestmark = pytest.mark.both_kinds


def readable(fence):
    return bool(select.select([fence], [], [], 0)[0])


@pytest.fixture(scope="module")
async def negate(runtime):
    return await runtime.compile(NEG)


@pytest.mark.parametrize("shared", [False, True])
async def test_the_first_outcome_stands(shared):
    signalled, failed, cause = Fence(), Fence(), OSError("camera unplugged")
    if shared:
        assert not readable(signalled) and not readable(failed)
    signalled.signal()
    signalled.fail(cause)
    failed.fail(cause)
    failed.signal()
    await signalled.wait()
    with pytest.raises(DependencyError, match="camera unplugged") as caught:
        await failed.wait()
    assert caught.value.__cause__ is cause
    await Fence.from_fd(signalled.fileno()).wait()
    with pytest.raises(DependencyError):
        await Fence.from_fd(failed.fileno()).wait()


async def test_a_merge_needs_all_its_parts_and_fails_with_any():
    a, b, c = Fence(), Fence(), Fence()
    both, all_three = Fence.merge(a, b), Fence.merge(Fence.merge(a, b), c)
    a.signal()
    assert not readable(both)
    c.fail(cause := ValueError())
    with pytest.raises(DependencyError) as caught:
        await all_three.wait()
    assert caught.value.__cause__ is cause
    b.signal()
    assert readable(both)
    assert readable(Fence.merge())


async def test_only_a_plain_fence_can_be_signalled_by_hand(negate):
    for fence in Fence.merge(Fence()), negate.submit(X).fence:
        with pytest.raises(InvalidRequestError, match="is signalled by its"):
            fence.signal()
    with pytest.raises(InvalidRequestError, match=r"pass its \.fence"):
        negate.submit(X, wait_for=[negate.submit(X)])


async def test_any_thread_may_signal(negate):
    fences = [Fence() for _ in range(50)]
    executions = [negate.submit(X, wait_for=[fence]) for fence in fences]
    threads = [threading.Thread(target=fence.signal) for fence in fences]
    for thread in threads:
        thread.start()
    await Fence.merge(*fences).wait()
    assert [(await execution)["y"][0] for execution in executions] == [1] * 50


async def test_a_pipe_is_signalled_by_data_and_fails_if_its_writer_goes():
    for data in b"x", b"":
        read, write = os.pipe()
        waiting = asyncio.create_task(Fence.from_fd(read).wait())
        os.write(write, data)
        os.close(read)
        os.close(write)
        (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
        assert type(outcome) is (type(None) if data else DependencyError)


PRODUCER = """
import select, sys, nnsched
pool, filled, done = map(int, sys.argv[1:])
memory = nnsched.MemoryPool.from_fd(pool)
memory.array(2, "float32")[:] = [3, 4]
nnsched.Fence.from_fd(filled).signal()
select.select([done], [], [])
print(memory.array(2, "float32", 64).tolist())
"""


async def test_another_process_fills_the_input_and_reads_the_output(negate):
    pool, filled = MemoryPool(128), Fence()
    x, y = pool.array(2, "float32"), pool.array(2, "float32", 64)
    execution = negate.submit({"x": x}, into={"y": y}, wait_for=[filled])
    fds = [pool.fileno(), filled.fileno(), execution.fence.fileno()]
    command = [sys.executable, "-c", PRODUCER, *map(str, fds)]
    assert await asyncio.to_thread(subprocess.check_output, command, pass_fds=fds) == b"[-3.0, -4.0]\n"


async def test_a_fenced_request_holds_no_device(negate):
    fence = Fence()
    fenced = negate.submit(X, wait_for=[fence], priority=Priority.HIGH)
    OwnServer.let_all_catch_up()  # a server counts the wait from when the request reaches it
    overtaker = await negate.run(X, priority=Priority.LOW)
    fence.signal()
    timing = (await fenced).timing
    assert overtaker.timing.steps[0].end < timing.steps[0].start
    assert timing.fenced >= overtaker.timing.total
    assert timing.fenced + timing.queued + timing.on_device == pytest.approx(timing.total)


async def test_pending_outputs_chain_before_and_after_their_producer_ends(negate):
    first = last = negate.submit(X)
    for _ in range(100):
        last = negate.submit({"x": last["y"]})
    assert (await last)["y"].tolist() == [1, -2, 3, -4]
    assert (await negate.run({"x": first["y"]}))["y"].tolist() == X["x"].tolist()


async def test_a_pending_output_of_another_runtime(negate, held):
    _, gate, relu = held
    consumer = negate.submit({"x": relu.submit(X)["y"]})
    gate.open()
    assert (-(await consumer)["y"]).tolist() == RELU_OF_X


async def test_a_pending_output_is_checked_like_any_input(runtime, negate):
    wide = await runtime.compile(parse("(double[3] x) => (double[3] y) { y = Neg(x) }"))
    whole = await runtime.compile(parse("(int32[3] x) => (int32[3] y) { y = Neg(x) }"))
    result = await wide.run({"x": negate.submit({"x": [1, 2, 3]})["y"]})
    np.testing.assert_array_equal(result["y"], np.float64([1, 2, 3]), strict=True)
    with pytest.raises(InvalidRequestError, match="has dtype float32; expected int32"):
        whole.submit({"x": negate.submit(X)["y"]})
    with pytest.raises(InvalidRequestError, match=r"has shape \(4,\); expected \(3,\)"):
        await wide.run({"x": negate.submit(X)["y"]})
    with pytest.raises(InvalidRequestError, match="no output 'z'"):
        negate.submit(X)["z"]


async def test_a_failure_reaches_everything_that_depends_on_it(negate):
    fence, cause = Fence(), RuntimeError("no frame")
    first = negate.submit(X, wait_for=[fence])
    by_output = negate.submit({"x": first["y"]})
    by_merge = negate.submit(X, wait_for=[Fence.merge(first.fence, Fence())])
    fence.fail(cause)
    too_late = negate.submit({"x": first["y"]})
    for execution in by_output, by_merge, too_late:
        with pytest.raises(DependencyError, match="no frame") as caught:
            await execution
        assert caught.value.__cause__.__cause__ is cause


async def test_cancelling_reaches_consumers_but_not_producers(negate):
    fence = Fence()
    first = negate.submit(X, wait_for=[fence])
    second = negate.submit({"x": first["y"]})
    third = negate.submit({"x": second["y"]})
    second.cancel()
    fence.signal()
    with pytest.raises(DependencyError) as caught:
        await third
    assert isinstance(caught.value.__cause__, ExecutionCancelledError)
    assert (await first)["y"][0] == 1


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("fails", [False, True])
async def test_fences_that_are_merged_one_at_a_time(runtime, order, fails):
    """So many that quadratic work would never end, and that a call for each level would overflow the stack."""
    model, fences = await runtime.compile(NEG), [Fence() for _ in range(30_000)]
    merged = functools.reduce(Fence.merge, fences)
    *most, last = order(fences)
    for fence in most:
        fence.signal()
    execution = model.submit(X, wait_for=[merged])
    assert repr(merged) == "<Fence pending>"
    if fails:
        last.fail(OSError("no frame"))
        for waiting in merged.wait(), execution:
            with pytest.raises(DependencyError, match="no frame"):
                await waiting
    else:
        last.signal()
        await merged.wait()
        await execution


def test_a_merged_fence_fails_though_its_last_part_is_signalled_meanwhile():
    merged = Fence.merge(failing := Fence(), other := Fence())
    mark = merged._latch._mark

    def after_another_thread(error, **options):
        other.signal()
        return mark(error, **options)

    merged._latch._mark = after_another_thread
    failing.fail(OSError("no frame"))
    assert repr(merged).startswith("<Fence failed")
