"""A model's inputs and outputs as its config presents them, and whether the two agree."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from tritonclient.grpc import model_config_pb2

from nnsched import InvalidModelError, InvalidRequestError, UnsupportedError
from nnsched._arrays import datatypes
from nnsched._graph import ValueInfo

Shape = tuple[int, ...]  # with -1 for any size


@dataclasses.dataclass(frozen=True)
class Port:
    """`shape` is what clients see, and `own_shape` what the model does. Both have any batch axis. None is any shape."""

    subject: str
    datatype: str
    shape: Shape | None
    own_shape: Shape | None
    takes_own_shape: bool = False

    @functools.cached_property
    def fixed_bytes(self) -> int:
        """0 unless they are always the same."""
        if self.shape is None or -1 in self.shape or self.datatype == "BYTES":
            return 0
        return math.prod(self.shape) * datatypes.dtype_for(self.datatype, self.subject).itemsize

    def for_model(self, array: NDArray[Any]) -> NDArray[Any]:
        datatype = datatypes.datatype_of(array.dtype)
        if datatype != self.datatype:
            raise InvalidRequestError(f"{self.subject} is {datatype}; expected {self.datatype}")
        if self.shape is None or self.own_shape is None:
            return array
        if self.takes_own_shape and _fits(array.shape, self.own_shape):
            return array
        return self._reshaped(array, self.shape, self.own_shape)

    def for_client(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.shape is None or self.own_shape is None or self.shape == self.own_shape:
            return array
        return self._reshaped(array, self.own_shape, self.shape)

    def _reshaped(self, array: NDArray[Any], old: Shape, new: Shape) -> NDArray[Any]:
        """The free axes keep their sizes, in order."""
        if not _fits(array.shape, old):
            raise InvalidRequestError(f"{self.subject} has shape {list(array.shape)}; expected {list(old)}")
        if old == new:
            return array
        free = (size for size, allowed in zip(array.shape, old, strict=True) if allowed == -1)
        return array.reshape([next(free) if size == -1 else size for size in new])


def type_number(datatype: str) -> int:
    """As a config has it."""
    number: int = model_config_pb2.DataType.Value(f"TYPE_{datatype.replace('BYTES', 'STRING')}")
    return number


def checked_datatype(info: ValueInfo, data_type: int, subject: str) -> str:
    """The model's. `data_type` is the config's, or 0."""
    datatype = datatypes.datatype_of(info.dtype) if info.kind == "tensor" else None
    if datatype is None:
        what = f"a tensor of {info.dtype}" if info.kind == "tensor" else f"no tensor but of the kind {info.kind!r}"
        raise UnsupportedError(f"{subject} is {what}, which the protocol cannot carry")
    if data_type not in (0, type_number(datatype)):
        given, own = map(model_config_pb2.DataType.Name, (data_type, type_number(datatype)))
        raise InvalidModelError(f"config.pbtxt gives {subject} the data_type {given}, but it is {own}")
    return datatype


def check_dims(info: ValueInfo, shape: Shape, subject: str) -> None:
    """`shape` is the config's, with any batch axis. It may fix a free axis, and not free a fixed one."""
    own = _shape_of(info)
    if own is not None and not _fits(shape, own):
        raise InvalidModelError(f"config.pbtxt gives {subject} the shape {list(shape)}, but it has {list(own)}")


def port_for(info: ValueInfo, entry: Any, *, has_batch: bool, subject: str) -> Port:
    """`entry` is the config's, and may be empty."""
    datatype, own = checked_datatype(info, entry.data_type, subject), _shape_of(info)
    batch: Shape = (-1,) if has_batch else ()
    if has_batch and own is not None and own[:1] != batch:
        raise InvalidModelError(
            f"config.pbtxt has a max_batch_size, but {subject} has the shape {list(own)}, with no free first axis"
        )
    if not entry.dims:
        if entry.HasField("reshape"):
            raise InvalidModelError(f"config.pbtxt gives {subject} a reshape, but no dims")
        if own == batch:  # Triton's tensors have at least one axis of their own
            return Port(subject, datatype, (*batch, 1), own, takes_own_shape=True)
        return Port(subject, datatype, own, own)
    if any(size < 1 and size != -1 for size in (*entry.dims, *entry.reshape.shape)):
        raise InvalidModelError(f"config.pbtxt gives {subject} a size that is neither positive nor -1")
    shape = inner = (*batch, *entry.dims)
    if entry.HasField("reshape"):
        inner = (*batch, *entry.reshape.shape)
        if _fixed_runs(shape) != _fixed_runs(inner):
            raise InvalidModelError(
                f"config.pbtxt reshapes {subject} from {list(shape)} to {list(inner)}, which differ"
            )
    if own == () and set(inner) == {1}:
        inner = ()
    check_dims(info, inner, subject)
    return Port(subject, datatype, shape, inner)


def _shape_of(info: ValueInfo) -> Shape | None:
    return None if info.shape is None else tuple(size if isinstance(size, int) else -1 for size in info.shape)


def _fits(shape: Sequence[int], allowed: Shape) -> bool:
    return len(shape) == len(allowed) and all(most in (-1, size) for size, most in zip(shape, allowed, strict=True))


def _fixed_runs(shape: Shape) -> list[int]:
    """The elements before, between and after its free axes."""
    free = [axis for axis, size in enumerate(shape) if size == -1]
    return [math.prod(shape[start + 1 : end]) for start, end in zip([-1, *free], [*free, len(shape)], strict=True)]
