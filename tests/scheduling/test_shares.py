"""Programs get equal time among requests of equal priority with no deadline."""

import pytest

from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench
from tests.scheduling.test_starvation import Traffic


class Programs(Traffic):
    """Each stream is a program, and goes by its number."""

    def submit(self, name, route, *arguments, **options):
        program = name[0] if isinstance(name, tuple) else 0
        return super().submit(name, route, *arguments, **options, program=program, name=f"model of {program}")


@pytest.mark.parametrize("is_one_model", [False, True])
@pytest.mark.parametrize("lengths", [(0.01, 0.01), (0.4, 0.005), (0.005, 0.4), (0.03, 0.002)])
@pytest.mark.parametrize(("callers", "gap"), [(1, 0.0002), (3, 0)])
def test_time_is_equal_however_long_and_many_the_requests(is_one_model, lengths, callers, gap):
    programs = Programs()
    route = programs.chain("cpu")
    programs.stream(1, route, lengths[0], P.MEDIUM, callers=50)
    programs.stream(
        2, route if is_one_model else programs.chain("other"), lengths[1], P.MEDIUM, callers=callers, gap=gap
    )
    programs.play(20)
    assert [programs.ran[1], programs.ran[2]] == pytest.approx([0.5, 0.5], abs=0.03)


def test_a_device_that_cannot_pause_is_shared_too():
    programs = Programs()
    route = programs.chain("a")
    for program, length in (1, 0.3), (2, 0.01), (3, 0.05):
        programs.stream(program, route, length, P.LOW, callers=10)
    programs.play(20)
    assert [programs.ran[each] for each in (1, 2, 3)] == pytest.approx([1 / 3] * 3, abs=0.03)


def test_time_that_was_not_asked_for_is_not_saved_up():
    programs = Programs()
    programs.stream(1, programs.chain("cpu"), 0.01, P.MEDIUM)
    programs.stream(2, programs.chain("other"), 0.01, P.MEDIUM, callers=1, gap=1)
    programs.play(10)
    programs.stream(2, programs.chain("other"), 0.01, P.MEDIUM)
    programs.ran.clear()
    programs.play(1)
    assert programs.ran[1] > 0.4


def test_short_jobs_are_not_paused_for_it():
    programs = Programs()
    programs.stream(1, programs.chain("cpu"), 0.02, P.MEDIUM, callers=5)
    programs.stream(2, programs.chain("other"), 0.03, P.MEDIUM, callers=5)
    programs.play(1)
    programs.log.clear()
    programs.play(5)
    assert len(programs.log) > 300 and not any(isinstance(command, e.Pause) for command in programs.log)


def test_priorities_and_deadlines_come_first_and_a_miss_names_the_other_programs_model():
    programs = Programs(min_share=0)
    route = programs.chain("cpu")
    programs.submit((1, "urgent"), route, P.HIGH)
    programs.submit((2, "timed"), route, timeout=1)
    programs.submit((3, "plain"), route)
    programs.wait(0.9)
    assert programs.running == {(1, "urgent")}
    programs.wait(0.1)
    missed = programs.ends[2, "timed"]
    assert str(missed).startswith("a request to model of 2 ") and missed.behind == {"model of 1": 1}


def test_a_programs_models_divide_its_share():
    traffic = Traffic()
    streams = {"one": 1, "many 1": 2, "many 2": 2, "many 3": 2}
    submit = traffic.submit
    traffic.submit = lambda name, *rest, **options: submit(name, *rest, **options, program=streams.get(name[0], 0))
    for number, name in enumerate(streams):
        traffic.workers(name, 20 + number)
        traffic.stream(name, traffic.chain(name), 0.01 * (1 + number), P.MEDIUM, callers=5)
    traffic.play(30)
    assert [traffic.ran[name] for name in streams] == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.03)


def test_a_light_stream_goes_before_a_saturating_one():
    bench = Bench()
    bulk, light = bench.chain("cpu"), bench.chain("other")
    for name in range(9):
        bench.submit(name, bulk)
    for name in "abc":
        bench.wait(1)
        bench.submit(name, light)
        assert bench.running == {name}
        bench.finish(name, 0.01)


def test_one_programs_slow_requests_get_none_of_anothers_refused():
    bench = Bench()
    bench.teach(model := bench.chain("cpu"), *[1] * 20, program=1)
    bench.submit("slow", model, timeout=0.05, program=1), bench.submit("quick", model, timeout=0.05, program=2)
    assert bench.running == {"quick"} and bench.ends["slow"].phase == "refused"
