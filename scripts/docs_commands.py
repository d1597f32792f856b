"""A hook for MkDocs that fills the reference of the command line from each command's own --help."""

import os
import re
import subprocess
import sys

from mkdocs.exceptions import PluginError

MARKER = "<!-- each command's help -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    if MARKER not in markdown:
        return markdown
    overview = help_of()
    commands = re.findall(r"(?m)^  ([a-z][\w-]*)", overview.partition("\nCommands:\n")[2])
    if not commands:
        raise PluginError(f"found no list of commands in the output of `nnsched --help`:\n{overview}")
    sections = [f"```text\n{overview}```"]
    sections += [f"## nnsched {command}\n\n```text\n{help_of(command)}```" for command in commands]
    return markdown.replace(MARKER, "\n\n".join(sections))


def help_of(*command: str) -> str:
    """As plain text, of the same width whatever the terminal."""
    environment = os.environ | {"TYPER_USE_RICH": "0", "COLUMNS": "80", "NO_COLOR": "1"}
    return subprocess.check_output([sys.executable, "-m", "nnsched", *command, "--help"], env=environment, text=True)
