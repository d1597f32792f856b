"""In a worker: the buffers in its device's own memory."""

import collections
import math
import threading

import numpy as np

from nnsched._arrays.odd_numbers import has_odd_numbers
from nnsched._children import contract
from nnsched._children.adapter import AdaptedDriver
from nnsched._errors import ResourceExhaustedError
from nnsched._graph import ValueInfo
from nnsched._os.descriptors import read_whole, write_whole
from nnsched._protocol import messages, to_worker
from nnsched.driver import Buffer

# Each write goes to a new buffer, so state that goes round would otherwise allocate on every run.
_SPARES = 8


class Buffers:
    def __init__(self, driver: AdaptedDriver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._held: dict[int, tuple[ValueInfo, Buffer]] = {}
        self._spare: collections.deque[tuple[ValueInfo, Buffer]] = collections.deque(maxlen=_SPARES)
        self.odd: set[int] = set()  # those that have been given NaN or infinity

    def __getitem__(self, number: int) -> Buffer:
        return self._held[number][1]

    def make(self, number: int, value: ValueInfo) -> Buffer:
        value = ValueInfo("", value.dtype, value.shape)
        with self._lock:
            found = next((place for place, (info, _) in enumerate(self._spare) if info == value), None)
            if found is not None:
                self._held[number] = self._spare[found]
                del self._spare[found]
        if found is None:
            buffer = self._driver.allocate(value)
            if buffer is None:
                raise ResourceExhaustedError(f"it has no memory for a buffer of shape {value.shape}")
            self._held[number] = value, buffer
        return self[number]

    def fill(self, number: int, result: "np.ndarray | Buffer") -> None:
        """Writes a result into a buffer, unless it is too large. The runtime then sees its shape, and reports that."""
        value, _ = self._held[number]
        if isinstance(result, np.ndarray) and result.size <= math.prod(value.fixed_shape or ()):
            self._write(number, result)

    def _write(self, number: int, array: np.ndarray) -> None:
        self[number].write(array)
        if has_odd_numbers(array):
            self.odd.add(number)

    def drop(self, number: int) -> None:
        with self._lock:
            self.odd.discard(number)
            entry = self._held.pop(number, None)
            if entry:
                self._spare.append(entry)

    def trim(self) -> None:
        with self._lock:
            self._spare.clear()

    def exchange(self, request: to_worker.Upload | to_worker.Download, descriptors: list[int]) -> to_worker.Reply:
        if isinstance(request, to_worker.Download):
            value, buffer = self._held[request.buffer]
            array = np.asarray(buffer.read())
            if (array.dtype, array.shape) != (value.dtype, tuple(buffer.shape)):
                raise contract.breach(f"read {array.dtype} of shape {array.shape} from a buffer that holds another")
            write_whole(descriptors[0], array.tobytes())
            return messages.Ok()
        try:
            self.make(request.buffer, request.value)
        except ResourceExhaustedError:
            return messages.Found(False)
        if request.shape is not None:
            data = np.empty(math.prod(request.shape) * request.value.dtype.itemsize, np.uint8)
            read_whole(descriptors[0], data)
            self._write(request.buffer, np.ndarray(request.shape, request.value.dtype, data))
        return messages.Found(True)
