"""The command that lists devices."""

from nnsched._cli.options import Devices, Json, devices_named, print_json
from nnsched._text import format_table


def devices(device: Devices = None, as_json: Json = False) -> None:
    """List the devices that models can run on.

    It starts each device, and shows its type, the formats that it takes, its level of operations, whether it works,
    and its engine's version.
    """
    import msgspec

    from nnsched._api.blocking import BlockingRuntime

    with BlockingRuntime(devices_named(device)) as runtime:
        found = runtime.devices
    if as_json:
        print_json({"devices": [{"name": name, **msgspec.to_builtins(info)} for name, info in found.items()]})
        return
    rows = [
        (name, info.type, ", ".join(info.formats), info.level.name, info.status, info.version)
        for name, info in found.items()
    ]
    print(format_table([("device", "type", "formats", "level", "status", "version"), *rows]))
