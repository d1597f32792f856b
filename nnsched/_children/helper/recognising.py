"""Asks drivers whether a file is in one of their own formats."""

import contextlib
from collections.abc import Iterator, Sequence

from nnsched._children.adapter import driver_class
from nnsched._graph import WholeFormat
from nnsched._os.descriptors import reading
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol.to_helper import Summary
from nnsched.driver import installed_drivers


def recognise(fd: int, devices: Sequence[DeviceConfig]) -> Summary | None:
    """The other installed drivers are asked too, so that an error can say which one to allow."""
    for config in _to_ask(devices):
        # A driver may lack its engine, or stumble over a file that is none of its business.
        with contextlib.suppress(Exception), reading(fd) as file:
            format = driver_class(config).recognise(file)
            if isinstance(format, WholeFormat):
                return Summary(format, [], [], config.driver)
    return None


def _to_ask(devices: Sequence[DeviceConfig]) -> Iterator[DeviceConfig]:
    yield from devices
    asked = {config.driver for config in devices}
    yield from (DeviceConfig(name, name, {}) for name in installed_drivers() if name not in asked)
