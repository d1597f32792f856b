"""onnx's reference implementation: slow, nearly complete, and the last resort."""

import contextlib
import copy
import functools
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

    @classmethod
    def preload(cls) -> None:
        """Its 200 modules of operations take longer to import than a worker takes to start and compile a small step."""
        importlib.import_module("onnx.reference.ops")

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
                return bool(_evaluator(_whole(step)))
            return False

        return model.probe(loads)

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        return _Step(model, _evaluator(_whole(model)))

    def cache_files_needed(self) -> tuple[int, int]:
        return 1, 0

    def prepare_to_cache(
        self, model: driver.StepModel, options: driver.PrepareOptions, files: driver.CacheFiles
    ) -> None:
        # There is nothing to compile. But with this the cache need not keep all the other steps' weights twice.
        with open(files.model[0], "wb", closefd=False) as file:
            file.write(_whole(model).SerializeToString())

    def prepare_from_cache(self, files: driver.CacheFiles, options: driver.PrepareOptions) -> driver.PreparedStep:
        import onnx

        with open(files.model[0], "rb", closefd=False) as file:
            return _Step(files, _evaluator(onnx.ModelProto.FromString(file.read())))


def _whole(step: driver.StepModel) -> Any:
    """The graph with its weights inside."""
    # Imported late, because every default runtime imports this driver, and few give it a step.
    import onnx

    proto = onnx.ModelProto.FromString(step.graph)
    for tensor in proto.graph.initializer:
        if tensor.external_data:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            tensor.raw_data = bytes(step.weights[int(entries["offset"]) :][: int(entries["length"])])
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    if _fill_loop_conditions(proto.graph):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), _TRUE))
    return proto


def _evaluator(proto: Any) -> Any:
    import onnx
    from onnx.reference import ReferenceEvaluator

    try:
        return ReferenceEvaluator(proto, new_ops=_optional_operations())
    except (NotImplementedError, RuntimeError):
        newer = onnx.version_converter.convert_version(proto, _COMPLETE_OPSET)
        return ReferenceEvaluator(newer, new_ops=_optional_operations())


@functools.cache
def _optional_operations() -> list[Any]:
    """Its own put an optional in a list, which its other operations then take for the value."""
    from onnx.reference.op_run import OpRun

    def run(self: Any, value: Any = None, **attributes: Any) -> tuple[Any]:
        return (copy.copy(value),)

    members = {"_run": run, "_check_and_fix_outputs": lambda self, results: results}
    return [type(name, (OpRun,), members) for name in ("Identity", "Optional")]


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
    survives_errors = True

    def __init__(self, model: driver.StepModel | driver.CacheFiles, evaluator: Any) -> None:
        self._model, self._evaluator = model, evaluator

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
