"""Which steps run, on which workers, and which jobs are paused to make way for them.

Cores are dealt out afresh after every event, from the highest priority down. At each priority the jobs that have
started come first, and then the queues by deadline and arrival. A job that is dealt none is paused. Nothing of this
is remembered, so a change of priority in either direction needs no code of its own.
"""

import itertools
import math
from collections.abc import Callable

from nnsched._options import Priority
from nnsched._scheduling import batching, events
from nnsched._scheduling.heap import Heap
from nnsched._scheduling.queue import Queue
from nnsched._scheduling.route import Budget, Stage
from nnsched._scheduling.state import GRACE, Execution, Job, Ready

_DESCENDING = [int(priority) for priority in reversed(Priority)]


class _Deal:
    """The cores dealt so far, and the jobs that have theirs."""

    __slots__ = ("closed", "granted", "used")

    def __init__(self) -> None:
        self.used: dict[Budget, int] = {}
        self.granted: set[Job] = set()
        # Budgets that an earlier claim at this priority waits for. Narrower claims would otherwise starve it.
        self.closed: set[Budget] = set()

    def claim(self, stage: Stage) -> bool:
        """Whether there are cores for it."""
        for budget in stage.budgets:
            if budget in self.closed:
                return False
            if self.used.get(budget, 0) + stage.threads > budget.size:
                self.closed.add(budget)
                return False
        return True

    def grant(self, job: Job) -> None:
        self.granted.add(job)
        for budget in job.stage.budgets:
            self.used[budget] = self.used.get(budget, 0) + job.stage.threads


class Board:
    def __init__(
        self,
        commands: list[events.Command],
        drop_if_late: Callable[[Ready, bool], bool],
        loop_started: Callable[[Execution, int], None],
    ) -> None:
        """`drop_if_late` gets each step about to start, and whether others with deadlines wait. It may end it."""
        self.queues: dict[str, Queue] = {}
        self.jobs: dict[int, Job] = {}
        self.waiting = [0 for _ in Priority]
        self.aborted: Heap[Job] = Heap()  # those that are running, by the end of their grace
        self._commands, self._drop_if_late, self._loop_started = commands, drop_if_late, loop_started
        self._idle: dict[tuple[str, int], int] = {}  # by device and lane
        self._numbers = itertools.count()

    def enqueue(self, execution: Execution, step: int, *, solo: bool = False) -> None:
        ready = execution.queued[step] = Ready(execution, step, solo=solo)
        if (queue := self.queues.get(ready.stage.device)) is None:
            queue = self.queues[ready.stage.device] = Queue(ready.stage.budgets)
        queue.add(ready)
        self.waiting[ready.priority] += 1

    def dequeue(self, ready: Ready) -> None:
        del ready.execution.queued[ready.step]
        self.queues[ready.stage.device].remove(ready)
        self.waiting[ready.priority] -= 1

    def rerank(self, executions: list[Execution]) -> None:
        """Their urgency has changed."""
        for execution in executions:
            for ready in list(execution.queued.values()):
                self.dequeue(ready)
                self.enqueue(execution, ready.step, solo=ready.solo)
        if executions:
            for job in self.jobs.values():
                job.update_priority()

    def withdraw(self, execution: Execution, now: float) -> None:
        """It has ended. Take it out of the queues, and abort the jobs that ran only for it."""
        for ready in list(execution.queued.values()):
            self.dequeue(ready)
        for job in execution.jobs:
            if job.is_wanted():
                job.update_priority()
                continue
            self._commands.append(events.AbortJob(job.number, job.worker))
            job.limit = job.elapsed(now) + GRACE
            if job.since is not None:
                self.aborted.put(job, now + GRACE)

    def add_worker(self, worker: int, device: str, lane: int) -> None:
        self._idle[device, lane] = worker

    def remove_worker(self, worker: int) -> Job | None:
        """Its job, if it had one, is still to be ended."""
        self._idle = {place: other for place, other in self._idle.items() if other != worker}
        job = next((job for job in self.jobs.values() if job.worker == worker), None)
        if job:
            job.killed = True
        return job

    def end_job(self, job: Job) -> None:
        del self.jobs[job.number]
        if job.limit < math.inf:
            self.aborted.discard(job)
        if not job.killed:
            self._idle[job.stage.device, job.lane] = job.worker
            if job.since is None:  # it had answered before the pause took hold
                self._commands.append(events.ResumeJob(job.number, job.worker))
        for ready in job.blocked:
            if ready.execution.live:
                self.enqueue(ready.execution, ready.step, solo=ready.solo)
        for member in job.members:
            member.execution.jobs.remove(job)

    def kill_overdue(self, now: float) -> None:
        while self.aborted.lowest(math.inf) <= now:
            self.aborted.discard(job := self.aborted.first())
            job.killed = True
            self._commands.append(events.KillWorker(job.worker))

    def start_alone(self, execution: Execution, now: float) -> bool:
        """On an idle machine there is nothing to decide, and the queue is a good part of a small request's time."""
        if len(entries := execution.request.route.entries) > 1 or execution.request.route.owners:
            return False
        ready = Ready(execution, entries[0], solo=True)
        if (ready.stage.device, lane := ready.lanes()[0]) not in self._idle:
            return False
        self._start([ready], lane, now)
        return True

    def is_contested(self) -> bool:
        """Whether `assign` could change anything."""
        if any(self.waiting) or len(self.jobs) > 1:
            return True
        return bool(self.jobs) and next(iter(self.jobs.values())).since is None

    def assign(self, now: float) -> None:
        first, earlier = len(self._commands), list(self.jobs)
        while (deal := self._deal(now)) is None:
            pass
        for job in self.jobs.values():
            if job.killed or (job in deal.granted) is (job.since is not None):
                continue
            if job.since is None:
                job.since = now
                self._commands.append(events.ResumeJob(job.number, job.worker))
                if job.limit < math.inf:
                    self.aborted.put(job, now + job.limit - job.spent)
            else:
                job.spent, job.since = job.elapsed(now), None
                self.aborted.discard(job)
                # Ahead of the starts, so that they find their cores free, unless it is one of them.
                place = first if job.number in earlier else len(self._commands)
                self._commands.insert(place, events.PauseJob(job.number, job.worker))

    def _deal(self, now: float) -> _Deal | None:
        """None if priorities may have changed on the way, so that it has to be done again."""
        deal = _Deal()
        started = sorted(self.jobs.values(), key=lambda job: job.since is None) if self.jobs else []
        for priority in _DESCENDING:
            deal.closed.clear()
            for job in started:
                if job not in deal.granted and (
                    not job.stage.pausable or (job.priority == priority and deal.claim(job.stage))
                ):
                    deal.grant(job)
            if self.waiting[priority] and not self._deal_to_queues(priority, deal, now):
                return None
        return deal

    def _deal_to_queues(self, priority: int, deal: _Deal, now: float) -> bool:
        lines = [queue.lines[priority] for queue in self.queues.values()]
        while lines := [line for line in lines if line.items]:
            line = lines[0] if len(lines) == 1 else min(lines, key=lambda line: line.first().rank)
            ready = line.first()
            stage = ready.stage
            if not deal.claim(stage):
                lines.remove(line)
            elif ready.execution.deadline < math.inf and self._drop_if_late(ready, line.timed > 1):
                return False
            elif ready.execution.request.writes and (writer := self._other_writer(ready)):
                self.dequeue(ready)
                writer.blocked.append(ready)
                writer.update_priority()
                return False
            else:
                for lane in ready.lanes():
                    if (stage.device, lane) in self._idle:
                        deal.grant(self._start_from_queue(ready, lane, now))
                        break
                else:
                    self._hurry_a_holder(ready, deal)
                    lines.remove(line)
        return True

    def _hurry_a_holder(self, ready: Ready, deal: _Deal) -> None:
        """Every worker that could take this step has a job. A paused one runs on its behalf, or might never end."""
        device, lanes = ready.stage.device, ready.lanes()
        holders = [job for job in self.jobs.values() if job.stage.device == device and job.lane in lanes]
        if paused := [job for job in holders if job not in deal.granted]:
            job = max(paused, key=lambda job: (job.since is not None, job.priority))
            if deal.claim(job.stage):
                deal.grant(job)

    def _other_writer(self, ready: Ready) -> Job | None:
        wanted = ready.execution.request.writes.get(ready.step, ())
        for job in self.jobs.values() if wanted else ():
            for member in job.members:
                taken = () if member.execution is ready.execution else member.execution.request.writes.get(job.step, ())
                if any(region.overlaps(other) for region in wanted for other in taken):
                    return job
        return None

    def _start_from_queue(self, head: Ready, lane: int, now: float) -> Job:
        members, queue = [head], self.queues[head.stage.device]
        if head.group is not None:
            members = batching.gather(head, queue, self.queues.values(), lambda each: not self._other_writer(each), now)
        for member in members:
            self.dequeue(member)
        job = self._start(members, lane, now)
        job.crowded = bool(queue.lines[head.priority].items)
        return job

    def _start(self, members: list[Ready], lane: int, now: float) -> Job:
        head = members[0]
        job = Job(next(self._numbers), self._idle.pop((head.stage.device, lane)), lane, members, now)
        self.jobs[job.number] = job
        numbers, deadline = [], math.inf
        for member in members:
            member.execution.jobs.append(job)
            numbers.append(member.execution.request.execution)
            deadline = min(deadline, member.execution.deadline)
            if head.stage.loops:
                self._loop_started(member.execution, head.step)
        urgent = head.stage.pausable and (head.priority, head.deadline < math.inf) > (Priority.MEDIUM, False)
        rows = [member.size.rows for member in members] if len(members) > 1 else None
        self._commands.append(events.StartJob(job.number, job.worker, numbers, head.step, deadline, rows, urgent))
        return job
