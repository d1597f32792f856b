import math
from unittest import mock

import pytest

from nnsched._protocol import to_worker
from nnsched._supervision.worker import Worker


@pytest.mark.parametrize(("deadline", "due"), [(math.inf, 4), (1e9, 60)])
def test_a_worker_with_deadlines_keeps_its_pages_for_longer(deadline, due):
    worker = Worker(process := mock.Mock(), device="cpu", lane=0, can_abort=True, loop=None)
    worker.run(to_worker.Run(0, 0, 0, deadline, [], []), [])
    trimmed = []
    for process.seconds_idle in range(100):
        worker.tidy()
        trimmed.append(process.tell_between_jobs.call_count)
    assert trimmed == [0] * due + [1] * (100 - due)
