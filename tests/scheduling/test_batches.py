import pytest

from nnsched import ExecutionCancelledError, ExecutionError
from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench

ROW = ((1, 16),)


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def route(bench):
    return bench.chain("a", max_rows=4)


def batches_after(bench, *requests):
    """The jobs that follow, if these requests come while the device is busy."""
    bench.submit("blocker", bench.chain("a"))
    for name, route, options in requests:
        bench.submit(name, route, **{"shapes": ROW} | options)
    bench.started.clear()
    while bench.jobs:
        bench.finish(next(iter(bench.running)))
    return ["".join(names) for names in bench.started]


def test_an_idle_device_waits_for_nobody(bench, route):
    (job,) = bench.submit("a", route, shapes=ROW)
    assert (job.executions, job.rows) == (["a"], None)


def test_only_requests_of_one_model_priority_and_row_shape_are_joined(bench, route):
    requests = [
        ("a", route, {}),
        ("b", route, {"shapes": ((1, 17),)}),
        ("c", route, {"priority": P.LOW}),
        ("d", bench.chain("a", max_rows=4), {}),
        ("e", route, {"shapes": ((2, 16),)}),
    ]
    assert batches_after(bench, *requests) == ["ae", "b", "d", "c"]


def test_the_limit_counts_rows(bench, route):
    rows = dict(zip("abcdefg", [1, 3, 2, 3, 9, 0, 1], strict=True))
    requests = [(name, route, {"shapes": ((count, 16),)}) for name, count in rows.items()]
    assert batches_after(bench, *requests) == ["ab", "c", "dg", "e", "f"]


def test_inputs_that_disagree_on_their_rows_run_alone(bench, route):
    assert batches_after(bench, *[(name, route, {"shapes": ((1, 4), (2, 4))}) for name in "ab"]) == ["a", "b"]


@pytest.mark.parametrize(("timeout", "first"), [(1.5, "a"), (2.5, "ab"), (5, "abcd")])
def test_a_batch_is_no_longer_than_its_first_deadline_allows(bench, route, timeout, first):
    bench.teach(route, 1, 1, shapes=ROW)
    requests = [("a", route, {"timeout": timeout}), *((name, route, {}) for name in "bcd")]
    assert batches_after(bench, *requests)[0] == first


def test_no_deadline_is_staked_on_a_batch_of_unknown_time(bench, route):
    assert batches_after(bench, ("a", route, {"timeout": 1}), ("b", route, {})) == ["a", "b"]


@pytest.mark.parametrize(("timeout", "batches"), [(2.9, ["a", "x", "bc"]), (9, ["abc", "x"])])
def test_a_batch_overtakes_only_those_that_can_afford_it(bench, route, timeout, batches):
    other = bench.chain("a")
    bench.teach(route, 1, 1, shapes=ROW)
    bench.teach(other, 1, 1, shapes=ROW)
    requests = [("a", route, {"timeout": timeout}), ("x", other, {"timeout": timeout})]
    assert batches_after(bench, *requests, ("b", route, {}), ("c", route, {})) == batches


@pytest.fixture
def batched(bench, route):
    """With a, b and c running as a batch."""
    bench.submit("blocker", route, shapes=ROW)
    for name in "abc":
        bench.submit(name, route, shapes=ROW)
    bench.finish("blocker")


def test_one_bad_request_fails_alone(bench, batched):
    error = ExecutionError()
    bench.finish("a", error=error)
    for name in "abc":
        assert bench.running == {name}
        bench.finish(name, error=error if name == "b" else None)
    assert [bench.ends[name] for name in "abc"] == [None, error, None]


def test_a_batch_is_aborted_only_when_nobody_wants_it(bench, batched):
    commands = [bench.send(e.Stopped(name, ExecutionCancelledError())) for name in "abc"]
    assert [e.AbortJob in map(type, each) for each in commands] == [False, False, True]
