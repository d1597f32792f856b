"""What a run has cost in loading its models, as the JSON report has it."""

from collections.abc import Mapping
from typing import Any

import msgspec


class ModelLoads(msgspec.Struct, frozen=True):
    """After the start. `waited` adds up the `timing.loading` of its requests."""

    streams: list[str]
    loads: int
    unloads: int
    seconds: float
    waited: float


class Loading(msgspec.Struct, frozen=True):
    """`peak` is the most bytes that the workers were seen to take. They `fit` if all could be loaded at once."""

    budget: int
    peak: int
    fits: bool
    models: list[ModelLoads]


def loading_between(
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    *,
    streams: Mapping[str, list[str]],
    waited: Mapping[str, float],
    peak: int,
) -> Loading:
    """From two `stats()` of a runtime that unloads only to make room. `streams` and `waited` are by model."""

    def change(model: str, key: str) -> Any:
        return after["loading"][model][key] - before["loading"][model][key]

    models = [
        ModelLoads(
            streams=its,
            loads=change(model, "loads"),
            unloads=change(model, "unloads"),
            seconds=change(model, "load_time"),
            waited=waited.get(model, 0.0),
        )
        for model, its in streams.items()
    ]
    budget, has_unloaded = after["memory"]["model_memory"], any(each["unloads"] for each in after["loading"].values())
    return Loading(budget=budget, peak=peak, fits=peak <= budget and not has_unloaded, models=models)
