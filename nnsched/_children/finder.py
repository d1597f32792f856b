"""A short-lived process that asks one driver for its devices, and has them describe themselves."""

import contextlib
import inspect
import os
import sys

from nnsched._children.adapter import AdaptedDriver
from nnsched._errors import DeviceLostError
from nnsched._planning import tokens
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import messages, to_worker
from nnsched._protocol.channel import BlockingEnd
from nnsched.driver import find_driver


def serve(control_fd: int) -> None:
    control = BlockingEnd(control_fd, messages.Discover | DeviceConfig)
    for request in control:
        control.send(_describe(request, control) if isinstance(request, DeviceConfig) else _discover(request.driver))


def _discover(driver: str) -> messages.Message:
    try:
        found = find_driver(driver).discover()
        return messages.Discovered([DeviceConfig(name, driver, dict(options)) for name, options in found.items()])
    except Exception as error:
        return messages.Failure.of(error, DeviceLostError)


def _describe(config: DeviceConfig, control: BlockingEnd) -> messages.Message:
    try:
        driver = AdaptedDriver(config, [control.descriptors.popleft() for _ in config.descriptor_options])
        driver.check_available()
    except Exception as error:
        return messages.Failure.of(error, DeviceLostError, f"device {config.name!r} cannot start: ")
    return to_worker.Described(driver.description, _revision() if config.code else b"")


def _revision() -> bytes:
    """Changes with any file that has been imported. Nobody raises the version of a driver that is being written."""
    stamps = set()
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, OSError, TypeError):
            file = inspect.getattr_static(module, "__file__")  # any other look would load a lazy module
            status = os.stat(file)
            stamps.add((os.fsencode(file), status.st_size, status.st_mtime_ns))
    return tokens.digest(sorted(stamps))
