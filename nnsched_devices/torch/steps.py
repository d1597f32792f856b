"""Runs a program: directly on the CPU; on a GPU through pinned memory, and as a CUDA graph once its shapes recur.

The second request with the same shapes is captured, and a step keeps the graphs that were used most recently. A step
with fixed shapes is captured in the compile. One whose sizes depend on the data always runs eagerly. An index that is
out of range is the request's error, and leaves the CUDA context whole.

Without a GPU, the tests show that models can be captured by running them on PyTorch's `meta` device, where reading a
tensor back, or mixing in one from the host, raises.
"""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnsched import driver

from .cuda import TYPES, GpuBuffer, blaming_the_device, launching, set_switches, streams
from .program import Program, Trace, check

MOST_TRACES = 8


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS keeps a workspace for each stream. One from an earlier graph's memory would be freed with that graph."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _Traces(collections.OrderedDict[Hashable, Any]):
    """By the shapes and settings of the inputs, with the least recently used first."""

    def make_room(self) -> None:
        if len(self) >= MOST_TRACES:
            self.popitem(last=False)

    def find(self, program: Program, inputs: Sequence[Any]) -> tuple[Hashable, Any]:
        key = *(each.shape for each in inputs), *(each.tobytes() for each in program.settings(inputs).values())
        if key in self:
            self.move_to_end(key)
        return key, self.get(key)


class CpuStep(driver.PreparedStep):
    survives_errors = True  # a trace keeps nothing of a first run that fails

    def __init__(self, model: driver.StepModel, options: driver.PrepareOptions) -> None:
        self._program, self._threads, self._traces = Program(model, torch.device("cpu")), options.threads, _Traces()

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        torch.set_num_threads(self._threads)
        key, trace = self._traces.find(self._program, inputs)
        if trace is None:
            self._traces.make_room()
            trace = self._traces[key] = Trace(self._program, self._program.settings(inputs))
        results, faults = trace([torch.from_numpy(each) for each in inputs])
        check(faults)
        return [each.numpy() for each in results]


class _Variant:
    """A trace, with the memory that its graph reads and writes.

    The pinned memory is its own. Pinning the pools would save a copy, but the runtime hands their idle pages back to
    the kernel, and the GPU would go on using the old ones.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.trace = Trace(program, program.settings(inputs))
        # The libraries set themselves up for each thread, and cannot do that during a capture.
        self.of_thread = threading.local()
        self.inputs = [torch.empty(each.shape, dtype=TYPES[each.dtype], device=program.device) for each in inputs]
        self.graph: Any = None
        self.results: tuple[list[Tensor], list[Tensor]] = [], []
        self._pinned: dict[Hashable, Tensor] = {}

    def pinned(self, place: Hashable, like: Tensor) -> Tensor:
        if place not in self._pinned or self._pinned[place].shape != like.shape:
            self._pinned[place] = torch.empty(like.shape, dtype=like.dtype, pin_memory=True)
        return self._pinned[place]


class GpuStep(driver.PreparedStep):
    def __init__(self, model: driver.StepModel, options: driver.PrepareOptions, device: torch.device) -> None:
        torch.set_num_threads(1)  # this worker has no share of the cores
        self._is_reduced = options.reduced_precision
        self._is_fixed = all(value.fixed_shape is not None for value in model.inputs)
        self._variants = _Traces()
        # A blocking event puts the thread to sleep, where the default would spin.
        self._start, self._end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        with launching, blaming_the_device():
            self._stream, self._capturing = streams(device)
            with torch.cuda.stream(self._stream):
                self._program = Program(model, device)
        if self._is_fixed:  # so that no request waits for the libraries to load, or for the capture
            ones = [np.ones(value.fixed_shape or (), value.dtype) for value in model.inputs]
            with contextlib.suppress(IndexError, RuntimeError, ValueError):  # ones need not suit it
                for _ in range(2):
                    self.execute(ones, [None] * len(model.outputs))

    def memory(self) -> int:
        return sum(tensor.nbytes for tensor in self._program.placed.values())

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        try:
            with blaming_the_device(), torch.cuda.stream(self._stream):
                try:
                    results, faults = self._launch(inputs, outputs)
                finally:  # even after an error, nothing may still be reading the pinned memory
                    self._end.record()
                    self._end.synchronize()
        except driver.DeviceLostError:
            self._variants.clear()  # it may have run out of memory
            raise
        check(faults)
        return [each.numpy() if isinstance(each, Tensor) else each for each in results]

    def timing(self) -> float:
        return float(self._start.elapsed_time(self._end)) / 1000

    def trim(self) -> None:
        """Each graph has memory of its own, and PyTorch keeps what is freed until it is told otherwise."""
        with launching:
            self._variants.clear()
            torch.cuda.empty_cache()

    def _launch(self, inputs: Sequence[Any], offers: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        key, variant = self._variants.find(self._program, inputs)
        if variant is None:
            self._variants.make_room()
            variant = self._variants[key] = _Variant(self._program, inputs)
        self._start.record()
        for position, (given, tensor) in enumerate(zip(inputs, variant.inputs, strict=True)):
            if isinstance(given, GpuBuffer):
                tensor.copy_(given.tensor())
            else:
                staged = variant.pinned(("input", position), tensor)
                staged.numpy()[...] = given
                tensor.copy_(staged, non_blocking=True)
        self._compute(variant)

        def fetch(place: Hashable, tensor: Tensor) -> Tensor:
            return variant.pinned(place, tensor).copy_(tensor, non_blocking=True)

        results, faults = variant.results
        answers = [
            offer if isinstance(offer, GpuBuffer) and offer.take(result) else fetch(("output", position), result)
            for position, (result, offer) in enumerate(zip(results, offers, strict=True))
        ]
        return answers, [fetch(("fault", position), fault) for position, fault in enumerate(faults)]

    def _compute(self, variant: _Variant) -> None:
        if variant.graph is None:
            with launching:
                set_switches(is_reduced=self._is_reduced, has_fixed_shapes=self._is_fixed)
                if not (hasattr(variant.of_thread, "is_warm") and variant.trace.is_static):
                    variant.results = variant.trace(variant.inputs)
                    variant.of_thread.is_warm = True
                    return
                graph = torch.cuda.CUDAGraph()
                # Other threads may replay graphs and copy buffers meanwhile.
                with (
                    _own_workspace(),
                    torch.cuda.graph(graph, stream=self._capturing, capture_error_mode="thread_local"),
                ):
                    variant.results = variant.trace(variant.inputs)
                variant.graph = graph
        variant.graph.replay()
