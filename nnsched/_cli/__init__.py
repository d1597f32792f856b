"""The command line."""

import sys

from nnsched._cli.commands import app
from nnsched._errors import Error


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="nnsched")
    except Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
