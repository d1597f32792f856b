"""Runs a compiled model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched import driver

from .engine import as_array, as_tensor

_INT32 = np.iinfo(np.int32)
# Exporters write the ends of int64's range for "no bound". Cutting those to int32's keeps their meaning.
_UNBOUNDED = (1 << 63) - 2


def too_wide(array: NDArray[np.int64]) -> NDArray[np.int64]:
    """The values that its 32-bit integer arithmetic would get wrong."""
    wide = array[(array < _INT32.min) | (array > _INT32.max)]
    return wide[(wide > -_UNBOUNDED) & (wide < _UNBOUNDED)]


def _narrowed(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype != np.int64 or not array.size or (_INT32.min <= array.min() and array.max() <= _INT32.max):
        return array
    wide = too_wide(array)
    if wide.size:
        raise ValueError(f"{name!r} holds {wide[0]}, and OpenVINO computes integers in 32 bits")
    return np.asarray(array.clip(_INT32.min, _INT32.max))


class Step(driver.PreparedStep):
    # After a cancel or a failure, some nodes of the compiled model have the new shapes while they remember the old
    # ones. A request of the old size then gets the failed one's results. A new infer request does not cure that.
    survives_errors = False

    def __init__(
        self,
        model: driver.StepModel | driver.CacheFiles | driver.LoadedModel,
        compile_for: Callable[[tuple[int, ...]], Any],
        raise_if_at_fault: Callable[[Exception], None],
    ) -> None:
        self._model, self._raise_if_at_fault = model, raise_if_at_fault
        self._request: Any = None

        @functools.lru_cache(maxsize=8)
        def variant(ranks: tuple[int, ...]) -> tuple[Any, list[tuple[int, ...] | None], bool]:
            compiled = compile_for(ranks)
            taken = {name for port in compiled.inputs for name in port.names}
            ports = compiled.outputs[: len(model.outputs)]
            return (
                compiled.create_infer_request(),
                [_shape_to_bind(port, taken) for port in ports],
                _has_one_thread(compiled),
            )

        self._variant = variant
        shapes = [value.shape for value in model.inputs if value.shape is not None]
        if len(shapes) == len(model.inputs):
            variant(tuple(map(len, shapes)))

    def execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        try:
            return self._execute(inputs, outputs)
        except RuntimeError as error:
            self._raise_if_at_fault(error)
            raise

    def _execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        request, shapes, has_one_thread = self._variant(tuple(array.ndim for array in inputs))
        self._request = request
        # Some are copies, which the request does not keep alive.
        names = (info.name for info in self._model.inputs)
        given = [np.require(array, requirements="W") for array in map(_narrowed, inputs, names)]
        for index, array in enumerate(given):
            request.set_input_tensor(index, as_tensor(array))
        results: list[NDArray[Any] | None] = []
        for index, (shape, offer, info) in enumerate(zip(shapes, outputs, self._model.outputs, strict=True)):
            # A binding lasts, so an output is bound every time or never.
            if shape and info.is_numeric:
                target = offer if offer is not None and offer.shape == shape else np.empty(shape, info.dtype)
                request.set_output_tensor(index, as_tensor(target))
                results.append(target)
            else:
                results.append(None)
        if has_one_thread:  # then `infer` drops every error and cancellation, and leaves the last run's results
            request.start_async()
            request.wait()
        else:
            request.infer(share_outputs=True)
        return [
            as_array(request.get_output_tensor(index), info.dtype) if bound is None else bound
            for index, (bound, info) in enumerate(zip(results, self._model.outputs, strict=True))
        ]

    def trim(self) -> None:
        if self._request is not None:
            self._request.get_compiled_model().release_memory()

    def abort(self) -> None:
        if self._request is not None:
            self._request.cancel()


def _has_one_thread(compiled: Any) -> bool:
    """It may have fewer than it was told to use."""
    name = "INFERENCE_NUM_THREADS"
    return name in compiled.get_property("SUPPORTED_PROPERTIES") and compiled.get_property(name) == 1


def _shape_to_bind(port: Any, input_names: set[str]) -> tuple[int, ...] | None:
    """The shape of an output, if it is safe to have the engine write it in place."""
    # It does not check the size of an output that it is given. And where it has dropped an operation that does
    # nothing, one tensor serves two ports: binding the output would then replace an input.
    if not port.partial_shape.is_static or len(port.names) > 1 or port.names & input_names or not all(port.shape):
        return None
    return tuple(port.shape)
