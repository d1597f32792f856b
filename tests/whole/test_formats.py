"""Models that only their driver can read, with a driver that nnsched knows nothing of."""

import asyncio
import contextlib
import os
import signal

import numpy as np
import pytest

import nnsched
from nnsched import Device, DeviceLostError, ExecutionError, InvalidModelError, InvalidRequestError, UnsupportedError
from nnsched._compiling import source
from nnsched._supervision.helper import Helper
from tests.graphs import RELU
from tests.vendor_driver import SCRIPT, Vendor, save

pytestmark = pytest.mark.both_kinds
LARGE = 100_000  # weights, which are then kept as a file
PID, RUNS, ROWS, IS_ON_ITS_THREAD = range(4)


def x(*values):
    return {"x": np.float32(values)}


@contextlib.asynccontextmanager
async def opened(runtime, *model, **options):
    async with contextlib.aclosing(await runtime.compile(*model, **options)) as compiled:
        yield compiled


async def fact(model, which, value=1):
    return (await model.run(x(value)))["facts"][0, which]


@pytest.fixture(scope="module")
async def runtime(kind_of_runtime):
    devices = [
        Device(Vendor, name="npu", type="accelerator", time=0.5, tolerance=0.01),
        Device(Vendor, name="cpu"),
        Device(Vendor, name="hot", type="accelerator", time=0.1, tolerance=0.01, fails="load"),
        Device(Vendor, name="flaky", type="accelerator", time=0.2, tolerance=0.01, fails="run"),
        "onnxruntime",
    ]
    async with nnsched.Runtime(devices) as runtime:
        yield runtime


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.v1.any"


async def test_its_driver_says_what_it_takes_and_gives(runtime, path):
    async with opened(runtime, save(path, 3)) as model:
        assert [(each.name, each.dtype, each.shape) for each in model.inputs.values()] == [("x", "float32", (None,))]
        assert (list(model.outputs), model.metadata) == (["y", "facts"], {"maker": "us"})
        assert (await model.run(x(1, 2)))["y"].tolist() == [3, 6]
        assert await fact(model, IS_ON_ITS_THREAD)
        assert "a scaler" in str(model.plan)
    assert runtime.devices["cpu"].formats == ("scale", "script")


async def test_it_feeds_another_model_even_from_an_output_with_an_inputs_name(runtime, path):
    async with opened(runtime, save(path, -1, output="x")) as model, opened(runtime, RELU) as relu:
        first = model.submit(x(1, -3, 2, -4))
        assert (await relu.run({"x": first["x"]}))["y"].tolist() == [0, 3, 0, 4]


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ({}, "cpu"),
        ({"reduced_precision": True, "devices": ["cpu", "npu"]}, "npu"),
        ({"devices": ["npu", "onnxruntime"]}, "npu"),
        ({"placement": lambda operation: "npu"}, "npu"),
    ],
)
async def test_a_device_with_fewer_bits_needs_the_callers_leave(runtime, path, options, device):
    async with opened(runtime, save(path), **options) as model:
        assert [step.device for step in model.plan.steps] == [device]


async def test_it_moves_on_from_a_device_that_cannot_load_it_or_run_it(runtime, path):
    async with opened(runtime, save(path), reduced_precision=True) as model:
        assert [step.device for step in model.plan.steps] == ["flaky"]
        assert "too hot" in model.plan.failures[0]
        path.unlink()
        assert (await model.run(x(1)))["y"].tolist() == [2]
    with pytest.raises(DeviceLostError, match="too hot"):
        await runtime.compile(save(path), devices=["hot"])


async def test_replicas_are_on_other_devices(runtime, path):
    async with opened(runtime, save(path), devices=["cpu", "npu"], reduced_precision=True, replicas=2) as model:
        assert [steps[0].device for steps in (model.plan.steps, *model.plan.replicas)] == ["npu", "cpu"]


async def test_it_stays_the_model_that_was_opened(runtime, path):
    async with opened(runtime, save(path, 2, size=LARGE)) as model:
        async with opened(runtime, save(path, 5, size=LARGE)) as newer:
            assert (await newer.run(x(1)))["y"].tolist() == [5]
        assert (await model.run(x(1)))["y"].tolist() == [2]
        os.kill(await fact(model, PID), signal.SIGKILL)
        assert (await model.run(x(1)))["y"].tolist() == [2]


@pytest.mark.local_only("it reaches into the runtime")
async def test_a_second_compile_needs_no_helper_and_reads_no_large_file(runtime, path, monkeypatch):
    monkeypatch.setattr(source, "_SETTLED_NS", 0)
    monkeypatch.setattr(source, "make_times_telling", lambda _: True)  # whatever file system this is on
    await (await runtime.compile(save(path, 7, size=LARGE))).aclose()
    monkeypatch.delattr(Helper, "begin")
    monkeypatch.delattr(source, "sha256")
    monkeypatch.delattr("nnsched._compiling.snapshot._fill")
    async with opened(runtime, path) as model:
        assert (await model.run(x(1)))["y"].tolist() == [7]


async def test_outputs_and_shapes_narrow_it(runtime, path):
    async with opened(runtime, save(path), outputs=["y"], shapes={"x": [2]}) as model:
        assert list(await model.run(x(1, 2))) == ["y"]
        with pytest.raises(InvalidRequestError, match="shape"):
            await model.run(x(1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": ["z"]}, r"outputs has 'z'; the model's outputs are \['y', 'facts'\]"),
        ({"shapes": {"x": [None]}}, r"takes only as \(3,\)"),
        ({"signature": "a"}, "signature cannot be used with a scaler"),
        ({"max_batch": 4}, "max_batch needs numbers with a free first axis"),
        ({"max_batch": 4, "pad": {"x": 0}}, "pad cannot be used"),
    ],
)
async def test_options_that_do_not_fit_it(runtime, path, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        await runtime.compile(save(path, shape=[3]), **options)


async def test_requests_are_joined_at_the_callers_word(runtime, path):
    async with opened(runtime, save(path), max_batch=8) as model:
        fence = nnsched.Fence()
        executions = [model.submit(x(value), wait_for=[fence]) for value in range(16)]
        fence.signal()
        results = await asyncio.gather(*executions)
        assert [each["y"].tolist() for each in results] == [[2 * value] for value in range(16)]
        assert model.plan.steps[0].max_batch == 8


async def test_errors_name_what_is_wrong_with_the_files(runtime, path):
    with pytest.raises(InvalidModelError, match="it is a scaler; pass its path, so that its .weights is found"):
        await runtime.compile(save(path).read_bytes())
    with pytest.raises(UnsupportedError, match="it is a scaler, which no device takes; tried onnxruntime"):
        await runtime.compile(path, devices=["onnxruntime"])
    path.write_text("scale\n{")
    with pytest.raises(InvalidModelError, match="model.v1.any: device 'cpu' cannot load it: JSONDecodeError"):
        await runtime.compile(path)
    path.with_suffix(".weights").unlink()
    with pytest.raises(InvalidModelError, match="model.v1.weights"):
        await runtime.compile(path)


async def test_a_driver_that_reports_rubbish_is_to_blame(runtime, path):
    with pytest.raises(
        DeviceLostError, match="its driver loaded a model with bad inputs or outputs.*free axis is None"
    ):
        await runtime.compile(save(path, shape=[-1]))


async def test_a_run_that_keeps_state_is_never_repeated(runtime, path, tmp_path):
    log = tmp_path / "log"
    async with opened(runtime, save(path, format=SCRIPT, keeps_state=True, log=str(log))) as model:
        assert await asyncio.gather(*(fact(model, RUNS, value) for value in (1, 2, 3))) == [1, 2, 3]
        with pytest.raises(ExecutionError, match="negative"):
            await model.run(x(-1))
        assert await fact(model, RUNS, 4) == 5
        with pytest.raises(DeviceLostError):
            await model.run(x(-2))
        assert await fact(model, RUNS, 5) == 1
    assert log.read_text().split() == ["1.0", "2.0", "3.0", "-1.0", "4.0", "-2.0", "5.0"]


async def test_one_that_keeps_state_does_not_move_to_another_device(runtime, path):
    options = {"devices": ["flaky", "npu"], "reduced_precision": True}
    async with opened(runtime, save(path, keeps_state=True), **options) as model:
        for _ in range(2):
            with pytest.raises(DeviceLostError, match="too hot"):
                await model.run(x(1))


async def test_one_that_keeps_state_has_as_many_instances_as_were_asked_for(runtime, path):
    before = set(runtime.devices["cpu"].pids)
    async with opened(runtime, save(path, keeps_state=True, threads=1), replicas=3) as model:
        assert len(set(runtime.devices["cpu"].pids) - before) == 3
        assert (model.plan.steps[0].threads, model.plan.replicas) == (1, ())
