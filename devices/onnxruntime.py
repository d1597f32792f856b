"""ONNX Runtime, on any of its execution providers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from nnsched import driver

_CPU = "CPUExecutionProvider"
# Below this, copying the outputs costs less than binding them.
_BIND_BYTES = 1 << 16
_FATAL_ONLY = 4


class OnnxRuntimeDriver(driver.Driver):
    def __init__(self, provider: str = _CPU) -> None:
        if provider not in (available := ort.get_available_providers()):
            raise driver.UnsupportedError(f"ONNX Runtime has no provider {provider!r}, only {', '.join(available)}")
        self._provider = provider

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"onnxruntime": {}}

    def describe(self) -> driver.Description:
        return driver.Description(
            version=ort.__version__,
            type="cpu" if self._provider == _CPU else "accelerator",
            level=driver.Level.L5,
            extensions=("ai.onnx.ml", "com.microsoft"),
        )

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        # The kernel registry is wrong about one operation in five. Loading the operation is not.
        return model.probe(lambda step: _can_exchange(step) and self._try(step) is not None)

    def infer_types(self, model: driver.StepModel) -> Sequence[np.dtype[Any]] | None:
        session = self._try(model)
        if session is None or not all(output.type.startswith("tensor(") for output in session.get_outputs()):
            return None
        names = [output.type.removeprefix("tensor(").removesuffix(")") for output in session.get_outputs()]
        return [np.dtype({"float": "float32", "string": "object"}.get(name, name)) for name in names]

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = options.threads
        # Threads may spin between the operations of a run, but give their cores back when it ends.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if options.preference is not driver.Preference.LATENCY:
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return _Step(self._session(model, settings), model)

    def _try(self, model: driver.StepModel) -> Any:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_prepacking", "1")
        if self._provider != _CPU:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        try:
            return self._session(model, settings)
        except Exception:  # its errors share no other base
            return None

    def _session(self, model: driver.StepModel, settings: Any) -> Any:
        weights = np.frombuffer(model.weights, np.uint8)
        settings.log_severity_level = _FATAL_ONLY
        settings.add_external_initializers_from_files_in_memory([model.WEIGHTS], [weights], [weights.size])
        settings.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        return ort.InferenceSession(model.graph, settings, providers=[self._provider], enable_fallback=False)


def _can_exchange(step: driver.StepModel) -> bool:
    """It loads a model with bfloat16 or narrower inputs and outputs, but cannot pass them to or from numpy."""
    return all(value.dtype.type.__module__ == "numpy" for value in (*step.inputs, *step.outputs))


class _Step(driver.PreparedStep):
    def __init__(self, session: Any, model: driver.StepModel) -> None:
        self._session = session
        self._inputs = [value.name for value in model.inputs]
        self._outputs = [value.name for value in model.outputs]
        self._can_bind = all(value.is_numeric for value in (*model.inputs, *model.outputs))
        self._options = ort.RunOptions()

    def execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        self._options.terminate = False
        if self._can_bind and any(offer is not None and offer.nbytes >= _BIND_BYTES for offer in outputs):
            return self._execute_in_place(inputs, outputs)
        results: list[Any] = self._session.run(
            self._outputs, dict(zip(self._inputs, inputs, strict=True)), self._options
        )
        return results

    def _execute_in_place(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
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

    def abort(self) -> None:
        self._options.terminate = True
