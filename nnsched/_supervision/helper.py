"""The helper processes as the event loop sees them. Each works on one model at a time, and ends when it is idle."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Iterable, Sequence

import anyio

from nnsched._errors import DeviceLostError, Error
from nnsched._loop import LateScope, Tasks
from nnsched._os.descriptors import HasDescriptor
from nnsched._protocol import messages, questions, to_helper
from nnsched._supervision.device import DeviceFailedError, DeviceWorkers
from nnsched._supervision.on_demand import OnDemand
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.process import Errands, Expected, Process
from nnsched._supervision.spawner import Spawner

_SECONDS_IT_STAYS = 2  # starting one takes longer than most models do


class HelperLostError(Error):
    """The helper process died, outside any driver."""


class Helper:
    _process: Process
    _where: str
    _ownership: Ownership

    def __init__(self, spawner: Spawner, errands: Errands, tasks: Tasks) -> None:
        self.seconds_idle = 0
        self._spawner, self._errands, self._tasks = spawner, errands, tasks
        self._devices: dict[str, DeviceWorkers] = {}
        self._passing_on = LateScope()
        self._source = OnDemand(self._start, tasks)
        self._configured: set[str] = set()
        self._asking: str | None = None  # the device whose driver it is in
        self._is_dismissed = False

    async def begin(self, where: str, devices: Iterable[DeviceWorkers], ownership: Ownership) -> None:
        """Start on a model. `where` names it at the start of each error."""
        self._process, self._where, self._asking = await self._source.get(), where, None
        self._devices, self._ownership = {device.name: device for device in devices}, ownership
        for device in self._devices.values():
            if device.name not in self._configured and not device.is_asked_in_a_worker:
                self._process.call(device.config, device.files)
                self._configured.add(device.name)

    async def ask(self, request: to_helper.Request, expected: type[Expected], *files: HasDescriptor) -> Expected:
        process, where = self._process, self._where
        try:
            with self._errands.errand(process, can_wait=self._ownership.can_wait):
                return await process.call(request, files).result(expected)
        except Error as error:
            if not isinstance(error, DeviceLostError) or not process.gone.is_set():
                raise type(error)(f"{where}: {error}") from None
            if self._asking:
                cause = DeviceLostError(f"{where}: while device {self._asking!r} was asked about it, {error}")
                raise DeviceFailedError(cause, self._asking) from None
            raise HelperLostError(f"{where}: while working on it, {error}") from None
        except anyio.get_cancelled_exc_class():
            # Nothing else can interrupt a parser or an engine, and the next compile should not wait for it.
            process.kill()
            raise
        finally:
            self._passing_on.cancel()

    def end(self) -> None:
        self.seconds_idle = 0
        process = self._source.running
        if process:
            process.call(to_helper.Forget())

    def dismiss(self) -> None:
        self._is_dismissed = True
        process = self._source.running
        if process:
            process.kill()

    async def _start(self) -> Process:
        self._configured.clear()
        process = await self._spawner.spawn_helper(self._note)
        if self._is_dismissed:
            process.kill()
        return process

    def _note(self, report: to_helper.Asking | questions.Consult) -> None:
        if isinstance(report, to_helper.Asking):
            self._asking = report.device
        elif self._asking:
            self._passing_on, files = LateScope(), self._process.files_of_job_message()
            self._tasks.start(functools.partial(self._pass_on, self._devices[self._asking], files, self._passing_on))

    async def _pass_on(self, device: DeviceWorkers, files: Sequence[HasDescriptor], scope: LateScope) -> None:
        """Take the helper's question to a worker, for a device that the helper may not open itself."""
        process = self._process
        process.set_patience(math.inf)  # it is the worker that might hang
        with scope.open():
            try:
                answer: messages.Message = await device.consult(files, self._ownership)
            except Error as error:
                answer = messages.Failure.of(error, DeviceLostError)
            process.set_patience()
            process.tell_between_jobs(answer)


class Helpers:
    def __init__(self, *, spawner: Spawner, errands: Errands, tasks: Tasks) -> None:
        self._spawner, self._errands, self._tasks = spawner, errands, tasks
        self._idle: list[Helper] = []

    @contextlib.asynccontextmanager
    async def turn(
        self, where: str, devices: Iterable[DeviceWorkers], ownership: Ownership, *, is_urgent: bool
    ) -> AsyncIterator[Helper]:
        """For work on one model. If that `is_urgent`, it waits for no compile."""
        async with ownership.owner.urgent_helpers if is_urgent else ownership.owner.helpers:
            helper = self._idle.pop() if self._idle else Helper(self._spawner, self._errands, self._tasks)
            try:
                await helper.begin(where, devices, ownership)
                yield helper
            finally:
                helper.end()
                self._idle.append(helper)

    def tidy(self) -> None:
        """To be called once a second."""
        for helper in list(self._idle):
            helper.seconds_idle += 1
            if helper.seconds_idle >= _SECONDS_IT_STAYS:
                self._idle.remove(helper)
                helper.dismiss()
