"""LiteRT's interpreter, for TFLite models: with XNNPACK on the CPU, or with an external delegate.

It cannot abort a run. It sizes its tensors anew whenever the shapes of the inputs change, and keeps the working memory
of the latest shapes. Each worker repacks the weights, so a second one costs that memory again.

An operation that a delegate leaves to the CPU counts as not supported. Delegates have been tested only with one that
takes nothing, and with stand-ins.
"""

import importlib.metadata
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert
from numpy.typing import NDArray

from nnsched import driver

from ._faults import raise_if_out_of_memory


class LiteRtDriver(driver.Driver):
    def __init__(self, delegate: str | None = None, delegate_options: Mapping[str, Any] | None = None) -> None:
        if delegate is None and delegate_options:
            raise driver.InvalidRequestError("option delegate_options needs a delegate")
        self._delegate, self._delegate_options = delegate, delegate_options
        self._delegates()

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"litert": {}}

    def describe(self) -> driver.Description:
        return driver.Description(
            version=importlib.metadata.version("ai-edge-litert"),
            type="accelerator" if self._delegate else "cpu",
            level=driver.Level.L5,
            formats=("tflite",),
            exclusive=bool(self._delegate),  # as an Edge TPU is
        )

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        return model.probe(self._takes)

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        return _Step(
            self._interpreter(options.threads, model_content=model.graph), model, has_delegate=bool(self._delegate)
        )

    def cache_files_needed(self) -> tuple[int, int]:
        return 1, 0

    def prepare_to_cache(
        self, model: driver.StepModel, options: driver.PrepareOptions, files: driver.CacheFiles
    ) -> None:
        # There is no compiled form to save. But it maps a file, so the workers share this one copy.
        with open(files.model[0], "wb", closefd=False) as file:
            file.write(model.graph)

    def prepare_from_cache(self, files: driver.CacheFiles, options: driver.PrepareOptions) -> driver.PreparedStep:
        interpreter = self._interpreter(options.threads, model_path=f"/proc/self/fd/{files.model[0]}")
        return _Step(interpreter, files, has_delegate=bool(self._delegate))

    def _takes(self, step: driver.StepModel) -> bool:
        try:
            interpreter = self._interpreter(1, model_content=step.graph)
        except (RuntimeError, ValueError):
            return False
        try:
            interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            # A free size is 1 until a request comes, which need not suit the operation.
            if "unresolved custom op" in str(error) or all(value.fixed_shape is not None for value in step.inputs):
                return False
        # What a delegate leaves would run on the CPU, outside the budget of cores.
        return not self._delegate or any(each["op_name"] == "DELEGATE" for each in interpreter._get_ops_details())

    def _interpreter(self, threads: int, **model: Any) -> Any:
        resolver = litert.OpResolverType["BUILTIN_WITHOUT_DEFAULT_DELEGATES" if self._delegate else "AUTO"]
        return litert.Interpreter(
            **model,
            num_threads=threads,
            experimental_delegates=self._delegates(),
            experimental_op_resolver_type=resolver,
        )

    def _delegates(self) -> list[Any]:
        """Each interpreter needs its own."""
        try:
            return [litert.load_delegate(os.fspath(self._delegate), self._delegate_options)] if self._delegate else []
        except (AttributeError, OSError, ValueError) as error:
            raise driver.UnsupportedError(f"LiteRT cannot load the delegate {self._delegate!r}: {error}") from None


class _Step(driver.PreparedStep):
    def __init__(self, interpreter: Any, model: driver.StepModel | driver.CacheFiles, *, has_delegate: bool) -> None:
        self._interpreter, self._has_delegate = interpreter, has_delegate
        self._inputs = [each["index"] for each in interpreter.get_input_details()]
        self._outputs = [each["index"] for each in interpreter.get_output_details()]
        self._is_text = [not value.is_numeric for value in model.outputs]
        self._shapes: list[Any] = []
        shapes = [value.fixed_shape for value in model.inputs]
        if None not in shapes:
            self._resize(shapes)

    def execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        interpreter = self._interpreter
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes:
            self._resize(shapes)
        for index, array in zip(self._inputs, inputs, strict=True):  # variable tensors are among them
            interpreter.set_tensor(index, array)
        try:
            interpreter.invoke()
        except RuntimeError as error:
            # A delegate gives only a status. If the data was to blame after all, the CPU's LiteRT will say so.
            if self._has_delegate:
                raise driver.DeviceLostError(f"its delegate failed: {error}") from None
            raise
        return list(map(self._result, self._outputs, outputs, self._is_text))

    def _resize(self, shapes: list[Any]) -> None:
        self._shapes = []
        for index, shape in zip(self._inputs, shapes, strict=True):
            self._interpreter.resize_tensor_input(index, shape)
        try:
            self._interpreter.allocate_tensors()
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        self._shapes = shapes

    def _result(self, index: int, offer: NDArray[Any] | None, is_text: bool) -> NDArray[Any]:
        """Always a copy: it refuses to run while a view of its memory lives."""
        try:
            if is_text:
                return np.asarray(np.frompyfunc(bytes.decode, 1, 1)(self._interpreter.get_tensor(index)), object)
            view = self._interpreter.tensor(index)()
        except ValueError:  # it hands out no tensor that has no elements
            details = next(each for each in self._interpreter.get_output_details() if each["index"] == index)
            if all(details["shape"]):
                raise
            return np.empty(details["shape"], object if is_text else details["dtype"])
        if offer is None or offer.shape != view.shape:
            return np.array(view)
        offer[...] = view
        return offer
