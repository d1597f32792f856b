"""Batch work on a Dask cluster, in the time that each machine's other models leave. It needs the extra `dask`."""

import collections
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed
from distributed import WorkerPlugin

from nnsched._api import shared_runtime
from nnsched._api.blocking import BlockingModel, BlockingRuntime, info_of
from nnsched._api.function import Function
from nnsched._errors import ClosedError, InvalidRequestError
from nnsched._protocol.client import path_of

__all__ = ["Model", "Plugin", "map_partitions"]


class _Opened(NamedTuple):
    runtime: BlockingRuntime
    model: BlockingModel
    stamps: dict[str, int | None]  # of its files, by their paths

    def is_current(self, runtime: BlockingRuntime) -> bool:
        """A server that has gone took its models with it, and a file that has been replaced is another model."""
        return runtime is self.runtime and all(_stamp(path) == stamp for path, stamp in self.stamps.items())


_MODELS_KEPT = 8
_shared = shared_runtime.shared
_open: collections.OrderedDict[str, _Opened] = collections.OrderedDict()
_opening = threading.Lock()


class Plugin(WorkerPlugin):
    """Makes each Dask worker connect as it starts, and close its models as it ends. Give it to
    `client.register_plugin`.

    It is optional: without it, a worker connects at its first task, with the defaults.

    Args:
        socket: The server's socket, as for `Runtime.connect`.
        **runtime_options: Those of `Runtime`, for the runtime that a worker starts if it finds no server.
    """

    name = "nnsched"

    def __init__(self, socket: str | os.PathLike[str] | None = None, **runtime_options: Any) -> None:
        self._socket, self._options = socket, runtime_options

    def setup(self, worker: object) -> None:
        """Called by Dask."""
        global _shared
        _shared = shared_runtime.SharedRuntime(self._socket, **self._options)
        _shared.get()

    def teardown(self, worker: object) -> None:
        """Called by Dask."""
        _shared.close()


class Model:
    """A model that any Dask task can call with a mapping of inputs. It returns a dict of ordinary arrays.

    Each worker compiles it once, and keeps the eight models that it used last. If a server or a worker is lost, a
    request may run twice.

    Args:
        source: The model's bytes, a path that every worker has, or a `Function`.
        **compile_options: Those of `Runtime.compile`. The default priority is "low".
    """

    def __init__(self, source: str | os.PathLike[str] | bytes | Function, **compile_options: Any) -> None:
        self._source = source if isinstance(source, bytes | Function) else os.path.abspath(source)
        self._options = {"priority": "low", **compile_options}
        content = hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else self._source
        self._token: str = dask.base.tokenize(content, self._options)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Gives ordinary arrays, since Dask may keep them for long."""
        try:
            result = self._compiled().run(inputs)
        except ClosedError:  # the server has gone, and another may have come
            result = self._compiled().run(inputs)
        return {name: np.array(each) if isinstance(each, np.ndarray) else each for name, each in result.items()}

    def __dask_tokenize__(self) -> str:
        return self._token

    def _compiled(self) -> BlockingModel:
        key = self._token
        with _opening:
            runtime = _shared.get()
            if key not in _open or not _open[key].is_current(runtime):
                _open[key] = self._compile(runtime)
            _open.move_to_end(key)
            if len(_open) > _MODELS_KEPT:
                _open.popitem(last=False)
            return _open[key].model

    def _compile(self, runtime: BlockingRuntime) -> _Opened:
        source = self._source
        if not isinstance(source, str):
            return _Opened(runtime, runtime.compile(source, **self._options), {})
        stamps = {source: _stamp(source)}
        model = runtime.compile(source, **self._options)
        others = (path_of(location, source) for location in info_of(model).other_files)
        return _Opened(runtime, model, stamps | {path: _stamp(path) for path in others if path})


def map_partitions(
    model: Model | str | os.PathLike[str] | bytes | Function,
    partitions: Any,
    *,
    before: Callable[[Any], Mapping[str, Any]] | None = None,
    after: Callable[[dict[str, Any]], Any] | None = None,
    **compile_options: Any,
) -> list[Any]:
    """Run a model over a collection. Returns one `Delayed` for each partition, in order.

    Each partition is one request, so its size bounds the memory that is needed. Dask spends milliseconds on a task, so
    give each many rows.

    Args:
        model: A `Model`, or the `source` of one.
        partitions: A Dask bag, array or data frame, or a list of values, futures or `Delayed`s. An array is divided
            only along its first axis, however it is chunked.
        before: Turns a partition into the model's inputs. By default it has to be those already.
        after: Turns the model's outputs into the partition's result. By default that is the dict of them.
        **compile_options: As for `Model`, unless `model` is one.
    """
    if isinstance(model, Model) and compile_options:
        raise TypeError("a Model has its compile options already")
    # As one key of the graph, so that a model's bytes go to each worker once.
    shared = dask.delayed(model if isinstance(model, Model) else Model(model, **compile_options), traverse=False)
    # Dask would look for its own objects in every element of a list.
    parts = (
        dask.delayed(each, traverse=False) if isinstance(each, list | dict) else each for each in _parts(partitions)
    )
    return [dask.delayed(_apply)(shared, each, before, after) for each in parts]


def _parts(partitions: Any) -> Iterable[Any]:
    """Each has whole rows. The blocks of an array may have only some columns, so those beside each other are joined."""
    if hasattr(partitions, "rechunk"):
        partitions = partitions.rechunk(dict.fromkeys(range(1, partitions.ndim), -1))
    parts = partitions.to_delayed() if hasattr(partitions, "to_delayed") else partitions
    if not isinstance(parts, np.ndarray) or not any(isinstance(each, Delayed) for each in parts.flat[:1]):
        return parts  # type: ignore[no-any-return]
    if parts.size != len(np.atleast_1d(parts)):
        raise InvalidRequestError(f"partitions is a grid of {parts.shape} blocks; pass the array that they are from")
    return parts.ravel()


def _apply(model: Model, partition: Any, before: Any, after: Any) -> Any:
    outputs = model(before(partition) if before else partition)
    return after(outputs) if after else outputs


def _stamp(path: str) -> int | None:
    return os.stat(path).st_ctime_ns if os.path.exists(path) else None  # a copy may keep the other times
