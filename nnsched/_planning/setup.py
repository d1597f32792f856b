"""All that a plan depends on, besides the model."""

import enum
from collections.abc import Container
from typing import Any, NamedTuple, Self

import msgspec

from nnsched._graph import Format, Shape, WholeFormat
from nnsched._planning.padding import Filler
from nnsched.driver import Description, PrepareOptions


class DeviceConfig(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A driver and its options. Sent to a child, it has one descriptor with it for each of `descriptor_options`.

    A driver that is not installed is named "module:Class", so it cannot pass for one that is. It comes as `code`, and
    `revision` stands for the files that it imports. Both are part of the names of cached things.
    """

    name: str
    driver: str
    options: dict[str, Any]
    descriptor_options: tuple[str, ...] = ()
    cores: tuple[int, ...] | None = None
    code: bytes = b""
    revision: bytes = b""


class DeviceFacts(msgspec.Struct, frozen=True):
    """`cores` is how many it may use at once, and `rivals` are the other devices that share them, or its card."""

    config: DeviceConfig
    description: Description
    cores: int
    rivals: list[str]


class HomeEngine(NamedTuple):
    """The engine whose results count as right for a format, on the CPU. With other `options`, its driver is another."""

    name: str
    driver: str
    options: dict[str, str] = {}  # noqa: RUF012


_ONNX_RUNTIME = HomeEngine("ONNX Runtime", "onnxruntime", {"provider": "CPUExecutionProvider"})
HOME_ENGINES = {"onnx": _ONNX_RUNTIME, "ort": _ONNX_RUNTIME, "tflite": HomeEngine("LiteRT", "litert")}


def home_engine(format: Format | WholeFormat) -> HomeEngine:
    """A whole model has no other engine to differ from."""
    assert not isinstance(format, WholeFormat)
    return HOME_ENGINES[format]


def declared(description: Description, format: WholeFormat) -> WholeFormat | None:
    """The device's own definition of the format with that name, if it has one.

    Only this is trusted about `runs_code`: a program's copy may be false, and the cache's out of date.
    """
    whole = (each for each in description.formats if isinstance(each, WholeFormat))
    return next((each for each in whole if each.name == format.name), None)


def is_home(config: DeviceConfig, description: Description, format: Format | WholeFormat) -> bool:
    if isinstance(format, WholeFormat):
        return declared(description, format) is not None
    home = HOME_ENGINES[format]
    has_its_options = all(config.options.get(name, value) == value for name, value in home.options.items())
    return description.type == "cpu" and config.driver == home.driver and has_its_options


class Inexact(enum.Enum):
    """When an operation that is not pinned may go to a device that computes it otherwise than the home engine."""

    FREELY = enum.auto()  # the caller has left the home engine out
    AT_NEED = enum.auto()  # if no other device runs it
    AS_BEFORE = enum.auto()  # in a fallback: only if it was there already, as an error is better than a wrong result


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """The devices that a model may use, and on what terms.

    `pins` maps the indices of operations to the devices that the caller's `placement` gave them.

    `guests` are the devices with other engines that may get what the home engine can run, given evidence that they
    agree with it. Any other such device gets only what is pinned to it, or what the home engine lacks.

    A fallback has operations that are `barred` from devices, and leaves the others where they were `kept`. These go by
    their subgraph and their index. The home engine lacks those that it has `declined` to load.

    A replica is first cut like the plan that it copies, which `kept` describes. Then every step that can run on the
    device `moved_to` is moved there.
    """

    devices: dict[str, DeviceFacts]
    pins: dict[int, str]
    options: PrepareOptions
    batched: bool
    token: bytes | None
    sample: list[dict[str, Shape]]
    format: Format | WholeFormat
    must_batch: bool = True
    pad: dict[str, Filler] = {}
    barred: list[tuple[str, int, str]] = []
    kept: list[tuple[str, int, str]] = []
    inexact: Inexact = Inexact.AT_NEED
    guests: list[str] = []
    declined: list[tuple[str, int]] = []
    moved_to: str | None = None

    def is_home(self, device: str) -> bool:
        return is_home(self.devices[device].config, self.devices[device].description, self.format)

    def is_exact(self, device: str) -> bool:
        """Whether the home engine does its arithmetic, as it does for a simulated device that wraps it.

        Drivers cannot declare this. One that wraps or subclasses another would pass the claim on without meaning to.
        """
        config = self.devices[device].config
        wrapped = config.options.get("wraps", _ONNX_RUNTIME.driver) if config.driver == "simulated" else None
        return self.is_home(device) or wrapped == home_engine(self.format).driver

    def is_candidate(self, device: str) -> bool:
        """Whether the planner may give it an operation that the home engine can run."""
        return self.inexact is Inexact.FREELY or device in self.guests or self.is_exact(device)

    def contenders(self) -> list[str]:
        """The candidates that are not a last resort."""
        candidates = filter(self.is_candidate, self.devices)
        return [name for name in candidates if not self.devices[name].description.capabilities.is_last_resort]

    def without_guests(self, names: Container[str] | None = None) -> Self:
        """Without these guests, or without any. A setup with no guests gives the plan that is right by definition."""
        guests = [] if names is None else [name for name in self.guests if name not in names]
        dropped = set(self.guests).difference(guests)
        kept = [(subgraph, index, device) for subgraph, index, device in self.kept if device not in dropped]
        return msgspec.structs.replace(self, guests=guests, kept=kept)

    def favourite(self) -> str | None:
        """The home engine, if by declared cost it gets every operation that it supports, whatever the others do."""
        homes = [name for name in self.devices if self.is_home(name)]
        is_all_cpu = all(facts.description.type == "cpu" for facts in self.devices.values())
        return homes[0] if len(homes) == 1 and is_all_cpu and not (self.pins or self.barred or self.kept) else None

    def worth_measuring(self) -> list[str]:
        """Engines on the CPU are raced only on the caller's own inputs, so without a sample one stands for them all."""
        contenders = self.contenders()
        if self.sample:
            return contenders
        on_cpu = [name for name in contenders if self.devices[name].description.type == "cpu"]
        on_cpu.sort(key=lambda name: (not self.is_home(name), self.devices[name].description.capabilities.time))
        return [name for name in contenders if name not in on_cpu[1:]]
