"""Values do not pile up in front of a split model's slow step."""

from nnsched import ExecutionCancelledError
from nnsched import Priority as P
from nnsched._scheduling.plan import StepNeeds
from tests.scheduling import named as e
from tests.scheduling.routes import Bench, Model


def backed_up():
    """The second step is stuck on request 0, and the first has run for all that it may."""
    bench = Bench()
    route = bench.chain("a", "b")
    for number in range(9):
        bench.submit(number, route)
    for number in range(3):
        bench.finish(number)
    assert bench.running == {0}
    return bench, route


def test_one_more_starts_for_each_that_ends():
    bench, _ = backed_up()
    bench.finish(0)
    assert bench.running == {1, 3}
    bench.finish(3)
    bench.send(e.Stopped(2, ExecutionCancelledError()))
    assert bench.running == {1, 4}


def test_a_more_urgent_request_is_not_held_back_by_them():
    bench, route = backed_up()
    bench.submit("high", route, P.HIGH), bench.submit("timed", route, timeout=9)
    bench.finish("high")
    assert bench.running == {0, "timed"}


def test_another_model_has_the_first_device_meanwhile():
    bench, _ = backed_up()
    bench.workers("c", 0)
    other = Model("other", [StepNeeds(variant := bench.variant("a", step_set="c"), [(variant,)])])
    bench.submit("low", other, P.LOW)
    assert bench.running == {0, "low"}
