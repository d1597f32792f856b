"""A model has one worker, and gets another only when two of its jobs must be under way at once."""

import pytest

from nnsched import ExecutionError
from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


@pytest.fixture
def bench():
    bench = Bench()
    bench.workers("cpu", 2, can_grow=True)
    return bench


def test_one_priority_needs_one_worker(bench):
    for name in range(3):
        bench.submit(name, bench.chain("cpu"))
    bench.submit("lower", bench.chain("cpu"), P.LOW)
    for name in *range(3), "lower":
        bench.finish(name)
    assert not any(isinstance(command, e.NeedWorker | e.AbortJob) for command in bench.log)


def test_the_first_urgent_request_displaces_the_job_and_later_ones_pause_it(bench):
    bench.submit("low", bench.chain("cpu"), P.LOW)
    assert bench.submit("high", bench.chain("cpu"), P.HIGH) == [e.NeedWorker("cpu", P.HIGH), e.AbortJob(0, 2, True)]
    bench.finish("low", error=ExecutionError("aborted"))
    assert bench.running == {"high"}
    bench.finish("high")
    bench.workers("cpu", 2, 3, can_grow=True)
    assert [type(command) for command in bench.submit("next", bench.chain("cpu"), P.HIGH)] == [e.Pause, e.StartJob]
    bench.finish("next"), bench.finish("low")
    assert bench.ends == {"high": None, "next": None, "low": None}


def test_a_job_that_will_not_stop_is_paused_when_the_second_worker_comes_and_is_never_killed(bench):
    bench.submit("low", bench.chain("cpu"), P.LOW)
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    assert bench.wait(60) == []
    bench.workers("cpu", 2, 3)
    assert bench.running == {"high"}
    bench.finish("high"), bench.finish("low")
    assert (bench.ends, bench.started) == ({"high": None, "low": None}, [["low"], ["high"]])


def test_nothing_is_aborted_where_no_worker_is_to_be_had(bench):
    bench.workers("cpu", 2, can_grow=False)
    bench.submit("low", bench.chain("cpu"), P.LOW)
    assert bench.submit("high", bench.chain("cpu"), P.HIGH) == []


@pytest.mark.parametrize(("seconds", "count"), [(0.05, 7), (0.001, 3), (0.0002, None)])
def test_narrow_jobs_get_as_many_workers_as_the_cores_and_the_event_loop_can_keep_busy(seconds, count):
    bench = Bench(cores=8)
    bench.workers("cpu", 2, can_grow=True)
    bench.teach(route := bench.chain("cpu", threads=1), seconds, seconds)
    bench.submit("gate", bench.chain("a"))
    for name in range(20):
        bench.submit(name, route, producers=("gate",))
    asked = [each.count for each in bench.finish("gate") if isinstance(each, e.NeedWorker)]
    assert asked == ([count] if count else [])


def test_a_job_of_unknown_length_gets_company_once_it_has_run_for_a_while(bench):
    route = bench.chain("cpu", threads=1)
    bench.submit("endless", route), bench.submit("next", route)
    assert e.NeedWorker("cpu", P.MEDIUM, can_wait=True) in bench.wait(0.03)
    bench.workers("cpu", 2, 3, can_grow=True)
    assert bench.running == {"endless", "next"}


def test_a_model_that_waits_for_its_worker_holds_up_no_other(bench):
    bench.send(e.WorkerLost(2, ExecutionError()))
    assert bench.submit("first", bench.chain("cpu")) == [e.NeedWorker("cpu", P.MEDIUM, can_wait=True)]
    bench.submit("second", bench.chain("other"))
    assert bench.running == {"second"}
