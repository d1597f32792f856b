"""A connected program's statistics: the server's, with what only the program knows."""

from collections.abc import Iterable, Mapping
from typing import Any

from nnsched._dispatch.usage import Usage
from nnsched._memory.allocator import Allocator
from nnsched._observing.log import Log
from nnsched._observing.observer import ObservedProgram, Observer


def completed_stats(stats: Mapping[str, Any], inputs: Allocator, models: Iterable[str]) -> dict[str, Any]:
    """Each of the `models` has its entries, even if the server has gone, or has yet to open it."""
    missing = [name for name in models if name not in stats["models"]]
    blank, own = _blank_stats(missing), inputs.usage()
    memory = stats["memory"] | {key: stats["memory"][key] + own[key] for key in ("in_use", "spare", "peak")}
    memory["models"] = memory["models"] | dict.fromkeys(missing, 0)
    loading = stats["loading"] | {name: Usage(now=0.0).report(0.0, is_loaded=False) for name in missing}
    return {
        **stats,
        "models": stats["models"] | blank["models"],
        "time": stats["time"] | blank["time"],
        "memory": memory,
        "loading": loading,
    }


def _blank_stats(names: Iterable[str]) -> dict[str, Any]:
    observer, program = Observer(Log(None)), ObservedProgram()
    for number, name in enumerate(names):
        observer.add_model(number, name, program, now=0.0)
    return observer.stats(program, (), now=1.0)
