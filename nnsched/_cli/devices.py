"""The option --device, which several commands have."""

import json
from typing import Annotated

import typer

from nnsched._api.device import Device
from nnsched._errors import InvalidRequestError

_HELP = 'A driver, module:Class, or JSON such as {"driver": "onnxruntime", "name": "cpu"}; repeat it. Default: all.'
Devices = Annotated[list[str] | None, typer.Option("--device", help=_HELP)]


def devices_named(texts: list[str] | None) -> list[Device] | None:
    return list(map(_device, texts)) if texts else None


def _device(text: str) -> Device:
    if not text.lstrip().startswith("{"):
        return Device(text.strip())
    try:
        return Device(**json.loads(text))
    except (json.JSONDecodeError, TypeError) as error:
        raise InvalidRequestError(f'--device is {text}; expected JSON with a "driver": {error}') from None
