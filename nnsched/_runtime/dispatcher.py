"""Feeds the scheduler its events, and performs its commands."""

import collections
import functools
import math
import time
from collections.abc import Callable

import anyio

from nnsched._errors import DeviceLostError, Error, dependency_error
from nnsched._memory.allocator import Allocator
from nnsched._runtime.fence import Fence
from nnsched._runtime.flight import Flight
from nnsched._runtime.job import Job
from nnsched._runtime.loop import Loop
from nnsched._runtime.program import Program
from nnsched._runtime.stats import Monitor
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler
from nnsched._workers import messages
from nnsched._workers.courtesy import Courtesy
from nnsched._workers.link import WorkerLink


class Dispatcher:
    def __init__(self, loop: Loop, allocator: Allocator, monitor: Monitor, courtesy: Courtesy) -> None:
        self.courtesy = courtesy
        self.loop, self.allocator, self.monitor = loop, allocator, monitor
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
        flight.program.active += 1
        self.monitor.count(flight.program, "submitted")
        self._tell(request)
        for fence in fences:
            if number in self._flights:
                callback = functools.partial(self.loop.call, functools.partial(self._fence_settled, number, fence))
                flight.subscriptions.append(functools.partial(fence._unsubscribe, callback))
                fence._subscribe(callback)

    def stop(self, execution: int, error: Error) -> None:
        self._tell(events.Stopped(execution, error))

    def close(self, concerns: Callable[[Program], bool], reason: str) -> None:
        """End the executions of some programs."""
        numbers = tuple(number for number, flight in self._flights.items() if concerns(flight.program))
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
        self._tell(events.WorkerReady(worker.process.id, worker.device, worker.lane))

    def worker_lost(self, worker: WorkerLink, *, expected: bool) -> None:
        process = worker.process
        if not expected:
            self.monitor.worker_lost(worker)
        for number in [number for number, job in self._jobs.items() if job.command.worker == process.id]:
            self._forget_job(number)
        self._tell(events.WorkerLost(process.id, DeviceLostError(process.obituary)))
        del self._workers[process.id]

    def device_offline(self, device: str, reason: str) -> None:
        self.monitor.log.warning("device_offline", device=device, reason=reason)
        self._tell(events.DeviceOffline(device, reason))

    def job_replied(self, reply: messages.JobReply) -> None:
        # Apart, so that the job's spare memory is free before the next job looks for some.
        if ended := self._take_reply(reply):
            self._tell(ended)

    def _take_reply(self, reply: messages.JobReply) -> events.JobEnded | None:
        job = self._jobs[reply.job]
        if isinstance(reply, messages.Ran) and reply.unplaced:
            self._workers[job.command.worker].send(self._make_room(job, reply.unplaced), job.segments)
            return None
        self._forget_job(reply.job)
        if isinstance(reply, messages.RunFailed):
            return events.JobEnded(reply.job, reply.failure.error())
        if job.failure:
            return events.JobEnded(reply.job, job.failure)
        for member, number in enumerate(job.command.executions):
            try:
                if flight := self._flights.get(number):
                    flight.record(job.command.step, job.outputs(member, reply), reply)
            except Error as error:
                self.stop(number, error.with_traceback(None))
        return events.JobEnded(reply.job)

    def _forget_job(self, number: int) -> None:
        self.monitor.job_ended(number, now := time.monotonic())
        if self._jobs.pop(number).command.urgent:
            self.courtesy.job_ended(number, now)

    def _make_room(self, job: Job, sizes: dict[int, int]) -> messages.Store:
        if any(number in self._flights for number in job.command.executions):
            try:
                return job.make_room(sizes)
            except Error as error:
                job.failure = error.with_traceback(None)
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
                            self._start(command, now)
                        case events.EndExecution():
                            self._end(command, now)
                        case events.PauseJob() | events.ResumeJob():
                            self._workers[command.worker].set_paused(paused := isinstance(command, events.PauseJob))
                            self.monitor.job_paused(command.job, paused, now)
                        case events.KillWorker():
                            self._workers[command.worker].process.kill()
                        case events.AbortJob() if command.job in self._jobs:
                            self._workers[command.worker].process.control.send(messages.Abort(command.job))
        finally:
            self._busy = False
        if self._flights or self._jobs:
            self._check_alarm()

    def _check_alarm(self) -> None:
        # An alarm that is too early only costs a wake-up, and moving it would cost something on every request.
        if self._scheduler.next_deadline < self._alarm_time:
            self._set_alarm()

    def _set_alarm(self) -> None:
        self._alarm_time = self._scheduler.next_deadline
        self._alarm.deadline = self.loop.time() + (self._alarm_time - time.monotonic())

    def _start(self, command: events.StartJob, now: float) -> None:
        flights = [self._flights[number] for number in command.executions]
        try:
            job = self._jobs[command.job] = Job(command, flights, self.allocator)
        except Error as error:
            self._tell(events.JobEnded(command.job, error.with_traceback(None)))
        else:
            worker = self._workers[command.worker]
            if command.urgent:
                self.courtesy.job_started(command.job, worker.process, now)
            worker.send(job.request, job.segments)
            self.monitor.job_started(command, flights[0].program, worker, now)
            job.reserve_ahead(self.allocator)
        for flight in flights:
            flight.leave_queue()

    def _end(self, command: events.EndExecution, now: float) -> None:
        flight = self._flights.pop(command.execution)
        flight.leave_queue()
        for unsubscribe in flight.subscriptions:
            unsubscribe()
        self.monitor.request_ended(flight.program, command.error, flight.submitted, now)
        program = flight.program
        program.active -= 1
        if program.retired:
            program.retire()
        if command.error is None:
            program.completed += 1
            flight.finish(now, command.fenced)
        else:
            flight.execution._values = {}
            flight.execution._end(command.error)
