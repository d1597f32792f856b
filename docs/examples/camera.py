"""A camera that never works through stale frames: python camera.py detector.onnx

The model takes an image "x" of shape (1, 3, 320, 320). The frames here are noise.
"""

import asyncio
import collections
import sys
import time

import numpy as np

import nnsched

RATE, FRAMES, FRESH_FOR = 30, 60, 0.1


async def main(path: str) -> None:
    outcomes: collections.Counter[str] = collections.Counter()

    async def report(execution: nnsched.Execution) -> None:
        try:
            await execution
            outcomes["detected"] += 1
        except nnsched.SupersededError:
            outcomes["dropped for a newer frame"] += 1
        except nnsched.DeadlineMissedError as error:
            outcomes[f"too late ({error.phase})"] += 1

    async with nnsched.Runtime() as runtime, asyncio.TaskGroup() as tasks:
        sample = {"x": np.zeros((1, 3, 320, 320), np.float32)}
        detector = await runtime.compile(path, priority=nnsched.Priority.HIGH, sample=sample)
        sensor, start = np.random.default_rng(), time.monotonic()
        for number in range(FRAMES):
            taken = start + number / RATE
            await asyncio.sleep(taken - time.monotonic())
            # A new array for each frame, since a worker may still be reading the last. Its memory is reused.
            frame = sensor.random(dtype=np.float32, out=runtime.empty(sample["x"].shape, "float32"))
            execution = detector.submit({"x": frame}, deadline=taken + FRESH_FOR, supersede="front door")
            tasks.create_task(report(execution))
    for outcome, count in outcomes.items():
        print(count, outcome)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
