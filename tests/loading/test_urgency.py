"""A load is as urgent as the requests that wait for it."""

import asyncio
import math

import nnsched
import processes
from nnsched import Device, Gate
from nnsched._dispatch import residency
from nnsched._os import machine
from tests.graphs import RELU, X
from tests.loading.models import ONES, answer, heavy
from tests.waiting import until


async def test_a_load_that_was_left_for_later_is_hurried_by_an_urgent_request():
    devices = ["onnxruntime", Device("simulated", name="held", cpu=True, hold=(gate := Gate()))]
    async with nnsched.Runtime(devices, unload_after=0, min_share=0, cache_dir=None) as runtime:
        camera = await runtime.compile(RELU, devices=["held"], keep_loaded=True)
        model = await runtime.compile(heavy(3), devices=["onnxruntime"])
        await answer(model)
        await until(lambda: not model.loaded)
        frames = [camera.submit(X, timeout=3600) for _ in range(machine.usable_cores())]
        patient = model.submit(ONES, priority="low")
        await asyncio.sleep(0.2)  # so that its worker is most likely paused by now; it has to pass either way
        assert await answer(model, priority="high") == 3
        gate.open()
        await asyncio.gather(patient, *frames)


async def test_no_worker_is_started_for_patient_work_until_an_urgent_job_has_ended(monkeypatch):
    monkeypatch.setattr(residency, "_SECONDS_FOR_A_GAP", math.inf)
    monkeypatch.setattr(machine, "usable_cores", lambda: 1)
    devices = ["onnxruntime", Device("simulated", name="held", cpu=True, hold=(gate := Gate()))]
    async with nnsched.Runtime(devices, unload_after=0, cache_dir=None) as runtime:
        camera = await runtime.compile(RELU, devices=["held"], keep_loaded=True)
        model = await runtime.compile(heavy(3), devices=["onnxruntime"])
        await answer(model)
        await until(lambda: not model.loaded)
        frame, before = camera.submit(X, timeout=3600), processes.descendants()
        patient = model.submit(ONES)
        await asyncio.sleep(0.2)  # time enough for a fork; it has to pass however little has happened
        assert processes.descendants() <= before
        gate.open()
        await asyncio.gather(patient, frame)
