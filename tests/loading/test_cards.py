"""More models than a device's own memory holds. `simulated` fails to prepare what does not fit."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import nnsched
from nnsched import Device, DeviceLostError, InvalidRequestError, Priority, ResourceExhaustedError, driver
from nnsched_devices.simulated import SimulatedDriver
from tests.graphs import RELU, parse, where
from tests.loading.models import MB, ONES, answer, heavy, loading
from tests.logs import Log
from tests.waiting import until

FOR_TWO = 5 * MB // 2


class Noting(SimulatedDriver):
    """The runtime would try again, and hide that the card had been full."""

    def __init__(self, notes, **options):
        super().__init__(**options)
        self._notes = notes

    def prepare(self, model, options):
        try:
            return super().prepare(model, options)
        except DeviceLostError as error:
            Path(self._notes).write_text(str(error))
            raise


def card(name="card", **options):
    return Device("simulated", name=name, memory=FOR_TWO, **options)


def test_a_simulated_card_is_full_until_a_step_goes():
    x, y = (driver.ValueInfo(name, np.dtype("f"), ("N",)) for name in "xy")
    model = driver.StepModel(graph=RELU.SerializeToString(), weights=memoryview(bytes(MB)), inputs=(x,), outputs=(y,))
    workers, options = [SimulatedDriver(memory=FOR_TWO, hardware="own") for _ in range(3)], driver.PrepareOptions()
    steps = [each.prepare(model, options) for each in workers[:2]]
    with pytest.raises(DeviceLostError, match="out of memory"):
        workers[2].prepare(model, options)
    steps.pop()
    assert workers[2].prepare(model, options).memory() == MB + len(model.graph)


@pytest.mark.parametrize("options", [{"memory": 0}, {"memory": "2G"}, {"memory": MB, "cpu": True}])
def test_memory_is_bytes_and_not_for_a_cpu(options):
    with pytest.raises(InvalidRequestError, match="option memory"):
        SimulatedDriver(**options)


@pytest.mark.parametrize(
    ("gpu", "others"), [(False, []), (True, []), (False, ["onnxruntime"]), (True, ["onnxruntime"])]
)
async def test_five_models_take_turns_on_a_card_for_two(tmp_path, gpu, others):
    device = Device(Noting, name="card", notes=str(notes := tmp_path / "notes"), memory=FOR_TWO, gpu=gpu)
    async with nnsched.Runtime([device, *others], cache_dir=None, logger=(log := Log())) as runtime:
        levels = list(Priority)
        models = await asyncio.gather(
            *(runtime.compile(heavy(n), priority=levels[n % 3], placement=lambda _: "card") for n in range(5))
        )
        asked = [(n, levels[(n + turn) % 3]) for turn in range(4) for n in range(5)]
        results = await asyncio.gather(*(models[n].run(ONES, priority=level) for n, level in asked))
        results += [await models[n].run(ONES, priority=level) for n, level in asked]
        assert [result["y"][0, 0] for result in results] == [n for n, _ in asked] * 2
        assert {device for result in results for device in where(result)} == {"card"}
        assert sum(model.loaded for model in models) <= 2
    assert {event for event, _ in log.events} <= {"model_loaded", "model_unloaded"}
    assert {each["reason"] for each in log.of("model_unloaded")} == {"memory"}
    assert not notes.exists(), notes.read_text()


async def test_a_load_waits_until_another_worker_has_freed_the_memory(tmp_path):
    device = Device(Noting, name="card", notes=str(notes := tmp_path / "notes"), memory=3 * MB // 2, gpu=True)
    async with nnsched.Runtime([device], cache_dir=None) as runtime:
        urgent = await runtime.compile(heavy(1), priority=Priority.HIGH)
        others = set(runtime.devices["card"].pids)
        idle = await runtime.compile(heavy(2), priority=Priority.LOW)
        (holder,) = set(runtime.devices["card"].pids) - others
        os.kill(holder, signal.SIGSTOP)
        asking = asyncio.create_task(answer(urgent))
        await until(lambda: not idle.loaded)
        await asyncio.wait([asking], timeout=0.2)  # time for a fault to show; all is well however long this takes
        with contextlib.suppress(ProcessLookupError):  # one that stays stopped for long is killed
            os.kill(holder, signal.SIGCONT)
        assert await asking == 1
    assert not notes.exists(), notes.read_text()


async def test_a_model_that_is_too_large_for_the_card_goes_to_the_cpu_or_is_refused():
    async with nnsched.Runtime([card(gpu=True), "onnxruntime"], cache_dir=None) as runtime:
        small = await runtime.compile(heavy(1), devices=["card"])
        assert where(await (await runtime.compile(heavy(2, megabytes=3))).run(ONES)) == ["onnxruntime"]
        with pytest.raises(ResourceExhaustedError, match=rf"needs 3,14.* bytes, and the memory of .* {FOR_TWO:,}"):
            await runtime.compile(heavy(2, megabytes=3), devices=["card"])
        assert small.loaded


async def test_a_buffer_pins_its_model_and_a_state_outlives_a_reload():
    adding = parse(
        "(float[1,256] x, float[1,1024] sum) => (float[1,1024] y, float[1,1024] next)"
        "{ t = MatMul(x, w)  next = Add(t, sum)  y = Abs(next) }",
        w=np.full((256, 1024), 1 / 256, np.float32),
    )
    async with nnsched.Runtime([card(gpu=True)], cache_dir=None) as runtime:
        pinned = await runtime.compile(heavy(7))
        buffer = await runtime.device_buffer(pinned.inputs["x"], shape=(1, 256))
        await buffer.write(ONES["x"])
        counter, other = await runtime.compile(adding), await runtime.compile(heavy(3))
        state = counter.state({"sum": "next"})
        for count in 1, 2, 3:
            assert (await answer(counter, state=state), await answer(other)) == (count, 3)
        assert (await pinned.run({"x": buffer}))["y"][0, 0] == 7
        assert (loading(runtime, pinned)["unloads"], loading(runtime, counter)["loads"]) == (0, 4)


async def test_replicas_take_room_on_each_of_their_cards():
    cards = [card(name, gpu=True, hardware=name) for name in "ab"]
    async with nnsched.Runtime(cards, cache_dir=None, logger=(log := Log())) as runtime:
        models = [await runtime.compile(heavy(n), replicas=2) for n in range(4)]
        assert await asyncio.gather(*map(answer, models * 6)) == [0, 1, 2, 3] * 6
        assert sum(model.loaded for model in models) <= 2
    assert {event for event, _ in log.events} <= {"model_loaded", "model_unloaded"}
