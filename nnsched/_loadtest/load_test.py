"""The course of a load test: one run or a search, and then the baselines."""

import asyncio
import contextlib
import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from nnsched._errors import UnsupportedError
from nnsched._loadtest import arrivals, baseline, search, summary
from nnsched._loadtest.progress import Progress
from nnsched._loadtest.scenario import Scenario
from nnsched._loadtest.serving import serving
from nnsched._loadtest.traffic import Offsets, Run
from nnsched._loadtest.workload import Workload
from nnsched._model_names import import_also_from


class Service(Protocol):
    """What serves the streams: a runtime, or a server elsewhere."""

    name: str
    workloads: dict[str, Workload]

    async def play(self, run: Run, offsets: Offsets) -> None: ...


@dataclasses.dataclass
class LoadTest:
    """`runs` has the run that is judged, and then the baselines.

    After a search, the judged run is the one at the highest rate that passed, or the last if none did.
    """

    scenario: Scenario
    path: Path
    progress: Progress
    runs: list[Run] = dataclasses.field(default_factory=list)
    found: summary.Found | None = None
    failure: UnsupportedError | None = None  # of a baseline; the other figures are still wanted

    def follow(self, *, target: str | None, find: str | None, baselines: Sequence[baseline.Baseline]) -> None:
        import_also_from(self.path.parent)  # for the drivers that it names
        workloads = asyncio.run(self._serve(target, find))
        seconds, offsets = arrivals.schedule(self.scenario, self.path)
        for kind in dict.fromkeys(baselines):
            run = Run(kind.value, seconds)
            playing = baseline.play(
                kind,
                self.scenario,
                path=self.path,
                workloads=workloads,
                run=run,
                offsets=offsets,
                progress=self.progress,
            )
            try:
                asyncio.run(playing)
                self.runs.append(run)
            except UnsupportedError as error:
                self.failure = error

    async def _serve(self, target: str | None, find: str | None) -> dict[str, Workload]:
        rate = None if find is None else search.first_rate(self.scenario, find)
        seconds, offsets = arrivals.schedule(self.scenario, self.path)
        async with self._service(target) as service:
            if find is None:
                self.runs = [Run(service.name, seconds)]
                await service.play(self.runs[0], offsets)
            else:
                await self._search(service, find, rate)
            return service.workloads

    async def _search(self, service: Service, stream: str, rate: float | None) -> None:
        passed: dict[float, bool] = {}
        while rate is not None:
            scenario = search.at_rate(self.scenario, stream, rate)
            seconds, offsets = arrivals.schedule(scenario, self.path)
            run = Run(f"{service.name}, with {stream} at {rate:g} a second", seconds)
            await service.play(run, offsets)
            passed[rate] = summary.summarise("", scenario, [run]).passed
            if passed[rate] or not any(passed.values()):
                self.scenario, self.runs = scenario, [dataclasses.replace(run, name=service.name)]
            rate = search.next_rate(passed)
        best = max((rate for rate in passed if passed[rate]), default=None)
        self.found = summary.Found(stream, best, [summary.Tried(*each) for each in passed.items()])

    def _service(self, target: str | None) -> contextlib.AbstractAsyncContextManager[Service]:
        if target is None:
            return serving(self.scenario, self.path, self.progress)
        if not importlib.util.find_spec("aiohttp"):
            raise UnsupportedError("--target needs the extra 'serve' of nnsched")
        from nnsched._loadtest.target import sending

        return sending(target, self.scenario, self.path, self.progress)
