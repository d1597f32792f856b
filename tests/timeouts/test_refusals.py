import time

import pytest

import nnsched
from tests.graphs import RELU, X
from tests.misses import verdict_on

pytestmark = pytest.mark.both_kinds

DELAY = 0.1


async def test_a_hopeless_request_takes_no_device_time():
    (gate := nnsched.Gate()).open()
    async with nnsched.Runtime([nnsched.Device("simulated", delay=DELAY, hold=gate)]) as runtime:
        model = await runtime.compile(RELU)
        await model.run(X), await model.run(X)
        gate.shut()  # or more jobs would start while the queue is filled
        never = await verdict_on(lambda: model.run(X, timeout=DELAY / 2))
        for _ in range(200):
            model.submit(X, priority=nnsched.Priority.HIGH)
        not_now = await verdict_on(lambda: model.run(X, timeout=100 * DELAY))
        assert runtime.stats()["devices"]["simulated"]["jobs"] == 3
    assert "takes at least" in str(never) and "would take about" in str(not_now)
    assert [(each.phase, each.transient) for each in (never, not_now)] == [("refused", False), ("refused", True)]


async def test_what_is_left_of_a_shared_deadline_makes_no_miss_permanent():
    async with nnsched.Runtime([nnsched.Device("simulated", delay=DELAY)]) as runtime:
        model = await runtime.compile(RELU)
        for left in DELAY / 2, DELAY / 2, DELAY / 2, -1:  # it misses while running, and later is refused
            with pytest.raises(nnsched.DeadlineMissedError) as caught:
                await model.run(X, deadline=time.monotonic() + left)
            assert caught.value.transient
            await model.run(X)
        with nnsched.defaults(timeout=DELAY / 2), pytest.raises(nnsched.DeadlineMissedError) as caught:
            await model.run(X)
        assert caught.value.transient


async def test_a_chain_whose_first_part_misses_has_missed(runtime):
    model = await runtime.compile(RELU)
    first = model.submit(X, wait_for=[nnsched.Fence()], timeout=0.5)
    last = model.submit({"x": model.submit({"x": first["y"]})["y"]})
    for waiting in last, first.fence.wait():
        with pytest.raises(nnsched.DeadlineMissedError) as caught:
            await waiting
        assert isinstance(caught.value, nnsched.DependencyError) and caught.value.__cause__
        assert (caught.value.phase, caught.value.transient) == ("fenced", True)
    with pytest.raises(nnsched.DeadlineMissedError):
        await model.run({"x": first["y"]})
    assert runtime.stats()["models"][model.name]["missed_by_phase"]["fenced"] == 4
