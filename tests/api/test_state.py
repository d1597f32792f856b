"""A state carries outputs to the next request's inputs."""

import asyncio
import gc
import os
import random
import signal

import anyio
import numpy as np
import pytest

import nnsched
import real_models
from nnsched import Device, ExecutionCancelledError, Fence, InvalidRequestError
from tests.cancelling import cancelled_as_it_succeeds
from tests.graphs import X, assert_matches, parse, plain_run, plain_session, where

pytestmark = pytest.mark.both_kinds

# The order of its requests shows in the sum.
COUNTER = parse(
    "(double x, double sum) => (double y, double next) { t = Mul(sum, ten)  next = Add(t, x)  y = Identity(next) }",
    ten=10.0,
)
GROWING = parse(
    "(float[N] x, float[P] past) => (float y, float[Q] all) "
    "{ all = Concat<axis = 0>(past, x)  y = ReduceSum<keepdims = 0>(all) }"
)


@pytest.fixture
async def counter(runtime):
    model = await runtime.compile(COUNTER)
    yield model, model.state({"sum": "next"})
    await model.aclose()


async def test_requests_run_in_the_order_of_submit_whatever_their_urgency(counter):
    (model, state), fence = counter, Fence()
    first = model.submit({"x": 1}, state=state, priority="low", wait_for=[fence])
    second = model.submit({"x": 2}, state=state, priority="high", timeout=60)
    assert (await model.run({"x": 7, "sum": 0}))["next"] == 7 and "pending" in repr(second.fence)
    fence.signal()
    assert [dict(await first), dict(await second)] == [{"y": 1}, {"y": 12}]


async def test_calls_that_wait_for_room_keep_their_order_and_their_side_of_a_reset(runtime):
    model, fence = await runtime.compile(COUNTER, max_queued=1), Fence()
    state, calls = model.state({"sum": "next"}), []
    model.submit({"x": 1}, state=state, wait_for=[fence])
    for x, priority in (2, "medium"), (3, "high"), (4, "low"), (5, "medium"):
        calls.append(asyncio.ensure_future(model.run({"x": x}, state=state, priority=priority)))
        await asyncio.sleep(0)
    with pytest.raises(nnsched.ResourceExhaustedError, match="an earlier request with this state"):
        model.submit({"x": 6}, state=state, priority="high")
    calls.pop(2).cancel()
    state.reset()
    fence.signal()
    assert [result["y"] for result in await asyncio.gather(*calls)] == [12, 123, 1235]
    assert (await model.run({"x": 7}, state=state))["y"] == 7


async def test_an_urgent_request_lends_its_urgency_to_those_before_it(held):
    runtime, gate, relu = held
    model = await runtime.compile(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), priority="low")
    state, ahead = model.state({"x": "y"}), relu.submit(X)
    low, medium, high = model.submit({}, state=state), relu.submit(X), model.submit({}, state=state, priority="high")
    gate.open()
    _, _, lent, passed = await asyncio.gather(ahead, high, low, medium)
    assert lent.timing.steps[0].start < passed.timing.steps[0].start
    await model.aclose()


async def test_a_request_that_does_not_succeed_leaves_it_as_it_was(counter):
    (model, state), fence, broken = counter, Fence(), Fence()
    submit = lambda x, **options: model.submit({"x": x}, state=state, **options)  # noqa: E731
    first, cancelled, missed = submit(1, wait_for=[fence]), submit(2), submit(3, timeout=0.01)
    failed, last = submit(4, wait_for=[broken]), submit(5)
    cancelled.cancel()
    broken.fail(RuntimeError("no sound"))
    ends = await asyncio.gather(cancelled, missed, failed, return_exceptions=True)
    assert list(map(type, ends)) == [ExecutionCancelledError, nnsched.DeadlineMissedError, nnsched.DependencyError]
    assert "pending" in repr(last.fence)
    fence.signal()
    assert [(await first)["y"], (await last)["y"]] == [1, 15]


async def test_a_caller_that_is_cancelled_as_its_result_comes_has_not_moved_it(runtime, counter):
    model, state = counter
    await model.run({"x": 1}, state=state)
    await cancelled_as_it_succeeds(runtime, model.run({"x": 2}, state=state))
    assert (await model.run({"x": 3}, state=state))["y"] == 13


async def test_to_await_one_that_has_moved_it_gives_the_result_even_to_a_task_that_is_cancelled(counter):
    (model, state), result = counter, None
    await (execution := model.submit({"x": 1}, state=state)).fence.wait()
    with anyio.CancelScope() as scope:
        scope.cancel()
        result = await execution
    assert result["y"] == 1


async def test_all_that_follow_such_a_request_see_it_as_cancelled(runtime, counter):
    model, state = counter
    first, next_in_line = model.submit({"x": 1}, state=state), model.submit({"x": 2}, state=state)
    reader = model.submit({"x": first["y"], "sum": 0})
    await cancelled_as_it_succeeds(runtime, first)
    ends = await asyncio.gather(first, reader, next_in_line, return_exceptions=True)
    assert (type(ends[0]), type(ends[1]), ends[2]["y"]) == (ExecutionCancelledError, nnsched.DependencyError, 2)


async def test_a_result_that_cannot_be_delivered_has_not_moved_it(counter):
    (model, state), target = counter, np.empty(())
    execution = model.submit({"x": 1}, state=state, into={"y": target})
    target.flags.writeable = False
    with pytest.raises(nnsched.Error, match="read-only"):
        await execution
    assert (await model.run({"x": 2}, state=state))["y"] == 2


async def test_reset_holds_for_later_requests_only(runtime):
    model, first = await runtime.compile(COUNTER), runtime.empty((), "float64")
    first[...] = 9
    state, fence = model.state({"sum": "next"}, initial={"sum": first}), Fence()
    first[...] = 0
    before = [model.submit({"x": x}, state=state, wait_for=[fence]) for x in (1, 2)]
    state.reset()
    assert (await model.run({"x": 3}, state=state))["y"] == 93
    fence.signal()
    assert [(await each)["y"] for each in before] == [91, 912]
    assert (await model.run({"x": 4}, state=state))["y"] == 934


@pytest.mark.parametrize("max_batch", [1, 8])
async def test_a_thousand_states_do_not_mix(runtime, max_batch):
    adder = parse("(float[N] x, float[N] sum) => (float[N] y, float[N] next) { next = Add(sum, x)  y = Neg(next) }")
    model = await runtime.compile(adder, max_batch=max_batch, max_queued=3000)
    states = [model.state({"sum": "next"}, initial={"sum": [0]}) for _ in range(1000)]
    turns = random.Random(0).sample(range(1000), 3000, counts=[3] * 1000)
    executions = [model.submit({"x": [number]}, state=states[number]) for number in turns]
    seen = [0] * 1000
    for number, result in zip(turns, await asyncio.gather(*executions), strict=True):
        seen[number] += 1
        assert result["y"].tolist() == [-number * seen[number]]
    await model.aclose()


async def test_it_may_grow_and_is_freed_with_its_last_reference():
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model, used = await runtime.compile(GROWING), lambda: runtime.stats()["memory"]["in_use"]
        state = model.state({"past": "all"}, initial={"past": []})
        for turn in range(1, 9):
            assert (await model.run({"x": np.ones(1 << 18)}, state=state))["y"] == turn << 18
        assert 8 << 20 <= used() <= 17 << 20
        del state
        gc.collect()
        assert used() < 1 << 20


@pytest.mark.parametrize("fail", ["device", "crash"])
async def test_it_survives_a_fallback(fail):
    async with nnsched.Runtime([Device("simulated", fail=fail, fail_after=2), "onnxruntime"]) as runtime:
        model = await runtime.compile(COUNTER)
        state = model.state({"sum": "next"})
        results = await asyncio.gather(*(model.submit({"x": x}, state=state) for x in range(1, 6)))
    assert [result["y"] for result in results] == [1, 12, 123, 1234, 12345]
    assert where(results[0]) == ["simulated"] and where(results[2]) == ["onnxruntime"]


async def test_an_output_that_cannot_be_the_next_input_fails_its_own_request(runtime):
    model = await runtime.compile(GROWING, shapes={"past": (2,)})
    state = model.state({"past": "all"}, initial={"past": [1, 2]})
    with pytest.raises(InvalidRequestError, match=r"'all' .* carried to input 'past', has shape \(3,\)"):
        await model.run({"x": [5]}, state=state)
    assert (await model.run({"x": []}, state=state))["y"] == 3


async def test_mistakes_are_named(runtime, counter):
    (model, state), growing = counter, await runtime.compile(GROWING)
    for mistake, message in [
        (lambda: model.state(), "say which output feeds which input"),
        (lambda: model.state({"next": "sum"}), "not the reverse"),
        (lambda: model.state({"sum": "total"}), "no output 'total'"),
        (lambda: model.state(["sum"]), "expected a mapping"),
        (lambda: model.state({"sum": "next"}, initial={"x": 1}), "initial has 'x'"),
        (lambda: model.state({"sum": "next"}, initial={"sum": [1, 2]}), r"initial value of 'sum'.* shape \(2,\)"),
        (lambda: growing.state({"past": "all"}), "initial= has to give its first value"),
        (lambda: growing.submit({"x": [1]}, state=state), "state is for the model"),
        (lambda: model.submit({"x": 1}, state={"sum": 0}), r"expected what model.state\(\) gives"),
        (lambda: model.submit({"x": 1, "sum": 0}, state=state), "'sum' is carried by the state"),
        (lambda: model.submit({"x": 1}, state=state, into={"next": np.empty(())}), "is carried by the state"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            mistake()
    with pytest.raises(InvalidRequestError, match="is carried by the state"):
        (execution := model.submit({"x": 1}, state=state))["next"]
    assert (await execution)["y"] == 1


def test_a_blocking_runtime_has_it_too():
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
        state = (model := runtime.compile(COUNTER)).state({"sum": "next"})
        assert [model.run({"x": x}, state=state)["y"] for x in (1, 2, 3)] == [1, 12, 123]


async def disturb(runtime, model, inputs, state, turn):
    """Between two requests of a stream: one that is cancelled, and now and then the death of every worker."""
    model.submit(inputs, state=state, wait_for=[Fence()]).cancel()
    if turn % 4 == 3:
        for pid in (pid for info in runtime.devices.values() for pid in info.pids):
            os.kill(pid, signal.SIGKILL)


async def test_interleaved_streams_of_silero():
    path, numbers, zeros = real_models.silero_vad(), np.random.default_rng(0), np.zeros((2, 1, 128), np.float32)
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model, session = await runtime.compile(path), plain_session(path)
        states, by_hand = [model.state({"state": "stateN"}, initial={"state": zeros}) for _ in "abc"], [zeros] * 3
        for turn in range(12):
            for number, state in enumerate(states):
                inputs = {"input": numbers.standard_normal((1, 576), np.float32) / 10, "sr": np.array(16000)}
                expected = plain_run(session, inputs | {"state": by_hand[number]})
                by_hand[number] = expected.pop("stateN")
                priority = ["low", "medium", "high"][turn % 3]
                assert_matches(await model.run(inputs, state=state, priority=priority), expected)
            await disturb(runtime, model, inputs, state, turn)


async def test_interleaved_streams_of_whispers_decoder():
    path, numbers = real_models.whisper_decoder(), np.random.default_rng(0)
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model, session = await runtime.compile(path), plain_session(path)
        feeds = {name: name.replace("past_key_values", "present") for name in model.inputs if name.startswith("past")}
        carry = {name: output for name, output in feeds.items() if ".decoder." in name}
        empty = dict.fromkeys(feeds, np.zeros((1, 6, 0, 64), np.float32))
        streams = []
        for _ in "ab":
            by_hand = {name: empty[name] for name in carry}
            heard = {"encoder_hidden_states": numbers.standard_normal((1, 50, 384), np.float32)}
            given = heard | {name: empty[name] for name in feeds.keys() - carry}
            streams.append((model.state(carry, initial=by_hand), given, by_hand))
        for turn in range(9):
            for state, given, by_hand in streams:
                given |= {"input_ids": numbers.integers(0, 50000, (1, 1)), "use_cache_branch": np.array([turn > 0])}
                expected = plain_run(session, given | by_hand)
                by_hand |= {name: expected.pop(output) for name, output in carry.items()}
                assert_matches(result := await model.run(given, state=state), expected)
                if not turn:
                    given |= {name: result[feeds[name]] for name in feeds.keys() - carry}
            await disturb(runtime, model, given, state, turn)
