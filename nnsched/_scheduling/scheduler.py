"""The state machine: the life of each execution, from its arrival to its end.

An execution is *fenced* until all that it waits for has been signalled. Then each step whose values are ready is
*queued* at its device, until the `Assigner` *runs* it as a job.
"""

import itertools
import math
from typing import assert_never

import msgspec

from nnsched._errors import (
    ClosedError,
    DeviceLostError,
    Error,
    ExecutionError,
    SupersededError,
    dependency_error,
    duplicate,
)
from nnsched._scheduling import admission, events, lending, misses
from nnsched._scheduling.alarms import Alarms
from nnsched._scheduling.assignment import Assigner
from nnsched._scheduling.pauses import Pauses
from nnsched._scheduling.starvation import Starvation
from nnsched._scheduling.state import COMPILES, ScheduledExecution, ScheduledJob

# For so long after an urgent job, more are to be expected.
_QUIET_AFTER = 1.0


class Scheduler:
    def __init__(self, *, min_share: float = 0.0, cores: int = 1) -> None:
        self._executions: dict[int, ScheduledExecution] = {}
        self._alarms = Alarms()
        self._offline: dict[int, Error] = {}  # by step set
        self._arrivals = itertools.count()
        self._commands: list[events.Command] = []
        self._assigner, self._pauses, self._starvation = Assigner(), Pauses(), Starvation(min_share, cores)
        self._now, self._last_urgent = 0.0, -math.inf

    @property
    def next_deadline(self) -> float:
        """When to send `TimePassed`, whatever else happens first."""
        due = min(self._starvation.next_change, self._assigner.next_change)
        if self._alarms.items:
            due = min(due, self._alarms.lowest(due))
        if self._assigner.aborted.items:
            due = min(due, self._assigner.aborted.lowest(due))
        return due

    def is_quiet(self, now: float) -> bool:
        """Whether no urgent job has run lately."""
        return now - self._last_urgent > _QUIET_AFTER and not any(job.is_urgent for job in self._assigner.jobs.values())

    def handle(self, event: events.Event, now: float) -> list[events.Command]:
        """Commands are to be performed in order."""
        before, self._now, starvation = self._now, now, self._starvation
        if starvation.debts:
            starvation.pass_time(now - before)
        if (assigner := self._assigner).shares.is_needed:
            assigner.shares.pass_time(now - before, assigner.jobs.values(), assigner.work())
        # Before the event, so that a result that arrives late is a miss.
        if self._alarms.items:
            if not self._assigner.is_unopposed():
                self._assigner.blame.pass_time(now - before, self._assigner.jobs.values())
            self._expire()
        self._apply(event)
        if self._alarms.items:
            self._expire()
        if not self._has_changed_nothing(event):
            self._settle()
        commands, self._commands = self._commands, []
        return commands

    def _has_changed_nothing(self, event: events.Event) -> bool:
        """Under overload most events are refusals, and alarms that have been overtaken."""
        if isinstance(event, events.Submitted):
            is_idle = len(self._commands) == 1 and event.execution not in self._executions
        else:
            is_idle = not self._commands and isinstance(event, events.TimePassed)
        return is_idle and not self._starvation.favoured and self._now < self.next_deadline

    def _settle(self) -> None:
        assigner, pauses, starvation, now = self._assigner, self._pauses, self._starvation, self._now
        if assigner.held:
            self._commands += [events.RecallJob(job.number, job.worker) for job in assigner.recall_outranked()]
        if self._offline:
            self._fail_offline()
        if starvation.debts:
            starvation.choose(self._executions.values(), now)
        if is_contested := assigner.is_contested() or bool(starvation.favoured):
            self._assign()
        # With one job and no errand, nobody is paused.
        if pauses.is_active or (is_contested and (len(assigner.jobs) > 1 or starvation.favoured)):
            is_errands_turn = COMPILES in starvation.favoured
            pauses.update(assigner.jobs.values(), self._commands, is_errands_turn=is_errands_turn)
        if is_contested or starvation.debts or pauses.is_active:
            starvation.note(assigner.jobs.values(), assigner.flows(), pauses, now)

    def _assign(self) -> None:
        while True:
            started, late = self._assigner.assign(self._starvation.favoured, self._now)
            for job in started:
                self._announce(job)
            if asked := self._assigner.workers.commands:
                self._commands += asked
                asked.clear()
            if late is None:
                return
            left = late.execution.deadline - self._now
            self._end(late.execution, misses.too_slow(late.execution, late.needed, left, self._behind(late.execution)))

    def _announce(self, job: ScheduledJob, since: float | None = None) -> None:
        if job.needs.loops:
            for member in job.members:
                self._alarms.loop_started(member.execution, job.step, self._now)
        self._commands.append(job.start_command(since))

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Submitted():
                self._submit(event)
            case events.JobEnded():
                self._job_ended(event)
            case events.Sized():
                if execution := self._executions.get(event.execution):
                    execution.shapes = event.shapes
            case events.FenceSignalled():
                if execution := self._executions.get(event.execution):
                    execution.fences -= 1
                    if refusal := self._release_if_free(execution):
                        self._end(execution, refusal)
            case events.Steered():
                if execution := self._executions.get(event.execution):
                    self._steer(execution, event.step, event.body)
            case events.Rerouted():
                if execution := self._executions.get(event.execution):
                    request = msgspec.structs.replace(execution.request, plan=event.plan)
                    self._restart(self._renew(execution, request))
            case events.Stopped():
                if execution := self._executions.get(event.execution):
                    self._end(execution, event.error)
            case events.Closed():
                # Consumers first, so that none is told of a failed dependency instead.
                for number in reversed(event.executions):
                    if execution := self._executions.get(number):
                        self._end(execution, ClosedError(event.reason))
            case events.WorkersChanged():
                self._assigner.workers.update(event)
                self._offline.pop(event.step_set, None)
                if event.failure:
                    self._offline[event.step_set] = event.failure
            case events.WorkerLost():
                self._pauses.forget(event.worker)
                if lost := self._assigner.remove_worker(event.worker):
                    lost.learn(self._now, -math.inf, math.inf, finished=False)
                    never_began = event.unread and not lost.next  # what it left unread may be the next
                    if lost.next:
                        self._assigner.recall(lost, tell=False)
                    self._end_job(lost, event.error, again=never_began, is_lost=True)
            case events.Spared():
                self._assigner.spare(event.job, self._now)
            case events.ErrandStarted():
                self._pauses.add_errand(event)
            case events.ErrandEnded():
                self._pauses.remove_errand(event.errand)
            case events.TimePassed():
                overdue = self._assigner.take_overdue(self._now)
                self._commands += [events.KillWorker(job.worker, job.number) for job in overdue]
            case _:
                assert_never(event)

    def _submit(self, request: events.Submitted) -> None:
        self._assigner.shares.is_needed |= request.program != 0
        alone = not self._executions and not self._assigner.jobs
        if len(self._executions) == 1:
            next(iter(self._executions.values())).alone = False
        execution = ScheduledExecution(request, self._now, next(self._arrivals), alone=alone)
        self._executions[request.execution] = execution
        if request.shapes is not None:
            execution.size = request.plan.estimates.size(request.shapes)
        replaced = None if request.replaces is None else self._executions.get(request.replaces)
        if replaced and replaced.has_started:
            replaced = None
        if error := self._link(execution) or self._judge(execution, replaced):
            self._end(execution, error)
            return
        if request.deadline < math.inf:
            self._alarms.put(execution, execution.deadline)
        if replaced:
            execution.arrival = replaced.arrival
            self._end(replaced, SupersededError(f"a newer request to {execution.name} took this one's place"))
        if not execution.live:
            return
        if execution.producers:
            self._assigner.rerank(lending.lend(execution))
        elif not execution.fences:
            self._release(execution, at_once=alone and execution.deadline > self._now and not self._offline)

    def _link(self, execution: ScheduledExecution) -> Error | None:
        for number in execution.request.producers:
            producer = self._executions.get(number)
            if producer is None:
                # It was live when the event was sent, so it has expired in this very call.
                ends = (command for command in self._commands if isinstance(command, events.EndExecution))
                cause = next(end.error for end in ends if end.execution == number)
                return dependency_error(execution.name, cause)
            execution.wait_for(producer)
        if execution.request.follows in self._executions:
            execution.follow(self._executions[execution.request.follows])
        return None

    def _judge(self, execution: ScheduledExecution, replaced: ScheduledExecution | None = None) -> Error | None:
        """A refusal, if it cannot make its deadline. A fenced one is judged again at its release."""
        request, assigner, now = execution.request, self._assigner, self._now
        free = not execution.fences and not execution.producers
        if free and (deadline := now + request.after_fence) < execution.deadline:
            execution.deadline = deadline
            execution.urgency = min(execution.urgency, (-request.priority, deadline))
            self._alarms.put(execution, deadline)
        left = min(execution.deadline - now, request.after_fence)
        if request.deadline <= now:
            return misses.past_due(execution, self._behind(execution))
        if left == math.inf:
            return None
        self._starvation.deadline_came(execution, now)
        if execution.is_let_through:
            return None
        needed, ahead = admission.time_alone(execution), dict[str, float]()
        if needed <= left and free and (assigner.jobs or any(assigner.waiting)):
            needed, ahead = admission.time_in_company(
                execution, replaced, assigner.queues.values(), assigner.jobs.values(), now
            )
        if needed <= left or not admission.turns_away(execution, now):
            return None
        if ahead:
            execution.blame(ahead.items())
            self._starvation.last_refusal = now
        return misses.too_slow(execution, needed, left, self._behind(execution))

    def _behind(self, execution: ScheduledExecution) -> misses.Behind:
        return self._assigner.blame.so_far(execution, self._now)

    def _release_if_free(self, execution: ScheduledExecution) -> Error | None:
        if execution.fences or execution.producers:
            return None
        execution.take_size()
        if refusal := self._judge(execution):
            return refusal
        self._release(execution)
        return None

    def _release(self, execution: ScheduledExecution, *, at_once: bool = False) -> None:
        execution.released = self._now
        if at_once and (job := self._assigner.start_alone(execution, self._now)):
            self._announce(job)
            return
        for step in execution.request.plan.entries:
            self._make_ready(execution, step)

    def _make_ready(self, execution: ScheduledExecution, step: int) -> None:
        if not (needs := execution.request.plan.steps[step]).bodies:
            self._assigner.enqueue(execution, step)
            return
        execution.has_started = True
        if needs.loops:
            self._alarms.loop_started(execution, step, self._now)
        self._commands.append(events.Steer(execution.request.execution, step))

    def _steer(self, execution: ScheduledExecution, step: int, body: int | None) -> None:
        plan = execution.request.plan
        if execution.size is None:  # it has been stranded since it was asked about
            return
        if body is None:
            self._finish_step(execution, step)
            return
        execution.waits[step] = len(plan.steps[step].bodies[body])
        for inner in plan.steps[step].bodies[body]:
            execution.waits[inner] = plan.waits[inner]
            if not plan.waits[inner]:
                self._make_ready(execution, inner)

    def _job_ended(self, event: events.JobEnded) -> None:
        assigner = self._assigner
        if before := assigner.held.get(event.job):  # it could not be sent
            assigner.recall(before, tell=False)
            return
        job = assigner.jobs[event.job]
        job.learn(self._now, event.start, event.end, finished=event.error is None)
        self._end_job(job, event.error)
        if job.next:
            following = assigner.begin_next(job, when := min(self._now, event.end))
            if following and following.is_wanted():
                self._announce(following, when)

    def _end_job(self, job: ScheduledJob, error: Error | None, *, again: bool = False, is_lost: bool = False) -> None:
        self._assigner.end_job(job)
        if job.is_urgent:
            self._last_urgent = self._now
        for member in job.members:
            execution = member.execution
            if not execution.live:
                continue
            if error is None:
                self._finish_step(execution, job.step)
            elif job.is_displaced and isinstance(error, ExecutionError):
                self._assigner.enqueue(execution, job.step, solo=member.solo)
            elif again or len(job.members) > 1:
                # In a batch, one of them may be to blame. Each runs again by itself, so that it fails alone.
                self._assigner.enqueue(execution, job.step, solo=True)
            elif isinstance(error, DeviceLostError):
                self._strand(execution, job.step, error, events.Cause.WORKER_LOST if is_lost else events.Cause.FAULT)
            elif isinstance(error, ExecutionError) and job.needs.is_guest:
                self._strand(execution, job.step, error, events.Cause.REJECTED)
            else:
                self._end(execution, error)

    def _finish_step(self, execution: ScheduledExecution, step: int) -> None:
        plan = execution.request.plan
        if execution.loops and execution.loops.pop(step, None) is not None:
            self._alarms.set(execution)
        if (owner := plan.owners.get(step)) is not None:
            execution.waits[owner] -= 1
            if not execution.waits[owner]:
                self._commands.append(events.Steer(execution.request.execution, owner))
        else:
            execution.unfinished -= 1
            if not execution.unfinished:
                assert execution.size is not None
                execution.size.profile.refusing_since = None
                self._end(execution, None)
        for later in plan.steps[step].successors:
            execution.waits[later] -= 1
            if not execution.waits[later]:
                self._make_ready(execution, later)

    def _strand(self, execution: ScheduledExecution, step: int, error: Error, cause: events.Cause) -> None:
        if execution.request.rescuable:
            execution.has_started = True
            self._renew(execution, execution.request)
            self._commands.append(events.Stranded(execution.request.execution, step, error, cause))
        else:
            self._end(execution, error)

    def _renew(self, old: ScheduledExecution, request: events.Submitted) -> ScheduledExecution:
        new = self._executions[request.execution] = old.afresh(request)
        self._withdraw(old)
        self._alarms.discard(old)
        self._alarms.set(new)
        return new

    def _withdraw(self, execution: ScheduledExecution) -> None:
        unwanted = self._assigner.withdraw(execution, self._now)
        self._commands += [events.AbortJob(job.number, job.worker) for job in unwanted]

    def _restart(self, execution: ScheduledExecution) -> None:
        if execution.released is not None:
            execution.take_size()
            for step in execution.request.plan.entries:
                self._make_ready(execution, step)

    def _fail_offline(self) -> None:
        # Afresh each time: an execution that ends takes back what it has lent, which moves others between the lines.
        while ready := self._assigner.first_waiting_for(self._offline):
            error = duplicate(self._offline[ready.needs.step_set])
            self._strand(ready.execution, ready.step, error, events.Cause.OFFLINE)

    def _expire(self) -> None:
        while self._alarms.lowest(math.inf) <= self._now:
            execution = self._alarms.first()
            miss = misses.expiry if execution.deadline <= self._now else misses.runaway
            self._end(execution, miss(execution, self._behind(execution)))

    def _end(self, first: ScheduledExecution, error: Error | None) -> None:
        """End an execution, and release or fail all that wait for it."""
        ending = [(first, error)]
        while ending:
            execution, error = ending.pop()
            if not execution.live:
                continue
            execution.live = False
            del self._executions[execution.request.execution]
            if execution.deadline < math.inf or execution.loops:
                self._alarms.discard(execution)
            if error:
                self._withdraw(execution)
            elif len(execution.waits) > 1:
                self._assigner.back_pressure.discard(execution)
            if execution.producers:
                self._assigner.rerank(lending.take_back(execution))
            fenced = (self._now if execution.released is None else execution.released) - execution.submitted
            cut_short = tuple((job.step, job.started) for job in execution.jobs if not job.is_held) if error else ()
            self._commands.append(events.EndExecution(execution.request.execution, error, fenced, cut_short))
            for consumer in execution.consumers:
                if consumer.lose_producer(execution, self._now):
                    self._assigner.rerank(lending.lend(consumer))
                if error and execution.request.execution in consumer.request.producers:
                    ending.append((consumer, dependency_error(consumer.name, error)))
                elif refusal := self._release_if_free(consumer):
                    ending.append((consumer, refusal))
