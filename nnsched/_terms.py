"""What a request asks of the scheduler."""

import math

import msgspec

from nnsched._options import Priority


class Terms(msgspec.Struct):
    """Moments are on `time.monotonic()`, and the rest are seconds."""

    submitted: float
    priority: Priority
    deadline: float
    label: str | None = None
    after_fence: float = math.inf
    loop_timeout: float = math.inf
    is_deadline_fixed: bool = False  # it was given as a moment, rather than as a timeout
    held_up: float = 0.0  # the time that it waited for the event loop, or for a place in the queue, before it was sent
