import math

import pytest

from nnsched import ClosedError, DependencyError, DeviceLostError, ExecutionCancelledError, SupersededError
from nnsched import Priority as P
from nnsched._scheduling import events as e
from nnsched._scheduling.plan import ScheduledPlan
from nnsched._scheduling.scheduler import Scheduler
from nnsched._scheduling.state import GRACE
from tests.scheduling.routes import chain, stage

BLOCKER = 100
CANCELLED = ExecutionCancelledError("cancelled")


@pytest.fixture
def scheduler():
    scheduler = Scheduler()
    scheduler.handle(e.WorkersChanged("a", (0,)), now=0)
    scheduler.handle(e.WorkersChanged("b", (1,)), now=0)
    return scheduler


def order_after(scheduler, *events):
    """The order in which executions run on `a`, if these events come while it is busy."""
    (running,) = scheduler.handle(e.Submitted(BLOCKER, chain("a")), now=0)
    for event in events:
        scheduler.handle(event, now=0)
    order = []
    while starts := [c for c in scheduler.handle(e.JobEnded(running.job), now=1) if isinstance(c, e.StartJob)]:
        (running,) = starts
        order += running.executions
    return order


def test_priority_then_deadline_then_arrival(scheduler):
    requests = [
        (P.LOW, 2),
        (P.MEDIUM, math.inf),
        (P.MEDIUM, 9),
        (P.MEDIUM, math.inf),
        (P.MEDIUM, 5),
        (P.HIGH, math.inf),
    ]
    submitted = [e.Submitted(number, chain("a"), *request) for number, request in enumerate(requests)]
    assert order_after(scheduler, *submitted) == [5, 4, 2, 1, 3, 0]


def test_priority_is_lent_along_a_chain(scheduler):
    events = (
        e.Submitted(0, chain("a"), P.MEDIUM),
        e.Submitted(1, chain("a"), P.LOW),
        e.Submitted(2, chain("a"), P.LOW, producers=(1,)),
        e.Submitted(3, chain("a"), P.HIGH, producers=(2,)),
    )
    assert order_after(scheduler, *events) == [1, 2, 3, 0]


def test_urgency_is_lent(scheduler):
    events = (
        e.Submitted(0, chain("a"), deadline=9),
        e.Submitted(1, chain("a")),
        e.Submitted(2, chain("a"), deadline=5, producers=(1,)),
    )
    assert order_after(scheduler, *events) == [1, 2, 0]


def test_a_loan_ends_with_its_lender(scheduler):
    events = (
        e.Submitted(0, chain("a")),
        e.Submitted(1, chain("a"), P.LOW),
        e.Submitted(2, chain("a"), P.HIGH, producers=(1,)),
    )
    assert order_after(scheduler, *events, e.Stopped(2, CANCELLED)) == [0, 1]


def test_a_lent_deadline_does_not_expire_the_producer(scheduler):
    (job,) = scheduler.handle(e.Submitted(0, chain("a")), now=0)
    scheduler.handle(e.Submitted(1, chain("a"), deadline=1, producers=(0,)), now=0)
    (end,) = scheduler.handle(e.TimePassed(), now=1)
    assert (end.execution, end.error.phase) == (1, "fenced")
    assert scheduler.handle(e.JobEnded(job.job), now=2) == [e.EndExecution(0, None, 0)]


def test_a_superseding_request_takes_the_place_in_the_queue(scheduler):
    assert order_after(
        scheduler, e.Submitted(0, chain("a")), e.Submitted(1, chain("a")), e.Submitted(2, chain("a"), replaces=0)
    ) == [2, 1]


def test_the_superseded_request_says_so(scheduler):
    scheduler.handle(e.Submitted(0, chain("a"), fences=1), now=0)
    (end,) = scheduler.handle(e.Submitted(1, chain("a"), fences=1, replaces=0), now=0)
    assert (end.execution, type(end.error)) == (0, SupersededError)


def test_branches_start_together_and_the_join_waits_for_both(scheduler):
    diamond = ScheduledPlan("m", (stage("a", 0, (2,)), stage("b", 0, (2,)), stage("a", 2)))
    left, right = scheduler.handle(e.Submitted(0, diamond), now=0)
    assert (left.step, right.step) == (0, 1)
    assert scheduler.handle(e.JobEnded(left.job), now=1) == []
    (join,) = scheduler.handle(e.JobEnded(right.job), now=2)
    assert join.step == 2


def test_requests_pipeline(scheduler):
    (first,) = scheduler.handle(e.Submitted(0, chain("a", "b")), now=0)
    scheduler.handle(e.Submitted(1, chain("a", "b")), now=0)
    started = scheduler.handle(e.JobEnded(first.job), now=1)
    assert {(*job.executions, job.step) for job in started} == {(0, 1), (1, 0)}


def test_cancelled_execution_starts_no_further_step(scheduler):
    (job,) = scheduler.handle(e.Submitted(0, chain("a", "b")), now=0)
    end = e.EndExecution(0, CANCELLED, 0, cut_short=((0, 0),))
    assert scheduler.handle(e.Stopped(0, CANCELLED), now=1) == [e.AbortJob(job.job, 0), end]
    assert scheduler.handle(e.JobEnded(job.job), now=2) == []


def test_a_worker_that_will_not_stop_is_killed_and_gets_no_more_work(scheduler):
    (job,) = scheduler.handle(e.Submitted(0, chain("a")), now=0)
    scheduler.handle(e.Submitted(1, chain("a")), now=0)
    scheduler.handle(e.Stopped(0, CANCELLED), now=1)
    assert scheduler.next_deadline == 1 + GRACE
    assert scheduler.handle(e.TimePassed(), now=1 + GRACE) == [e.KillWorker(0, 0)]
    assert scheduler.handle(e.JobEnded(job.job), now=1 + GRACE) == [e.NeedWorker("a", P.MEDIUM, can_wait=True)]


def test_a_result_that_arrives_late_is_a_miss(scheduler):
    (job,) = scheduler.handle(e.Submitted(0, chain("a"), deadline=1), now=0)
    *_, end = scheduler.handle(e.JobEnded(job.job), now=1.001)
    assert end.error.phase == "running"


def test_timeout_after_fence_counts_from_the_last_fence(scheduler):
    scheduler.handle(e.Submitted(0, chain("a"), after_fence=2, fences=2), now=0)
    assert scheduler.handle(e.FenceSignalled(0), now=10) == []
    assert scheduler.next_deadline == math.inf
    (job,) = scheduler.handle(e.FenceSignalled(0), now=20)
    assert job.deadline == scheduler.next_deadline == 22


@pytest.mark.parametrize("company", [False, True])
def test_a_miss_is_transient_unless_the_machine_was_idle(scheduler, company):
    scheduler.handle(e.Submitted(0, chain("a"), deadline=1), now=0)
    if company:
        scheduler.handle(e.Submitted(1, chain("a", "b")), now=0.5)
    *_, end = scheduler.handle(e.TimePassed(), now=1)
    assert end.error.transient is company


def test_a_failure_reaches_the_end_of_a_long_chain(scheduler):
    scheduler.handle(e.Submitted(0, chain("a"), fences=1), now=0)
    for number in range(1, 3000):
        scheduler.handle(e.Submitted(number, chain("a"), producers=(number - 1,)), now=0)
    ends = scheduler.handle(e.Stopped(0, CANCELLED), now=1)
    assert [end.execution for end in ends] == list(range(3000))
    assert ends[1].error.__cause__ is CANCELLED
    assert str(ends[-1].error) == str(ends[1].error)


def test_a_producer_that_expires_as_its_consumer_arrives(scheduler):
    scheduler.handle(e.Submitted(0, chain("a"), deadline=1, fences=1), now=0)
    producer, consumer = scheduler.handle(e.Submitted(1, chain("a"), producers=(0,)), now=2)
    assert isinstance(consumer.error, DependencyError)
    assert consumer.error.__cause__ is producer.error


def test_closing_is_not_reported_as_a_failed_dependency(scheduler):
    scheduler.handle(e.Submitted(0, chain("a"), fences=1), now=0)
    scheduler.handle(e.Submitted(1, chain("a"), producers=(0,)), now=0)
    assert [type(end.error) for end in scheduler.handle(e.Closed((0, 1), "closed"), now=0)] == [ClosedError] * 2


def test_a_lost_worker_fails_its_job_and_the_queue_waits_for_the_next(scheduler):
    scheduler.handle(e.Submitted(0, chain("a")), now=0)
    scheduler.handle(e.Submitted(1, chain("a")), now=0)
    lost = DeviceLostError("died")
    assert scheduler.handle(e.WorkerLost(0, lost), now=1) == [
        e.EndExecution(0, lost, 0),
        e.NeedWorker("a", P.MEDIUM, can_wait=True),
    ]
    (job,) = scheduler.handle(e.WorkersChanged("a", (2,)), now=2)
    assert (job.executions, job.worker) == ([1], 2)


def test_an_offline_device_fails_what_needs_it(scheduler):
    scheduler.handle(e.WorkerLost(1, DeviceLostError()), now=0)
    scheduler.handle(e.WorkersChanged("b", failure=DeviceLostError("it is gone")), now=0)
    (job,) = scheduler.handle(e.Submitted(0, chain("a", "b")), now=0)
    (end,) = scheduler.handle(e.JobEnded(job.job), now=1)
    assert (type(end.error), str(end.error)) == (DeviceLostError, "it is gone")
