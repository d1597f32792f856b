"""The list of commands, from which come the help, the shell's completions and the manual's reference."""

import warnings
from typing import Annotated

import typer

import nnsched
from nnsched._cli import cache, devices, execute, load, models, serve, status
from nnsched._text import printable

app = typer.Typer(
    help="Run neural networks across devices, with deadlines and priorities.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"nnsched {nnsched.__version__}")
        raise typer.Exit


@app.callback()
def _set_up(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version, and exit.")
    ] = False,
) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"


def _execute(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help=execute.HELP["command"])],
    priority: Annotated[
        str | None,
        typer.Option(metavar="PRIORITY", help=execute.HELP["priority"], autocompletion=lambda: execute.PRIORITIES),
    ] = None,
    timeout: Annotated[str | None, typer.Option(metavar="SECONDS", help=execute.HELP["timeout"])] = None,
    socket: Annotated[str | None, typer.Option(metavar="PATH", help=execute.HELP["socket"])] = None,
) -> None:
    """Declares `exec` to typer. It has a parser of its own, to which `main` takes a shorter way."""
    given = {"priority": priority, "timeout": timeout, "socket": socket}
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    execute.execute([*options, "--", *command])


app.command()(serve.serve)
app.command("exec", help=execute.DESCRIPTION, context_settings={"allow_interspersed_args": False})(_execute)
app.command()(status.status)
app.command()(load.load)
app.command()(models.run)
app.command()(models.plan)
app.command()(models.validate)
app.command()(devices.devices)
app.command()(cache.cache)
