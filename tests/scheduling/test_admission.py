import random

import pytest

from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


def verdict(bench, route, priority=P.MEDIUM, **options):
    """None if it is admitted, and otherwise whether its refusal is transient."""
    bench.submit(name := object(), route, priority, **options)
    if name not in bench.ends:
        return None
    assert bench.ends[name].phase == "refused"
    assert [name] not in bench.started
    return bench.ends[name].transient


@pytest.mark.parametrize(
    "options", [{"timeout": 1.9}, {"after_fence": 1.9, "fences": 1}, {"timeout": 1.9, "fences": 1}]
)
def test_what_an_idle_machine_could_not_finish_is_refused_for_good(options):
    bench = Bench()
    route = bench.chain("cpu", "a")
    bench.teach(route, 1, 1)
    assert verdict(bench, route, **options) is False
    assert verdict(bench, route, timeout=2.1) is None


def test_time_spent_fenced_makes_a_refusal_transient():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, 1, 1)
    bench.submit("late", route, timeout=3, fences=1)
    bench.wait(2.5)
    bench.send(e.FenceSignalled("late"))
    assert (bench.ends["late"].phase, bench.ends["late"].transient) == ("refused", True)


def test_only_work_that_goes_first_counts_against_a_request():
    bench = Bench()
    route, other = bench.chain("cpu"), bench.chain("other")
    bench.teach(route, 1, 1)
    bench.teach(other, 1, 1)
    for number in range(3):
        bench.submit(number, other, timeout=3.5)
        bench.submit(("bulk", number), other)
        bench.submit(("relaxed", number), other, timeout=100)
    assert verdict(bench, route, timeout=3.6) is True
    assert verdict(bench, route, P.LOW, timeout=9) is True
    assert verdict(bench, route, timeout=4.1) is None
    assert verdict(bench, route, P.HIGH, timeout=1.1) is None


def test_a_job_that_cannot_be_paused_counts_at_any_priority():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, 1, 1)
    bench.submit("low", route, P.LOW)
    assert verdict(bench, route, P.HIGH, timeout=1.5) is True
    bench.wait(0.6)
    assert verdict(bench, route, P.HIGH, timeout=1.5) is None


def test_a_long_job_on_one_core_is_no_bar_to_the_other():
    bench = Bench()
    long, short = bench.chain("cpu", threads=1), bench.chain("cpu", threads=1)
    bench.teach(long, 100, 100)
    bench.teach(short, 1, 1)
    bench.submit("long", long)
    assert verdict(bench, short, timeout=1.01) is None


def test_a_frame_is_not_held_against_the_one_that_supersedes_it():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, 1, 1)
    bench.submit("running", route)
    bench.submit("stale", route, timeout=2.5)
    assert verdict(bench, route, timeout=1.5, replaces="stale") is True
    assert "stale" not in bench.ends
    assert verdict(bench, route, timeout=2.5, replaces="stale") is None


def test_estimates_are_by_size():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, 1, 1, shapes=((1, 512),))
    assert verdict(bench, route, timeout=0.5, shapes=((1, 520),)) is False
    assert verdict(bench, route, timeout=0.5, shapes=((1, 16),)) is None


def test_the_size_of_a_pending_input_is_judged_when_it_is_known():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, 1, 1, shapes=((9,),))
    bench.submit("producer", bench.chain("b"))
    bench.submit("consumer", route, timeout=0.5, producers=("producer",), shapes=None)
    bench.scheduler.executions["consumer"].shapes = ((9,),)
    assert "consumer" not in bench.ends
    bench.finish("producer")
    assert bench.ends["consumer"].phase == "refused"


def test_a_pause_is_no_part_of_an_estimate():
    bench = Bench()
    route = bench.chain("cpu")
    for name in range(2):
        bench.submit(name, route, P.LOW)
        bench.teach(bench.chain("cpu"), 50)
        bench.finish(name, after=1)
    assert verdict(bench, route, timeout=0.9) is False
    assert verdict(bench, route, timeout=1.1) is None


@pytest.mark.parametrize("times", [[60], [60, 0.01], [0.01, 0.01, 60], [60, 60, 60, 0.01, 0.01, 0.01, 0.01]])
def test_a_slow_run_shuts_nothing_out(times):
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, *times)
    for number in range(10):
        bench.submit(number, route, timeout=0.2)
    for number in range(10):
        bench.finish(number, after=0.01)
    assert [bench.ends[number] for number in range(10)] == [None] * 10


def test_an_estimate_that_refuses_everything_is_put_to_the_test():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, *[60] * 20)
    for number in range(100):
        bench.submit(number, route, timeout=0.033)
        if number in bench.running:
            bench.finish(number, after=0.01)
        bench.wait(0.033)
    assert [bench.ends[number] is None for number in range(100)] == [False] * 31 + [True] * 69


def test_a_hiccup_in_a_model_that_usually_fits_is_transient():
    bench = Bench()
    route = bench.chain("a")
    bench.teach(route, 1, 1)
    bench.submit("unlucky", route, timeout=2)
    bench.wait(2)
    assert (bench.ends["unlucky"].phase, bench.ends["unlucky"].transient) == ("running", True)


@pytest.mark.parametrize("taught", [(), (1, 1, 1), (0.3,) * 16], ids=["cold", "warm", "misled"])
@pytest.mark.parametrize("timeout", [2, 4, 20])
def test_twice_the_load_still_fills_the_device_with_work_that_is_in_time(taught, timeout):
    bench = Bench()
    route, noise = bench.chain("a"), random.Random(0)
    bench.teach(route, *taught)
    start, ends_at = bench.now, {}
    for tick in range(100_000):
        bench.now = start + tick / 100
        if tick % 50 == 0:
            bench.submit(tick, route, timeout=timeout)
        for job in list(bench.jobs.values()):
            (name,) = job.executions
            if bench.now >= min(job.deadline, ends_at.setdefault(name, bench.now + noise.uniform(0.85, 1.15))):
                bench.finish(name, error=TimeoutError() if bench.now >= job.deadline else None)
    assert sum(error is None for error in bench.ends.values()) > 930


def test_an_answer_that_was_read_late_is_timed_by_its_worker():
    bench = Bench()
    route = bench.chain("cpu")
    for name in range(4):
        bench.submit(name, route)
        bench.finish(name, after=5, start=bench.now, end=bench.now + 1)
    assert verdict(bench, route, timeout=0.9) is False
    assert verdict(bench, route, timeout=1.1) is None


def test_steps_that_are_not_ready_hold_no_lower_priority_up():
    bench = Bench()
    split, quick = bench.chain("a", "cpu"), bench.chain("other")
    bench.teach(split, 0.1, 0.1), bench.teach(quick, 0.005, 0.005)
    for name in range(20):
        bench.submit(name, split, P.HIGH, timeout=60)
    assert verdict(bench, quick, timeout=0.05) is None
