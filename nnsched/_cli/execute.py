"""The command that ranks any other, and has the server host its ONNX Runtime sessions.

This process becomes that command, so the terminal, signals and the exit status need no passing on. The command waits
for all that is imported here, so that is little beyond the standard library.

The command's environment gains the variables that stop spinning, NNSCHED_EXEC, the folder of a `sitecustomize` at the
front of PYTHONPATH, and NNSCHED_SOCKET if a socket was named. Its session, descriptors and signal mask stay as they
were. So do ignored signals, but for the two that `_become` explains.
"""

import argparse
import contextlib
import errno
import json
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from nnsched import _notice
from nnsched._options import Priority
from nnsched._os import process_table, sockets, weights
from nnsched._text import printable

DESCRIPTION = """Run any command at a priority.

The kernel weighs the command against the rest of the machine, and its
numerical libraries are told not to spin. If it is a Python program, the server
runs its ONNX Runtime sessions at that priority too. With no server, the
command still runs.

The exit status is the command's own, or 2 for a wrong option, 126 for a
command that cannot be run, and 127 for one that is not found."""
HELP = {
    "command": "The command and its arguments. Put -- before it.",
    "priority": "low, medium or high. Default: low under `nice`, else that of any `nnsched exec` that this one runs "
    "under, else medium.",
    "timeout": "Fail each run of a hosted ONNX Runtime session that takes longer than this. Default: no limit.",
    "socket": "The server's socket. Default: NNSCHED_SOCKET, else your own server's, else /run/nnsched/socket.",
}
PRIORITIES = [each.name.lower() for each in Priority]

_SITE = str(Path(__file__).parents[1] / "_ort/site")
_YEAR = 365 * 24 * 3600
# For each library, what stops its idle threads from spinning; and the other variables by which a user may have chosen.
_SPINNING: list[tuple[dict[str, str], list[str]]] = [
    ({"OPENBLAS_THREAD_TIMEOUT": "4"}, []),
    ({"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}, ["GOMP_SPINCOUNT", "KMP_LIBRARY"]),
]


class Terms(NamedTuple):
    """What NNSCHED_EXEC tells the command's sessions, an `exec` inside it, and a server that starts later."""

    priority: str
    timeout: float | None
    socket: str
    name: str
    pid: int
    session: int | None
    niceness: int
    mechanism: weights.Mechanism
    shortfall: str | None
    sent: int
    has_server: bool = False


def execute(arguments: list[str]) -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = _parser()
    given = parser.parse_args(arguments)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command or not command[0]:
        parser.error("no command is given")
    if given.socket == "":
        parser.error("--socket is empty; expected a path")
    named = sockets.named_path(given.socket)
    try:
        path = named or sockets.find_server()
    except OSError as error:
        parser.error(f"cannot use the runtime folder, so give --socket: {error}")

    outer = _outer_terms()
    terms = _ranked(given, outer, name=_name(command), socket=path)
    notice = {**terms._asdict(), "plain_sessions": []}
    terms = terms._replace(has_server=_notice.send(path, notice, is_named=bool(named)))
    has_been_said = outer and not outer.has_server and outer.socket == terms.socket
    if not terms.has_server and not has_been_said:
        advice = sockets.advice_without_a_server()
        _say(f"no server listens at {path}, so only the kernel ranks {terms.name}; {advice}")
    if given.priority and terms.shortfall and not (outer and outer.shortfall == terms.shortfall):
        _say(f"{terms.name} is not fully {given.priority}: {terms.shortfall}")
    _become(command, _environment(terms, named))


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [--priority P] [--timeout SECONDS] [--socket PATH] -- COMMAND..."
    parser = argparse.ArgumentParser(
        "nnsched exec", usage, DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--priority", type=str.lower, choices=PRIORITIES, help=HELP["priority"])
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help=HELP["timeout"])
    parser.add_argument("--socket", metavar="PATH", help=HELP["socket"])
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=HELP["command"])
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        seconds = float(text)
        if 0 <= seconds <= _YEAR or seconds == math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"it is {text!r}; expected seconds from 0 to a year")


def _outer_terms() -> Terms | None:
    with contextlib.suppress(TypeError, ValueError):
        terms = Terms(**json.loads(os.environ.get("NNSCHED_EXEC", "")))
        if terms.priority in Priority.__members__ and isinstance(terms.niceness, int):
            return terms
    return None


def _name(command: list[str]) -> str:
    """Every Python program would otherwise go by one name."""
    name, first = os.path.basename(command[0]), next(iter(command[1:]), "")
    if name.startswith("python") and first == "-m" and command[2:]:
        name = command[2]
    elif name.startswith("python") and first and not first.startswith("-"):
        name = os.path.basename(first) or first
    return os.fsencode(name).decode(errors="replace")


def _ranked(given: argparse.Namespace, outer: Terms | None, *, name: str, socket: Path) -> Terms:
    """Has the kernel weigh this process. What is not given is as in any `exec` that this one runs under."""
    inherited = Priority[outer.priority] if outer else Priority.MEDIUM
    is_niced = weights.niceness() > max(0, outer.niceness if outer else 0)
    if given.priority:
        priority = Priority[given.priority.upper()]
    elif is_niced:  # or in SCHED_IDLE
        priority = Priority.LOW
    else:
        priority = inherited
    session = process_table.session(os.getpid())
    # A new session has left the autogroup of the outer one.
    stays_inside = outer and outer.session == session
    if outer and stays_inside and inherited is Priority.LOW and priority > inherited:
        rank = weights.Rank(outer.mechanism, "it runs under a low command, and keeps that one's weight")
    elif outer and stays_inside and priority is inherited:
        rank = weights.Rank(outer.mechanism, outer.shortfall)
    else:
        may_renice = bool(given.priority) or not is_niced
        rank = weights.weigh(priority, server=sockets.listening_process(socket), may_renice=may_renice)
    timeout = outer.timeout if outer and given.timeout is None else given.timeout
    return Terms(
        priority=priority.name,
        timeout=None if timeout == math.inf else timeout,
        socket=str(socket),
        name=name,
        pid=os.getpid(),
        session=session,
        niceness=weights.niceness(),
        mechanism=rank.mechanism,
        shortfall=rank.shortfall,
        sent=time.monotonic_ns(),
    )


def _environment(terms: Terms, named: Path | None) -> dict[str, str]:
    # Not `os.environ`, to which Python has added LC_CTYPE if it found the C locale.
    original = process_table.environment(os.getpid()) or os.environb
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in original.items() if name}
    for settings, others in _SPINNING:
        if not environment.keys() & {*settings, *others}:
            environment |= settings
    paths = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join([_SITE, *(each for each in paths if each != _SITE)])
    environment["NNSCHED_EXEC"] = json.dumps(terms._asdict())
    if named:
        environment["NNSCHED_SOCKET"] = str(named)
    return environment


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    # Python ignores these two, and forgets what it was started with. That is the default, unless systemd started it.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if environment.get("SYSTEMD_EXEC_PID") != str(os.getpid()):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no `#!`, which shells and `nice` give to sh
            os.execve("/bin/sh", ["sh", "-c", '"$0" "$@"', *command], environment)
        _say(f"cannot run {command[0]!r}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _say(text: str) -> None:
    """The command runs even if its standard error is closed or full."""
    with contextlib.suppress(OSError):
        os.write(2, f"nnsched: {printable(text)}\n".encode(errors="backslashreplace"))
