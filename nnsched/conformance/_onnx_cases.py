"""The models that every driver for ONNX is tried on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx.parser

from nnsched.conformance._case import Case


def standard_cases() -> Iterator[Case]:
    x, z, w = np.random.default_rng(0).standard_normal((3, 160, 160), np.float32)
    xyz = "(float[160, 160] x, float[160, 160] z) => (float[160, 160] y)"
    xy, free = "(float[160, 160] x) => (float[160, 160] y)", "(float[N, M] x) => (float[N, M] y)"
    branches = "then_branch = t() => (float[160, 160] a) { a = Relu(x) }, else_branch = e() => (float[160, 160] b) { b = Neg(x) }"  # noqa: E501
    words, counts = np.array(["", "na\u00efve", "end\0"], object), np.arange(6)
    for name, text, inputs, expected in (
        ("Relu", f"{xy} {{ y = Relu(x) }}", {"x": x}, [np.maximum(x, 0)]),
        ("two inputs", f"{xyz} {{ y = Sub(x, z) }}", {"x": x, "z": z}, [x - z]),
        ("one input twice", f"{xy} {{ y = Add(x, x) }}", {"x": x}, [x + x]),
        ("large weights", f"{xy} {{ y = MatMul(x, w) }}", {"x": x}, [x @ w]),
        ("nothing to do", f"{xy} {{ y = Identity(x) }}", {"x": x}, [x]),
        ("two outputs", f"{xy[:-1]}, float[160, 160] v) {{ v = Neg(x) y = Relu(v) }}", {"x": x}, [-x * (x < 0), -x]),
        ("a scalar", "(float x) => (float y) { y = Neg(x) }", {"x": x[0, 0]}, [-x[0, 0]]),
        ("integers", "(int64[6] x) => (int64[6] y) { y = Add(x, x) }", {"x": counts}, [2 * counts]),
        ("free sizes", f"{free} {{ y = Relu(x) }}", {"x": x}, [np.maximum(x, 0)]),
        ("no elements", f"{free} {{ y = Relu(x) }}", {"x": x[:0]}, [x[:0]]),
        ("a size from the data", "(float[160, 160] x) => (int64[2, N] y) { y = NonZero(x) }", {"x": x * (x > 0)}, [np.array(np.nonzero(x > 0))]),  # noqa: E501
        ("If", f"(float[160, 160] x, bool c) => (float[160, 160] y) {{ y = If(c) <{branches}> }}", {"x": x, "c": np.False_}, [-x]),  # noqa: E501
        ("strings", "(string[3] x) => (string[3] y) { y = Identity(x) }", {"x": words}, [words]),
    ):  # fmt: skip
        yield Case(name, _parse(text, w=w), inputs, dict(zip(("y", "v"), expected, strict=False)))


def hard_cases() -> Iterator[Case]:
    """Engines are known to differ on these. None overflows."""
    for dtype in map(np.dtype, ("int8", "uint8", "int32", "int64")):
        ends = np.iinfo(dtype)
        x = np.array([ends.max, ends.max - 1, ends.max - 7, ends.min + 9, ends.min + 1, 100], dtype)
        z = np.array([1, 3, 7, 7, 1, 60], dtype)
        quotient = np.sign(x) * (np.abs(x) // z)
        results = {"Sub": x - z, "Div": quotient, "Mod": x % z, "Min": np.minimum(x, x - z), "Equal": x == x - z}
        for kind, y in results.items():
            given = "bool" if kind == "Equal" else dtype.name
            second = z if kind in ("Sub", "Div", "Mod") else x - z
            text = f"({dtype}[6] x, {dtype}[6] z) => ({given}[6] y) {{ y = {kind}(x, z) }}"
            yield Case(f"{kind} near the ends of {dtype}", _parse(text), {"x": x, "z": second}, {"y": y})

    x = np.random.default_rng(0).integers(0, 3, (5, 70)).astype(np.float32)
    ranks, k = np.argsort(-x, axis=1, kind="stable")[:, :40], np.array([40])
    for name, text, y in (
        ("ArgMax", "(int64[5] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }", x.argmax(1)),
        ("ArgMin", "(int64[5] y) { y = ArgMin<axis = 1, keepdims = 0>(x) }", x.argmin(1)),
        ("TopK", "(int64[5, 40] y) { v, y = TopK(x, k) }", ranks),
    ):
        yield Case(f"ties in {name}", _parse(f"(float[5, 70] x) => {text}", k=k), {"x": x}, {"y": y})


def scores(rows: int, *, other_rows: int | None = None) -> Case:
    """One model at any size: a reduction, and broadcasts of rows against weights. `other_rows` makes it invalid."""
    numbers = np.random.default_rng(0)
    w, mean, prior = (numbers.standard_normal(shape, np.float32) / 8 for shape in ((64, 64), (1, 24, 64), (1, 24)))
    text = """(float[N, 1, 64] x, float[M, 24] z) => (float[N, 24] y) {
        a = MatMul(x, w)  d = Sub(a, mean)  p = Mul(d, d)  s = ReduceSum<keepdims = 0>(p, axis)
        t = Sub(prior, s)  y = Add(t, z) }"""
    x, z = numbers.standard_normal((rows, 1, 64), np.float32), numbers.random((other_rows or rows, 24), np.float32)
    expected = {} if other_rows else {"y": prior - ((x @ w - mean) ** 2).sum(2) + z}
    return Case(
        f"{rows} rows", _parse(text, w=w, mean=mean, prior=prior, axis=np.array([2])), {"x": x, "z": z}, expected
    )


def _parse(text: str, **weights: Any) -> Any:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model
