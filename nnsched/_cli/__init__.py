"""The command line.

The shell runs `nnsched` at each press of Tab, which needs the options of every command and the work of none. So the
module of a command imports, at its top, only what its signature needs. The rest is imported inside the command.
"""

import sys

import nnsched

_COMMANDS_WITH_A_RUNTIME = "devices", "plan", "run"


def main() -> None:
    command, *arguments = sys.argv[1:] or [""]
    if command == "exec":  # without typer, whose import would delay every command that is run in this way
        from nnsched._cli.execute import execute

        execute(arguments)

    if command in _COMMANDS_WITH_A_RUNTIME and "--help" not in arguments:
        from nnsched._supervision.root import start_spare

        start_spare()  # now, so that it starts while this process is still importing

    from nnsched._cli.commands import app
    from nnsched._errors import Error

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="nnsched")
    except Error as error:
        public = next(kind for kind in type(error).__mro__ if kind.__name__ in nnsched.__all__)
        sys.exit(f"{public.__name__}: {error}")
