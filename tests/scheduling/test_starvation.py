"""Work that gets no cores for a second gets its share, and makes nobody late."""

import collections
import itertools
import math

import pytest

from nnsched import ExecutionCancelledError
from nnsched import Priority as P
from tests.scheduling import named as e
from tests.scheduling.routes import Bench

HELPER = 100


class Traffic(Bench):
    """Plays streams of requests, whose jobs end when they have run for their length."""

    def __init__(self, min_share=0.05):
        super().__init__(min_share)
        self.ran, self.first_ran, self.missed = collections.Counter(), {}, collections.Counter()
        self._streams, self._coming, self._left, self._serials = {}, [], {}, itertools.count()

    def stream(self, name, route, length, priority, *, every=None, callers=2, gap=0, timeout=math.inf):
        """Requests come `every` so many seconds, or else from callers who each wait `gap` after a result."""
        self.teach(route, length, length)
        self._streams[name] = route, length, priority, every, gap, timeout
        self._coming += [(self.now, name)] * (1 if every else callers)

    def play(self, seconds):
        start = self.now
        while self.now < start + seconds:
            running = sorted(self.running)
            ends = [self.now + self._left[each] for each in running]
            moment = max(self.now, min([*ends, *(when for when, _ in self._coming), self.scheduler.next_deadline]))
            for name in [each[0] for each in running] + ["helper"] * (HELPER not in self.paused):
                self.ran[name] += (moment - self.now) / seconds
                if moment > self.now:
                    self.first_ran.setdefault(name, self.now - start)
            for each in running:
                self._left[each] -= moment - self.now
            self.now = moment
            if moment in ends:
                self.finish(running[ends.index(moment)])
            elif self._coming and min(self._coming)[0] <= moment:
                self._arrive()
            else:
                self.wait(0)
            self._take_ends()

    def _arrive(self):
        self._coming.remove(first := min(self._coming))
        route, length, priority, every, _, timeout = self._streams[name := first[1]]
        self._left[request := (name, next(self._serials))] = length
        self._coming += [(self.now + every, name)] if every else []
        self.submit(request, route, priority, timeout=timeout)

    def _take_ends(self):
        while self.ends:
            request, error = self.ends.popitem()
            if request[0] in self._streams:
                _, _, _, every, gap, _ = self._streams[name := request[0]]
                self.missed[name] += error is not None
                self._coming += [] if every else [(self.now + gap, name)]


HIGH, LOW = {"model": "high"}, {"model": "low"}


@pytest.mark.parametrize("share", [0.05, 0.25])
@pytest.mark.parametrize(
    "urgent", [{}, {"callers": 1, "gap": 0.0002}, {"timeout": 1}], ids=["queued", "with gaps", "with slack"]
)
def test_starved_work_gets_its_share_and_no_more(share, urgent):
    traffic = Traffic(share)
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH, **urgent)
    traffic.stream("low", traffic.chain("other", **LOW), 0.2, P.LOW)
    traffic.play(60)
    assert 0.95 * share < traffic.ran["low"] < 1.05 * share + 2 * urgent.get("gap", 0) / 0.01
    assert not traffic.missed["high"]


def test_it_waits_a_second_first():
    traffic = Traffic()
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH)
    traffic.stream("low", traffic.chain("other", **LOW), 0.2, P.LOW)
    traffic.play(2)
    assert traffic.first_ran["low"] == pytest.approx(1, abs=0.001)


def test_with_no_share_priority_is_strict():
    traffic = Traffic(0)
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH)
    traffic.stream("low", traffic.chain("other", **LOW), 0.2, P.LOW)
    traffic.play(10)
    assert traffic.ran["low"] == 0


def test_those_that_starve_divide_the_share():
    traffic = Traffic(0.1)
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH)
    traffic.stream("medium", traffic.chain("cpu", model="medium"), 0.2, P.MEDIUM)
    traffic.stream("low", traffic.chain("other", **LOW), 0.2, P.LOW)
    traffic.play(60)
    assert [traffic.ran["medium"], traffic.ran["low"]] == pytest.approx([0.05, 0.05], rel=0.05)


def test_requests_with_no_deadline_get_theirs_behind_those_of_their_own_model_with_one():
    traffic = Traffic()
    route = traffic.chain("cpu")
    traffic.stream("timed", route, 0.01, P.MEDIUM, timeout=1, callers=4)
    traffic.stream("bulk", route, 0.01, P.MEDIUM)
    traffic.play(60)
    assert traffic.ran["bulk"] == pytest.approx(0.05, rel=0.05)


def test_a_camera_loses_no_time_to_it():
    traffic = Traffic()
    traffic.workers("third", 10)
    traffic.stream("camera", traffic.chain("third", model="camera"), 0.02, P.HIGH, every=0.033, timeout=0.0201)
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH)
    traffic.stream("low", traffic.chain("other", **LOW), 0.2, P.LOW)
    traffic.play(60)
    assert traffic.missed["camera"] == 0 and traffic.ran["low"] == pytest.approx(0.05, rel=0.05)


def test_deadlines_that_leave_no_slack_leave_no_share():
    traffic = Traffic()
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH, timeout=0.021)
    traffic.stream("low", traffic.chain("other", **LOW), 0.2, P.LOW)
    traffic.play(10)
    assert (traffic.missed["high"], traffic.ran["low"]) == (0, 0)


@pytest.mark.parametrize(("timeout", "share"), [(math.inf, 0.05), (1000, 0)])
def test_other_hardware_gives_whole_jobs_unless_it_has_deadlines_to_keep(timeout, share):
    traffic = Traffic()
    traffic.stream("high", traffic.chain("a", **HIGH), 0.01, P.HIGH, timeout=timeout)
    traffic.stream("low", traffic.chain("a", **LOW), 0.1, P.LOW)
    traffic.play(100)
    assert traffic.ran["low"] == pytest.approx(share, rel=0.05)


def test_it_never_takes_the_worker_that_urgent_work_needs():
    bench = Bench(0.05)
    bench.workers("cpu", 2, can_grow=True)
    route = bench.chain("cpu")
    for name, priority in enumerate([P.HIGH, P.HIGH, P.HIGH, P.LOW]):
        bench.submit(name, route, priority)
    assert bench.wait(1) == [e.NeedWorker("cpu", P.LOW, can_wait=True)]
    bench.finish(0)
    assert bench.running == {1}
    bench.workers("cpu", 2, 3)
    assert bench.running == {3}


@pytest.mark.parametrize("urgent", [{}, {"every": 0.005, "timeout": 0.025}], ids=["saturated", "overloaded"])
def test_an_errand_gets_its_share_as_one_thread_of_three(urgent):
    traffic = Traffic()
    traffic.stream("high", traffic.chain("cpu", **HIGH), 0.01, P.HIGH, **urgent)
    traffic.send(e.ErrandStarted(0, HELPER, can_wait=True))
    traffic.play(60)
    assert 2 * 0.05 < traffic.ran["helper"] < 3.1 * 0.05


def test_a_slice_ends_with_the_request_that_it_was_for():
    bench = Bench(0.05)
    high, low = bench.chain("a", **HIGH), bench.chain("a", **LOW)
    bench.submit("endless", high, P.HIGH), bench.submit("gone", low, P.LOW)
    bench.wait(2)
    bench.send(e.Stopped("gone", ExecutionCancelledError()))
    bench.wait(2)
    bench.submit("low", low, P.LOW), bench.submit("high", high, P.HIGH)
    bench.finish("endless")
    assert bench.running == {"high"}
