"""Devices as the caller names them."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import msgspec

from nnsched import _code, _wire
from nnsched._api.fence import Fence
from nnsched._api.gate import Gate
from nnsched._connection import DeviceConfig
from nnsched._errors import InvalidRequestError
from nnsched._os import machine
from nnsched.driver import Driver, _check_driver


class Device:
    """A driver with its options, for a runtime's list of devices.

    Args:
        driver: The name of an installed driver, a subclass of `nnsched.driver.Driver`, or "module:Class".
        name: What the device is called. The default is the driver's name, which for a class `AcmeDriver` is "acme".
        cores: The numbers of the cores that its workers may run on. The default is all that the process may use.
        **options: The driver's own options. They must be plain data or paths. A `Fence` or a `Gate` reaches the driver
            as a file descriptor.
    """

    def __init__(
        self,
        driver: str | type[Driver],
        *,
        name: str | None = None,
        cores: Iterable[int] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(driver, str):
            _check_driver(driver, repr(driver))
        self.driver = driver
        self.name = _default_name(_title(driver)) if name is None else name
        self.options = options
        if not isinstance(self.name, str) or not self.name:
            raise InvalidRequestError(
                f"a device of driver {_title(driver)!r} has the name {self.name!r}; expected a word"
            )
        allowed = machine.allowed_cores()
        wanted = set(cores) if isinstance(cores, Iterable) else set()
        if cores is not None and not (wanted and wanted <= allowed):
            raise InvalidRequestError(f"device {self.name!r} has cores={cores!r}; expected some of {sorted(allowed)}")
        self.cores = tuple(sorted(map(int, wanted))) or None

    def __repr__(self) -> str:
        return f"Device({_title(self.driver)!r}, name={self.name!r})"


def _title(driver: str | type[Driver]) -> str:
    return driver if isinstance(driver, str) else f"{driver.__module__}:{driver.__qualname__}"


def _default_name(title: str) -> str:
    if ":" not in title:
        return title
    name = title.partition(":")[2].rpartition(".")[2].lower()
    return name.removesuffix("driver").strip("_") or name or title


def _code_of(driver: str | type[Driver]) -> bytes:
    if isinstance(driver, str) and ":" not in driver:
        return b""
    thing = _code.named(driver) if isinstance(driver, str) else driver
    try:
        return _code.dumps(thing)
    except Exception as error:
        raise InvalidRequestError(
            f"driver {_title(driver)!r} cannot be sent to a worker: {error}; make such things in its __init__, or put "
            "the class in a module that can be imported"
        ) from error


def configure(device: Device) -> tuple[DeviceConfig, list[Fence | Gate]]:
    """A fence or a gate among the options reaches the driver as a descriptor."""
    fences = {key: value for key, value in device.options.items() if isinstance(value, Fence | Gate)}
    options = {}
    for key in device.options.keys() - fences.keys():
        value = device.options[key]
        try:
            options[key] = msgspec.msgpack.decode(_wire.encode(_plain(value)))
        except (TypeError, OverflowError) as error:
            raise InvalidRequestError(f"option {key} of device {device.name!r}: {error}") from None
    config = DeviceConfig(
        name=device.name,
        driver=_title(device.driver),
        options=options,
        descriptor_options=tuple(fences),
        cores=device.cores,
        code=_code_of(device.driver),
    )
    return config, list(fences.values())


def _plain(value: object) -> object:
    """Paths become strings, and the enumerations of an engine's C++ become their numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "__members__") and isinstance(value, SupportsIndex):
        return operator.index(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def named_once(given: Iterable[str | Device]) -> list[Device]:
    listed = [given] if isinstance(given, str | Device | type) else given
    devices = [device if isinstance(device, Device) else Device(device) for device in listed]
    names = [device.name for device in devices]
    if not names or len(set(names)) < len(names):
        raise InvalidRequestError(f"the devices are named {names}; expected at least one, each with its own name=")
    return devices
