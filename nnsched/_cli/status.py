"""The command that shows what the server is doing."""

import contextlib
import datetime
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from nnsched._cli.options import ServerSocket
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
    socket: ServerSocket = None,
    late: Annotated[
        bool, typer.Option("--late", help="Show the latest missed deadlines, and what each request waited for.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every second, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of text. With --watch, print one line each second.")
    ] = False,
) -> None:
    """Show a server's programs, models and misses.

    It lists each connected program with its models, and each command under `nnsched exec`. A share is a part of all the
    cores over the last 10 s. A command is listed until its own process ends, if the server can see it in /proc.

    The JSON has the server's `socket`, `pid` and `cores`; the bytes of all its processes (`resident`), of its `workers`
    and of their budget (`model_memory`); and `programs`.

    Each program has `name`, `pid` (0 in a namespace that the server cannot see into), `user`, `share`, the bytes of its
    results and states (`memory`), and counts of requests: `active`, `completed`, `missed` and `failed`. Each of its
    `models` has `name`, `share`, those counts, `latency`, the bytes `resident` in its workers, how many `users` have it
    open, and `loading`, as in `Runtime.stats`.

    A command's share includes its CPU time and all its descendants' work. It also has its `priority`, the `mechanism`
    that weighs it, any `shortfall` of that, the pid of any command that it runs `within`, and its latest 64
    `plain_sessions`, each with a `model` and the `reason` why it is not hosted.

    With --late, the JSON has only `late`, with the oldest miss first. Each has its `time` since the epoch, `program`,
    `pid`, `model`, `priority`, `timeout`, `phase`, the seconds that it was `queued` and that its model was `loading`,
    and the three models that it was longest `behind`. The server keeps 256 misses, and at most 64 of one program.
    Labels are never shown, since every program that may connect can read this.
    """
    from rich.live import Live
    from rich.text import Text

    from nnsched._api.blocking import BlockingRuntime, status_of_server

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
