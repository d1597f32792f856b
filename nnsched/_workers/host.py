"""One device as the event loop sees it: its workers, and what they have prepared."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from nnsched._errors import ClosedError, DeviceLostError, Error
from nnsched._scheduling.route import FIRST_LANE, TRIAL_LANE
from nnsched._workers import messages
from nnsched._workers.channel import HasDescriptor
from nnsched._workers.courtesy import Courtesy
from nnsched._workers.link import WorkerLink
from nnsched._workers.process import Process, Spawner
from nnsched.driver import Description

# Long enough for the next of several compiles to find it.
_TRIAL_WORKER_STAYS = 3.0


class Listener(Protocol):
    courtesy: Courtesy

    def worker_ready(self, worker: WorkerLink) -> None: ...
    def worker_lost(self, worker: WorkerLink, *, expected: bool) -> None: ...
    def device_offline(self, device: str, reason: str) -> None: ...
    def job_replied(self, reply: messages.JobReply) -> None: ...


class _Lane:
    """A place for one worker. One that dies is replaced, and the new one prepares the same steps."""

    def __init__(self) -> None:
        self.process: Process | None = None
        self.worker: WorkerLink | None = None  # only while it can take jobs
        self.failure: Error | None = None  # why there will be no more workers
        self.settled = anyio.Event()  # there is a worker, or a failure
        self.models: dict[int, tuple[messages.Prepare, Sequence[HasDescriptor]]] = {}
        self.dismissed = False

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
        self._trials = 0
        self._first = self._lane(FIRST_LANE)

    @property
    def workers(self) -> list[WorkerLink]:
        return [lane.worker for number, lane in self._lanes.items() if lane.worker and number != TRIAL_LANE]

    async def ready(self) -> None:
        await self._first.ready()

    async def prepare(
        self,
        request: messages.Prepare,
        files: Sequence[HasDescriptor],
        numbers: Iterable[int],
        meanwhile: Iterable[int] = (),
    ) -> None:
        """In all these lanes at once. The workers of the lanes in `meanwhile` are only started."""
        if self.failure:
            raise type(self.failure)(str(self.failure))
        for number in meanwhile:
            self._lane(number)
        with contextlib.ExitStack() as awake:
            calls = []
            for lane in [self._lane(number) for number in numbers]:
                worker = await lane.ready()
                awake.enter_context(worker.kept_awake())
                awake.enter_context(self._listener.courtesy.guest(worker.process))
                calls.append((lane, worker.process.call(request, files)))
            for lane, call in calls:
                await call.result(messages.Ok)
                if call.process is not lane.process:
                    raise DeviceLostError(call.process.obituary)
                # Later workers get only what has succeeded: a crash would repeat for ever.
                if not request.save:
                    lane.models[request.model] = request, files

    @contextlib.contextmanager
    def holding_trials(self) -> Iterator[None]:
        """The worker that trials run in, if one is started, ends soon after, and takes what they left with it."""
        self._trials += 1
        try:
            yield
        finally:
            if lane := self._lanes.get(TRIAL_LANE):
                if lane.process and lane.process.is_busy():
                    self._dismiss(lane)
                else:
                    self._tasks.start_soon(self._dismiss_later, lane, self._trials)

    async def _dismiss_later(self, lane: _Lane, trials: int) -> None:
        await anyio.sleep(_TRIAL_WORKER_STAYS)
        if trials == self._trials:
            self._dismiss(lane)

    def _dismiss(self, lane: _Lane) -> None:
        lane.dismissed = True
        if self._lanes.get(TRIAL_LANE) is lane:
            del self._lanes[TRIAL_LANE]
        if lane.process:
            lane.process.kill()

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
            while not lane.dismissed:
                await self._serve_one_worker(number, lane)
        except Error as error:
            lane.failure = error
            if lane is self._first or (lane.models and number != TRIAL_LANE):
                self.failure = error
                self._listener.device_offline(self.config.name, str(error))
            elif self._lanes.get(number) is lane:  # only the compile that asked for it fails
                del self._lanes[number]
        finally:
            if lane.failure is None and not lane.dismissed:
                self.failure = lane.failure = ClosedError("the runtime is closed")
            lane.models.clear()
            lane.settled.set()

    async def _serve_one_worker(self, number: int, lane: _Lane) -> None:
        name = self.config.name
        title = f"the worker of {name!r}"
        process = lane.process = await self._spawner.spawn("worker", title, self._listener.job_replied)
        worker = WorkerLink(name, number, process, self._call_soon)
        try:
            if lane.dismissed:
                return
            with self._listener.courtesy.guest(process):
                self.description = (await process.call(self.config, self.files).result(messages.Described)).description
                for call in [process.call(request, files) for request, files in lane.models.values()]:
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
        self._listener.worker_lost(worker, expected=lane.dismissed)
