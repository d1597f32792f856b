"""Feeds the scheduler its events, and performs its commands."""

import collections
import functools
import math
import time
from collections.abc import Callable, Collection
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from nnsched._errors import DeviceLostError, Error, dependency_error
from nnsched._memory.allocator import Allocator
from nnsched._runtime.execution import PendingOutput
from nnsched._runtime.fence import Fence
from nnsched._runtime.flight import Flight
from nnsched._runtime.job import Job
from nnsched._runtime.loop import Loop, Starter
from nnsched._runtime.program import Program
from nnsched._runtime.stats import Monitor
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler
from nnsched._workers import messages
from nnsched._workers.courtesy import Courtesy
from nnsched._workers.link import WorkerLink

# Seconds of processor time. A job that has had less since it was aborted is not being slow to stop.
_SIGN_OF_LIFE = 0.1


class Rescuer(Protocol):
    def rescue(self, flight: Flight, stranded: events.Stranded) -> None: ...
    def avoid(self, program: Program, step: int, error: Error) -> None: ...


class Dispatcher:
    def __init__(
        self, loop: Loop, allocator: Allocator, monitor: Monitor, courtesy: Courtesy, tasks: TaskGroup
    ) -> None:
        self.courtesy, self.start_task = courtesy, Starter(tasks).start
        self.fallbacks: dict[int, Rescuer] = {}  # by model
        self.has_device_buffers = False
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

    def fetch_strays(self, flight: Flight, pending: Collection[PendingOutput]) -> Fence | None:
        """A fence for the copying of any inputs that lie in the wrong device's memory."""
        if not pending and not flight.strays(flight.program):
            return None
        fetched, producers = Fence(), Fence.merge(*(each._execution.fence for each in pending))

        async def fetch() -> None:
            try:
                await producers.wait()
                await self._download(flight, flight.program)
                fetched.signal()
            except Error as error:
                self.stop(flight.execution._number, error)

        self.start_task(fetch)
        return fetched

    async def reroute(self, flight: Flight, program: Program) -> None:
        """Have a stranded execution start again."""
        program.active += 1  # so that it stays prepared meanwhile
        try:
            await self._download(flight, program)
            if flight.execution._outcome is None:
                self.monitor.count(program, "retried")
                self._move(flight, program)
        except Error as error:
            self.stop(flight.execution._number, error)
        finally:
            program.let_go()

    def evacuate(self, old: Collection[Program], new: Program) -> None:
        """Move the executions that have not started."""
        for flight in list(self._flights.values()):
            unstarted = flight.on_leaving_queue and flight.program in old and not flight.has_device_inputs()
            if unstarted and flight.execution._outcome is None and not new.retired:
                self._move(flight, new)

    async def _download(self, flight: Flight, program: Program) -> None:
        for resident in flight.strays(program):
            await resident.download(self.allocator)

    def _move(self, flight: Flight, program: Program) -> None:
        program.active += 1
        flight.program.let_go()
        flight.restart(program)
        self._tell(events.Rerouted(flight.execution._number, program.route, flight.writes()))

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
        process, unread = worker.process, False
        if not expected:
            self.monitor.worker_lost(worker)
        for number in [number for number, job in self._jobs.items() if job.command.worker == process.id]:
            for flight in filter(None, map(self._flights.get, self._jobs[number].command.executions)):
                flight.lost_its_worker = True
            unread = process.jobs.unread
            self._forget_job(number)
        self._tell(events.WorkerLost(process.id, DeviceLostError(process.obituary), unread))
        del self._workers[process.id]

    def device_offline(self, device: str, error: Error) -> None:
        self.monitor.log.warning("device_offline", device=device, reason=str(error))
        self._tell(events.DeviceOffline(device, type(error)(f"device {device!r} is offline: {error}")))

    def device_online(self, device: str) -> None:
        self.monitor.log.info("device_online", device=device)
        self._tell(events.DeviceOnline(device))

    def job_replied(self, reply: messages.JobReply) -> None:
        # Apart, so that the job's spare memory is free before the next job looks for some.
        if ended := self._take_reply(reply):
            self._tell(ended)

    def _take_reply(self, reply: messages.JobReply) -> events.JobEnded | None:
        job = self._jobs[reply.job]
        if isinstance(reply, messages.Ran) and reply.unplaced:
            job.worker.send(self._make_room(job, reply.unplaced), job.segments)
            return None
        self._forget_job(reply.job)
        if isinstance(reply, messages.RunFailed):
            return events.JobEnded(reply.job, reply.failure.error())
        job.worker.has_worked = True
        if job.failure:
            return events.JobEnded(reply.job, job.failure)
        for member, number in enumerate(job.command.executions):
            try:
                if (flight := self._flights.get(number)) and number not in job.abandoned:
                    flight.record(job.command.step, job.outputs(member, reply), reply)
            except Error as error:
                self.stop(number, error.with_traceback(None))
        return events.JobEnded(reply.job)

    def _forget_job(self, number: int) -> None:
        self.monitor.job_ended(number, now := time.monotonic())
        job = self._jobs.pop(number)
        job.worker.process.has_job = False
        if job.command.urgent:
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
                        case events.Steer() if command.execution in self._flights:
                            self._steer(command)
                        case events.Stranded() if command.execution in self._flights:
                            self._strand(command)
                        case events.KillWorker():
                            self._kill(self._workers[command.worker])
                        case events.AbortJob() if command.job in self._jobs:
                            worker = self._workers[command.worker]
                            worker.aborted_at = worker.process.cpu_seconds()
                            worker.process.control.send(messages.Abort(command.job))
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
        worker = self._workers[command.worker]
        try:
            job = self._jobs[command.job] = Job(command, flights, worker, self.allocator)
        except Error as error:
            self._tell(events.JobEnded(command.job, error.with_traceback(None)))
        else:
            worker.process.has_job = True
            if command.urgent:
                self.courtesy.job_started(command.job, worker.process, now)
            worker.send(job.request, job.segments)
            self.monitor.job_started(command, flights[0].program, worker, now)
            job.reserve_ahead(self.allocator)
        for flight in flights:
            flight.leave_queue()

    def _steer(self, command: events.Steer) -> None:
        flight = self._flights[command.execution]
        flight.leave_queue()
        try:
            self._tell(events.Steered(command.execution, command.step, flight.steer(command.step, self.allocator)))
        except Error as error:
            self.stop(command.execution, error.with_traceback(None))

    def _strand(self, command: events.Stranded) -> None:
        flight = self._flights[command.execution]
        flight.leave_queue()
        for job in self._jobs.values():
            job.abandoned += (command.execution,) * (command.execution in job.command.executions)
        if fallback := self.fallbacks.get(flight.program.model):
            fallback.rescue(flight, command)
        else:
            self.stop(command.execution, command.error)

    def _kill(self, worker: WorkerLink) -> None:
        """Its aborted job has not stopped."""
        process = worker.process
        hung = worker.can_abort and process.cpu_seconds() - worker.aborted_at < _SIGN_OF_LIFE and not process.doomed
        process.kill("hung, and was killed" if hung else "was killed, as an aborted job would not stop")
        for job in self._jobs.values() if hung else ():
            if job.worker is worker and (fallback := self.fallbacks.get(job.program.model)):
                fallback.avoid(job.program, job.command.step, DeviceLostError(f"the worker of {worker.device!r} hung"))

    def _end(self, command: events.EndExecution, now: float) -> None:
        flight = self._flights.pop(command.execution)
        flight.leave_queue()
        for unsubscribe in flight.subscriptions:
            unsubscribe()
        self.monitor.request_ended(flight.program, command.error, flight.submitted, now)
        program = flight.program
        program.let_go()
        if command.error is None:
            program.completed += 1
            flight.finish(now, command.fenced)
        else:
            flight.execution._values = {}
            flight.execution._end(command.error)
