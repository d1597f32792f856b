"""When each request of an open-loop stream is meant to arrive, on the clock that all streams share."""

import math
import warnings
import zlib
from pathlib import Path

import numpy as np

from nnsched._errors import InvalidRequestError
from nnsched._loadtest.replay import read_times
from nnsched._loadtest.scenario import Bursts, Periodic, Poisson, Replay, Scenario, Stream, beside, blaming

_USUAL_DURATION = 10.0
_LONGEST = 24 * 3600.0
# Each is remembered until the report is written.
_MOST_REQUESTS = 5_000_000


def schedule(scenario: Scenario, path: Path) -> tuple[float, dict[str, list[float]]]:
    """The duration, and the offsets of each open-loop stream, by name."""
    offsets = {}
    for stream in scenario.streams:
        if isinstance(stream.arrivals, Replay):
            with blaming(stream):
                offsets[stream.name] = read_times(beside(path, stream.arrivals.file), stream.arrivals)
    duration = scenario.duration or max((times[-1] for times in offsets.values()), default=0) or _USUAL_DURATION
    if duration > _LONGEST:
        raise InvalidRequestError(f"{path}: the replay lasts {duration:.0f} s, over a day; give a `unit` or `duration`")
    expected = sum(_expected(stream, duration) for stream in scenario.streams)
    if expected > _MOST_REQUESTS:
        raise InvalidRequestError(f"{path} asks for {expected:,.0f} requests; the limit is {_MOST_REQUESTS:,}")

    for stream in scenario.streams:
        match stream.arrivals:
            case Periodic(rate, offset):
                offsets[stream.name] = _ticks(offset, 1 / rate, duration)
            case Bursts(size, every, offset):
                offsets[stream.name] = [tick for tick in _ticks(offset, every, duration) for _ in range(size)]
            case Poisson(rate):
                # Seeded by name, so that adding a stream changes no other.
                generator = np.random.default_rng([scenario.seed, zlib.crc32(stream.name.encode())])
                offsets[stream.name] = np.sort(
                    generator.uniform(0, duration, generator.poisson(rate * duration))
                ).tolist()
            case Replay(file) if offsets[stream.name][0] > duration:
                raise InvalidRequestError(
                    f"{path}: stream {stream.name!r} would send nothing, as the first time in {file} is "
                    f"{offsets[stream.name][0]:g} s and the duration {duration:g} s; give its `unit`, or start it at 0"
                )
            case Replay() if late := sum(moment > duration for moment in offsets[stream.name]):
                warnings.warn(f"stream {stream.name!r}: {late} arrivals come after the duration", stacklevel=1)
                del offsets[stream.name][-late:]
    return duration, offsets


def _expected(stream: Stream, duration: float) -> float:
    match stream.arrivals:
        case Periodic(rate) | Poisson(rate):
            return rate * duration
        case Bursts(size, every):
            return size * (duration / every + 1)
    return 0


def _ticks(offset: float, period: float, duration: float) -> list[float]:
    # Without the rounding, a float's error could add an arrival at the very end.
    count = math.ceil(round((duration - offset) / period, 6))
    return [offset + tick * period for tick in range(count)]
