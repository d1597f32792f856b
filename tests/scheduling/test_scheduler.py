import math

import pytest

from nnsched import ClosedError, DependencyError, DeviceLostError, ExecutionCancelledError, SupersededError
from nnsched import Priority as P
from nnsched._scheduling.tuning import GRACE
from tests.scheduling import named as e
from tests.scheduling.routes import Bench, Model

BLOCKER = 100
CANCELLED = ExecutionCancelledError("cancelled")


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def scheduler(bench):
    return bench.scheduler


@pytest.fixture
def route(bench):
    return bench.chain("a")


def submitted(number, model, *arguments, **options):
    return e.Submitted(number, model, model.tenant(0), model.name, *arguments, **options)


def order_after(scheduler, route, *events):
    """The order in which executions run on `a`, if these events come while it is busy."""
    (running,) = scheduler.handle(submitted(BLOCKER, route), now=0)
    for event in events:
        scheduler.handle(event, now=0)
    order = []
    while starts := [c for c in scheduler.handle(e.JobEnded(running.job), now=1) if isinstance(c, e.StartJob)]:
        (running,) = starts
        order += running.executions
    return order


def test_priority_then_deadline_then_arrival(scheduler, route):
    requests = [
        (P.LOW, 2),
        (P.MEDIUM, math.inf),
        (P.MEDIUM, 9),
        (P.MEDIUM, math.inf),
        (P.MEDIUM, 5),
        (P.HIGH, math.inf),
    ]
    events = [submitted(number, route, *request) for number, request in enumerate(requests)]
    assert order_after(scheduler, route, *events) == [5, 4, 2, 1, 3, 0]


def test_priority_is_lent_along_a_chain(scheduler, route):
    events = (
        submitted(0, route, P.MEDIUM),
        submitted(1, route, P.LOW),
        submitted(2, route, P.LOW, producers=(1,)),
        submitted(3, route, P.HIGH, producers=(2,)),
    )
    assert order_after(scheduler, route, *events) == [1, 2, 3, 0]


def test_urgency_is_lent(scheduler, route):
    events = (
        submitted(0, route, deadline=9),
        submitted(1, route),
        submitted(2, route, deadline=5, producers=(1,)),
    )
    assert order_after(scheduler, route, *events) == [1, 2, 0]


def test_a_loan_ends_with_its_lender(scheduler, route):
    events = (
        submitted(0, route),
        submitted(1, route, P.LOW),
        submitted(2, route, P.HIGH, producers=(1,)),
    )
    assert order_after(scheduler, route, *events, e.Stopped(2, CANCELLED)) == [0, 1]


def test_a_lent_deadline_does_not_expire_the_producer(scheduler, route):
    (job,) = scheduler.handle(submitted(0, route), now=0)
    scheduler.handle(submitted(1, route, deadline=1, producers=(0,)), now=0)
    (end,) = scheduler.handle(e.TimePassed(), now=1)
    assert (end.execution, end.error.phase) == (1, "fenced")
    assert scheduler.handle(e.JobEnded(job.job), now=2) == [e.EndExecution(0, None, 0)]


def test_a_superseding_request_takes_the_place_in_the_queue(scheduler, route):
    assert order_after(scheduler, route, submitted(0, route), submitted(1, route), submitted(2, route, replaces=0)) == [
        2,
        1,
    ]


def test_the_superseded_request_says_so(scheduler, route):
    scheduler.handle(submitted(0, route, fences=1), now=0)
    (end,) = scheduler.handle(submitted(1, route, fences=1, replaces=0), now=0)
    assert (end.execution, type(end.error)) == (0, SupersededError)


def test_branches_start_together_and_the_join_waits_for_both(scheduler, bench):
    diamond = Model("m", (bench.stage("a", 0, (2,)), bench.stage("b", 0, (2,)), bench.stage("a", 2)))
    left, right = scheduler.handle(submitted(0, diamond), now=0)
    assert (left.step, right.step) == (0, 1)
    assert scheduler.handle(e.JobEnded(left.job), now=1) == []
    (join,) = scheduler.handle(e.JobEnded(right.job), now=2)
    assert join.step == 2


def test_requests_pipeline(scheduler, bench):
    (first,) = scheduler.handle(submitted(0, bench.chain("a", "b")), now=0)
    scheduler.handle(submitted(1, bench.chain("a", "b")), now=0)
    started = scheduler.handle(e.JobEnded(first.job), now=1)
    assert {(*job.executions, job.step) for job in started} == {(0, 1), (1, 0)}


def test_cancelled_execution_starts_no_further_step(scheduler, bench):
    (job,) = scheduler.handle(submitted(0, bench.chain("a", "b")), now=0)
    end = e.EndExecution(0, CANCELLED, 0, cut_short=((0, "a", 0),))
    assert scheduler.handle(e.Stopped(0, CANCELLED), now=1) == [e.AbortJob(job.job, 0), end]
    assert scheduler.handle(e.JobEnded(job.job), now=2) == []


def test_a_worker_that_will_not_stop_is_killed_and_gets_no_more_work(scheduler, route):
    (job,) = scheduler.handle(submitted(0, route), now=0)
    scheduler.handle(submitted(1, route), now=0)
    scheduler.handle(e.Stopped(0, CANCELLED), now=1)
    assert scheduler.handle(e.TimePassed(), now=0.99 + GRACE) == []
    assert scheduler.next_deadline == 1 + GRACE
    assert scheduler.handle(e.TimePassed(), now=1 + GRACE) == [e.KillWorker(0, 0)]
    assert scheduler.handle(e.JobEnded(job.job), now=1 + GRACE) == [e.NeedWorker("a", P.MEDIUM, can_wait=True)]


def test_a_result_that_arrives_late_is_a_miss(scheduler, route):
    (job,) = scheduler.handle(submitted(0, route, deadline=1), now=0)
    *_, end = scheduler.handle(e.JobEnded(job.job), now=1.001)
    assert end.error.phase == "running"


def test_timeout_after_fence_counts_from_the_last_fence(scheduler, route):
    scheduler.handle(submitted(0, route, after_fence=2, fences=2), now=0)
    assert scheduler.handle(e.FenceSignalled(0), now=10) == []
    assert scheduler.next_deadline == math.inf
    (job,) = scheduler.handle(e.FenceSignalled(0), now=20)
    assert job.deadline == scheduler.next_deadline == 22


@pytest.mark.parametrize("company", [False, True])
def test_a_miss_is_transient_unless_the_machine_was_idle(scheduler, bench, route, company):
    scheduler.handle(submitted(0, route, deadline=1), now=0)
    if company:
        scheduler.handle(submitted(1, bench.chain("a", "b")), now=0.5)
    *_, end = scheduler.handle(e.TimePassed(), now=1)
    assert end.error.transient is company


def test_a_failure_reaches_the_end_of_a_long_chain(scheduler, route):
    scheduler.handle(submitted(0, route, fences=1), now=0)
    for number in range(1, 3000):
        scheduler.handle(submitted(number, route, producers=(number - 1,)), now=0)
    ends = scheduler.handle(e.Stopped(0, CANCELLED), now=1)
    assert len(ends) < 100  # so that other programs are served meanwhile
    while scheduler.next_deadline <= 1:
        ends += scheduler.handle(e.TimePassed(), now=1)
    assert [end.execution for end in ends] == list(range(3000))
    assert ends[1].error.__cause__ is CANCELLED
    assert str(ends[-1].error) == str(ends[1].error)


def test_a_producer_that_expires_as_its_consumer_arrives(scheduler, route):
    scheduler.handle(submitted(0, route, deadline=1, fences=1), now=0)
    producer, consumer = scheduler.handle(submitted(1, route, producers=(0,)), now=2)
    assert isinstance(consumer.error, DependencyError)
    assert consumer.error.__cause__ is producer.error


def test_closing_is_not_reported_as_a_failed_dependency(scheduler, route):
    scheduler.handle(submitted(0, route, fences=1), now=0)
    scheduler.handle(submitted(1, route, producers=(0,)), now=0)
    assert [type(end.error) for end in scheduler.handle(e.Closed((0, 1), "closed"), now=0)] == [ClosedError] * 2


def test_a_lost_worker_fails_its_job_and_the_queue_waits_for_the_next(scheduler, bench, route):
    scheduler.handle(submitted(0, route), now=0)
    scheduler.handle(submitted(1, route), now=0)
    lost = DeviceLostError("died")
    assert scheduler.handle(e.WorkerLost(0, lost), now=1) == [
        e.EndExecution(0, lost, 0),
        e.NeedWorker("a", P.MEDIUM, can_wait=True),
    ]
    (job,) = scheduler.handle(e.WorkersChanged(bench.holders["a"], (2,)), now=2)
    assert (job.executions, job.worker) == ([1], 2)


def test_an_offline_device_fails_what_needs_it(scheduler, bench):
    scheduler.handle(e.WorkerLost(1, DeviceLostError()), now=0)
    scheduler.handle(e.WorkersChanged(bench.holders["b"], failure=DeviceLostError("it is gone")), now=0)
    (job,) = scheduler.handle(submitted(0, bench.chain("a", "b")), now=0)
    (end,) = scheduler.handle(e.JobEnded(job.job), now=1)
    assert (type(end.error), str(end.error)) == (DeviceLostError, "it is gone")


def test_a_stream_closes_up_over_those_that_end_together_and_over_one_that_starts_again(bench):
    route = bench.chain("cpu")
    bench.submit("first", route, P.LOW, rescuable=True)
    bench.submit("second", route, P.LOW, follows="first", fences=1, timeout=1)
    bench.submit("third", route, P.LOW, follows="second", fences=1, timeout=1)
    bench.submit("last", route, P.MEDIUM, follows="third", fences=1, timeout=9)
    for name in range(40):  # who hear of its end before the last does
        bench.submit(name, route, P.HIGH, producers=("third",))
    bench.submit("other", bench.chain("other"))
    bench.wait(1)
    bench.send(e.Rerouted("first", route))
    while bench.scheduler.next_deadline <= bench.now:
        bench.wait(0)
    again = max(job.job for job in bench.jobs.values() if job.executions == ["first"])
    assert bench.jobs[again].worker not in bench.paused and "other" not in bench.running
