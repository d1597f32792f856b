"""The same calls for synchronous code and capture threads. An event loop on a thread of its own does the work."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from numpy.typing import DTypeLike, NDArray

from nnsched._api.buffer import DeviceBuffer
from nnsched._api.device import Device
from nnsched._api.execution import ExecutionRecord, PendingOutput
from nnsched._api.fence import Fence
from nnsched._api.model import CompiledModel, submitter_of
from nnsched._api.portal import Portal
from nnsched._api.requests.from_thread import ThreadRequest
from nnsched._api.result import Result
from nnsched._api.runtime import Runtime
from nnsched._api.source import ModelLike
from nnsched._api.state import State
from nnsched._connection import DeviceInfo, ModelInfo, PlanReport
from nnsched._connection.remote.connection import RemoteConnection
from nnsched._errors import ClosedError
from nnsched._graph import ValueInfo
from nnsched._memory.pool import ShapeLike


class BlockingRuntime:
    """A `Runtime` for synchronous code, which any thread may call. It takes the same arguments.

    Use it as a context manager, or call `start` and `close`. Its calls are those of `Runtime` without `await`. In the
    objects that it returns, `close()` stands for `aclose()`, and `execution.result()` for awaiting an execution.

    An event loop on a thread of its own does the work. Code that runs there, such as a `placement` or a logger, must
    not call the runtime: that raises `WrongLoopError`.
    """

    def __init__(self, devices: Iterable[str | Device] | None = None, **options: Any) -> None:
        self._runtime = Runtime(devices, **options)
        self._portal = Portal()

    @classmethod
    def connect(cls, path: str | os.PathLike[str] | None = None, *, logger: Any = None) -> Self:
        """As `Runtime.connect`."""
        return cls._around(Runtime.connect(path, logger=logger))

    @classmethod
    def _around(cls, runtime: Runtime) -> Self:
        blocking = cls.__new__(cls)
        blocking._runtime, blocking._portal = runtime, Portal()
        return blocking

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> Self:
        """As `Runtime.start`."""
        self._portal.open(self._runtime.start, self._runtime.aclose)
        return self

    def close(self) -> None:
        """As `Runtime.aclose`."""
        self._portal.close()

    @property
    def devices(self) -> Mapping[str, DeviceInfo]:
        """As `Runtime.devices`."""
        return self._runtime.devices

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """As `Runtime.empty`."""
        return self._runtime.empty(shape, dtype)

    def compile(self, model: ModelLike, **options: Any) -> "BlockingModel":
        """As `Runtime.compile`. `placement` is called on the runtime's thread."""
        return BlockingModel(self._portal, self._portal.call(self._runtime.compile, model, **options))

    def device_buffer(self, *roles: ValueInfo, shape: ShapeLike | None = None) -> "BlockingBuffer":
        """As `Runtime.device_buffer`."""
        return BlockingBuffer(self._portal, self._portal.call(self._runtime.device_buffer, *roles, shape=shape))

    def stats(self) -> dict[str, Any]:
        """As `Runtime.stats`."""
        self._portal.check_started()
        try:
            stats: dict[str, Any] = self._portal.call(self._runtime.stats)
        except ClosedError:
            return self._runtime.stats()
        return stats

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """As `Runtime.trace`."""
        recording = contextlib.ExitStack()
        self._portal.call(lambda: recording.enter_context(self._runtime.trace(path)))
        with recording:  # if the loop has ended
            try:
                yield
            finally:
                with contextlib.suppress(ClosedError):
                    self._portal.call(recording.close)


def connect_once(path: str | os.PathLike[str] | None, *, user: int | None = None) -> BlockingRuntime:
    """Not started yet. It closes for good when its server goes. With `user`, that must be this user's, or root's."""
    return BlockingRuntime._around(Runtime._over(RemoteConnection(path, None, rejoins=False, user=user)))


def server_user(runtime: BlockingRuntime) -> int | None:
    """None for a runtime of the process's own."""
    connection = runtime._runtime._client.connection
    server = connection.joining.latest if isinstance(connection, RemoteConnection) else None
    return server.user if server else None


def server_path(runtime: BlockingRuntime) -> Path | None:
    connection = runtime._runtime._client.connection
    return connection.joining.path if isinstance(connection, RemoteConnection) else None


def has_closed(runtime: BlockingRuntime) -> bool:
    return runtime._runtime._client.closed_by is not None


def status_of_server(runtime: BlockingRuntime) -> dict[str, Any]:
    connection = runtime._runtime._client.connection
    assert isinstance(connection, RemoteConnection)
    return connection.status()


class BlockingModel:
    """A `CompiledModel` that any thread may call. It has the same `name`, `inputs`, `outputs` and `metadata`."""

    def __init__(self, portal: Portal, model: CompiledModel) -> None:
        self._portal, self._model, self._submitter = portal, model, submitter_of(model)
        self.name, self.inputs, self.outputs, self.metadata = model.name, model.inputs, model.outputs, model.metadata

    @property
    def plan(self) -> PlanReport:
        """As `CompiledModel.plan`."""
        return self._model.plan

    @property
    def loaded(self) -> bool:
        """As `CompiledModel.loaded`."""
        return self._model.loaded

    def state(self, carry: Mapping[str, str] | None = None, *, initial: Mapping[str, Any] | None = None) -> State:
        """As `CompiledModel.state`."""
        return self._submitter.state(carry, initial)

    def submit(self, inputs: Mapping[str, Any], **options: Any) -> "BlockingExecution":
        """As `CompiledModel.submit`."""
        request = self._request(inputs, options)
        request.submit()
        return BlockingExecution(self._portal, request.record, options.get("into"))

    def run(self, inputs: Mapping[str, Any], **options: Any) -> Result:
        """As `CompiledModel.run`."""
        request = self._request(inputs, options)
        del inputs  # or the traceback of an error would hold them
        request.run()
        return _rewrapped(request.record.result(), options.get("into"))

    def _request(self, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> ThreadRequest:
        if "into" in options:
            options = {**options, "into": _unwrapped(options["into"])}
        record = self._submitter.begin(**options, depth=2)
        return ThreadRequest(self._portal, self._submitter, record, _unwrapped(inputs))

    def close(self) -> None:
        """As `CompiledModel.aclose`."""
        with contextlib.suppress(ClosedError):
            self._portal.call(self._model.aclose)


def info_of(model: BlockingModel) -> ModelInfo:
    return model._submitter.info


def run_unless(
    is_unwanted: Callable[[], bool], model: BlockingModel, inputs: Mapping[str, Any], **options: Any
) -> Result:
    """As `run`, but cancelled by a flag that can only be polled."""
    request = model._request(inputs, options)
    request.run(is_unwanted)
    return request.record.result()


class BlockingBuffer:
    """A `DeviceBuffer` that any thread may call. It has the same `dtype`, `shape` and `device`."""

    def __init__(self, portal: Portal, buffer: DeviceBuffer) -> None:
        self._portal, self._buffer = portal, buffer
        self.dtype, self.shape, self.device = buffer.dtype, buffer.shape, buffer.device

    def read(self) -> NDArray[Any]:
        """As `DeviceBuffer.read`."""
        array: NDArray[Any] = self._portal.call(self._buffer.read)
        return array

    def write(self, array: Any) -> None:
        """As `DeviceBuffer.write`."""
        self._portal.call(self._buffer.write, array)


def _unwrapped(given: Any) -> Any:
    if not isinstance(given, (dict, Mapping)) or BlockingBuffer not in map(type, given.values()):
        return given
    return {name: each._buffer if isinstance(each, BlockingBuffer) else each for name, each in given.items()}


def _rewrapped(result: Result, into: Mapping[str, Any] | None) -> Result:
    if not into:
        return result
    buffers = {name: each for name, each in into.items() if isinstance(each, BlockingBuffer)}
    return Result({**result, **buffers}, result.timing) if buffers else result


class BlockingExecution:
    """An `Execution` that any thread may wait for. `execution[name]` stands for an output, as there."""

    def __init__(self, portal: Portal, record: ExecutionRecord, into: Mapping[str, Any] | None) -> None:
        self._portal, self._record, self._into = portal, record, into and dict(into)

    @property
    def fence(self) -> Fence:
        """As `Execution.fence`."""
        return self._record.fence

    def __getitem__(self, name: str) -> PendingOutput:
        """An output to pass to another `submit`."""
        return PendingOutput(self._record, name)

    def result(self) -> Result:
        """Wait for the result, or raise the error that the execution ended with."""
        self._portal.check_process()
        ended = threading.Event()
        self._record.latch.subscribe(ended.set)
        ended.wait()
        return _rewrapped(self._record.result(), self._into)

    def cancel(self) -> None:
        """As `Execution.cancel`."""
        with contextlib.suppress(ClosedError):
            self._portal.call(self._record.cancel)
