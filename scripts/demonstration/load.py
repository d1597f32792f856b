"""The four streams, sized so that they press as hard on this machine as on any other.

The streams with deadlines need a little over half of the cores, so all their deadlines can be met. The indexer takes
whatever it can get. The queries are hard to place with one `nice`: at the camera's level they hold up its frames, and
at the indexer's they get too little time.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import real_models
from benchmarks import peers
from benchmarks.harness import tokens
from nnsched._loadtest.scenario import Bursts, Closed, Periodic, Scenario, Stream

DEADLINE_LOAD = 0.58  # the part of the cores that frames and queries would take, each running as fast as it does alone
FRAME_SHARE = 0.52  # the part of its period that a frame takes on one core; it is late on half a core
FRAME_PERIOD = 1 / 15  # at 30 a second, the stalls of a virtual machine alone cost about one frame in a hundred
VOICE_PERIOD = 0.032  # Silero VAD takes 512 samples at 16 kHz
QUERY_TIME = 0.07  # on one core
QUERY_PERIOD = 1.0
TOKENS = 128  # in a passage

_TILE = 32  # the detector takes only multiples of so many pixels
_FRAMES = [(rows * _TILE, columns * _TILE) for rows in range(2, 41) for columns in range(rows, rows * 3 // 2 + 1)]
_MOST_PASSAGES = 128
_MOST_TRIES = 4

Frame = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Load:
    """A request is due one period after it arrives. The times are those of one request, alone on one core."""

    cores: int
    cameras: int
    frame: Frame
    frame_time: float
    frame_period: float
    queries: int  # that arrive together
    passages: int  # in a query, and in a batch of the indexer
    query_time: float

    def scenario(self) -> Scenario:
        """No stream has a priority."""
        camera = Stream(
            name="camera",
            model=str(real_models.ocr_detector()),
            shapes={"x": [1, 3, *self.frame]},
            arrivals=Periodic(rate=self.cameras / self.frame_period),
            timeout=self.frame_period,
        )
        voice = Stream(
            name="voice",
            model=str(real_models.silero_vad()),
            shapes={"input": [1, 576], "state": [2, 1, 128]},
            values={"sr": 16000},
            state={"state": "stateN"},
            arrivals=Periodic(rate=1 / VOICE_PERIOD),
            timeout=VOICE_PERIOD,
        )
        encoder, passages = str(real_models.minilm()), tokens(self.passages, TOKENS)
        bursts = Bursts(size=self.queries, every=QUERY_PERIOD)
        queries = Stream(name="queries", model=encoder, values=passages, arrivals=bursts, timeout=QUERY_PERIOD)
        indexer = Stream(name="indexer", model=encoder, values=passages, arrivals=Closed(callers=self.cores))
        # On the engine that the threads have, so that only the scheduling differs.
        return Scenario([camera, voice, queries, indexer], devices=["onnxruntime"])

    def descriptions(self) -> dict[str, str]:
        frames = f"{self.cameras / self.frame_period:.0f} frames of {self.frame[1]}x{self.frame[0]} a second"
        return {
            "camera": f"PP-OCR on {frames}; each takes {_ms(self.frame_time)}, and is due in {_ms(self.frame_period)}",
            "voice": f"Silero VAD on each {_ms(VOICE_PERIOD)} of sound; each is due in {_ms(VOICE_PERIOD)}",
            "queries": f"MiniLM on {self.queries} at once, every {QUERY_PERIOD:g} s; "
            f"each takes {_ms(self.query_time)}, and is due in {QUERY_PERIOD:g} s",
            "indexer": "MiniLM on as many passages as it can, with no deadline",
        }


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"


def measure(cores: int) -> Load:
    """On the bare engine, so nnsched has no say in how hard its task is. One thread gives the steadiest times."""
    detector, encoder = peers.session(real_models.ocr_detector(), 1), peers.session(real_models.minilm(), 1)
    return calibrate(
        cores,
        time_frame=lambda frame: _time(detector, {"x": np.ones((1, 3, *frame), np.float32)}, repeats=9),
        time_query=lambda passages: _time(encoder, tokens(passages, TOKENS), repeats=5),
    )


def _time(session: Any, inputs: dict[str, Any], *, repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # the first run of a shape allocates its memory


def calibrate(cores: int, *, time_frame: Callable[[Frame], float], time_query: Callable[[int], float]) -> Load:
    """Faster cores get larger requests, and more cores get more of them."""
    frames = {math.prod(frame): frame for frame in _FRAMES}
    area, frame_time = _fit(sorted(frames), lambda area: time_frame(frames[area]), FRAME_SHARE * FRAME_PERIOD)
    # Where even the smallest frame takes too long, the camera slows down.
    frame_period = max(FRAME_PERIOD, frame_time / FRAME_SHARE) if area == min(frames) else FRAME_PERIOD
    cameras = max(1, cores // 2)
    passages, query_time = _fit(range(1, _MOST_PASSAGES + 1), time_query, QUERY_TIME)
    cores_for_queries = DEADLINE_LOAD * cores - cameras * frame_time / frame_period
    return Load(
        cores=cores,
        cameras=cameras,
        frame=frames[area],
        frame_time=frame_time,
        frame_period=frame_period,
        queries=max(1, round(cores_for_queries * QUERY_PERIOD / query_time)),
        passages=passages,
        query_time=query_time,
    )


def _fit(sizes: Sequence[int], time_of: Callable[[int], float], wanted: float) -> tuple[int, float]:
    """The size that takes most nearly the wanted time, and its time. It starts small, which is quick on any machine."""
    times: dict[int, float] = {}
    size = sizes[0]
    while size not in times and len(times) < _MOST_TRIES:
        times[size] = time_of(size)
        ideal = size * wanted / times[size]
        size = min(sizes, key=lambda each: abs(each - ideal))
    return min(times.items(), key=lambda tried: abs(tried[1] - wanted))
