"""Where results go, and how long their memory lives."""

import asyncio
import gc
import time
import types
from pathlib import Path

import numpy as np
import pytest

import nnsched
from nnsched import Device, Fence, InvalidRequestError, MemoryPool, OutputTooSmallError, ResourceExhaustedError
from nnsched._dispatch.job import Job
from tests.cancelling import cancelled_as_it_succeeds
from tests.graphs import CHAIN, NEG, RELU, X, alternating, parse

pytestmark = pytest.mark.both_kinds

TWO = parse("(float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = Neg(x)  z = Abs(x) }")
NONZERO = parse("(float[N] x) => (int64[1, K] y) { y = NonZero(x) }")
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
CUSTOM = parse("(float[4] x) => (float[4] y) { y = com.example.Double(x) }", domains=', "com.example": 1')
LARGE_CUSTOM = parse("(float[2048] x) => (float[2048] y) { y = com.example.Double(x) }", domains=', "com.example": 1')
LARGE = {"x": np.ones(2048, np.float32)}  # smaller values travel in messages
DYNAMIC_CUSTOM = parse("(float[N] x) => (float[N] y) { y = com.example.Double(x) }", domains=', "com.example": 1')


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "reference"])
async def test_every_kind_of_target_is_filled(runtime, engine):
    model = await runtime.compile(TWO, devices=[engine])
    for empty in np.empty, runtime.empty, lambda shape, dtype: MemoryPool(4096).array(shape, dtype, 64):
        for target in empty((2, 3), "float32"), empty((3, 2), "float32").T, empty((2, 3), ">f4"):
            result = await model.run({"x": MATRIX}, into={"y": target})
            np.testing.assert_array_equal(target, -MATRIX)
            assert np.shares_memory(result["y"], target)
            np.testing.assert_array_equal(result["z"], MATRIX)


@pytest.mark.parametrize("memory", ["ordinary", "pool"])
async def test_a_target_may_have_room_to_spare_but_not_too_little(runtime, memory):
    model = await runtime.compile(NONZERO)
    (target := (runtime.empty if memory == "pool" else np.empty)((1, 4), "int64"))[...] = -1
    result = await model.run({"x": [0, 5, 5]}, into={"y": target[:, :3]})
    assert (result["y"].tolist(), target.tolist()) == ([[1, 2]], [[1, 2, -1, -1]])
    with pytest.raises(OutputTooSmallError, match=r"'y' .* has shape \(1, 4\)") as caught:
        await model.run({"x": [5, 5, 5, 5]}, into={"y": target[:, :3]})
    assert caught.value.shapes == {"y": (1, 4)}
    assert target[0, 3] == -1


async def test_bad_targets_are_refused(runtime):
    model = await runtime.compile(TWO)
    pool = MemoryPool(4096)
    x, other = pool.array((2, 3), "float32"), pool.array((2, 3), "float32", 64)
    for into, message in [
        ({"w": other}, "no output 'w'; it has 'y', 'z'"),
        ({"y": np.empty((2, 3))}, "has dtype float64; expected float32"),
        ({"y": other.T}, r"has shape \(3, 2\); expected \(2, 3\)"),
        ({"y": other.ravel()}, r"has shape \(6,\)"),
        ({"y": [0] * 6}, "is a list"),
        ({"y": np.broadcast_to(np.float32(0), (2, 3))}, "read-only"),
        ({"y": other, "z": pool.array((2, 3), "float32", 84)}, "'y' and 'z' .* overlap"),
        ({"y": x}, "overlaps input 'x'"),
        ({"y": MemoryPool.from_fd(pool.fileno()).array((2, 3), "float32")}, "overlaps input 'x'"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            model.submit({"x": x}, into=into)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
async def test_sizes_that_depend_on_the_data_defeat_no_guess(runtime, engine):
    model = await runtime.compile(NONZERO, devices=[engine])
    for count in 20000, 20000, 20000, 19999, 50000, 0, 1, 20000:
        result = await model.run({"x": np.float32(np.arange(50000) < count)})
        np.testing.assert_array_equal(result["y"], [np.arange(count)])


async def test_a_guess_of_the_right_size_but_the_wrong_shape(runtime):
    model = await runtime.compile(parse("(float[N] x, int64[2] s) => (float[?, ?] y) { a = Neg(x) y = Reshape(a, s) }"))
    for shape in (100, 400), (100, 400), (100, 400), (400, 100):
        assert (await model.run({"x": np.ones(40000), "s": shape}))["y"].shape == shape


async def test_a_repeated_shape_is_offered_to_the_driver():
    async with nnsched.Runtime([Device("scripted", act="tell if offered")]) as runtime:
        fixed, dynamic = await runtime.compile(CUSTOM), await runtime.compile(DYNAMIC_CUSTOM)
        assert (await fixed.run(X))["y"].all()
        assert [(await dynamic.run(LARGE))["y"].all() for _ in range(4)] == [False, False, True, True]


@pytest.mark.parametrize("size", [0, 1, 1024, 1025])
async def test_a_result_can_be_written_and_passed_on_whatever_its_size(runtime, size):
    model, x = await runtime.compile(NEG), np.arange(size, dtype=np.float32)
    first, second = [(await model.run({"x": x}))["y"] for _ in range(2)]
    first *= 2
    assert first.flags.aligned and (second == -x).all()
    assert ((await model.run({"x": first}))["y"] == 2 * x).all()


@pytest.mark.parametrize("size", [4, 2000])
async def test_an_output_is_converted_for_an_input_of_another_width(runtime, size):
    wide = await runtime.compile(parse("(double[N] x) => (double[N] y) { y = Neg(x) }"))
    first = wide.submit({"x": np.ones(size)})
    assert (await (await runtime.compile(NEG)).run({"x": first["y"]}))["y"].tolist() == [1] * size


async def test_an_output_that_keeps_growing_soon_needs_no_second_trip(runtime, monkeypatch):
    model, trips, send_slots = await runtime.compile(NEG), [], Job.send_slots
    monkeypatch.setattr(Job, "send_slots", lambda job, sizes: (trips.append(sizes), send_slots(job, sizes)))
    for size in range(2000, 60_000, 2000):
        assert (await model.run({"x": np.ones(size, np.float32)}))["y"].tolist() == [-1] * size
    assert 1 <= len(trips) <= 2


async def test_results_never_change(runtime):
    model = await runtime.compile(CHAIN, placement=alternating("openvino", "onnxruntime"))
    kept = [(await model.run({"x": np.full(30000, float(number))}))["y"][5:] for number in range(50)]
    assert [(array.min(), array.max()) for array in kept] == [(-number, -number) for number in range(50)]


@pytest.mark.parametrize("size", [4, 300_001])
async def test_editing_a_result_changes_no_request_that_takes_that_output(runtime, size):
    model, later = await runtime.compile(NEG), Fence()
    first = model.submit({"x": np.ones(size, np.float32)})
    chained_before = model.submit({"x": first["y"]}, wait_for=[later])
    scores = (await first)["y"]
    scores[::2] *= 100
    chained_after, given_the_array = model.submit({"x": first["y"]}), model.submit({"x": scores})
    later.signal()
    results = await asyncio.gather(chained_before, chained_after, given_the_array)
    assert [set(each["y"].tolist()) for each in results] == [{1}, {1}, {1, 100}]
    del first, chained_before, chained_after, given_the_array, results
    await model.run({"x": np.zeros(size, np.float32)})  # which would take its memory, if that were free
    assert set(scores.tolist()) == {-1, -100}


async def test_a_pending_output_keeps_its_value_after_its_execution_has_gone(runtime):
    model = await runtime.compile(NEG)
    execution = model.submit(X)
    pending, waiting = execution["y"], execution.__await__()
    del execution
    (await types.coroutine(lambda: (yield from waiting))())["y"][:] = 0
    assert (await model.run({"x": pending}))["y"].tolist() == X["x"].tolist()


ECHO = parse(
    "(float[N] x, float[N] old, bool c) => (float[N] y, float[N] z, float[N] same, float[N] next) { "
    "y = If(c) <then_branch = a() => (float[N] p) { p = Identity(old) }, "
    "else_branch = b() => (float[N] q) { r = Relu(x) q = Neg(r) }>  z = Identity(y)  same = Identity(x)"
    "next = Identity(y) }"
)


@pytest.mark.parametrize("is_split", [False, True])
async def test_editing_a_result_changes_no_other_output_no_input_and_no_state(is_split):
    devices = [Device("simulated", ops=["Relu"]), Device("simulated", name="rest", ops=["Identity", "Neg"])]
    async with nnsched.Runtime(devices if is_split else ["onnxruntime"]) as runtime:
        model, x = await runtime.compile(ECHO), runtime.empty(2000, "float32")
        state, x[:] = model.state({"old": "next"}, initial={"old": np.ones(2000)}), 3
        for _ in range(3):
            result = await model.run({"x": x, "c": True}, state=state)
            for name, value in ("y", 1), ("z", 1), ("same", 3):
                assert set(result[name].tolist()) == {value}
                result[name][:] = -5


async def test_space_between_steps_is_reused_without_the_garbage_collector():
    text = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(20))
    megabyte = np.ones(1 << 18, np.float32)
    async with nnsched.Runtime(["onnxruntime", Device("onnxruntime", name="b")], memory_limit=3 << 20) as runtime:
        proto = parse(f"(float[N] v0) => (float[N] v20) {{ {text} }}")
        model = await runtime.compile(proto, placement=alternating("onnxruntime", "b"))
        gc.disable()
        try:
            for _ in range(10):
                assert (await model.run({"v0": megabyte}))["v20"].sum() == megabyte.size
        finally:
            gc.enable()
        with pytest.raises(ResourceExhaustedError, match="memory_limit"):
            await model.run({"v0": np.ones(1 << 19, np.float32)})
        assert (await model.run({"v0": megabyte}))["v20"].sum() == megabyte.size


async def test_memory_that_a_cancelled_job_may_still_write_is_not_reused():
    started, hold = Fence(), Fence()
    async with nnsched.Runtime(
        [Device("scripted", act="stall, then write", started=started, hold=hold, kind="other")]
    ) as runtime:
        model = await runtime.compile(LARGE_CUSTOM)
        execution = model.submit(LARGE)
        await started.wait()
        execution.cancel()
        del execution
        gc.collect()
        mine = [runtime.empty(2048, "float32") for _ in range(8)]
        for array in mine:
            array[:] = 7
        hold.signal()
        await model.run(LARGE)
        assert (np.array(mine) == 7).all()


@pytest.mark.parametrize("end", ["miss", "cancel", "task cancel"])
async def test_nothing_writes_a_target_once_its_caller_has_heard_of_the_end(end):
    started, hold = Fence(), Fence()
    late_writer = Device("scripted", act="stall, then write", started=started, hold=hold, kind="other")
    async with nnsched.Runtime([late_writer]) as runtime:
        model, target = await runtime.compile(LARGE_CUSTOM), runtime.empty(2048, "float32")
        execution = model.submit(LARGE, into={"y": target}, timeout=0.3 if end == "miss" else None)
        waiting = asyncio.ensure_future(execution)
        if end != "miss":
            await started.wait()
            (execution if end == "cancel" else waiting).cancel()
        with pytest.raises((nnsched.DeadlineMissedError, nnsched.ExecutionCancelledError, asyncio.CancelledError)):
            await waiting
        target[:] = 7
        hold.signal()
        await model.run(LARGE)  # on the same worker, so that has finished with the first
        assert (target == 7).all()


async def test_a_task_that_is_cancelled_as_its_result_comes_leaves_its_target_alone(runtime):
    model, target = await runtime.compile(NEG), np.zeros(4, np.float32)
    await cancelled_as_it_succeeds(runtime, model.run(X, into={"y": target}))
    await model.run(X)
    assert not target.any()


async def test_a_request_that_waits_for_a_target_reads_it_filled(runtime):
    model, between = await runtime.compile(NEG), runtime.empty(4, "float32")
    await model.run(X)
    between[:] = 0
    first = model.submit(X, into={"y": between})
    second = model.submit({"x": between}, wait_for=[first.fence])
    time.sleep(0.1)  # a server would run both meanwhile, if it did not wait for the copy
    assert (await second)["y"].tolist() == X["x"].tolist()


async def test_a_pool_is_mapped_once_and_unmapped_when_it_goes(runtime, tmp_path):
    others, model = runtime.devices["onnxruntime"].pids, await runtime.compile(RELU)
    (worker,) = set(runtime.devices["onnxruntime"].pids) - set(others)
    maps = Path(f"/proc/{worker}/maps")
    X["x"].tofile(path := tmp_path / "frames")
    pool = MemoryPool.from_file(path)
    for _ in range(3):
        await model.run({"x": pool.array(4, "float32")})
    assert maps.read_text().count(str(path)) == 1
    del pool
    async with asyncio.timeout(30):  # a server has to give it back first
        while str(path) in maps.read_text():
            await model.run(X)


async def test_a_target_may_not_be_where_a_pending_input_lies(runtime):
    model, one, other = await runtime.compile(RELU), runtime.empty(4, "float32"), runtime.empty(4, "float32")
    first = model.submit(X, into={"y": one})
    with pytest.raises(nnsched.InvalidRequestError, match="overlaps input 'x'"):
        model.submit({"x": first["y"]}, into={"y": one})
    assert (await model.run({"x": first["y"]}, into={"y": other}))["y"].tolist() == [0, 2, 0, 4]


async def test_an_execution_that_has_filled_a_pool_keeps_no_other_copy_and_can_still_be_chained_on():
    async with nnsched.Runtime(["onnxruntime"], memory_limit=4 << 20) as runtime:
        model, held = await runtime.compile(NEG), []
        x, *targets = nnsched.MemoryPool(9 << 20).array((9, 1 << 18), "float32")
        x[:] = 1
        for target in targets:
            held.append(model.submit({"x": x}, into={"y": target}))
            await held[-1]
        chained = model.submit({"x": held[0]["y"]}, wait_for=[later := Fence()])
        targets[0][:] = 7
        later.signal()
        assert set((await chained)["y"].tolist()) == {1}
