"""Has a worker prepare some steps, and keeps what that has shown of them."""

import time
from collections.abc import Sequence

import anyio

from nnsched._errors import DeviceLostError, ResourceExhaustedError, duplicate
from nnsched._graph import Interface
from nnsched._os.descriptors import Descriptor
from nnsched._protocol import to_worker
from nnsched._supervision.device import DeviceFailedError, DeviceWorkers
from nnsched._supervision.lane import Lane
from nnsched._supervision.ownership import Ownership
from nnsched._supervision.worker import Worker


class Preparer:
    """For all the widths of one step set."""

    first_seconds = latest_seconds = 0.0  # that a load took, with the start of its worker
    device_memory: int | None = None
    # Of a whole model.
    interface: Interface | None = None
    streams: Sequence[Descriptor] = ()
    fruitless_stops = 0  # how often a job has been stopped in a worker that had yet to finish one

    def __init__(self, device: DeviceWorkers, ownership: Ownership) -> None:
        self._device, self._ownership = device, ownership

    async def prepare_first(self, lane: Lane, request: to_worker.Prepare, files: Sequence[Descriptor]) -> Worker:
        """For a compile."""
        can_wait = self._ownership.can_wait
        if failure := self._device.failure_for(self._ownership.programs):
            raise DeviceFailedError(duplicate(failure), self._device.name, list(request.steps))
        try:
            return await self.prepare(lane, request, files, can_wait=can_wait)
        except DeviceFailedError:
            # A worker may be killed for reasons of its own, so the model is blamed only the second time.
            if lane.worker.running:
                raise
        return await self.prepare(lane, request, files, can_wait=can_wait)

    async def prepare(
        self, lane: Lane, request: to_worker.Prepare, files: Sequence[Descriptor], *, can_wait: bool
    ) -> Worker:
        step, start, name = None, time.monotonic(), self._device.name
        try:
            worker = await lane.ready(can_wait=can_wait)
            await anyio.lowlevel.checkpoint_if_cancelled()
            with self._device.listener.errand(worker.process, can_wait=can_wait and lane.can_wait):
                call = worker.prepare(request, [*files, *self.streams])
                step = await call.failed_step()
                answer = await call.result(to_worker.Prepared)
            first = self.interface = self.interface or answer.interface
            if first and answer.interface and _edges(first) != _edges(answer.interface):
                raise DeviceLostError(f"device {name!r} has loaded it again, with other inputs or outputs")
        except (DeviceLostError, ResourceExhaustedError) as error:
            if step is None and isinstance(error, ResourceExhaustedError):  # no other device would fare better
                raise
            steps = list(request.steps) if step is None else [step]
            is_refusal = step is not None and isinstance(error, DeviceLostError)
            raise DeviceFailedError(error, name, steps, is_refusal=is_refusal) from None
        if not request.save:
            self.latest_seconds = time.monotonic() - start
            self.first_seconds = self.first_seconds or self.latest_seconds
            self.device_memory = None if request.is_source else answer.memory
        return worker


def _edges(interface: Interface) -> object:
    return interface.inputs, interface.outputs
