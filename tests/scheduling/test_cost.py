"""What an event costs, counted in calls so that the machine's speed plays no part."""

import math
import random
import sys

import pytest

from nnsched import Priority as P
from nnsched._scheduling.promises import Promises
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


class Counting(Bench):
    calls = 0

    def send(self, event):
        handle = self.scheduler.real.handle

        def count(frame, what, _):
            self.calls += what == "call"

        def counted(*arguments):
            sys.setprofile(count)
            try:
                return handle(*arguments)
            finally:
                sys.setprofile(None)

        self.scheduler.real.handle = counted
        try:
            return super().send(event)
        finally:
            del self.scheduler.real.handle


def calls_for_a_request(jobs, *, spare_cores, queued=0):
    """With a deadline, while so many jobs of as many models are under way."""
    bench = Counting(cores=jobs + spare_cores)
    for number in range(jobs):
        other = bench.flexible(str(number), [1])
        for name in range(1 + queued):
            bench.submit((number, name), other, timeout=math.inf if number % 2 else 1000 + name)
    model = bench.flexible("m", [1])
    for name in range(120):
        bench.calls = 0 if name == 20 else bench.calls
        bench.submit(name, model, timeout=0.1)
        bench.finish(name, 0.001)
    return bench.calls / 100


@pytest.mark.parametrize(("spare_cores", "most"), [(1, 80), (0, 100)], ids=["on a free core", "pausing one"])
def test_a_request_costs_about_the_same_beside_64_jobs_as_beside_2(spare_cores, most):
    few, many = (calls_for_a_request(jobs, spare_cores=spare_cores) for jobs in (2, 64))
    assert few <= most and many <= 1.5 * few


def test_and_beside_long_queues():
    assert calls_for_a_request(2, spare_cores=0, queued=3000) <= 1.2 * calls_for_a_request(2, spare_cores=0, queued=30)


def calls_for_each(count, submit):
    bench = Counting()
    submit(bench, count)
    while bench.jobs or bench.scheduler.next_deadline < math.inf:
        bench.finish(next(iter(bench.running)), 0.0001) if bench.jobs else bench.wait(
            bench.scheduler.next_deadline - bench.now
        )
    return bench.calls / count


def of_many_lengths(bench, count):
    model = bench.chain("a", max_rows=16)
    for name in range(count):
        bench.submit(name, model, timeout=100, shapes=((1, 1 + name % 20),))


def with_padding(bench, count):
    model = bench.chain("a", max_rows=16)
    model.padded = [[(0, 1)]]
    for name in range(count):
        bench.submit(name, model, timeout=100, shapes=((1, 1 + name * 37 % 500),))


def in_a_chain(bench, count):
    model = bench.chain("cpu")
    for name in range(count):
        bench.submit(name, model, timeout=100 + name, producers=(name - 1,) * bool(name))


def expiring_behind_one_producer(bench, count):
    model = bench.chain("cpu")
    bench.submit("producer", model, fences=1, timeout=100)
    for name in range(count):
        bench.submit(name, model, timeout=1 + name / count, producers=("producer",))


@pytest.mark.parametrize("submit", [of_many_lengths, with_padding, in_a_chain, expiring_behind_one_producer])
def test_ten_times_the_requests_cost_no_more_each(submit):
    assert calls_for_each(2000, submit) <= 1.3 * calls_for_each(200, submit)


def test_a_mass_expiry_is_spread_over_turns_and_holds_up_no_other_model():
    bench = Bench()
    flood, other = bench.chain("cpu"), bench.chain("a")
    for name in range(1000):
        bench.submit(name, flood, P.LOW, timeout=1)
    bench.submit("neighbour", other, timeout=1.001, fences=1)
    bench.wait(2)
    assert "neighbour" in bench.ends and len(bench.ends) < 50
    bench.finish(0, error=TimeoutError())
    while bench.scheduler.next_deadline <= bench.now:
        assert not any(isinstance(command, e.StartJob) for command in bench.wait(0))
    assert len(bench.ends) == 1001 and all(bench.ends.values())


@pytest.mark.parametrize("spread", [0.1, 100, 1e7])
def test_the_promises_agree_with_a_plain_list(spread):
    pick, promises, listed = random.Random(0), Promises(), []
    for _ in range(300):
        if listed and pick.random() < 0.3:
            deadline, work = listed.pop(pick.randrange(len(listed)))
            promises.add(deadline, -work)
        else:
            listed.append((round(pick.uniform(5, 5 + spread) * 1024) / 1024, pick.randrange(1, 50_000)))
            promises.add(*listed[-1])
        asked = round(pick.uniform(5, 5 + spread) * 1024) / 1024
        due_by = {each: sum(work for its, work in listed if its <= each) / 1e6 for each in [asked, *dict(listed)]}
        assert promises.due_by(asked) == pytest.approx(due_by[asked])
        slack = min(
            [deadline - 4 - due_by[deadline] / 2 for deadline, _ in listed if deadline < asked], default=math.inf
        )
        assert promises.least_slack(4, 2, before=asked, enough=math.inf) == pytest.approx(slack)
