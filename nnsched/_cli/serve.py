"""The command that starts the server."""

import grp
import logging
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from nnsched._cli.options import Devices, devices_named
from nnsched._errors import InvalidRequestError
from nnsched._serve.limits import Limits
from nnsched._sizes import bytes_in


def serve(
    socket: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Where to listen for programs. Default: NNSCHED_SOCKET, or else a socket in your runtime folder. "
            "All users' programs look at /run/nnsched/socket too.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Let the members of this group connect. Default: only your user and root may."
        ),
    ] = None,
    allow_code: Annotated[
        bool,
        typer.Option(
            "--allow-code",
            help="Let programs open Python functions, and models whose loading runs code, such as .pt2 files. "
            "Whoever may connect can then run any code as the server's user.",
        ),
    ] = False,
    device: Devices = None,
    model_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The memory for all workers together, such as 2G. Models are unloaded to keep to it. K, M, G and T "
            "are powers of 1,024. Default: three quarters of the machine's, or of the control group's limit.",
        ),
    ] = None,
    unload_after: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="Unload a model that has had no request for this long, such as 90s, 10m or 2h, or never.",
        ),
    ] = "5m",
    program_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The shared memory for each program's results and states, such as 512M. Its inputs may take as much "
            "again, and so may its device buffers. Default: half of the machine's.",
        ),
    ] = None,
    program_models: Annotated[
        int, typer.Option(metavar="COUNT", help="How many models each program may have open.")
    ] = Limits.models,
    program_requests: Annotated[
        int, typer.Option(metavar="COUNT", help="How many requests each program may have under way.")
    ] = Limits.requests,
    min_share: Annotated[
        float,
        typer.Option(
            metavar="FRACTION",
            help="The part of the cores that less urgent work still gets while urgent work wants them all. With 0, "
            "priority is strict.",
        ),
    ] = 0.05,
    cache_dir: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where to keep compiled models. Default: nnsched in your cache folder."),
    ] = None,
    models: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="The models to serve with --http or --grpc: a folder of model files, or a Triton repository. They "
            "may run code, even without --allow-code.",
        ),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Serve --models over HTTP, at PORT, HOST:PORT or unix:PATH. A port with no host is on loopback.",
        ),
    ] = None,
    grpc: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Serve --models over gRPC, at PORT, HOST:PORT or unix:PATH.")
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Network clients must send the bearer token in this file. An address that other machines can reach "
            "needs one. Default: the token in NNSCHED_TOKEN, if any.",
        ),
    ] = None,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Serve with no token, even if other machines can reach the address.")
    ] = False,
    tls_cert: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Turn on TLS for HTTP and gRPC, with this chain of certificates in PEM."),
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The private key of --tls-cert, in PEM.")] = None,
    body_limit: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="The largest request that a network client may send, once it is decompressed."
        ),
    ] = "64M",
    shared_memory: Annotated[
        bool,
        typer.Option(
            "--shared-memory",
            help="Let network clients pass tensors in files of /dev/shm. They can then read and write any file there "
            "that the server can.",
        ),
    ] = False,
    model_control: Annotated[
        bool, typer.Option("--model-control", help="Let network clients load and unload the models of --models.")
    ] = False,
) -> None:
    """Start one scheduler for all the machine's programs.

    Programs reach it with `Runtime.connect()`, or under `nnsched exec`. With --models, and --http or --grpc, it also
    serves network clients by the Open Inference Protocol, for which it needs the extra `serve`.

    It logs to standard error. On SIGTERM or Ctrl-C it finishes the requests that are under way, for up to 30 s or until
    a second signal.
    """
    import anyio

    from nnsched._api import arguments
    from nnsched._api.settings import checked_settings
    from nnsched._os import process, sockets
    from nnsched._serve.front import Address, Front, FrontOptions
    from nnsched._serve.running import run_until_signalled
    from nnsched._serve.server import Server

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
    path = sockets.named_path(socket) or sockets.default_path()
    members = None if group is None else _group(group)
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
    if text is None:
        return None
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise InvalidRequestError(f"{path or 'NNSCHED_TOKEN'} has no token; expected one word of plain ASCII")
    return text.strip()


def _group(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise InvalidRequestError(f"--group is {name!r}, and there is no such group") from None


def _idle_seconds(text: str) -> float | None:
    from nnsched._api import arguments

    if text.strip().lower() == "never":
        return None
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?([smh]?)\s*", text)
    if not found:
        raise InvalidRequestError(f"--unload-after is {text!r}; expected seconds, a time such as 10m or 2h, or never")
    return arguments.duration("--unload-after", float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1))
