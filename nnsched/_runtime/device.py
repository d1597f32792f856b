"""Devices as the caller names them, and as the runtime describes them."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from nnsched import _wire
from nnsched._errors import InvalidRequestError
from nnsched._options import Level
from nnsched._runtime.fence import Fence
from nnsched._workers import messages
from nnsched._workers.host import Host
from nnsched._workers.spawner import Spawner
from nnsched.driver import Capabilities


class Device:
    """A driver with its options. `name` defaults to the driver's, and `cores` to all that the process may use."""

    def __init__(
        self, driver: str, *, name: str | None = None, cores: Iterable[int] | None = None, **options: Any
    ) -> None:
        self.driver = driver
        self.name = driver if name is None else name
        self.options = options
        if not isinstance(driver, str) or not isinstance(self.name, str) or not self.name:
            raise InvalidRequestError(f"a device's driver and name are strings, not {driver!r} and {self.name!r}")
        allowed = os.sched_getaffinity(0)
        wanted = set(cores) if isinstance(cores, Iterable) else set()
        if cores is not None and not (wanted and wanted <= allowed):
            raise InvalidRequestError(f"device {self.name!r} has cores={cores!r}; expected some of {sorted(allowed)}")
        self.cores = tuple(sorted(map(int, wanted))) or None

    def __repr__(self) -> str:
        return f"Device({self.driver!r}, name={self.name!r})"


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """A snapshot of one device."""

    driver: str
    version: str
    type: str
    level: Level
    capabilities: Capabilities
    extensions: tuple[str, ...]
    opsets: dict[str, int]
    formats: tuple[str, ...]
    status: Literal["available", "restarting", "offline"]
    pids: tuple[int, ...]


def configure(device: Device) -> tuple[messages.Configure, list[Fence]]:
    """The message that sets a device up. A fence among the options reaches the driver as a descriptor."""
    fences = {key: value for key, value in device.options.items() if isinstance(value, Fence)}
    options = {}
    for key in device.options.keys() - fences.keys():
        value = device.options[key]
        try:
            options[key] = msgspec.msgpack.decode(
                _wire.encode(os.fspath(value) if hasattr(value, "__fspath__") else value)
            )
        except (TypeError, OverflowError) as error:
            raise InvalidRequestError(f"option {key} of device {device.name!r}: {error}") from None
    return messages.Configure(device.name, device.driver, options, tuple(fences), device.cores), list(fences.values())


async def discover(spawner: Spawner) -> list[messages.Configure]:
    """The default devices."""
    finder = await spawner.spawn("finder", "the process that looks for devices")
    found = await finder.call(messages.Discover()).result(messages.Discovered)
    finder.kill()
    return found.devices


def inspect(host: Host) -> DeviceInfo:
    pids = tuple(worker.process.pid for worker in host.workers)
    return DeviceInfo(
        driver=host.config.driver,
        status="offline" if host.failure else "available" if pids else "restarting",
        pids=pids,
        **msgspec.structs.asdict(host.description),
    )
