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
    """Runs models on devices, and owns the worker processes that do so.

    Use it as an async context manager, or call `start` and `aclose`, as in a notebook. It runs on asyncio, uvloop or
    Trio. On asyncio it may be entered and left in different tasks.

    A runtime belongs to the event loop that started it, and raises `WrongLoopError` on any other, or in a forked child.
    Its scheduler runs on that loop, so do not block the loop for long. Several runtimes may be open at once, in any
    threads. They take no thread from the loop's default pool, and a script needs no `__main__` guard.

    Args:
        devices: Names of drivers, or `Device`s. The list is exact. The default is every device that the installed
            drivers find.
        cache_dir: The folder for plans and compiled steps. The default is the user's cache folder. None turns caching
            off, and then each worker holds a copy of its own of a model's weights.
        cache_limit: The bytes that the cache may hold; 4 GiB by default. No entry of over half of that is kept.
        memory_limit: The bytes of shared memory that may be in use at once, for inputs, values between steps, results,
            states and `empty` arrays. The default is half of the machine's memory, or of the lowest limit of the
            process's control groups, `memory.high` included. It does not count weights, engines' own memory,
            `MemoryPool`s, or ordinary inputs and outputs of up to 4 kB. Less urgent requests have to leave a part of it
            for more urgent ones.
        model_memory: The bytes that all workers together may take. Idle models are unloaded to keep to it. The default
            is three quarters of that same memory. A worker counts with its proportional share of each page (PSS), and
            is never killed for growing. It does not count each engine's parent process, the process that compiles,
            requests' data, or processes that a function starts.
        unload_after: The seconds after which an idle model is unloaded, or None for never.
        min_share: The part of the cores' time, from 0 to 1, for work that has had none for a second. 0 makes priority
            strict.
        logger: A structlog logger or a standard one. The default is structlog if you have configured it, and otherwise
            the standard logger `nnsched`.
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
        """Make a runtime whose work is done by `nnsched serve`, together with other programs'. Start it like any other.

        If the server goes, requests fail with a `ClosedError` that is `transient`. The models work again when it is
        back.

        It differs from a runtime of your own in these ways:

        - `cancel()` has to reach the server, so a request that was about to end may still give its result, unless it
          has a state or an `into` array.
        - `stats()`, `devices`, the end of a `trace`, and a `submit` that finds its queue full each block until the
          server answers. If it is silent for 2 s, the first two raise `ResourceExhaustedError`.
        - A device buffer whose worker was lost fails the request, rather than the call of `submit`.

        Args:
            path: The server's socket. The default is NNSCHED_SOCKET; or else the user's own server, in their runtime
                folder; or else the machine's, at /run/nnsched/socket.
            logger: As for `Runtime`.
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
        """Find the devices, check that each can start, and return this runtime. Workers start when a model needs them.

        A runtime can be started only once. With the default devices, this fails if ONNX Runtime cannot start.
        """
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
        """End every execution with `ClosedError`, and stop the processes. Results stay valid.

        Just after a compile that was not cached, this may take as long as loading the model, to finish writing the
        cache.
        """
        if self._client.has_started:
            await self._client.connection.aclose()

    @property
    def devices(self) -> Mapping[str, DeviceInfo]:
        """A snapshot of each device, by name."""
        return self._client.connection.devices()

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """Make an uninitialised array in shared memory. It and its views go to workers without a copy.

        It counts towards `memory_limit` until its last view has gone. Raises `ResourceExhaustedError` if it does not
        fit.
        """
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
        """Check a model, choose the devices that run its operations, and load it into their workers.

        Args:
            model: A path, bytes, an `onnx.ModelProto`, a `Function`, or a PyTorch module or exported program. While the
                model is open its file may be deleted or replaced, but not written over, since a fallback reads it
                again. A model that is not a file is kept in memory for that purpose.
            name: What it is called in errors, logs, statistics and traces. No other open model may have it. The default
                is the file's name, with a suffix such as " #2" if that is taken.
            devices: The names of the devices that it may use. The default is all of the runtime's, but a second engine
                on the CPU competes only if it is named, here or in the runtime's list.
            priority: The default for its requests: a `Priority`, or "low", "medium" or "high".
            preference: What to tune it for: a `Preference`, or "latency", "throughput" or "low_power".
            reduced_precision: Whether devices may compute float32 in a narrower type.
            sample: Typical inputs, or a list of them, with which plans are timed and checked. A PyTorch module needs
                one.
            placement: A function that is given each `nnsched.driver.Operation`, and returns a device's name, or None to
                leave the choice to nnsched. It is not asked about constants, or operations that no output needs. A
                local function's call, or an If, Loop or Scan with its bodies, is one operation. The model can be cut
                only at values of a known type, so declare a custom operation's outputs in `value_info`.
            max_batch: The most rows that waiting requests are joined into. See "Batching" below.
            pad: For each input, the value that it may be padded with. See "Padding" below.
            max_queued: The most requests that may wait to start, at each priority. Beyond that, `submit` raises
                `ResourceExhaustedError`, and `run` waits.
            replicas: The number of devices to load it on, at once and for good. See "Replicas" below.
            keep_loaded: Whether it stays loaded when it is idle, or when memory is short.
            cache_token: Mixed into the names of its cache entries, so that another token compiles it afresh.
            timeout: The seconds that this call may take. Timing plans stops after half of what is left of it, or after
                30 s.
            signature: Which of a TFLite model's signatures to use. The default is its only one, or "serving_default".
            outputs: The names of the outputs to compute. The default is all.
            shapes: For each input named, its shape. A number fixes a size, and None frees it.
            overridable: The names of inputs that have a default value in the file, and that a request may give.

        Raises:
            InvalidModelError: The model breaks a rule of its format.
            InvalidRequestError: An argument is wrong, or the model cannot be batched or padded as asked.
            UnsupportedError: No allowed device can run an operation, or there are too few devices for `replicas`.
            ResourceExhaustedError: The model does not fit in `model_memory`.
            DeadlineMissedError: `timeout` has passed. Its `phase` is "compile".

        **Batching.** Requests are joined along their first axis, if they have the same priority and their other
        dimensions agree. Nothing waits for a batch to fill. Requests with deadlines run alone until a batch's time is
        known. If a batch fails, its requests run again one by one. In a model that is split, a step is batched if all
        its inputs and outputs have the batch first; the plan shows which are. Joining must not change any answer, so a
        model is refused if:

        - it is TFLite;
        - an input or an output has a first axis that is fixed, or is not the batch;
        - rows affect each other, or a result depends on their number or position (`x[arange(batch), index]` is
          allowed);
        - a size depends on the data;
        - it quantises dynamically, unless it has `reduced_precision`;
        - the rows pass through control flow, or another operation that nnsched has no rule for.

        **Padding.** With `pad` you promise that adding the value at the end of that input's free axes, other than the
        first, changes nothing else. List every input that has such an axis. Requests of different lengths then join one
        batch, and outputs that have the padded length are cut back. The promise is tested on `sample`, or on made-up
        inputs, and the model is refused if an output changes in any other way. A test is no proof, so give a sample
        that is like your requests. Only a plan of one step pads.

        **Replicas.** By default a model starts on one device, and is loaded on more while its requests keep waiting.
        Such a copy goes after a minute unused. `replicas=1` forbids that. Devices of the same kind are taken first, and
        then the others by their declared speed, the CPU included. These never move: requests with device buffers, steps
        that `placement` chose, ONNX Runtime's hosted sessions, and models whose random operations have a seed. A
        "low_power" model does not spread to a device that declares more power. No model spreads by itself to or from a
        device that cannot be timed, such as a simulated one with `hold`.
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
        submitter = Submitter(info, client, priority=options.prepare.priority, max_queued=max_queued)
        client.add_model(submitter)
        try:
            for caution in info.cautions:
                warnings.warn(caution, RuntimeWarning, stacklevel=2)
        except BaseException:
            submitter.close()
            raise
        return CompiledModel(submitter)

    async def device_buffer(self, *roles: ValueInfo, shape: ShapeLike | None = None) -> DeviceBuffer:
        """Make a `DeviceBuffer`.

        It lies in a device's own memory if all its roles are on one worker, and that device has such memory. Otherwise
        it lies in shared memory.

        Args:
            *roles: What it may be used as: `model.inputs[name]` and `model.outputs[name]`, of one open model or
                several. They must be numeric tensors of one dtype, with shapes that agree.
            shape: Its capacity. The default is the roles' fixed shape. If they have none, it takes any size, and lies
                in shared memory.
        """
        self._client.check_open()
        checked, capacity = check_roles(roles, self._client.models(), shape)
        home = await self._client.connection.place_buffer(checked, capacity)
        return DeviceBuffer(checked, capacity, home, self._client)

    def stats(self) -> dict[str, Any]:
        """Return running totals as plain data, with times in seconds and sizes in bytes. It works after closing too.

        - `requests` has the counts `submitted`, `active`, `completed`, `failed`, `cancelled`, `superseded`,
          `queue_full`, `retried`, `missed` and `missed_by_phase`. Its `jobs` says how many each device has run. Its
          `latency` has `p50`, `p90`, `p99` and `max` of the last 4,096 results.
        - `models` has the same for each open model, by name.
        - `time` has, for each model: `queued`, for which its requests have waited or been paused; `running`;
          `of_the_cores`, which is the running time weighted by the part of the cores that it took; and `share`, its
          part of the cores over the last 10 s.
        - `loading` has, for each model: `loaded`; `for`, how long that has been so; the counts `loads` and `unloads`,
          where the compile is the first load; `load_time` and `last_load_time`; and `kept`, the reason why it cannot be
          unloaded. That is None, "keep_loaded", "state", "device buffer", "in use", "deadlines" or "not used yet".
        - `devices` has, for each device: `jobs`, `batches`, `batched_requests`, `preemptions`, `workers_lost`,
          `fallbacks`, and `busy`, its time at work weighted by the part of its cores in use.
        - `memory` has `in_use`, `spare`, `peak` and `limit` for shared memory. `workers` is what counts towards
          `model_memory`, which is there too. `resident` is the PSS of all the runtime's processes, yours included, and
          `models` divides the workers' by model. Those of processes may lag by a second.
        """
        return self._observable().stats()

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Return a context manager that records requests and jobs in a file, to be opened in Perfetto.

        The file is Chrome's JSON if `path` ends in .json, and otherwise Perfetto's protobuf.
        """
        return self._observable().trace(path)

    def _observable(self) -> Connection:
        """The connection, for `stats` and `trace`. Once the runtime has closed, any thread may call those."""
        if not self._client.has_opened:
            raise ClosedError(NOT_STARTED)
        if self._client.closed_by is None:
            self._client.loop.check()
        return self._client.connection


def _keep(keep_loaded: object) -> Keep:
    if isinstance(keep_loaded, Keep):
        return keep_loaded
    return Keep.ALWAYS if keep_loaded else Keep.WHILE_USED
