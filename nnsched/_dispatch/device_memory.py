"""Values in a device's own memory."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._errors import DeviceLostError
from nnsched._graph import ValueInfo
from nnsched._loop import in_thread
from nnsched._memory import values
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Held, Value
from nnsched._os.descriptors import Memfd, read_whole, write_whole
from nnsched._protocol import messages, to_worker
from nnsched._protocol.client import DeviceValue
from nnsched._supervision.process import Errands
from nnsched._supervision.worker import Worker

_numbers = itertools.count()


class Resident(DeviceValue):
    """A value in a worker's device memory. It is written once, and freed when the last reference here goes.

    `capacity` has its dtype, and the largest shape that it can hold.
    """

    def __init__(self, worker: Worker, capacity: ValueInfo) -> None:
        self.worker, self.capacity, self.home = worker, capacity, (worker.device, worker.lane)
        self.handle = Held(next(_numbers))
        self._copy: Value | None = None  # in shared memory, for other devices
        worker.drop_with(self, self.handle.buffer)

    @property
    def is_lost(self) -> bool:
        return self.worker.process.is_doomed

    @property
    def is_gone_for_good(self) -> bool:
        return self.is_lost and self._copy is None

    def read(self) -> Any:
        return self.shared().read()

    def shared(self) -> Value:
        if self._copy is None:
            raise DeviceLostError(f"a device buffer was lost with its worker: {self.worker.process.exit_reason}")
        return self._copy

    async def upload(self, array: NDArray[Any] | None, errands: Errands) -> bool:
        """Allocate it, and fill it from any `array`, which must be contiguous. Says whether there was the memory."""
        files = []
        if array is not None:
            self.shape = array.shape
            files.append(Memfd("buffer"))
            await in_thread(write_whole, files[0].fileno(), array.reshape(-1).view(np.uint8))
        request = to_worker.Upload(self.handle.buffer, self.capacity, None if array is None else array.shape)
        with errands.errand(self.worker.process, can_wait=False):
            return (await self.worker.process.call(request, files).result(messages.Found)).found

    async def download(self, allocator: Allocator, errands: Errands) -> Value:
        if self._copy is None:
            value, file = values.empty(self.shape, self.capacity.dtype, allocator), Memfd("buffer")
            with errands.errand(self.worker.process, can_wait=False):
                await self.worker.process.call(to_worker.Download(self.handle.buffer), [file]).result(messages.Ok)
            await in_thread(read_whole, file.fileno(), value.read().reshape(-1).view(np.uint8))
            self._copy = value
        return self._copy
