"""Seeded requests on states, with task cancels, `cancel()`, misses and killed workers: locally, and through a server.

Each request counts its state up by one. It exits with 1 unless the results that the callers of a state got have the
counts 0, 1, 2 and so on, in the order of their calls, and the state ends at the number of those results.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import random
import signal
import time
from typing import Any

import chaos_run
import nnsched
import servers

STATES, MOST_AT_ONCE, REQUESTS_BETWEEN_KILLS = 6, 5, 500
COUNTER = chaos_run.parse(
    "counter (int64[1] step, int64[1] count) => (int64[1] next, int64[1] seen) "
    "{ next = Add(count, step)  seen = Identity(count) }"
)


class Spell:
    def __init__(self, runtime: nnsched.Runtime, model: nnsched.CompiledModel, requests: int) -> None:
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.faults: list[str] = []
        self.kills = 0
        self._runtime, self._model, self._requests = runtime, model, requests
        self._usual = 0.001  # seconds for a request, so that cancels and deadlines fall around its end

    async def stream(self, pick: random.Random) -> None:
        state, results = self._model.state({"count": "next"}), 0
        while self.outcomes.total() < self._requests:
            calls = [await self._call(state, pick) for _ in range(pick.randint(1, MOST_AT_ONCE))]
            for task, execution in calls:
                await asyncio.wait([task])
                if task.cancelled() and execution:  # its handle still tells how it has ended
                    await asyncio.wait([task := asyncio.ensure_future(execution)])
                error = asyncio.CancelledError() if task.cancelled() else task.exception()
                self.outcomes[type(error).__name__ if error else "served"] += 1
                if error is None:
                    self._expect(result := task.result(), results)
                    results = result["seen"][0] + 1
                    self._usual += (min(result.timing.total, 0.01) - self._usual) / 20
                elif not isinstance(error, nnsched.Error | asyncio.CancelledError):
                    self.faults.append(repr(error))
                if self.outcomes.total() % REQUESTS_BETWEEN_KILLS == 0:
                    self._kill(pick)
        self._expect(await self._model.run({"step": [0]}, state=state), results)

    async def _call(self, state: nnsched.State, pick: random.Random) -> tuple[Any, nnsched.Execution | None]:
        options = {"state": state, "priority": pick.choice(["low", "medium", "medium", "high"])}
        if pick.random() < 0.15:
            options["timeout"] = pick.uniform(0, 2 * self._usual)
        execution = None
        if pick.random() < 0.4:
            with contextlib.suppress(nnsched.ResourceExhaustedError):
                execution = self._model.submit({"step": [1]}, **options)
        task = asyncio.ensure_future(execution or self._model.run({"step": [1]}, **options))
        await asyncio.sleep(0)  # in which it makes its call
        if pick.random() < 0.3:
            cancel = execution.cancel if execution and pick.random() < 0.5 else task.cancel
            self._at(time.monotonic() + pick.uniform(0, 1.5 * self._usual), cancel)
        return task, execution

    def _at(self, moment: float, cancel: Any) -> None:
        """It looks at every turn of the loop. A timer would hardly ever fall between a result and its task's waking."""
        if time.monotonic() < moment:
            asyncio.get_running_loop().call_soon(self._at, moment, cancel)
        else:
            cancel()

    def _expect(self, result: nnsched.Result, count: int) -> None:
        if (seen := result["seen"][0]) != count:
            self.faults.append(f"a state was {seen - count:+} from the results that its caller had got")

    def _kill(self, pick: random.Random) -> None:
        if pids := self._runtime.devices["onnxruntime"].pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pick.choice(pids), signal.SIGKILL)
                self.kills += 1


async def spell(kind: str, runtime: nnsched.Runtime, options: argparse.Namespace) -> list[str]:
    async with runtime, asyncio.timeout(chaos_run.HANGING + options.requests / 100):
        one, start = Spell(runtime, await runtime.compile(COUNTER, max_queued=4), options.requests), time.monotonic()
        await asyncio.gather(*(one.stream(random.Random(f"{options.seed} {number}")) for number in range(STATES)))
    print(f"{kind}: {one.outcomes.total()} requests in {time.monotonic() - start:.0f} s, {one.kills} kills")
    print(f"outcomes: {dict(one.outcomes.most_common())}")
    wanted = "served", "CancelledError", "ExecutionCancelledError", "DeadlineMissedError"
    return [f"{kind}: {fault}" for fault in (*one.faults, *(f"no {each}" for each in wanted if not one.outcomes[each]))]


def main(options: argparse.Namespace) -> list[str]:
    faults = asyncio.run(spell("local", nnsched.Runtime(["onnxruntime"], cache_dir=None), options))
    with servers.server_process() as server:
        return faults + asyncio.run(spell("connected", nnsched.Runtime.connect(server.path), options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos --states", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=100_000, help="at least so many, of each kind")
    chaos_run.conclude(main(parser.parse_args()))
