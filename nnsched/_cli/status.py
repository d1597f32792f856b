"""The command that shows what the server is doing."""

import contextlib
import datetime
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.text import Text

from nnsched._api.blocking import BlockingRuntime, status_of_server
from nnsched._cli.serve import Socket
from nnsched._text import format_table, printable, printable_lines

_COUNTS = "active", "completed", "missed", "failed"
_LOADING = "loaded", "loads", "unloads", "load ms"
_COLUMNS = "program, model", "pid", "share", "MB", *_COUNTS, "p99 ms", "users", *_LOADING, "priority", "mechanism"
_LATE_COLUMNS = (
    "time",
    "program",
    "pid",
    "model",
    "priority",
    "timeout ms",
    "phase",
    "queued ms",
    "loading ms",
    "behind",
)


def status(
    socket: Socket = None,
    late: Annotated[bool, typer.Option("--late", help="Show recent misses, and who was ahead of each.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Renew it every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, a line each second.")] = False,
) -> None:
    """Show the server's programs and their models, with their shares of the cores, memory and misses."""
    with BlockingRuntime.connect(socket) as runtime, contextlib.ExitStack() as showing:
        live = showing.enter_context(Live(auto_refresh=False)) if watch and not as_json else None
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                found = status_of_server(runtime)
                misses = found.pop("late")
                if as_json:
                    text = json.dumps({"late": misses} if late else found, indent=None if watch else 2)
                elif late:
                    fitting = live.console.height - 2 if live and live.console.is_terminal else len(misses)
                    text = _late_table(misses[-max(1, fitting) :])
                else:
                    text = _table(found)
                if live and live.console.is_terminal:
                    live.update(Text(text, no_wrap=True), refresh=True)
                else:
                    print(text, flush=True)
                if not watch:
                    return
                time.sleep(1)


def _table(found: Mapping[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for program in found["programs"]:
        rank = program["priority"] or "", program["mechanism"] or ""
        of_models = ("",) * (2 + len(_LOADING))
        rows.append((program["name"], _pid(program), *_figures(program, program["memory"]), *of_models, *rank))
        for model in program["models"]:
            p99 = f"{model['latency']['p99'] * 1000:.1f}" if model["completed"] else "-"
            name, loading = f"  {model['name']}", _loading(model["loading"])
            rows.append((name, "", *_figures(model, model["resident"]), p99, str(model["users"]), *loading, "", ""))
    head = f"{printable(found['socket'])}: pid {found['pid']}, {found['cores']} cores, {found['resident'] / 1e6:.0f} MB"
    head += f"; workers take {found['workers'] / 1e6:.0f} of {found['model_memory'] / 1e6:.0f} MB"
    table = format_table(rows) if found["programs"] else "No program is connected."
    notes = printable_lines(note for program in found["programs"] for note in _notes(program))
    return "\n\n".join(filter(None, (head, table, notes)))


def _loading(of: Mapping[str, Any]) -> tuple[str, ...]:
    loaded = f"yes: {of['kept']}" if of["kept"] else "yes" if of["loaded"] else "no"
    return loaded, str(of["loads"]), str(of["unloads"]), f"{of['last_load_time'] * 1000:.0f}"


def _pid(program: Mapping[str, Any]) -> str:
    """It has none in a namespace that is hidden from the server."""
    return str(program["pid"] or "")


def _notes(program: Mapping[str, Any]) -> Iterator[str]:
    who = f"{program['name']} ({program['pid']})"
    if program["shortfall"]:
        yield f"{who}: {program['shortfall']}"
    for session in program["plain_sessions"]:
        yield f"{who} runs {session['model']} itself: {session['reason']}"


def _figures(of: Mapping[str, Any], memory: int) -> list[str]:
    counts = (str(of[key]) for key in _COUNTS)
    return [f"{of['share']:.0%}", f"{memory / 1e6:.1f}", *counts]


def _late_table(misses: Sequence[Mapping[str, Any]]) -> str:
    rows: list[tuple[str, ...]] = [_LATE_COLUMNS]
    for miss in misses:
        moment = datetime.datetime.fromtimestamp(miss["time"]).isoformat(" ", "milliseconds")
        who = miss["program"], _pid(miss), miss["model"], miss["priority"]
        timeout = "-" if miss["timeout"] is None else f"{miss['timeout'] * 1000:.1f}"
        behind = ", ".join(f"{name} ({seconds * 1000:.1f} ms)" for name, seconds in miss["behind"].items())
        waits = (f"{miss[key] * 1000:.1f}" for key in ("queued", "loading"))
        rows.append((moment, *who, timeout, miss["phase"], *waits, behind))
    return format_table(rows) if misses else "No request has missed its deadline."
