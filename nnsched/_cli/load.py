"""The `load` command."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from nnsched._errors import InvalidRequestError
from nnsched._loadtest import page, summary
from nnsched._loadtest.baseline import Baseline
from nnsched._loadtest.load_test import LoadTest
from nnsched._loadtest.progress import Progress
from nnsched._loadtest.scenario import read_scenario
from nnsched._sizes import bytes_in
from nnsched._text import format_table, printable_json, printable_lines

_OVER_THE_LIMIT = 3


def load(
    path: Annotated[Path, typer.Argument(metavar="SCENARIO", help="A TOML file.")],
    versus: Annotated[
        list[Baseline] | None,
        typer.Option("--baseline", help="Also run the load on the engine in threads; the less urgent ones at nice 19."),
    ] = None,
    find: Annotated[
        str | None, typer.Option(metavar="STREAM", help="Search for its highest rate at which every miss limit holds.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="URL", help="A server of the Open Inference Protocol, to send the load to.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with plots to this file.")] = None,
    duration: Annotated[float | None, typer.Option(help="Seconds, in place of the scenario's.")] = None,
    model_memory: Annotated[
        str | None, typer.Option(help="All workers' memory, such as 2G, in place of the scenario's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run a load test. Exits with 3 if a stream misses more than its limit."""
    scenario = read_scenario(path)
    if duration is not None:
        if not duration > 0:
            raise InvalidRequestError(f"--duration is {duration}; expected a positive number of seconds")
        scenario = msgspec.structs.replace(scenario, duration=duration)
    if model_memory is not None:
        if target:
            raise InvalidRequestError("--model-memory does not go with --target; give it to that server")
        scenario = msgspec.structs.replace(scenario, model_memory=bytes_in("--model-memory", model_memory))
    if report and (report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK)):
        raise InvalidRequestError(f"cannot write {report}")

    with Progress() as progress:
        (test := LoadTest(scenario, path, progress)).follow(target=target, find=find, baselines=versus or ())

    figures = summary.summarise(os.fsencode(path.name).decode(errors="replace"), scenario, test.runs, test.found)
    if as_json:
        print(printable_json(msgspec.json.format(msgspec.json.encode(figures).decode())))
    else:
        tables = map(format_table, summary.tables(figures))
        print("\n\n".join([*tables, printable_lines(summary.verdicts(figures))]).rstrip())
    if report:
        try:
            report.write_text(page.render(figures, scenario, test.runs), "utf-8")
        except OSError as error:
            raise InvalidRequestError(f"cannot write {report}: {error.strerror}") from None
    if test.failure:
        raise test.failure
    raise typer.Exit(0 if figures.passed else _OVER_THE_LIMIT)
