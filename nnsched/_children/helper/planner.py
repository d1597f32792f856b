"""In the helper: one loaded model, placed and cut in as many ways as are asked for."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from nnsched import _model
from nnsched._children.helper.splitter import SplitContext, Splitter
from nnsched._errors import DeviceLostError, UnsupportedError
from nnsched._graph import Shape
from nnsched._memory.values import Inline
from nnsched._planning import proposals
from nnsched._planning.plan import Plan, Step
from nnsched._planning.setup import HOME_ENGINES, Setup
from nnsched._planning.steps import StepOutline
from nnsched.driver import PreparedStep, PrepareOptions, StepModel, find_driver

# The boundaries of any more would cost more than a device could gain, and so would preparing them to find that out.
_MOST_STEPS_PROPOSED = 64
# Asking about fewer operations costs less than a wrong presumption would.
_FEWEST_TO_PRESUME = 100


def at_home(step: StepModel, options: Mapping[str, Any] | None = None) -> PreparedStep:
    """`options` are for the home engine's driver."""
    return find_driver(HOME_ENGINES[step.format].driver)(**options or {}).prepare(step, PrepareOptions())


def presumable(model: _model.View, setup: Setup) -> str | None:
    """The device that need not be asked about this model, if there is one.

    Asking about each operation is slow, and the home engine takes nearly every model. So where all devices are CPUs it
    is simply given a large one, and the drivers are asked only if that fails.
    """
    # LiteRT finds a missing operation only once it has the sizes of a request.
    device = setup.favourite()
    if model.format == "tflite" or not device:
        return None
    operations = [operation for position in range(len(model.graph.nodes)) for operation in model.listed(position)]
    if len(operations) < _FEWEST_TO_PRESUME and not model.is_whole and not model.notes:
        return None
    domains = {operation.domain for operation in operations} - {""}
    # ONNX Runtime loads a model with inputs or outputs of the narrow types, and then cannot run it.
    is_plain = all(info.dtype.type.__module__ == "numpy" for info in (*model.inputs(), *model.outputs()))
    return device if is_plain and domains.issubset(setup.devices[device].description.extensions) else None


def _values_by_rows(model: _model.View, setup: Setup) -> set[str]:
    try:
        return model.values_by_rows(reduced_precision=setup.options.reduced_precision) if setup.batched else set()
    except Exception:  # whatever the cause, a model that was not asked to batch has to load as it would without
        if setup.must_batch:
            raise
        return set()


class Planner:
    def __init__(self, model: _model.View, shared: SplitContext) -> None:
        self._model, self._setup, self._faults = model, shared.setup, shared.faults
        self._splitter, self._is_presumed = Splitter(model, shared), shared.presumed is not None
        self._seen: list[object] = []
        self._work = functools.cache(lambda shapes: model.estimate_work(dict(shapes)))
        self._by_rows = _values_by_rows(model, self._setup)

    def declared(self) -> Plan:
        """By what the devices say of themselves."""
        try:
            outlines = self._splitter.split({})
        except UnsupportedError:
            if self._faults:
                raise DeviceLostError("; ".join(self._faults.values())) from None
            raise
        self._seen.append(_layout(outlines))
        device = self._setup.moved_to
        if device:
            lacks: list[str] = []
            plan = self._cut("replica", self._splitter.moved(outlines, device, lacks))
            return msgspec.structs.replace(plan, lack=next(iter(lacks), "it could add nothing to the plan"))
        return self._cut("by declared time", outlines)

    def by_device(self, shapes: dict[str, Shape]) -> Iterator[Plan | None]:
        """Each device with all that it supports, and with only its large islands."""
        setup = self._setup
        devices = setup.worth_measuring()
        devices.sort(key=lambda name: (setup.devices[name].description.capabilities.time, not setup.is_home(name)))
        for device in devices:
            outlines = self._splitter.split(self._splitter.all_on(device))
            yield self._propose(f"{device} where it can", outlines)
            outlines = [outline for outline in outlines if outline.device in self._setup.devices]
            used = {outline.device for outline in outlines}
            others = [name for name in devices if name != device and name in used]
            if others:
                for wishes in proposals.without_islands(outlines, device, others[0], self._work(tuple(shapes.items()))):
                    yield self._propose(f"{device} for large parts", self._splitter.split(wishes))

    def combined(self, shapes: dict[str, Shape], speeds: dict[str, float]) -> Iterator[Plan | None]:
        """Several devices at work together, given their measured speeds."""
        rivals = {name: facts.rivals for name, facts in self._setup.devices.items()}
        apart, work = proposals.apart(speeds, rivals), self._work(tuple(shapes.items()))
        wishes = proposals.branches(self._model.graph, work, apart if len(apart) > 1 else speeds)
        if wishes:
            yield self._propose("parallel branches", self._splitter.split(wishes))

    def narrow(self, device: str) -> Plan:
        """A small model loses more by waking threads than it gains from them."""
        return self._cut("on one thread", self._splitter.split(self._splitter.all_on(device)), threads=1)

    def expected(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """The results of the home engine, if that can run the whole model on these inputs."""
        graph = self._model.graph
        try:
            results = self._at_home.execute([inputs[name] for name in graph.inputs], [None] * len(graph.outputs))
        except Exception:  # its errors share no other base
            return None
        return dict(zip(graph.outputs, results, strict=True))

    @functools.cached_property
    def _at_home(self) -> PreparedStep:
        graph = self._model.graph
        step = self._splitter.cutter.cut(range(len(graph.nodes)), graph.inputs, list(graph.outputs.values()))
        homes = (facts.config.options for name, facts in self._setup.devices.items() if self._setup.is_home(name))
        return at_home(step, next(homes, None))

    def _propose(self, name: str, outlines: Sequence[StepOutline]) -> Plan | None:
        layout = _layout(outlines)
        if layout in self._seen:
            return None
        self._seen.append(layout)
        try:
            return self._cut(name, outlines) if len(outlines) <= _MOST_STEPS_PROPOSED else None
        except UnsupportedError:  # a value of unknown type would cross a cut
            return None

    def _cut(self, name: str, outlines: Sequence[StepOutline], threads: int | None = None) -> Plan:
        model, pins = self._model, self._splitter.pins
        steps: list[Step] = []
        self._splitter.cut(outlines, steps, self._by_rows, threads)
        devices = {step.device for step in steps if step.device}
        if len(devices) == 1:
            name = f"{devices.pop()} {name}" if threads else devices.pop()
        return Plan(
            name=name,
            steps=steps,
            inputs=model.inputs(),
            outputs=model.outputs(),
            output_values=dict(model.graph.outputs),
            metadata=model.metadata,
            header=model.header,
            variables=dict(model.variables),
            defaults={name: msgspec.structs.astuple(Inline.of(array)) for name, array in model.defaults.items()},
            overridable=model.overridable,
            movable=any(position not in pins and not node.implicit for position, node in enumerate(model.graph.nodes)),
            tolerances={} if self._is_presumed else model.tolerances,  # they are for comparing engines
            is_presumed=self._is_presumed,
            faults=dict(self._faults),
        )


def _layout(outlines: Sequence[StepOutline]) -> list[object]:
    """Equal for outlines that would run alike."""
    return [(outline.device, outline.positions, list(map(_layout, outline.bodies))) for outline in outlines]
