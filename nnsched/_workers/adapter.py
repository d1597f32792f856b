"""Makes every driver look the same to the runtime, and holds it to its contract."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from nnsched._errors import DeviceLostError, InvalidRequestError
from nnsched._memory.values import PACKED, pack
from nnsched._wire import dtype_name
from nnsched._workers.messages import Configure
from nnsched.driver import CacheFiles, Level, Model, PreparedStep, PrepareOptions, StepModel, find_driver


class AdaptedDriver:
    def __init__(self, config: Configure, descriptors: Sequence[int]) -> None:
        options = config.options | dict(zip(config.descriptor_options, descriptors, strict=True))
        driver_class = find_driver(config.driver)
        signature = inspect.signature(driver_class)
        try:
            signature.bind(**options)
        except TypeError as error:
            known = ", ".join(signature.parameters) or "none"
            raise InvalidRequestError(f"{error}; the options of driver {config.driver!r}: {known}") from None
        self.driver = driver_class(**options)
        self.description = self.driver.describe()

    def supported_operations(self, model: Model) -> list[bool]:
        answers = [bool(answer) for answer in self.driver.supported_operations(model)]
        if len(answers) != len(model.operations):
            raise DeviceLostError(f"its driver gave {len(answers)} answers for {len(model.operations)} operations")
        return answers

    def cache_files_needed(self) -> tuple[int, int]:
        model, data = self.driver.cache_files_needed() if self.description.level >= Level.L3 else (0, 0)
        return model, data

    def prepare(self, model: StepModel, options: PrepareOptions) -> "AdaptedStep":
        prepared = self.driver.prepare(model, self._within_level(options))
        return AdaptedStep(prepared, model, can_abort=self.description.level >= Level.L4)

    def save(self, model: StepModel, options: PrepareOptions, files: CacheFiles) -> None:
        """A step that cannot be saved leaves the files empty. If it cannot be compiled, `prepare` will say why."""
        try:
            self.driver.prepare_to_cache(model, self._within_level(options), files)
        except Exception:
            for fd in (*files.model, *files.data):
                os.ftruncate(fd, 0)

    def restore(self, files: CacheFiles, options: PrepareOptions) -> "AdaptedStep":
        if (prepared := self.driver.prepare_from_cache(files, self._within_level(options))) is None:
            raise DeviceLostError("its driver cannot use the cache files")
        return AdaptedStep(prepared, files, can_abort=self.description.level >= Level.L4)

    def _within_level(self, options: PrepareOptions) -> PrepareOptions:
        level, plain = self.description.level, PrepareOptions()
        if level < Level.L4:
            options = msgspec.structs.replace(options, priority=plain.priority)
        if level < Level.L2:
            options = msgspec.structs.replace(options, preference=plain.preference, reduced_precision=False)
        return options


class AdaptedStep:
    def __init__(self, prepared: PreparedStep, model: StepModel | CacheFiles, *, can_abort: bool) -> None:
        self._prepared = prepared
        self._model = model  # the engine may point into its weights
        self._dynamic = [output.fixed_shape is None for output in model.outputs]
        self.inputs, self.outputs = model.inputs, model.outputs
        self.dtype_names = [dtype_name(info.dtype) if info.is_numeric else PACKED for info in model.outputs]
        self.can_abort = can_abort
        self.aborted = False

    def execute(self, inputs: Sequence[Any], offers: Sequence[NDArray[Any] | None]) -> list[Any]:
        """An array for each output. Those that are not numeric come packed."""
        try:
            results = list(self._prepared.execute(inputs, offers))
        except DeviceLostError:
            raise
        except Exception:
            guessed = any(offer is not None and dynamic for offer, dynamic in zip(offers, self._dynamic, strict=True))
            if self.aborted or not guessed:
                raise
            results = list(self._prepared.execute(inputs, [None] * len(offers)))
        if len(results) != len(self.outputs):
            raise DeviceLostError(f"its driver returned {len(results)} outputs; expected {len(self.outputs)}")
        for index, info in enumerate(self.outputs):
            if self.dtype_names[index] == PACKED:
                results[index] = pack(results[index])
            else:
                result = results[index] = np.asarray(results[index])
                if result.dtype != info.dtype:
                    raise DeviceLostError(
                        f"its driver returned {result.dtype} for {info.name!r}; expected {info.dtype}"
                    )
        return results

    def abort(self) -> None:
        self.aborted = True
        self._prepared.abort()
