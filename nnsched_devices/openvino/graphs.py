"""Steps of ONNX and TFLite models, as the engine's own graphs."""

import ctypes
import math
from typing import Any

import numpy as np

from nnsched import driver

from .engine import engine, front_end, linked
from .step import too_wide

_MFD_CLOEXEC = 1
# The external location whose offset the ONNX front end takes as an address in this process.
_IN_MEMORY = "*/_ORT_MEM_ADDR_/*"
# It accepts float64, uint32 and uint64 too, but computes them in float32 and int32 without a word.
_EXACT_TYPES = {np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32")}
_NEVER_FUSED = {"Convolution", "GroupConvolution", "MatMul"}  # into a reduction before them


def read(core: Any, step: driver.StepModel, ranks: tuple[int, ...]) -> Any:
    """`ranks` has an entry for each input, used where the step leaves the rank open."""
    if step.format == "tflite":
        return _read_tflite(step)
    import onnx

    proto = onnx.ModelProto.FromString(step.graph)
    base = np.frombuffer(step.weights, np.uint8).ctypes.data
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = _IN_MEMORY
            elif entry.key == "offset":
                entry.value = str(base + int(entry.value))
    for value, info, rank in zip(proto.graph.input, step.inputs, ranks, strict=True):
        if info.shape is None and info.kind == "tensor":
            value.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=[{}] * rank))
    return core.read_model(proto.SerializeToString())


def is_quantised(graph: Any) -> bool:
    narrow = engine().Type.i8, engine().Type.u8
    return any(port.element_type in narrow for node in graph.get_ops() for port in node.outputs())


def unfuse_reductions(graph: Any) -> None:
    """It fuses a reduction with the arithmetic after it, and then reads a constant of several elements wrongly.

    A value that is also an output is not fused. These come after the step's own.
    """
    variable: set[str] = set()
    latest: dict[str, Any] = {}  # for a node that only continues the work of a reduction: that reduction
    exposed = {}
    for node in graph.get_ordered_ops():
        kind, sources = node.get_type_name(), [port.get_source_output() for port in node.inputs()]
        varying = [source.node.name for source in sources if source.node.name in variable]
        if varying or kind == "Parameter":
            variable.add(node.name)
        if varying and kind.startswith("Reduce"):
            latest[node.name] = node
        elif len(varying) == 1 and varying[0] in latest and kind not in _NEVER_FUSED:
            latest[node.name] = reduction = latest[varying[0]]
            constants = (source.partial_shape for source in sources if source.node.name not in variable)
            if any(shape.is_dynamic or math.prod(shape.to_shape()) > 1 for shape in constants):
                exposed[reduction.name] = reduction
    graph.add_results([engine().opset13.result(reduction) for reduction in exposed.values()])


def _read_tflite(step: driver.StepModel) -> Any:
    with open(ctypes.CDLL(None).memfd_create(b"step", _MFD_CLOEXEC), "wb") as file:
        file.write(step.graph)
        file.flush()
        with linked({".tflite": f"/proc/self/fd/{file.fileno()}"}) as stem:
            loaded = front_end("tflite").load(f"{stem}.tflite")
    model = front_end("tflite").convert(loaded)
    for ports, values in (model.inputs, step.inputs), (model.outputs, step.outputs):
        for port, value in zip(ports, values, strict=True):
            if port.element_type.to_dtype() != value.dtype:
                raise ValueError(f"OpenVINO makes {value.name!r} {port.element_type.to_dtype()}, not {value.dtype}")
    return model


def stays_exact(step: driver.StepModel) -> bool:
    if not all(value.kind == "tensor" and value.dtype in _EXACT_TYPES for value in (*step.inputs, *step.outputs)):
        return False
    if step.format == "tflite":  # its constants are out of sight here, and its ranks cannot be set
        return all(value.dtype != np.int64 and value.shape is not None for value in step.inputs)
    import onnx

    constants = [
        onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.ModelProto.FromString(step.graph).graph.initializer
        if tensor.data_type == onnx.TensorProto.INT64 and not tensor.external_data
    ]
    return not any(too_wide(constant).size for constant in constants)
