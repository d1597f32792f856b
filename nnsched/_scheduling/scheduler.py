"""The state machine: the life of each execution, from its arrival to its end.

An execution is *fenced* until all that it waits for has been signalled. Then each step whose values are ready is
*queued* at its device, until the `Assigner` *runs* it as a job.
"""

import collections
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
from nnsched._scheduling import admission, blame, events, lending, misses, spreading
from nnsched._scheduling.alarms import Alarms
from nnsched._scheduling.assignment import Assigner, Late
from nnsched._scheduling.books import Books
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.job import HELD, PAUSED, Fate, ScheduledJob
from nnsched._scheduling.lookahead import Lookahead
from nnsched._scheduling.pauses import Pauses
from nnsched._scheduling.state import ScheduledExecution
from nnsched._scheduling.tuning import ENDS_IN_A_TURN, LATELY


class Scheduler:
    def __init__(self, *, min_share: float = 0.0, cores: int = 1) -> None:
        self.next_deadline = math.inf  # when to send `TimePassed`, whatever else happens first
        self._executions: dict[int, ScheduledExecution] = {}
        self._arrivals = itertools.count()
        self._commands: list[events.Command] = []
        self._books = books = Books(self._commands, min_share=min_share)
        self._assigner, self._lookahead = Assigner(books, self._commands), Lookahead(books, self._commands)
        self._alarms, self._pauses = Alarms(), Pauses(books, cores)
        # Those that have ended, each with its error, while some of their consumers have yet to hear of it.
        self._unannounced: collections.deque[tuple[ScheduledExecution, Error | None]] = collections.deque()
        self._now, self._last_urgent, self._ends_left = 0.0, -math.inf, 0

    def is_quiet(self, now: float) -> bool:
        """Whether no urgent job has run lately."""
        return now - self._last_urgent > LATELY and not self._books.urgent_jobs

    def is_about_to_kill(self, now: float) -> bool:
        """Whether `TimePassed` would find an aborted job overdue."""
        return self._books.aborted.lowest(math.inf) <= now

    def handle(self, event: events.Event, now: float) -> list[events.Command]:
        """Commands are to be performed in order."""
        books, assigner, self._now, self._ends_left = self._books, self._assigner, now, ENDS_IN_A_TURN
        if self._alarms.next <= now:
            self._expire()
        self._apply(event)
        if assigner.next_look <= now:
            assigner.look_again(now)
        self._settle()
        due = now if self._unannounced else min(self._alarms.next, assigner.next_look)
        self.next_deadline = min(due, books.aborted.entries[0][0]) if books.aborted.items else due
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def _settle(self) -> None:
        books, assigner, lookahead, now = self._books, self._assigner, self._lookahead, self._now
        while True:
            if self._unannounced:
                self._announce_ends()
            if lookahead.leaders:
                lookahead.recall_outranked(now)
            while books.offline:
                self._fail_offline(*books.offline.pop())
            late = assigner.deal(now) if books.changed else None
            while assigner.looping:
                self._time_loops(assigner.looping.pop())
            if late:
                self._refuse_at_its_turn(late)
            elif not (lookahead.leaders and lookahead.recall_outranked(now)):
                break
        for flow in books.fed:
            if flow.jobs:
                lookahead.hold_next(flow, now)
        books.fed.clear()
        if books.touched or self._pauses.errands:
            pauses, resumptions = self._pauses.update(now)
            # Ahead of the starts, so that they find their cores free.
            commands, first = self._commands, 0
            while first < len(commands) and not _is_new_start(commands[first]):
                first += 1
            commands[first:first] = pauses
            commands += resumptions
        if lookahead.leaders or self._pauses.account.waiting:
            assigner.look_within_a_slice(now)

    def _refuse_at_its_turn(self, late: Late) -> None:
        execution, now = late.head.execution, self._now
        if self._ends_left <= 0:
            self._assigner.defer(late.claim)
            self._assigner.next_look = now
        elif execution.deadline <= now:
            self._miss(execution)
        elif not self._assigner.move_elsewhere(late, now) and admission.turns_away(execution, now):
            self._ends_left -= 1
            self._note_crowding(execution, late.head.step, late.claim.budgets)
            self._end(
                execution,
                misses.too_slow(execution, late.needed, execution.deadline - now, blame.so_far(execution, now)),
            )

    def _note_crowding(self, execution: ScheduledExecution, step: int, budgets: tuple[Budget, ...]) -> None:
        """It is about to end for want of time there."""
        if execution.alone:
            return
        for budget in budgets:
            budget.load.refused_at = self._now
        if asked := spreading.note_pressure(execution, step, self._now):
            self._commands.append(asked)

    def _time_loops(self, job: ScheduledJob) -> None:
        for member in job.members:
            self._alarms.loop_started(member.execution, job.step, self._now)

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
                self._workers_changed(event)
            case events.ReplicaChanged():
                self._replica_changed(event)
            case events.WorkerLost():
                self._worker_lost(event)
            case events.Spared():
                if job := self._books.jobs.get(event.job):
                    self._books.abort(job, self._now)
            case events.ErrandStarted():
                self._pauses.add_errand(event)
            case events.ErrandEnded():
                self._pauses.remove_errand(event.errand)
            case events.TimePassed():
                self._kill_overdue()
            case _:
                assert_never(event)

    def _workers_changed(self, change: events.WorkersChanged) -> None:
        is_last = change.holders.workers and not change.workers
        self._books.workers.update(change)
        if is_last:
            self._leave_lost_replicas()
        self._books.wake(change.holders.waiting)
        for execution in reversed(self._executions.values()) if change.failure else ():
            self._books.offline += [
                (execution, step) for step, each in execution.queued.items() if each.flow.needs.is_offline
            ]

    def _replica_changed(self, change: events.ReplicaChanged) -> None:
        for step, needs in enumerate(change.plan.steps):
            others = [widths for widths in needs.devices[1:] if widths[0].device != change.device]
            needs.devices = [*needs.devices[:1], *others, *filter(None, [change.steps.get(step)])]
        # A flow that is empty catches up with its next step.
        for route in {each.route for each in self._executions.values() if each.request.plan is change.plan}:
            for flow in route.flows.values():
                self._books.renew_claims(flow, self._now)
        self._leave_lost_replicas()

    def _leave_lost_replicas(self) -> None:
        for execution in self._executions.values():
            for step, ready in list(execution.queued.items()):
                if not ready.flow.needs.can_promise(execution.promises[step].widths):
                    self._books.requeue(ready, self._now)

    def _worker_lost(self, event: events.WorkerLost) -> None:
        books = self._books
        is_last = False
        for holders in books.workers.remove(event.worker):
            books.wake(holders.waiting)
            is_last |= not holders.workers
        if lost := books.workers.jobs.get(event.worker):
            lost.learn(self._now, -math.inf, math.inf, is_finished=False)
            never_began = event.unread and not lost.next  # what it left unread may be the next
            if lost.next:
                self._lookahead.forget(lost, self._now)
            books.end_job(lost, self._now)
            self._take_outcome(lost, event.error, again=never_began, is_lost=True)
        self._pauses.forget(event.worker)
        if is_last:
            self._leave_lost_replicas()

    def _kill_overdue(self) -> None:
        aborted = self._books.aborted
        while aborted.items and aborted.entries[0][0] <= self._now:
            job = aborted.first()
            aborted.discard(job)
            job.fate = Fate.KILLED
            self._commands.append(events.KillWorker(job.worker, job.number))

    def _submit(self, request: events.Submitted) -> None:
        alone = not self._executions and not self._books.jobs
        if len(self._executions) == 1:
            next(iter(self._executions.values())).alone = False
        execution = ScheduledExecution(request, self._now, next(self._arrivals), alone=alone)
        self._executions[request.execution] = execution
        if request.shapes is not None:
            execution.size = execution.route.estimates[request.shapes]
        replaced = None if request.replaces is None else self._executions.get(request.replaces)
        if replaced and replaced.has_started:
            replaced = None
        if replaced:
            execution.arrival = replaced.arrival
        error = self._link(execution) if request.producers or request.follows is not None else None
        offers: list[admission.Offer] = []
        if error := error or self._judge(execution, offers, replaced):
            self._end(execution, error)
            return
        if execution.deadline < math.inf:
            self._alarms.set(execution)
        is_free = not execution.producers and not execution.fences
        if replaced:
            self._end(replaced, SupersededError(f"a newer request to {execution.name} took this one's place"))
        if is_free:
            execution.released = self._now
            if len(execution.waits) > 1 or not self._assigner.serve_at_once(execution, self._now):
                self._release(execution, offers)
        elif execution.live and execution.producers:
            self._update_urgencies(lending.lend(execution))

    def _update_urgencies(self, executions: list[ScheduledExecution]) -> None:
        for execution in executions:
            self._books.update_urgency(execution, self._now)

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

    def _judge(
        self, execution: ScheduledExecution, offers: list[admission.Offer], replaced: ScheduledExecution | None = None
    ) -> Error | None:
        """A refusal, if it cannot make its deadline. Otherwise it adds `offers` for its steps, unless it is fenced."""
        request, now = execution.request, self._now
        is_free = not execution.fences and not execution.producers
        if is_free and now + request.after_fence < execution.deadline:
            execution.deadline = now + request.after_fence
            execution.urgency = min(execution.urgency, (-request.priority, execution.deadline))
            self._alarms.set(execution)
        if execution.deadline <= now:
            miss = misses.past_due if request.deadline <= now else misses.expiry
            return miss(execution, blame.so_far(execution, now))
        left = min(execution.deadline - now, request.after_fence)
        if left == math.inf:
            return None
        needed, worst = 0.0, None
        for step in request.plan.certain if is_free and execution.urgency[1] < math.inf else ():
            offer = admission.best_offer(execution, step, now, freed=replaced.promises.get(step) if replaced else None)
            offers.append(offer)
            if offer.needed > needed:
                needed, worst = offer.needed, offer
        alone = admission.time_alone(execution) if needed > left or not offers else 0.0
        needed = max(needed, alone)
        for offer in offers if alone <= left else ():
            admission.note_demand(execution, offer, now)
        is_refused = needed > left and admission.turns_away(execution, now)
        for offer in () if is_refused else offers:
            floor = self._books.floors.get(None if offer.variant.budgets[0].is_cpu else offer.variant.budgets[0])
            if floor and floor.favoured:
                floor.deadline_came(now)
                self._books.changed |= floor.budgets
        if not is_refused:
            return None
        behind = blame.so_far(execution, now)
        if worst and worst.wait:
            self._note_crowding(execution, worst.step, worst.variant.budgets)
            for model, seconds in blame.ahead_of(execution, worst, now).items():
                behind[model] += seconds
        return misses.too_slow(execution, needed, left, behind)

    def _release_if_free(self, execution: ScheduledExecution) -> Error | None:
        if execution.fences or execution.producers:
            return None
        execution.take_size()
        offers: list[admission.Offer] = []
        if refusal := self._judge(execution, offers):
            return refusal
        self._release(execution, offers)
        return None

    def _release(self, execution: ScheduledExecution, offers: list[admission.Offer]) -> None:
        execution.released = self._now
        for offer in offers:
            is_ready = not execution.waits[offer.step]
            admission.promise(execution, offer.step, offer.widths, offer.work, is_ready=is_ready)
        for step in execution.request.plan.entries:
            self._make_ready(execution, step)

    def _make_ready(self, execution: ScheduledExecution, step: int) -> None:
        needs = execution.request.plan.steps[step]
        if not needs.bodies:
            self._books.enqueue(execution, step, self._now)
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
        books, now = self._books, self._now
        if leader := self._lookahead.leaders.get(event.job):  # it could not be sent
            self._lookahead.forget(leader, now)
            return
        job = books.jobs[event.job]
        job.learn(now, event.start, event.end, is_finished=event.error is None)
        is_paused = job.state is PAUSED
        books.end_job(job, now)
        if job.next:
            following = self._lookahead.begin_next(job, min(now, event.end), now, is_paused=is_paused)
        self._take_outcome(job, event.error)
        if job.next and following.is_wanted():
            self._commands.append(following.start_command(following.started))

    def _take_outcome(
        self, job: ScheduledJob, error: Error | None, *, again: bool = False, is_lost: bool = False
    ) -> None:
        if job.is_urgent:
            self._last_urgent = self._now
        variant = job.variant
        is_fault = isinstance(error, DeviceLostError)
        is_rejection = isinstance(error, ExecutionError) and variant.is_guest
        for member in job.members:
            execution = member.execution
            if not execution.live:
                continue
            if execution.deadline <= self._now:  # it is among many whose alarms have gone off
                self._miss(execution)
            elif error is None:
                self._finish_step(execution, job.step)
            elif job.fate is Fate.DISPLACED and isinstance(error, ExecutionError):
                self._books.enqueue(execution, job.step, self._now, solo=member.solo)
            elif again or len(job.members) > 1:
                # In a batch, one of them may be to blame. Each runs again by itself, so that it fails alone.
                self._books.enqueue(execution, job.step, self._now, solo=True)
            elif variant is not job.flow.needs.first and (is_fault or is_rejection):
                if is_fault:
                    self._commands.append(events.VariantFailed(execution.request.execution, job.step, variant, error))
                execution.has_failed = True
                self._books.enqueue(execution, job.step, self._now, solo=True)
            elif is_fault:
                execution.has_failed = True
                self._strand(execution, job.step, error, events.Cause.WORKER_LOST if is_lost else events.Cause.FAULT)
            elif is_rejection:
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
        unwanted = self._books.withdraw(execution, self._now)
        self._commands += [events.AbortJob(job.number, job.worker) for job in unwanted]

    def _restart(self, execution: ScheduledExecution) -> None:
        if execution.released is not None:
            execution.take_size()
            for step in execution.request.plan.entries:
                self._make_ready(execution, step)

    def _fail_offline(self, execution: ScheduledExecution, step: int) -> None:
        first = execution.request.plan.steps[step].first
        if execution.live and step in execution.queued and first and first.holders.failure:
            self._strand(execution, step, duplicate(first.holders.failure), events.Cause.OFFLINE)

    def _expire(self) -> None:
        for execution in self._alarms.gone_off(self._now):
            self._miss(execution)
        # Before the event, which may be about one of their consumers.
        self._ends_left = ENDS_IN_A_TURN
        self._announce_ends()

    def _miss(self, execution: ScheduledExecution) -> None:
        self._ends_left -= 1
        for step in execution.queued:
            self._note_crowding(execution, step, execution.promises[step].widths[0].budgets)
        miss = misses.expiry if execution.deadline <= self._now else misses.runaway
        self._end(execution, miss(execution, blame.so_far(execution, self._now)))

    def _end(self, execution: ScheduledExecution, error: Error | None) -> None:
        execution.live = False
        del self._executions[execution.request.execution]
        if execution.deadline < math.inf or execution.loops is not None:
            self._alarms.discard(execution)
        cut_short: tuple[tuple[int, str, float], ...] = ()
        if error:
            self._withdraw(execution)
            cut_short = tuple(
                (job.step, job.variant.device, job.started) for job in execution.jobs if job.state is not HELD
            )
        elif execution.place:
            self._books.leave_route(execution)
        if execution.producers:
            self._update_urgencies(lending.take_back(execution))
        fenced = (self._now if execution.released is None else execution.released) - execution.submitted
        self._commands.append(events.EndExecution(execution.request.execution, error, fenced, cut_short))
        if execution.consumers:
            self._unannounced.appendleft((execution, error))

    def _announce_ends(self) -> None:
        """Release or fail what waits for those that have ended: for the latest first, and the most urgent first."""
        while self._unannounced and self._ends_left > 0:
            producer, error = self._unannounced[0]
            if not (producer.consumers and producer.consumers.items):
                self._unannounced.popleft()
                continue
            consumer = producer.consumers.first()
            producer.consumers.discard(consumer)
            self._ends_left -= 1
            if consumer.lose_producer(producer, self._now):
                self._update_urgencies(lending.lend(consumer))
            if error and producer.request.execution in consumer.request.producers:
                self._end(consumer, dependency_error(consumer.name, error))
            elif refusal := self._release_if_free(consumer):
                self._end(consumer, refusal)


def _is_new_start(command: events.Command) -> bool:
    return isinstance(command, events.StartJob) and command.since is None
