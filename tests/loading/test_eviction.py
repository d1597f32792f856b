"""Which models make room for another, at a moment that the test chooses."""

import math

import pytest

from nnsched import Priority
from nnsched._scheduling.eviction import Loaded, Place, Verdict, Want, choose

NOW, RELOAD = 1000.0, 0.05
TURN = 8 * RELOAD


def place(priority=Priority.MEDIUM, *, due=math.inf, waited=0.0):
    return Place(-priority, NOW + due, NOW - waited)


def loaded(*, size=10, idle=100.0, age=100.0, card=0, **others):
    usual = {"head": None, "priority": Priority.MEDIUM, "is_tight": False, "rate": 1, "reload": RELOAD}
    sizes = {None: size, "card": card}
    return Loaded(**usual | {"has_served": True} | others, sizes=sizes, loaded_at=NOW - age, last_use=NOW - idle)


def busy(priority=Priority.MEDIUM, *, due=math.inf, **others):
    return loaded(head=place(priority, due=due), priority=priority, idle=0, **others)


def chosen(*models, lacking=10, at=None, **want):
    sizes = lacking if isinstance(lacking, dict) else {None: lacking}
    return choose(Want(place=at or place(), reload=RELOAD, **want), sizes, list(models), NOW)


@pytest.mark.parametrize(
    "dearer",
    [{"rate": 5}, {"reload": 1.0}, {"priority": Priority.HIGH}, {"idle": 50}, {"idle": 0.5, "rate": 0.1}],
    ids=["used more", "slower to load", "more urgent", "used later", "in use"],
)
def test_the_cheapest_to_lose_goes(dearer):
    assert chosen(loaded(**dearer), loaded()) == [1]
    assert chosen(loaded(), loaded(**dearer)) == [0]


def test_no_more_go_than_it_takes():
    assert chosen(loaded(size=2, rate=0.01), loaded(size=20), loaded(size=20, rate=9), lacking=15) == [1]
    assert chosen(loaded(), loaded(rate=2), loaded(rate=3), lacking=15) == [0, 1]
    assert chosen(loaded(), lacking=15) is Verdict.NO_ROOM


def test_only_a_model_on_the_card_makes_room_there():
    assert chosen(loaded(), loaded(card=10, rate=9), lacking={"card": 5}) == [1]


def test_a_busy_model_has_its_turn_and_then_gives_way():
    assert chosen(busy(age=TURN / 2), at=place(waited=1)) is Verdict.WAIT
    assert chosen(busy(age=TURN * 2, has_served=False), at=place(waited=1)) is Verdict.WAIT
    assert chosen(busy(age=TURN * 2), at=place(waited=1)) == [0]


def test_a_caller_that_waits_for_each_result_does_not_lose_its_model_between_two():
    assert chosen(loaded(idle=0.001, age=TURN / 2)) is Verdict.WAIT
    assert chosen(loaded(idle=0.1, age=TURN / 2)) == [0]


def test_urgency_cuts_a_turn_short_and_the_lack_of_it_does_not():
    assert chosen(busy(age=0, has_served=False), at=place(Priority.HIGH)) == [0]
    assert chosen(busy(age=0.01), at=place(due=5)) == [0]
    assert chosen(busy(due=9, age=0.01), at=place(due=5)) is Verdict.WAIT
    assert chosen(busy(due=9, age=0.01), at=place(due=0.1)) == [0]
    assert chosen(busy(), at=place(Priority.LOW, waited=5)) is Verdict.WAIT
    assert chosen(busy(due=1), at=place(waited=5)) is Verdict.WAIT


def test_an_urgent_request_waits_for_no_job_if_an_idle_model_can_go():
    models = loaded(rate=100, idle=0.1), busy(Priority.LOW)
    assert chosen(*models) == [1]
    assert chosen(*models, at=place(Priority.HIGH)) == chosen(*models, at=place(due=1)) == [0]


def test_nothing_waits_for_good():
    assert chosen(busy(Priority.HIGH, due=0.03, is_tight=True), at=place(Priority.LOW, waited=11)) == [0]


def test_a_much_used_model_is_not_given_up_while_a_cheap_one_is_about_to_be_free():
    models = loaded(rate=100, idle=0.1), busy(age=0.01)
    assert chosen(*models) is Verdict.WAIT
    assert chosen(*models, at=place(waited=TURN * 2)) == [0]


def test_a_model_that_deadlines_need_is_the_last_resort():
    camera, assistant = loaded(is_tight=True, idle=0.02, rate=0.1), loaded(is_tight=True, idle=3600, rate=0.001)
    assert chosen(camera, assistant, loaded(rate=100)) == [2]
    assert chosen(camera, assistant, busy(age=0.01), at=place(waited=20)) is Verdict.WAIT
    assert chosen(camera, assistant) == [1]
    assert chosen(camera, at=place(waited=5)) is Verdict.WAIT
    assert chosen(camera, assistant, is_compile=True) is Verdict.NO_ROOM
