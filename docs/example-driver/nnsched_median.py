"""Adds `com.example.Median`, which takes the median along its attribute `axis`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from nnsched import driver


class MedianDriver(driver.Driver):
    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"median": {}}  # so that a runtime with the default devices has it

    def describe(self) -> driver.Description:
        return driver.Description(version="1.0", level=driver.Level.L3, extensions=("com.example",))

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        return [(operation.domain, operation.type) == ("com.example", "Median") for operation in model.operations]

    def infer_types(self, model: driver.StepModel) -> Sequence[np.dtype[Any]] | None:
        # ONNX cannot know the type of its result, and the next step needs that.
        (node,) = onnx.load_from_string(model.graph).graph.node
        return [model.inputs[0].dtype] if (node.domain, node.op_type) == ("com.example", "Median") else None

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        return MedianStep(model)


class MedianStep(driver.PreparedStep):
    """A step may have several operations, and weights."""

    def __init__(self, model: driver.StepModel) -> None:
        self.model, self.graph = model, onnx.load_from_string(model.graph).graph
        self.weights = {tensor.name: self.read(tensor) for tensor in self.graph.initializer}

    def read(self, tensor: onnx.TensorProto) -> Any:
        if not tensor.external_data:
            return onnx.numpy_helper.to_array(tensor)
        offset = next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")
        return np.ndarray(
            tensor.dims, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), self.model.weights, offset
        )

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        values = self.weights | {info.name: value for info, value in zip(self.model.inputs, inputs, strict=True)}
        for node in self.graph.node:
            data, axis = values[node.input[0]], onnx.helper.get_node_attr_value(node, "axis")
            values[node.output[0]] = np.median(data, axis).astype(data.dtype)
        return [values[info.name] for info in self.model.outputs]
