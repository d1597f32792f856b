"""A hold for simulated devices that, unlike a fence, can be shut again."""

import contextlib
import os

from nnsched._errors import ResourceExhaustedError
from nnsched._os import eventfd
from nnsched._os.descriptors import Descriptor


class Gate:
    """Holds up a simulated device, for tests. Pass it as `Device("simulated", hold=gate)`.

    While it is shut, each job on that device starts and then waits. A new gate is shut. Unlike a `Fence`, which can
    also be a `hold`, it can be shut again. Any thread may use it.
    """

    def __init__(self) -> None:
        try:
            self._descriptor = Descriptor(eventfd.create())
        except OSError as error:
            raise ResourceExhaustedError(f"cannot make a descriptor for a gate: {error}") from None

    def open(self) -> None:
        """Let through the jobs that wait, and all later ones."""
        os.eventfd_write(self.fileno(), 1)

    def shut(self) -> None:
        """Hold every job that has not passed yet. To be sure that one has, await it first."""
        with contextlib.suppress(BlockingIOError):  # it is shut already
            os.eventfd_read(self.fileno())

    def fileno(self) -> int:
        """The descriptor that a driver gets for it, which is readable while it is open. Poll it, but do not read it."""
        return self._descriptor.fileno()

    def __repr__(self) -> str:
        return "<Gate shut>" if eventfd.state(self.fileno()) == "pending" else "<Gate open>"
