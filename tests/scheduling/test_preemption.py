import pytest

from nnsched import ExecutionCancelledError
from nnsched import Priority as P
from nnsched._scheduling.tuning import GRACE
from tests.scheduling import named as e
from tests.scheduling.routes import Bench

CANCELLED = ExecutionCancelledError()


@pytest.mark.parametrize("device", ["cpu", "other"])
def test_each_priority_pushes_the_lower_ones_aside_and_they_go_on_afterwards(device):
    bench = Bench()
    bench.submit("low", bench.chain("cpu"), P.LOW)
    assert [type(c) for c in bench.submit("medium", bench.chain(device))] == [e.Pause, e.StartJob]
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    for name in "high", "medium", "low":
        assert bench.running == {name}
        bench.finish(name)
    assert bench.started == [["low"], ["medium"], ["high"]]


def test_hardware_of_its_own_is_neither_paused_nor_a_reason_to_pause():
    bench = Bench()
    bench.submit("low on a", bench.chain("a"), P.LOW)
    bench.submit("low", bench.chain("cpu"), P.LOW)
    bench.submit("high on a", bench.chain("a"), P.HIGH)
    bench.submit("high on b", bench.chain("b"), P.HIGH)
    assert bench.running == {"low on a", "low", "high on b"}


def test_only_as_many_jobs_are_paused_as_the_cores_require():
    bench = Bench()
    narrow = bench.chain("cpu", threads=1)
    for name in "one", "two", "three":
        bench.submit(name, narrow, P.LOW)
    assert bench.running == {"one", "two"}
    bench.submit("high", narrow, P.HIGH)
    assert bench.running == {"one", "high"}
    bench.finish("one")
    assert bench.running == {"two", "high"}


def test_a_less_urgent_job_fills_the_gap_that_a_wide_one_cannot_use():
    bench = Bench()
    narrow = bench.chain("cpu", threads=1)
    bench.submit("narrow", narrow, timeout=5)
    bench.submit("wide", bench.chain("other"), timeout=6)
    bench.submit("later", narrow, timeout=60)
    assert bench.running == {"narrow", "later"}
    bench.finish("narrow")
    assert bench.running == {"wide"}


def test_nothing_is_resumed_between_the_steps_of_an_urgent_request():
    bench = Bench()
    bench.submit("low", bench.chain("cpu"), P.LOW)
    bench.submit("high", bench.chain("cpu", "other"), P.HIGH)
    assert [type(command) for command in bench.finish("high")] == [e.StartJob]


@pytest.mark.parametrize("consumer_stays", [True, False])
def test_a_paused_producer_runs_for_an_urgent_consumer_under_saturating_load(consumer_stays):
    bench = Bench()
    bench.submit("producer", bench.chain("cpu"), P.LOW)
    for number in range(5):
        bench.submit(number, bench.chain("cpu"))
    bench.submit("consumer", bench.chain("other"), P.HIGH, producers=("producer",))
    assert bench.running == {"producer"}
    if consumer_stays:
        bench.finish("producer")
        assert bench.running == {"consumer"}
        bench.finish("consumer")
    else:
        bench.send(e.Stopped("consumer", CANCELLED))
    assert bench.running == {0}


def test_a_paused_job_that_holds_the_only_worker_runs_for_the_one_that_needs_it():
    bench = Bench()
    bench.workers("cpu", 2)
    bench.submit("low", bench.chain("cpu"), P.LOW)
    bench.submit("hog", bench.chain("other"), P.HIGH)
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    bench.submit("second hog", bench.chain("other"), P.HIGH)
    bench.finish("hog")
    assert bench.running == {"low"}
    bench.finish("low")
    assert bench.running == {"high"}


def test_a_worker_that_answered_as_it_was_paused_is_woken():
    bench = Bench()
    bench.submit("low", bench.chain("cpu"), P.LOW)
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    assert [type(command) for command in bench.finish("low")] == [e.EndExecution, e.Resume]


def test_the_grace_of_an_aborted_job_counts_only_while_it_runs():
    bench = Bench()
    bench.submit("hung", bench.chain("cpu"), P.LOW)
    bench.send(e.Stopped("hung", CANCELLED))
    bench.wait(GRACE / 2)
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    assert bench.wait(100) == []
    bench.finish("high")
    assert [type(command) for command in bench.wait(GRACE / 2)] == [e.KillWorker]
