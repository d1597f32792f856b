"""The runtime: owns the processes, the memory and the models."""

import itertools
import logging
import math
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup
from numpy.typing import DTypeLike, NDArray

from nnsched import _cache
from nnsched._errors import ClosedError, DeadlineMissedError, DeviceLostError, Error, InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._memory.allocator import Allocator
from nnsched._memory.pool import ShapeLike, checked_layout
from nnsched._options import Preference, Priority
from nnsched._runtime import arguments, helper_link, samples
from nnsched._runtime.buffer import DeviceBuffer, check_roles, common_home
from nnsched._runtime.compiler import Compiler, Order
from nnsched._runtime.device import Device, DeviceInfo, configure, discover, inspect
from nnsched._runtime.dispatcher import Dispatcher
from nnsched._runtime.loop import Loop
from nnsched._runtime.machine import Machine
from nnsched._runtime.model import CompiledModel
from nnsched._runtime.plan import Plan
from nnsched._runtime.resident import Resident
from nnsched._runtime.source import ModelLike, Source, model_name
from nnsched._runtime.stats import Monitor
from nnsched._runtime.trace import recording
from nnsched._workers import messages
from nnsched._workers.courtesy import Courtesy
from nnsched._workers.host import Host
from nnsched._workers.spawner import Spawner
from nnsched.driver import PrepareOptions

_SECONDS_BETWEEN_TRIMS = 2
_CLOSED = "the runtime is closed"
_NOT_STARTED = "the runtime has not been started; use `async with`, or `await runtime.start()`"
logging.getLogger("nnsched").addHandler(logging.NullHandler())


class Runtime:
    """Runs models on devices. Use it as an async context manager, or call `start` and `aclose`.

    `devices` are driver names or `Device`s; the default is every device that the installed drivers find.
    `memory_limit` bounds the bytes of shared memory that the runtime hands out; the default is half of the machine's.
    `logger` is a structlog logger; the default goes to the standard logger `nnsched`.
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
        logger: Any = None,
    ) -> None:
        self._configs = None if devices is None else [configure(device) for device in _named_once(devices)]
        if memory_limit is None:
            memory_limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        self._allocator = Allocator(arguments.count("memory_limit", memory_limit))
        self._log = logger
        self._cache = None
        if cache_dir is not None:
            folder = arguments.folder("cache_dir", _cache.default_folder() if cache_dir is ... else cache_dir)
            self._cache = messages.UseCache(folder, arguments.count("cache_limit", cache_limit))
        self._loop: Loop | None = None
        self._open = False
        self._hosts: dict[str, Host] = {}
        self._models: dict[int, CompiledModel] = {}
        self._numbers = itertools.count()
        self._compiles: set[anyio.CancelScope] = set()
        self._failure: Exception | None = None

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def start(self) -> Self:
        """Start the worker processes, and wait until every device is ready."""
        if self._loop is not None:
            raise InvalidRequestError("this runtime has been started already; make a new one")
        self._loop = Loop()
        self._scope, self._settled, self._stopped = anyio.CancelScope(), anyio.Event(), anyio.Event()
        # In a task of its own, because a fixture or a notebook enters and leaves in different tasks.
        self._loop.start_detached(self._serve)
        try:
            await self._settled.wait()
            self._check_open()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def aclose(self) -> None:
        """End every execution with `ClosedError`, and stop the processes. Results stay valid."""
        if self._loop is None or self._stopped.is_set():
            return
        self._loop.check()
        self._refuse_work()
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._stopped.wait()

    @property
    def devices(self) -> Mapping[str, DeviceInfo]:
        """A snapshot of each device, by name."""
        return {name: inspect(host) for name, host in self._hosts.items()}

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array in shared memory. It and its views go to workers without a copy."""
        sizes, element = checked_layout(shape, dtype)
        self._allocator.check_process()
        return self._allocator.allocate(math.prod(sizes) * element.itemsize).array(sizes, element)

    async def compile(
        self,
        model: ModelLike,
        *,
        devices: Iterable[str] | None = None,
        priority: Priority = Priority.MEDIUM,
        preference: Preference = Preference.LATENCY,
        reduced_precision: bool = False,
        sample: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        placement: helper_link.Placement | None = None,
        max_batch: int = 1,
        max_queued: int = 1024,
        cache_token: bytes | str | None = None,
        timeout: float | None = None,
        signature: str | None = None,
    ) -> CompiledModel:
        """Split an ONNX or TFLite model, given as a path, bytes or an `onnx.ModelProto`, into steps, and prepare them.

        `devices` limits it to some of the runtime's. `sample` is typical inputs, or a list of them, to measure plans
        with. `placement` is asked about each operation, and gives a device's name, or None to leave it to the planner.
        `priority` is the default for its requests, and `max_queued` bounds those that wait, for each priority apart.
        With `max_batch`, waiting requests are joined up to that many rows; a model whose results that could change is
        refused. `cache_token` is mixed into the names of its cache entries. `timeout` bounds this call. `signature`
        picks one of a TFLite model's: by default its only one, or "serving_default".
        """
        self._check_open()
        name, hosts = model_name(model), self._choose(devices)
        if placement is not None and not callable(placement):
            raise InvalidRequestError(f"placement is a {type(placement).__name__}; expected a function of an operation")
        max_batch, max_queued = arguments.count("max_batch", max_batch), arguments.count("max_queued", max_queued)
        options = PrepareOptions(
            priority=arguments.choice("priority", priority, Priority),
            preference=arguments.choice("preference", preference, Preference),
            reduced_precision=bool(reduced_precision),
        )
        tried, token = samples.listed(sample), arguments.token(cache_token)
        seconds = arguments.duration("timeout", timeout)
        number, due, roster = next(self._numbers), time.monotonic() + seconds, None

        self._compiles.add(scope := anyio.move_on_after(seconds))
        try:
            with scope:
                source = await anyio.to_thread.run_sync(Source, model, signature)
                order = Order(number, name, source, hosts, placement, options, max_batch, tried, token, due)
                roster, cautions = await self._compiler.compile(order)
            self._check_open()
            if roster is None:
                raise DeadlineMissedError(f"compiling {name} took longer than {timeout} s", phase="compile")
            if self._configs is None and devices is None:
                cautions += _use_of_reference(name, roster.plan)
            for caution in cautions:
                warnings.warn(caution, RuntimeWarning, stacklevel=2)
        except BaseException:
            if roster:
                roster.close()
            raise
        finally:
            self._compiles.remove(scope)
        roster.on_close.append(lambda: self._models.pop(number))
        self._models[number] = CompiledModel(roster, self._dispatcher, options.priority, max_queued)
        return self._models[number]

    async def device_buffer(self, *roles: ValueInfo, shape: ShapeLike | None = None) -> DeviceBuffer:
        """A buffer for the roles `model.inputs[name]` and `model.outputs[name]`, of one model or several.

        It lives on the device that they all land on, if that has memory of its own, and otherwise in shared memory.
        `shape` is its capacity. The default is the roles' fixed shape, or else any size, in shared memory.
        """
        self._check_open()
        checked, capacity = check_roles(roles, [model._program for model in self._models.values()], shape)
        device, lane = common_home(checked, lambda model: self._models[model]._roster.programs) or ("", 0)
        host = self._hosts.get(device)
        try:
            usable = (
                host and capacity.shape is not None and await Resident(await host.ready(lane), capacity).upload(None)
            )
        except DeviceLostError:
            usable = False
        self._check_open()
        self._dispatcher.has_device_buffers |= bool(usable)
        return DeviceBuffer(checked, capacity, host if usable else None, lane, self._allocator, self._dispatcher.loop)

    def stats(self) -> dict[str, Any]:
        """Counters and latency percentiles as plain data: `requests` in all, and by `models`; `devices`; `memory`."""
        monitor, now = self._monitor(), time.monotonic()
        return {
            "requests": monitor.requests(),
            "models": monitor.models(),
            "devices": {name: monitor.device(name, now) for name in self._hosts},
            "memory": self._allocator.usage(),
        }

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Record requests and jobs for Perfetto: as Chrome's JSON if `path` ends in .json, else as its protobuf."""
        return recording(self._monitor(), path)

    def _monitor(self) -> Monitor:
        if not self._hosts:
            raise ClosedError(_NOT_STARTED)
        if self._open:
            self._dispatcher.loop.check()
        return self._dispatcher.monitor

    def _check_open(self) -> None:
        if self._loop is None:
            raise ClosedError(_NOT_STARTED)
        if self._failure is not None:
            raise self._failure
        if not self._open:
            raise ClosedError(_CLOSED)
        self._loop.check()

    def _choose(self, names: Iterable[str] | None) -> list[Host]:
        if names is None:
            return [host for host in self._hosts.values() if host.failure is None] or list(self._hosts.values())
        wanted = [names] if isinstance(names, str) else list(names)
        if not wanted or not all(isinstance(name, str) and name in self._hosts for name in wanted):
            raise InvalidRequestError(f"devices is {wanted}; expected some of {list(self._hosts)}")
        return [self._hosts[name] for name in dict.fromkeys(wanted)]

    async def _serve(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    spawner = self._spawner = Spawner(tasks)
                    try:
                        await self._start_devices(tasks, spawner)
                        self._open = not self._scope.cancel_called
                        self._settled.set()
                        await self._keep_house(spawner)
                    except Error as error:
                        self._failure = error
                    finally:
                        self._refuse_work()
                        tasks.cancel_scope.cancel()
        except Exception as error:  # a bug; callers must not be left waiting
            logging.getLogger("nnsched").exception("the runtime has failed")
            self._failure = ClosedError(f"the runtime has failed: {error!r}")
            self._failure.__cause__ = error
        finally:
            self._spawner.close()
            self._allocator.close()
            self._settled.set()
            self._stopped.set()

    async def _start_devices(self, tasks: TaskGroup, spawner: Spawner) -> None:
        assert self._loop is not None
        courtesy = Courtesy()
        helper = helper_link.HelperLink(self._cache, courtesy)
        tasks.start_soon(helper.serve, spawner)
        tasks.start_soon(courtesy.give_turns)
        log = await anyio.to_thread.run_sync(_default_logger) if self._log is None else self._log
        self._dispatcher = Dispatcher(self._loop, self._allocator, Monitor(log), courtesy, tasks)
        tasks.start_soon(self._dispatcher.keep_time)
        configs = self._configs or [(config, []) for config in await discover(spawner)]
        hosts = [
            Host(config, files, self._dispatcher, self._loop.call_soon, spawner, tasks) for config, files in configs
        ]
        for host in hosts:
            try:
                await host.ready()
                self._hosts[host.config.name] = host
            except Error:
                if self._configs:  # a default device that fails is logged, and left out
                    raise
        self._compiler = Compiler(helper, self._dispatcher, Machine(self._hosts.values()))

    async def _keep_house(self, spawner: Spawner) -> None:
        for tick in itertools.count(1):
            await anyio.sleep(1)
            spawner.check_pulses()
            if tick % _SECONDS_BETWEEN_TRIMS == 0 and self._allocator.usage()["spare"]:
                await anyio.to_thread.run_sync(self._allocator.trim)

    def _refuse_work(self) -> None:
        if self._open:
            self._open = False
            self._dispatcher.close(lambda program: True, _CLOSED)
            for model in list(self._models.values()):
                model._close(_CLOSED)
            for scope in self._compiles:
                scope.cancel()


def _named_once(given: Iterable[str | Device]) -> list[Device]:
    listed = [given] if isinstance(given, str | Device) else given
    devices = [device if isinstance(device, Device) else Device(device) for device in listed]
    names = [device.name for device in devices]
    if not names or len(set(names)) < len(names):
        raise InvalidRequestError(f"the devices are named {names}; expected at least one, each with its own name=")
    return devices


def _default_logger() -> Any:
    # Imported late: it takes longer than all the rest of a worker's start, and workers do not log.
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("nnsched")
    render = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.wrap_logger(logging.getLogger("nnsched"), [structlog.stdlib.filter_by_level, render]).bind()


def _use_of_reference(name: str, plan: Plan) -> list[str]:
    return [
        f"{name} runs {step.operations[0]} on the slow reference device, as no other device supports it"
        for step in plan.steps
        if step.device == "reference" and step.operations and step.reason != "placement"
    ][:1]
