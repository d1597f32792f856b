"""A whole small program, on nnsched or on plain ONNX Runtime: it loads some models, runs each, and waits.

It prints a line at its first results. If it gets a line, it runs each model some more, and prints another. It imports
nothing that it does not need.
"""

import os
import sys

import numpy as np

MORE_RUNS = 10


def plain(paths: list[str], inputs: list[dict[str, np.ndarray]], *, cache: str | None) -> None:
    """With a `cache`, it keeps each optimised model there, and loads that as it is the next time."""
    import onnxruntime

    sessions = []
    for number, path in enumerate(paths):
        options, saved = onnxruntime.SessionOptions(), f"{cache}/{number}.onnx"
        if cache and os.path.exists(saved):
            path, options.graph_optimization_level = saved, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif cache:
            options.optimized_model_filepath = saved
        sessions.append(onnxruntime.InferenceSession(path, options))
    for runs in 1, MORE_RUNS:
        for session, given in list(zip(sessions, inputs, strict=True)) * runs:
            session.run(None, given)
        print(flush=True)
        if not sys.stdin.readline():
            return


def ours(paths: list[str], inputs: list[dict[str, np.ndarray]], *, together: bool) -> None:
    import asyncio

    import nnsched

    async def main() -> None:
        async with nnsched.Runtime() as runtime:
            compiles = map(runtime.compile, paths)
            models = await asyncio.gather(*compiles) if together else [await each for each in compiles]
            for runs in 1, MORE_RUNS:
                for model, given in list(zip(models, inputs, strict=True)) * runs:
                    await model.run(given)
                print(flush=True)
                if not await asyncio.to_thread(sys.stdin.readline):
                    return

    asyncio.run(main())


if __name__ == "__main__":
    kind, *files = sys.argv[1:]
    given = files[::2], [dict(np.load(file)) for file in files[1::2]]
    if kind in ("plain", "saving"):
        plain(*given, cache=os.environ["XDG_CACHE_HOME"] if kind == "saving" else None)
    else:
        ours(*given, together=kind == "together")
