"""How long a request may wait, and behind how many of another client's."""

import asyncio
from unittest import mock

import pytest

from nnsched import Priority
from nnsched._connection.remote.joined import JoinedServer
from nnsched._serve.inference.exchange import RefusedError, Status
from tests.graphs import RELU, RELU_OF_X, X
from tests.inference.direct import Direct, connection

pytestmark = pytest.mark.both_kinds
ANSWER = {"y": RELU_OF_X}


@pytest.fixture
async def gated(gated_runtime, tmp_path, request):
    """Its model's jobs start on an idle device, and wait there for the gate."""
    runtime, gate = gated_runtime
    served = await (direct := Direct(runtime, tmp_path)).load(RELU, getattr(request, "param", ""))
    gate.open()
    await direct.infer(X)
    gate.shut()
    yield direct, gate
    await served.model.aclose()


def never_blocking():
    return mock.patch.object(JoinedServer, "ask", side_effect=AssertionError("it has blocked the loop"))


async def status(call):
    with pytest.raises(RefusedError) as raised:
        await call
    return raised.value.status


async def test_a_timeout_refuses_what_has_not_started_and_spares_what_has(gated):
    direct, gate = gated
    running = asyncio.create_task(direct.infer(X, timeout=1))
    await asyncio.sleep(0)
    # The one refusal is a fence for the other's timeout, which is due sooner.
    with never_blocking():
        assert await status(direct.infer(X, timeout=20_000)) is Status.UNAVAILABLE
    gate.open()
    assert await running == ANSWER


@pytest.mark.parametrize("gated", ["dynamic_batching { default_queue_policy { max_queue_size: 2 } }"], indirect=True)
async def test_a_full_queue_counts_only_what_has_not_started(gated):
    direct, gate = gated
    calls = [asyncio.create_task(direct.infer(X)) for _ in range(20)]
    with never_blocking():
        assert {await status(call) for call in calls[3:]} == {Status.UNAVAILABLE}
    gate.open()
    assert await asyncio.gather(*calls[:3]) == [ANSWER] * 3


async def test_a_deadline_stops_even_what_has_started(gated):
    direct, _ = gated
    assert await status(direct.infer(X, deadline_us=20_000)) is Status.DEADLINE_EXCEEDED


async def test_a_flood_waits_behind_itself_and_keeps_its_limits_there(gated):
    direct, gate = gated
    order, (use,) = [], direct.service.inferences._uses.values()
    use.places[Priority.MEDIUM, False].capacity = 6

    async def infer(name, **options):
        assert await direct.infer(X, **options) == ANSWER
        order.append(name)

    calls = [asyncio.create_task(infer("flood")) for _ in range(20)]
    calls.append(asyncio.create_task(infer("neighbour", connection=connection())))
    await asyncio.sleep(0)
    assert await status(direct.infer(X, timeout=1000)) is Status.UNAVAILABLE
    with use.places[Priority.MEDIUM, True].claim(direct.connection, 48):
        assert await status(direct.infer(X, deadline_us=1000)) is Status.DEADLINE_EXCEEDED
    gate.open()
    await asyncio.gather(*calls)
    assert order.index("neighbour") == 2
