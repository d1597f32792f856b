"""A model that is idle loses its workers, and nothing else."""

import asyncio
import contextlib
import os
import shutil

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import DeadlineMissedError, Device, Gate
from tests.graphs import RELU, X, alternating, assert_matches, parse, plain_run
from tests.loading.models import ONES, answer, heavy, loading
from tests.vendor_driver import Vendor, save
from tests.waiting import until

pytestmark = pytest.mark.both_kinds
GATE = Gate()
POSITIVE = {"x": np.ones(4, np.float32)}


@pytest.fixture(scope="module")
def cache(tmp_path_factory, kind_of_runtime):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
async def eager(kind_of_runtime, cache):
    devices = [
        "onnxruntime",
        Device("onnxruntime", name="second"),
        Device("simulated", name="held", hold=GATE),
        Device(Vendor, name="vendor"),
    ]
    async with nnsched.Runtime(devices, unload_after=0, cache_dir=cache) as runtime:
        yield runtime


@pytest.fixture
async def compile(eager):
    async with contextlib.AsyncExitStack() as models:

        async def compile(source, devices=("onnxruntime",), **options):
            model = await eager.compile(source, devices=devices, **options)
            return await models.enter_async_context(contextlib.aclosing(model))

        GATE.open()
        yield compile


async def unloaded(model):
    await until(lambda: not model.loaded)


async def let_it_be_idle(compile):
    """For as long as it takes another model to be unloaded."""
    await (other := await compile(parse("(float[4] x) => (float[4] y) { y = Neg(x) }"))).run(X)
    await unloaded(other)


async def test_its_next_request_loads_it_again(eager, compile):
    model = await compile(heavy(3))
    plan, first = model.plan, await model.run(ONES)
    await unloaded(model)
    assert eager.stats()["memory"]["models"][model.name] == 0
    assert eager.devices["onnxruntime"].status == "available"

    again = await model.run(ONES)
    assert_matches(again, first)
    assert (first.timing.loading, model.plan) == (0, plan)
    assert 0 < again.timing.loading <= again.timing.total - again.timing.on_device
    await unloaded(model)
    counts = loading(eager, model)
    assert (counts["loaded"], counts["loads"], counts["unloads"]) == (False, 2, 2)


async def test_requests_that_wait_for_a_load_keep_their_order_and_their_state(compile):
    model = await compile(
        parse("(float[1] x, float[1] s) => (float[1] t, float[1] y) { d = Add(s, s)  t = Add(d, x)  y = Abs(t) }")
    )
    state = model.state({"s": "t"})
    await model.run({"x": np.float32([1])}, state=state)
    await unloaded(model)
    executions = [model.submit({"x": np.float32([bit])}, state=state) for bit in (0, 1, 1)]
    assert [each["y"].item() for each in await asyncio.gather(*executions)] == [0b10, 0b101, 0b1011]


async def test_one_that_has_not_been_used_stays(eager, compile):
    model = await compile(RELU)
    await let_it_be_idle(compile)
    assert (model.loaded, loading(eager, model)["kept"]) == (True, "not used yet")


async def test_a_request_with_no_time_for_a_load_starts_it_all_the_same_and_then_it_stays(eager, compile):
    model = await compile(heavy(1))
    for _ in range(2):
        assert await answer(model, timeout=3600) == 1
        await unloaded(model)
    with pytest.raises(DeadlineMissedError) as missed:
        await model.run(ONES, timeout=0.0005)
    assert missed.value.phase == "refused"
    await until(lambda: model.loaded)
    await let_it_be_idle(compile)
    assert (model.loaded, loading(eager, model)["kept"]) == (True, "deadlines")


async def test_those_that_a_request_with_no_time_waits_for_stay_too(eager, compile):
    first, second, last = [await compile(RELU, name=name) for name in ("first", "second", "last")]
    fence = nnsched.Fence()
    middle = second.submit({"x": first.submit(X, wait_for=[fence])["y"]})
    with pytest.raises(DeadlineMissedError):
        await last.run({"x": middle["y"]}, timeout=0.0005)
    fence.signal()
    await middle
    await let_it_be_idle(compile)
    assert [loading(eager, model)["kept"] for model in (first, second)] == ["deadlines"] * 2


async def test_what_pins_it(eager, compile, tmp_path):
    seeded = parse("(float[4] x) => (float[4] y) { y = RandomUniformLike <seed: float = 1.0> (x) }")
    pinned = {
        "keep_loaded": await compile(RELU, keep_loaded=True),
        "state": await compile(seeded),
        "device buffer": await compile(RELU, ["held"]),
    }
    stateful = await compile(save(tmp_path / "model", keeps_state=True), ["vendor"])
    buffer = await eager.device_buffer(pinned["device buffer"].inputs["x"], shape=X["x"].shape)
    await buffer.write(X["x"])
    for model in (*pinned.values(), stateful):
        await model.run(POSITIVE)
    await let_it_be_idle(compile)
    assert [loading(eager, model)["kept"] for model in (*pinned.values(), stateful)] == [*pinned, "state"]
    assert_matches(await pinned["device buffer"].run({"x": buffer}), plain_run(RELU, X))
    del buffer
    await unloaded(pinned["device buffer"])


async def test_one_with_a_request_under_way_stays(eager, compile):
    model = await compile(RELU, ["held"])
    GATE.shut()
    execution = model.submit(X)
    await let_it_be_idle(compile)
    assert (model.loaded, loading(eager, model)["kept"]) == (True, "in use")
    GATE.open()
    await execution
    await unloaded(model)


async def test_a_device_buffer_can_be_made_for_one_that_is_not_loaded(eager, compile):
    model = await compile(RELU, ["held"])
    await model.run(X)
    await unloaded(model)
    buffer = await eager.device_buffer(model.outputs["y"], shape=X["x"].shape)
    await model.run(X, into={"y": buffer})
    assert (buffer.device, (await buffer.read()).tolist()) == ("held", plain_run(RELU, X)["y"].tolist())


def chain(seed):
    names = {
        name: np.random.default_rng([seed, n]).random((512, 512), np.float32) / 256 for n, name in enumerate("uvw")
    }
    return parse(
        "(float[1,512] x) => (float[1,512] y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }", **names
    )


def open_files():
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    return links


@pytest.mark.parametrize("steps", ["one step", "three steps"])
async def test_it_is_the_same_model_whatever_has_become_of_its_files(compile, cache, tmp_path, steps, kind_of_runtime):
    def held():
        return [link for link in open_files() if link.startswith((str(cache), str(tmp_path)))]

    await until(lambda: not held())
    path, inputs = tmp_path / "model.onnx", {"x": np.ones((1, 512), np.float32)}
    onnx.save(chain(0), path, save_as_external_data=True, all_tensors_to_one_file=False)
    placement = alternating("onnxruntime", "second") if steps == "three steps" else None
    for _ in "the first has the cache written", "the second runs from it":
        model = await compile(path, ["onnxruntime", "second"], placement=placement)
        expected = await model.run(inputs)
        if not model.plan.steps[0].from_cache:
            await model.aclose()
    await unloaded(model)
    if kind_of_runtime == "local":  # a connected program keeps the files too, for the next server
        await until(lambda: len(held()) <= 2)

    for file in tmp_path.iterdir():
        file.write_bytes(b"something else")
    shutil.rmtree(cache)
    for _ in range(2):
        assert_matches(await model.run(inputs), expected)
        await unloaded(model)


async def test_a_whole_model_is_loaded_again_from_its_copies(compile, tmp_path):
    model = await compile(save(tmp_path / "model", 2, size=100_000), ["vendor"])
    await model.run(POSITIVE)
    await unloaded(model)
    save(tmp_path / "model", 5, size=100_000)
    assert (await model.run({"x": np.float32([1])}))["y"].tolist() == [2]


async def test_with_no_cache(tmp_path):
    onnx.save(heavy(2), path := tmp_path / "model.onnx")
    async with nnsched.Runtime(["onnxruntime"], unload_after=0, cache_dir=None) as runtime:
        model = await runtime.compile(path)
        assert await answer(model) == 2
        await unloaded(model)
        assert runtime.devices["onnxruntime"].pids == ()
        onnx.save(heavy(4), path)
        assert await answer(model) == 2


async def test_closing_ends_the_requests_that_wait_for_a_load(compile):
    model = await compile(RELU)
    await model.run(X)
    await unloaded(model)
    execution = model.submit(X, wait_for=[nnsched.Fence()])
    await model.aclose()
    with pytest.raises(nnsched.ClosedError):
        await execution
    assert not model.loaded
