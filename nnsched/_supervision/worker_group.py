"""The workers that hold one step set at one width."""

import functools
import itertools
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import anyio
import msgspec

from nnsched._errors import DeviceLostError, Error
from nnsched._loop import LateScope
from nnsched._options import Priority
from nnsched._os.held import descriptors
from nnsched._protocol import to_worker
from nnsched._scheduling.events import WorkersChanged
from nnsched._scheduling.plan import Holders
from nnsched._supervision.backoff import RestartBackoff
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.lane import Lane
from nnsched._supervision.worker import Worker

if TYPE_CHECKING:
    from nnsched._supervision.step_set import StepSet

_SECONDS_BEFORE_GROWING_AGAIN = 10


class WorkerGroup:
    """Workers are added when the scheduler asks. They know the group's steps by its `number`.

    Each lane has a *keeper*: a task that loads the steps there, and waits for the worker's death.

    The group of the planned width `is_first`. It has one worker in its `home` lane, which is replaced if it dies. It
    has no home while its model is not loaded, nor after a reload for as long as another width does all the work.
    """

    _numbers = itertools.count()
    home: Lane | None = None

    def __init__(self, steps: "StepSet", threads: Mapping[int, int], *, is_first: bool) -> None:
        """`threads` is by step, where they are not the plan's."""
        self.number, self.steps, self.is_first = next(self._numbers), steps, is_first
        self.holders = Holders(self.number)
        self.least_workers, self.most_workers = int(is_first), 1
        self.failure: Error | None = None  # why no worker is to be expected soon
        self.held: dict[Lane, Worker] = {}  # the workers that have its steps loaded
        self._device, self._threads = steps.device, threads
        self._keepers: dict[Lane, LateScope] = {}
        self._replaces: dict[Lane, Lane] = {}  # each new lane, with the old one that it is to take over from
        self._draining: set[Lane] = set()  # they get no more jobs
        self._backoff = RestartBackoff()
        self._wanted = anyio.Event()
        self._seconds_until_it_may_grow = 0

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in list(self.held.values()) if not worker.is_doomed]

    @property
    def count(self) -> int:
        """How many workers it has, with those that are on their way."""
        return len(self._keepers)

    @property
    def lanes(self) -> set[Lane]:
        return {*self._keepers, *self._draining}

    @property
    def request(self) -> to_worker.Prepare:
        replace, request = msgspec.structs.replace, self.steps.request
        assert request is not None
        steps = {
            number: replace(step, threads=self._threads.get(number, step.threads))
            for number, step in request.steps.items()
        }
        return replace(request, model=self.number, steps=steps)

    def find_home(self, *, on_trial: bool = False) -> None:
        self.home = self._device.first_lane(self, self.steps.ownership, self.steps.priority, on_trial=on_trial)

    def further_lane(self, priority: Priority) -> Lane | None:
        return self._device.further_lane(self, self.steps.ownership, priority, taken=self.lanes)

    def adopt(self, lane: Lane, worker: Worker) -> None:
        """Take on a worker that has the steps prepared already."""
        self.held[lane] = worker
        self._start_keeping(lane)
        self.announce()

    def stop_keeping(self, lane: Lane) -> None:
        scope = self._keepers.pop(lane, None)
        if scope:
            scope.cancel()

    def start_one(self, *, can_wait: bool) -> None:
        """Start a worker, whether or not there is the memory: for work that would otherwise have none at any width."""
        lane = None if self.is_first else self.further_lane(self.steps.priority)
        if lane:
            self._start_keeping(lane, can_wait=can_wait)
            return
        first = self.steps.first
        if first.home is None:
            first.find_home()
            assert first.home is not None
            first._start_keeping(first.home, can_wait=can_wait)  # noqa: SLF001

    def add_workers(self, count: int, priority: Priority, *, can_wait: bool) -> None:
        """Add up to `count` workers for jobs of this priority, less those that are on their way already."""
        steps = self.steps
        if steps.request is None:
            return
        if steps.is_asleep:
            steps.room.ask(self)
            return
        self._wanted.set()
        if self.is_first and self.home is None and not self._can_grow():  # so it asks only as no other width will do
            self.start_one(can_wait=can_wait)
        coming = self.count - len(self.workers)
        count = min(count - coming, self.most_workers - self.count) if self._can_grow() else 0
        is_essential = self.home is not None and self.count < self.least_workers
        if count > 0 and not is_essential:
            count = steps.room.workers_that_fit(steps, count)
            if not count:
                self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN
        for _ in range(count):
            if self.is_first and self.home is None:
                self.start_one(can_wait=can_wait)
                continue
            lane = self.further_lane(priority)
            if lane:
                self._start_keeping(lane, can_wait=can_wait)
            else:
                self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN
        if self.count == len(self.workers):  # none is coming, and the scheduler does not ask again unanswered
            self.announce()

    def replace_workers(self) -> None:
        """Start a new worker for each that the group has to itself. The old one serves until the new one has loaded."""
        for old in [lane for lane in self._keepers if len(lane.users) == 1]:
            new = self.further_lane(self.steps.priority)
            if new:
                self._replaces[new] = old
                self._start_keeping(new, can_wait=True)

    def drain(self) -> None:
        """The scheduler is to give them no more jobs."""
        self._draining |= {*self._keepers, *filter(None, [self.home])}
        for lane in list(self._keepers):
            self.stop_keeping(lane)
        self.held, self._replaces, self._backoff = {}, {}, RestartBackoff()
        self.home = self.failure = None
        self._seconds_until_it_may_grow = 0
        self.announce()

    def leave_drained(self, *, at_once: bool = False) -> None:
        for lane in list(self._draining):
            worker = lane.worker.running
            if at_once or worker is None or (worker.process.seconds_idle and not worker.process.has_job):
                self._leave(lane)

    def tidy(self, seconds: float) -> None:
        """To be called once a second. Further workers go when they have been idle for so long."""
        self.leave_drained()
        if self._seconds_until_it_may_grow:
            self._seconds_until_it_may_grow -= 1
            self.announce()
        if self.home and self.count < self.least_workers:
            self.add_workers(self.least_workers, self.steps.priority, can_wait=True)
        self.dismiss_idle_workers(seconds)

    def dismiss_idle_workers(self, seconds: float) -> None:
        for lane, worker in list(self.held.items()):
            is_last = len(self.held) <= self.least_workers or len(self.steps.workers) == 1
            is_idle = worker.process.seconds_idle >= seconds and not worker.process.has_job
            if is_idle and lane is not self.home and not is_last:
                self._leave(lane)
                self.announce()

    def announce(self) -> None:
        """Tell the scheduler which workers it has now, with the one at home first."""
        ids = {lane: worker.process.id for lane, worker in self.held.items() if not worker.is_doomed}
        failure, name = self.failure, self._device.name
        if failure:
            what = f"device {name!r} is offline" if self._device.failure else f"no worker of {name!r} can start for it"
            failure = type(failure)(f"{what}: {failure}")
        change = WorkersChanged(
            self.holders,
            workers=tuple(ids[lane] for lane in sorted(ids, key=lambda lane: lane is not self.home)),
            home=ids.get(self.home) if self.home else None,
            can_grow=self._can_grow() or self._keepers.keys() > self.held.keys(),
            failure=failure,
        )
        if ids or failure:
            self.steps.has_settled.set()
        self._device.listener.workers_changed(self, change)

    def _start_keeping(self, lane: Lane, *, can_wait: bool = False) -> None:
        scope = self._keepers[lane] = LateScope()
        self._device.tasks.start(functools.partial(self._keep, lane, scope, can_wait=can_wait))

    async def _keep(self, lane: Lane, scope: LateScope, *, can_wait: bool) -> None:
        # A cancellation takes effect only at the next real wait, which may be after a message has been sent.
        with scope.open():
            while not scope.cancel_called:
                try:
                    error = await self._hold_until_lost(lane, can_wait=can_wait)
                except Error as failure:
                    error = failure.cause if isinstance(failure, DeviceFailedError) else failure
                    self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN if self.held else 0
                    self._backoff.failed_to_start()
                if scope.cancel_called:
                    return
                if not self.is_first:  # its loss may be for want of memory, and another width can do its work
                    self._seconds_until_it_may_grow = _SECONDS_BEFORE_GROWING_AGAIN
                elif self._device.is_cpu and self.home not in self.held:
                    self.home = next(iter(self.held), self.home or lane)
                    self.home.is_home = True
                if lane is not self.home:
                    self._leave(lane)
                    if not self.steps.count:
                        self.steps.first.start_one(can_wait=can_wait)
                    self.announce()
                    return
                # Requests with device buffers can run nowhere else, and are not to wait for ever.
                if self._backoff.is_hopeless:
                    for further in list(self.held):
                        self._leave(further)
                self.failure = error if (self._backoff.is_hopeless or self.steps.is_damaged) and not self.held else None
                self._wanted = anyio.Event()
                can_wait = False
                self._device.take_stock()
                self.announce()
                await anyio.sleep(self._backoff.seconds)
                if scope.cancel_called:
                    return
                # Where models share the worker, one that a request waits for goes first. The others take turns.
                turn = 0 if len(lane.users) == 1 else 1 + list(lane.users).index(self)
                with anyio.move_on_after(turn):
                    await self._wanted.wait()

    async def _hold_until_lost(self, lane: Lane, *, can_wait: bool) -> Error:
        """Load the steps in the lane's worker, wait for its death, and give the reason."""
        if lane not in self.held:
            files = descriptors(self.steps.files)
            worker = await self.steps.preparer.prepare(lane, self.request, files, can_wait=can_wait)
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.held[lane], self.failure = worker, None
            self._take_over(lane)
            self._device.take_stock()
            self.announce()
        worker, since = self.held[lane], time.monotonic()
        process = worker.process
        await process.gone.wait()
        self.held.pop(lane, None)
        # A request can crash a device that is sound. Other hardware is known to be so only once it has run some other.
        is_sound = self._device.has_worked(worker) or self._device.is_cpu
        was_running = process.has_job and not process.left_job_unread
        provoked = process.died_while_asked or (was_running and is_sound)
        self._backoff.died(time.monotonic() - since, has_worked=worker.has_worked, provoked=provoked)
        return DeviceLostError(process.exit_reason)

    def _take_over(self, lane: Lane) -> None:
        old = self._replaces.pop(lane, None)
        if old is None or old not in self._keepers:
            return
        if old is self.home:
            self.home, lane.is_home, old.is_home = lane, True, False
        self.stop_keeping(old)
        self.held.pop(old, None)
        self._draining.add(old)
        self.leave_drained()

    def _leave(self, lane: Lane) -> None:
        self.stop_keeping(lane)
        self.held.pop(lane, None)
        self._replaces.pop(lane, None)
        self._draining.discard(lane)
        worker = lane.worker.running
        if worker:
            self._device.release(worker, self.number, on_card=self.steps.footprint.on_card)
            worker.sizes_run = {step: sizes for step, sizes in worker.sizes_run.items() if step[0] != self.number}
        self._device.leave(self, lane)

    def _can_grow(self) -> bool:
        return self.steps.request is not None and self.count < self.most_workers and not self._seconds_until_it_may_grow
