"""The arguments of a runtime, or of a server."""

from collections.abc import Iterable

from nnsched import _cache
from nnsched._api import arguments
from nnsched._api.device import Device, configure, named_once
from nnsched._connection import Settings
from nnsched._os import machine


def checked_settings(
    devices: Iterable[str | Device] | None,
    *,
    cache_dir: object = ...,
    cache_limit: int = _cache.DEFAULT_LIMIT,
    memory_limit: int | None = None,
    min_share: float = 0.05,
    model_memory: int | None = None,
    unload_after: float | None = 300,
) -> Settings:
    if cache_dir is ...:
        cache_dir = _cache.default_folder()
    if memory_limit is None:
        memory_limit = machine.usable_memory() // 2
    if model_memory is None:  # the rest is for requests' data, the program itself, and the system
        model_memory = machine.usable_memory() * 3 // 4
    return Settings(
        devices=None if devices is None else [configure(device) for device in named_once(devices)],
        cache_folder=None if cache_dir is None else arguments.folder("cache_dir", cache_dir),
        cache_limit=0 if cache_dir is None else arguments.count("cache_limit", cache_limit),
        memory_limit=arguments.count("memory_limit", memory_limit),
        min_share=arguments.share("min_share", min_share),
        model_memory=arguments.count("model_memory", model_memory),
        unload_after=arguments.duration("unload_after", unload_after),
    )
