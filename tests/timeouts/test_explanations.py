"""A miss says where its time went, and who held it up."""

import pickle
import re

import pytest
import structlog

import nnsched
from nnsched import DeadlineMissedError, Device, Fence
from tests.graphs import NEG, RELU, X
from tests.misses import miss_of
from tests.serving import OwnServer

pytestmark = pytest.mark.both_kinds


async def test_the_culprit_is_in_the_error_and_in_the_log():
    log = structlog.testing.CapturingLogger()
    async with nnsched.Runtime([Device("simulated", hold=Fence())], logger=log) as runtime:
        camera, vad = await runtime.compile(RELU, name="camera"), await runtime.compile(NEG, name="vad")
        camera.submit(X)
        missed = pickle.loads(pickle.dumps(await miss_of(lambda seconds: vad.run(X, timeout=seconds), 0.2)))
    assert re.match(r"a request to vad .* behind camera \(", str(missed))
    assert list(missed.behind) == list(log.calls[-1].kwargs["behind"]) == ["camera"]
    assert 0 < missed.behind["camera"] <= missed.timing.queued == missed.timing.total >= 0.2


async def test_the_timing_has_the_step_that_was_cut_short(held):
    _, _, model = held
    missed = await miss_of(lambda seconds: model.run(X, timeout=seconds))
    assert [step.device for step in missed.timing.steps] == ["held"]
    assert missed.timing.on_device > 0 and not missed.behind


async def test_the_timing_has_the_wait_for_a_fence(held):
    _, _, model = held
    missed = await miss_of(lambda seconds: model.run(X, timeout=seconds, wait_for=[Fence()]))
    assert missed.timing.fenced > 0 == missed.timing.on_device


async def test_a_wait_for_room_is_behind_its_own_model(held, monkeypatch):
    model = await held[0].compile(RELU, max_queued=1)
    # It waits only behind earlier deadlines. So it misses there only if their ends are late to be heard of.
    model.submit(X)
    OwnServer.let_all_catch_up()  # so that it has started, and left its place
    monkeypatch.setattr("nnsched._api.requests.queue_limit.QueueLimit.give_back", lambda *given: None)
    model.submit(X, timeout=0.2)
    with pytest.raises(DeadlineMissedError, match="waiting for room") as caught:
        await model.run(X, timeout=0.21)
    assert (caught.value.phase, caught.value.behind) == ("queued", {model.name: caught.value.timing.total})
    await model.aclose()
