"""Settles which devices a model may use, and on what terms."""

import msgspec

from nnsched._compiling import samples
from nnsched._compiling.device_resources import DeviceResources
from nnsched._compiling.order import Order
from nnsched._errors import (
    UnsupportedError,
)
from nnsched._graph import FORMAT_NAMES, Format, WholeFormat
from nnsched._planning import whole
from nnsched._planning.setup import HOME_ENGINES, Inexact, Setup, declared, is_home
from nnsched._protocol import to_helper
from nnsched._supervision.device import DeviceWorkers


async def set_up(order: Order, summary: to_helper.Summary, resources: DeviceResources) -> Setup:
    if isinstance(summary.format, WholeFormat):
        return await _set_up_whole(order, summary.format, summary.driver, resources)
    allowed, kind = resources.facts(_usable(order, summary.format)), FORMAT_NAMES[summary.format]
    devices = {name: facts for name, facts in allowed.items() if summary.format in facts.description.formats}
    if not devices:
        advice = f"allow the driver {HOME_ENGINES[summary.format].driver!r}"
        raise UnsupportedError(f"{order.name}: no device takes {kind} models; tried {', '.join(allowed)}; {advice}")
    pins = await order.placement(summary.operations, list(allowed)) if order.placement else {}
    others = set(pins.values()) - devices.keys()
    if others:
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


async def _set_up_whole(order: Order, format: WholeFormat, driver: str | None, resources: DeviceResources) -> Setup:
    subject, allowed = f"{order.source.where}: it is {format.title}", resources.facts(_usable(order, format))
    formats = {name: its for name, facts in allowed.items() if (its := declared(facts.description, format))}
    if not formats:
        advice = f"the driver {driver!r}" if driver else f"a device whose formats have {format.name!r}"
        raise UnsupportedError(f"{subject}, which no device takes; tried {', '.join(allowed)}; allow {advice}")
    formats = {name: its for name, its in formats.items() if order.options.may_run_code or not its.runs_code}
    if not formats:
        raise UnsupportedError(f"{subject}, which runs code; a server takes that only with --allow-code")
    pins = await order.placement([whole.operation_of(format)], list(allowed)) if order.placement else {}
    others = set(pins.values()) - formats.keys()
    if others:
        raise UnsupportedError(f"{subject}, and placement names {min(others)}, which does not take that")
    options = order.options
    names = whole.candidates({name: allowed[name] for name in formats}, format, options.prepare)
    names = list(dict.fromkeys([*pins.values(), *names]))
    return Setup(
        devices={name: allowed[name] for name in names if formats[name] == formats[names[0]]},
        pins=pins,
        options=options.prepare,
        batched=options.max_batch > 1,
        must_batch=options.must_batch,
        token=None,
        sample=[],
        format=formats[names[0]],
        inexact=Inexact.FREELY,
    )


def _usable(order: Order, format: Format | WholeFormat) -> list[DeviceWorkers]:
    """Devices that are offline are left out, unless they were asked for, or no home engine would then be left."""
    online = [device for device in order.devices if not device.failure_for(order.ownership.programs)]
    homes = [device for device in order.devices if is_home(device.config, device.description, format)]
    if order.options.devices is not None or not online:
        return order.devices
    needed = [] if any(device in online for device in homes) else homes
    return [device for device in order.devices if device in online or device in needed]
