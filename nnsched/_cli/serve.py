"""The command that starts the server."""

import grp
import logging
import os
import re
from pathlib import Path
from typing import Annotated

import anyio
import typer

from nnsched._api import arguments
from nnsched._api.settings import checked_settings
from nnsched._cli.devices import Devices, devices_named
from nnsched._errors import InvalidRequestError
from nnsched._os import process, sockets
from nnsched._serve.front import Address, Front, FrontOptions
from nnsched._serve.limits import Limits
from nnsched._serve.running import run_until_signalled
from nnsched._serve.server import Server
from nnsched._sizes import bytes_in

Socket = Annotated[
    Path | None, typer.Option("--socket", help="Default: NNSCHED_SOCKET, or one in the user's runtime folder.")
]
_ADDRESS = "[HOST:]PORT|unix:PATH"


def serve(
    socket: Socket = None,
    group: Annotated[str | None, typer.Option(help="A group whose members may connect too.")] = None,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Let programs open functions, and models whose loading runs code.")
    ] = False,
    device: Devices = None,
    model_memory: Annotated[
        str | None, typer.Option(help="All workers' memory, such as 2G. Default: three quarters of all.")
    ] = None,
    unload_after: Annotated[str, typer.Option(help="A model's idle time, such as 90s, 10m, or never.")] = "5m",
    program_memory: Annotated[
        str | None, typer.Option(help="Each program's shared memory, such as 512M. Default: half of all.")
    ] = None,
    program_models: Annotated[int, typer.Option(help="Each program's open models.")] = Limits.models,
    program_requests: Annotated[int, typer.Option(help="Each program's requests under way.")] = Limits.requests,
    min_share: Annotated[float, typer.Option(help="The part of the cores that starved work gets.")] = 0.05,
    cache_dir: Annotated[Path | None, typer.Option(help="Default: the user's cache folder.")] = None,
    models: Annotated[Path | None, typer.Option(help="A folder of model files, or a Triton repository.")] = None,
    http: Annotated[str | None, typer.Option(metavar=_ADDRESS, help="Serve those over HTTP.")] = None,
    grpc: Annotated[str | None, typer.Option(metavar=_ADDRESS, help="Serve those over gRPC.")] = None,
    token_file: Annotated[Path | None, typer.Option(help="Has the bearer token. Default: NNSCHED_TOKEN.")] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Listen beyond loopback with no token.")] = False,
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, as PEM.")] = None,
    body_limit: Annotated[str, typer.Option(help="The largest request, once it is unpacked.")] = "64M",
    shared_memory: Annotated[bool, typer.Option("--shared-memory", help="Let clients name files in /dev/shm.")] = False,
    model_control: Annotated[bool, typer.Option("--model-control", help="Let clients load and unload models.")] = False,
) -> None:
    """Schedule the models of all the programs that connect, until SIGTERM or Ctrl-C."""
    settings = checked_settings(
        devices_named(device),
        cache_dir=cache_dir or ...,
        min_share=min_share,
        model_memory=None if model_memory is None else bytes_in("--model-memory", model_memory),
        unload_after=_idle_seconds(unload_after),
    )
    limits = Limits(
        memory=settings.memory_limit if program_memory is None else bytes_in("--program-memory", program_memory),
        models=arguments.count("--program-models", program_models),
        requests=arguments.count("--program-requests", program_requests),
        may_run_code=allow_code,
    )
    path, members = sockets.named_path(socket) or sockets.default_path(), None if group is None else _group(group)
    front = None
    if models or http or grpc:
        if not (models and (http or grpc)):
            raise InvalidRequestError("--models goes with --http or --grpc, and they with it")
        if not os.path.isdir(models):
            raise InvalidRequestError(f"--models is {models}, which is no folder")
        if shared_memory and os.path.realpath(models) == os.path.realpath("/dev/shm"):
            raise InvalidRequestError("with --shared-memory, clients could write to the models in /dev/shm; move them")
        if bool(tls_cert) != bool(tls_key):
            raise InvalidRequestError("--tls-cert and --tls-key go together")
        options = FrontOptions(
            socket=os.fsencode(path),
            models=os.fsencode(models.absolute()),
            http=Address.parse("--http", http) if http else None,
            grpc=Address.parse("--grpc", grpc) if grpc else None,
            token=None if no_token and not token_file else _token(token_file),
            tls=(os.fsencode(tls_cert), os.fsencode(tls_key)) if tls_cert and tls_key else None,
            body_limit=bytes_in("--body-limit", body_limit),
            shared_memory=shared_memory,
            model_control=model_control,
            group=members,
        )
        for address in filter(None, (options.http, options.grpc)):
            if not (address.is_local or options.token or no_token):
                raise InvalidRequestError(f"other machines can reach {address}; give --token-file, or --no-token")
        front = Front(options)
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    process.allow_all_descriptors()
    anyio.run(run_until_signalled, lambda: Server(path, settings, limits, group=members, front=front), front)


def _token(path: Path | None) -> str | None:
    try:
        text = path.read_text("utf-8-sig", "replace") if path else os.environ.get("NNSCHED_TOKEN")
    except OSError as error:
        raise InvalidRequestError(f"cannot read the token in {path}: {error.strerror}") from None
    if text is not None and not re.fullmatch(r"[!-~]+", text := text.strip()):
        raise InvalidRequestError(f"{path or 'NNSCHED_TOKEN'} has no token; expected one word of plain ASCII")
    return text


def _group(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise InvalidRequestError(f"--group is {name!r}, and there is no such group") from None


def _idle_seconds(text: str) -> float | None:
    if text.strip().lower() == "never":
        return None
    if not (found := re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?([smh]?)\s*", text)):
        raise InvalidRequestError(f"--unload-after is {text!r}; expected seconds, a time such as 10m or 2h, or never")
    return arguments.duration("--unload-after", float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1))
