"""Which device a job goes to, and when a model needs one more."""

import pytest

from nnsched import DeviceLostError, ExecutionError
from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


def spread(bench, seconds, name="m"):
    """A model on the first of these devices, with replicas on the others, and its time on each known."""
    first, *others = seconds
    model = bench.chain(first, model=name, threads=1)
    for device in others:
        bench.replicate(model, device)
    for number in range(12):
        bench.submit((name, number), model)
    for _ in range(3):
        bench.wait(10)
    times = model.tenant(0).route(model).estimates[()].profile[0]
    while bench.jobs:
        bench.finish(next(iter(bench.running)))
    for (variant,) in model.steps[0].devices:
        times.forget([variant])
        for _ in range(16):
            times.add(variant, seconds[variant.device], is_finished=True)
        variant.runs = 16
    bench.wait(100)
    return model


def where(bench):
    return {name: job.variant.device for job in bench.jobs.values() for name in job.executions}


@pytest.fixture
def bench():
    return Bench()


@pytest.mark.parametrize("timeout", [float("inf"), 10])
def test_a_lone_request_stays_on_the_first_device_and_the_next_takes_the_idle_one(bench, timeout):
    model = spread(bench, {"a": 0.1, "b": 0.09})
    bench.submit(1, model, timeout=timeout), bench.submit(2, model, timeout=timeout)
    assert where(bench) == {1: "a", 2: "b"}


@pytest.mark.parametrize("timeout", [float("inf"), 10])
def test_a_slow_device_is_used_only_when_the_queue_would_take_longer(bench, timeout):
    model = spread(bench, {"a": 0.01, "b": 0.05})
    for name in range(4):
        bench.submit(name, model, timeout=timeout)
    assert where(bench) == {0: "a"}
    for name in range(4, 9):
        bench.submit(name, model, timeout=timeout)
    assert sorted(where(bench).values()) == ["a", "b"]


def test_a_request_is_refused_only_if_no_device_has_the_time(bench):
    model = spread(bench, {"a": 0.01, "b": 0.028})
    for name in range(5):
        bench.submit(name, model, timeout=0.035)
    assert [name in bench.ends for name in range(5)] == [False] * 4 + [True]


@pytest.mark.parametrize("timeout", [float("inf"), 10])
def test_what_waits_behind_a_job_that_hangs_goes_to_an_idle_device(bench, timeout):
    model = spread(bench, {"a": 0.01, "b": 0.1})
    bench.submit("hung", model), bench.submit("next", model, timeout=timeout)
    bench.wait(0.2)
    assert where(bench) == {"hung": "a", "next": "b"}


@pytest.mark.parametrize("timeout", [float("inf"), 10])
def test_a_new_replica_takes_over_part_of_the_queue(bench, timeout):
    bench.teach(model := bench.chain("a"), 0.1, 0.1)
    for name in range(9):
        bench.submit(name, model, timeout=timeout)
    bench.wait(0.01)
    bench.replicate(model, "b")
    assert where(bench) == {0: "a", 1: "b"}


def test_the_requests_of_a_replica_that_has_gone_are_served_elsewhere(bench):
    model = spread(bench, {"a": 0.1, "b": 0.1})
    for name in range(6):
        bench.submit(name, model, timeout=10)
    bench.send(e.ReplicaChanged(model, "b", {}))
    while bench.jobs:
        bench.finish(next(iter(bench.running)), 0.1)
    assert [bench.ends[name] for name in range(6)] == [None] * 6
    assert [job.variant.device for job in bench.log if isinstance(job, e.StartJob)][-6:].count("b") == 1


@pytest.mark.parametrize("is_dropped", [False, True])
def test_deadlines_that_were_promised_a_lost_replica_still_go_before_bulk_work(bench, is_dropped):
    model, bulk = spread(bench, {"a": 0.01, "b": 0.01}), bench.chain("a", model="bulk")
    for name in range(6):
        bench.submit(name, model, timeout=0.5)
    for name in range(20):
        bench.submit(("bulk", name), bulk)
    bench.send(e.ReplicaChanged(model, "b", {})) if is_dropped else bench.workers("b")
    for _ in range(4):
        bench.finish(next(name for name, device in where(bench).items() if device == "a"), 0.01)
    assert not any(
        isinstance(name, tuple) for name in bench.running | bench.ends.keys() - {("m", n) for n in range(12)}
    )


def test_a_slow_device_does_not_wait_for_a_fast_one_that_has_declined(bench):
    bulk, camera = spread(bench, {"a": 0.02, "cpu": 1}), bench.chain("a", model="camera")
    bench.teach(camera, 0.001, timeout=0.02)
    bench.submit("bulk", bulk)
    assert where(bench) == {"bulk": "cpu"}


def test_a_borrowed_priority_does_not_cost_a_request_its_own_deadline(bench):
    model = spread(bench, {"a": 0.1, "b": 0.1})
    bench.submit("producer", model, timeout=0.14, fences=1)
    bench.submit("consumer", bench.chain("cpu"), P.HIGH, producers=("producer",))
    bench.send(e.FenceSignalled("producer"))
    assert where(bench) == {"producer": "a"}


def test_device_buffers_keep_a_request_in_their_worker(bench):
    model = spread(bench, {"a": 0.1, "b": 0.1})
    model.steps[0].first.home = 0
    bench.workers("a", 0, home=0)
    for name in range(4):
        bench.submit(name, model, has_buffers=True)
    bench.wait(5)
    assert where(bench) == {0: "a"}


@pytest.mark.parametrize(("waited", "device"), [(0.09, "b"), (0.01, "a")])
def test_a_stream_leaves_its_device_only_if_that_pays(bench, waited, device):
    model, other, stream = spread(bench, {"a": 0.1, "b": 0.1}), bench.chain("b"), {0: "b"}
    bench.teach(other, 0.1, 0.1)
    bench.submit("other", other)
    bench.wait(waited)
    bench.submit("chunk", model, devices=stream, timeout=1)
    bench.finish("other", 0.1 - waited)
    assert where(bench) == {"chunk": device} and stream == {0: device}


def test_long_work_keeps_off_a_device_that_cannot_pause_it_for_the_deadlines_there(bench):
    bulk, camera = spread(bench, {"a": 0.1, "cpu": 0.5}), bench.chain("a", model="camera")
    bench.teach(camera, 0.005, 0.005, timeout=0.033)
    for name in range(20):
        bench.submit(name, bulk)
    assert set(where(bench).values()) == {"cpu"}
    bench.wait(11)
    assert set(where(bench).values()) == {"a", "cpu"}


@pytest.mark.parametrize(("error", "is_guest"), [(DeviceLostError(), False), (ExecutionError(), True)])
def test_a_step_that_a_replica_fails_runs_again_on_the_first_device(bench, error, is_guest):
    model = spread(bench, {"a": 0.1, "b": 0.1})
    model.steps[0].devices[1][0].is_guest = is_guest
    bench.submit(1, model), bench.submit(2, model)
    assert (e.VariantFailed in map(type, bench.finish(2, error=error))) is not is_guest
    bench.finish(1)
    assert where(bench) == {2: "a"}


def asked(bench):
    return [command for command in bench.log if isinstance(command, e.NeedReplica)]


@pytest.mark.parametrize(
    ("count", "seconds", "is_needed"), [(2, 0.5, False), (2, 1.2, True), (50, 0.1, False), (50, 0.2, True)]
)
def test_a_replica_is_needed_when_requests_keep_waiting(bench, count, seconds, is_needed):
    model = bench.chain("a")
    model.may_spread = True
    for name in range(count):
        bench.submit(name, model, P.LOW)
    while bench.now < seconds:
        bench.wait(bench.scheduler.next_deadline - bench.now)
    assert [each.jobs for each in asked(bench)[:1]] == [count - 1] * is_needed


def test_one_refusal_behind_others_is_reason_enough_and_one_that_never_had_a_chance_is_not(bench):
    bench.teach(model := bench.chain("a"), 1, 1)
    model.may_spread = True
    bench.submit("hopeless", model, timeout=0.5)
    assert not asked(bench)
    bench.submit("first", model, timeout=1.5), bench.submit("second", model, timeout=1.5)
    assert [each.execution for each in asked(bench)] == ["second"]
