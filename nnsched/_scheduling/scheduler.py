"""The scheduler's entry point: routes each event, and then lets every part act on what has changed."""

import math
from typing import assert_never

from nnsched._errors import ClosedError
from nnsched._scheduling import events
from nnsched._scheduling.assignment import Assigner
from nnsched._scheduling.books import Books
from nnsched._scheduling.executions import Executions
from nnsched._scheduling.job import ENDED, PAUSED, Fate, ScheduledJob
from nnsched._scheduling.lookahead import Lookahead
from nnsched._scheduling.pauses import Pauses
from nnsched._scheduling.tuning import ENDS_IN_A_TURN, LATELY


class Scheduler:
    def __init__(self, *, min_share: float = 0.0, cores: int = 1, job_type: type[ScheduledJob] = ScheduledJob) -> None:
        self.next_deadline = math.inf  # when to send `TimePassed`, whatever else happens first
        self._commands: list[events.Command] = []  # every part appends to this one list
        self._books = books = Books(self._commands, min_share=min_share, job_type=job_type)
        self._assigner = Assigner(books, self._commands)
        self._lookahead = Lookahead(books, self._commands)
        self._executions = Executions(books, self._assigner, self._commands)
        self._pauses = Pauses(books, cores)
        self._live = self._executions.live
        self._now = 0.0

    def is_quiet(self, now: float) -> bool:
        """Whether no urgent job has run lately."""
        return now - self._executions.last_urgent > LATELY and not self._books.urgent_jobs

    def is_crowded(self) -> bool:
        """Whether an urgent job is running, with no core to spare."""
        return self._books.urgent_jobs > 0 and not self._pauses.spare_cores()

    def is_about_to_kill(self, now: float) -> bool:
        """Whether `TimePassed` would find an aborted job overdue."""
        return self._books.aborted.lowest(math.inf) <= now

    def handle(self, event: events.Event, now: float) -> list[events.Command]:
        """The commands that follow from this event, which are to be performed in order."""
        books, assigner, executions = self._books, self._assigner, self._executions
        self._now = executions.now = now
        executions.ends_left = ENDS_IN_A_TURN
        # First, whatever the event: so no step starts after its deadline, even if `TimePassed` comes late.
        if executions.alarms.next <= now:
            executions.expire()
        if isinstance(event, events.Submitted):
            executions.submit(event)
        elif isinstance(event, events.JobEnded):
            self._job_ended(event)
        else:
            self._apply(event)
        if assigner.next_look <= now:
            assigner.look_again(now)
        self._settle()
        due = now if executions.unannounced else min(executions.alarms.next, assigner.next_look)
        if books.aborted.items:
            first_kill, _, _ = books.aborted.entries[0]
            due = min(due, first_kill)
        self.next_deadline = due
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def _settle(self) -> None:
        """Act on all that the books have noted. One decision can call for another, so it repeats until none does."""
        books, assigner, lookahead, now = self._books, self._assigner, self._lookahead, self._now
        while True:
            if self._executions.unannounced:
                self._executions.announce_ends()
            if lookahead.leaders:
                lookahead.recall_outranked(now)
            while books.offline:
                self._executions.fail_offline(*books.offline.pop())
            late = assigner.assign(now) if books.changed else None
            while books.looping:
                self._executions.time_loops(books.looping.pop())
            if late:
                self._executions.refuse_at_its_turn(late)
            elif not (lookahead.leaders and lookahead.recall_outranked(now)):
                break
        for flow in books.flows_to_look_ahead:
            if flow.jobs:
                lookahead.hold_next(flow, now)
        books.flows_to_look_ahead.clear()
        if books.workers_to_signal or self._pauses.errands:
            pauses, resumptions = self._pauses.update(now)
            # Pauses go ahead of the starts, so that those find their cores free.
            commands, first = self._commands, 0
            while first < len(commands) and not _is_new_start(commands[first]):
                first += 1
            commands[first:first] = pauses
            commands += resumptions
        if lookahead.leaders or self._pauses.account.waiting:
            assigner.look_within_a_slice(now)

    def _apply(self, event: events.RareEvent) -> None:
        match event:
            case events.FenceSignalled() | events.Steered() | events.Rerouted() | events.Stopped():
                if event.execution.live:
                    self._apply_to_execution(event)
            case events.Closed():
                # Consumers first, so that none is told of a failed dependency instead.
                for execution in reversed(event.executions):
                    if execution.live:
                        self._executions.end(execution, ClosedError(event.reason))
            case events.WorkersChanged():
                self._workers_changed(event)
            case events.ReplicaChanged():
                self._replica_changed(event)
            case events.WorkerLost():
                self._worker_lost(event)
            case events.Spared():
                if event.job.state is not ENDED:
                    self._books.abort(event.job, self._now)
            case events.ErrandStarted():
                self._pauses.add_errand(event)
            case events.ErrandEnded():
                self._pauses.remove_errand(event.errand)
            case events.TimePassed():
                self._kill_overdue()
            case _:
                assert_never(event)

    def _apply_to_execution(
        self, event: events.FenceSignalled | events.Steered | events.Rerouted | events.Stopped
    ) -> None:
        match event:
            case events.FenceSignalled():
                self._executions.signal_fence(event.execution)
            case events.Steered():
                self._executions.steer(event.execution, event.step, event.body)
            case events.Rerouted():
                self._executions.reroute(event.execution, event.plan)
            case events.Stopped():
                self._executions.end(event.execution, event.error)

    def _job_ended(self, event: events.JobEnded) -> None:
        books, job, now = self._books, event.job, self._now
        leader = self._lookahead.leaders.get(job)
        if leader:  # a held job ends before its leader only if it could not be sent
            self._lookahead.forget(leader, now)
            return
        job.learn(now, event.start, event.end, is_finished=event.error is None)
        is_paused = job.state is PAUSED
        books.end_job(job, now)
        following = None
        if job.next:
            following = self._lookahead.begin_next(job, min(now, event.end), now, is_paused=is_paused)
        self._executions.take_outcome(job, event.error)
        if following and following.is_wanted():
            self._commands.append(events.StartJob(following, since=following.started))

    def _workers_changed(self, change: events.WorkersChanged) -> None:
        is_last = change.holders.workers and not change.workers
        self._books.workers.update(change)
        if is_last:
            self._leave_lost_replicas()
        self._books.wake(change.holders.waiting)
        if change.failure:
            for execution in reversed(self._live):  # they are taken from the end, and so fail in order of arrival
                for step, ready in execution.queued.items():
                    if ready.flow.needs.is_offline:
                        self._books.offline.append((execution, step))

    def _replica_changed(self, change: events.ReplicaChanged) -> None:
        for step, needs in enumerate(change.plan.steps):
            replicas = [widths for widths in needs.devices[1:] if widths[0].device != change.device]
            if change.steps.get(step):
                replicas.append(change.steps[step])
            needs.devices = needs.devices[:1] + replicas  # a new list, which is how flows tell that it has changed
        # A flow that is empty catches up with its next step.
        for route in {each.route for each in self._live if each.route.plan is change.plan}:
            for flow in route.flows.values():
                self._books.renew_claims(flow, self._now)
        self._leave_lost_replicas()

    def _leave_lost_replicas(self) -> None:
        for execution in self._live:
            for step, ready in list(execution.queued.items()):
                if not ready.flow.needs.can_promise(execution.promises[step].widths):
                    self._books.requeue(ready, self._now)

    def _worker_lost(self, event: events.WorkerLost) -> None:
        books = self._books
        is_last = False
        for holders in books.workers.remove(event.worker):
            books.wake(holders.waiting)
            is_last |= not holders.workers
        lost = books.workers.jobs.get(event.worker)
        if lost:
            lost.learn(self._now, -math.inf, math.inf, is_finished=False)
            never_began = event.unread and not lost.next  # what was left unread may be only the held job
            if lost.next:
                self._lookahead.forget(lost, self._now)
            books.end_job(lost, self._now)
            self._executions.take_outcome(lost, event.error, again=never_began, is_lost=True)
        self._pauses.forget(event.worker)
        if is_last:
            self._leave_lost_replicas()

    def _kill_overdue(self) -> None:
        aborted = self._books.aborted
        while self.is_about_to_kill(self._now):
            job = aborted.first()
            aborted.discard(job)
            job.fate = Fate.KILLED
            self._commands.append(events.KillWorker(job))


def _is_new_start(command: events.Command) -> bool:
    return isinstance(command, events.StartJob) and command.since is None
