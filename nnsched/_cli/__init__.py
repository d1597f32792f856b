"""The command line."""

import sys


def main() -> None:
    # Every command under `exec` would wait for what the others import: numpy, anyio and typer.
    if sys.argv[1:2] == ["exec"]:
        from nnsched._cli.execute import execute

        execute(sys.argv[2:])

    asked = next(iter(sys.argv[1:]), None)
    if asked in ("devices", "plan", "run") and "--help" not in sys.argv:
        from nnsched._supervision.root import start_spare

        start_spare()

    from nnsched._cli.commands import add_large_commands, app
    from nnsched._errors import Error

    add_large_commands(asked)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="nnsched")
    except Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
