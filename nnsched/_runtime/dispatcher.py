"""Feeds the scheduler its events, and performs its commands."""

import collections
import functools
import math
import time
from typing import Any

import anyio

from nnsched._errors import DeviceLostError, Error, dependency_error
from nnsched._memory.allocator import Allocator
from nnsched._runtime.fence import Fence
from nnsched._runtime.flight import Flight, Job
from nnsched._runtime.loop import Loop
from nnsched._runtime.program import Program
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler
from nnsched._workers import messages
from nnsched._workers.host import WorkerLink


class Dispatcher:
    def __init__(self, loop: Loop, allocator: Allocator, log: Any) -> None:
        self.loop, self.allocator, self._log = loop, allocator, log
        self._scheduler = Scheduler()
        self._flights: dict[int, Flight] = {}
        self._jobs: dict[int, Job] = {}
        self._workers: dict[int, WorkerLink] = {}
        self._events: collections.deque[events.Event] = collections.deque()
        self._busy = False
        self._alarm = anyio.CancelScope()
        self._alarm_time = math.inf

    def sort_fences(self, fences: list[Fence]) -> tuple[tuple[int, ...], list[Fence]]:
        """The live executions of this runtime that are behind these fences, and the other fences."""
        ours = tuple(fence._execution for fence in fences if fence._execution in self._flights)
        return ours, [fence for fence in fences if fence._execution not in self._flights]

    def launch(self, flight: Flight, request: events.Submitted, fences: list[Fence]) -> None:
        number = request.execution
        self._flights[number] = flight
        self._tell(request)
        for fence in fences:
            if number in self._flights:
                callback = functools.partial(self.loop.call, functools.partial(self._fence_settled, number, fence))
                flight.subscriptions.append(functools.partial(fence._unsubscribe, callback))
                fence._subscribe(callback)

    def stop(self, execution: int, error: Error) -> None:
        self._tell(events.Stopped(execution, error))

    def close(self, program: Program | None, reason: str) -> None:
        """End the executions of one model, or of all."""
        numbers = tuple(number for number, flight in self._flights.items() if program in (None, flight.program))
        self._tell(events.Closed(numbers, reason))

    async def keep_time(self) -> None:
        while True:
            with anyio.CancelScope() as self._alarm:
                self._set_alarm()
                await anyio.sleep_forever()
            self._alarm_time = math.inf
            self._tell(events.TimePassed())

    def worker_ready(self, worker: WorkerLink) -> None:
        self._workers[worker.process.id] = worker
        self._tell(events.WorkerReady(worker.process.id, worker.device))

    def worker_lost(self, worker: WorkerLink) -> None:
        process = worker.process
        self._log.warning("worker_lost", device=worker.device, reason=process.obituary)
        self._jobs = {number: job for number, job in self._jobs.items() if job.command.worker != process.id}
        self._tell(events.WorkerLost(process.id, DeviceLostError(process.obituary)))
        del self._workers[process.id]

    def device_offline(self, device: str, reason: str) -> None:
        self._log.warning("device_offline", device=device, reason=reason)
        self._tell(events.DeviceOffline(device, reason))

    def job_replied(self, reply: messages.JobReply) -> None:
        # Apart, so that the job's spare memory is free before the next job looks for some.
        if ended := self._take_reply(reply):
            self._tell(ended)

    def _take_reply(self, reply: messages.JobReply) -> events.JobEnded | None:
        job = self._jobs.pop(reply.job)
        if isinstance(reply, messages.RunFailed):
            return events.JobEnded(reply.job, reply.failure.error())
        flight = self._flights.get(job.command.execution)
        if reply.unplaced:
            self._jobs[reply.job] = job
            self._workers[job.command.worker].send(self._make_room(job, reply.unplaced), job.segments())
            return None
        try:
            if flight:
                flight.record(job.command.step, job.outputs(reply), reply)
        except Error as error:
            return events.JobEnded(reply.job, error.with_traceback(None))
        return events.JobEnded(reply.job)

    def _make_room(self, job: Job, sizes: dict[int, int]) -> messages.Store:
        if job.command.execution in self._flights:
            try:
                return job.make_room(sizes)
            except Error as error:
                self.stop(job.command.execution, error.with_traceback(None))
        return messages.Store({})

    def _fence_settled(self, number: int, fence: Fence) -> None:
        if fence._error is None:
            self._tell(events.FenceSignalled(number))
        elif flight := self._flights.get(number):
            self.stop(number, dependency_error(flight.program.name, fence._error))

    def _tell(self, event: events.Event) -> None:
        # Performing a command may settle a fence, and so come back here. That event waits its turn.
        self._events.append(event)
        if self._busy:
            return
        self._busy = True
        try:
            while self._events:
                now = time.monotonic()
                for command in self._scheduler.handle(self._events.popleft(), now):
                    match command:
                        case events.StartJob():
                            self._start(command)
                        case events.EndExecution():
                            self._end(command, now)
                        case events.KillWorker():
                            self._workers[command.worker].process.kill()
                        case events.AbortJob() if command.job in self._jobs:
                            self._workers[command.worker].process.control.send(messages.Abort(command.job))
        finally:
            self._busy = False
        # An alarm that is too early only costs a wake-up, and moving it would cost something on every request.
        if self._scheduler.next_deadline < self._alarm_time:
            self._set_alarm()

    def _set_alarm(self) -> None:
        self._alarm_time = self._scheduler.next_deadline
        self._alarm.deadline = self.loop.time() + (self._alarm_time - time.monotonic())

    def _start(self, command: events.StartJob) -> None:
        flight = self._flights[command.execution]
        try:
            job = self._jobs[command.job] = Job(command, flight, self.allocator)
        except Error as error:
            self._tell(events.JobEnded(command.job, error.with_traceback(None)))
        else:
            self._workers[command.worker].send(job.request, job.segments())
        flight.leave_queue()

    def _end(self, command: events.EndExecution, now: float) -> None:
        flight = self._flights.pop(command.execution)
        flight.leave_queue()
        for unsubscribe in flight.subscriptions:
            unsubscribe()
        if command.error is None:
            flight.finish(now, command.fenced)
        else:
            flight.execution._end(command.error, {})
