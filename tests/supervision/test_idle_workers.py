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
    steps = StepSet(mock.Mock(), mock.Mock(), priority=Priority.MEDIUM, room=mock.Mock())
    narrow, steps.preparer.latest_seconds = steps.at_width({0: 1}), seconds_to_load
    for group in steps.groups:
        lane, process = mock.Mock(), mock.Mock(seconds_idle=seconds_idle, has_job=False)
        lane.worker.running = None
        group.held[lane] = mock.Mock(process=process, is_doomed=False)
    steps.tidy()
    assert (bool(narrow.workers), len(steps.first.workers)) == (stays, 1)
