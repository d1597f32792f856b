"""The same calls for synchronous code and capture threads. An event loop on a thread of its own does the work."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import anyio
from anyio.from_thread import BlockingPortal
from numpy.typing import DTypeLike, NDArray

from nnsched._errors import ClosedError, ResourceExhaustedError, WrongLoopError
from nnsched._graph import ValueInfo
from nnsched._memory.pool import ShapeLike
from nnsched._runtime.buffer import DeviceBuffer
from nnsched._runtime.device import Device, DeviceInfo
from nnsched._runtime.execution import Execution, PendingOutput
from nnsched._runtime.fence import Fence
from nnsched._runtime.model import CompiledModel
from nnsched._runtime.plan import Plan
from nnsched._runtime.result import Result
from nnsched._runtime.runtime import Runtime
from nnsched._runtime.source import ModelLike


class BlockingRuntime:
    """A `Runtime` that any thread may call. Use it as a context manager, or call `start` and `close`."""

    def __init__(self, devices: Iterable[str | Device] | None = None, **options: Any) -> None:
        self._runtime = Runtime(devices, **options)
        self._portal: BlockingPortal | None = None
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> Self:
        """As `Runtime.start`."""
        self._pid = self._pid if self._portal else os.getpid()
        self._check_process()
        with self._lock, contextlib.ExitStack() as cleanup:
            portal = _start_portal(cleanup)
            portal.call(self._runtime.start)
            cleanup.callback(portal.call, self._runtime.aclose)
            cleanup.callback(atexit.unregister, atexit.register(self.close))
            self._portal, self._cleanup = portal, cleanup.pop_all()
        return self

    def close(self) -> None:
        """As `Runtime.aclose`."""
        if os.getpid() != self._pid:  # a forked child is leaving the `with` block, and the parent goes on
            return
        with self._lock:
            self._portal = None
            self._cleanup.close()

    @property
    def devices(self) -> Mapping[str, DeviceInfo]:
        """As `Runtime.devices`."""
        return self._runtime.devices

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """As `Runtime.empty`."""
        return self._runtime.empty(shape, dtype)

    def compile(self, model: ModelLike, **options: Any) -> "BlockingModel":
        """As `Runtime.compile`. `placement` is called on the runtime's thread."""
        return BlockingModel(self, self._call(self._runtime.compile, model, **options))

    def device_buffer(self, *roles: ValueInfo, shape: ShapeLike | None = None) -> "BlockingBuffer":
        """As `Runtime.device_buffer`."""
        return BlockingBuffer(self, self._call(self._runtime.device_buffer, *roles, shape=shape))

    def stats(self) -> dict[str, Any]:
        """As `Runtime.stats`."""
        try:
            stats: dict[str, Any] = self._call(self._runtime.stats)
        except ClosedError:
            return self._runtime.stats()
        return stats

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """As `Runtime.trace`."""
        recording = contextlib.ExitStack()
        self._call(lambda: recording.enter_context(self._runtime.trace(path)))
        with recording:  # if the loop has ended
            try:
                yield
            finally:
                with contextlib.suppress(ClosedError):
                    self._call(recording.close)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise WrongLoopError("this runtime belongs to another process; a forked child must start its own")

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._check_process()
        # Under the lock, so that no call is sent to a loop that is ending.
        with self._lock:
            if self._portal is None:
                raise ClosedError("the runtime is closed, or has not been started")
            future: concurrent.futures.Future[Any] = self._portal.start_task_soon(
                functools.partial(function, *arguments, **options)
            )
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C


class BlockingModel:
    """A `CompiledModel` that any thread may call."""

    def __init__(self, runtime: BlockingRuntime, model: CompiledModel) -> None:
        self._runtime, self._model = runtime, model
        self.inputs, self.outputs, self.metadata = model.inputs, model.outputs, model.metadata

    @property
    def plan(self) -> Plan:
        """As `CompiledModel.plan`."""
        return self._model.plan

    def submit(self, inputs: Mapping[str, Any], **options: Any) -> "BlockingExecution":
        """As `CompiledModel.submit`."""
        boxed = self._runtime._call(_boxed, self._model.submit, _unwrapped(inputs), **_with_buffers(options))
        return BlockingExecution(self._runtime, boxed[0], options.get("into"))

    def run(self, inputs: Mapping[str, Any], **options: Any) -> Result:
        """As `CompiledModel.run`."""
        result: Result = self._runtime._call(self._model.run, _unwrapped(inputs), **_with_buffers(options))
        return _rewrapped(result, options.get("into"))

    def close(self) -> None:
        """As `CompiledModel.aclose`."""
        with contextlib.suppress(ClosedError):
            self._runtime._call(self._model.aclose)


class BlockingBuffer:
    """A `DeviceBuffer` that any thread may call."""

    def __init__(self, runtime: BlockingRuntime, buffer: DeviceBuffer) -> None:
        self._runtime, self._buffer = runtime, buffer
        self.dtype, self.shape, self.device = buffer.dtype, buffer.shape, buffer.device

    def read(self) -> NDArray[Any]:
        """As `DeviceBuffer.read`."""
        array: NDArray[Any] = self._runtime._call(self._buffer.read)
        return array

    def write(self, array: Any) -> None:
        """As `DeviceBuffer.write`."""
        self._runtime._call(self._buffer.write, array)


def _start_portal(cleanup: contextlib.ExitStack) -> BlockingPortal:
    """anyio's own waits for its thread when it is collected, which hangs a forked child as it exits."""
    started: concurrent.futures.Future[BlockingPortal] = concurrent.futures.Future()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    def run() -> None:
        try:
            anyio.run(serve)
        except OSError as error:
            started.set_exception(ResourceExhaustedError(f"cannot start an event loop: {error}"))

    thread = threading.Thread(target=run, name="nnsched", daemon=True)
    thread.start()
    portal = started.result()
    cleanup.callback(thread.join)
    cleanup.callback(portal.call, portal.stop, True)
    return portal


def _unwrapped(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    return {name: each._buffer if isinstance(each, BlockingBuffer) else each for name, each in given.items()}


def _with_buffers(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"into": _unwrapped(options.get("into"))}


def _rewrapped(result: Result, into: Mapping[str, Any] | None) -> Result:
    buffers = {name: each for name, each in (into or {}).items() if isinstance(each, BlockingBuffer)}
    return Result({**result, **buffers}, result.timing) if buffers else result


def _boxed(function: Callable[..., Execution], *arguments: Any, **options: Any) -> tuple[Execution]:
    """The portal would await an `Execution` that was returned bare."""
    return (function(*arguments, **options),)


class BlockingExecution:
    """An `Execution` that any thread may wait for."""

    def __init__(self, runtime: BlockingRuntime, execution: Execution, into: Mapping[str, Any] | None) -> None:
        self._runtime, self._execution, self._into = runtime, execution, into and dict(into)

    @property
    def fence(self) -> Fence:
        """As `Execution.fence`."""
        return self._execution.fence

    def __getitem__(self, name: str) -> PendingOutput:
        """An output to pass to another `submit`."""
        return self._execution[name]

    def result(self) -> Result:
        """Wait for the result, or raise the error that the execution ended with."""
        self._runtime._check_process()
        ended = threading.Event()
        self.fence._subscribe(ended.set)
        ended.wait()
        return _rewrapped(self._execution._result(), self._into)

    def cancel(self) -> None:
        """As `Execution.cancel`."""
        with contextlib.suppress(ClosedError):
            self._runtime._call(self._execution.cancel)
