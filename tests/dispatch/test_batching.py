import asyncio

import numpy as np
import pytest

import nnsched
import real_models
from tests.graphs import alternating, assert_matches, parse, plain_run, plain_session, where

pytestmark = pytest.mark.both_kinds


def sentence(seed, rows=1, length=16):
    ids = np.random.default_rng(seed).integers(1000, 20000, (rows, length))
    mask = np.ones_like(ids)
    mask[:, length - seed % 5 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def jobs_of(results):
    return len({result.timing.steps[-1].start for result in results})


@pytest.mark.parametrize("last", ["onnxruntime", "openvino"])
async def test_minilm_gives_each_caller_its_own_result(runtime, last):
    path = real_models.minilm()
    placement = lambda op: last if op.name.startswith("/encoder/layer.5/output") else "onnxruntime"  # noqa: E731
    model, session = await runtime.compile(path, max_batch=8, placement=placement), plain_session(path)
    assert {step.max_batch for step in model.plan.steps} == {8}
    requests = [sentence(seed, 1 + seed % 3, 12 + seed % 2) for seed in range(24)]
    results = await asyncio.gather(*[model.submit(inputs) for inputs in requests])
    for inputs, result in zip(requests, results, strict=True):
        assert_matches(result, plain_run(session, inputs))
    assert jobs_of(results) <= 12
    await model.aclose()


async def test_one_bad_request_fails_alone(runtime):
    model = await runtime.compile(real_models.minilm(), max_batch=8)
    requests = [sentence(seed) for seed in range(6)]
    requests[3]["input_ids"][0, 2] = 10**6
    outcomes = await asyncio.gather(*[model.submit(inputs) for inputs in requests], return_exceptions=True)
    assert [isinstance(each, nnsched.ExecutionError) for each in outcomes] == [False] * 3 + [True] + [False] * 2
    assert_matches(outcomes[4], plain_run(real_models.minilm(), requests[4]))
    await model.aclose()


@pytest.mark.parametrize(
    ("fetch", "reason"),
    [
        (real_models.minilm_int8, "DynamicQuantizeLinear .* reduced_precision=True"),
        (real_models.piper, "input 'scales' has shape .* size depends on the data"),
        (real_models.silero_vad, "input 'state' has shape"),
    ],
)
async def test_models_that_batching_would_change_are_refused(runtime, fetch, reason):
    with pytest.raises(nnsched.InvalidRequestError, match=f"max_batch must be 1: .*{reason}"):
        await runtime.compile(fetch(), max_batch=4)


@pytest.mark.parametrize("fetch", [real_models.minilm_int8, real_models.ocr_detector, real_models.ocr_recogniser])
async def test_other_real_models_are_accepted(runtime, fetch):
    model = await runtime.compile(fetch(), max_batch=4, reduced_precision=True, devices=["onnxruntime"])
    assert [step.max_batch for step in model.plan.steps] == [4]
    await model.aclose()


async def test_targets_pending_inputs_and_cancellation_in_a_batch(held):
    runtime, gate, blocker = held
    model = await runtime.compile(parse("(float[N,M] x) => (float[N,M] y) { y = Relu(x) }"), max_batch=8)
    negated = (await runtime.compile(parse("(float[N,M] x) => (float[N,M] y) { y = Neg(x) }"))).submit({"x": [[-5]]})
    await negated
    blocker.submit({"x": [1]})
    roomy, cramped = runtime.empty((3, 1), "float32"), runtime.empty((1, 1), "float32")
    into_pool = model.submit({"x": [[1], [2]]}, into={"y": roomy})
    too_small = model.submit({"x": [[3], [4]]}, into={"y": cramped})
    pending, cancelled = model.submit({"x": negated["y"]}), model.submit({"x": [[6]]})
    cancelled.cancel()
    gate.open()
    assert ((await pending)["y"].tolist(), roomy[:2].tolist()) == ([[5]], [[1], [2]])
    assert jobs_of([await pending, await into_pool]) == 1
    with pytest.raises(nnsched.OutputTooSmallError):
        await too_small


TEXT_PADDING = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}
# The axis of `swapped` is padded although it has another name. That of `fixed` is not, whatever the lengths are.
SUMS = parse(
    """(float[N,S] x, float[N,?] mask, float[N,T] other) =>
    (float[N,S] y, float[N,A,B] swapped, float[N,6] fixed, float[N,T] z) {
        m = Mul(x, mask)  y = CumSum(m, second)  u = Unsqueeze(y, one)  o = Unsqueeze(other, two)  swapped = Mul(o, u)
        s = ReduceSum(m, one)  fixed = Mul(s, six)  z = Add(other, s) }""",
    one=[1],
    two=[2],
    second=1,
    six=np.arange(6, dtype=np.float32),
)
SUMS_PADDING = {"x": 7, "mask": 0, "other": -1}


def sums_of(rows, length, other):
    numbers = np.random.default_rng(length)
    shapes = {"x": (rows, length), "mask": (rows, length), "other": (rows, other)}
    return {name: numbers.random(shape, np.float32) for name, shape in shapes.items()}


async def test_texts_of_different_lengths_share_jobs(runtime):
    model = await runtime.compile(real_models.minilm(), max_batch=8, pad=TEXT_PADDING)
    requests, session = [sentence(0, 1, 5 + extra) for extra in range(16)], plain_session(real_models.minilm())
    results = await asyncio.gather(*[model.submit(inputs) for inputs in requests])
    for inputs, result in zip(requests, results, strict=True):
        assert_matches(result, plain_run(session, inputs))
    assert jobs_of(results) <= 12
    await model.aclose()


@pytest.mark.parametrize("is_split", [False, True])
async def test_each_output_is_cut_back_along_the_right_axes(runtime, is_split):
    """A plan of several steps pads nothing."""
    placement = alternating("onnxruntime", "openvino") if is_split else None
    model = await runtime.compile(SUMS, max_batch=8, pad=SUMS_PADDING, placement=placement)
    requests = [sums_of(*sizes) for sizes in [(1, 6, 6), (2, 3, 6), (1, 6, 2), (1, 1, 1), (2, 5, 4)]]
    target, opened = runtime.empty((2, 5), "float32"), nnsched.Fence()
    executions = [model.submit(inputs, wait_for=[opened]) for inputs in requests[:-1]]
    executions.append(model.submit(requests[-1], into={"y": target}, wait_for=[opened]))
    opened.signal()
    results = await asyncio.gather(*executions)
    for inputs, result in zip(requests, results, strict=True):
        assert_matches(result, plain_run(SUMS, inputs))
    np.testing.assert_allclose(target, plain_run(SUMS, requests[-1])["y"], rtol=1e-5)
    assert (jobs_of(results) == len(requests)) == is_split
    await model.aclose()


async def test_padding_hides_no_fault_and_changes_no_state(held):
    runtime, gate, blocker = held
    model = await runtime.compile(SUMS, max_batch=8, pad=SUMS_PADDING)
    requests = [sums_of(1, length, length) for length in (2, 4)]
    states = [model.state({"other": "z"}, initial={"other": inputs["other"]}) for inputs in requests]
    blocker.submit({"x": [1]})
    uneven = model.submit(sums_of(1, 3, 3) | {"mask": [[1, 1]]})
    turns = [
        model.submit({"x": inputs["x"], "mask": inputs["mask"]}, state=state)
        for inputs, state in zip(requests * 2, states * 2, strict=True)
    ]
    gate.open()
    with pytest.raises(nnsched.ExecutionError):
        await uneven
    results = await asyncio.gather(*turns)
    assert jobs_of(results[:2]) == 1
    for inputs, second in zip(requests, results[2:], strict=True):
        expected = plain_run(SUMS, inputs | {"other": plain_run(SUMS, inputs)["z"]})
        assert_matches(second, {name: expected[name] for name in ("y", "swapped", "fixed")})


async def test_a_length_that_the_compile_did_not_try_gives_the_right_result(held):
    runtime, gate, blocker = held
    proto = parse("(float[N,S] x) => (float[N,K] y) { y = Slice(x, zero, most, one) }", zero=[0], most=[500], one=[1])
    model = await runtime.compile(proto, max_batch=8, pad={"x": 0})
    blocker.submit({"x": [1]})
    executions = [model.submit({"x": np.ones((1, length), np.float32)}) for length in (499, 501)]
    gate.open()
    assert [result["y"].shape for result in await asyncio.gather(*executions)] == [(1, 499), (1, 500)]


@pytest.mark.local_only("a server's models fall back in the same way")
@pytest.mark.parametrize("fail_after", [0, 40])
async def test_a_fallback_pads_too_and_so_does_a_plan_from_the_cache(tmp_path, fail_after):
    """The device fails while the claim is being tested, or later."""
    requests = [sums_of(1, length, 3) for length in range(1, 9)]
    devices = [nnsched.Device("simulated", fail="device", fail_after=fail_after), "onnxruntime"]
    async with nnsched.Runtime(devices, cache_dir=tmp_path) as runtime:
        fallen = await runtime.compile(SUMS, max_batch=8, pad=SUMS_PADDING)
        while where(await fallen.run(requests[0])) != ["onnxruntime"]:
            pass
        for _ in range(2):
            recalled = await runtime.compile(SUMS, max_batch=8, pad=SUMS_PADDING, devices=["onnxruntime"])
        for model in fallen, recalled:
            results = await asyncio.gather(*map(model.submit, requests))
            assert jobs_of(results) < len(requests)
            for inputs, result in zip(requests, results, strict=True):
                assert_matches(result, plain_run(SUMS, inputs))
