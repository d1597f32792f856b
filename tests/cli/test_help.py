"""What the command line says of itself: its version, its help and its completions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import nnsched
from nnsched._cli.commands import app
from nnsched._loadtest.baseline import Baseline

SCRIPT = Path(sys.executable).with_name("nnsched")
COMMANDS = typer.main.get_command(app).commands


def output(*command, **environment):
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def test_the_version():
    assert output(SCRIPT, "--version") == f"nnsched {nnsched.__version__}\n"


def test_every_command_and_option_has_help_that_fits_in_the_list():
    listed = " ".join(output(SCRIPT, "--help", COLUMNS="80").split())
    for name, command in COMMANDS.items():
        assert f"{name} {command.help.splitlines()[0]}" in listed
        assert [each.name for each in command.params if not (each.help or "").endswith(".")] == []


def test_typer_knows_the_options_of_execs_own_parser():
    parsed = set(re.findall(r"(?m)^  (--\w+)", output(SCRIPT, "exec", "--help")))
    assert parsed == {each.opts[0] for each in COMMANDS["exec"].params} - {"command"}


@pytest.fixture(scope="module")
def script_for_bash():
    return output(SCRIPT, _NNSCHED_COMPLETE="source_bash")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("s", ["serve", "status"]),
        ("serve --model", ["--model-memory", "--models", "--model-control"]),
        ("exec --pr", ["--priority"]),
        ("exec --priority ''", ["low", "medium", "high"]),
        ("load --baseline ''", [each.value for each in Baseline]),
        ("run mod", []),  # so bash offers files
    ],
)
def test_bash_completes(script_for_bash, line, expected):
    press_tab = f"COMP_WORDS=(nnsched {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _nnsched_completion {SCRIPT}"
    assert output("bash", "-c", f'{script_for_bash}\n{press_tab}; echo "${{COMPREPLY[@]}}"').split() == expected


def test_completing_imports_nothing_slow_and_nothing_that_starts_a_worker():
    pressed = {"_NNSCHED_COMPLETE": "complete_bash", "COMP_WORDS": "nnsched run --ti", "COMP_CWORD": "2"}
    environment = os.environ | pressed | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([SCRIPT], env=environment, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert done.stdout.split() == ["--timeout"] and "typer" in imported
    assert not imported & {"anyio", "numpy", "nnsched._supervision.root"}
