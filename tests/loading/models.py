import numpy as np

from tests.graphs import parse

MB = 1 << 20
ONES = {"x": np.ones((1, 256), np.float32)}


def heavy(value, megabytes=1):
    """Each of its outputs is `value`, for `ONES`. Every run reads all its weights."""
    weights = np.full((256, megabytes * 1024), value / 256, np.float32)
    return parse(f"(float[N,256] x) => (float[N,{megabytes * 1024}] y) {{ y = MatMul(x, w) }}", w=weights)


async def answer(model, **options):
    (value,) = np.unique((await model.run(ONES, **options))["y"])
    return value


def loading(runtime, model):
    return runtime.stats()["loading"][model.name]
