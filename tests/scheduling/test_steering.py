"""Steps that the runtime steers, and executions that a device has stranded."""

from nnsched import DeadlineMissedError, DeviceLostError
from nnsched._scheduling.plan import StepNeeds
from tests.scheduling import named as e
from tests.scheduling.routes import Bench, Model

LOST = DeviceLostError("gone")


def loop_on(bench):
    body = bench.stage("a", 0, (1,), nested=True), bench.stage("b", 1, nested=True)
    return Model("m", (*body, StepNeeds(successors=(3,), bodies=((0, 1),), loops=True), bench.stage("a", 1)))


def test_a_body_runs_as_often_as_it_is_steered_to():
    bench = Bench()
    assert bench.submit("x", loop_on(bench)) == [e.Steer("x", 2)]
    for _ in range(3):
        bench.send(e.Steered("x", 2, 0))
        bench.finish("x")
        assert bench.finish("x") == [e.Steer("x", 2)]
    bench.send(e.Steered("x", 2, None))
    bench.finish("x")
    assert [each.step for each in bench.log if isinstance(each, e.StartJob)] == [0, 1, 0, 1, 0, 1, 3]
    assert bench.ends == {"x": None}


def test_loop_timeout_covers_the_loop_and_nothing_after_it():
    bench = Bench()
    for name in "runaway", "finite":
        bench.submit(name, loop_on(bench), loop_timeout=1)
    bench.send(e.Steered("finite", 2, None))
    bench.send(e.Steered("runaway", 2, 0))
    bench.wait(2)
    bench.finish("finite")
    assert isinstance(bench.ends["runaway"], DeadlineMissedError) and bench.ends["finite"] is None


def test_a_stranded_execution_starts_again_and_its_consumer_goes_on_waiting():
    bench = Bench()
    bench.submit("x", bench.chain("a", "b"), rescuable=True)
    bench.submit("consumer", bench.chain("a"), producers=("x",))
    bench.finish("x")
    assert bench.finish("x", error=LOST) == [e.Stranded("x", 1, LOST, e.Cause.FAULT)]
    bench.send(e.Rerouted("x", bench.chain("cpu")))
    assert bench.running == {"x"}
    bench.finish("x")
    assert (bench.ends, bench.running) == ({"x": None}, {"consumer"})


def test_a_stranded_execution_still_meets_its_deadline():
    bench = Bench()
    bench.submit("x", bench.chain("a"), rescuable=True, timeout=1)
    bench.finish("x", error=LOST)
    bench.wait(1)
    assert isinstance(bench.ends["x"], DeadlineMissedError)
    assert bench.send(e.Rerouted("x", bench.chain("b"))) == []
