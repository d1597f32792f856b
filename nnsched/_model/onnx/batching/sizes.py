"""Follows the arithmetic that a model does on shapes, to see which sizes grow with the batch.

A small tensor is an array of objects here. Each element is a number or a `Product`.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

Small = NDArray[Any]
LARGEST = 64


class Unknown(enum.Enum):
    """All that most rules need to know of a `Product`."""

    BATCH = enum.auto()  # a fixed multiple of the number of rows
    OTHER = enum.auto()  # the same, whatever the number of rows


BATCH, OTHER = Unknown.BATCH, Unknown.OTHER


@dataclasses.dataclass(frozen=True)
class Product:
    """A positive whole `factor`, times numbers that are known only in a run. Equal `names` stand for equal numbers."""

    factor: int
    names: tuple[str, ...]


Size = int | Product
_ROWS, _SIZE, _serials = "rows", "size of ", itertools.count()
ROWS = Product(1, (_ROWS,))


def named(name: str) -> Product:
    return Product(1, (_SIZE + name,))


def unknown() -> Product:
    """One that is equal to no other."""
    return Product(1, (f"unknown {next(_serials)}",))


def has_rows(element: object) -> bool:
    return isinstance(element, Product) and _ROWS in element.names


def is_length(element: object) -> bool:
    """Whether it is made of the sizes of axes, and so cannot be a code such as -1."""
    return isinstance(element, Product) and all(name.startswith(_SIZE) for name in element.names)


def counts_rows(value: Small | None) -> bool:
    return value is not None and any(map(has_rows, value.flat))


def roughly(value: Small) -> Small:
    """With `BATCH` or `OTHER` for each product."""
    rough = _elementwise(lambda each: BATCH if has_rows(each) else OTHER if isinstance(each, Product) else each, 1)
    return np.asarray(rough(value), object)


def multiply(one: Any, other: Any) -> Any:
    if not (isinstance(one, Product) or isinstance(other, Product)):
        return one * other
    left, right = _as_product(one), _as_product(other)
    if left is None or right is None or (has_rows(left) and has_rows(right)):
        return _arithmetic(operator.mul)(one, other)
    return Product(left.factor * right.factor, tuple(sorted(left.names + right.names)))


def product(factors: Iterable[Any]) -> Any:
    return functools.reduce(multiply, factors, 1)


def divide(one: Any, other: Any) -> Any:
    """It is known only where it leaves no remainder."""
    left, right = _as_product(one), _as_product(other)
    if left and right and not left.factor % right.factor:
        names, divisors = collections.Counter(left.names), collections.Counter(right.names)
        if divisors <= names:
            factor, rest = left.factor // right.factor, tuple(sorted((names - divisors).elements()))
            return Product(factor, rest) if rest else factor
    return _arithmetic(lambda *_: unknown())(one, other)


def _as_product(element: Any) -> Product | None:
    if isinstance(element, numbers.Integral) and int(element) > 0:
        return Product(int(element), ())
    return element if isinstance(element, Product) else None


def evaluate(op_type: str, inputs: Sequence[Small], attributes: Mapping[str, Any]) -> Small | None:
    """The result, or None if it cannot be followed."""
    try:
        result = np.asarray(_OPERATIONS[op_type](*inputs, **attributes), object)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return result if result.size <= LARGEST else None


def _elementwise(function: Callable[..., Any], count: int = 2) -> Any:
    return np.frompyfunc(function, count, 1)


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(one: Any, other: Any) -> Any:
        if has_rows(one) or has_rows(other):
            raise ValueError("the result is no multiple of the rows")
        return unknown() if isinstance(one, Product) or isinstance(other, Product) else function(one, other)

    return apply


def _add(one: Any, other: Any) -> Any:
    if other == 0:
        return one
    return other if one == 0 else _arithmetic(operator.add)(one, other)


def _equal(one: Any, other: Any) -> Any:
    # Exporters compare each size with -1, to spell `expand`.
    if (has_rows(one) or has_rows(other)) and -1 in (one, other):
        return False
    return _arithmetic(operator.eq)(one, other)


def _choose(condition: Any, one: Any, other: Any) -> Any:
    if isinstance(condition, Product):
        return _arithmetic(max)(condition, _arithmetic(max)(one, other))
    return one if condition else other


def _cast(value: Small, to: int, **_: Any) -> Small:
    if to not in (TensorProto.INT32, TensorProto.INT64):
        raise ValueError("not a size")
    whole: Small = _elementwise(lambda each: each if isinstance(each, Product) else int(each), 1)(value)
    return whole


def _slice(value: Small, starts: Any, ends: Any, axes: Any = (0,), steps: Any = (1,)) -> Small:
    (axis,), (start,), (end,), (step,) = axes, starts, ends, steps
    return np.take(value, range(value.shape[axis])[start:end:step], axis)


def _fill(shape: Small, value: TensorProto | None = None) -> Small:
    if np.prod(shape) > LARGEST:
        raise ValueError("not a size")
    return np.full(tuple(shape), 0 if value is None else numpy_helper.to_array(value).item(), object)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _elementwise(_add),
    "Cast": _cast,
    "Concat": lambda *values, axis: np.concatenate(values, axis),
    "ConstantOfShape": _fill,
    "Div": _elementwise(divide),
    "Equal": _elementwise(_equal),
    "Gather": lambda value, indices, axis=0: np.take(value, indices.astype(int), axis),
    "Identity": lambda value: value,
    "Mul": _elementwise(multiply),
    "ReduceProd": lambda value, *_, keepdims=1, **__: np.full((1,) * keepdims, product(value)),
    "Reshape": lambda value, shape, allowzero=0: value.reshape(tuple(shape)),
    "Slice": _slice,
    "Squeeze": lambda value, axes=None: np.squeeze(value, None if axes is None else tuple(axes)),
    "Sub": _elementwise(_arithmetic(operator.sub)),
    "Transpose": lambda value, perm=None: np.transpose(value, perm),
    "Unsqueeze": lambda value, axes: np.expand_dims(value, tuple(axes)),
    "Where": _elementwise(_choose, 3),
}
