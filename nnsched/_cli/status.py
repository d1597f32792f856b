"""The command that shows what the server is doing."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.text import Text

from nnsched._api.blocking import BlockingRuntime, status_of_server
from nnsched._cli.serve import Socket
from nnsched._text import format_table, printable, printable_lines

_COUNTS = "active", "completed", "missed", "failed"
_COLUMNS = "program, model", "pid", "share", "MB", *_COUNTS, "p99 ms", "users", "priority", "mechanism"


def status(
    socket: Socket = None,
    watch: Annotated[bool, typer.Option("--watch", help="Renew it every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, a line each second.")] = False,
) -> None:
    """Show the server's programs and their models, with their shares of the cores, memory and misses."""
    with BlockingRuntime.connect(socket) as runtime, contextlib.ExitStack() as showing:
        live = showing.enter_context(Live(auto_refresh=False)) if watch and not as_json else None
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                found = status_of_server(runtime)
                if live and live.console.is_terminal:
                    live.update(Text(_table(found), no_wrap=True), refresh=True)
                else:
                    print(json.dumps(found, indent=None if watch else 2) if as_json else _table(found), flush=True)
                if not watch:
                    return
                time.sleep(1)


def _table(found: Mapping[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for program in found["programs"]:
        rank = program.get("priority") or "", program.get("mechanism") or ""
        rows.append((program["name"], _pid(program), *_figures(program, program["memory"]), "", "", *rank))
        for model in program["models"]:
            p99 = f"{model['latency']['p99'] * 1000:.1f}" if model["completed"] else "-"
            name = f"  {model['name']}"
            rows.append((name, "", *_figures(model, model["resident"]), p99, str(model["users"]), "", ""))
    head = f"{printable(found['socket'])}: pid {found['pid']}, {found['cores']} cores, {found['resident'] / 1e6:.0f} MB"
    table = format_table(rows) if found["programs"] else "No program is connected."
    notes = printable_lines(note for program in found["programs"] for note in _notes(program))
    return "\n\n".join(filter(None, (head, table, notes)))


def _pid(program: Mapping[str, Any]) -> str:
    """It has none in a namespace that is hidden from the server."""
    return str(program["pid"] or "")


def _notes(program: Mapping[str, Any]) -> Iterator[str]:
    who = f"{program['name']} ({program['pid']})"
    if program.get("shortfall"):
        yield f"{who}: {program['shortfall']}"
    for session in program.get("plain_sessions", ()):
        yield f"{who} runs {session['model']} itself: {session['reason']}"


def _figures(of: Mapping[str, Any], memory: int) -> list[str]:
    counts = (str(of[key]) for key in _COUNTS)
    return [f"{of['share']:.0%}", f"{memory / 1e6:.1f}", *counts]
