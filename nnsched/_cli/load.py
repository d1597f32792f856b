"""The command that runs a load test."""

import enum
import os
from pathlib import Path
from typing import Annotated

import typer

from nnsched._cli.options import Json, print_json
from nnsched._errors import InvalidRequestError
from nnsched._sizes import bytes_in
from nnsched._text import format_table, printable_lines

_OVER_THE_LIMIT = 3


class _BaselineName(enum.Enum):
    """The values of the load tester's `Baseline`, whose module is slow to import."""

    THREADS = "threads"
    NICE = "nice"


def load(
    path: Annotated[
        Path, typer.Argument(metavar="SCENARIO", help="A TOML file that lists streams of requests, and their models.")
    ],
    baselines: Annotated[
        list[_BaselineName] | None,
        typer.Option(
            "--baseline",
            help="Afterwards, play the same load without nnsched: on the engines in plain threads, or with the less "
            "urgent streams at nice 19 and no thread spinning. You may give both. Their misses do not fail the test.",
        ),
    ] = None,
    find: Annotated[
        str | None,
        typer.Option(
            metavar="STREAM",
            help="Play the scenario up to twelve times, to find this stream's highest rate at which every stream keeps "
            "its miss limit.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Send the load to this HTTP server of the Open Inference Protocol. Any token is in NNSCHED_TOKEN.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one HTML page, with latency plots and a timeline.")
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Play for this long. Default: the scenario's duration.")
    ] = None,
    model_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The memory for all workers together, such as 2G. Default: the scenario's."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find out whether a load fits on this machine.

    It plays a scenario on a runtime of its own, and shows each stream's latency and misses, what the missed requests
    waited for, and the memory that it took. Progress goes to standard error.

    It exits with 3 if a stream misses more than its limit, and with 1 or 2 for an error.
    """
    import msgspec

    from nnsched._loadtest import page, summary
    from nnsched._loadtest.baseline import Baseline
    from nnsched._loadtest.load_test import LoadTest
    from nnsched._loadtest.progress import Progress
    from nnsched._loadtest.scenario import read_scenario

    scenario = read_scenario(path)
    if duration is not None:
        if not duration > 0:
            raise InvalidRequestError(f"--duration is {duration}; expected a positive number of seconds")
        scenario = msgspec.structs.replace(scenario, duration=duration)
    if model_memory is not None:
        if target:
            raise InvalidRequestError("--model-memory does not go with --target; give it to that server")
        scenario = msgspec.structs.replace(scenario, model_memory=bytes_in("--model-memory", model_memory))
    if report and not _can_write(report):  # found out now, rather than after the whole test
        raise InvalidRequestError(f"cannot write {report}")

    with Progress() as progress:
        test = LoadTest(scenario, path, progress)
        test.follow(target=target, find=find, baselines=[Baseline(each.value) for each in baselines or ()])

    figures = summary.summarise(os.fsencode(path.name).decode(errors="replace"), scenario, test.runs, test.found)
    if as_json:
        print_json(figures)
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


def _can_write(path: Path) -> bool:
    return not path.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
