"""A model that goes to ONNX Runtime in one piece, as the planner sees it: one operation."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import msgspec

from nnsched._errors import InvalidRequestError, UnsupportedError
from nnsched._graph import Graph, Node, Operation, Shape, ValueInfo
from nnsched._model.arithmetic import Primitive
from nnsched._model.view import Cutter, Need, View, needs_of_value
from nnsched.driver import StepModel

SEEDED = "its random operations have a seed, and a worker that is shared or replaced would break their sequence"
_WHOLE = Operation(0, "", "Model", "")


class WholeView(View):
    is_whole = True

    def __init__(
        self, source: bytes, inputs: Iterable[ValueInfo], outputs: Iterable[ValueInfo], *, size: int, has_loop: bool
    ) -> None:
        """`size` is in bytes, with the weights."""
        self._source, self._size, self._has_loop = source, size, has_loop
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        node = Node(_WHOLE, tuple(info.name for info in self._inputs), tuple(info.name for info in self._outputs))
        passed = set(node.inputs).intersection(node.outputs)
        if passed:  # the step would wait for itself
            raise UnsupportedError(f"its output {min(passed)!r} is also an input; put an Identity between the two")
        self.graph = Graph((node,), node.inputs, {name: name for name in node.outputs})

    def inputs(self) -> tuple[ValueInfo, ...]:
        return self._inputs

    def outputs(self) -> tuple[ValueInfo, ...]:
        return self._outputs

    def cutter(self, weights: memoryview, ceiling: int | None = None) -> Cutter:
        # The declared shapes may be stale, and nothing has inferred them.
        outputs = tuple(map(of_any_shape, self._outputs))
        step = StepModel(graph=self._source, weights=weights, inputs=self._inputs, outputs=outputs, format=self.format)
        return _Whole(step)

    def listed(self, position: int) -> list[Operation]:
        return [_WHOLE]

    def needs(self, position: int) -> list[Need]:
        return [need for info in (*self._inputs, *self._outputs) for need in needs_of_value(info)]

    def estimate_work(self, shapes: Mapping[str, Shape]) -> list[float]:
        return [float(self._size)]

    def kind_of_work(self, position: int) -> str:
        return self._inputs[0].dtype.name if self._inputs else ""

    def has_loop(self, positions: Iterable[int]) -> bool:
        return self._has_loop

    def primitives(self) -> list[Primitive]:
        return [Primitive(position=0, inputs=self.graph.inputs, outputs=list(self.graph.outputs))]

    def values_by_rows(self, *, reduced_precision: bool) -> set[str]:
        raise InvalidRequestError("requests to a model that runs in one piece are not batched; leave max_batch at 1")


def of_any_shape(info: ValueInfo) -> ValueInfo:
    return msgspec.structs.replace(info, shape=None)


class _Whole(Cutter):
    def __init__(self, step: StepModel) -> None:
        self._step = step

    def can_cut_at(self, names: Sequence[str]) -> bool:
        return True

    def cut(self, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> StepModel:
        return self._step

    def likeness(self, position: int) -> Hashable:
        return position
