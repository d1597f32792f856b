"""scripts/demo: how it sizes its load, how it scores, and that it runs."""

import io
import math
import time
import xml.etree.ElementTree as ElementTree

import pytest
from rich.console import Console

from demonstration import contest, load, picture
from demonstration.scoreboard import WITH_DEADLINES, Scoreboard, passages_a_second
from nnsched._loadtest.traffic import Outcome, Run


def calibrated(cores, slowness):
    """At a slowness of 1, the times are about those of a recent server."""
    return load.calibrate(
        cores,
        time_frame=lambda frame: slowness * (0.0005 + 1e-7 * math.prod(frame)),
        time_query=lambda passages: slowness * (0.001 + 0.013 * passages),
    )


@pytest.mark.parametrize("cores", [1, 2, 3, 8, 64])
@pytest.mark.parametrize("slowness", [0.2, 1, 3, 10])
def test_every_machine_is_pressed_about_as_hard(cores, slowness):
    sized = calibrated(cores, slowness)
    frames = sized.cameras * sized.frame_time / sized.frame_period
    one_query = sized.query_time / load.QUERY_PERIOD  # there is a whole number of them, and at least one
    queries = sized.queries * one_query
    assert sized.frame_period == load.FRAME_PERIOD
    assert sized.frame_time / sized.frame_period == pytest.approx(load.FRAME_SHARE, rel=0.1)
    assert (frames + queries) / cores == pytest.approx(load.DEADLINE_LOAD, abs=one_query / cores)


def test_camera_slows_down_where_the_smallest_frame_takes_too_long():
    sized = calibrated(2, 50)
    assert sized.frame_period > load.FRAME_PERIOD
    assert sized.frame_time / sized.frame_period == pytest.approx(load.FRAME_SHARE)


def test_streams_have_deadlines_and_no_priorities():
    streams = calibrated(2, 1).scenario().streams
    assert tuple(each.name for each in streams if each.timeout) == WITH_DEADLINES
    assert len({each.priority for each in streams}) == 1


def test_turns_shrink_after_a_slow_start():
    usual, short = (contest.turn_length_until(time.monotonic() + left) for left in (1000, 30))
    assert short < usual
    assert short * (1 + len(contest.PEERS)) < 30


def test_indexer_gets_no_credit_for_work_after_the_end():
    sized, outcomes = calibrated(2, 1), [Outcome(0.0, 1.5, None), Outcome(1.5, 0.6, None)]
    run = Run("any", 2.0, start=time.monotonic() - 3, outcomes={"indexer": outcomes})
    assert passages_a_second(run, sized) == sized.passages / 2


async def test_contenders_get_the_same_arrivals_and_are_all_shown():
    sized = load.Load(
        cores=2, cameras=1, frame=(64, 64), frame_time=0.001, frame_period=0.1, queries=2, passages=1, query_time=0.01
    )
    output = io.StringIO()
    with Scoreboard(sized, Console(file=output, force_terminal=True, force_interactive=True, width=80)) as board:
        await contest.hold(sized, board, turn_length=lambda: 0.3)
    board.print_results()

    names = ["nnsched", *contest.PEERS]
    assert [run.name for run in board.runs] == names
    for run in board.runs:
        assert not run.errors
        assert run.outcomes["indexer"]
        for stream in WITH_DEADLINES:
            own, first = (sorted(each.arrival for each in its.outcomes[stream]) for its in (run, board.runs[0]))
            assert own and own == pytest.approx(first, abs=1e-6)
    labels = [each.text for each in ElementTree.fromstring(picture.draw(sized, board.runs))]
    assert all(name in labels and name in output.getvalue() for name in names)
