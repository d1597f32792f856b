"""onnx's reference implementation: slow, nearly complete, and the last resort."""

import contextlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched import driver

# It lacks the oldest revisions of some operations, DequantizeLinear for one. From here on it has them all.
_COMPLETE_OPSET = 19
_TRUE = "nnsched#true"


class ReferenceDriver(driver.Driver):
    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"reference": {}}

    def describe(self) -> driver.Description:
        return driver.Description(
            version=importlib.metadata.version("onnx"),
            level=driver.Level.L5,
            capabilities=driver.Capabilities(time=1000.0, power=1000.0),
            extensions=("ai.onnx.ml",),
        )

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        def loads(step: driver.StepModel) -> bool:
            with contextlib.suppress(Exception):
                return bool(_evaluator(step))
            return False

        return model.probe(loads)

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        return _Step(model)


def _evaluator(step: driver.StepModel) -> Any:
    # Imported late, because most of this driver's workers never get a step.
    import onnx
    from onnx.reference import ReferenceEvaluator

    proto = onnx.ModelProto.FromString(step.graph)
    for tensor in proto.graph.initializer:
        if tensor.external_data:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            tensor.raw_data = bytes(step.weights[int(entries["offset"]) :][: int(entries["length"])])
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    if _fill_loop_conditions(proto.graph):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), _TRUE))
    try:
        return ReferenceEvaluator(proto)
    except (NotImplementedError, RuntimeError):
        return ReferenceEvaluator(onnx.version_converter.convert_version(proto, _COMPLETE_OPSET))


def _fill_loop_conditions(graph: Any) -> bool:
    """It takes a Loop's omitted condition for false, and never runs the body. Returns whether there was one."""
    filled = False
    for node in graph.node:
        if node.op_type == "Loop" and not node.input[1]:
            node.input[1], filled = _TRUE, True
        for attribute in node.attribute:
            filled |= attribute.HasField("g") and _fill_loop_conditions(attribute.g)
    return filled


class _Step(driver.PreparedStep):
    def __init__(self, model: driver.StepModel) -> None:
        self._model = model
        self._evaluator = _evaluator(model)

    def execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        # Copies, because nothing stops its operations from writing to their inputs.
        feeds = {
            info.name: value.copy() if info.is_numeric else value
            for info, value in zip(self._model.inputs, inputs, strict=True)
        }
        results = self._evaluator.run(None, feeds)
        # Some of its operations follow numpy's promotion rules rather than ONNX's.
        return [
            np.asarray(result, info.dtype) if info.kind == "tensor" else result
            for info, result in zip(self._model.outputs, results, strict=True)
        ]
