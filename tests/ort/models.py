"""Models for sessions, and a way to compare what two sessions give."""

import numpy as np
import onnxruntime

from tests.graphs import X, parse

GATHER = parse("(float[N] x, int64[M] i) => (float[M] y, float z) { y = Gather(x, i)  z = ReduceSum<keepdims = 0>(x) }")
GATHER.producer_name, GATHER.doc_string, GATHER.model_version = "a tool", "what it does", 3
GATHER.metadata_props.add(key="character", value="a\nb")
KINDS = parse(
    """(string[N] words, optional(float[2]) maybe, float[1, 2] p) =>
    (string[N] same, bool has, seq(map(int64, float)) odds, seq(float[1, 2]) listed) {
    same = Identity(words)  has = OptionalHasElement(maybe)  listed = SequenceConstruct(p, p)
    odds = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(p) }""",
    domains=', "ai.onnx.ml": 3',
)
ENDLESS = parse("""(float x) => (float y) { yes = Constant<value = bool {1}>()  y = Loop("", yes, x)
    <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c)  w = Neg(v) }> }""")
FEED = {**X, "i": np.int64([1, 0])}
random = np.random.default_rng(0)
# Each level of optimisation rounds this in a way of its own. `scale` may be overridden, which holds back one fusion.
FUSIBLE = parse(
    """(float[N, 16, 8, 8] x) => (float[N, 16, 6, 6] y, float[N, 16, 6, 6] z) {
    c = Conv(x, w)  b = BatchNormalization(c, scale, bias, mean, variance)  y = Relu(b)
    root = Constant<value = float {1.4142135}>()  one = Constant<value = float {1}>()
    half = Constant<value = float {0.5}>()  d = Div(b, root)  e = Erf(d)  f = Add(e, one)  g = Mul(b, f)
    z = Mul(g, half) }""",
    **{
        name: random.uniform(0.5, 1.5, shape).astype("f") - (name == "w")
        for name, shape in {"w": (16, 16, 3, 3), "scale": 16, "bias": 16, "mean": 16, "variance": 16}.items()
    },
)
FUSIBLE.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
IMAGE = {"x": random.standard_normal((2, 16, 8, 8), "f")}


def source(model):
    return model.SerializeToString() if hasattr(model, "SerializeToString") else model


def plain(model, *arguments, **options):
    return onnxruntime.InferenceSession(source(model), *arguments, **options)


def spelt(value):
    """Equal only for the same types and the same bits."""
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype == object else value.tobytes()
        return type(value), value.dtype, value.shape, value.flags.writeable, content
    if isinstance(value, onnxruntime.OrtValue):
        return type(value), value.data_type(), spelt(value.numpy())
    if isinstance(value, list | tuple):
        return type(value), list(map(spelt, value))
    if isinstance(value, dict):
        return {key: spelt(each) for key, each in value.items()}
    fields = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    if type(value).__module__.startswith("onnxruntime") and not hasattr(value, "__members__"):
        return type(value), {name: spelt(getattr(value, name)) for name in fields}
    return type(value), value


def outcome(call, *arguments, with_text=True):
    try:
        return spelt(call(*arguments))
    except Exception as error:
        return type(error), with_text and not isinstance(error, TypeError) and str(error)  # which has addresses
