"""Has nnsched and its peers serve the same arrivals, one contender after another."""

import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import msgspec

from benchmarks.harness import stolen_seconds
from demonstration.load import Load
from demonstration.scoreboard import Scoreboard
from demonstration.threads import ThreadedStream
from nnsched._loadtest import arrivals
from nnsched._loadtest.scenario import Scenario
from nnsched._loadtest.serving import serving
from nnsched._loadtest.traffic import Offsets, Player, Run
from nnsched._loadtest.workload import Workload

# Each with the streams that it runs at nice 19.
PEERS = {"plain threads": (), "nice: indexer": ("indexer",), "nice: indexer, queries": ("indexer", "queries")}
_LOWEST = 19
_USUAL_TURN, _SHORTEST_TURN = 11.0, 3.0
_REHEARSAL = 2 / 11  # of a turn
_BETWEEN_TURNS = 1.0  # for a contender to load its models, and to finish its last requests
_NO_FILE = Path("demo")  # the load tester wants a scenario's path, to find the files beside it

Play = Callable[[Run, Offsets], Awaitable[None]]


async def hold(load: Load, board: Scoreboard, *, turn_length: Callable[[], float]) -> None:
    """`turn_length` is asked once the models are compiled, since that may have taken a good part of the time."""
    scenario = load.scenario()
    # The runtime is closed before the peers start, so that none of its work in the background can disturb them.
    async with serving(scenario, _NO_FILE, board) as service:
        take_turn = functools.partial(_take_turn, scenario=scenario, board=board, seconds=turn_length())
        await take_turn(service.name, service.play)
    for name, niced in PEERS.items():
        with contextlib.ExitStack() as stack:
            await take_turn(name, await _in_threads(service.workloads, load, niced=niced, board=board, stack=stack))


def turn_length_until(end: float) -> float:
    """So that all have had their turns by that moment."""
    fitting = (end - time.monotonic()) / (1 + len(PEERS)) - _BETWEEN_TURNS
    return max(_SHORTEST_TURN, min(_USUAL_TURN, fitting))


async def _in_threads(
    workloads: Mapping[str, Workload],
    load: Load,
    *,
    niced: tuple[str, ...],
    board: Scoreboard,
    stack: contextlib.ExitStack,
) -> Play:
    serves = {}
    for name, work in workloads.items():
        stream = ThreadedStream(work, load, nice=_LOWEST if name in niced else 0)
        serves[name] = stack.enter_context(contextlib.closing(stream)).request
        await stream.request(math.inf, {})
    streams = [work.stream for work in workloads.values()]
    return lambda run, offsets: Player(run, streams, serves).play(offsets, lambda: board.playing(run))


async def _take_turn(name: str, play: Play, *, scenario: Scenario, board: Scoreboard, seconds: float) -> None:
    """Its first part is not scored, so that no contender is judged by how it starts its threads or its workers."""

    def offsets(run: Run) -> Offsets:
        return arrivals.schedule(msgspec.structs.replace(scenario, duration=run.duration), _NO_FILE)[1]

    rehearsal, run = Run(name, seconds * _REHEARSAL), Run(name, seconds * (1 - _REHEARSAL))
    async with board.doing(f"warming up {name}"):
        await play(rehearsal, offsets(rehearsal))
    board.add(run)
    stolen_before = stolen_seconds()
    await play(run, offsets(run))
    board.stolen[name] = stolen_seconds() - stolen_before
