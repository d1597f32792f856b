"""Each way to end a request, in each phase. The device is held, so no outcome depends on how fast anything is."""

import asyncio
import re
import time

import pytest

import nnsched
from nnsched import (
    ClosedError,
    DeadlineMissedError,
    DependencyError,
    Device,
    ExecutionCancelledError,
    Fence,
    Gate,
)
from tests.graphs import RELU, RELU_OF_X, X, parse
from tests.misses import miss_of

pytestmark = pytest.mark.both_kinds

PHASES = ["fenced", "queued", "running"]


def enter(model, phase, fences=(), **options):
    """A request that stays in this phase for as long as the device is held."""
    if phase == "queued":
        model.submit(X)
    return model.submit(X, wait_for=[*fences, Fence()] if phase == "fenced" else fences, **options)


async def assert_still_works(gate, model):
    gate.open()
    assert (await model.run(X))["y"].tolist() == RELU_OF_X


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("cause", ["timeout", "deadline", "timeout before deadline", "deadline before timeout"])
async def test_a_deadline_passes(held, phase, cause):
    _, gate, model = held
    due = None

    def request(seconds):
        nonlocal due
        due = time.monotonic() + seconds
        options = {
            "timeout": {"timeout": seconds},
            "deadline": {"deadline": due},
            "timeout before deadline": {"timeout": seconds, "deadline": due + 1000},
            "deadline before timeout": {"timeout": 1000, "deadline": due},
        }
        return enter(model, phase, **options[cause])

    missed = await miss_of(request)
    assert time.monotonic() >= due and re.search(f"model 'test' missed its deadline .* while {phase}", str(missed))
    is_hopeless = phase == "running" and not cause.startswith("deadline")  # a moment may be what a chain has left
    assert (missed.phase, missed.transient) == (phase, not is_hopeless)
    assert isinstance(missed, TimeoutError)
    await assert_still_works(gate, model)


@pytest.mark.parametrize("phase", PHASES)
async def test_timeout_after_fence(held, phase):
    _, gate, model = held
    due = None

    async def request(seconds):
        nonlocal due
        fence = Fence()
        # While one of its fences is pending, only a plain deadline can end it.
        deadline = time.monotonic() + (4 * seconds if phase == "fenced" else 1000)
        execution = enter(model, phase, [fence], timeout_after_fence=seconds, deadline=deadline)
        # Twice its allowance passes, and does not count.
        with pytest.raises(DeadlineMissedError):
            await enter(model, "fenced", timeout=2 * seconds)
        due = deadline if phase == "fenced" else time.monotonic() + seconds
        fence.signal()
        await execution

    assert (await miss_of(request)).phase == phase
    assert time.monotonic() >= due
    await assert_still_works(gate, model)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"deadline": -1.0}])
async def test_a_deadline_in_the_past_is_refused(held, options):
    _, _, model = held
    with pytest.raises(DeadlineMissedError) as caught:
        await model.submit(X, **options)
    assert (caught.value.phase, caught.value.transient) == ("refused", False)


@pytest.mark.parametrize("phase", PHASES)
async def test_cancel(held, phase):
    _, gate, model = held
    execution = enter(model, phase)
    execution.cancel()
    execution.cancel()
    for _ in range(2):
        with pytest.raises(ExecutionCancelledError):
            await execution
    await assert_still_works(gate, model)


@pytest.mark.parametrize("phase", PHASES)
async def test_cancelling_the_task_that_awaits(held, phase):
    _, gate, model = held
    execution = enter(model, phase)
    task = asyncio.ensure_future(execution)
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(ExecutionCancelledError):
        await execution
    await assert_still_works(gate, model)


async def test_asyncio_timeout_around_run_frees_the_queue(held):
    runtime, gate, _ = held
    model = await runtime.compile(RELU, max_queued=1)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await model.run(X, wait_for=[Fence()])
    execution = model.submit(X)
    gate.open()
    assert (await execution)["y"].tolist() == RELU_OF_X


@pytest.mark.parametrize("phase", PHASES)
async def test_closing_the_model(held, phase):
    runtime, gate, other = held
    model = await runtime.compile(RELU)
    execution = enter(model, phase)
    dependent = other.submit({"x": execution["y"]})
    await model.aclose()
    with pytest.raises(ClosedError, match=r"model 'test' #\d+ is closed"):
        await execution
    with pytest.raises(DependencyError):
        await dependent
    with pytest.raises(ClosedError):
        model.submit(X)
    await assert_still_works(gate, other)


@pytest.mark.parametrize("phase", PHASES)
async def test_closing_the_runtime(phase):
    async with nnsched.Runtime([Device("simulated", hold=Gate())]) as runtime:
        model = await runtime.compile(RELU)
        execution = enter(model, phase)
    with pytest.raises(ClosedError, match="the runtime is closed"):
        await execution
    with pytest.raises(ClosedError):
        await model.run(X)


async def test_closing_reaches_callers_that_wait_for_room(held):
    runtime, _, _ = held
    model = await runtime.compile(RELU, max_queued=1)
    callers = asyncio.gather(*(model.run(X) for _ in range(5)), return_exceptions=True)
    await asyncio.sleep(0)
    await model.aclose()
    assert [type(outcome) for outcome in await callers] == [ClosedError] * 5


async def test_cancel_after_the_end_changes_nothing(held):
    _, gate, model = held
    gate.open()
    result = await (execution := model.submit(X))
    execution.cancel()
    assert await execution is result


@pytest.mark.parametrize(("engine", "heeds_abort"), [("onnxruntime", True), ("openvino", False)])
async def test_a_runaway_loop_frees_its_device(runtime, engine, heeds_abort):
    text = """(float[1] x, int64 n) => (float[1] y) {
        y = Loop(n, yes, x) <body = l(int64 i, bool go, float[1] v) => (bool on, float[1] w) {
            on = Identity(go)  w = Neg(v) }> }"""
    others = runtime.devices[engine].pids  # those of earlier tests may go at any moment
    model = await runtime.compile(parse(text, yes=True), devices=[engine])
    (worker,) = set(runtime.devices[engine].pids) - set(others)
    missed = await miss_of(lambda seconds: model.run({"x": [1], "n": 2**31 - 1}, timeout=seconds))
    assert missed.phase == "running"
    assert (await model.run({"x": [1], "n": 3}, timeout=30))["y"].tolist() == [-1]
    assert (worker in runtime.devices[engine].pids) is heeds_abort


async def test_a_hung_device_delays_no_deadline_and_no_close():
    async with nnsched.Runtime([Device("simulated", fail="hang")]) as runtime:
        model = await runtime.compile(RELU)
        for phase in "running", "queued":
            assert (await miss_of(lambda seconds: model.run(X, timeout=seconds))).phase == phase
