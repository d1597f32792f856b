"""The runtime as its user holds it."""

import dataclasses
import functools
import math
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import Any, Self

import anyio
import msgspec
from numpy.typing import DTypeLike, NDArray

from nnsched import _cache
from nnsched._api import arguments
from nnsched._api.buffer import DeviceBuffer, check_roles
from nnsched._api.client import NOT_STARTED, Client
from nnsched._api.device import Device
from nnsched._api.model import CompiledModel
from nnsched._api.requests.submitting import Submitter
from nnsched._api.settings import checked_settings
from nnsched._api.source import ModelLike, Placement, SessionModel, ask_placement, model_data, model_name
from nnsched._connection import CompileOptions, DeviceInfo, dismiss_spare
from nnsched._connection.core import Core
from nnsched._connection.interface import Connection
from nnsched._connection.local import LocalConnection
from nnsched._connection.remote.connection import RemoteConnection
from nnsched._errors import ClosedError, DeadlineMissedError, InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._loop import in_thread
from nnsched._memory.pool import ShapeLike, checked_layout
from nnsched._options import BatchIfAllowed, Keep, Preference, Priority
from nnsched._timing import Timing
from nnsched.driver import PrepareOptions


class Runtime:
    """Runs models on devices. Use it as an async context manager, or call `start` and `aclose`.

    `devices` are driver names or `Device`s; the default is every device that the installed drivers find.
    `memory_limit` bounds the bytes of shared memory that the runtime hands out; the default is half of the machine's,
    or of the control group's limit.
    `model_memory` bounds the bytes of all workers together; the default is three quarters of that same memory. Models
    are unloaded to keep to it, and also after `unload_after` idle seconds, unless that is None.
    `min_share` is the part of the cores that starved work gets; 0 makes priority strict.
    `logger` is a structlog logger or a standard one; the default is the standard logger `nnsched`.
    `cache_dir` holds up to `cache_limit` bytes of plans and compiled steps; the default is the user's cache folder, and
    None turns caching off.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] | None = None,
        *,
        cache_dir: str | os.PathLike[str] | EllipsisType | None = ...,
        cache_limit: int = _cache.DEFAULT_LIMIT,
        memory_limit: int | None = None,
        model_memory: int | None = None,
        unload_after: float | None = 300,
        min_share: float = 0.05,
        logger: Any = None,
    ) -> None:
        settings = checked_settings(
            devices,
            cache_dir=cache_dir,
            cache_limit=cache_limit,
            memory_limit=memory_limit,
            model_memory=model_memory,
            unload_after=unload_after,
            min_share=min_share,
        )
        self._client = Client(LocalConnection(Core(settings, logger)))

    @classmethod
    def connect(cls, path: str | os.PathLike[str] | None = None, *, logger: Any = None) -> Self:
        """A runtime whose work is done by `nnsched serve`, in turn with other programs'. Start it like any other.

        The default `path` is NNSCHED_SOCKET, or else a socket in the user's runtime folder. If the server
        goes, requests fail with a `ClosedError` that is `transient`, and the models work again when it is back.
        """
        dismiss_spare()
        return cls._over(RemoteConnection(path, logger))

    @classmethod
    def _over(cls, connection: Connection) -> Self:
        runtime = cls.__new__(cls)
        runtime._client = Client(connection)
        return runtime

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def start(self) -> Self:
        """Find the devices, and check that each can start. Workers start when a model needs them."""
        if self._client.has_started:
            raise InvalidRequestError("this runtime has been started already; make a new one")
        try:
            await self._client.open()
            for caution in dict.fromkeys(each for device in self.devices.values() for each in device.cautions):
                warnings.warn(caution, RuntimeWarning, stacklevel=2)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def aclose(self) -> None:
        """End every execution with `ClosedError`, and stop the processes. Results stay valid."""
        if self._client.has_started:
            await self._client.connection.aclose()

    @property
    def devices(self) -> Mapping[str, DeviceInfo]:
        """A snapshot of each device, by name."""
        return self._client.connection.devices()

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array in shared memory. It and its views go to workers without a copy."""
        sizes, element = checked_layout(shape, dtype)
        allocator = self._client.connection.allocator
        allocator.check_process()
        return allocator.allocate(math.prod(sizes) * element.itemsize).array(sizes, element)

    async def compile(
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        devices: Iterable[str] | None = None,
        priority: Priority | str = Priority.MEDIUM,
        preference: Preference | str = Preference.LATENCY,
        reduced_precision: bool = False,
        sample: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        placement: Placement | None = None,
        max_batch: int = 1,
        pad: Mapping[str, float] | None = None,
        max_queued: int = 1024,
        replicas: int | None = None,
        keep_loaded: bool = False,
        cache_token: bytes | str | None = None,
        timeout: float | None = None,
        signature: str | None = None,
        outputs: Iterable[str] | None = None,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        overridable: Iterable[str] | None = None,
    ) -> CompiledModel:
        """Split an ONNX or TFLite model, given as a path, bytes or an `onnx.ModelProto`, into steps, and prepare them.

        `name` stands for it in errors, logs, statistics and traces; the default comes from its file.
        `devices` limits it to some of the runtime's. `sample` is typical inputs, or a list of them, to measure plans
        with; another engine on the CPU takes part only if it is named, here or in the runtime's list. `placement` is
        asked about each operation, and gives a device's name, or None to leave it to the planner.
        `priority` is the default for its requests, and `max_queued` bounds those that wait, for each priority apart.
        With `max_batch`, waiting requests are joined up to that many rows; a model whose results that could change is
        refused. `cache_token` is mixed into the names of its cache entries. `timeout` bounds this call. `signature`
        picks one of a TFLite model's: by default its only one, or "serving_default".

        `pad` is your word that adding each value at the end of that input's free axes, other than the first, changes
        nothing else. Requests of different lengths then join one batch, and their outputs are cut back. The claim is
        tested, on the sample or on made-up inputs, and a false one is refused.

        `replicas` is the number of devices that it is prepared on, at once and for good. By default it starts on one,
        and spreads to more for as long as its requests keep waiting. With `keep_loaded` it is never unloaded.

        Only the `outputs` that are named are computed. `shapes` fixes the sizes of inputs, or frees them with None.
        `overridable` names inputs that have a default in the file, and that a request may give.
        """
        client = self._client
        client.check_open()
        model, session = model if isinstance(model, SessionModel) else (model, None)
        default_name = model_name(model)
        if placement is not None and not callable(placement):
            raise InvalidRequestError(f"placement is a {type(placement).__name__}; expected a function of an operation")
        options = CompileOptions(
            devices=None if devices is None else [devices] if isinstance(devices, str) else list(devices),
            prepare=PrepareOptions(
                priority=arguments.choice("priority", priority, Priority),
                preference=arguments.choice("preference", preference, Preference),
                reduced_precision=bool(reduced_precision),
                session=session,
            ),
            max_batch=int(arguments.count("max_batch", max_batch)),
            must_batch=not isinstance(max_batch, BatchIfAllowed),
            pad=arguments.pad(pad),
            replicas=None if replicas is None else arguments.count("replicas", replicas),
            samples=arguments.samples(sample),
            token=arguments.token(cache_token),
            keep=_keep(keep_loaded),
        )
        max_queued, seconds = arguments.count("max_queued", max_queued), arguments.duration("timeout", timeout)
        loading = arguments.load_options(signature, outputs=outputs, shapes=shapes, overridable=overridable)
        loading = msgspec.structs.replace(loading, verbatim=session is not None)
        ask = None if placement is None else functools.partial(ask_placement, placement)

        deadline, name = time.monotonic() + seconds, client.names.take(name, default_name)
        try:
            with anyio.move_on_after(seconds) as limit:
                data = await in_thread(model_data, model, name, loading, options.samples)
                if data.options.format:  # what it needs of them is in its content
                    options = dataclasses.replace(options, samples=[])
                client.check_open()
                info = await client.connection.compile(data, options, ask, deadline)
            if limit.cancelled_caught:
                message, timing = f"compiling {name} took longer than {timeout} s", Timing(seconds, 0.0, ())
                raise DeadlineMissedError(message, phase="compile", timing=timing)
        except BaseException:
            client.names.give_back(name)
            raise
        client.add_model(submitter := Submitter(info, client, priority=options.prepare.priority, max_queued=max_queued))
        try:
            for caution in info.cautions:
                warnings.warn(caution, RuntimeWarning, stacklevel=2)
        except BaseException:
            submitter.close()
            raise
        return CompiledModel(submitter)

    async def device_buffer(self, *roles: ValueInfo, shape: ShapeLike | None = None) -> DeviceBuffer:
        """A buffer for the roles `model.inputs[name]` and `model.outputs[name]`, of one model or several.

        It lives on the device that they all land on, if that has memory of its own, and otherwise in shared memory.
        `shape` is its capacity. The default is the roles' fixed shape, or else any size, in shared memory.
        """
        self._client.check_open()
        checked, capacity = check_roles(roles, self._client.models(), shape)
        home = await self._client.connection.place_buffer(checked, capacity)
        return DeviceBuffer(checked, capacity, home, self._client)

    def stats(self) -> dict[str, Any]:
        """Plain data: counts of `requests`, the same by `models`, each model's `time` and `loading`,
        `devices` and `memory`."""
        return self._observable().stats()

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Record requests and jobs for Perfetto: as Chrome's JSON if `path` ends in .json, else as its protobuf."""
        return self._observable().trace(path)

    def _observable(self) -> Connection:
        """A runtime that has been closed can still tell of its work, to any thread."""
        if not self._client.has_opened:
            raise ClosedError(NOT_STARTED)
        if self._client.closed_by is None:
            self._client.loop.check()
        return self._client.connection


def _keep(keep_loaded: object) -> Keep:
    if isinstance(keep_loaded, Keep):
        return keep_loaded
    return Keep.ALWAYS if keep_loaded else Keep.WHILE_USED
