"""Lifts a driver of any level to the full contract, and holds it to its part.

What a driver lacks is done for it elsewhere: the scheduler keeps priorities and deadlines, a job that cannot be aborted
loses its worker, buffers stay in shared memory, and the cache keeps graphs.
"""

import inspect
import math
import os
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from nnsched._errors import DeviceLostError, InvalidRequestError
from nnsched._graph import Shape, ValueInfo
from nnsched._memory.values import PACKED, pack
from nnsched._wire import dtype_name
from nnsched._workers import contract
from nnsched._workers.messages import Configure
from nnsched.driver import Buffer, CacheFiles, Level, Model, PreparedStep, PrepareOptions, StepModel, find_driver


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
        self._driver = driver_class(**options)
        self.description = contract.description(self._driver.describe())
        self._level = self.description.level

    def check_available(self) -> None:
        if (status := self._driver.status()) != "available":
            raise contract.breach(f"gives the status {status!r}")

    def supported_operations(self, model: Model) -> list[bool]:
        return contract.answers(self._driver.supported_operations(model), len(model.operations))

    def infer_types(self, model: StepModel) -> list[np.dtype[Any]]:
        return list(map(np.dtype, self._driver.infer_types(model) or ())) if self._level >= Level.L3 else []

    def cache_files_needed(self) -> tuple[int, int]:
        return contract.file_counts(self._driver.cache_files_needed()) if self._level >= Level.L3 else (0, 0)

    def prepare(self, model: StepModel, options: PrepareOptions) -> "AdaptedStep":
        return AdaptedStep(self._driver.prepare(model, self._within_level(options)), model, self._level)

    def save(self, model: StepModel, options: PrepareOptions, files: CacheFiles) -> None:
        """A step that cannot be saved leaves the files empty. If it cannot be compiled, `prepare` will say why."""
        try:
            self._driver.prepare_to_cache(model, self._within_level(options), files)
        except Exception:
            for fd in (*files.model, *files.data):
                os.ftruncate(fd, 0)

    def restore(self, files: CacheFiles, options: PrepareOptions) -> "AdaptedStep":
        if (prepared := self._driver.prepare_from_cache(files, self._within_level(options))) is None:
            raise DeviceLostError("its driver cannot use the cache files")
        return AdaptedStep(prepared, files, self._level)

    def allocate(self, value: ValueInfo) -> Buffer | None:
        buffer = self._driver.allocate(value) if self._level >= Level.L4 else None
        if buffer is not None and not (hasattr(buffer, "read") and hasattr(buffer, "write")):
            raise contract.breach(f"allocated a {type(buffer).__name__}; expected a Buffer")
        return buffer

    def _within_level(self, options: PrepareOptions) -> PrepareOptions:
        plain = PrepareOptions()
        if self._level < Level.L4:
            options = msgspec.structs.replace(options, priority=plain.priority, deadline=math.inf)
        if self._level < Level.L2:
            options = msgspec.structs.replace(options, preference=plain.preference, reduced_precision=False)
        return options


class AdaptedStep:
    def __init__(self, prepared: PreparedStep, model: StepModel | CacheFiles, level: Level) -> None:
        if not hasattr(prepared, "execute"):
            raise contract.breach(f"prepared a {type(prepared).__name__}; expected a PreparedStep")
        self._prepared = prepared
        self._model = model  # the engine may point into its weights
        self._dynamic = [output.fixed_shape is None for output in model.outputs]
        self._checked: list[Shape | None] = [None] * len(model.outputs)
        self.inputs, self.outputs = model.inputs, model.outputs
        self.dtype_names = [dtype_name(info.dtype) if info.is_numeric else PACKED for info in model.outputs]
        self.can_abort = level >= Level.L4 and hasattr(prepared, "abort")
        self.is_timed = level >= Level.L3 and getattr(type(prepared), "timing", None) not in (None, PreparedStep.timing)
        self.aborted = False

    def execute(self, inputs: Sequence[Any], offers: Sequence[Any]) -> list[Any]:
        """An array for each output, or the buffer that was offered. Those that are not numeric come packed."""
        try:
            given = self._prepared.execute(inputs, offers)
        except DeviceLostError:
            raise
        except Exception:
            guessed = any(offer is not None and dynamic for offer, dynamic in zip(offers, self._dynamic, strict=True))
            if self.aborted or not guessed:
                raise
            given = self._prepared.execute(inputs, [None] * len(offers))
        results = contract.results(given, len(self.outputs))
        for index, info in enumerate(self.outputs):
            result = results[index]
            if self.dtype_names[index] == PACKED:
                contract.not_numeric(result, info)
                results[index] = pack(result)
                continue
            if result is None or result is not offers[index]:
                result = results[index] = np.asarray(result)
                if result.dtype != info.dtype:
                    raise contract.breach(f"returned {result.dtype} for {info.name!r}; expected {info.dtype}")
            if result.shape != self._checked[index]:
                contract.shape(tuple(result.shape), info)
                self._checked[index] = result.shape
        return results

    def timing(self, elapsed: float) -> float | None:
        return contract.timing(self._prepared.timing(), elapsed)

    def abort(self) -> None:
        self.aborted = True
        self._prepared.abort()
