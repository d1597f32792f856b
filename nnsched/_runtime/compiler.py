"""The caller's side of a compile. The helper process does the work on the graph, and the workers prepare."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import anyio
import msgspec

from nnsched._errors import (
    ClosedError,
    DeviceLostError,
    Error,
    InvalidModelError,
    InvalidRequestError,
    ResourceExhaustedError,
)
from nnsched._graph import Operation
from nnsched._runtime.program import Program
from nnsched._workers import messages
from nnsched._workers.host import Host
from nnsched._workers.process import Expected, Process, Spawner
from nnsched.driver import PrepareOptions

Placement = Callable[[Operation], str | None]
Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Any  # or an onnx.ModelProto, which is not imported

_LONGEST_TURN = 0.002


def anonymous_file(name: str) -> IO[bytes]:
    """A file in memory, which not even SIGKILL can leave behind."""
    try:
        return open(os.memfd_create(name, os.MFD_CLOEXEC), "r+b")
    except OSError as error:
        raise ResourceExhaustedError(f"cannot create a file in memory: {error}") from None


def model_name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fsencode(os.path.basename(os.path.normpath(source))).decode(errors="replace")
    if isinstance(source, bytes | bytearray | memoryview):
        return "the model"
    if type(source).__name__ == "ModelProto":
        return f"model {source.graph.name!r}"
    raise InvalidRequestError(f"a model is a path, bytes or an onnx.ModelProto, not a {type(source).__name__}")


class HelperLink:
    """Keeps one helper process, which serves one compile at a time, and replaces it when it has died."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._failure: Error | None = None
        self._wanted, self._started = anyio.Event(), anyio.Event()
        self._configured: set[str] = set()
        self._turn = anyio.Lock()

    async def serve(self, spawner: Spawner) -> None:
        try:
            while True:
                try:
                    self._process, self._failure = await spawner.spawn("helper", "the helper process"), None
                except Error as error:
                    self._failure = error
                self._configured.clear()
                self._started.set()
                self._wanted, self._started = anyio.Event(), anyio.Event()
                await self._wanted.wait()
        finally:
            self._process, self._failure = None, ClosedError("the runtime is closed")
            self._started.set()

    async def _running(self) -> Process:
        if (self._process is None or self._process.gone.is_set()) and not isinstance(self._failure, ClosedError):
            self._process = None
            self._wanted.set()
            await self._started.wait()
        if self._process is None:
            raise self._failure or ClosedError("the runtime is closed")
        return self._process

    async def plan(
        self, source: Source, file: IO[bytes], hosts: list[Host], placement: Placement | None, split: messages.Split
    ) -> messages.Planned:
        """Load, place and cut a model. Its weights and steps are in `file` afterwards."""
        with contextlib.ExitStack() as stack:
            files, path = [file], None
            if isinstance(source, str | os.PathLike):
                path = os.fsencode(os.path.join(os.getcwd(), source))
            else:
                files.append(stack.enter_context(anonymous_file("nnsched-source")))
                await anyio.to_thread.run_sync(_write_model, source, files[1])
            async with self._turn:
                process = await self._running()
                for host in hosts:
                    if host.config.name not in self._configured:
                        process.call(host.config, host.files)
                        self._configured.add(host.config.name)
                with _blaming(source):
                    loaded = await self._ask(process, messages.Load(path), files, messages.Loaded)
                try:
                    pins = await _pins(loaded.operations, placement, split.devices) if placement else {}
                except BaseException:
                    process.call(messages.Release(0))
                    raise
                with _blaming(source):
                    return await self._ask(process, msgspec.structs.replace(split, pins=pins), [], messages.Planned)

    async def _ask(
        self, process: Process, request: messages.Request, files: list[IO[bytes]], expected: type[Expected]
    ) -> Expected:
        try:
            return await process.call(request, files).result(expected)
        except DeviceLostError as error:
            if process.gone.is_set():
                raise InvalidModelError(f"while working on it, {error}") from None
            raise
        except anyio.get_cancelled_exc_class():
            # Nothing else can interrupt a parser or an engine, and the next compile should not wait for it.
            process.kill()
            self._process = None
            raise


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except Error as error:
        where = os.fspath(source) if isinstance(source, str | os.PathLike) else model_name(source)
        raise type(error)(f"{where}: {error}") from None


def _write_model(source: Source, file: IO[bytes]) -> None:
    try:
        data = source if isinstance(source, bytes | bytearray | memoryview) else source.SerializeToString()  # type: ignore[union-attr]
    except Exception as error:
        raise InvalidModelError(
            f"{model_name(source)}: {error}; save it with external data, and pass the path"
        ) from None
    file.write(data)
    file.flush()


async def _pins(operations: list[Operation], placement: Placement, devices: Mapping[str, object]) -> dict[int, str]:
    pins = {}
    turn_ends = time.monotonic() + _LONGEST_TURN
    for operation in operations:
        if (device := placement(operation)) is not None:
            if not isinstance(device, str) or device not in devices:
                raise InvalidRequestError(f"placement puts {operation} on {device!r}; expected one of {list(devices)}")
            pins[operation.index] = str(device)
        if time.monotonic() > turn_ends:
            await anyio.lowlevel.checkpoint()
            turn_ends = time.monotonic() + _LONGEST_TURN
    return pins


async def prepare(program: Program, file: IO[bytes], hosts: list[Host], options: PrepareOptions) -> None:
    """On all the plan's devices at once, and in every lane that a step may run in."""
    failures: list[Error] = []

    async def prepare_on(host: Host) -> None:
        stages = {step: stage for step, stage in enumerate(program.route.stages) if stage.device == host.config.name}
        lanes = sorted({lane for stage in stages.values() for usable in stage.lanes for lane in usable})
        request = messages.Prepare(
            program.number, program.name, {step: program.steps[step] for step in stages}, options
        )
        try:
            await host.prepare(request, file, lanes)
        except Error as error:
            failures.append(error)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for host in hosts:
            if any(stage.device == host.config.name for stage in program.route.stages):
                tasks.start_soon(prepare_on, host)
    if failures:
        raise failures[0]
