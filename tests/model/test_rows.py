"""Which models may be batched. Each that may is also run, joined and alone, to see that the verdict is true."""

import numpy as np
import pytest

from nnsched import InvalidRequestError, _model
from nnsched._os.descriptors import create_sealable
from tests.graphs import parse, plain_run

NUMBERS = np.random.default_rng(0)
WEIGHTS = {
    **{name: np.array([value]) for name, value in {"zero": 0, "one": 1, "two": 2, "four": 4, "any": -1}.items()},
    "first": np.array(0),
    "second": np.array(1),
    "n_of_two": np.array(2),
    "w": NUMBERS.standard_normal((4, 4), np.float32),
    "v": NUMBERS.standard_normal(4, np.float32),
    "token": NUMBERS.standard_normal((1, 1, 4), np.float32),
    "three_rows": NUMBERS.standard_normal((3, 1, 1), np.float32),
    "kernel": NUMBERS.standard_normal((2, 4, 3), np.float32),
    "gates": NUMBERS.standard_normal((1, 16, 4), np.float32),
    "wider": np.float32([1, 1, 2]),
    "taller": np.float32([2, 1, 1]),
    "pad_last": np.array([0, 0, 1, 0, 0, 1]),
    "pad_first": np.array([1, 0, 0, 0, 0, 0]),
}
COUNT = "s = Shape(x)  n = Gather(s, zero) "
# As transformers' exports spell x[arange(batch), index]: one exporter with GatherND, and the other in a flat array.
NUMBERS_OF_ROWS = """s = Shape(x)  n = Gather(s, first)  r = Range(first, n, second)  row = Unsqueeze(r, one)
    m = ReduceMax<axes = [2], keepdims = 0>(x)  best = ArgMax<axis = 1>(m)  flat = Flatten<axis = 2>(x) """
KEEPS_APART = [
    NUMBERS_OF_ROWS + "i = Concat<axis = -1>(row, best)  y = GatherND(x, i)",
    NUMBERS_OF_ROWS + "y = Gather(x, r)",
    NUMBERS_OF_ROWS + "start = Mul(row, four)  i = Add(best, start)  y = Gather(flat, i)",
    NUMBERS_OF_ROWS
    + "k = Gather(s, second)  j = Range(first, k, second)  b = Mul(row, k)  i = Add(j, b)  y = Gather(flat, i)",
    NUMBERS_OF_ROWS
    + """j = Range(first, n_of_two, second)  both = Max(row, j)  wide = Shape(both)
        a = Expand(row, wide)  b = Expand(j, wide)  c = Unsqueeze(a, any)  d = Unsqueeze(b, any)
        i = Concat<axis = -1>(c, d)  y = GatherND(x, i)""",
    COUNT + "all = Mul(n, four)  k = Div(all, n)  f = Cast<to = 1>(k)  y = Div(x, f)",
    COUNT + "t = Concat<axis = 0>(n, one)  heads = Tile(w, t)  a = Flatten<axis = 2>(x)  y = Mul(a, heads)",
    "i = ArgMax<axis = 2>(x)  y = GatherElements<axis = 2>(x, i)",
    """r = Concat<axis = 0>(one, two, one, one, zero, zero)  t = Concat<axis = 0>(any, two)  p = Reshape(r, t)
        low = Mul(four, any)  b = Slice(p, any, low, zero, any)  c = Transpose(b)  pads = Reshape(c, any)
        y = Pad(x, pads)""",
    "a = MatMul(x, w)  b = Add(a, v)  y = Softmax(b)",
    "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)",
    "y = MatMul(w, x)",
    "y = Conv(x, kernel)",
    "y = LayerNormalization<axis = 1>(x, w)",
    "y = ReduceSum<keepdims = 0>(x, any)",
    "y = ArgMax<axis = 1>(x)",
    "y = CumSum(x, second)",
    "y = Gather<axis = 1>(x, first)",
    "i = ArgMax<axis = 2>(x)  y = Gather(w, i)",
    "y = Slice(x, one, four, two)",
    "y = Pad(x, pad_last)",
    'y = Resize(x, "", wider)',
    'y = Einsum<equation = "bij,bkj->bik">(x, x)',
    "a = Flatten(x)  b = Unsqueeze(a, zero)  y = Squeeze(b, zero)",
    "t = Concat<axis = 0>(any, four)  a = Reshape(x, t)  y = Gemm(a, w, v)",
    COUNT + "t = Concat<axis = 0>(n, two, any)  y = Reshape(x, t)",
    COUNT + "m = Mul(n, four)  t = Concat<axis = 0>(m, four)  y = Reshape(x, t)",
    COUNT + "t = Concat<axis = 0>(n, one, one)  c = Expand(token, t)  y = Concat<axis = 1>(c, x)",
    COUNT + "z = ConstantOfShape(s)  y = Add(x, z)",
    COUNT
    + """t = Transpose<perm = [1, 0, 2]>(x)  m = Mul(n, two)  h = Concat<axis = 0>(four, m, two)
        r = Reshape(t, h)  y = Transpose<perm = [1, 0, 2]>(r)""",
    "t = Transpose<perm = [1, 0, 2]>(x)  all, h = LSTM<hidden_size = 4>(t, gates, gates)  y = Squeeze(h, zero)",
]
MIXES = {
    NUMBERS_OF_ROWS + "y = Add(row, best)": "Range .* numbers the rows, and output 'y' depends on that",
    NUMBERS_OF_ROWS + "y = Gather(w, r)": "numbers the rows",
    NUMBERS_OF_ROWS + "p = Add(row, best)  y = Gather(p, r)": "affect each other",
    NUMBERS_OF_ROWS + "y = Gather(flat, r)": "affect each other",
    NUMBERS_OF_ROWS + "i = Sub(row, one)  y = Gather(x, i)": "affect each other",
    NUMBERS_OF_ROWS + "i = Add(row, best)  y = Gather(x, i)": "affect each other",
    NUMBERS_OF_ROWS + "i = Mul(row, two)  y = Gather(flat, i)": "affect each other",
    NUMBERS_OF_ROWS + "start = Mul(row, four)  i = Add(start, any)  y = Gather(flat, i)": "affect each other",
    NUMBERS_OF_ROWS + "start = Mul(row, four)  i = Add(start, four)  y = Gather(flat, i)": "affect each other",
    NUMBERS_OF_ROWS
    + "b = Mul(row, four)  c = Add(b, best)  i = Add(c, best)  y = Gather(flat, i)": "affect each other",
    NUMBERS_OF_ROWS + "i = Concat<axis = -1>(best, row)  y = GatherND(x, i)": "GatherND .* not known",
    NUMBERS_OF_ROWS + "i = Concat<axis = -1>(row, row)  y = GatherND(x, i)": "GatherND .* not known",
    NUMBERS_OF_ROWS + "i = Concat<axis = -1>(row, best)  y = GatherND(flat, i)": "GatherND .* not known",
    NUMBERS_OF_ROWS + "late = Range(second, n, second)  y = Gather(x, late)": "uses the number of rows",
    NUMBERS_OF_ROWS + "y = GatherElements<axis = 1>(flat, best)": "GatherElements .* not known",
    "y = Softmax<axis = 0>(x)": "Softmax .* affect each other",
    "m = ReduceMax(x)  y = Sub(x, m)": "ReduceMax .* affect each other",
    "m = ReduceMean<axes = [0]>(x)  y = Sub(x, m)": "affect each other",
    "y = CumSum(x, first)": "affect each other",
    "a = Flatten(x)  t = Transpose(a)  y = MatMul(a, t)": "affect each other",
    "t = Transpose<perm = [1, 0, 2]>(x)  y = Add(x, t)": "affect each other",
    'y = Einsum<equation = "aij,bij->ab">(x, x)': "affect each other",
    "y = Concat<axis = 0>(x, x)": "affect each other",
    "y = Slice(x, zero, one)": "affect each other",
    "y = Gather(x, zero)": "affect each other",
    "y = Pad(x, pad_first)": "affect each other",
    "y = LSTM<hidden_size = 4>(x, gates, gates)": "affect each other",
    "a, y = MaxPool<kernel_shape = [2]>(x)": "affect each other",
    "y = LayerNormalization<axis = 0>(x, v)": "affect each other",
    "y = Add(x, three_rows)": "by their position",
    'y = Resize(x, "", taller)': "Resize .* not known to keep the rows apart",
    "y = Squeeze(x)": "not known",
    "six = Add(two, four)  t = Concat<axis = 0>(any, six)  y = Reshape(x, t)": "Reshape .* not known",
    "t = Transpose<perm = [1, 0, 2]>(x)  s = Shape(x)  y = Reshape(t, s)": "Reshape .* not known",
    """y = If(yes) <then_branch = t() => (float[] a) { a = Neg(x) },
        else_branch = e() => (float[] b) { b = Abs(x) }>""": "If",
    "y = Transpose<perm = [1, 0, 2]>(x)": "first axis of output 'y' is not the batch",
    "t = Concat<axis = 0>(one, any)  y = Reshape(x, t)": "first axis of output 'y' is not the batch",
    COUNT + "f = Cast<to = 1>(n)  y = Div(x, f)": "uses the number of rows",
    COUNT + "m = Add(n, one)  f = Cast<to = 1>(m)  y = Div(x, f)": "uses the number of rows",
    "y = NonZero(x)": "size depends on the data",
    "i = ArgMax<axis = 1>(x)  m = ReduceMax(i)  e = Reshape(m, one)  y = Slice(x, zero, e, one)": "size depends",
    "y, scale, point = DynamicQuantizeLinear(x)": "only reduced_precision=True allows",
}


def model_of(body, signature="float[N,4,4] x", opset=17):
    proto = parse(f"({signature}) => (float[] y) {{ {body} }}", opset=opset, yes=True, **WEIGHTS)
    proto.graph.output[0].ClearField("type")
    return proto


def by_rows(proto, reduced_precision=False):
    with open(create_sealable("model")) as file:
        model = _model.load(proto.SerializeToString(), _model.ModelFile(file.fileno()))
    return model.values_by_rows(reduced_precision=reduced_precision)


@pytest.mark.parametrize("body", KEEPS_APART)
def test_rows_that_stay_apart(body):
    proto = model_of(body)
    assert {"x", "y"} <= by_rows(proto)
    x = NUMBERS.standard_normal((4, 4, 4), np.float32)
    alone = [plain_run(proto, {"x": part})["y"] for part in np.split(x, [1, 3])]
    np.testing.assert_allclose(plain_run(proto, {"x": x})["y"], np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize(("body", "reason"), MIXES.items())
def test_rows_that_may_not(body, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        by_rows(model_of(body))


@pytest.mark.parametrize("signature", ["float[1,4] x", "float x", "float[] x", "string[N] x"])
def test_an_input_without_a_batch(signature):
    with pytest.raises(InvalidRequestError, match="input 'x' .* first axis is not a batch"):
        by_rows(model_of("y = Identity(x)", signature))


def test_reduced_precision_allows_one_scale_for_the_batch():
    body = "q, scale, point = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, point)"
    assert by_rows(model_of(body), reduced_precision=True) == {"x", "q", "y"}


def test_no_step_is_batched_across_the_numbers_of_the_rows():
    found = by_rows(model_of(NUMBERS_OF_ROWS + "i = Concat<axis = -1>(row, best)  y = GatherND(x, i)"))
    assert found == {"x", "m", "best", "y"}


def test_a_free_length_is_followed_through_reshapes():
    """As in GPT-2, which then picks each text's last token."""
    body = """s = Shape(x)  n = Gather(s, first)  length = Gather(s, one)  r = Range(first, n, second)
        flat = Flatten<axis = 2>(x)  a = MatMul(flat, w)  t = Concat<axis = 0>(any, length, four)  b = Reshape(a, t)
        c = Add(b, x)  all = Flatten<axis = 2>(c)  m = ReduceMax<axes = [2], keepdims = 0>(c)
        best = ArgMax<axis = 1, keepdims = 0>(m)  start = Mul(r, length)  i = Add(best, start)  y = Gather(all, i)"""
    assert "y" in by_rows(model_of(body, "float[N,S,4] x"))
    with_positions = body.replace("c = Add(b, x)", "p = Slice(w, zero, length, zero)  c = Add(b, p)")
    assert "y" in by_rows(model_of(with_positions, "float[N,S,4] x"))
    with pytest.raises(InvalidRequestError, match="affect each other"):
        by_rows(
            model_of(body.replace("ArgMax<axis = 1, keepdims = 0>(m)", "Identity(z)"), "float[N,S,4] x, int64[N] z")
        )


def test_attention_and_rotary_embedding():
    body = (
        "q = Unsqueeze(x, one)  c = Slice(x, zero, two, two)  k = RotaryEmbedding(q, c, c)  y = Attention(q, k, q, {})"
    )
    assert "y" in by_rows(model_of(body.format("q"), opset=23))
    with pytest.raises(InvalidRequestError, match="Attention .* affect each other"):  # its rows would meet the heads
        by_rows(model_of(body.format("x"), opset=23))
