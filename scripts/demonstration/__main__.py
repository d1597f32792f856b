"""Runs a camera, a voice stream, queries and an indexer at once: with nnsched, with plain threads, and with nice."""

import argparse
import asyncio
import os
import sys
import time
from pathlib import Path

from rich.console import Console

import real_models
from demonstration import contest, load, picture
from demonstration.scoreboard import Scoreboard
from nnsched._os.machine import allowed_cores, physical_cores, usable_cores

# What the streams compete for. A large machine is then as crowded as a small one, and its other work can move aside.
_USUAL_CORES = 2
_SECONDS = 55  # from the end of the downloads


def main() -> None:
    arguments, console = _arguments(), Console(highlight=False, markup=False)
    console.print("Fetching three models (110 MB), unless they are in the cache.")
    for fetch in real_models.ocr_detector, real_models.silero_vad, real_models.minilm:
        fetch()
    end = time.monotonic() + _SECONDS

    console.print(f"Sizing four streams for {arguments.cores} of this machine's cores.\n")
    _keep_to(arguments.cores)
    sized = load.measure(arguments.cores)
    for stream, description in sized.descriptions().items():
        console.print(f"  {stream:9}{description}", soft_wrap=True)
    console.print("\nAll get the same arrivals. nnsched is told the deadlines, and no priorities.")
    with Scoreboard(sized, console) as board:
        asyncio.run(contest.hold(sized, board, turn_length=lambda: contest.turn_length_until(end)))
    board.print_results()
    arguments.picture.write_text(picture.draw(sized, board.runs))
    console.print(f"The picture is in {arguments.picture}", soft_wrap=True)


def _arguments() -> argparse.Namespace:
    parser, most = argparse.ArgumentParser("scripts/demo", description=__doc__), usable_cores()
    parser.add_argument(
        "--cores",
        type=int,
        default=min(_USUAL_CORES, most),
        help="how many cores to use; more get more cameras and queries (default: %(default)s)",
    )
    parser.add_argument("--picture", type=Path, default="demo.svg", help="where to save it (default: %(default)s)")
    arguments = parser.parse_args()
    if not 1 <= arguments.cores <= most:
        parser.error(f"--cores is {arguments.cores}; this machine allows 1 to {most}")
    if arguments.picture.is_dir() or not os.access(arguments.picture.parent, os.W_OK):
        parser.error(f"cannot write the picture to {arguments.picture}")
    return arguments


def _keep_to(count: int) -> None:
    """Confines this thread, and all that it starts, to so many cores. No two are threads of one physical core."""
    chosen: set[int] = set()
    for core in sorted(allowed_cores()):
        if len(chosen) < count and physical_cores(chosen | {core}) > len(chosen):
            chosen.add(core)
    os.sched_setaffinity(0, chosen)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
