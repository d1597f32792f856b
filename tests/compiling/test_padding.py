"""What the compile makes of the claim in `pad=`."""

import numpy as np
import pytest

from nnsched import InvalidRequestError
from tests.graphs import parse

CONSTANTS = {"zero": [0], "one": [1], "four": [4], "any": [-1], "table": np.arange(8, dtype=np.float32)}
MASKED = "(float[N,S] x, float[N,S] mask) => (float[N,1] y) { m = Mul(x, mask)  y = ReduceSum(m, one) }"
MEAN = "y = ReduceMean<axes = [1]>(x)"


def of_x(body):
    model = parse(f"(float[N,S] x) => (float[] y) {{ {body} }}", **CONSTANTS)
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (MEAN, "output 'y' is off by"),
        ("y = Softmax(x)", "output 'y' is off by"),
        ("y = ReduceMax<axes = [1]>(x)", "output 'y' is off by"),
        ("y = Concat<axis = 1>(x, x)", r"output 'y' has shape \(2, 14\), not \(2, 12\)"),
        ("y = Slice(x, zero, four, one)", "output 'y' has shape"),
        ("y = Reshape(x, any)", "output 'y' has shape"),
    ],
)
async def test_a_false_claim_is_refused(runtime, body, reason):
    with pytest.raises(InvalidRequestError, match=f"pad does not hold for .*{reason}"):
        await runtime.compile(of_x(body), max_batch=4, pad={"x": 0})


@pytest.mark.parametrize("sample", [[[1, 2, 3]], [[0, 0, 0]]])
async def test_no_sample_lets_a_false_claim_through(runtime, sample):
    with pytest.raises(InvalidRequestError, match="pad does not hold"):
        await runtime.compile(of_x(MEAN), max_batch=4, pad={"x": 0}, sample={"x": sample})


@pytest.mark.both_kinds
async def test_a_claim_that_held_says_nothing_of_other_values(runtime):
    model = await runtime.compile(parse(MASKED, **CONSTANTS), max_batch=4, pad={"x": np.float32(3), "mask": False})
    with pytest.raises(InvalidRequestError, match="pad does not hold"):
        await runtime.compile(parse(MASKED, **CONSTANTS), max_batch=4, pad={"x": 3, "mask": 1})
    await model.aclose()


async def test_a_model_that_takes_no_made_up_inputs_needs_a_sample(runtime):
    """The sample is as long as this one allows, too."""
    text = """(int64[N,S] x) => (float[N,S] y) { i = Sub(x, hundred)  a = Gather(table, i)
        s = Shape<start = 1>(x)  p = Slice(table, zero, s)  y = Add(a, p) }"""
    model = parse(text, hundred=100, **CONSTANTS)
    with pytest.raises(InvalidRequestError, match="testing pad needs a sample"):
        await runtime.compile(model, max_batch=4, pad={"x": 100})
    with pytest.raises(InvalidRequestError, match="it fails on padded inputs"):
        await runtime.compile(model, max_batch=4, pad={"x": 0}, sample={"x": [[101] * 4]})
    await (await runtime.compile(model, max_batch=4, pad={"x": 100}, sample={"x": [[101] * 8]})).aclose()


@pytest.mark.parametrize(
    ("pad", "reason"),
    [
        (0, "pad is a int; expected a mapping"),
        ({0: 0}, "expected names"),
        ({"ids": "0"}, "pad gives 'ids' '0'; expected one number"),
        ({"ids": [0]}, "expected one number"),
        ({"ids": 1 << 64}, "at most 64 bits"),
        ({"tokens": 0}, r"pad names 'tokens'; .* takes \['ids', 'mask', 'scale'\]"),
        ({"ids": 0.5, "mask": 0}, "pad for input 'ids' .* holds 0.5, which does not fit the expected int8"),
        ({"ids": 300, "mask": 0}, "does not fit"),
        ({"ids": 0}, "pad lacks a value for input 'mask' .* padded axis 'S'"),
        ({"ids": 0, "mask": 0, "scale": 0}, r"'scale' .* has shape \(N, 1\), and so no free axis after the first"),
    ],
)
async def test_bad_arguments(runtime, pad, reason):
    text = "(int8[N,S] ids, int8[N,S] mask, int8[N,1] scale) => (int8[N,S] y) { m = Mul(ids, mask)  y = Mul(m, scale) }"
    with pytest.raises(InvalidRequestError, match=reason):
        await runtime.compile(parse(text), max_batch=4, pad=pad)
