"""Who runs when, on real processes."""

import asyncio
import time

import pytest

import nnsched
from nnsched import Device, Fence, Priority, ResourceExhaustedError, SupersededError
from tests.graphs import CHAIN, NEG, RELU, RELU_OF_X, X, layout, parse

pytestmark = pytest.mark.both_kinds


async def order_of(**executions):
    starts = {name: (await execution).timing.steps[0].start for name, execution in executions.items()}
    return sorted(starts, key=starts.get)


async def test_priority_then_deadline_then_arrival_across_models(held):
    runtime, gate, model = held
    urgent_model = await runtime.compile(RELU, priority=Priority.HIGH)
    model.submit(X)
    executions = {
        "low": model.submit(X, priority=Priority.LOW, timeout=100),
        "first": model.submit(X),
        "second": model.submit(X),
        "later": model.submit(X, timeout=200),
        "sooner": model.submit(X, timeout=100),
        "high": urgent_model.submit(X),
    }
    gate.open()
    assert await order_of(**executions) == ["high", "sooner", "later", "first", "second", "low"]


@pytest.mark.parametrize("link", ["output", "fence", "merged fence"])
async def test_priority_is_lent(held, link):
    _, gate, model = held
    model.submit(X)
    medium, low = model.submit(X), model.submit(X, priority=Priority.LOW)
    (done := Fence()).signal()
    inputs = {"x": low["y"]} if link == "output" else X
    fences = {"output": [], "fence": [low.fence], "merged fence": [Fence.merge(Fence.merge(low.fence), done)]}[link]
    high = model.submit(inputs, wait_for=fences, priority=Priority.HIGH)
    gate.open()
    assert await order_of(medium=medium, low=low, high=high) == ["low", "high", "medium"]


async def test_independent_steps_of_one_request_overlap():
    a_started, b_started = Fence(), Fence()
    # Each device goes on only once the other has started.
    a = Device("scripted", name="a", act="stall, then write", started=a_started, hold=b_started, kind="other")
    b = Device("scripted", name="b", act="stall, then write", started=b_started, hold=a_started, kind="other")
    text = "(float[4] x) => (float[4] y, float[4] z) { y = com.example.Double(x)  z = com.example.Double(x) }"
    async with nnsched.Runtime([a, b]) as runtime:
        model = await runtime.compile(parse(text, domains=', "com.example": 1'), placement=lambda op: "ab"[op.index])
        one, other = (await model.run(X, timeout=60)).timing.steps
    assert max(one.start, other.start) < min(one.end, other.end)


async def test_requests_pipeline_through_the_devices(held):
    runtime, gate, _ = held
    model = await runtime.compile(parse("(float[N] x) => (float[N] y) { a = Neg(x)  y = Relu(a) }"))
    assert layout(model) == [("onnxruntime", ["Neg"]), ("held", ["Relu"])]
    first, second = model.submit(X), model.submit(X)
    await (await runtime.compile(NEG)).run(X)  # behind both on the first device
    gate.open()
    assert (await second).timing.steps[0].end < (await first).timing.steps[1].end


async def test_a_busy_device_still_compiles(held):
    runtime, gate, model = held
    running = model.submit(X)
    other = await runtime.compile(CHAIN)
    gate.open()
    assert (await running)["y"].tolist() == (-(await other.run(X))["y"]).tolist()


async def test_the_queue_is_bounded_for_each_priority(held):
    runtime, gate, _ = held
    model = await runtime.compile(RELU, max_queued=2)
    accepted = [model.submit(X, deadline=due) for due in [time.monotonic() + 100] * 3]  # the first is running
    with pytest.raises(ResourceExhaustedError, match="2 requests waiting at priority MEDIUM") as caught:
        model.submit(X)
    assert caught.value.transient
    accepted.append(model.submit(X, priority=Priority.HIGH))
    patient = [asyncio.create_task(model.run(X)) for _ in range(10)]
    await asyncio.sleep(0)
    patient.pop(0).cancel()
    gate.open()
    assert [result["y"].tolist() for result in await asyncio.gather(*accepted, *patient)] == [RELU_OF_X] * 13


async def test_callers_that_wait_for_room_keep_the_schedulers_order(held):
    runtime, gate, _ = held
    model = await runtime.compile(RELU, max_queued=2)
    timeouts = {"running": None, "bulk 1": None, "bulk 2": None, "bulk 3": None, "later": 95, "soon": 80}
    tasks = {name: asyncio.create_task(model.run(X, timeout=timeout)) for name, timeout in timeouts.items()}
    await asyncio.sleep(0)
    gate.open()
    assert await order_of(**tasks) == ["running", "soon", "later", "bulk 1", "bulk 2", "bulk 3"]


async def test_however_their_deadlines_lie_few_callers_pass_the_bound_and_one_with_none_is_among_them(held):
    runtime, gate, _ = held
    model = await runtime.compile(RELU, max_queued=2)
    tasks = [asyncio.create_task(model.run(X, timeout=timeout)) for timeout in (*range(99, 80, -1), None, None)]
    await asyncio.sleep(0)
    assert 2 * 2 + 1 <= runtime.stats()["models"][model.name]["active"] <= 2 * 2 + 2  # with the one that is running
    gate.open()
    await asyncio.gather(*tasks)


async def test_a_newer_frame_supersedes_one_that_has_not_started(held):
    runtime, gate, _ = held
    model = await runtime.compile(RELU, max_queued=2)
    running, stale = model.submit(X, supersede="front"), model.submit(X, supersede="front")
    back = model.submit(X, supersede="back")
    fresh = model.submit(X, supersede="front")
    gate.open()
    with pytest.raises(SupersededError):
        await stale
    assert await order_of(running=running, back=back, fresh=fresh) == ["running", "fresh", "back"]
