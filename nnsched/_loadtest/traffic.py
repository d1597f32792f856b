"""Plays the streams of a scenario against whatever serves them, and notes what became of each request."""

import asyncio
import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from nnsched._loadtest.loading import Loading
from nnsched._loadtest.scenario import After, Closed, Stream

Values = Mapping[str, Any]
Offsets = Mapping[str, list[float]]
# Takes a deadline, and the inputs that come from another stream's result. Gives the outputs, or raises `Miss`.
Serve = Callable[[float, Values], Awaitable[Values]]
# How long requests without a timeout may go on after the end, before they count as unfinished.
_DRAIN = 30.0
_TICK = 1.0
# Without this, a closed-loop caller whose requests are refused at once would spin.
_PAUSE_AFTER_MISS = 0.001
SPANS_KEPT = 4000
LATE = "late"  # the cause of a miss whose result did come, but after its deadline


class Miss(Exception):
    """A request has given no result in time. `behind` has the seconds for which other streams held it up."""

    def __init__(self, cause: str, *, error: str | None = None, behind: Mapping[str, float] | None = None) -> None:
        super().__init__(error or cause)
        self.cause, self.error, self.behind = cause, error, behind or {}


class Outcome(NamedTuple):
    arrival: float  # as intended, from the start
    latency: float  # from that moment
    miss: str | None  # its cause

    @property
    def has_result(self) -> bool:
        return self.miss in (None, LATE)


class Span(NamedTuple):
    """A stretch of time for which a job ran on a worker, or was paused there. A batch may have several `streams`."""

    device: str
    worker: str
    streams: tuple[str, ...]
    start: float
    end: float
    is_pause: bool = False


@dataclasses.dataclass
class Run:
    """One pass over a scenario. A figure stays empty if whatever served the run cannot tell it."""

    name: str
    duration: float
    start: float = math.inf
    outcomes: dict[str, list[Outcome]] = dataclasses.field(default_factory=dict)
    missed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    behind: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    shares: dict[str, float] = dataclasses.field(default_factory=dict)  # of the cores
    use: dict[str, float] = dataclasses.field(default_factory=dict)  # the part of its time that each device was busy
    memory: list[int] = dataclasses.field(default_factory=list)  # bytes, at each tick
    loading_memory: int = 0  # the most before the start
    loading: Loading | None = None
    spans: list[Span] = dataclasses.field(default_factory=list)  # the first jobs
    errors: dict[str, str] = dataclasses.field(default_factory=dict)  # the first of each stream

    def add_span(self, span: Span) -> None:
        if len(self.spans) < SPANS_KEPT and span.start >= self.start:
            self.spans.append(span)

    def add_outcome(self, stream: str, arrival: float, miss: Miss | None) -> None:
        self.outcomes[stream].append(
            Outcome(arrival - self.start, time.monotonic() - arrival, miss.cause if miss else None)
        )
        if miss:
            self.missed[stream] += 1
            if miss.error:
                self.errors.setdefault(stream, miss.error)
            behind = self.behind.setdefault(stream, {})
            for other, seconds in miss.behind.items():
                behind[other] = behind.get(other, 0.0) + seconds


class _Chain(NamedTuple):
    """One request, and those that will start from its result."""

    stream: Stream
    followers: list["_Chain"]

    @property
    def timeout(self) -> float:
        return self.stream.timeout or min((each.timeout for each in self.followers), default=math.inf)


class Player:
    def __init__(self, run: Run, streams: list[Stream], serves: Mapping[str, Serve]) -> None:
        self._run, self._streams, self._serves = run, streams, serves
        self._counts = {stream.name: itertools.count(1) for stream in streams}
        self._tasks = asyncio.TaskGroup()

    async def play(self, offsets: Offsets, tick: Callable[[], None]) -> None:
        """`tick` is called each second, and last when the duration is over, before the last requests are waited for."""
        run = self._run
        run.start, run.outcomes = time.monotonic(), {stream.name: [] for stream in self._streams}
        drain = max(_DRAIN, *(2 * (stream.timeout or 0) for stream in self._streams))
        try:
            async with asyncio.timeout(run.duration + drain), self._tasks:
                for stream in self._streams:
                    if isinstance(stream.arrivals, Closed):
                        for _ in range(stream.arrivals.callers):
                            self._tasks.create_task(self._caller(stream, stream.arrivals.think))
                    elif not isinstance(stream.arrivals, After):
                        self._tasks.create_task(self._open_loop(stream, offsets[stream.name]))
                while True:
                    await asyncio.sleep(min(self._seconds_left(), _TICK))
                    tick()
                    if self._seconds_left() <= 0:
                        break
        except TimeoutError:
            pass

    def _seconds_left(self) -> float:
        return self._run.start + self._run.duration - time.monotonic()

    async def _open_loop(self, stream: Stream, offsets: list[float]) -> None:
        for offset in offsets:
            # Even when it is behind, so that results are still taken in.
            await asyncio.sleep(self._run.start + offset - time.monotonic())
            self._tasks.create_task(self._request(self._chain(stream), self._run.start + offset, {}))

    async def _caller(self, stream: Stream, think: float) -> None:
        while self._seconds_left() > 0:
            miss = await self._request(self._chain(stream), time.monotonic(), {})
            pause = max(think, _PAUSE_AFTER_MISS) if miss else think
            if pause:
                await asyncio.sleep(min(pause, self._seconds_left()))

    def _chain(self, stream: Stream) -> _Chain:
        count = next(self._counts[stream.name])
        followers = []
        for other in self._streams:
            after = other.arrivals
            if isinstance(after, After) and after.stream == stream.name and count % after.every == 0:
                followers.append(self._chain(other))
        return _Chain(stream, followers)

    async def _request(self, chain: _Chain, arrival: float, earlier: Values | None) -> Miss | None:
        """`arrival` is that of the first in the chain. `earlier` is the result before it, or None if there was none."""
        stream, deadline, outputs = chain.stream, arrival + chain.timeout, None
        miss: Miss | None = Miss("unfinished")  # which stands if the end of the run cancels this
        try:
            if earlier is None:
                raise Miss("upstream")
            fed = {name: earlier[output] for name, output in stream.feed.items()}
            outputs = await self._serves[stream.name](deadline, fed)
            miss = Miss(LATE) if time.monotonic() > deadline else None
        except Miss as error:
            miss = error.with_traceback(None)
        finally:
            self._run.add_outcome(stream.name, arrival, miss)
        for follower in chain.followers:
            self._tasks.create_task(self._request(follower, arrival, outputs))
        return miss
