"""Which axes of its inputs an operation carries through to its outputs, slice by slice.

A rule labels axes as an einsum does. An axis that has no label, or none in an output, is one that the operation works
across. An operation with no rule is taken to work across all of them.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from nnsched._model.onnx.batching.sizes import Small, Unknown

Labels = Sequence[Hashable]


class UnclearError(Exception):
    """Something that a rule needs is not known before a run."""


@dataclasses.dataclass
class Call:
    """One operation, and what is known of its inputs. An omitted input has the rank 0."""

    attributes: Mapping[str, Any]
    ranks: list[int | None]
    values: list[Small | None]
    given: list[bool]
    outputs: int
    opset: int

    def rank(self, index: int = 0) -> int:
        rank = self.ranks[index]
        if rank is None:
            raise UnclearError
        return rank

    def numbers(self, attribute: str, index: int) -> list[Any] | None:
        """A parameter that is an attribute in old opsets and an input in new ones. None if it is omitted."""
        if attribute in self.attributes:
            return list(self.attributes[attribute])
        if index >= len(self.given) or not self.given[index]:
            return None
        value = self.values[index]
        if value is None:
            raise UnclearError
        return list(value.flat)

    def axes(self, index: int, rank: int | None = None) -> list[int] | None:
        axes = self.numbers("axes", index)
        if any(isinstance(axis, Unknown) for axis in axes or ()):
            raise UnclearError
        return [axis % (rank or self.rank()) for axis in axes] if axes else None

    def axis(self, default: int) -> int:
        return int(self.attributes.get("axis", default)) % self.rank()


class Pattern(NamedTuple):
    inputs: list[Labels]
    outputs: list[Labels]
    broadcasts: bool = True  # whether an input of size 1 on an axis stands for every slice


def _from_the_right(rank: int) -> list[int]:
    return list(range(-rank, 0))


def _elementwise(call: Call) -> Pattern:
    ranks = [call.rank(index) for index in range(len(call.ranks))]
    return Pattern([_from_the_right(rank) for rank in ranks], [_from_the_right(max(ranks))] * call.outputs)


def _across(call: Call, axes: Sequence[int], operands: int = 1) -> Pattern:
    labels = [None if axis in axes else axis for axis in range(call.rank())]
    return Pattern([labels] * operands, [labels] * call.outputs, broadcasts=False)


def _from_axis_on(call: Call, default: int = -1) -> Pattern:
    return _across(call, range(call.axis(default), call.rank()))


def _softmax(call: Call) -> Pattern:
    return _across(call, [call.axis(-1)]) if call.opset >= 13 else _from_axis_on(call, 1)


def _by_first_axis(*operands: int) -> Callable[[Call], Pattern]:
    """Further outputs, such as MaxPool's indices, count across the batch."""

    def rule(call: Call) -> Pattern:
        batched = call.ranks[0] is None or call.rank() > 1
        return Pattern([[0] if batched and index in operands else [] for index in range(max(operands) + 1)], [[0]])

    return rule


def _reduce(call: Call, axes: Sequence[int] | None) -> Pattern:
    if axes is None:
        axes = () if call.attributes.get("noop_with_empty_axes") else range(call.rank())
    (labels,), _, _ = pattern = _across(call, axes)
    kept = [label for label in labels if label is not None]
    return pattern if call.attributes.get("keepdims", 1) else Pattern([labels], [kept])


def _squeeze(call: Call) -> Pattern:
    axes = call.axes(1)
    if axes is None:  # a batch of one would go too
        raise UnclearError
    return Pattern([range(call.rank())], [[axis for axis in range(call.rank()) if axis not in axes]])


def _unsqueeze(call: Call) -> Pattern:
    rank = call.rank() + len(call.numbers("axes", 1) or ())
    added, old = call.axes(1, rank) or (), iter(range(call.rank()))
    return Pattern([range(call.rank())], [[None if axis in added else next(old) for axis in range(rank)]])


def _gather(call: Call) -> Pattern:
    data, indices, axis = list(range(call.rank())), _from_the_right(call.rank(1)), call.axis(0)
    return Pattern([data, indices], [data[:axis] + indices + data[axis + 1 :]])


def _slice(call: Call) -> Pattern:
    return _across(call, call.axes(3) or range(len(call.numbers("starts", 1) or ())))


def _pad(call: Call) -> Pattern:
    pads, axes = call.numbers("pads", 1) or [], call.axes(3) or range(call.rank())
    return _across(call, [axis for index, axis in enumerate(axes) if any(pads[index :: len(axes)])])


def _matmul(call: Call, second: int = 1) -> Pattern:
    left, right = call.rank(), call.rank(second)
    rows = ["row"] if left > 1 else []
    columns = ["column"] if right > 1 else []
    inputs: list[Labels] = [[]] * (second + 1)
    inputs[0], inputs[second] = [*_from_the_right(left - 2), *rows, None], [*_from_the_right(right - 2), None, *columns]
    return Pattern(inputs, [[*_from_the_right(max(left, right) - 2), *rows, *columns]])


def _gemm(call: Call) -> Pattern:
    left, right = "km" if call.attributes.get("transA") else "mk", "nk" if call.attributes.get("transB") else "kn"
    return Pattern([left, right, "mn"[2 - call.rank(2) :] if len(call.ranks) > 2 else ""], ["mn"])


def _einsum(call: Call) -> Pattern:
    terms, arrow, result = call.attributes["equation"].decode().replace(" ", "").partition("->")
    if not arrow:
        raise UnclearError

    def labels(term: str, elided: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *_from_the_right(elided if dots else 0), *after]

    elided = [call.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms.split(","))]
    return Pattern(list(map(labels, terms.split(","), elided)), [labels(result, max(elided))])


def _recurrent(call: Call) -> Pattern:
    first = call.attributes.get("layout", 0)
    sequence, state, result = ([0], [0], [0]) if first else ([None, 0], [None, 0], [None, None, 0])
    return Pattern([sequence, [], [], [], [0], state, state], [result, state, state], broadcasts=False)


def _attention(call: Call) -> Pattern:
    # The mask is broadcast from the right, against four axes.
    mask = [0] if len(call.ranks) > 3 and call.rank(3) == 4 else []
    return Pattern([[0], [0], [0], mask, [0], [0], [0]], [[0]] * call.outputs)


def _rotary_embedding(call: Call) -> Pattern:
    angles = [] if any(call.given[3:]) else [0]  # with positions, they are a table for all rows
    return Pattern([[0], angles, angles, [0]], [[0]], broadcasts=False)


def _each(names: str, rule: Callable[[Call], Pattern]) -> dict[str, Callable[[Call], Pattern]]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Callable[[Call], Pattern]] = {
    **_each(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil
        Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
        Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal
        Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu
        Where Xor Bernoulli RandomNormalLike RandomUniformLike ai.onnx.ml.Binarizer com.microsoft.BiasGelu
        com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu""",
        _elementwise,
    ),
    **_each(
        """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool MaxPool QLinearConv SpaceToDepth
        ai.onnx.ml.Imputer ai.onnx.ml.LinearRegressor ai.onnx.ml.Normalizer ai.onnx.ml.SVMRegressor ai.onnx.ml.Scaler
        ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleRegressor com.microsoft.MatMulNBits com.microsoft.QGemm
        com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool""",
        _by_first_axis(0),
    ),
    **_each(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
        lambda call: _reduce(call, call.axes(1)),
    ),
    **_each("ArgMax ArgMin", lambda call: _reduce(call, [call.axis(0)])),
    **_each("CastLike DequantizeLinear DynamicQuantizeLinear QuantizeLinear", lambda call: _across(call, ())),
    **_each("GRU LSTM RNN", _recurrent),
    **_each("Hardmax LogSoftmax Softmax", _softmax),
    **_each("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _from_axis_on),
    **_each("LpNormalization TopK", lambda call: _across(call, [call.axis(-1)])),
    **_each("MatMul MatMulInteger", _matmul),
    "Attention": _attention,
    "Concat": lambda call: _across(call, [call.axis(0)], len(call.ranks)),
    "CumSum": lambda call: _across(call, call.axes(1) or ()),
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": lambda call: _across(call, [call.axis(0)], 2),
    "Gemm": _gemm,
    "GridSample": _by_first_axis(0, 1),
    "Pad": _pad,
    "QLinearMatMul": lambda call: _matmul(call, 3),
    "RotaryEmbedding": _rotary_embedding,
    "Slice": _slice,
    "Split": lambda call: _across(call, [call.axis(0)]),
    "Squeeze": _squeeze,
    "Transpose": lambda call: Pattern([range(call.rank())], [call.attributes.get("perm", range(call.rank())[::-1])]),
    "Trilu": lambda call: _across(call, range(call.rank())[-2:]),
    "Unsqueeze": _unsqueeze,
    "com.microsoft.Attention": _by_first_axis(0, 3),
    "com.microsoft.SkipLayerNormalization": _by_first_axis(0, 1),
}
