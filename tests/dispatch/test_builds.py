"""An engine that builds in its first run of a size is left to finish, whatever becomes of that request."""

import pytest

import nnsched
from nnsched import Device, Fence, Gate
from nnsched._dispatch.builds import Build
from tests.api.test_outputs import DYNAMIC_CUSTOM
from tests.graphs import X


@pytest.fixture
async def building(monkeypatch):
    """A runtime whose only worker is in a build that nobody wants any more, and has been due to be killed twice."""
    monkeypatch.setattr("nnsched._scheduling.books.GRACE", 0.3)
    monkeypatch.setattr("nnsched._supervision.worker._SIGN_OF_LIFE", 1e-9)
    started, gate, looks, is_spared = Fence(), Gate(), [Fence(), Fence()], Build.is_spared
    pending = iter(looks)
    monkeypatch.setattr(Build, "is_spared", lambda *given: (next(pending, Fence()).signal(), is_spared(*given))[1])
    device = Device("scripted", act="build for each size", started=started, hold=gate, kind="gpu", level=5)
    async with nnsched.Runtime([device], cache_dir=None) as runtime:
        model = await runtime.compile(DYNAMIC_CUSTOM)
        first = model.submit(X)
        await started.wait()
        first.cancel()
        await looks[1].wait()
        yield runtime, model, gate


async def test_the_build_ends_once(building):
    runtime, model, gate = building
    gate.open()
    await model.run(X)
    gate.shut()
    assert (await model.run(X))["y"].tolist() == [-2, 4, -6, 8]
    assert runtime.stats()["devices"]["scripted"]["workers_lost"] == 0


async def test_one_that_never_ends_costs_the_worker_at_last(building):
    runtime, model, gate = building
    (job,) = runtime._client.connection._core.dispatcher.jobs._jobs.values()
    job.build._given_up_at = 0
    await job.host.process.gone.wait()
    gate.open()
    assert (await model.run(X))["y"].tolist() == [-2, 4, -6, 8]
