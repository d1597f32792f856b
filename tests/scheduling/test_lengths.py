"""Which requests of different lengths share a job."""

import pytest

from nnsched._scheduling.lengths import JobOverhead
from tests.scheduling.routes import Bench, Model
from tests.scheduling.test_batches import batches_after


@pytest.fixture
def bench():
    return Bench()


def padding(bench, padded=([(0, 1)],), max_rows=4):
    return Model("m", [bench.stage("a", max_rows=max_rows)], padded=padded)


def of_lengths(model, **lengths):
    return [(name, model, {"shapes": ((1, length),)}) for name, length in lengths.items()]


def teach(bench, model, *, overhead):
    """Each cell takes a millisecond."""
    for length in [10, 20, 30, 100] * 4:
        bench.teach(model, (overhead + length) / 1000, shapes=((1, length),))


def test_short_and_long_requests_form_batches_of_their_own(bench):
    requests = of_lengths(padding(bench), a=8, b=500, c=11, d=480, e=3, f=490, g=9, h=9)
    assert batches_after(bench, *requests) == ["acgh", "bdf", "e"]


@pytest.mark.parametrize(("overhead", "batches"), [(1, ["a", "b", "c", "d"]), (24, ["ac", "bd"]), (400, ["abcd"])])
def test_the_more_a_job_costs_the_more_padding_is_worth_it(bench, overhead, batches):
    teach(bench, model := padding(bench), overhead=overhead)
    assert batches_after(bench, *of_lengths(model, a=10, b=40, c=14, d=44)) == batches


def test_a_rare_length_keeps_its_turn(bench):
    model = padding(bench)
    for name, length in zip("abcdefghij", [8, 8, 900, *[8] * 7], strict=True):
        bench.submit(name, model, shapes=((1, length),))
    bench.finish("a")
    bench.finish("b")
    assert bench.running == {"c"}


@pytest.mark.parametrize(("timeout", "first"), [(0.5, "a"), (5, "ab")])
def test_a_longer_companion_makes_nobody_late(bench, timeout, first):
    """The batch takes 0.6 s. At the length of the first, two rows would take no more than 0.42."""
    teach(bench, model := padding(bench), overhead=200)
    bench.teach(model, 0.3, 0.3, shapes=((1, 100),))
    requests = [("a", model, {"shapes": ((1, 10),), "timeout": timeout}), *of_lengths(model, b=100)]
    assert batches_after(bench, *requests)[0] == first


def test_other_axes_must_still_agree(bench):
    model, shapes = padding(bench), {"a": (1, 5, 3), "b": (1, 5, 4), "c": (1, 6, 3)}
    assert batches_after(bench, *[(name, model, {"shapes": (shape,)}) for name, shape in shapes.items()]) == ["ac", "b"]


def test_padding_mends_no_request(bench):
    model = padding(bench, [[(0, 1), (1, 1)]])
    lengths = {"a": (5, 5), "b": (5, 6), "c": (0, 0), "d": (6, 6)}
    requests = [(name, model, {"shapes": ((1, ids), (1, mask))}) for name, (ids, mask) in lengths.items()]
    assert batches_after(bench, *requests) == ["ad", "b", "c"]


def test_a_tall_picture_and_a_wide_one_are_not_alike(bench):
    model, shapes = padding(bench, [[(0, 1)], [(0, 2)]]), {"a": (1, 8, 64), "b": (1, 64, 8), "c": (1, 8, 60)}
    assert batches_after(bench, *[(name, model, {"shapes": (shape,)}) for name, shape in shapes.items()]) == ["ac", "b"]


def test_one_slow_run_does_not_change_the_overhead():
    overhead = JobOverhead()
    for run, cells in enumerate([10, 20, 30, 100] * 8):
        overhead.add(cells, (24 + cells) / 1000 if run else 5.0)
    assert overhead.cells == pytest.approx(24, abs=1)
