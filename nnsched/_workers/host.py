"""One device as the event loop sees it: its worker, what that has prepared, and what it has mapped."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import anyio

from nnsched._errors import ClosedError, DeviceLostError, Error
from nnsched._memory.pool import Segment
from nnsched._workers import messages
from nnsched._workers.channel import HasDescriptor
from nnsched._workers.process import Call, Process, Spawner
from nnsched.driver import Description


class Listener(Protocol):
    def worker_ready(self, worker: "WorkerLink") -> None: ...
    def worker_lost(self, worker: "WorkerLink") -> None: ...
    def device_offline(self, device: str, reason: str) -> None: ...
    def job_replied(self, reply: messages.JobReply) -> None: ...


class WorkerLink:
    """Sends a worker its jobs, and each segment once."""

    def __init__(self, device: str, process: Process, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self.device = device
        self.process = process
        self._call_soon = call_soon
        self._mapped: dict[int, weakref.finalize[..., Segment]] = {}

    def send(self, request: messages.Run | messages.Store, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if segment.id not in self._mapped:
                self._map(segment)
        self.process.jobs.send(request)

    def _map(self, segment: Segment) -> None:
        number = segment.id
        self.process.jobs.send(messages.Map(number, segment.writable), [segment])
        self._mapped[number] = weakref.finalize(segment, self._call_soon, lambda: self._unmap(number))
        self._mapped[number].atexit = False

    def _unmap(self, number: int) -> None:
        if self._mapped.pop(number, None):
            self.process.jobs.send(messages.Unmap(number))

    def forget_segments(self) -> None:
        while self._mapped:
            self._mapped.popitem()[1].detach()


class Host:
    """Keeps a worker running. One that dies is replaced, and the new one prepares the same steps."""

    description: Description

    def __init__(
        self,
        config: messages.Configure,
        files: Sequence[HasDescriptor],
        listener: Listener,
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        self.config, self.files = config, files
        self.threads = len(config.cores or os.sched_getaffinity(0))
        self.worker: WorkerLink | None = None  # only while it can take jobs
        self.failure: Error | None = None  # why there will be no more workers
        self._listener, self._call_soon = listener, call_soon
        self._settled = anyio.Event()  # there is a worker, or a failure
        self._models: dict[int, tuple[messages.Prepare, HasDescriptor]] = {}
        self._process: Process | None = None

    async def serve(self, spawner: Spawner) -> None:
        try:
            while True:
                await self._serve_one_worker(spawner)
        except Error as error:
            self.failure = error
            self._listener.device_offline(self.config.name, str(error))
        finally:
            self.failure = self.failure or ClosedError("the runtime is closed")
            self._models.clear()
            self._settled.set()

    async def _serve_one_worker(self, spawner: Spawner) -> None:
        name = self.config.name
        process = self._process = await spawner.spawn("worker", f"the worker of {name!r}", self._listener.job_replied)
        worker = WorkerLink(name, process, self._call_soon)
        try:
            self.description = (await process.call(self.config, self.files).result(messages.Described)).description
            for call in [process.call(request, [file]) for request, file in self._models.values()]:
                await call.result(messages.Ok)
            self.worker = worker
            self._settled.set()
            self._listener.worker_ready(worker)
            await process.gone.wait()
            self._settled = anyio.Event()
        finally:
            self.worker = None
            process.kill()
            worker.forget_segments()
        self._listener.worker_lost(worker)

    async def ready(self) -> WorkerLink:
        while self.worker is None:
            if self.failure:
                raise type(self.failure)(str(self.failure))
            await self._settled.wait()
        return self.worker

    async def start_preparing(self, request: messages.Prepare, file: HasDescriptor) -> Call:
        return (await self.ready()).process.call(request, [file])

    def keep(self, request: messages.Prepare, file: HasDescriptor, call: Call) -> None:
        """Have every later worker prepare this too. Only for what has succeeded: a crash would repeat for ever."""
        if call.process is not self._process:
            raise DeviceLostError(call.process.obituary)
        self._models[request.model] = request, file

    def release(self, model: int) -> None:
        self._models.pop(model, None)
        if self._process is not None:
            self._process.control.send(messages.Release(model))
