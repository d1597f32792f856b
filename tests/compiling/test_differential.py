"""Random graphs on the default devices, with every race rigged against the home engine, give that engine's results."""

import os
import random
import warnings

import numpy as np
import pytest

import nnsched
from tests.graphs import parse, plain_run, plain_session
from tests.rigging import against_home, rig

WIDTH = 24
SEEDS = range(400 if os.environ.get("NNSCHED_LARGE_TESTS") else 40)
# Each makes {v} of shape [N, L, WIDTH] from the floats {a} and {b}, or from the integers {i} and {j}.
SMOOTH = [
    "{v} = Relu({a})",
    "{v} = Tanh({a})",
    "{v} = Softmax({a})",
    "{v} = Sub({a}, {b})",
    "{v} = Max({a}, {b})",
    "{v} = MatMul({a}, square)",
    "{v}s = Shape({b})  {v} = Reshape({a}, {v}s)",
]
BROADCAST = [
    "{v} = Mul({a}, row)",
    "{v} = Add({a}, each)",
    "{v}r = ReduceMean<axes = [1]>({a})  {v} = Sub({b}, {v}r)",
    "{v}r = ReduceMax<axes = [0]>({a})  {v}m = Mul({v}r, row)  {v} = Add({b}, {v}m)",
    "{v}t = Transpose<perm = [0, 2, 1]>({a})  {v}r = ReduceMean<axes = [2], keepdims = 0>({v}t)  {v}m = Add({v}r, row)"
    "  {v}u = Unsqueeze({v}m, one)  {v} = Mul({b}, {v}u)",
]
ORDERING = [
    "{v}v, {v}i = TopK({a}, all)  {v} = GatherElements<axis = 2>({b}, {v}i)",
    "{v}i = ArgMax<axis = 1>({a})  {v}f = Cast<to = 1>({v}i)  {v} = Add({b}, {v}f)",
    "{v}c = Greater({a}, {b})  {v} = Where({v}c, {a}, row)",
    "{v}m = Mul({a}, three)  {v} = Floor({v}m)",
]
QUANTISED = [
    "{v}q = QuantizeLinear({a}, scale, zero)  {v} = DequantizeLinear({v}q, scale, zero)",
    "{v}q = QuantizeLinear({a}, scale, zero)  {v}m = QLinearMatMul({v}q, scale, zero, bytes, tiny, naught, scale, zero)"
    "  {v} = DequantizeLinear({v}m, scale, zero)",
    "{v}q, {v}s, {v}z = DynamicQuantizeLinear({a})  {v}m = MatMulInteger({v}q, bytes, {v}z)"
    "  {v}f = Cast<to = 1>({v}m)  {v}g = Mul({v}f, {v}s)  {v} = Mul({v}g, tiny)",
]
FROM_INTEGERS = ["{v}m = Mod({i}, seven)  {v} = Cast<to = 1>({v}m)", "{v}m = Mod({i}, seven)  {v} = Gather(row, {v}m)"]
INTEGERS = [
    "{v}m = Mod({i}, million)  {v} = Mul({v}m, prime)",
    "{v} = Div({i}, sixty)",
    "{v} = Sub({i}, {j})",
    "{v} = Max({i}, {j})",
    "{v}m = Mul({a}, three)  {v} = Cast<to = 7>({v}m)",
    "{v}v, {v} = TopK<largest = 0>({a}, all)",
]


def random_model(pick):
    """Two strands that seldom meet, so that there is usually something that the other engine may have."""
    strands, integers, lines = [["x"], ["z"]], ["n"], []
    for index in range(pick.randint(6, 22)):
        own = pick.choice(strands)
        weights = [5, 4, 0.2, 0.2, 0.2, 0.2] if own is strands[0] else [2, 2, 2, 2, 1, 3]
        (forms,) = pick.choices([SMOOTH, BROADCAST, ORDERING, QUANTISED, FROM_INTEGERS, INTEGERS], weights)
        a, b = own[-1], pick.choice(pick.choice(strands) if pick.random() < 0.1 else own)
        lines.append(pick.choice(forms).format(v=f"v{index}", a=a, b=b, i=integers[-1], j=pick.choice(integers)))
        (integers if forms is INTEGERS else own).append(f"v{index}")
    shape = f"[N, L, {WIDTH}]"
    floats = dict.fromkeys(name for own in strands for name in (own[-1], pick.choice(own)))
    outputs = [*(f"float{shape} {name}" for name in floats), *(f"int64{shape} {name}" for name in integers[1:])]
    inputs = f"float{shape} x, float{shape} z, float[N, 1, 1] each, int64{shape} n"
    numbers = np.random.default_rng(0)
    return parse(
        f"({inputs}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}",
        square=numbers.standard_normal((WIDTH, WIDTH), np.float32) / 5,
        row=numbers.standard_normal(WIDTH, np.float32),
        bytes=numbers.integers(-127, 128, (WIDTH, WIDTH), np.int8),
        **{name: np.float32(value) for name, value in {"three": 3, "scale": 0.05, "tiny": 0.002}.items()},
        zero=np.uint8(128),
        naught=np.int8(0),
        one=[1],
        all=[WIDTH],
        seven=7,
        sixty=60,
        million=10**6,
        prime=1000003,
    )


def random_inputs(numbers, rows, length):
    """Half the floats are whole, which makes ties."""
    x, z = numbers.standard_normal((2, rows, length, WIDTH), np.float32) * 2
    x, z = (np.where(numbers.random(each.shape) < 0.5, each.round(), each) for each in (x, z))
    n = numbers.integers(0, 1 << int(numbers.choice([20, 31, 50])), x.shape)
    return {"x": x, "z": z, "each": numbers.random((rows, 1, 1), np.float32), "n": n}


@pytest.fixture(scope="module")
async def both_engines():
    async with nnsched.Runtime(["onnxruntime", "openvino", "reference"], cache_dir=None) as runtime:
        yield runtime


@pytest.mark.parametrize("first", SEEDS[::10])
async def test_ten_random_graphs(both_engines, monkeypatch, first):
    rig(monkeypatch, against_home)
    moved = 0
    for seed in range(first, first + 10):
        proto, numbers = random_model(random.Random(seed)), np.random.default_rng(seed)
        sample = {name: np.ones_like(each) for name, each in random_inputs(numbers, 1, 4).items()}
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a plan that was dropped
            model = await both_engines.compile(proto, sample=sample)
        moved += any(step.device == "openvino" for step in model.plan.steps)
        session = plain_session(proto)
        for rows, length in (1, 4), (3, 7), (17, 1), (4, 33), (3, 7):
            inputs = random_inputs(numbers, rows, length)
            result, expected = await model.run(inputs), plain_run(session, inputs)
            assert list(result) == list(expected)
            for name, value in expected.items():
                message = f"output {name} of seed {seed}, at {rows} x {length}\n{model.plan}"
                room = {"rtol": 1e-3, "atol": 1e-4} if value.dtype.kind == "f" else {"rtol": 0}
                np.testing.assert_allclose(result[name], value, **room, strict=True, err_msg=message)
                assert value.dtype.kind == "f" or np.array_equal(result[name], value), message
        await model.aclose()
    assert moved >= 5, "with so few on the other engine, this test says little"
