"""Serves a scenario's streams with the runtime."""

import collections
import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import nnsched
from nnsched import CompiledModel, Device, InvalidRequestError, Runtime, State
from nnsched._graph import Operation, ValueInfo
from nnsched._loadtest import traffic, workload
from nnsched._loadtest.jobs import StreamSteps
from nnsched._loadtest.loading import loading_between
from nnsched._loadtest.progress import Progress
from nnsched._loadtest.scenario import After, Scenario, Stream, blaming, model_of
from nnsched._loadtest.shares import StreamWork
from nnsched._loadtest.traffic import Miss, Run, Values
from nnsched._loadtest.workload import Inputs, Workload
from nnsched._timing import Timing

_SECONDS_TO_WARM = 3600
_OPTIONS_OF_COMPILE = (
    *("devices", "preference", "reduced_precision", "max_batch", "max_queued", "replicas", "keep_loaded"),
    *("signature", "outputs"),
)


@contextlib.asynccontextmanager
async def serving(scenario: Scenario, path: Path, progress: Progress) -> AsyncIterator["RuntimeService"]:
    # Every unload is then for want of room, and shows that the models do not fit.
    async with Runtime(devices_of(scenario), model_memory=scenario.budget, unload_after=None) as runtime:
        service = RuntimeService(runtime, scenario, path, progress)
        for stream in scenario.streams:
            with blaming(stream):
                await service.add(stream)
        yield service


class RuntimeService:
    name = "nnsched"

    def __init__(self, runtime: Runtime, scenario: Scenario, path: Path, progress: Progress) -> None:
        self._runtime, self._scenario, self._path, self._progress = runtime, scenario, path, progress
        self.workloads: dict[str, Workload] = {}
        self._compiled: dict[Hashable, CompiledModel] = {}
        self._models: dict[str, CompiledModel] = {}  # by stream
        self._work = StreamWork()
        self._steps: StreamSteps | None = None  # while it traces
        self._shares: dict[str, float] = {}  # of the cores, by model
        self._loading_memory = self._workers_peak = 0
        self._waited: dict[str, float] = collections.defaultdict(float)  # for loads, by model

    async def add(self, stream: Stream) -> None:
        fed = await self._example_of_feed(stream)
        make = functools.partial(workload.make, stream, path=self._path, seed=self._scenario.seed, fed=fed)
        model = self._models[stream.name] = await self._compile(stream, make)
        work = make(model.inputs)
        if self._is_whole(model):
            work = dataclasses.replace(work, device=model.plan.steps[0].device)
        if stream.turns:  # a decoder reads the same large inputs at each turn, and nobody would copy them each time
            shared = {name: self._shared(each) for name, each in work.inputs.items() if model.inputs[name].is_numeric}
            work = dataclasses.replace(work, inputs=work.inputs | shared)
        self.workloads[stream.name] = work
        async with self._doing(f"warming up {stream.name}"):
            self._new_state(work)  # which checks it
            for _ in range(self._scenario.warmup):
                await self._warm(work)

    async def play(self, run: Run, offsets: traffic.Offsets) -> None:
        before, run.loading_memory = self._runtime.stats(), self._loading_memory
        self._work.start_again()
        self._waited.clear()
        self._workers_peak = before["memory"]["workers"]
        serves = {
            name: functools.partial(self._request, work, work.requests(), self._new_state(work))
            for name, work in self.workloads.items()
        }
        streams = {model.name: self._users(model.name) for model in self._compiled.values()}
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as tracing:
            trace, steps = Path(folder, "trace.json"), StreamSteps()
            tracing.enter_context(self._tracing(trace, steps))

            def tick() -> None:
                self._take_figures(run, before)
                # Each result has taken a job, so the timeline is full. A longer trace would only slow the test.
                if sum(map(len, run.outcomes.values())) - run.missed.total() > traffic.SPANS_KEPT:
                    tracing.close()
                self._progress.playing(run)

            await traffic.Player(run, self._scenario.streams, serves).play(offsets, tick)
            tracing.close()
            for span in steps.spans_in(trace, streams):
                run.add_span(span)
        run.loading = loading_between(
            before, self._runtime.stats(), streams=streams, waited=self._waited, peak=self._workers_peak
        )
        for model, share in self._shares.items():
            run.shares |= self._work.divide(share, self._users(model))

    @contextlib.contextmanager
    def _tracing(self, trace: Path, steps: StreamSteps) -> Iterator[None]:
        self._steps = steps
        try:
            with self._runtime.trace(trace):
                yield
        finally:
            self._steps = None

    def _note_timing(self, stream: Stream, timing: Timing) -> None:
        model = self._models[stream.name].name
        self._waited[model] += timing.loading
        if self._steps:
            self._steps.add(stream.name, model, timing)

    def _doing(self, what: str) -> contextlib.AbstractAsyncContextManager[None]:
        def note_memory() -> None:
            self._loading_memory = max(self._loading_memory, self._runtime.stats()["memory"]["resident"])

        return self._progress.doing(what, note_memory)

    async def _example_of_feed(self, stream: Stream) -> Inputs:
        if not (stream.feed and isinstance(stream.arrivals, After)):
            return {}
        source = self.workloads[stream.arrivals.stream]
        result = await self._warm(source)
        unknown = [output for output in stream.feed.values() if output not in result]
        if unknown:
            raise InvalidRequestError(f"feed has {unknown[0]!r}, but {source.stream.name!r} gives {list(result)}")
        return {name: result[output] for name, output in stream.feed.items()}

    async def _compile(self, stream: Stream, make: Callable[[Mapping[str, ValueInfo]], Workload]) -> CompiledModel:
        """Streams that agree on a model and its settings share it, and so its queues and batches."""

        def placement(operation: Operation) -> str | None:
            return next((rule.device for rule in stream.placement if rule.covers(operation)), None)

        source = model_of(stream, self._path)
        options = {name: getattr(stream, name) for name in _OPTIONS_OF_COMPILE}
        identity = source.resolve() if isinstance(source, Path) else id(source)
        key = identity, stream.placement, frozenset(stream.pad.items()), *options.values()
        if key in self._compiled:
            return self._compiled[key]
        options |= {"priority": stream.priority, "placement": placement if stream.placement else None}
        async with self._doing(f"compiling the model of {stream.name}"):
            model = await self._runtime.compile(source, **options)
        allowed = {name: info for name, info in self._runtime.devices.items() if name in (stream.devices or [name])}
        rivals = [name for name, info in allowed.items() if not info.capabilities.is_last_resort]
        # Measuring plans and testing `pad` both need a sample, which can be made only once the inputs are known.
        if (len(rivals) > 1 and not self._is_whole(model)) or stream.pad:
            await model.aclose()
            sample = next(make(model.inputs).requests())
            async with self._doing(f"measuring the model of {stream.name} on {', '.join(rivals)}"):
                model = await self._runtime.compile(source, sample=sample, pad=stream.pad, **options)
        self._compiled[key] = model
        return model

    def _is_whole(self, model: CompiledModel) -> bool:
        """A whole model has no plans to be measured. It shows by its one operation, which is named for its format."""
        steps, devices = model.plan.steps, self._runtime.devices
        return any(each.type in devices[step.device].formats for step in steps for each in step.operations)

    def _shared(self, array: Any) -> Any:
        shared = self._runtime.empty(array.shape, array.dtype)
        shared[...] = array
        return shared

    async def _warm(self, work: Workload) -> Values:
        """With a deadline if it will have one, as its worker then keeps its pages while the others are set up."""
        deadline = time.monotonic() + _SECONDS_TO_WARM if self._scenario.has_deadline(work.stream) else None
        return await self._turns(work, self._new_state(work), work.inputs, deadline)

    def _new_state(self, work: Workload) -> State | None:
        model = self._models[work.stream.name]
        return None if work.stream.state is None else model.state(work.carry, initial=work.initial)

    async def _turns(self, work: Workload, state: State | None, first: Inputs, deadline: float | None) -> Values:
        stream, result = work.stream, None
        for inputs in work.turns(first):
            key = stream.name if stream.supersede and result is None else None
            execution = self._models[stream.name].submit(
                inputs, priority=stream.priority, deadline=deadline, supersede=key, state=state
            )
            result = await execution
            self._work.finished(stream.name, result.timing.on_device)
            self._note_timing(stream, result.timing)
        assert result is not None
        return result

    async def _request(
        self, work: Workload, requests: Iterator[Inputs], lasting: State | None, deadline: float, fed: Values
    ) -> Values:
        try:
            state = self._new_state(work) if work.stream.turns else lasting
            return await self._turns(work, state, {**next(requests), **fed}, deadline)
        except nnsched.DeadlineMissedError as error:
            self._work.missed(work.stream.name, error.timing.on_device)
            self._note_timing(work.stream, error.timing)
            behind = {", ".join(self._users(name)) or name: seconds for name, seconds in error.behind.items()}
            raise Miss(error.phase, behind=behind) from None
        except nnsched.SupersededError:
            raise Miss("superseded") from None
        except nnsched.ResourceExhaustedError:
            raise Miss("dropped") from None
        except nnsched.Error as error:
            raise Miss("failed", error=str(error)) from None

    def _users(self, model: str) -> list[str]:
        return [stream for stream, each in self._models.items() if each.name == model]

    def _take_figures(self, run: Run, before: Mapping[str, Any]) -> None:
        now, seconds = self._runtime.stats(), time.monotonic() - run.start
        run.memory.append(now["memory"]["resident"])
        self._workers_peak = max(self._workers_peak, now["memory"]["workers"])
        for name, device in now["devices"].items():
            run.use[name] = (device["busy"] - before["devices"][name]["busy"]) / seconds
        for model, use in now["time"].items():
            self._shares[model] = (use["of_the_cores"] - before["time"][model]["of_the_cores"]) / seconds


def devices_of(scenario: Scenario) -> list[Device] | None:
    devices = []
    for entry in scenario.devices or ():
        if isinstance(entry, str):
            devices.append(Device(entry))
            continue
        misplaced = entry.options.keys() & {"driver", "name", "cores"}
        if misplaced:
            raise InvalidRequestError(f"`{min(misplaced)}` belongs beside a device's `options`, not among them")
        devices.append(Device(entry.driver, name=entry.name, cores=entry.cores, **entry.options))
    return None if scenario.devices is None else devices
