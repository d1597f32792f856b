"""Reads one signature of a TFLite model into the graph view."""

import copy
import dataclasses
import math
from typing import Literal

import msgspec
from ai_edge_litert import schema_py_generated as generated

from nnsched._errors import InvalidModelError, InvalidRequestError, UnsupportedError
from nnsched._graph import Graph, Node, Operation, ValueInfo
from nnsched._model.order import needed_in_order
from nnsched._model.tflite import rules, schema
from nnsched._model.tflite.schema import Part, listed

RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "STABLEHLO_RNG_BIT_GENERATOR"}
_RESHAPES = {"EXPAND_DIMS", "RESHAPE", "SHAPE", "SQUEEZE"}
# Engines take float16 and sparse weights only if they see these beside the reader. So they count as part of a weight.
_DECODERS = {"DENSIFY", "DEQUANTIZE"}
_STATEFUL = {"ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE", "READ_VARIABLE", "VAR_HANDLE"}
_DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass
class TfliteModel:
    root: Part
    main: Part  # the subgraph that is run
    graph: Graph
    operators: list[list[Part]]  # for each node: those that decode its weights, and then its own
    names: list[str]  # of each tensor of `main`, all different
    infos: dict[str, ValueInfo]  # of those that can pass between steps


def load(source: bytes, signature: str | None) -> TfliteModel:
    root = rules.parse(source)
    chosen = _signature(root, signature)
    main = root.subgraphs[chosen.subgraphIndex if chosen else 0]
    for _, operator in schema.nested(root, main, main.operators):
        if (kind := schema.kind_of(root, operator))[0] in _STATEFUL and not kind[1]:
            raise UnsupportedError(
                f"{kind[0]} keeps state inside the engine, but any worker may serve a request; "
                "export the state as inputs and outputs"
            )
    if not main.outputs:
        raise InvalidModelError("it has no outputs")
    if len(set(main.inputs)) < len(main.inputs):
        raise InvalidModelError("it lists one tensor as two inputs")

    given = {each.tensorIndex: schema.text(each.name) for each in listed(chosen and chosen.inputs)}
    names = _unique_names(main, given)
    results = [(schema.text(each.name), each.tensorIndex) for each in listed(chosen and chosen.outputs)]
    wiring = _Wiring(root, main, names)
    outputs = {name: wiring.result(name, index) for name, index in results or [(names[i], i) for i in main.outputs]}
    inputs = tuple(names[index] for index in main.inputs)
    order = needed_in_order(wiring.nodes, {*inputs, *(names[index] for index in wiring.weights)}, outputs.values())
    graph = Graph(tuple(wiring.nodes[position] for position in order), inputs, outputs)

    infos = _describe(root, main, names)
    for name in (name for name in (*inputs, *outputs.values()) if name not in infos):
        kind_name = schema.TYPE_NAMES[main.tensors[names.index(name)].type].lower()
        raise UnsupportedError(f"{name!r} has the type {kind_name}, which cannot be an input or an output")
    return TfliteModel(root, main, graph, [wiring.operators[position] for position in order], names, infos)


def _signature(root: Part, wanted: str | None) -> Part:
    found = {schema.text(each.signatureKey): each for each in root.signatureDefs}
    if wanted is None and len(found) < 2:
        return next(iter(found.values()), None)
    if (key := _DEFAULT_SIGNATURE if wanted is None else wanted) not in found:
        problem = "it has several signatures, so pass one" if wanted is None else f"it has no signature {wanted!r}"
        raise InvalidRequestError(f"{problem}; it has {list(found) or 'none'}")
    return found[key]


def _unique_names(main: Part, given: dict[int, str]) -> list[str]:
    """Names may be missing or repeated. Inputs and outputs get the first pick."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index in dict.fromkeys((*main.inputs, *main.outputs, *range(len(main.tensors)))):
        name = given.get(index) or schema.text(main.tensors[index].name) or f"tensor_{index}"
        while name in taken:
            name += f"#{index}"
        names[index] = name
        taken.add(name)
    return [names[index] for index in range(len(names))]


class _Wiring:
    def __init__(self, root: Part, main: Part, names: list[str]) -> None:
        self._root, self._main, self._names = root, main, names
        self.nodes: list[Node] = []
        self.operators: list[list[Part]] = []
        self._results: set[int] = set()
        written = {index for operator in main.operators for index in listed(operator.outputs)}.union(main.inputs)
        # With the operators that decode each. A variable starts from zero in each run.
        self.weights: dict[int, list[Part]] = {
            index: []
            for index, tensor in enumerate(main.tensors)
            if index not in written
            and (schema.data_of(root, tensor) is not None or tensor.isVariable or not math.prod(listed(tensor.shape)))
        }
        for index, operator in enumerate(main.operators):
            (kind, domain), read, made = (
                schema.kind_of(root, operator),
                listed(operator.inputs),
                listed(operator.outputs),
            )
            if kind in _DECODERS and not domain and len(read) == len(made) == 1 and read[0] in self.weights:
                self.weights[made[0]] = [*self.weights[read[0]], operator]
            else:
                self._add(Operation(index, names[made[0]] if made else "", kind, domain), [operator])

    def result(self, name: str, index: int) -> str:
        """Each must be memory of its own, even if the graph hands back an input, a weight, or one value twice."""
        main = self._main
        if index in self._results or index in self.weights or index in main.inputs:
            source, rank = index, len(listed(main.tensors[index].shape))
            shape = self._add_tensor(generated.TensorT([rank], generated.TensorType.INT32), f"{name}#shape")
            twin = copy.copy(main.tensors[source])
            twin.buffer, twin.isVariable = 0, False
            index = self._add_tensor(twin, f"{name}#output")
            measure = self._operator("SHAPE", [source], shape)
            measure.builtinOptionsType = generated.BuiltinOptions.ShapeOptions
            measure.builtinOptions = generated.ShapeOptionsT(generated.TensorType.INT32)
            operation = Operation(len(main.operators) + len(self._results), name, "RESHAPE", "")
            self._add(operation, [measure, self._operator("RESHAPE", [source, shape], index)], implicit=True)
        self._results.add(index)
        return self._names[index]

    def _add(self, operation: Operation, own: list[Part], *, implicit: bool = False) -> None:
        read = dict.fromkeys(index for index in listed(own[0].inputs) if index != -1)
        inputs = tuple(self._names[index] for index in read if index not in self.weights)
        outputs = tuple(self._names[index] for index in listed(own[-1].outputs))
        role: Literal["compute", "reshape", "random"] = "reshape" if operation.type in _RESHAPES else "compute"
        inner = (schema.kind_of(self._root, each) for _, each in schema.nested(self._root, self._main, own))
        if any(domain or kind in RANDOM for kind, domain in inner):
            role = "random"
        self.nodes.append(Node(operation, inputs, outputs, role, implicit))
        self.operators.append([*(decoder for index in read for decoder in self.weights.get(index, ())), *own])

    def _add_tensor(self, tensor: Part, name: str) -> int:
        self._main.tensors.append(tensor)
        self._names.append(name)
        return len(self._names) - 1

    def _operator(self, kind: str, inputs: list[int], output: int) -> Part:
        code = getattr(generated.BuiltinOperator, kind)
        self._root.operatorCodes.append(generated.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        return generated.OperatorT(len(self._root.operatorCodes) - 1, inputs, [output])


def _describe(root: Part, main: Part, names: list[str]) -> dict[str, ValueInfo]:
    # An empty shape is a scalar's or an unknown one. Only newer converters say which.
    tells_ranks = any(tensor.hasRank for tensor in main.tensors)
    free = {index for index, tensor in enumerate(main.tensors) if -1 in listed(tensor.shapeSignature)}
    is_stale = bool(free) and free <= set(main.inputs)  # someone has freed an input's size, and nothing else
    infos = {}
    for index, (name, tensor) in enumerate(zip(names, main.tensors, strict=True)):
        is_constant = schema.data_of(root, tensor) is not None
        is_given = is_constant or index in main.inputs
        if info := describe(name, tensor, is_scalar=tensor.hasRank or is_constant or (is_given and not tells_ranks)):
            is_loose = is_stale and not is_given and info.shape
            infos[name] = msgspec.structs.replace(info, shape=(None,) * len(info.shape or ())) if is_loose else info
    return infos


def describe(name: str, tensor: Part, *, is_scalar: bool) -> ValueInfo | None:
    """`is_scalar` is what an empty shape means."""
    if (dtype := schema.dtype_of(tensor)) is None:
        return None
    sizes = listed(tensor.shapeSignature) or listed(tensor.shape)
    shape = tuple(size if size >= 0 else None for size in sizes) if sizes or is_scalar else None
    if not (scales := schema.scales_of(tensor)):
        return ValueInfo(name, dtype, shape)
    zeros = listed(tensor.quantization.zeroPoint)
    if len(scales) == 1:
        return ValueInfo(name, dtype, shape, scale=scales[0], zero_point=zeros[0])
    return ValueInfo(name, dtype, shape, scale=tuple(scales), zero_point=tuple(zeros * (len(scales) // len(zeros))))
