"""Whole loads, played through the real scheduler on a simulated machine's clock."""

import pytest

from nnsched import Priority
from simulation.machine import Machine
from simulation.runtime import SimulatedRuntime
from simulation.workloads import BULK, Kind, Traffic


@pytest.mark.parametrize("priority", [Priority.MEDIUM, Priority.HIGH])
@pytest.mark.parametrize("cores", [2, 8])
def test_a_long_request_gets_the_threads_to_end_between_the_frames_of_a_camera_that_takes_every_core(cores, priority):
    # On one thread of two, the query would fit its time twice over, if it were never paused.
    camera = Kind("camera", 0.016 * cores, serial=0.24 / cores, on_accelerator=1, timeout=1 / 30, period=1 / 30)
    query = Kind("query", 0.125 * cores, serial=0.1 / cores, on_accelerator=1, timeout=0.53, period=0.53)
    traffic = [
        Traffic("camera", camera, rate=30, priority=priority),
        Traffic("query", query, rate=1 / 0.53),
        Traffic("bulk", BULK, callers=2),
    ]
    machine = Machine(cores, 0, 0)
    outcome = machine.play(SimulatedRuntime(machine, traffic), traffic, warm_up=12, seconds=10)
    assert outcome.in_time() == 1 and outcome.rates()[BULK] > 0
