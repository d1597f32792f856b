"""The helper process: loads, places and cuts models, where a stall or a crash harms nobody."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from nnsched import _model, _planning
from nnsched._errors import DeviceLostError, InvalidModelError, describe
from nnsched._workers import messages
from nnsched._workers.adapter import AdaptedDriver
from nnsched._workers.channel import ChildEnd
from nnsched.driver import Driver, Level, Preference


class Helper:
    def __init__(self, control: ChildEnd) -> None:
        self._control = control
        self._configs: dict[str, tuple[messages.Configure, list[int]]] = {}
        self._driver = functools.cache(lambda name: AdaptedDriver(*self._configs[name]))
        self._loaded: tuple[_model.OnnxModel, _model.ModelFile] | None = None
        self._files = contextlib.ExitStack()

    def serve(self) -> None:
        for request in self._control:
            try:
                reply = self._handle(request)
            except Exception as error:
                reply = messages.Failure.of(error, InvalidModelError)
            if not isinstance(reply, messages.Loaded):
                self._forget()
            self._control.send(reply)

    def _handle(self, request: messages.Request) -> messages.Reply:
        match request:
            case messages.Configure():
                descriptors = [self._control.descriptors.popleft() for _ in request.descriptor_options]
                self._configs[request.name] = request, descriptors
            case messages.Load():
                return self._load(request)
            case messages.Split():
                return self._split(request)
        return messages.Ok()

    def _forget(self) -> None:
        self._loaded = None
        self._files.close()

    def _load(self, request: messages.Load) -> messages.Loaded:
        fd = self._control.descriptors.popleft()
        self._files.callback(os.close, fd)
        if request.path is None:
            with open(self._control.descriptors.popleft(), "rb") as given:
                given.seek(0)
                source: Path | bytes = given.read()
        else:
            source = Path(os.fsdecode(request.path))
        file = _model.ModelFile(fd)
        model = _model.load(source, file)
        self._loaded = model, file
        operations = [node.operation for node in model.graph.nodes if not node.implicit]
        return messages.Loaded(sorted(operations, key=lambda operation: operation.index))

    def _split(self, request: messages.Split) -> messages.Planned:
        assert self._loaded is not None
        model, file = self._loaded
        nodes, options = model.graph.nodes, request.options
        devices = {name: facts.description for name, facts in request.devices.items()}
        cutter = _model.Cutter(model, file.view())
        levels = functools.cache(lambda: _model.required_levels(model))

        def typing_drivers() -> Iterator[Driver]:
            return (self._driver(name).driver for name, device in devices.items() if device.level >= Level.L3)

        def support(name: str) -> list[bool]:
            level = devices[name].level
            shown = [position for position in range(len(nodes)) if level == Level.L5 or levels()[position] <= level]
            try:
                answers = self._driver(name).supported_operations(_model.Query(cutter, shown)) if shown else []
            except Exception as error:
                raise DeviceLostError(f"device {name!r} cannot say what it supports: {describe(error)}") from error
            supported = dict(zip(shown, answers, strict=True))
            return [supported.get(position, False) for position in range(len(nodes))]

        _model.learn_types(cutter, typing_drivers)
        by_rows = _model.values_by_rows(model, reduced_precision=options.reduced_precision) if request.batched else None
        frugal = options.preference is Preference.LOW_POWER
        candidates = [
            _planning.Candidate(name, able.power if frugal else able.time, functools.partial(support, name))
            for name, able in ((name, device.capabilities) for name, device in devices.items())
        ]
        position_of = {node.operation.index: position for position, node in enumerate(nodes)}
        pins = {position_of[index]: device for index, device in request.pins.items()}

        steps = []
        cuts = _planning.form_steps(model.graph, _planning.place(model.graph, candidates, pins))
        cores = {name: facts.cores for name, facts in request.devices.items()}
        rivals = {name: facts.rivals for name, facts in request.devices.items()}
        for cut, threads in zip(cuts, _planning.count_threads(cuts, cores, rivals, options.preference), strict=True):
            step = cutter.cut(cut.positions, cut.inputs, cut.outputs)
            code = messages.StepCode(*file.append([step.graph]), step.inputs, step.outputs, threads)
            operations = tuple(nodes[position].operation for position in cut.positions if not nodes[position].implicit)
            batches = by_rows is not None and bool(cut.inputs) and by_rows.issuperset((*cut.inputs, *cut.outputs))
            steps.append(messages.PlannedStep(cut.device, operations, cut.reason, code, batches))
        return messages.Planned(steps, model.inputs(), model.outputs(), dict(model.graph.outputs), model.metadata)
