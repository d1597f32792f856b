"""A miss names the models that held it up."""

import math

import pytest

from nnsched import Priority as P
from tests.scheduling.routes import Bench


@pytest.fixture
def bench():
    return Bench()


def test_a_refusal_names_what_would_have_gone_first(bench):
    camera, vad = bench.chain("cpu", model="camera"), bench.chain("other", model="vad")
    bench.teach(camera, 0.04, 0.04), bench.teach(vad, 0.001, 0.001)
    bench.submit("frame", camera, P.HIGH)
    bench.wait(0.009)
    bench.submit("chunk", vad, timeout=0.02)
    assert bench.ends["chunk"].behind == pytest.approx({"camera": 0.031})
    assert str(bench.ends["chunk"]).endswith("had 20.0 left; it was behind camera (31.0 ms)")


def test_a_wait_in_the_queue_is_charged_to_those_that_ran_there_meanwhile(bench):
    bench.submit("elsewhere", bench.chain("a", model="elsewhere"))
    bench.submit("first", high := bench.chain("cpu"), P.HIGH, name="first")
    bench.submit("other late", bench.chain("b", model="late"), timeout=99)
    bench.submit("still later", bench.chain("b", model="late"), timeout=99)
    bench.wait(0.25)
    bench.submit("late", bench.chain("other", model="late"), timeout=0.5)
    bench.submit("second", high, P.HIGH, name="second")
    bench.finish("first", after=0.125)
    bench.wait(0.375)
    assert list(bench.ends["late"].behind.items()) == [("second", 0.375), ("first", 0.125)]


@pytest.mark.parametrize(("loaded_after", "behind"), [(0.75, {"busy": 0.25}), (math.inf, {})])
def test_a_wait_for_a_load_is_charged_to_no_model(bench, loaded_after, behind):
    bench.submit("busy", bench.chain("cpu", model="busy"), P.HIGH)
    bench.submit("late", route := bench.chain("other", model="late"), timeout=1)
    route.loaded_at = bench.now + loaded_after
    bench.wait(1)
    assert bench.ends["late"].behind == pytest.approx(behind) and "had to be loaded" in str(bench.ends["late"])


def test_a_refusal_for_a_load_names_no_model(bench):
    camera, vad = bench.chain("cpu", model="camera"), bench.chain("other", model="vad")
    bench.teach(camera, 0.04, 0.04), bench.teach(vad, 0.001, 0.001)
    bench.submit("frame", camera, P.HIGH)
    vad.load_takes = 0.1
    bench.submit("chunk", vad, timeout=0.02)
    assert not bench.ends["chunk"].behind and "has to be loaded" in str(bench.ends["chunk"])


def test_a_pause_is_charged_and_its_own_running_is_not(bench):
    bench.submit("beside", bench.chain("cpu", model="beside", threads=1), P.HIGH)
    bench.submit("late", bench.chain("other", model="late", threads=1), timeout=1)
    bench.wait(0.25)
    bench.submit("urgent", bench.chain("cpu", model="urgent", threads=1), P.HIGH)
    bench.finish("urgent", after=0.5)
    bench.wait(0.25)
    assert (bench.ends["late"].phase, bench.ends["late"].behind) == ("running", {"beside": 0.25, "urgent": 0.25})


def test_its_own_model_can_be_the_culprit(bench):
    bench.submit("first", route := bench.chain("a"))
    bench.submit("late", route, timeout=1)
    bench.wait(1)
    assert str(bench.ends["late"]).endswith("it was behind other requests to m (1000.0 ms)")


def test_a_wait_for_producers_is_theirs(bench):
    bench.submit("quick", bench.chain("a", model="quick")), bench.submit("slow", bench.chain("b", model="slow"))
    bench.submit("late", bench.chain("cpu"), timeout=1, producers=("quick", "slow"))
    bench.finish("quick", after=0.25)
    bench.wait(0.75)
    assert bench.ends["late"].behind == {"slow": 0.75, "quick": 0.25}


def test_one_that_ran_alone_blames_nobody(bench):
    bench.submit("late", bench.chain("cpu"), timeout=1)
    bench.wait(1)
    assert bench.ends["late"].behind == {} and "behind" not in str(bench.ends["late"])
