"""Lifts a driver of any level to the full contract, and holds it to its part.

What a driver lacks is done for it elsewhere: the scheduler keeps priorities and deadlines, a job that cannot be aborted
loses its worker, buffers stay in shared memory, and the cache keeps graphs.
"""

import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from nnsched import _code
from nnsched._children import contract
from nnsched._errors import DeviceLostError, InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._options import Hazard
from nnsched._planning.setup import DeviceConfig
from nnsched.driver import (
    Buffer,
    CacheFiles,
    Driver,
    Level,
    LoadedModel,
    Model,
    PreparedStep,
    PrepareOptions,
    StepModel,
    WholeModel,
    _load_driver,
    find_driver,
)

Adopt = Callable[[StepModel], PreparedStep | None]


def driver_class(config: DeviceConfig) -> type[Driver]:
    return _unpickled(config.driver, config.code) if config.code else find_driver(config.driver)


@functools.cache  # so that a worker has the very class that its parent preloaded
def _unpickled(name: str, code: bytes) -> type[Driver]:
    return _load_driver(name, lambda: _code.loads(code))


class AdaptedDriver:
    def __init__(self, config: DeviceConfig, descriptors: Sequence[int]) -> None:
        options = config.options | dict(zip(config.descriptor_options, descriptors, strict=True))
        make = driver_class(config)
        signature = inspect.signature(make)
        try:
            signature.bind(**options)
        except TypeError as error:
            known = ", ".join(signature.parameters) or "none"
            raise InvalidRequestError(f"{error}; the options of driver {config.driver!r}: {known}") from None
        self._driver = make(**options)
        self.description = contract.description(self._driver.describe())
        self._level = self.description.level
        self._preparing = threading.Lock()  # a job may need its step prepared again, while another model compiles
        self._sources: dict[int, Adopt] = {}  # by model

    def check_available(self) -> None:
        status = self._driver.status()
        if status != "available":
            raise contract.breach(f"gives the status {status!r}")

    def assess(self, model: Model) -> tuple[list[bool], list[str | None]]:
        """For each operation: whether it is supported, and what is computed otherwise in it."""
        count = len(model.operations)
        supported = contract.answers(self._driver.supported_operations(model), count)
        differences = contract.differences(self._driver.inexact_operations(model), count)
        if self.description.tolerance:  # it may well agree on a sample, and then overflow on a request
            differences = [each or Hazard.ROUNDING for each in differences]
        return supported, differences

    def infer_types(self, model: StepModel) -> list[np.dtype[Any]]:
        return list(map(np.dtype, self._driver.infer_types(model) or ())) if self._level >= Level.L3 else []

    def cache_files_needed(self) -> tuple[int, int]:
        return contract.file_counts(self._driver.cache_files_needed()) if self._level >= Level.L3 else (0, 0)

    def prepare(self, model: StepModel, options: PrepareOptions) -> PreparedStep:
        with self._preparing:
            return contract.prepared_step(self._driver.prepare(model, self._within_level(options)))

    def load(self, model: WholeModel, options: PrepareOptions) -> LoadedModel:
        with self._preparing:
            return self._driver.load(model, self._within_level(options))

    def load_source(self, model: int, fd: int, options: PrepareOptions) -> None:
        """It is no part of the contract: only the driver for ONNX Runtime is asked."""
        driver: Any = self._driver
        with self._preparing:
            self._sources[model] = driver.load_source(fd, options)

    def take_source(self, model: int) -> Adopt | None:
        return self._sources.pop(model, None)

    def save(self, model: StepModel, options: PrepareOptions, files: CacheFiles) -> None:
        """A step that cannot be saved leaves the files empty. If it cannot be compiled, `prepare` will say why."""
        try:
            with self._preparing:
                self._driver.prepare_to_cache(model, self._within_level(options), files)
        except Exception:
            for fd in (*files.model, *files.data):
                os.ftruncate(fd, 0)

    def restore(self, files: CacheFiles, options: PrepareOptions) -> PreparedStep:
        with self._preparing:
            prepared = self._driver.prepare_from_cache(files, self._within_level(options))
        if prepared is None:
            raise DeviceLostError("its driver cannot use the cache files")
        return contract.prepared_step(prepared)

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
