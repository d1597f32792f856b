"""A TFLite model, as the planner sees it. IF and WHILE stay whole."""

import math
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from nnsched._errors import InvalidModelError, InvalidRequestError
from nnsched._graph import CONTROL_FLOW, Operation, Shape, ValueInfo
from nnsched._model.arithmetic import Primitive
from nnsched._model.tflite import rules, schema
from nnsched._model.tflite.cut import Cutter
from nnsched._model.tflite.load import TfliteModel, describe
from nnsched._model.tflite.primitives import primitives
from nnsched._model.tflite.schema import Part, listed
from nnsched._model.view import WORK_PER_ELEMENT, AtHome, Need, View, needs_of_value
from nnsched._options import Level

# For each element of the result: which input's shape, and which part of it, counts the multiplications.
_PRODUCTS = {
    **dict.fromkeys(["CONV_2D", "CONV_3D", "FULLY_CONNECTED", "TRANSPOSE_CONV"], (1, slice(1, None))),
    "DEPTHWISE_CONV_2D": (1, slice(1, 3)),
    "BATCH_MATMUL": (0, slice(-1, None)),
}


class TfliteView(View):
    format = "tflite"

    def __init__(self, model: TfliteModel, at_home: AtHome) -> None:
        self._model, self.graph = model, model.graph
        self.variables, self.defaults = model.variables, model.defaults
        entries = {schema.text(each.name): model.root.buffers[each.buffer].data for each in model.root.metadata}
        texts = {name: schema.text(bytes(data)).rstrip("\0") for name, data in entries.items() if data is not None}
        self.metadata = {name: text for name, text in texts.items() if text.isprintable()}
        self.notes = dict(self._oddities())
        if self.notes:
            graph = self.graph
            whole = self.cutter(memoryview(b"")).cut(range(len(graph.nodes)), graph.inputs, [*graph.outputs.values()])
            try:
                at_home(whole)
            except Exception:  # its errors share no other base
                raise InvalidModelError(next(iter(self.notes.values()))) from None

    def inputs(self) -> tuple[ValueInfo, ...]:
        return tuple(self._model.infos[name] for name in self.graph.inputs)

    def outputs(self) -> tuple[ValueInfo, ...]:
        infos = self._model.infos
        return tuple(msgspec.structs.replace(infos[value], name=name) for name, value in self.graph.outputs.items())

    def cutter(self, weights: memoryview, ceiling: int | None = None) -> Cutter:
        return Cutter(self._model, weights)

    def listed(self, position: int) -> list[Operation]:
        operation = self.graph.nodes[position].operation
        return [Operation(operation.index, operation.name, *kind) for kind in self._kinds([position])]

    def needs(self, position: int) -> list[Need]:
        found, loose = [], []
        for subgraph, operator in self._nested([position]):
            if schema.kind_of(self._model.root, operator)[1]:
                found.append(Need(Level.L3, "custom operations"))
            for index in schema.tensors_of(operator):
                tensor = subgraph.tensors[index]
                if subgraph is self._model.main:
                    name = self._model.names[index]
                    info = self._model.infos.get(name)
                else:
                    name = schema.text(tensor.name)
                    info = describe(name, tensor, is_scalar=True)
                found += _needs_of_tensor(name, tensor, info)
                if info is None or info.fixed_shape is None:
                    loose.append(repr(name))
        if self.kind_of_work(position) == CONTROL_FLOW:
            changing = [Need(Level.L5, "control flow over shapes that are not fixed", name) for name in loose[:1]]
            found += changing or [Need(Level.L4, "control flow")]
        return found

    def estimate_work(self, shapes: Mapping[str, Shape]) -> list[float]:
        def of_operator(subgraph: Part, operator: Part) -> int:
            read, made = (
                [listed(subgraph.tensors[index].shape) for index in listed(indices)]
                for indices in (operator.inputs, operator.outputs)
            )
            factor, part = _PRODUCTS.get(schema.kind_of(self._model.root, operator)[0], (len(read), slice(0)))
            products = math.prod(read[factor][part]) if factor < len(read) else 0
            return (WORK_PER_ELEMENT + products) * sum(map(math.prod, made))

        def of_node(operators: list[Part]) -> float:
            return sum(of_operator(*each) for each in schema.nested(self._model.root, self._model.main, operators[-1:]))

        pairs = zip(self.graph.nodes, self._model.operators, strict=True)
        return [0.0 if node.role == "reshape" else float(of_node(operators)) for node, operators in pairs]

    def kind_of_work(self, position: int) -> str:
        node, infos = self.graph.nodes[position], self._model.infos
        typed = (infos[name].dtype.name for name in (*node.inputs, *node.outputs) if name in infos)
        return CONTROL_FLOW if schema.bodies(self._model.operators[position][-1]) else next(typed, "")

    def has_loop(self, positions: Iterable[int]) -> bool:
        return any(kind in ("WHILE", "STABLEHLO_WHILE") for kind, _ in self._kinds(positions))

    def leaves_state(self, positions: Iterable[int]) -> bool:
        """LiteRT resets only the variable tensors of the main subgraph."""
        inner = (each for each in self._nested(positions) if each[0] is not self._model.main)
        return any(body.tensors[index].isVariable for body, operator in inner for index in schema.tensors_of(operator))

    def primitives(self) -> list[Primitive]:
        return primitives(self._model)

    def values_by_rows(self, *, reduced_precision: bool) -> set[str]:
        raise InvalidRequestError("requests to a TFLite model are not batched, so max_batch must be 1")

    def _oddities(self) -> Iterator[tuple[int, str]]:
        for position, node in enumerate(self.graph.nodes):
            for subgraph, operator in self._nested([position]):
                for index in schema.tensors_of(operator):
                    text = rules.oddity(self._model.root, subgraph.tensors[index])
                    if text:
                        yield position, f"{node.operation}: {text}"

    def _nested(self, positions: Iterable[int]) -> Iterator[tuple[Part, Part]]:
        operators = [operator for position in positions for operator in self._model.operators[position]]
        return schema.nested(self._model.root, self._model.main, operators)

    def _kinds(self, positions: Iterable[int]) -> list[tuple[str, str]]:
        return [schema.kind_of(self._model.root, operator) for _, operator in self._nested(positions)]


def _needs_of_tensor(name: str, tensor: Part, info: ValueInfo | None) -> Iterator[Need]:
    kind, scales = schema.TYPE_NAMES[tensor.type].lower(), schema.scales_of(tensor)
    yield from needs_of_value(info) if info else [Need(Level.L3, f"the type {kind}", repr(name))]
    if tensor.sparsity:
        yield Need(Level.L3, "sparse weights", repr(name))
    if len(scales) > 1:
        yield Need(Level.L3, "per-channel quantisation", repr(name))
    elif scales and kind == "int8":
        yield Need(Level.L4, "int8 quantised per tensor", repr(name))
