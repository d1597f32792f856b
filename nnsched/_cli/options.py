"""The options that several commands have."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnsched._cli import execute
from nnsched._errors import InvalidRequestError
from nnsched._text import printable_json

if TYPE_CHECKING:
    from nnsched._api.device import Device

Devices = Annotated[
    list[str] | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="A device to use; repeat it for each. Give a driver's name, module:Class for a driver that is not "
        'installed, or JSON with its options, such as {"driver": "torch", "target": "cuda"}. '
        "Default: all that the installed drivers find.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
ServerSocket = Annotated[Path | None, typer.Option("--socket", metavar="PATH", help=execute.HELP["socket"])]


def devices_named(texts: list[str] | None) -> "list[Device] | None":
    """The values of --device."""
    return [_device(text) for text in texts] if texts else None


def _device(text: str) -> "Device":
    from nnsched._api.device import Device

    if not text.lstrip().startswith("{"):
        return Device(text.strip())
    try:
        return Device(**json.loads(text))
    except (json.JSONDecodeError, TypeError) as error:
        raise InvalidRequestError(f'--device is {text}; expected JSON with a "driver": {error}') from None


def print_json(document: object) -> None:
    """For --json."""
    import msgspec

    print(printable_json(msgspec.json.format(msgspec.json.encode(document).decode())))
