"""nnsched's peers: ONNX Runtime in threads, set up with care.

The baselines of `nnsched load` have the engine as it comes, and these are stronger. Each stream has a session and
threads of its own, and none spins. A request is dropped at its deadline even if it has started, so it delays no other.
"""

import asyncio
import concurrent.futures
import math
import os
import time
from pathlib import Path

import onnxruntime

from benchmarks import peers
from demonstration.load import Load
from nnsched._loadtest.traffic import Miss, Values
from nnsched._loadtest.workload import Workload


class ThreadedStream:
    def __init__(self, work: Workload, load: Load, *, nice: int) -> None:
        at_once, width = _threads_for(work.stream.name, load)
        self._work, self._state = work, work.initial
        # On Linux a nice value is one thread's. The engine's threads inherit it, so the session is made in the pool.
        self._pool = concurrent.futures.ThreadPoolExecutor(at_once, initializer=os.nice, initargs=(nice,))
        self._session = self._pool.submit(peers.session, Path(work.stream.model), width, spin=False).result()
        self._outputs = [each.name for each in self._session.get_outputs()]

    async def request(self, deadline: float, fed: Values) -> Values:
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4  # or it would log each dropped request as an error
        try:
            async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()):
                return await asyncio.get_running_loop().run_in_executor(self._pool, self._infer, options)
        except TimeoutError:
            options.terminate = True
            raise Miss("timed out") from None

    def close(self) -> None:
        self._pool.shutdown()

    def _infer(self, options: onnxruntime.RunOptions) -> Values:
        results = self._session.run(self._outputs, self._work.inputs | self._state, options)
        outputs = dict(zip(self._outputs, results, strict=True))
        self._state = {name: outputs[output] for name, output in self._work.carry.items()}
        return outputs


def _threads_for(stream: str, load: Load) -> tuple[int, int]:
    """How many of its requests run at once, and on how many threads each."""
    if stream == "camera":  # a second thread wins it a larger part of busy cores, and it misses far fewer frames
        return load.cameras, load.cores // load.cameras
    if stream == "voice":  # each request needs the state from the one before
        return 1, 1
    return load.cores, 1  # a request on each core gets the most done
