"""Runs a module or an exported program eagerly, just as its own program would.

It computes in the model's own types, so on the CPU reduced precision changes nothing. It gets a copy of each input, and
may write to that. On the CPU, all of a model's workers share one copy of its weights.

An abort ends a run at its next call of a submodule, or within eight operations of an exported program, and the model
stays loaded. A model that keeps state is never aborted.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnsched import driver

from .._faults import raise_if_out_of_memory
from .._names import unique
from . import cuda
from .fingerprint import Fingerprint
from .values import free_value, leaves, numpy_type, to_array, to_tensor


class Runnable(NamedTuple):
    """`call` runs `module` on a tensor for each of `inputs`, as in each of `samples`.

    Where `outputs` is None, it takes a run to tell.
    """

    module: torch.nn.Module
    call: Callable[[Sequence[Tensor]], Any]
    inputs: Sequence[driver.ValueInfo]
    samples: Sequence[Sequence[Tensor]]
    outputs: Sequence[driver.ValueInfo] | None = None
    metadata: Mapping[str, str] = {}


class CpuModel(driver.LoadedModel):
    survives_errors = True  # one that a failed run could leave changed keeps state, and is not loaded again anyway

    def __init__(self, read: Callable[[], Runnable], options: driver.PrepareOptions) -> None:
        self._threads, self._stopper = options.threads, _Stopper()
        self._use_threads()
        torch.default_generator.seed()  # or all the workers that one parent has forked would draw the same numbers
        self._runnable = read()
        self.inputs, self.metadata = self._runnable.inputs, self._runnable.metadata
        before = Fingerprint(self._runnable.module)
        self.outputs = self._try_out()
        self.keeps_state = before != Fingerprint(self._runnable.module)
        if self.keeps_state:  # the trial has moved it on
            del before, self._runnable
            self._runnable = read()

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        return [to_array(result) for result in self._checked(self._run(list(map(to_tensor, inputs))))]

    def abort(self) -> None:
        if not self.keeps_state:  # or its state would be left half updated
            self._stopper.stop()

    def _use_threads(self) -> None:
        # OpenMP has a count for each thread, and other models share this one. Setting it drops oneDNN's kernels.
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def _run(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        self._use_threads()
        with self._blaming(), torch.inference_mode(), self._stopper.running():
            found = list(leaves(self._runnable.call(tensors)))
            names = unique(name for name, _ in found)
            return {name: torch.as_tensor(value) for name, (_, value) in zip(names, found, strict=True)}

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    def _try_out(self) -> Sequence[driver.ValueInfo]:
        try:
            runs = list(map(self._run, self._runnable.samples))
        except (MemoryError, driver.DeviceLostError):
            raise
        except Exception as error:
            raise self._refusal(f"it fails on its sample: {type(error).__name__}: {error}") from None
        names = [name for name in runs[0] if all(name in run for run in runs)]
        if not names:
            raise ValueError("it gives no tensor or number, alone or in a tuple, a list, a dict or a dataclass")
        return self._runnable.outputs or [
            free_value(name, numpy_type(runs[0][name].dtype), [run[name].ndim for run in runs]) for name in names
        ]

    def _refusal(self, text: str) -> Exception:
        return driver.InvalidRequestError(text)

    def _checked(self, results: dict[str, Tensor]) -> list[Tensor]:
        """A module is free to give something else each time."""
        for info in self.outputs:
            if info.name not in results or numpy_type(results[info.name].dtype) != info.dtype:
                given = {name: str(result.dtype) for name, result in results.items()}
                raise TypeError(f"it gave {given}; for its sample it gave {info.name!r} of {info.dtype}")
            rank = results[info.name].ndim
            if info.shape is not None and rank != len(info.shape):
                raise TypeError(
                    f"it gave {info.name!r} with {rank} axes, and with {len(info.shape)} for its sample; "
                    "compile it with a list of samples that shows both"
                )
        return [results[info.name] for info in self.outputs]


class GpuModel(CpuModel):
    def __init__(self, read: Callable[[], Runnable], options: driver.PrepareOptions, device: torch.device) -> None:
        self._device, self._is_reduced = device, options.reduced_precision
        # A blocking event puts the thread to sleep, where a copy to the host would spin.
        self._end = torch.cuda.Event(blocking=True)
        with cuda.blaming_the_device():
            self._stream, _ = cuda.streams(device)
            with torch.cuda.stream(self._stream):
                super().__init__(read, driver.PrepareOptions(threads=1))  # this worker has no share of the cores

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        with cuda.blaming_the_device(), torch.cuda.stream(self._stream):
            tensors = [
                each.tensor().clone() if isinstance(each, cuda.GpuBuffer) else to_tensor(each).to(self._device)
                for each in inputs
            ]
            pairs = zip(self._checked(self._run(tensors)), outputs, strict=True)
            answers = [
                offer if isinstance(offer, cuda.GpuBuffer) and offer.take(result) else result for result, offer in pairs
            ]
            self._end.record()
            self._end.synchronize()
            return [to_array(each) if isinstance(each, Tensor) else each for each in answers]

    def memory(self) -> int:
        module = self._runnable.module
        return sum(each.numel() * each.element_size() for each in (*module.parameters(), *module.buffers()))

    def trim(self) -> None:
        with cuda.launching:
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        with cuda.launching, cuda.blaming_the_device():
            cuda.set_switches(is_reduced=self._is_reduced, has_fixed_shapes=False)
            yield

    def _refusal(self, text: str) -> Exception:
        """It may make tensors on the CPU as it goes, so the CPU is tried next."""
        return driver.UnsupportedError(f"on {self._device}, {text}")


class _Stopper:
    """Ends a run at the next call of a module. The hook that does so is there only then, so it costs others nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runner: int | None = None
        self._hook: Any = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._runner = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                if self._hook:
                    self._hook.remove()
                self._runner = self._hook = None

    def stop(self) -> None:
        with self._lock:
            if self._runner is not None and not self._hook:
                self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._check)

    def _check(self, module: object, arguments: object) -> None:
        if threading.get_ident() == self._runner:
            raise InterruptedError("it was aborted")
