"""Shows how a load test is getting on: one table that is redrawn on a terminal, and plain lines elsewhere."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from nnsched._loadtest.traffic import Run
from nnsched._text import format_table, printable

_INTERVAL = 0.1


class Progress(contextlib.AbstractContextManager["Progress"]):
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None

    def __enter__(self) -> "Progress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *details: object) -> None:
        if self._live:
            self._live.stop()

    @contextlib.asynccontextmanager
    async def doing(self, what: str, meanwhile: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        """Around a part of the set-up. `meanwhile` is called ten times a second."""
        what = printable(what)

        async def count() -> None:
            while True:
                if self._live:
                    self._live.update(Text(f"{what}: {time.monotonic() - start:.0f} s"), refresh=True)
                meanwhile()
                await asyncio.sleep(_INTERVAL)

        if not self._live:
            print(what, file=sys.stderr, flush=True)
        start, counting = time.monotonic(), asyncio.create_task(count())
        try:
            yield
        finally:
            counting.cancel()

    def playing(self, run: Run) -> None:
        head = f"{run.name}: {min(time.monotonic() - run.start, run.duration):.0f} of {run.duration:g} s"
        done = {name: len(outcomes) - run.missed[name] for name, outcomes in run.outcomes.items()}
        if self._live:
            rows = [("stream", "done", "missed"), *((name, str(done[name]), str(run.missed[name])) for name in done)]
            self._live.update(Text(f"{head}\n{format_table(rows)}", no_wrap=True), refresh=True)
        else:
            print(f"{head}, {sum(done.values())} done, {run.missed.total()} missed", file=sys.stderr, flush=True)
