"""ONNX Runtime's native IOBinding, for a hosted session."""

from collections.abc import Callable, Mapping
from typing import Any

from onnxruntime.capi.onnxruntime_pybind11_state import OrtDevice, SessionIOBinding

from nnsched._errors import Error
from nnsched._ort import mirrors


class Binding:
    """Two real ones: the program's inputs are bound to an `echo`, and its outputs to a `relay`."""

    def __init__(self, echo: Any, relay: Any) -> None:
        self._echo, self._relay = echo, relay
        self._inputs, self._outputs = SessionIOBinding(echo), SessionIOBinding(relay)
        self._names: dict[str, None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inputs if "input" in name else self._outputs, name)

    def bind_input(self, name: str, *arguments: Any) -> None:
        self._inputs.bind_input(name, *arguments)
        self._names[name] = None

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self._inputs.bind_ortvalue_input(name, value)
        self._names[name] = None

    def clear_binding_inputs(self) -> None:
        self._inputs.clear_binding_inputs()
        self._names.clear()

    def run(self, compute: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
        """`compute` takes the inputs, and gives all the outputs."""
        feed = self._read_inputs()
        try:
            results = compute(feed)
        except Error:
            raise
        except Exception as error:  # here the engine has one class for all, and leaves out the code and its name
            raise RuntimeError(f"Error in execution: {str(error).split(' : ', 3)[-1]}") from None
        try:
            for name, array in results.items():
                self._outputs.bind_input(mirrors.source_of(name), array)
            self._relay.run_with_iobinding(self._outputs, None)
        finally:
            self._outputs.clear_binding_inputs()

    def _read_inputs(self) -> dict[str, Any]:
        if not self._names:
            return {}
        cpu = OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)
        try:
            for name in self._names:
                self._inputs.bind_output(name, cpu)
            self._echo.run_with_iobinding(self._inputs, None)
            return dict(zip(self._names, self._inputs.copy_outputs_to_cpu(), strict=True))
        finally:
            self._inputs.clear_binding_outputs()
