"""A worker process. The main thread runs jobs; other threads prepare steps and abort, so that neither waits."""

import collections
import contextlib
import itertools
import mmap
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from nnsched._arrays.conform import converted
from nnsched._children.adapter import AdaptedDriver
from nnsched._children.worker import answering, preparing
from nnsched._children.worker.batch import Batch
from nnsched._children.worker.buffers import Buffers
from nnsched._children.worker.carried import Carried
from nnsched._children.worker.own_inputs import OwnInputs
from nnsched._children.worker.step import AdaptedStep
from nnsched._errors import DeviceLostError, ExecutionError, InvalidModelError, ResourceExhaustedError, describe
from nnsched._graph import FUNCTION, ValueInfo
from nnsched._memory import values
from nnsched._memory.pool import Segment
from nnsched._os import process as linux
from nnsched._protocol import messages, questions, to_worker
from nnsched._protocol.channel import BlockingEnd

_ABORT_INTERVAL = 0.002
_Errand = to_worker.Prepare | to_worker.Release | to_worker.Upload | to_worker.Download | questions.Consult


def _map(fd: int, *, writable: bool) -> mmap.mmap:
    try:
        return mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    finally:
        os.close(fd)


class WorkerLoop:
    def __init__(self, control_fd: int, jobs_fd: int, guard: Callable[[Callable[[], None]], None]) -> None:
        """`guard` runs a thread's loop, and ends the process with it."""
        self._control = BlockingEnd(control_fd, to_worker.Request)
        self._jobs = BlockingEnd(jobs_fd, to_worker.JobRequest)
        self._guard = guard
        self._segments: dict[int, mmap.mmap] = {}
        self._models: dict[int, dict[int, AdaptedStep]] = {}
        self._errands: queue.SimpleQueue[tuple[_Errand, list[int]]] = queue.SimpleQueue()
        # A model whose loading `takes_turn` is loaded by the main thread, when the scheduler sends `TakeTurn`.
        self._for_its_turn: queue.SimpleQueue[tuple[to_worker.Prepare, list[int]]] = queue.SimpleQueue()
        self._from_its_turn: queue.SimpleQueue[to_worker.Reply] = queue.SimpleQueue()
        self._lock = threading.Lock()  # keeps an abort from reaching the next job
        self._running: tuple[int, AdaptedStep] | None = None
        self._aborted: collections.deque[int] = collections.deque(maxlen=4)  # the latest
        # Outputs that did not fit the memory that their job came with. They wait here for a `Store` that brings more.
        self._unplaced: tuple[to_worker.Ran, dict[int, NDArray[Any]]] | None = None

    def serve(self) -> None:
        requests = iter(self._control)
        config = next(requests)
        self._name = config.name
        try:
            if config.cores:
                linux.keep_to(config.cores)
            self._driver = AdaptedDriver(
                config, [self._control.descriptors.popleft() for _ in config.descriptor_options]
            )
            self._driver.check_available()
            self._buffers, self._carried = Buffers(self._driver), Carried(self._driver)
            self._own_inputs = OwnInputs() if FUNCTION in self._driver.description.formats else None
            if self._driver.description.type == "cpu":
                linux.give_way()
            self._control.send(to_worker.Described(self._driver.description))
        except Exception as error:
            self._control.send(messages.Failure.of(error, DeviceLostError, f"device {self._name!r} cannot start: "))

        def serve_control() -> None:
            for request in requests:
                self._handle_control(request)

        for loop in serve_control, self._serve_errands:
            threading.Thread(target=self._guard, args=(loop,), daemon=True).start()
        self._serve_jobs()

    def _handle_control(self, request: to_worker.Request) -> None:
        match request:
            case to_worker.Prepare():
                self._models.setdefault(request.model, {})
                self._errands.put((request, [self._control.descriptors.popleft() for _ in range(request.descriptors)]))
            case to_worker.Upload() | to_worker.Download():
                has_file = isinstance(request, to_worker.Download) or request.shape is not None
                self._errands.put((request, [self._control.descriptors.popleft()] if has_file else []))
            case questions.Consult():
                self._errands.put((request, [self._control.descriptors.popleft() for _ in ("question", "model")]))
            case to_worker.Drop():
                self._buffers.drop(request.buffer)
            case to_worker.Release():
                if self._models.pop(request.model, None):
                    self._carried.clear()
                linux.give_back_freed_memory()
                if request.wants_answer:  # after any prepare of those steps that is under way
                    self._errands.put((request, []))
            case to_worker.Abort():
                self._aborted.append(request.job)
                threading.Thread(target=self._abort, args=(request,), daemon=True).start()

    def _serve_errands(self) -> None:
        while True:
            request, descriptors = self._errands.get()
            try:
                if isinstance(request, to_worker.Prepare) and request.takes_turn:
                    self._for_its_turn.put((request, descriptors))
                    reply = self._from_its_turn.get()
                elif isinstance(request, to_worker.Prepare):
                    reply = self._prepare(request, descriptors)
                elif isinstance(request, to_worker.Release):
                    reply = messages.Ok()
                elif isinstance(request, questions.Consult):
                    reply = answering.answer(self._driver, *descriptors)
                else:
                    reply = self._buffers.exchange(request, descriptors)
            except Exception as error:
                reply = messages.Failure.of(error, DeviceLostError, f"a buffer failed on {self._name!r}: ")
            for fd in descriptors:
                os.close(fd)
            if isinstance(request, to_worker.Prepare) and not request.save:
                linux.give_back_freed_memory()
            self._control.send(reply)

    def _prepare(self, request: to_worker.Prepare, descriptors: list[int]) -> to_worker.Reply:
        steps = preparing.prepare(self._driver, request, descriptors)
        sizes: list[int | None] = []
        interface = None
        for number in request.steps:
            model = self._models.get(request.model)
            if model is None:  # the compile was given up
                return messages.Failure(DeviceLostError.__name__, "nothing needs these steps any more")
            try:
                step = next(steps)
                if step is not None:
                    model[number], interface = step, step.interface
                    sizes.append(step.memory())
            except Exception as error:
                if request.whole and not isinstance(error, DeviceLostError | MemoryError):
                    return messages.Failure.of(error, InvalidModelError, f"device {self._name!r} cannot load it: ")
                text = f"device {self._name!r} cannot prepare step {number} of {request.name}: {describe(error)}"
                kind = ResourceExhaustedError if isinstance(error, MemoryError) else DeviceLostError
                return messages.Failure(kind.__name__, text, number)
        return to_worker.Prepared(None if None in sizes else sum(filter(None, sizes)), interface)

    def _abort(self, request: to_worker.Abort) -> None:
        # Again and again, because the first call may come just before the engine starts.
        while True:
            with self._lock:
                if self._running is None or self._running[0] != request.job:
                    return
                step = self._running[1]
                if not step.can_abort or (request.is_displaced and not step.survives_errors):
                    return
                step.abort()
            time.sleep(_ABORT_INTERVAL)

    def _serve_jobs(self) -> None:
        waiting: collections.deque[to_worker.Run] = collections.deque()
        for request in self._jobs:
            match request:
                case to_worker.Run():
                    waiting.append(request)
                case to_worker.Store() if request.slots:
                    self._jobs.send(self._store(request))
                case to_worker.Store():
                    self._unplaced = None
                case to_worker.Map() if self._own_inputs:  # which needs the descriptor, to map parts of it again
                    self._segments[request.segment] = Segment.adopt(self._jobs.descriptors.popleft())
                case to_worker.Map():
                    self._segments[request.segment] = _map(self._jobs.descriptors.popleft(), writable=request.writable)
                case to_worker.Unmap():
                    del self._segments[request.segment]
                    if self._own_inputs:
                        self._own_inputs.drop_spares()
                case to_worker.Trim():
                    self._trim()
                case to_worker.TakeTurn():
                    self._from_its_turn.put(self._prepare(*self._for_its_turn.get()))
            # Outputs that wait for memory may lie in the engine's, which the next job would write over.
            while waiting and self._unplaced is None:
                job = waiting.popleft()
                reply = self._run(job)
                if self._own_inputs:
                    self._own_inputs.copy_what_is_kept()
                self._jobs.send(reply)
                if self._own_inputs:
                    self._own_inputs.save_what_is_unwritten()
                self._renew_if_spoilt(job)

    def _trim(self) -> None:
        self._buffers.trim()
        self._carried.clear()
        for steps in list(self._models.values()):
            for step in list(steps.values()):
                step.trim()
        linux.give_back_freed_memory()

    def _renew_if_spoilt(self, job: to_worker.Run) -> None:
        """Prepares a spoilt step again at once, in a thread, so that neither its next job nor other steps' jobs wait.

        A failure is ignored here. The step's next job tries again, and reports it.
        """

        def renew(step: AdaptedStep) -> None:
            with contextlib.suppress(DeviceLostError):
                step.renew()

        step = self._models.get(job.model, {}).get(job.step)
        if step and step.is_spoilt:
            threading.Thread(target=renew, args=(step,), daemon=True).start()

    def _run(self, job: to_worker.Run) -> to_worker.JobReply:
        try:
            step = self._models.get(job.model, {}).get(job.step)
            if step is None:
                raise DeviceLostError("the step is not prepared")
            inputs = list(map(self._input, job.inputs, itertools.cycle(step.inputs), itertools.repeat(step)))
            offers: list[Any] = [None] * len(step.outputs)
            batch = Batch(step, inputs, job.rows) if job.rows else None
            if batch:
                inputs = batch.inputs()
            else:
                for index, shape in step.small_and_fixed:
                    offers[index] = np.zeros(shape, step.outputs[index].dtype)
                for index, slot in enumerate(job.slots):
                    if slot is not None and slot.shape is not None:
                        offers[index] = self._view(slot, slot.shape, step.outputs[index].dtype)
                for index, (buffer, shape) in (job.keep or {}).items():
                    offers[index] = self._buffers.make(buffer, ValueInfo("", step.outputs[index].dtype, shape))
                if job.carry:
                    self._carried.substitute(job, step, inputs, offers)
            if self._own_inputs:
                inputs = list(map(self._own_inputs.own, inputs))
            if step.is_spoilt:
                step.renew()
            self._running = job.job, step
            try:
                start = time.monotonic()
                if start >= job.deadline or job.job in tuple(self._aborted):
                    raise ExecutionError("the request had ended before the step could start")
                results = step.execute(inputs, offers)
            finally:
                with self._lock:
                    self._running = None
            if job.carry:
                self._carried.keep(job, step, results, offers)
            return self._place(job, start, step, batch.part(results) if batch else results, offers)
        except Exception as error:
            if isinstance(error, DeviceLostError):
                self._carried.clear()  # it may have run out of memory
                self._driver.check_available()  # or this worker ends, and a new one tries
            context = f"failed on {self._name!r}: "
            return to_worker.RunFailed(job.job, messages.Failure.of(error, ExecutionError, context), time.monotonic())

    def _input(self, handle: values.Handle | values.Inline | values.Held, info: ValueInfo, step: AdaptedStep) -> Any:
        if isinstance(handle, values.Inline):
            value = handle.read()
            # Another model's output may be wider or narrower.
            is_ready = handle.dtype == values.PACKED or value.dtype == info.dtype
            return value if is_ready else converted(value, info.dtype, f"input {info.name!r}")
        if isinstance(handle, values.Held):
            buffer = self._buffers[handle.buffer]
            # The step can find NaN or infinity, and so refuse the request, only in an array on the host.
            return buffer.read() if step.is_guest and handle.buffer in self._buffers.odd else buffer
        value = handle.read(self._segments[handle.segment])
        if info.is_numeric and (handle.strides or value.dtype != info.dtype or not value.flags.aligned):
            return converted(value, info.dtype, f"input {info.name!r}")
        return value

    def _view(self, slot: to_worker.Slot, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self._segments[slot.segment], slot.offset)

    def _place(
        self, job: to_worker.Run, start: float, step: AdaptedStep, results: list[Any], offers: list[Any]
    ) -> to_worker.Ran:
        described: list[values.Inline | to_worker.Written] = []
        unplaced = {}
        for index, (dtype, array, slot) in enumerate(zip(itertools.cycle(step.dtype_names), results, job.slots)):
            is_kept = job.keep is not None and index in job.keep
            if not is_kept and array.nbytes <= values.INLINE_BYTES:
                described.append(values.Inline(array.tobytes(), dtype, array.shape))
                continue
            described.append(to_worker.Written(dtype, array.shape))
            if job.keep and is_kept:
                self._buffers.fill(job.keep[index][0], array)
            elif slot is None or not slot.least <= array.nbytes <= slot.most:
                unplaced[index] = array
            elif job.rows or offers[index] is None or offers[index].shape != array.shape:
                self._view(slot, array.shape, array.dtype)[...] = array
            elif array is not offers[index]:
                offers[index][...] = array
        sizes = {index: array.nbytes for index, array in unplaced.items()} if unplaced else {}
        end = time.monotonic()
        reply = to_worker.Ran(
            job.job, start, end, described, sizes, step.timing(end - start) if step.is_timed else None
        )
        self._unplaced = (reply, unplaced) if unplaced else None
        return reply

    def _store(self, request: to_worker.Store) -> to_worker.Ran:
        assert self._unplaced is not None
        (reply, arrays), self._unplaced = self._unplaced, None
        for index, slot in request.slots.items():
            self._view(slot, arrays[index].shape, arrays[index].dtype)[...] = arrays[index]
        return msgspec.structs.replace(reply, unplaced={})
