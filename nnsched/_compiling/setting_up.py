"""Settles which devices a model may use, and on what terms."""

import msgspec

from nnsched._compiling import samples
from nnsched._compiling.order import Order
from nnsched._compiling.sharing import Sharing
from nnsched._errors import (
    UnsupportedError,
)
from nnsched._graph import FORMAT_NAMES, Format
from nnsched._planning.setup import HOME_ENGINES, Inexact, Setup, is_home
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceWorkers


async def set_up(order: Order, summary: to_helper.Summary, sharing: Sharing) -> Setup:
    allowed, kind = sharing.facts(_usable(order, summary.format)), FORMAT_NAMES[summary.format]
    devices = {name: facts for name, facts in allowed.items() if summary.format in facts.description.formats}
    if not devices:
        advice = f"allow the driver {HOME_ENGINES[summary.format].driver!r}"
        raise UnsupportedError(f"{order.name}: no device takes {kind} models; tried {', '.join(allowed)}; {advice}")
    pins = await order.placement(summary.operations, list(allowed)) if order.placement else {}
    if others := set(pins.values()) - devices.keys():
        raise UnsupportedError(f"{order.name}: placement names {min(others)}, which takes no {kind} models")
    setup = Setup(
        devices=devices,
        pins=pins,
        options=order.options.prepare,
        batched=order.options.max_batch > 1,
        must_batch=order.options.must_batch,
        pad=order.options.pad,
        token=order.options.token,
        sample=list(map(samples.outline, order.options.samples)),
        format=summary.format,
    )
    if not any(map(setup.is_home, devices)):
        if not order.are_devices_named:
            home, rest = HOME_ENGINES[summary.format].name, ", ".join(devices)
            raise UnsupportedError(f"{order.name}: {home} did not start; to use {rest} instead, name it in devices")
        return msgspec.structs.replace(setup, inexact=Inexact.FREELY)
    # No list of the ways in which an engine differs is ever whole. So on the CPU, where there is little to gain,
    # it is for the caller to take that risk.
    named = devices if order.are_devices_named else pins.values()
    guests = [name for name, facts in devices.items() if name in named or facts.description.type != "cpu"]
    return msgspec.structs.replace(setup, guests=[name for name in guests if not setup.is_exact(name)])


def _usable(order: Order, format: Format) -> list[DeviceWorkers]:
    """Devices that are offline are left out, unless they were asked for, or no home engine would then be left."""
    online = [device for device in order.devices if not device.failure_for(order.ownership.programs)]
    homes = [device for device in order.devices if is_home(device.config, device.description, format)]
    if order.options.devices is not None or not online:
        return order.devices
    needed = [] if any(device in online for device in homes) else homes
    return [device for device in order.devices if device in online or device in needed]
