"""One worker as the event loop sees it."""

import functools
import math
import weakref
from collections.abc import Iterable, Sequence

from nnsched._graph import FUNCTION
from nnsched._loop import Loop
from nnsched._memory.pool import Segment
from nnsched._os.descriptors import Descriptor
from nnsched._protocol import to_worker
from nnsched._supervision.process import Call, Process

# Seconds of processor time. A job that has had less since it was aborted is not being slow to stop.
_SIGN_OF_LIFE = 0.1
# The next job pays for new pages, which can take longer than the job itself. So a model in steady use keeps them, and
# one with deadlines does for longer.
_SECONDS_UNTIL_TRIMMED, _SECONDS_UNTIL_TRIMMED_AFTER_A_DEADLINE = 4, 60
# Seconds. A function may well wait for a subprocess or a network. If it has a deadline, that says for how long.
_FUNCTION_PATIENCE = 60


class Worker:
    """Sends a worker its jobs, and each segment once."""

    def __init__(self, process: Process, *, device: str, lane: int, can_abort: bool, loop: Loop) -> None:
        self.process, self.device, self.lane = process, device, lane
        self.has_worked = False
        self.buffers = 0  # how many device buffers in it are still referred to
        self.sizes_run: dict[tuple[int, int], tuple[int, int]] = {}  # see `Build`
        self._can_abort, self._loop = can_abort, loop
        self._mapped: dict[int, weakref.finalize[..., Segment]] = {}
        self._cpu_at_last_look = 0.0
        self._had_deadline = False  # its latest job
        self._has_function = False

    @property
    def is_doomed(self) -> bool:
        return self.process.is_doomed

    def prepare(self, request: to_worker.Prepare, files: Sequence[Descriptor]) -> Call:
        call = self.process.call(request, files)
        if request.takes_turn:
            self.process.tell_between_jobs(to_worker.TakeTurn())
        self._has_function |= request.whole is not None and request.whole.format.name == FUNCTION.name
        return call

    def run(self, request: to_worker.Run | to_worker.Store, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if segment.id not in self._mapped:
                self._map(segment)
        if isinstance(request, to_worker.Run):
            self._had_deadline = request.deadline < math.inf
        self.process.start_job(request)

    def drop_outputs(self) -> None:
        """Have it drop the outputs that it has kept for want of a slot."""
        self.process.tell_between_jobs(to_worker.Store({}))

    def tidy(self) -> None:
        """To be called once a second."""
        if self._has_function:
            self.process.patience = math.inf if self._had_deadline and self.process.has_job else _FUNCTION_PATIENCE
        due = _SECONDS_UNTIL_TRIMMED_AFTER_A_DEADLINE if self._had_deadline else _SECONDS_UNTIL_TRIMMED
        if self.process.seconds_idle == due:
            self.process.tell_between_jobs(to_worker.Trim())

    def abort(self, job: int, *, is_displaced: bool) -> None:
        self.has_worked_since_last_look()  # only to start the count, which `kill_for_overrunning` reads
        self.process.tell(to_worker.Abort(job, is_displaced))

    def has_worked_since_last_look(self) -> bool:
        before, self._cpu_at_last_look = self._cpu_at_last_look, self.process.cpu_seconds()
        return self._cpu_at_last_look - before >= _SIGN_OF_LIFE

    def kill_for_overrunning(self) -> bool:
        """Its aborted job has not stopped. Gives whether it had hung, rather than being slow."""
        process = self.process
        has_hung = self._can_abort and not self.has_worked_since_last_look() and not process.is_doomed
        process.kill("hung, and was killed" if has_hung else "was killed, as an aborted job would not stop")
        return has_hung

    def drop_with(self, owner: object, buffer: int) -> None:
        """Have the worker free a buffer when `owner` goes."""
        self.buffers += 1
        weakref.finalize(owner, self._loop.call_soon, functools.partial(self._drop, buffer)).atexit = False

    def _drop(self, buffer: int) -> None:
        self.buffers -= 1
        self.process.tell(to_worker.Drop(buffer))

    def forget_segments(self) -> None:
        while self._mapped:
            self._mapped.popitem()[1].detach()

    def _map(self, segment: Segment) -> None:
        number = segment.id
        self.process.tell_between_jobs(to_worker.Map(number, segment.writable), [segment])
        self._mapped[number] = weakref.finalize(segment, self._loop.call_soon, lambda: self._unmap(number))
        self._mapped[number].atexit = False

    def _unmap(self, number: int) -> None:
        if self._mapped.pop(number, None):
            self.process.tell_between_jobs(to_worker.Unmap(number))
