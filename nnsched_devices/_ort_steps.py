"""Runs a session of ONNX Runtime on shared memory, or on buffers in a GPU's own."""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from nnsched import driver

from ._ort_providers import FATAL_ONLY, Provider

if TYPE_CHECKING:  # it imports onnx, which the CPU's workers do without
    from ._ort_guards import Guards

# To bind one input or output takes as long as to copy so many bytes, and all have to be bound if any is.
_BYTES_A_BINDING = 1 << 15


class GpuBuffer:
    """`driver.Buffer`. It takes over what the engine has allocated for an output, so nothing is copied into it."""

    def __init__(self, provider: Provider, info: driver.ValueInfo) -> None:
        self._provider, self.shape = provider, info.fixed_shape or ()
        self._most = math.prod(self.shape)
        self.value: Any = None

    def __del__(self) -> None:
        with self._provider.turn:
            self.value = None

    def take(self, value: Any) -> bool:
        """Whether it fits."""
        fits = math.prod(value.shape()) <= self._most
        if fits:
            self.value, self.shape = value, tuple(value.shape())
        return fits

    def read(self) -> NDArray[Any]:
        with self._provider.turn:
            return np.asarray(self.value.numpy())

    def write(self, array: NDArray[Any]) -> None:
        provider = self._provider
        with provider.turn:
            self.take(ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), provider.memory, provider.index))


class Step(driver.PreparedStep):
    survives_errors = True  # unless its provider says otherwise

    def __init__(
        self,
        provider: Provider,
        session: Any,
        model: driver.StepModel | driver.CacheFiles,
        weights: memoryview | None,
        guards: "Guards | None" = None,
    ) -> None:
        """The session has the outputs of the `guards` too."""
        self._guards = guards
        self._provider, self._session, self._weights = provider, session, weights  # the session points into them
        self._inputs = [value.name for value in model.inputs]
        self._outputs = [value.name for value in model.outputs] + (guards.outputs if guards else [])
        self._can_bind = all(value.is_numeric for value in (*model.inputs, *model.outputs))
        self._options = ort.RunOptions()
        # The wrapper only checks the names again, in a time that grows with the square of their number.
        self._run = session.run if provider.memory else session._sess.run  # noqa: SLF001
        self._bytes_worth_binding = _BYTES_A_BINDING * (2 + len(self._inputs) + len(self._outputs))

    def __del__(self) -> None:
        with self._provider.turn:
            self._session = self._run = None

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        if self._guards is None:
            return self._execute(inputs, outputs)
        results = self._execute(inputs, [*outputs, *[None] * len(self._guards.outputs)])
        self._guards.check(results[len(outputs) :])
        return results[: len(outputs)]

    def _execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        self._options.terminate = False
        try:
            if self._provider.memory:
                with self._provider.turn:
                    return self._execute_on_a_gpu(inputs, outputs)
            if (
                self._can_bind
                and sum([each.nbytes for each in outputs if each is not None]) >= self._bytes_worth_binding
            ):
                return self._execute_in_place(inputs, outputs)
            return self._execute_plainly(inputs)
        except Exception as error:
            self._provider.raise_if_at_fault(error)
            raise

    def trim(self) -> None:
        """It shrinks its arena only at the end of a run. One that is stopped before its first operation will do."""
        arenas = f"cpu:0;gpu:{self._provider.index}" if self._provider.is_nvidia else "cpu:0"
        options, binding = ort.RunOptions(), self._session.io_binding()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
        options.terminate, options.log_severity_level = True, FATAL_ONLY
        with contextlib.suppress(Exception), self._provider.turn:
            binding.bind_output(self._outputs[0])
            self._session.run_with_iobinding(binding, options)
        if self._provider.memory == "webgpu":  # it frees one run's buffers in the next, and this is a tiny one
            self._provider.status()

    def abort(self) -> None:
        self._options.terminate = True

    def _execute_plainly(self, inputs: Sequence[Any]) -> list[Any]:
        feeds = dict(zip(self._inputs, inputs, strict=True))
        results: list[Any] = self._run(self._outputs, feeds, self._options)
        return results

    def _execute_in_place(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> list[Any]:
        binding = self._session.io_binding()
        for name, array in zip(self._inputs, inputs, strict=True):
            binding.bind_cpu_input(name, array)
        for name, offer in zip(self._outputs, outputs, strict=True):
            if offer is None:
                binding.bind_output(name)
            else:  # a wrong shape is an error, never a wrong result
                binding.bind_output(name, "cpu", 0, offer.dtype, offer.shape, offer.ctypes.data)
        self._session.run_with_iobinding(binding, self._options)
        bound = binding.get_outputs()
        return [value.numpy() if offer is None else offer for value, offer in zip(bound, outputs, strict=True)]

    def _execute_on_a_gpu(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        if not self._can_bind or not any(isinstance(each, GpuBuffer) for each in (*inputs, *outputs)):
            return self._execute_plainly([each.read() if isinstance(each, GpuBuffer) else each for each in inputs])
        binding = self._session.io_binding()
        for name, given in zip(self._inputs, inputs, strict=True):
            if isinstance(given, GpuBuffer):
                binding.bind_ortvalue_input(name, given.value)
            else:
                binding.bind_cpu_input(name, given)
        for name, offer in zip(self._outputs, outputs, strict=True):
            if isinstance(offer, GpuBuffer):
                binding.bind_output(name, self._provider.memory, self._provider.index)
            else:
                binding.bind_output(name)
        self._session.run_with_iobinding(binding, self._options)
        binding.synchronize_outputs()
        binding.clear_binding_inputs()  # an output keeps its binding, which would keep all the values before it
        pairs = zip(binding.get_outputs(), outputs, strict=True)
        return [
            offer if isinstance(offer, GpuBuffer) and offer.take(value) else value.numpy() for value, offer in pairs
        ]
