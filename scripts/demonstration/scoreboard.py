"""The figures, and their table. A terminal sees it fill up; a file gets a line for each stage, and the table last."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from demonstration.load import Load
from nnsched._loadtest.traffic import Run

WITH_DEADLINES = "camera", "voice", "queries"
TOLERATED = 0.01  # of a stream's deadlines
_NOTABLE_THEFT = 0.1  # seconds


def miss_rate(run: Run, stream: str) -> float:
    return run.missed[stream] / max(1, len(run.outcomes[stream]))


def passages_a_second(run: Run, load: Load) -> float:
    """The indexer's. What it finishes after the end does not count, as it has the cores to itself by then."""
    seconds = min(run.duration, time.monotonic() - run.start)
    done = sum(not each.miss and each.arrival + each.latency <= seconds for each in run.outcomes["indexer"])
    return done * load.passages / seconds


class Scoreboard:
    """It has the two methods by which the load tester reports its progress."""

    def __init__(self, load: Load, console: Console) -> None:
        self.runs: list[Run] = []
        self.stolen: dict[str, float] = {}  # by the host of a virtual machine, during each run
        self._load, self._console = load, console
        # It is drawn only when told to, since a thread that drew it would compete with the contenders.
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else None

    def __enter__(self) -> "Scoreboard":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *details: object) -> None:
        if self._live:
            self._live.stop()

    def add(self, run: Run) -> None:
        self.runs.append(run)
        if not self._live:
            self._console.print(f"running {run.name} for {run.duration:.0f} s")

    @contextlib.asynccontextmanager
    async def doing(self, what: str, meanwhile: Callable[[], None] | None = None) -> AsyncIterator[None]:
        self._draw(what)
        yield

    def playing(self, run: Run) -> None:
        if self.runs and run is self.runs[-1]:
            self._draw(f"{run.name}: {min(time.monotonic() - run.start, run.duration):.0f} of {run.duration:.0f} s")

    def print_results(self) -> None:
        self._console.print(self._table())
        for name, seconds in self.stolen.items():
            if seconds >= _NOTABLE_THEFT:
                self._console.print(f"This virtual machine's host took {seconds:.1f} s of its cores during {name}.")

    def _draw(self, status: str) -> None:
        if self._live:
            self._live.update(Group(self._table(), Text(status, "dim")), refresh=True)

    def _table(self) -> Table:
        table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for stream in WITH_DEADLINES:
            table.add_column(f"{stream}\nmissed", justify="right")
        table.add_column("indexer\npassages/s", justify="right")
        for run in self.runs:
            misses = [_misses(run, stream) for stream in WITH_DEADLINES]
            table.add_row(run.name, *misses, f"{passages_a_second(run, self._load):.0f}")
        return table


def _misses(run: Run, stream: str) -> Text:
    rate = miss_rate(run, stream)
    counts = f"{run.missed[stream]}/{len(run.outcomes[stream])} "
    return Text.assemble((counts, "dim"), (f"{rate:5.1%}", "bold red" if rate > TOLERATED else "green"))
