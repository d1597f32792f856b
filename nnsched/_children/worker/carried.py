"""In a worker: leaves a stream's values in its device's memory, so that the next request need not upload them.

Shared memory gets a copy of each, by which a state outlives this worker. So any of them may be forgotten at any time.
Only those of the latest few streams are kept, and only until the worker is idle.
"""

import math
from typing import Any

from nnsched._children.adapter import AdaptedDriver
from nnsched._children.worker.step import AdaptedStep
from nnsched._graph import ValueInfo
from nnsched._protocol import to_worker
from nnsched.driver import Buffer

_MOST_STREAMS = 8
_LEAST_ELEMENTS = 1 << 16


class Carried:
    def __init__(self, driver: AdaptedDriver) -> None:
        self._driver = driver
        # By the job that wrote them, and the input that they are for.
        self._left: dict[int, dict[str, Buffer]] = {}

    def substitute(self, job: to_worker.Run, step: AdaptedStep, inputs: list[Any], offers: list[Any]) -> None:
        """Put buffers among the inputs and the offers."""
        earlier = {
            number: self._left.pop(number, {}) for number in {each.job for each in job.carry if each.job is not None}
        }
        for each in job.carry:
            info = step.inputs[each.input]
            if each.job is not None:
                inputs[each.input] = earlier[each.job].get(info.name, inputs[each.input])
            # With room for one that grows.
            shape = info.fixed_shape or (max(2 * math.prod(inputs[each.input].shape), _LEAST_ELEMENTS),)
            buffer = self._driver.allocate(ValueInfo("", info.dtype, shape))
            if buffer is not None:
                offers[each.output] = buffer

    def keep(self, job: to_worker.Run, step: AdaptedStep, results: list[Any], offers: list[Any]) -> None:
        """Take the buffers out of the results and the offers."""
        left = self._left[job.job] = {}
        for each in job.carry:
            offer, offers[each.output] = offers[each.output], None
            if results[each.output] is offer and hasattr(offer, "read"):
                left[step.inputs[each.input].name], results[each.output] = offer, offer.read()
        for oldest in list(self._left)[:-_MOST_STREAMS]:
            self._left.pop(oldest, None)

    def clear(self) -> None:
        """From any thread."""
        self._left.clear()
