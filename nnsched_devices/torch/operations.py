"""ONNX's operations as PyTorch calls.

A function takes the inputs in order, and the attributes by name, so one serves all the opsets that have moved an
attribute to an input. An operation with an attribute that its function does not name is declined. Nothing here may read
a tensor back or copy one from the host, or it could not be captured.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

DTYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
}
Sizes = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Entry:
    """Inputs from the position `settings` on arrive as Python values, such as a shape or a list of axes.

    `allowed` limits the values of attributes. `outputs` is the most that it gives, and `ranks` are those that its
    first input may have. One that `checks` gives a further result, which is true if its indices were out of range.
    """

    call: Callable[..., Any]
    settings: int = 1 << 31
    floats_only: bool = False
    allowed: Mapping[str, Container[Any]] = dataclasses.field(default_factory=dict)
    outputs: float = 1
    ranks: Container[int | None] | None = None
    since: int = 7  # the opset; earlier ones broadcast by other rules
    checks: bool = False


def _padding(x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes | None, auto_pad: str) -> Sizes:
    """Before each spatial axis, and then after each."""
    if not auto_pad.startswith("SAME"):
        return pads or [0] * 2 * len(kernel)
    axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    totals = [max(0, (size - 1) // stride * stride + (k - 1) * gap + 1 - size) for size, k, stride, gap in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if auto_pad == "SAME_UPPER" else more + less


def _padded(x: Tensor, pads: Sizes, value: float = 0) -> Tensor:
    """`pads` is for the last axes, in ONNX's order."""
    pairs = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    return functional.pad(x, [size for pair in reversed(list(pairs)) for size in pair], value=value) if any(pads) else x


def _conv(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: str = "", dilations: Sizes = (), group: int = 1,
    kernel_shape: Sizes = (), pads: Sizes = (), strides: Sizes = (),
) -> Tensor:  # fmt: skip
    rank = w.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = _padding(x, w.shape[2:], strides, dilations, pads, auto_pad)
    if pads[:rank] != pads[rank:]:
        x, pads = _padded(x, pads), [0] * rank
    return torch.convolution(x, w, b, strides, pads[:rank], dilations, False, [0] * rank, group)


def _conv_transpose(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: str = "", dilations: Sizes = (), group: int = 1,
    kernel_shape: Sizes = (), output_padding: Sizes = (), pads: Sizes = (), strides: Sizes = (),
) -> Tensor:  # fmt: skip
    ones, zeros = [1] * (w.ndim - 2), [0] * (w.ndim - 2)
    y = torch.convolution(x, w, b, strides or ones, zeros, dilations or ones, True, output_padding or zeros, group)
    return _padded(y, [-size for size in pads])


def _pool(
    kind: str, x: Tensor, *, kernel_shape: Sizes, auto_pad: str = "", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Sizes = (), pads: Sizes = (), storage_order: int = 0, strides: Sizes = (),
) -> Tensor:  # fmt: skip
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool = functools.partial(getattr(functional, f"{kind}_pool{rank}d"), kernel_size=kernel_shape, stride=strides)
    if pads[:rank] == pads[rank:] and all(2 * pad <= size for pad, size in zip(pads, kernel_shape, strict=False)):
        own = {"dilation": dilations} if kind == "max" else {"count_include_pad": bool(count_include_pad)}
        return pool(x, padding=pads[:rank], ceil_mode=bool(ceil_mode), **own)
    # It pads only evenly, and by at most half a window. No window may start in the padding at the end.
    starts = (size + pad for size, pad in zip(x.shape[2:], pads, strict=False))
    kept = (
        ...,
        *(slice(-(-size // stride) if ceil_mode else None) for size, stride in zip(starts, strides, strict=True)),
    )
    if kind == "max":
        return pool(_padded(x, pads, -math.inf), dilation=dilations, ceil_mode=bool(ceil_mode))[kept]
    counted = _padded(torch.ones_like(x[:1, :1]), pads, count_include_pad)
    return (pool(_padded(x, pads), ceil_mode=bool(ceil_mode)) / pool(counted, ceil_mode=bool(ceil_mode)))[kept]


def _resize(
    x: Tensor, roi: Any = None, scales: Sequence[float] | None = None, sizes: Sizes | None = None, *,
    antialias: int = 0, axes: Sizes = (), coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = 0, exclude_outside: int = 0, extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "", mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> Tensor:  # fmt: skip
    axes, transformation = axes or range(x.ndim), coordinate_transformation_mode
    olds = [x.shape[axis] for axis in axes]
    # In float32, as ONNX Runtime does it.
    news = sizes or (torch.tensor(olds) * torch.tensor(scales)).long().tolist()
    factors = [new / old for new, old in zip(news, olds, strict=True)] if sizes else scales or ()
    is_repetition = (mode, transformation, nearest_mode) == ("nearest", "asymmetric", "floor")
    for axis, old, new, factor in zip(axes, olds, news, factors, strict=True):
        if is_repetition and factor > 1 and factor % 1 == 0:
            after = axis % x.ndim + 1
            x = x.unsqueeze(after).expand(*x.shape[:after], int(factor), *x.shape[after:])
            x = x.flatten(after - 1, after)
        elif factor != 1:
            at = torch.arange(new, dtype=torch.float32, device=x.device)
            # A tensor, since CUDA multiplies by the reciprocal of a number, and could round to another pixel.
            divisor = torch.full_like(at, max(new - 1, 1) if transformation == "align_corners" else factor)
            if transformation == "align_corners":
                at = at * (old - 1) / divisor
            elif transformation == "asymmetric" or (transformation == "pytorch_half_pixel" and new == 1):
                at = at / divisor
            else:
                at = (at + 0.5) / divisor - 0.5
            x = _sampled(x, axis % x.ndim, at.clamp(0, old - 1), nearest_mode if mode == "nearest" else None)
    return x


def _sampled(x: Tensor, axis: int, at: Tensor, rounding: str | None) -> Tensor:
    if rounding:
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        rounded = (at + shift).ceil() if rounding in ("ceil", "round_prefer_floor") else (at + shift).floor()
        return x.index_select(axis, rounded.long())
    weights = (at - at.floor()).to(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return torch.lerp(x.index_select(axis, at.floor().long()), x.index_select(axis, at.ceil().long()), weights)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if c is None:
        return a @ b * alpha
    return torch.addmm(c, a, b, alpha=alpha, beta=beta) if a.ndim == 2 else a @ b * alpha + c * beta


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5,
    momentum: float = 0, spatial: int = 1, training_mode: int = 0,
) -> Tensor:  # fmt: skip
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    return functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)


def _softmax(function: Callable[..., Tensor], x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


def _reduce(
    function: Callable[..., Tensor], x: Tensor, axes: Sizes | None = None, *, keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:  # fmt: skip
    if not axes and noop_with_empty_axes:
        return x
    axes = axes or tuple(range(x.ndim))
    if function in (torch.amax, torch.amin) and not all(x.shape[axis] for axis in axes):
        return torch.full_like(x.sum(axes, bool(keepdims)), -math.inf if function is torch.amax else math.inf)
    return function(x, axes, bool(keepdims)).to(x.dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


def _reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Sizes | int) -> Tensor:
    listed = [axes] if isinstance(axes, int) else axes
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(listed)) for axis in listed), x)


def _slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Tensor:
    for axis, start, end, step in zip(
        axes or itertools.count(), starts, ends, steps or itertools.repeat(1), strict=False
    ):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, min(step, max(size, 1))),)]
    return x


def _split(x: Tensor, split: Sizes | None = None, *, count: int, axis: int = 0, num_outputs: int = 0) -> Any:
    size = -(-x.shape[axis] // count)
    return x.split(split or [max(0, min(size, x.shape[axis] - part * size)) for part in range(count)], axis)


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> tuple[Tensor, Tensor]:
    """On a GPU a bad index would wreck the whole context. So it is wrapped, and reported afterwards."""
    size, axis = x.shape[axis], axis % x.ndim
    taken = x.index_select(axis, indices.reshape(-1) % max(size, 1))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return taken.reshape(shape), ((indices < -size) | (indices >= size)).any()


def _pad(x: Tensor, pads: Sizes, value: Any = None, axes: Sizes | None = None, *, mode: str = "") -> Tensor:
    every = [0] * 2 * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        every[axis % x.ndim], every[axis % x.ndim + x.ndim] = pads[place], pads[place + len(pads) // 2]
    grown = _padded(x, [max(size, 0) for size in every], (value[0] if isinstance(value, list) else value) or 0)
    return _padded(grown, [min(size, 0) for size in every])


def _filled(shape: Sizes, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape) if value is None else torch.full(shape, value.item(), dtype=value.dtype)


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count = max(0, -int((start.item() - limit.item()) // delta.item()))
    return start + delta * torch.arange(count, dtype=start.dtype, device=start.device)


def _unary(function: Callable[[Tensor], Tensor], *, floats_only: bool = True) -> Entry:
    return Entry(lambda x: function(x), floats_only=floats_only, since=1)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Entry:
    return Entry(lambda *tensors: functools.reduce(function, tensors))


_floats = functools.partial(Entry, floats_only=True)
_spatial = functools.partial(_floats, ranks=(3, 4, 5, None))
_RESIZES: dict[str, Container[Any]] = {
    "antialias": [0],
    "coordinate_transformation_mode": ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"],
    "keep_aspect_ratio_policy": ["stretch"],
    "mode": ["linear", "nearest"],
}
# `Shape` may be known before its input is, so its function reads no element. `Range` reads all its inputs back.
TABLE: dict[str, Entry] = {
    **{name: _unary(getattr(torch, name.lower())) for name in ["Ceil", "Cos", "Erf", "Exp", "Floor", "Log"]},
    **{name: _unary(getattr(torch, name.lower())) for name in ["Reciprocal", "Round", "Sigmoid", "Sin", "Sqrt"]},
    "Tanh": _unary(torch.tanh),
    **{name: _unary(getattr(functional, name.lower())) for name in ["HardSwish", "Mish", "Softplus", "Softsign"]},
    **{name: _unary(getattr(torch, name.lower()), floats_only=False) for name in ("Abs", "Neg", "Relu")},
    **{name: _variadic(getattr(torch, name.lower())) for name in ("Add", "Greater", "Less", "Mul", "Sub")},
    **{name: _variadic(getattr(torch, f"logical_{name.lower()}")) for name in ("And", "Or", "Xor")},
    "Equal": _variadic(torch.eq),
    "GreaterOrEqual": _variadic(torch.ge),
    "LessOrEqual": _variadic(torch.le),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Sum": _variadic(torch.add),
    "Div": Entry(lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")),
    "Pow": _floats(lambda x, y: torch.pow(x, y).to(x.dtype)),
    "Not": _unary(torch.logical_not, floats_only=False),
    "Where": Entry(lambda condition, a, b: torch.where(condition, a, b)),
    "Cast": Entry(lambda x, *, to, saturate=1, round_mode="": x.to(DTYPES[to]), allowed={"to": DTYPES}),
    "Clip": Entry(_clip),
    "Elu": _floats(lambda x, *, alpha=1.0: functional.elu(x, alpha)),
    "Gelu": _floats(lambda x, *, approximate="none": functional.gelu(x, approximate=approximate)),
    "HardSigmoid": _floats(lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1)),
    "LeakyRelu": _floats(lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha)),
    "PRelu": _floats(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "Softmax": _floats(functools.partial(_softmax, torch.softmax)),
    "LogSoftmax": _floats(functools.partial(_softmax, torch.log_softmax)),
    "MatMul": _floats(lambda a, b: a @ b),
    "Gemm": _floats(_gemm),
    "Conv": _spatial(_conv),
    "ConvTranspose": _spatial(_conv_transpose, allowed={"auto_pad": ["NOTSET", "VALID"]}),
    "MaxPool": _spatial(functools.partial(_pool, "max")),
    "AveragePool": _spatial(functools.partial(_pool, "avg"), allowed={"dilations": [[1] * n for n in (1, 2, 3)]}),
    "GlobalAveragePool": _spatial(lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True)),
    "GlobalMaxPool": _spatial(lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True)),
    "BatchNormalization": _floats(_batch_norm, allowed={"spatial": [1], "training_mode": [0]}),
    "InstanceNormalization": _floats(lambda x, w, b, *, epsilon=1e-5: torch.group_norm(x, len(w), w, b, epsilon)),
    "LayerNormalization": _floats(_layer_norm),
    "Resize": _floats(_resize, settings=1, allowed=_RESIZES, since=11),
    "ReduceMax": _floats(functools.partial(_reduce, torch.amax), settings=1),
    "ReduceMean": _floats(functools.partial(_reduce, torch.mean), settings=1),
    "ReduceMin": _floats(functools.partial(_reduce, torch.amin), settings=1),
    "ReduceSum": Entry(functools.partial(_reduce, torch.sum), settings=1),
    "ArgMax": _floats(
        lambda x, *, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
        allowed={"select_last_index": [0]},
    ),
    "Identity": Entry(lambda x: x),
    "Dropout": Entry(lambda x, ratio=None, *, seed=0: x),  # one that is told whether to train is declined
    "Shape": Entry(lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64)),
    "Reshape": Entry(_reshape, settings=1),
    "Flatten": Entry(lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Squeeze": Entry(lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(), settings=1),
    "Unsqueeze": Entry(_unsqueeze, settings=1),
    "Transpose": Entry(lambda x, *, perm=(): x.permute(perm or list(reversed(range(x.ndim))))),
    "Concat": Entry(lambda *tensors, axis: torch.cat(tensors, axis)),
    "Split": Entry(_split, settings=1, outputs=math.inf),
    "Slice": Entry(_slice, settings=1),
    "Gather": Entry(_gather, checks=True),
    "Expand": Entry(lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)), settings=1),
    "Tile": Entry(lambda x, repeats: x.repeat(repeats), settings=1),
    "Pad": Entry(_pad, settings=1, allowed={"mode": ["constant"]}),
    "Trilu": Entry(lambda x, k=None, *, upper=1: x.triu(k or 0) if upper else x.tril(k or 0), settings=1),
    "ConstantOfShape": Entry(_filled, settings=0),
    "Range": Entry(_range),
}
