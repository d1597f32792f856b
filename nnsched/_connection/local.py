"""One program's connection to a runtime in this process, where each message is a plain call."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from nnsched._connection.core import Core
from nnsched._connection.models import Opened, User
from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.execution import Caller
from nnsched._dispatch.stream import Stream
from nnsched._errors import DeviceLostError, Error, ResourceExhaustedError
from nnsched._graph import ValueInfo
from nnsched._memory import values
from nnsched._memory.allocator import Allocator
from nnsched._memory.values import Inline, Value
from nnsched._observing.log import Log
from nnsched._observing.observer import ObservedProgram, Span
from nnsched._observing.trace import recording
from nnsched._planning.plan import Plan, Reason
from nnsched._protocol.client import (
    AskPlacement,
    CompileOptions,
    Content,
    DeviceInfo,
    DeviceValue,
    ExecutionListener,
    Home,
    Listener,
    ModelData,
    ModelInfo,
    Request,
    Role,
    StreamHandle,
)
from nnsched._scheduling.state import Tenant
from nnsched._supervision.lane import Lane
from nnsched._supervision.ownership import Owner
from nnsched._terms import Terms
from nnsched._timing import Timing


class LocalConnection:
    """A server has one for each `program`, with an allocator of its own. It calls `join` and `leave`."""

    def __init__(self, core: Core, *, program: int = 0, allocator: Allocator | None = None) -> None:
        self.allocator = allocator or core.allocator
        self._core, self._program, self._owner = core, program, Owner()
        self._observed = ObservedProgram()
        self._models: dict[int, tuple[Opened, Caller]] = {}

    async def open(self, listener: Listener) -> None:
        self.join(listener)
        await self._core.open()

    async def aclose(self) -> None:
        await self._core.aclose()

    def join(self, listener: Listener, log: Log | None = None) -> None:
        """`log` gets the events of its requests, in place of the runtime's own, and those of its models as well."""
        self._listener, self._observed = listener, ObservedProgram(log)
        self._core.programs[self.allocator] = self._shut
        if log:
            self._core.observer.program_logs[self._owner] = log

    def leave(self, reason: str) -> None:
        self._core.programs.pop(self.allocator, None)
        self._core.observer.program_logs.pop(self._owner, None)
        for number in reversed(list(self._models)):
            self.close_model(number, reason)
        for device in self._core.devices.values():
            device.close_lanes_of(self._owner)

    def devices(self) -> dict[str, DeviceInfo]:
        return {name: device.info(self._owner) for name, device in self._core.devices.items()}

    async def compile(
        self,
        model: ModelData,
        options: CompileOptions,
        placement: AskPlacement | None,
        deadline: float,
        variant: object = None,
    ) -> ModelInfo:
        """With a `variant`, which stands for the placement, it may share a model with other programs."""
        core = self._core
        devices = core.choose(options.devices)
        user = User(self._owner, options.keep, self._listener.plan_changed, self._listener.load_changed)
        with core.until_closed():
            opened, number = await core.models.compile(
                model, options, user=user, devices=devices, placement=placement, deadline=deadline, variant=variant
            )
        plan = opened.plan
        caller = Caller(number, model.name, Tenant(self._program), self.allocator)
        self._models[number] = opened, caller
        core.observer.add_model(number, model.name, self._observed, time.monotonic())
        try:
            defaults = {name: values.out_of_line(Inline(*each), self.allocator) for name, each in plan.defaults.items()}
        except Error as error:
            self.close_model(number, str(error))
            raise
        by_default = core.settings.devices is None and options.devices is None
        return ModelInfo(
            number=number,
            name=model.name,
            inputs={info.name: info for info in plan.inputs if info.name not in plan.variables},
            outputs={info.name: info for info in plan.outputs if info.name not in plan.variables.values()},
            inferred=plan.inferred_outputs(),
            metadata=plan.metadata,
            header=plan.header,
            plan=opened.model.report,
            cautions=opened.cautions + (_use_of_reference(model.name, plan) if by_default else []),
            variables=plan.variables,
            defaults=defaults,
            overridable=plan.overridable,
            has_unreachable_state=any(step.is_single_use for step in plan.steps),
            other_files=opened.other_files,
        )

    def all_inputs(self, model: int) -> Mapping[str, ValueInfo]:
        """With its variables."""
        return self._models[model][0].model.plan.inputs

    def digest(self, model: int) -> bytes:
        return self._models[model][0].digest

    def close_model(self, model: int, reason: str) -> None:
        closing = self._models.pop(model, None)
        if closing:
            self._core.dispatcher.close(reason, closing[1])
            self._core.observer.remove_model(model)
            self._core.models.release(closing[0], model)

    def expect_timeout(self, model: int, seconds: float) -> None:
        entry = self._models.get(model)
        if entry:
            usage = entry[0].model.usage
            usage.tightest = min(usage.tightest, seconds)

    def is_loaded(self, model: int) -> bool:
        entry = self._models.get(model)
        return entry is not None and entry[0].loader.is_loaded

    def is_open(self, model: int) -> bool:
        return True

    def submit(self, model: int, request: Request, listener: ExecutionListener) -> None:
        opened, caller = self._models[model]
        self._core.dispatcher.submit(request, listener, opened.model.plan, opened.model, caller)

    def open_stream(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> StreamHandle:
        return Stream(carry, initial)

    def settle(self, stream: StreamHandle, execution: int, *, is_accepted: bool) -> None:
        assert isinstance(stream, Stream)
        self._core.dispatcher.settle(stream, execution, is_accepted=is_accepted)

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        self._core.dispatcher.fence_signalled(execution, inputs)

    def stop(self, execution: int, error: Error) -> None:
        self._core.dispatcher.stop(execution, error)

    def close_executions(self, executions: Iterable[int], reason: str) -> None:
        self._core.dispatcher.close_executions(executions, reason)

    def catch_up(self) -> None:
        pass

    async def caught_up(self) -> None:
        pass

    def count_unsent(self, model: int, request: Terms, error: Error) -> None:
        observer = self._core.observer
        observer.count(model, "submitted")
        if isinstance(error, ResourceExhaustedError):
            observer.count(model, "queue_full")
        else:
            observer.request_ended(model, request, error, Timing(time.monotonic() - request.submitted, 0.0, ()))
            observer.log.flush()

    async def place_buffer(self, roles: Collection[Role], capacity: ValueInfo) -> Home | None:
        homes = set()
        for opened, (_, is_output, name) in [(self._models[role[0]][0], role) for role in roles]:
            opened.loader.has_had_buffer = True
            if not all(each.device.is_cpu for each in opened.model.plan.step_sets.values()):
                with self._core.until_closed():
                    await self._core.residency.until_loaded(opened.ownership)
            prepared = opened.model.plan
            homes.add(prepared.home_of_output(name) if is_output else prepared.home_of_input(name))
        home = homes.pop() if len(homes) == 1 else None
        if home is None or capacity.shape is None:
            return None
        core = self._core
        with core.until_closed(), contextlib.suppress(DeviceLostError):
            lane = core.devices[home[0]].lane(home[1])
            if lane and await Resident(await lane.ready(can_wait=False), capacity).upload(None, core.dispatcher.jobs):
                return home
        return None

    async def upload(self, home: Home, capacity: ValueInfo, value: Value | Inline) -> DeviceValue | None:
        lane = self._own_lane(home)
        worker = lane.worker.running if lane else None
        if worker:
            with contextlib.suppress(DeviceLostError):
                resident = Resident(worker, capacity)
                if await resident.upload(value.read(), self._core.dispatcher.jobs):
                    return resident
        return None

    def _own_lane(self, home: Home) -> Lane | None:
        """The buffer may be older than this server, and the number of its lane may have gone to another program."""
        device = self._core.devices.get(home[0])
        lane = device.lane(home[1]) if device else None
        owners = {None, self._owner, *(opened.ownership.owner for opened, _ in self._models.values())}
        return lane if lane and lane.owner in owners else None

    async def download(self, value: DeviceValue) -> Value:
        assert isinstance(value, Resident)
        return await value.download(self.allocator, self._core.dispatcher.jobs)

    def is_lost(self, value: DeviceValue) -> bool:
        return isinstance(value, Resident) and value.is_lost

    def stats(self) -> dict[str, Any]:
        core, stats = self._core, self.own_stats()
        stats["memory"] |= {
            "resident": core.resident_bytes(),
            "workers": core.residency.in_use(),
            "model_memory": core.settings.model_memory,
        }
        return stats

    def own_stats(self) -> dict[str, Any]:
        """Without the memory of the whole runtime, which takes a read in /proc for each of its processes."""
        core, now, models = self._core, time.monotonic(), self._models.values()
        resident = {caller.name: opened.model.resident_bytes() for opened, caller in models}
        return core.observer.stats(self._observed, core.devices, now) | {
            "memory": self.allocator.usage() | {"models": resident},
            "loading": {caller.name: opened.loader.report(now) for opened, caller in models},
        }

    def users(self) -> dict[str, int]:
        """By name, how many times each of its models is open, in this program and others."""
        return {caller.name: len(opened.users) for opened, caller in self._models.values()}

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        return recording(self.watching, path)

    def watching(self, watcher: Callable[[Span], None]) -> AbstractContextManager[None]:
        return self._core.observer.watching(watcher, self._observed)

    def _shut(self, error: Error) -> None:
        while self._models:
            self._core.observer.remove_model(self._models.popitem()[0])
        self._listener.connection_closed(error)


def _use_of_reference(name: str, plan: Plan) -> list[str]:
    for step in plan.steps:
        is_pinned = step.reasons == (Reason.PINNED,) and not step.obstacles
        if step.device == "reference" and step.operations and not is_pinned:
            return [f"{name} runs {step.operations[0]} on the slow reference device, as no other device supports it"]
    return []
