"""In the helper: places and cuts one graph, and the bodies of its control flow where no device takes that whole."""

import contextlib
import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from nnsched import _model
from nnsched._children.helper.support import Consult, Support
from nnsched._errors import UnsupportedError
from nnsched._memory.values import Inline
from nnsched._planning import tokens
from nnsched._planning.placement import place
from nnsched._planning.plan import Reason, Step
from nnsched._planning.setup import Inexact, Setup
from nnsched._planning.steps import StepOutline, form_steps
from nnsched._planning.threads import count_threads, is_tiny
from nnsched.driver import Level, StepModel


@dataclasses.dataclass(frozen=True)
class SplitContext:
    """What all the graphs of one model have in common. `context` goes into the steps' tokens, if they have any."""

    file: _model.ModelFile
    weights: memoryview
    setup: Setup
    consult: Consult
    context: bytes | None
    presumed: str | None = None  # a device that counts as supporting everything
    faults: dict[str, str] = dataclasses.field(default_factory=dict)


class Splitter:
    def __init__(
        self,
        model: _model.View,
        shared: SplitContext,
        *,
        path: str = "",
        shunned: Container[str] = (),
        doubts: Mapping[str, str] | None = None,
    ) -> None:
        """`path` leads to this graph from the main one.

        The `shunned` devices have failed at something around it, and `doubts` says what others differ in there.
        """
        self._model, self._shared, self._path, self._shunned = model, shared, path, shunned
        setup, positions = shared.setup, range(len(model.graph.nodes))
        position_of = {node.operation.index: position for position, node in enumerate(model.graph.nodes)}
        self._barred = {(position_of[index], device) for at, index, device in setup.barred if at == path}
        self._kept = {position_of[index]: device for at, index, device in setup.kept if at == path}
        self._declined = {position_of[index] for at, index in setup.declined if at == path}
        self._homes = list(filter(setup.is_home, setup.devices))
        pins = {} if path else {position_of[index]: device for index, device in setup.pins.items()}
        self.pins = dict(pins.items() - self._barred)

        cutter = functools.cache(lambda ceiling: model.cutter(shared.weights, ceiling))
        model.learn_types(shared.weights, self._ask_types)
        self.cutter = cutter(None)
        self._support = {}
        for name, facts in setup.devices.items():
            barred = positions if name in shunned else {position for position, its in self._barred if its == name}
            self._support[name] = Support(
                name,
                setup,
                model,
                cutter=cutter(facts.description.opsets.get("")),
                barred=barred,
                kept={position for position, its in self._kept.items() if its == name},
                doubt=(doubts or {}).get(name),
                is_for_home=self._is_for_home,
                consult=None if name == shared.presumed else shared.consult,
                faults=shared.faults,
            )
        self._candidates = [support.candidate() for support in self._support.values()]

    def split(self, wishes: Mapping[int, str]) -> list[StepOutline]:
        """Places every node, on the device in `wishes` if it can. The wish for an If or a Loop covers its bodies."""
        kind_of, wishes = self._model.kind_of_work, {**self._kept, **wishes}
        graph = self._model.graph
        placement = place(graph, self._candidates, self.pins, wishes, steered=self._opened, kind_of=kind_of)
        for position in self._kept.keys() & placement.reasons.keys():
            if placement.reasons[position] is Reason.MEASURED:
                placement.reasons[position] = Reason.KEPT
        bodies = {}
        for position, (_, inner) in self._opened.items():
            try:
                bodies[position] = tuple(each.split(each.all_on(wishes.get(position))) for each in inner)
            except UnsupportedError as error:
                raise UnsupportedError(f"inside {graph.nodes[position].operation}, {error}") from None
        outlines = form_steps(graph, placement)
        return [dataclasses.replace(outline, bodies=bodies.get(outline.positions[0], ())) for outline in outlines]

    def moved(self, outlines: Sequence[StepOutline], device: str, lacks: list[str]) -> list[StepOutline]:
        """With every step on that device that could run there unchanged.

        `lacks` gets the reason for each that cannot.
        """
        moved, rivals = [], self._shared.setup.devices[device].rivals
        for outline in outlines:
            if outline.bodies:
                inner = zip(self._opened[outline.positions[0]][1], outline.bodies, strict=True)
                outline = dataclasses.replace(
                    outline, bodies=tuple(each.moved(body, device, lacks) for each, body in inner)
                )
            elif outline.device not in (device, *rivals) and self.pins.keys().isdisjoint(outline.positions):
                lack = next(filter(None, map(self._support[device].lack, outline.positions)), None)
                if lack:
                    lacks.append(lack)
                else:
                    outline = dataclasses.replace(outline, device=device, reasons=(Reason.REPLICA,))
            moved.append(outline)
        return moved

    def all_on(self, device: str | None) -> dict[int, str]:
        return dict.fromkeys(range(len(self._model.graph.nodes)), device) if device else {}

    def cut(
        self, outlines: Sequence[StepOutline], steps: list[Step], by_rows: Container[str], threads: int | None
    ) -> list[int]:
        """Add to `steps`. Returns the numbers of those that are directly in this graph."""
        setup, numbers = self._shared.setup, []
        cores = {device: threads or facts.cores for device, facts in setup.devices.items()}
        rivals = {device: facts.rivals for device, facts in setup.devices.items()}
        counts = count_threads(outlines, cores, rivals, setup.options.preference)
        for outline, count in zip(outlines, counts, strict=True):
            if outline.bodies:
                inner = zip(self._opened[outline.positions[0]][1], outline.bodies, strict=True)
                step = self._control_step(outline, [each.cut(body, steps, (), threads) for each, body in inner])
            else:
                step = self._step(outline, count, by_rows)
            numbers.append(len(steps))
            steps.append(step)
        return numbers

    @functools.cached_property
    def _opened(self) -> dict[int, tuple[_model.Opened, list["Splitter"]]]:
        """The control flow that the runtime steers. A last resort keeps only what no other device could help with."""
        model, found = self._model, {}
        for position, node in enumerate(model.graph.nodes):
            if position in self.pins or not model.can_open(position) or self._may_go_whole(position):
                continue
            has_last_resort = any(support.flags[position] for support in self._support.values())
            try:
                opened, inner = self._open(position)
                if not has_last_resort or any(each.has_work_for_a_contender() for each in inner):
                    self.cutter.cut([position], node.inputs, node.outputs)  # raises if a type at its edge is unknown
                    found[position] = opened, inner
            except UnsupportedError:
                if not has_last_resort:
                    raise
        return found

    def _open(self, position: int) -> tuple[_model.Opened, list["Splitter"]]:
        opened = self._model.open(position, self._shared.weights)
        operation = self._model.graph.nodes[position].operation
        shunned = {name for name in self._support if name in self._shunned or (position, name) in self._barred}
        owner = f"{operation.type} {operation.index}"
        if self._path:
            owner = f"{self._path}/{owner}"
        # A body cannot see what its results lead to.
        doubts = {name: why for name, support in self._support.items() if (why := support.difference(position))}
        return opened, [
            Splitter(graph, self._shared, path=f"{owner}/{body.name}", shunned=shunned, doubts=doubts)
            for graph, body in zip(opened.models, opened.control.bodies, strict=True)
        ]

    def _is_for_home(self, position: int) -> bool:
        """Whether the home engine could run the node, so that any other engine needs evidence to get it."""
        if self._shared.setup.inexact is Inexact.FREELY or position in self._declined:
            return False
        if self._model.graph.nodes[position].implicit:  # a mere copy goes with its neighbours
            return False
        # With none among the devices, it has failed and been left out.
        return not self._homes or any(self._support[name].could_run(position) for name in self._homes)

    def _is_guest(self, outline: StepOutline) -> bool:
        if outline.device not in self._shared.setup.guests or set(outline.reasons) == {Reason.PINNED}:
            return False
        return any(position not in self.pins and self._is_for_home(position) for position in outline.positions)

    def _may_go_whole(self, position: int) -> bool:
        """Whether an If or a Loop may go to one device whole, rather than be opened.

        If the home engine cannot run it, another engine's results could not be checked. It is then opened, so that the
        home engine gets all that it can of the bodies.
        """
        setup = self._shared.setup
        if setup.inexact is Inexact.FREELY or self._is_for_home(position):
            return self._has_contender(position)
        return any(support.flags[position] for name, support in self._support.items() if setup.is_exact(name))

    def _has_contender(self, position: int) -> bool:
        contenders = [each for each in self._candidates if each.name in self._shared.setup.contenders()]
        contenders.sort(key=lambda each: (each.cost, each.defers))
        return any(each.support()[position] and not each.is_inexact(position) for each in contenders)

    def has_work_for_a_contender(self) -> bool:
        real = (position for position, node in enumerate(self._model.graph.nodes) if node.role != "reshape")
        return any(map(self._has_contender, real)) or bool(self._opened)

    def _ask_types(self, step: StepModel, level: Level) -> list[np.dtype[Any]]:
        for name, facts in self._shared.setup.devices.items():
            if facts.description.level >= level:
                with contextlib.suppress(Exception), self._shared.consult(name) as driver:
                    dtypes = driver.infer_types(step)
                    if dtypes:
                        return dtypes
        return []

    def _control_step(self, outline: StepOutline, bodies: list[list[int]]) -> Step:
        opened, _ = self._opened[outline.positions[0]]
        edges = self.cutter.cut(outline.positions, outline.inputs, outline.outputs)
        return Step(
            device="",
            operations=(opened.control.operation,),
            inputs=edges.inputs,
            outputs=edges.outputs,
            subgraph=self._path,
            loops=opened.control.operation.type == "Loop",
            control=opened.control,
            bodies=tuple(map(tuple, bodies)),
            constants={name: msgspec.structs.astuple(Inline.of(array)) for name, array in opened.constants.items()},
        )

    def _step(self, outline: StepOutline, threads: int, by_rows: Container[str]) -> Step:
        support, nodes = self._support[outline.device], [self._model.graph.nodes[each] for each in outline.positions]
        cut = support.cutter.cut(outline.positions, outline.inputs, outline.outputs)
        offset, length = self._shared.file.append([cut.graph])
        has_loop = self._model.has_loop(outline.positions)
        is_plain = not has_loop and not any(node.operation.domain for node in nodes)
        if is_plain and is_tiny([*cut.inputs, *cut.outputs], len(cut.graph) + len(cut.weights)):
            threads = 1
        with self._shared.consult(outline.device) as driver:
            files = driver.cache_files_needed()
        differences = zip(nodes, map(support.difference, outline.positions), strict=True)
        is_guest = self._is_guest(outline)
        given = () if self._path else self._model.graph.inputs
        return Step(
            device=outline.device,
            operations=tuple(node.operation for node in nodes if not node.implicit),
            inputs=cut.inputs,
            outputs=cut.outputs,
            subgraph=self._path,
            loops=has_loop,
            is_single_use=self._model.leaves_state(outline.positions),
            is_seeded=any(node.is_seeded for node in nodes),
            is_at_home=self._shared.setup.is_home(outline.device),
            may_build=not has_loop and self._may_build(outline.device, cut),
            offset=offset,
            length=length,
            format=cut.format,
            threads=threads,
            batches=bool(outline.inputs) and all(name in by_rows for name in (*outline.inputs, *outline.outputs)),
            token=self._token(outline, cut.graph, threads),
            files=files,
            reasons=tuple(reason for reason in outline.reasons if isinstance(reason, Reason)),
            obstacles=tuple(reason for reason in outline.reasons if isinstance(reason, str)),
            inexact=tuple((node.operation, what) for node, what in differences if what),
            is_guest=is_guest,
            masks=tuple(name for name in outline.inputs if name not in given) if is_guest else (),
        )

    def _may_build(self, device: str, cut: StepModel) -> bool:
        """Whether the engine may put off compiling until a run. On the CPU, it does so only for an unknown rank."""
        description = self._shared.setup.devices[device].description
        if self._shared.setup.is_exact(device) or description.capabilities.is_last_resort:
            return False
        return description.type != "cpu" or any(info.is_numeric and info.shape is None for info in cut.inputs)

    def _token(self, outline: StepOutline, graph: bytes, threads: int) -> bytes | None:
        if self._shared.context is None:
            return None
        facts = self._shared.setup.devices[outline.device]
        options = msgspec.structs.replace(self._shared.setup.options, threads=threads)
        # The same operations make another graph when other values leave the step.
        context = tokens.digest(self._shared.context, graph)
        indices = [self._model.graph.nodes[position].operation.index for position in outline.positions]
        return tokens.step_token(context, (facts.config, facts.description), options, self._path, indices)
