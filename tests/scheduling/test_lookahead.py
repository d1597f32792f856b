"""A busy worker holds its next job, unless something else should go first."""

import pytest

from nnsched import DeviceLostError
from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


@pytest.fixture
def holding():
    bench = Bench()
    route = bench.chain("cpu")
    bench.submit("first", route)
    (held,) = bench.submit("second", route)
    assert (held.is_held, held.executions, bench.running) == (True, ["second"], {"first"})
    return bench, route


def recalls(commands):
    return sum(isinstance(command, e.RecallJob) for command in commands)


def test_it_starts_when_the_one_before_it_ended_by_the_workers_clock(holding):
    bench, _ = holding
    _, start = bench.finish("first", after=5, end=2)
    assert (start.executions, start.since) == (["second"], 2)


@pytest.mark.parametrize(("workers", "count"), [((2,), 1), ((2, 3), 0)])
def test_an_earlier_deadline_has_it_recalled_if_it_needs_that_worker(holding, workers, count):
    bench, route = holding
    bench.workers("cpu", *workers)
    assert recalls(bench.submit("urgent", route, timeout=9)) == count
    for name in ("first", "urgent", "second") if count else ("urgent", "first", "second"):
        assert bench.running == {name}
        bench.finish(name)


def test_a_higher_priority_of_another_model_only_pauses_its_worker(holding):
    bench, _ = holding
    assert recalls(bench.submit("high", bench.chain("other"), P.HIGH)) == 0
    assert bench.running == {"high"}


def test_a_loan_of_priority_takes_it_out_from_behind_the_running_job(holding):
    bench, _ = holding
    assert recalls(bench.submit("lender", bench.chain("a"), P.HIGH, producers=("second",))) == 1
    assert bench.running == {"second"}


def test_it_can_still_be_superseded(holding):
    bench, route = holding
    bench.submit("newer", route, replaces="second")
    bench.finish("first")
    assert bench.ends["second"] is not None and bench.running == {"newer"}


def test_it_is_not_blamed_for_a_lost_worker(holding):
    bench, _ = holding
    (job,) = bench.jobs.values()
    bench.send(e.WorkerLost(job.worker, DeviceLostError(), unread=True))
    assert list(bench.ends) == ["first"] and bench.started[-1] == ["second"]


def test_only_a_full_batch_is_held():
    bench = Bench()
    route = bench.chain("cpu", max_rows=3)
    commands = [bench.submit(name, route, shapes=((1, 4),)) for name in range(4)]
    assert [[each.executions for each in its] for its in commands] == [[[0]], [], [], [[1, 2, 3]]]


def test_one_with_little_time_left_is_judged_when_its_turn_comes():
    bench = Bench()
    route = bench.chain("cpu")
    bench.teach(route, 1, 1)
    bench.submit("first", route, timeout=2)
    assert bench.submit("tight", route, timeout=2.05) == []
