"""A process that is starting or compiling keeps out of the way of urgent jobs."""

import pytest

from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench

HELPER = 100


@pytest.mark.parametrize(
    ("priority", "timeout", "is_paused"),
    [(P.HIGH, float("inf"), True), (P.MEDIUM, 9, True), (P.MEDIUM, float("inf"), False), (P.LOW, 9, False)],
)
def test_an_errand_is_paused_while_an_urgent_job_runs(priority, timeout, is_paused):
    bench = Bench()
    bench.send(e.ErrandStarted(0, HELPER, can_wait=True))
    bench.submit("job", bench.chain("cpu"), priority, timeout=timeout)
    assert (HELPER in bench.paused) == is_paused
    bench.finish("job")
    assert not bench.paused


def test_a_paused_worker_is_resumed_for_an_errand_that_cannot_wait():
    bench = Bench()
    bench.submit("low", bench.chain("cpu"), P.LOW)
    bench.submit("high", bench.chain("other"), P.HIGH)
    (worker,) = bench.paused
    assert bench.send(e.ErrandStarted(0, worker, can_wait=False)) == [e.Resume(worker)]
    assert bench.send(e.ErrandEnded(0)) == [e.Pause(worker)]
