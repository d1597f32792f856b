"""In the helper: one loaded model, placed and cut in as many ways as are asked for."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from nnsched import _model, _planning
from nnsched._errors import DeviceLostError, UnsupportedError, describe
from nnsched._graph import Shape
from nnsched._planning import proposals, tokens
from nnsched._workers import messages
from nnsched._workers.adapter import AdaptedDriver
from nnsched.driver import Driver, Level, Preference, PrepareOptions, find_driver

# The boundaries of any more would cost more than a device could gain, and so would preparing them to find that out.
_MOST_STEPS_PROPOSED = 64


class Planner:
    def __init__(
        self,
        model: _model.OnnxModel,
        file: _model.ModelFile,
        setup: messages.Setup,
        driver: Callable[[str], AdaptedDriver],
        context: bytes | None,
    ) -> None:
        """`context` goes into the steps' tokens. Without it, they have none."""
        self._model, self._file, self._setup, self._driver, self._context = model, file, setup, driver, context
        self._cutter = _model.Cutter(model, file.view())
        self._levels = functools.cache(lambda: _model.required_levels(model))
        self._seen: list[dict[int, str]] = []
        self._work = functools.cache(lambda shapes: _model.estimate_work(model, dict(shapes)))
        position_of = {node.operation.index: position for position, node in enumerate(model.graph.nodes)}
        self._pins = {position_of[index]: device for index, device in setup.pins.items()}

        _model.learn_types(self._cutter, self._typing_drivers)
        reduced = setup.options.reduced_precision
        self._by_rows = _model.values_by_rows(model, reduced_precision=reduced) if setup.batched else set()
        frugal = setup.options.preference is Preference.LOW_POWER
        self._candidates = [
            _planning.Candidate(
                name, able.power if frugal else able.time, functools.cache(functools.partial(self._support, name))
            )
            for name, able in ((name, facts.description.capabilities) for name, facts in setup.devices.items())
        ]

    def declared(self) -> messages.Planned:
        """By what the devices say of themselves."""
        placement = _planning.place(self._model.graph, self._candidates, self._pins)
        self._seen.append(placement.devices)
        return self._cut("by declared time", _planning.form_steps(self._model.graph, placement))

    def by_device(self, shapes: dict[str, Shape]) -> Iterator[messages.Planned | None]:
        """Each device with all that it supports, and with only its large islands."""
        devices = sorted(
            self._setup.contenders(), key=lambda name: self._setup.devices[name].description.capabilities.time
        )
        everything = range(len(self._model.graph.nodes))
        for device in devices:
            placement = self._place(dict.fromkeys(everything, device))
            cuts = _planning.form_steps(self._model.graph, placement)
            yield self._propose(f"{device} where it can", placement)
            if others := [name for name in devices if name != device and any(cut.device == name for cut in cuts)]:
                for wishes in proposals.without_islands(cuts, device, others[0], self._work(tuple(shapes.items()))):
                    yield self._propose(f"{device} for large parts", self._place(wishes))

    def combined(self, shapes: dict[str, Shape], speeds: dict[str, float]) -> Iterator[messages.Planned | None]:
        """Several devices at work together, given their measured speeds."""
        rivals = {name: facts.rivals for name, facts in self._setup.devices.items()}
        apart, work = proposals.apart(speeds, rivals), self._work(tuple(shapes.items()))
        if self._setup.options.preference is Preference.THROUGHPUT:
            if len(apart) > 1 and any(work):
                yield self._propose("pipeline", self._place(proposals.pipeline(work, apart)))
        elif wishes := proposals.branches(self._model.graph, work, apart if len(apart) > 1 else speeds):
            yield self._propose("parallel branches", self._place(wishes))

    def narrow(self, device: str) -> messages.Planned:
        """A small model loses more by waking threads than it gains from them."""
        placement = self._place(dict.fromkeys(range(len(self._model.graph.nodes)), device))
        return self._cut("on one thread", _planning.form_steps(self._model.graph, placement), threads=1)

    def expected(self, samples: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """ONNX Runtime's results, if it can run the whole model."""
        graph = self._model.graph
        try:
            step = self._cutter.cut(range(len(graph.nodes)), graph.inputs, list(graph.outputs.values()))
            prepared = find_driver("onnxruntime")().prepare(step, PrepareOptions())
            runs = [
                prepared.execute([each[name] for name in graph.inputs], [None] * len(graph.outputs)) for each in samples
            ]
        except Exception:  # its errors share no other base
            return None
        return [dict(zip(graph.outputs, results, strict=True)) for results in runs]

    def _place(self, wishes: Mapping[int, str]) -> _planning.Placement:
        return _planning.place(self._model.graph, self._candidates, self._pins, wishes)

    def _propose(self, name: str, placement: _planning.Placement) -> messages.Planned | None:
        if placement.devices in self._seen:
            return None
        self._seen.append(placement.devices)
        cuts = _planning.form_steps(self._model.graph, placement)
        try:
            return self._cut(name, cuts) if len(cuts) <= _MOST_STEPS_PROPOSED else None
        except UnsupportedError:  # a value of unknown type would cross a cut
            return None

    def _cut(self, name: str, cuts: list[_planning.Cut], threads: int | None = None) -> messages.Planned:
        model, setup = self._model, self._setup
        cores = {device: threads or facts.cores for device, facts in setup.devices.items()}
        rivals = {device: facts.rivals for device, facts in setup.devices.items()}
        counts = _planning.count_threads(cuts, cores, rivals, setup.options.preference)
        if len(devices := {cut.device for cut in cuts}) == 1:
            name = f"{devices.pop()} {name}" if threads else devices.pop()
        movable = any(
            position not in self._pins and not node.implicit for position, node in enumerate(model.graph.nodes)
        )
        return messages.Planned(
            name,
            list(map(self._step, cuts, counts)),
            model.inputs(),
            model.outputs(),
            dict(model.graph.outputs),
            model.metadata,
            movable,
            _model.is_reproducible(model),
        )

    def _step(self, cut: _planning.Cut, threads: int) -> messages.PlannedStep:
        step, nodes = self._cutter.cut(cut.positions, cut.inputs, cut.outputs), self._model.graph.nodes
        code = messages.StepCode(*self._file.append([step.graph]), step.inputs, step.outputs, threads)
        operations = tuple(nodes[position].operation for position in cut.positions if not nodes[position].implicit)
        batches = bool(cut.inputs) and self._by_rows.issuperset((*cut.inputs, *cut.outputs))
        token = None
        if self._context is not None:
            facts, options = (
                self._setup.devices[cut.device],
                msgspec.structs.replace(self._setup.options, threads=threads),
            )
            device = facts.config, facts.description
            indices = [nodes[position].operation.index for position in cut.positions]
            # The same operations make another graph when other values leave the step.
            token = tokens.step_token(tokens.digest(self._context, step.graph), device, options, "", indices)
        files = self._driver(cut.device).cache_files_needed()
        return messages.PlannedStep(cut.device, operations, cut.reason, code, batches, token, files)

    def _typing_drivers(self) -> Iterator[Driver]:
        devices = self._setup.devices
        return (self._driver(name).driver for name in devices if devices[name].description.level >= Level.L3)

    def _support(self, name: str) -> list[bool]:
        level, positions = self._setup.devices[name].description.level, range(len(self._model.graph.nodes))
        shown = [position for position in positions if level == Level.L5 or self._levels()[position] <= level]
        try:
            answers = self._driver(name).supported_operations(_model.Query(self._cutter, shown)) if shown else []
        except Exception as error:
            raise DeviceLostError(f"device {name!r} cannot say what it supports: {describe(error)}") from error
        supported = dict(zip(shown, answers, strict=True))
        return [supported.get(position, False) for position in positions]
