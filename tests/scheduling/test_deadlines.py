"""Within one priority, an earlier deadline pauses a later one, unless waiting costs nothing."""

import math
import random

import pytest

from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


@pytest.mark.parametrize("device", ["cpu", "other"])
def test_each_deadline_pushes_the_later_ones_aside_and_they_go_on_afterwards(device):
    bench = Bench()
    bench.submit("none", bench.chain("cpu"))
    assert [type(each) for each in bench.submit("later", bench.chain(device), timeout=9)] == [e.Pause, e.StartJob]
    bench.submit("sooner", bench.chain("cpu"), timeout=1)
    for name in "sooner", "later", "none":
        assert bench.running == {name}
        bench.finish(name)
    assert bench.started == [["none"], ["later"], ["sooner"]]


def test_no_deadline_pushes_a_higher_priority_aside():
    bench = Bench()
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    assert bench.submit("soon", bench.chain("other"), timeout=0.5) == []


def test_a_lent_deadline_resumes_the_job_that_it_waits_for():
    bench = Bench()
    bench.submit("producer", bench.chain("cpu"))
    bench.submit("later", bench.chain("other"), timeout=9)
    bench.submit("consumer", bench.chain("a"), timeout=1, producers=("producer",))
    assert bench.running == {"producer"}


def test_of_two_narrow_jobs_the_one_that_is_due_later_is_paused():
    bench = Bench()
    narrow = bench.chain("cpu", threads=1)
    bench.submit("later", narrow, timeout=9)
    bench.submit("sooner", narrow, timeout=5)
    bench.submit("soonest", bench.chain("other", threads=1), timeout=1)
    assert bench.running == {"sooner", "soonest"}


@pytest.fixture
def nearly_done():
    """A job has 0.02 s left to run, and a request that takes 0.01 s is about to come."""
    bench = Bench()
    long, short = bench.chain("cpu"), bench.chain("other")
    bench.teach(long, 0.2, 0.2), bench.teach(short, 0.01, 0.01)
    bench.submit("long", long)
    bench.wait(0.18)
    return bench, short


@pytest.mark.parametrize(("timeout", "first"), [(0.5, "long"), (0.1, "short")])
def test_a_job_may_finish_if_that_takes_little_of_the_slack(nearly_done, timeout, first):
    bench, short = nearly_done
    bench.submit("short", short, timeout=timeout)
    assert bench.running == {first}


def test_it_is_paused_after_all_if_it_overruns(nearly_done):
    bench, short = nearly_done
    bench.submit("short", short, timeout=0.5)
    assert bench.scheduler.next_deadline - bench.now < 0.07
    bench.wait(0.07)
    assert bench.running == {"short"}


def test_the_slack_is_that_of_all_who_wait(nearly_done):
    bench, short = nearly_done
    for number in range(40):
        bench.submit(number, short, timeout=0.5)
    assert bench.running == {0}


def test_deadlines_that_are_about_equal_do_not_thrash():
    bench = Bench()
    for number in range(4):
        bench.submit(number, bench.chain(["cpu", "other"][number % 2]), timeout=1 - number / 100)
    for number in 0, 3, 2, 1:
        bench.finish(number, after=0.1)
    assert not any(isinstance(command, e.Pause | e.AbortJob) for command in bench.log)


def test_work_that_would_be_paused_is_no_reason_to_refuse():
    bench = Bench()
    long, short = bench.chain("cpu"), bench.chain("other")
    bench.teach(long, 9, 9), bench.teach(short, 1, 1)
    bench.submit("long", long, timeout=60)
    bench.submit("short", short, timeout=1.1)
    assert bench.running == {"short"}


def test_a_batch_leaves_time_for_the_job_that_it_pauses():
    bench = Bench()
    rows, other = bench.chain("cpu", max_rows=4), bench.chain("other")
    bench.teach(rows, 1, 1, shapes=((1, 4),)), bench.teach(other, 2, 2)
    bench.submit("paused", other, timeout=4.9)
    bench.submit("high", bench.chain("cpu"), P.HIGH)
    for number, timeout in enumerate([4.5, 50, 50, 50]):
        bench.submit(number, rows, timeout=timeout, shapes=((1, 4),))
    bench.finish("high")
    assert bench.started[-1] == [0, 1]


@pytest.mark.parametrize(("timeout", "is_displaced"), [(math.inf, True), (9, True), (2, False)])
def test_the_only_worker_is_taken_from_a_job_that_has_the_time_to_run_again(timeout, is_displaced):
    bench = Bench()
    bench.workers("cpu", 2, can_grow=True)
    bench.teach(route := bench.chain("cpu"), 1, 1)
    bench.submit("later", route, timeout=timeout)
    commands = [type(each) for each in bench.submit("sooner", route, timeout=1.5)]
    assert commands == ([e.NeedWorker, e.AbortJob] if is_displaced else [e.NeedWorker])


def ends_by_edf(jobs):
    """Each job is its release, its length and its deadline."""
    left, ends, now = {number: job[1] for number, job in enumerate(jobs)}, {}, 0.0
    while left:
        coming = min((jobs[number][0] for number in left if jobs[number][0] > now), default=math.inf)
        if ready := [number for number in left if jobs[number][0] <= now]:
            number = min(ready, key=lambda number: jobs[number][2])
            if now + left[number] <= coming:
                now = ends[number] = now + left.pop(number)
                continue
            left[number] -= coming - now
        now = coming
    return ends


def play_on_one_core(bench, routes, jobs):
    start, coming = bench.now, dict(enumerate(jobs))
    left = {number: job[1] for number, job in coming.items()}
    while coming or bench.jobs:
        running = next(iter(bench.running), None)
        end = math.inf if running is None else bench.now + left[running]
        arrival = start + next(iter(coming.values()))[0] if coming else math.inf
        moment = min(end, arrival, bench.scheduler.next_deadline)
        if running is not None:
            left[running] -= moment - bench.now
        bench.now = moment
        if moment == end:
            bench.finish(running)
        elif moment == arrival:
            release, _, deadline = coming.pop(number := next(iter(coming)))
            bench.submit(number, routes[number], timeout=deadline - release)
        else:
            bench.wait(0)


@pytest.mark.parametrize("seed", range(200))
def test_what_earliest_deadline_first_can_serve_on_one_core_is_served(seed):
    """Any wait could be fatal to a set with no slack at all. So each job here has a tenth of its time to spare."""
    pick, bench = random.Random(seed), Bench(cores=1)
    jobs, release = [], 0.0
    for _ in range(60):
        release += pick.expovariate(2)
        length = pick.choice([0.05, 0.5, 3]) * pick.uniform(0.5, 1.5)
        tried = [*jobs, (release, length, release + length * pick.uniform(1.1, 8))]
        if all(end <= tried[n][2] - 0.1 * (tried[n][2] - tried[n][0]) for n, end in ends_by_edf(tried).items()):
            jobs = tried
    routes = []
    for number, (_, length, _) in enumerate(jobs):
        routes.append(bench.chain(f"m{number}", threads=1))
        bench.workers(f"m{number}", 100 + number)
        bench.teach(routes[-1], *[length] * pick.choice([0, 2]))
    play_on_one_core(bench, routes, jobs)
    assert [bench.ends[number] for number in range(len(jobs))] == [None] * len(jobs)
    assert any(isinstance(command, e.Pause) for command in bench.log)
