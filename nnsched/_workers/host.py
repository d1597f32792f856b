"""One device as the event loop sees it: its workers, and what they have prepared."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from nnsched._errors import ClosedError, DeviceLostError, Error
from nnsched._scheduling.route import FIRST_LANE
from nnsched._workers import messages
from nnsched._workers.channel import HasDescriptor
from nnsched._workers.link import WorkerLink
from nnsched._workers.process import Process, Spawner
from nnsched.driver import Description


class Listener(Protocol):
    def worker_ready(self, worker: WorkerLink) -> None: ...
    def worker_lost(self, worker: WorkerLink) -> None: ...
    def device_offline(self, device: str, reason: str) -> None: ...
    def job_replied(self, reply: messages.JobReply) -> None: ...


class _Lane:
    """A place for one worker. One that dies is replaced, and the new one prepares the same steps."""

    def __init__(self) -> None:
        self.process: Process | None = None
        self.worker: WorkerLink | None = None  # only while it can take jobs
        self.failure: Error | None = None  # why there will be no more workers
        self.settled = anyio.Event()  # there is a worker, or a failure
        self.models: dict[int, tuple[messages.Prepare, HasDescriptor]] = {}

    async def ready(self) -> WorkerLink:
        while self.worker is None:
            if self.failure:
                raise type(self.failure)(str(self.failure))
            await self.settled.wait()
        return self.worker


class Host:
    """Starts one worker at once, and others when a model first needs them."""

    description: Description

    def __init__(
        self,
        config: messages.Configure,
        files: Sequence[HasDescriptor],
        listener: Listener,
        call_soon: Callable[[Callable[[], None]], None],
        spawner: Spawner,
        tasks: TaskGroup,
    ) -> None:
        self.config, self.files = config, files
        self.failure: Error | None = None  # why it is offline
        self._listener, self._call_soon, self._spawner, self._tasks = listener, call_soon, spawner, tasks
        self._lanes: dict[int, _Lane] = {}
        self._first = self._lane(FIRST_LANE)

    @property
    def workers(self) -> list[WorkerLink]:
        return [lane.worker for lane in self._lanes.values() if lane.worker]

    async def ready(self) -> None:
        await self._first.ready()

    async def prepare(self, request: messages.Prepare, file: HasDescriptor, numbers: Iterable[int]) -> None:
        """In all these lanes at once."""
        if self.failure:
            raise type(self.failure)(str(self.failure))
        with contextlib.ExitStack() as awake:
            calls = []
            for lane in [self._lane(number) for number in numbers]:
                worker = await lane.ready()
                awake.enter_context(worker.kept_awake())
                calls.append((lane, worker.process.call(request, [file])))
            for lane, call in calls:
                await call.result(messages.Ok)
                if call.process is not lane.process:
                    raise DeviceLostError(call.process.obituary)
                # Later workers get only what has succeeded: a crash would repeat for ever.
                lane.models[request.model] = request, file

    def release(self, model: int) -> None:
        for lane in self._lanes.values():
            lane.models.pop(model, None)
            if lane.process is not None:
                lane.process.control.send(messages.Release(model))

    def _lane(self, number: int) -> _Lane:
        if number not in self._lanes:
            self._lanes[number] = _Lane()
            self._tasks.start_soon(self._serve, number, self._lanes[number])
        return self._lanes[number]

    async def _serve(self, number: int, lane: _Lane) -> None:
        try:
            while True:
                await self._serve_one_worker(number, lane)
        except Error as error:
            lane.failure = error
            if lane is self._first or lane.models:
                self.failure = error
                self._listener.device_offline(self.config.name, str(error))
            else:  # only the compile that asked for it fails
                del self._lanes[number]
        finally:
            if lane.failure is None:
                self.failure = lane.failure = ClosedError("the runtime is closed")
            lane.models.clear()
            lane.settled.set()

    async def _serve_one_worker(self, number: int, lane: _Lane) -> None:
        name = self.config.name
        title = f"the worker of {name!r}"
        process = lane.process = await self._spawner.spawn("worker", title, self._listener.job_replied)
        worker = WorkerLink(name, number, process, self._call_soon)
        try:
            self.description = (await process.call(self.config, self.files).result(messages.Described)).description
            for call in [process.call(request, [file]) for request, file in lane.models.values()]:
                await call.result(messages.Ok)
            lane.worker = worker
            lane.settled.set()
            self._listener.worker_ready(worker)
            await process.gone.wait()
            lane.settled = anyio.Event()
        finally:
            lane.worker = None
            process.kill()
            worker.forget_segments()
        self._listener.worker_lost(worker)
