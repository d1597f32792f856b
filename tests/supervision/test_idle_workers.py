"""How long a further worker stays without a job."""

from unittest import mock

import pytest

from nnsched import Priority
from nnsched._supervision.step_set import StepSet


@pytest.mark.parametrize(
    ("seconds_to_load", "seconds_idle", "stays"),
    [(0, 9, True), (0, 10, False), (3, 59, True), (3, 60, False), (60, 120, False)],
)
async def test_one_that_was_slow_to_load_stays_longer(seconds_to_load, seconds_idle, stays):
    steps = StepSet(mock.Mock(), mock.Mock(), priority=Priority.MEDIUM, most_workers=2, gauge=mock.Mock())
    lane, process = mock.Mock(), mock.Mock(seconds_idle=seconds_idle, has_job=False)
    lane.worker.running = None
    steps._held[lane], steps.seconds_to_load = mock.Mock(process=process, is_doomed=False), seconds_to_load
    steps.dismiss_idle_workers(10)
    assert bool(steps.workers) is stays
