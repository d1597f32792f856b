"""The device that users test with."""

import os

import pytest

import nnsched
from nnsched import Device, Gate, Priority
from nnsched_devices.simulated import SimulatedDriver
from tests.graphs import NEG, RELU, X

CORE = min(os.sched_getaffinity(0))


class Instant:
    def execute(self, inputs, outputs):
        return inputs


class Clock:
    """Stands for `time` and `select` in the driver. Each nap passes at once, and one of them is paused."""

    def __init__(self, monkeypatch, pause=0):
        self.now, self.pause = 0, pause
        for module in "time", "select":
            monkeypatch.setattr(f"nnsched_devices.simulated.{module}", self)

    def monotonic(self):
        return self.now

    def thread_time(self):
        return 0

    def select(self, reading, writing, failing, timeout):
        self.now, self.pause = self.now + timeout + self.pause + 1e-9, 0
        return [], [], []

    def time_jobs(self, count, **options):
        device, times = SimulatedDriver(**options), []
        for _ in range(count):
            start = self.now
            device.run(Instant(), [], [])
            times.append(self.now - start)
        return times


def test_delays_are_taken_in_turn(monkeypatch):
    assert Clock(monkeypatch).time_jobs(5, delay=[0.1, 0, 3]) == pytest.approx([0.1, 0, 3, 0.1, 0], abs=1e-6)


def test_jitter_follows_its_seed(monkeypatch):
    clock = Clock(monkeypatch)
    first, again, other = (clock.time_jobs(50, delay=1, jitter=0.5, seed=seed) for seed in (1, 1, 2))
    assert first == pytest.approx(again) and first != pytest.approx(other)
    assert 1 <= min(first) < 1.1 and 1.4 < max(first) <= 1.5


@pytest.mark.parametrize(("cpu", "seconds"), [(True, 10.05), (False, 10)])
def test_only_on_a_cpu_does_a_pause_add_to_the_delay(monkeypatch, cpu, seconds):
    pause = 10 if cpu else 9.95
    assert Clock(monkeypatch, pause).time_jobs(1, delay=0.05, cpu=cpu) == pytest.approx([seconds], abs=0.002)


@pytest.mark.parametrize(
    "options",
    [{"delay": []}, {"delay": [1, -1]}, {"jitter": [1]}, {"seed": "1"}, {"cpu": True, "gpu": True}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(nnsched.InvalidRequestError, match=f"option {next(iter(options))} is"):
        SimulatedDriver(**options)


async def test_as_a_cpu_it_shares_the_cores_and_is_paused():
    gate = Gate()
    devices = [Device("simulated", cpu=True, hold=gate, cores=[CORE]), Device("onnxruntime", cores=[CORE])]
    async with nnsched.Runtime(devices, min_share=0) as runtime:
        held = await runtime.compile(RELU, devices=["simulated"])
        real = await runtime.compile(NEG, devices=["onnxruntime"])
        running = held.submit(X)
        with pytest.raises(nnsched.DeadlineMissedError) as missed:
            await real.run(X, priority=Priority.LOW, timeout=0.05)
        assert missed.value.phase in ("queued", "refused")
        await real.run(X, priority=Priority.HIGH)
        assert runtime.stats()["devices"]["simulated"]["preemptions"] == 1
        gate.open()
        assert (await running)["y"].tolist() == [0, 2, 0, 4]


def test_a_gate_opens_and_shuts_however_often_it_is_told_to():
    gate, seen = Gate(), []
    for act in gate.shut, gate.open, gate.open, gate.shut, gate.shut, gate.open:
        act()
        seen.append(repr(gate) == "<Gate open>")
    assert seen == [False, True, True, False, False, True]


async def test_it_wraps_a_function_with_its_state(nnsched_runtime, nnsched_hold):
    class Counter:
        calls = 0

        def __call__(self):
            self.calls += 1
            return {"calls": self.calls}

    model = await nnsched_runtime.compile(nnsched.Function(Counter, inputs={}, outputs={"calls": (int, ())}))
    assert (await model.run({}))["calls"] == 1
    assert [(step.device, step.keeps_state) for step in model.plan.steps] == [("simulated-python", True)]
    nnsched_hold.shut()
    following = model.submit({}, priority=Priority.HIGH)
    with pytest.raises(nnsched.DeadlineMissedError):
        await model.run({}, timeout=0.05)
    nnsched_hold.open()
    assert (await following)["calls"] == 2
