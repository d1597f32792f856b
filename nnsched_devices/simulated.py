"""Hardware of its own, for tests of timeouts and for capacity planning. The results are real."""

import itertools
import math
import os
import random
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from nnsched import driver

from ._memory import checked_memory
from ._simulated_card import prepared_on_card

_AnyStep = TypeVar("_AnyStep", bound="_Step")
_FAILURES = ("prepare", "device", "crash", "hang")
# Nothing tells a process when it was stopped. So a job on the CPU waits in short naps, and one that lasts too long was
# paused, or had no core, for the rest.
_NAP, _LONGEST_NAP = 0.001, 0.0015


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


class SimulatedDriver(driver.Driver):
    """Runs steps on the driver that it `wraps`, and then waits until `delay` is over. It is never a default device.

    It takes no core while it waits, unless it is a `cpu`; time spent paused then does not count towards `delay`.
    `jitter` is drawn evenly, and the same `seed` gives the same times. Each worker goes through a list of delays on its
    own.

    `memory` is for all its workers together, and a step takes the size of its graph and weights. Devices that have it
    are one card, unless their `hardware` differs. Below L4, device buffers stay in shared memory.

    It declares half the CPU's time and power. While one with `hold`, `fail` or a list of delays is allowed, no plan is
    measured.
    """

    def __init__(
        self,
        *,
        wraps: str = "onnxruntime",
        ops: Sequence[str] | None = None,
        delay: float | list[float] = 0.0,
        jitter: float = 0.0,
        seed: int = 0,
        hold: int | None = None,
        level: int = driver.Level.L5,
        opsets: dict[str, int] | None = None,
        version: str = "1",
        cpu: bool = False,
        gpu: bool = False,
        hardware: str | None = None,
        exclusive: bool = False,
        memory: int | None = None,
        fail: str | None = None,
        fail_after: int = 0,
    ) -> None:
        delays = delay if isinstance(delay, list) else [delay]
        for option, value, valid, expected in (
            ("ops", ops, ops is None or isinstance(ops, list), "a collection of operation types"),
            ("delay", delay, delays and all(map(_is_seconds, delays)), "seconds, or a list of them"),
            ("jitter", jitter, _is_seconds(jitter), "seconds"),
            ("seed", seed, isinstance(seed, int), "an integer"),
            ("cpu", cpu, not (cpu and (gpu or hardware or exclusive)), "no gpu, hardware or exclusive with it"),
            ("hold", hold, hold is None or type(hold) is int, "a Fence or a Gate"),
            ("level", level, level in list(driver.Level), "a Level"),
            ("opsets", opsets, opsets is None or isinstance(opsets, dict), "a mapping from domains to versions"),
            ("fail", fail, fail is None or fail in _FAILURES, f"one of {', '.join(_FAILURES)}"),
            ("fail_after", fail_after, isinstance(fail_after, int) and fail_after >= 0, "a count of jobs"),
        ):
            if not valid:
                raise driver.InvalidRequestError(f"option {option} is {value!r}; expected {expected}")
        self._wrapped = driver.find_driver(wraps)()
        self._ops, self._hold, self._cpu, self._gpu = ops, hold, cpu, gpu
        numbers = random.Random(seed)
        self._delays = (each + numbers.uniform(0, jitter) for each in itertools.cycle(delays))
        # Trial runs would also use up the delays that were meant for the first requests.
        self._is_steady = hold is None and fail is None and len(delays) == 1
        self._memory, self._exclusive = checked_memory(memory, is_cpu=cpu), exclusive
        # A driver does not know its device's name, so only `hardware` can tell two cards apart.
        self._hardware = hardware or ("simulated" if memory else None)
        self._level, self._opsets, self._version = driver.Level(level), opsets or {}, str(version)
        self._fail, self._jobs_before_failing = fail, fail_after
        self._abort_signal = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def describe(self) -> driver.Description:
        wrapped = self._wrapped.describe()
        # Better than the CPU, as accelerators claim to be, so that it gets the operations that it accepts.
        return driver.Description(
            version=self._version,
            type="cpu" if self._cpu else "gpu" if self._gpu else "accelerator",
            level=self._level,
            capabilities=driver.Capabilities(time=0.5, power=0.5, steady=self._is_steady),
            extensions=wrapped.extensions,
            opsets=self._opsets,
            formats=wrapped.formats,
            hardware=self._hardware,
            exclusive=self._exclusive,
            tolerance=wrapped.tolerance,
            memory=self._memory,
        )

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        answers = zip(model.operations, self._wrapped.supported_operations(model), strict=True)
        return [supported and (self._ops is None or operation.type in self._ops) for operation, supported in answers]

    def inexact_operations(self, model: driver.Model) -> Sequence[str | None]:
        return self._wrapped.inexact_operations(model)

    def infer_types(self, model: driver.StepModel) -> Sequence[np.dtype[Any]] | None:
        return self._wrapped.infer_types(model)

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        if self._fail == "prepare":
            raise driver.DeviceLostError("simulated failure to prepare")
        size = len(model.graph) + len(model.weights)
        return self._on_card(size, lambda: _Step(self, self._wrapped.prepare(model, self._narrowed(options))))

    def load(self, model: driver.WholeModel, options: driver.PrepareOptions) -> driver.LoadedModel:
        if self._fail == "prepare":
            raise driver.DeviceLostError("simulated failure to prepare")
        size = sum(map(os.path.getsize, (model.path, *model.companions.values())))
        return self._on_card(size, lambda: _Whole(self, self._wrapped.load(model, self._narrowed(options))))

    def cache_files_needed(self) -> tuple[int, int]:
        """With `memory` it has none, so that a step has one size however it is prepared."""
        return (0, 0) if self._fail == "prepare" or self._memory else self._wrapped.cache_files_needed()

    def prepare_to_cache(
        self, model: driver.StepModel, options: driver.PrepareOptions, files: driver.CacheFiles
    ) -> None:
        self._wrapped.prepare_to_cache(model, self._narrowed(options), files)

    def prepare_from_cache(
        self, files: driver.CacheFiles, options: driver.PrepareOptions
    ) -> driver.PreparedStep | None:
        wrapped = self._wrapped.prepare_from_cache(files, self._narrowed(options))
        return wrapped and _Step(self, wrapped)

    def allocate(self, value: driver.ValueInfo) -> driver.Buffer:
        return _Buffer(np.empty(0, value.dtype))

    def run(self, step: driver.PreparedStep, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """One job: wait for `hold`, compute, and wait out the rest of `delay`."""
        os.eventfd_write(self._abort_signal, 1)
        os.eventfd_read(self._abort_signal)  # forget any abort of an earlier job
        self._fail_if_due()
        if self._hold is not None:
            self._wait([self._hold], None)
        clock = time.thread_time if self._cpu else time.monotonic
        due = clock() + next(self._delays)
        results = step.execute(inputs, outputs)
        if self._cpu:
            self._wait_unpaused(due - clock())
        else:
            self._wait([], due - clock())
        return results

    def abort(self) -> None:
        os.eventfd_write(self._abort_signal, 1)

    def _on_card(self, size: int, prepare: Callable[[], _AnyStep]) -> _AnyStep:
        if not (self._memory and self._hardware):
            return prepare()
        step = prepared_on_card(prepare, size, card=self._hardware, capacity=self._memory)
        step.size = size
        return step

    def _narrowed(self, options: driver.PrepareOptions) -> driver.PrepareOptions:
        """Other hardware has no cores from the budget, so it takes as few as it can."""
        return options if self._cpu else msgspec.structs.replace(options, threads=1)

    def _fail_if_due(self) -> None:
        self._jobs_before_failing -= 1
        if self._jobs_before_failing >= 0:
            return
        if self._fail == "device":
            raise driver.DeviceLostError("simulated device fault")
        if self._fail == "crash":
            signal.raise_signal(signal.SIGKILL)
        if self._fail == "hang":
            threading.Event().wait()

    def _wait_unpaused(self, rest: float) -> None:
        while rest > 0:
            start = time.monotonic()
            self._wait([], min(rest, _NAP))
            rest -= min(time.monotonic() - start, _LONGEST_NAP)

    def _wait(self, descriptors: list[int], timeout: float | None) -> None:
        end, ready = time.monotonic() + (math.inf if timeout is None else timeout), list[int]()
        # A second at a time, or it would count as hung.
        while not ready and (rest := end - time.monotonic()) > 0:
            ready = select.select([self._abort_signal, *descriptors], [], [], min(rest, 1))[0]
        if self._abort_signal in ready:
            raise InterruptedError("the job was aborted")


class _Buffer:
    """Memory that only its worker has."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def read(self) -> NDArray[Any]:
        return self._array.copy()

    def write(self, array: NDArray[Any]) -> None:
        self._array = array.copy()


class _Step(driver.PreparedStep):
    size: int | None = None

    def __init__(self, device: SimulatedDriver, wrapped: driver.PreparedStep) -> None:
        self._device, self._wrapped = device, wrapped
        self.survives_errors = wrapped.survives_errors

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        arrays = [each.read() if isinstance(each, _Buffer) else each for each in inputs]
        return self._device.run(
            self._wrapped, arrays, [None if isinstance(each, _Buffer) else each for each in outputs]
        )

    def memory(self) -> int | None:
        return self.size

    def trim(self) -> None:
        self._wrapped.trim()

    def abort(self) -> None:
        self._device.abort()
        self._wrapped.abort()


class _Whole(_Step, driver.LoadedModel):
    def __init__(self, device: SimulatedDriver, wrapped: driver.LoadedModel) -> None:
        super().__init__(device, wrapped)
        self.inputs, self.outputs, self.metadata = wrapped.inputs, wrapped.outputs, wrapped.metadata
        self.keeps_state, self.threads = wrapped.keeps_state, wrapped.threads
