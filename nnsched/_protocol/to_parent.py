"""What a parent is asked, and what it answers. A parent is a process that others are forked from."""

from typing import Literal

from nnsched._planning.setup import DeviceConfig
from nnsched._protocol.messages import Failure, Found, Message

ChildKind = Literal["finder", "helper", "parent", "worker"]


class Preload(Message, frozen=True):
    """Import a device's driver and its engine. `Found` says whether the process is still safe to fork."""

    device: DeviceConfig


class Fork(Message, frozen=True):
    kind: ChildKind


class Forked(Message, frozen=True):
    """Descriptors: the child's control channel, job channel and output, and its pidfd."""

    pid: int


class Reap(Message, frozen=True):
    """Until then its number is not reused. It is killed if it has not ended."""

    pid: int


class Reaped(Message, frozen=True):
    """`status` is negative for a signal."""

    status: int


Request = Preload | Fork | Reap
Reply = Failure | Found | Forked | Reaped
