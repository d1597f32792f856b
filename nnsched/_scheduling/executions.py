"""The life of each execution, from its arrival to its end.

An execution is *fenced* until all that it waits for has been signalled. Then each step whose values are ready is
*queued*, until the `Assigner` *runs* it as a job.
"""

import collections
import itertools
import math

from nnsched._errors import (
    DeviceLostError,
    Error,
    ExecutionError,
    SupersededError,
    dependency_error,
    duplicate,
)
from nnsched._scheduling import admission, blame, events, lending, misses
from nnsched._scheduling.alarms import Alarms
from nnsched._scheduling.assignment import Assigner
from nnsched._scheduling.books import Books
from nnsched._scheduling.choice import Late
from nnsched._scheduling.job import HELD, Fate, ScheduledJob
from nnsched._scheduling.plan import ScheduledPlan
from nnsched._scheduling.refusals import Refusals
from nnsched._scheduling.state import ScheduledExecution
from nnsched._scheduling.tuning import ENDS_IN_A_TURN


class Executions:
    def __init__(self, books: Books, assigner: Assigner, commands: list[events.Command]) -> None:
        self.live: dict[ScheduledExecution, None] = {}
        self.alarms = Alarms()
        # Those that have ended, each with its error, while some of their consumers have yet to hear of it.
        self.unannounced: collections.deque[tuple[ScheduledExecution, Error | None]] = collections.deque()
        self.last_urgent = -math.inf  # when an urgent job last ended
        # The scheduler sets these two for each event. See `ENDS_IN_A_TURN`.
        self.now = 0.0
        self.ends_left = 0
        self._books, self._assigner, self._commands = books, assigner, commands
        self._refusals = Refusals(books, self.alarms, commands)
        self._arrivals = itertools.count()

    def submit(self, event: events.Submitted) -> None:
        execution, replaced = event.execution, event.replaces
        request, route = execution.request, execution.route
        execution.submitted, execution.arrival = self.now, next(self._arrivals)
        execution.deadline, execution.urgency = request.deadline, (-request.priority, request.deadline)
        execution.waits, execution.unfinished = route.plan.waits.copy(), route.plan.length
        if not self.live:
            execution.alone = not self._books.workers.jobs
        elif len(self.live) == 1:
            next(iter(self.live)).alone = False
        self.live[execution] = None
        if execution.shapes is not None:
            execution.size = route.estimates[execution.shapes]
        if replaced and (replaced.has_started or not replaced.live):
            replaced = None
        if replaced:
            execution.arrival = replaced.arrival  # or a stream of frames would never reach the head of its queue
        error = self._link(event) if event.producers or event.follows else None
        offers: list[admission.Offer] = []
        if not error and (request.deadline < math.inf or request.after_fence < math.inf):
            error = self._refusals.check(execution, offers, self.now, replaced)
        if error:
            self.end(execution, error)
            return
        if execution.deadline < math.inf:
            self.alarms.set(execution)
        is_free = not execution.producers and not execution.fences
        if replaced:
            self.end(replaced, SupersededError(f"a newer request to {execution.name} took this one's place"))
        if is_free:
            execution.released = self.now
            if len(execution.waits) > 1 or not self._assigner.serve_at_once(execution, self.now):
                self._release(execution, offers)
        elif execution.live and execution.producers:
            self._update_urgencies(lending.lend(execution))

    def signal_fence(self, execution: ScheduledExecution) -> None:
        execution.fences -= 1
        refusal = self._release_if_free(execution)
        if refusal:
            self.end(execution, refusal)

    def reroute(self, execution: ScheduledExecution, plan: ScheduledPlan) -> None:
        self._start_again(execution, plan)
        if execution.released is not None:
            execution.take_size()
            for step in plan.entries:
                self._make_ready(execution, step)

    def _update_urgencies(self, executions: list[ScheduledExecution]) -> None:
        for execution in executions:
            self._books.update_urgency(execution, self.now)

    def _link(self, event: events.Submitted) -> Error | None:
        """Have a new execution wait for its producers. Gives its error if one of them has failed already."""
        execution = event.execution
        for producer in event.producers:
            if not producer.live:
                # It was live when the event was sent, so it has expired in this very call.
                ends = (command for command in self._commands if isinstance(command, events.EndExecution))
                return dependency_error(execution.name, next(end.error for end in ends if end.execution is producer))
            execution.wait_for(producer, must_succeed=True)
        if event.follows and event.follows.live:
            execution.follow(event.follows)
        return None

    def _release_if_free(self, execution: ScheduledExecution) -> Error | None:
        """Queue its first steps, if it waits for nothing more. Gives an error if it is refused instead."""
        if execution.fences or execution.producers:
            return None
        execution.take_size()
        offers: list[admission.Offer] = []
        refusal = self._refusals.check(execution, offers, self.now)
        if refusal:
            return refusal
        self._release(execution, offers)
        return None

    def _release(self, execution: ScheduledExecution, offers: list[admission.Offer]) -> None:
        execution.released = self.now
        for offer in offers:
            is_ready = not execution.waits[offer.step]
            admission.promise(execution, offer.step, offer.widths, offer.work, is_ready=is_ready)
        for step in execution.route.plan.entries:
            self._make_ready(execution, step)

    def _make_ready(self, execution: ScheduledExecution, step: int) -> None:
        needs = execution.route.plan.steps[step]
        if not needs.bodies:
            self._books.enqueue(execution, step, self.now)
            return
        execution.has_started = True
        if needs.loops:
            self.alarms.loop_started(execution, step, self.now)
        self._commands.append(events.Steer(execution, step))

    def steer(self, execution: ScheduledExecution, step: int, body: int | None) -> None:
        plan = execution.route.plan
        if execution.size is None:  # it has been stranded since it was asked about
            return
        if body is None:
            self._finish_step(execution, step)
            return
        # The step that has the bodies waits for every step of the chosen one, and is then steered again.
        execution.waits[step] = len(plan.steps[step].bodies[body])
        for inner in plan.steps[step].bodies[body]:
            execution.waits[inner] = plan.waits[inner]
            if not plan.waits[inner]:
                self._make_ready(execution, inner)

    def time_loops(self, job: ScheduledJob) -> None:
        for member in job.members:
            if member.is_wanted:
                self.alarms.loop_started(member.execution, job.step, self.now)

    def take_outcome(
        self, job: ScheduledJob, error: Error | None, *, again: bool = False, is_lost: bool = False
    ) -> None:
        """Move on each execution that still wants this job's result.

        With `again`, the job never began, and so may run again whatever its step. It `is_lost` if its worker has died.
        """
        if job.is_urgent:
            self.last_urgent = self.now
        variant = job.variant
        is_fault = isinstance(error, DeviceLostError)
        is_rejection = isinstance(error, ExecutionError) and variant.is_guest
        for member in job.members:
            execution = member.execution
            if not member.is_wanted:
                continue
            if execution.deadline <= self.now:  # it is among many whose alarms have gone off
                self._miss(execution)
            elif error is None:
                self._finish_step(execution, job.step)
            elif job.fate is Fate.DISPLACED and isinstance(error, ExecutionError):
                self._books.enqueue(execution, job.step, self.now, solo=member.solo)
            elif again or len(job.members) > 1:
                # In a batch, one of them may be to blame. Each runs again by itself, so that it fails alone.
                self._books.enqueue(execution, job.step, self.now, solo=True)
            elif not variant.may_repeat:
                self.end(execution, error)
            elif variant is not job.flow.needs.first and (is_fault or is_rejection):
                # A replica or another width has failed it. The first variant is at hand, and needs no new plan.
                if is_fault:
                    self._commands.append(events.VariantFailed(execution, job.step, variant, error))
                execution.has_failed = True
                self._books.enqueue(execution, job.step, self.now, solo=True)
            elif is_fault:
                execution.has_failed = True
                self._strand(execution, job.step, error, events.Cause.WORKER_LOST if is_lost else events.Cause.FAULT)
            elif is_rejection:
                self._strand(execution, job.step, error, events.Cause.REJECTED)
            else:
                self.end(execution, error)

    def _finish_step(self, execution: ScheduledExecution, step: int) -> None:
        plan = execution.route.plan
        if execution.loops and execution.loops.pop(step, None) is not None:
            self.alarms.set(execution)
        owner = plan.owners.get(step)
        if owner is not None:
            execution.waits[owner] -= 1
            if not execution.waits[owner]:
                self._commands.append(events.Steer(execution, owner))
        else:
            execution.unfinished -= 1
            if not execution.unfinished:
                assert execution.size is not None
                execution.size.profile.refusing_since = None
                self.end(execution, None)
        for later in plan.steps[step].successors:
            execution.waits[later] -= 1
            if not execution.waits[later]:
                self._make_ready(execution, later)

    def _strand(self, execution: ScheduledExecution, step: int, error: Error, cause: events.Cause) -> None:
        if execution.rescuable:
            execution.has_started = True
            self._start_again(execution, execution.route.plan)
            self._commands.append(events.Stranded(execution, step, error, cause))
        else:
            self.end(execution, error)

    def _start_again(self, execution: ScheduledExecution, plan: ScheduledPlan) -> None:
        self._withdraw(execution)
        execution.start_again(plan)
        self.alarms.set(execution)

    def _withdraw(self, execution: ScheduledExecution) -> None:
        unwanted = self._books.withdraw(execution, self.now)
        self._commands += [events.AbortJob(job) for job in unwanted]

    def fail_offline(self, execution: ScheduledExecution, step: int) -> None:
        first = execution.queued[step].flow.needs.first if step in execution.queued else None
        if first and first.holders.failure:
            self._strand(execution, step, duplicate(first.holders.failure), events.Cause.OFFLINE)

    def refuse_at_its_turn(self, late: Late) -> None:
        execution, now = late.head.execution, self.now
        if self.ends_left <= 0:  # it is left for the next event, which is asked for at once
            self._books.defer(late.claim)
            self._assigner.next_look = now
        elif execution.deadline <= now:
            self._miss(execution)
        elif not self._assigner.move_elsewhere(late, now) and admission.turns_away(execution, now):
            self.ends_left -= 1
            self._refusals.note_crowding(execution, late.head.step, late.claim.budgets, self.now)
            behind = blame.so_far(execution, now)
            self.end(execution, misses.too_slow(execution, late.needed, execution.deadline - now, behind))

    def expire(self) -> None:
        for execution in self.alarms.gone_off(self.now):
            self._miss(execution)
        # Their consumers hear of it before the event is applied, since the event may be about one of those.
        self.ends_left = ENDS_IN_A_TURN
        self.announce_ends()

    def _miss(self, execution: ScheduledExecution) -> None:
        self.ends_left -= 1
        for step in execution.queued:
            self._refusals.note_crowding(execution, step, execution.promises[step].widths[0].budgets, self.now)
        miss = misses.expiry if execution.deadline <= self.now else misses.runaway
        self.end(execution, miss(execution, blame.so_far(execution, self.now)))

    def end(self, execution: ScheduledExecution, error: Error | None) -> None:
        execution.live = False
        del self.live[execution]
        if execution.deadline < math.inf or execution.loops is not None:
            self.alarms.discard(execution)
        cut_short: tuple[tuple[int, str, float], ...] = ()
        if error:
            cut_short = tuple(
                (job.step, job.variant.device, job.started) for job in execution.jobs if job.state is not HELD
            )
            self._withdraw(execution)
        elif execution.place:
            self._books.leave_route(execution)
        if execution.producers:
            self._update_urgencies(lending.take_back(execution))
        fenced = (self.now if execution.released is None else execution.released) - execution.submitted
        self._commands.append(events.EndExecution(execution, error, fenced, cut_short))
        if execution.consumers:
            self.unannounced.appendleft((execution, error))

    def announce_ends(self) -> None:
        """Release or fail the consumers of executions that have ended: the latest producer's first, by urgency."""
        while self.unannounced and self.ends_left > 0:
            producer, error = self.unannounced[0]
            if not (producer.consumers and producer.consumers.items):
                self.unannounced.popleft()
                continue
            consumer = producer.consumers.first()
            producer.consumers.discard(consumer)
            self.ends_left -= 1
            must_succeed = consumer.producers[producer]
            if consumer.lose_producer(producer, self.now):
                self._update_urgencies(lending.lend(consumer))
            if error and must_succeed:
                self.end(consumer, dependency_error(consumer.name, error))
                continue
            refusal = self._release_if_free(consumer)
            if refusal:
                self.end(consumer, refusal)
